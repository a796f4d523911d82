"""A small GPT: pre-norm layers without biases, learned positions, and a tied output head."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.sweeps.spec.task import whole_number
from optgrad.tasks.networks import Network, dropping
from optgrad.transforms.leaves import Tree

# GPT-2's spread of the first weights, and the width of its MLPs relative to the model's.
_SPREAD, _EXPANSION = 0.02, 4


def _normalized(x: jax.Array, scale: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * scale


def _attention(layer: Tree, x: jax.Array, heads: int) -> jax.Array:
    *lead, width = x.shape
    query, key, value = jnp.split((x @ layer["qkv"]).reshape(*lead, 3 * heads, -1), 3, axis=2)
    mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
    return mixed.reshape(*lead, width) @ layer["out"]


def _normal(key: jax.Array, shapes: list[tuple[int, int]]) -> list[jax.Array]:
    """Arrays of these shapes, cut from one draw, since each draw takes a while to compile."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = jnp.split(_SPREAD * jax.random.normal(key, (ends[-1],)), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def gpt(
    vocabulary: int, context: int, layers: int, width: int, heads: int, dropout: float | None
) -> Network:
    """From tokens (batch, at most `context`) to logits. Dropout acts on what joins the stream."""
    layers, width = whole_number("layers", layers), whole_number("width", width)
    if width % whole_number("heads", heads):
        raise ValueError(f"width={width} must be a multiple of heads={heads}.")
    drop, hidden = dropping(dropout), _EXPANSION * width
    of_a_layer = [(width, 3 * width), (width, width), (width, hidden), (hidden, width)]

    def layer_from(qkv: jax.Array, out: jax.Array, up: jax.Array, down: jax.Array) -> Tree:
        # What is added to the residual stream starts smaller, the more often that happens.
        shrink = math.sqrt(2 * layers)
        scales = {"attention_scale": jnp.ones(width), "mlp_scale": jnp.ones(width)}
        return {"qkv": qkv, "out": out / shrink, "up": up, "down": down / shrink, **scales}

    def init(key: jax.Array) -> Tree:
        embeddings = [(vocabulary, width), (context, width)]
        tokens, positions, *matrices = _normal(key, embeddings + of_a_layer * layers)
        count = len(of_a_layer)
        return {
            "token_embedding": tokens,
            "position_embedding": positions,
            "layers": [layer_from(*matrices[n * count : (n + 1) * count]) for n in range(layers)],
            "final_scale": jnp.ones(width),
        }

    def apply(params: Tree, tokens: jax.Array, key: jax.Array | None) -> jax.Array:
        table = jnp.asarray(params["token_embedding"])
        x = drop(table[tokens] + params["position_embedding"][: tokens.shape[1]], key, 0)
        for number, layer in enumerate(params["layers"]):
            attended = _attention(layer, _normalized(x, layer["attention_scale"]), heads)
            x += drop(attended, key, 2 * number + 1)
            expanded = jax.nn.gelu(_normalized(x, layer["mlp_scale"]) @ layer["up"])
            x += drop(expanded @ layer["down"], key, 2 * number + 2)
        return _normalized(x, params["final_scale"]) @ table.T

    return Network(init, apply)
