"""The small networks of the built-in problems, as pairs of `init` and `apply`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.compiler import is_concrete
from optgrad.sweeps.spec.task import whole_number
from optgrad.transforms.leaves import Tree

Initializer = Callable[..., jax.Array]

# Plain normal draws. JAX's default is a truncated normal, which takes longer to compile.
HE = jax.nn.initializers.variance_scaling(2.0, "fan_in", "normal")


class Network(NamedTuple):
    init: Callable[[jax.Array], Tree]
    apply: Callable[[Tree, Any, Any], Any]


def layers(
    shapes: Sequence[tuple[int, ...]], initializer: Initializer
) -> Callable[[jax.Array], Tree]:
    """An `init` for layers with kernels of these shapes, and biases of zero."""

    def init(key: jax.Array) -> Tree:
        return [
            {"w": initializer(each, shape), "b": jnp.zeros(shape[-1])}
            for each, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
        ]

    return init


def dense(layer: Tree, x: jax.Array) -> jax.Array:
    return x @ layer["w"] + layer["b"]


def dropping(rate: Any) -> Callable[[jax.Array, Any, int], jax.Array]:
    """Dropout, as a function of (x, the step's key or None, the layer's number)."""
    is_known = rate is not None and is_concrete(rate)
    if is_known and not np.all((np.asarray(rate) >= 0) & (np.asarray(rate) < 1)):
        raise ValueError(f"dropout={rate} is out of range: it must be in [0, 1).")

    def drop(x: jax.Array, key: Any, layer: int) -> jax.Array:
        if key is None or rate is None:
            return x
        is_kept = jax.random.bernoulli(jax.random.fold_in(key, layer), 1.0 - rate, x.shape)
        return jnp.where(is_kept, x / (1 - rate), 0)

    return drop


def mlp(
    sizes: Sequence[int],
    activation: Callable[..., Any] = jax.nn.relu,
    initializer: Initializer = HE,
    dropout: float | None = None,
) -> Network:
    """Dense layers of the given sizes, with dropout after each hidden one."""
    drop, sizes = dropping(dropout), [whole_number("width", size) for size in sizes]

    def apply(params: Tree, x: jax.Array, key: Any) -> jax.Array:
        for number, layer in enumerate(params[:-1]):
            x = drop(activation(dense(layer, x)), key, number)
        return dense(params[-1], x)

    return Network(layers(list(itertools.pairwise(sizes)), initializer), apply)


def gru(inputs: int, width: int) -> Network:
    """A gated recurrent layer over (batch, time, inputs), and one output from its last state."""
    width = whole_number("width", width)
    shapes = [(inputs, 3 * width), (width, 3 * width), (width, 1)]
    initializer = jax.nn.initializers.variance_scaling(1.0, "fan_in", "normal")

    def apply(params: Tree, x: jax.Array, key: Any) -> jax.Array:
        of_input, of_state, head = params

        def cell(state: jax.Array, driven: jax.Array) -> tuple[jax.Array, None]:
            (reset, keep, new), (own_reset, own_keep, own_new) = (
                jnp.split(each, 3, axis=-1) for each in (driven, dense(of_state, state))
            )
            reset, keep = jax.nn.sigmoid(reset + own_reset), jax.nn.sigmoid(keep + own_keep)
            return keep * state + (1 - keep) * jnp.tanh(new + reset * own_new), None

        driven = dense(of_input, x.swapaxes(0, 1))
        last, _ = jax.lax.scan(cell, jnp.zeros((len(x), width), driven.dtype), driven)
        return dense(head, last)

    return Network(layers(shapes, initializer), apply)


def cnn(
    image: tuple[int, ...],
    kernels: Sequence[int],
    channels: int,
    initializer: Initializer = HE,
    dropout: float | None = None,
) -> Network:
    """ReLU convolutions with stride 2 and padding 1, then a dense layer to 10 classes."""
    drop, rank, channels = dropping(dropout), len(image), whole_number("channels", channels)
    shapes, sides = [], np.array(image)
    for number, kernel in enumerate(kernels):
        shapes.append((*[kernel] * rank, channels if number else 1, channels))
        sides = (sides + 2 - kernel) // 2 + 1
    space = "HW"[:rank]
    layout = f"N{space}C", f"{space}IO", f"N{space}C"

    def apply(params: Tree, x: jax.Array, key: Any) -> jax.Array:
        x = x.reshape(len(x), *image, 1)
        for layer in params[:-1]:
            x = jax.lax.conv_general_dilated(
                x, layer["w"], (2,) * rank, [(1, 1)] * rank, dimension_numbers=layout
            )
            x = jax.nn.relu(x + layer["b"])
        return dense(params[-1], drop(x.reshape(len(x), -1), key, 0))

    return Network(layers([*shapes, (int(sides.prod()) * channels, 10)], initializer), apply)
