"""Models of several shapes on random data, written as a user of plain JAX would write them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optgrad as og


def _dense(key, fan_in, fan_out):
    return jax.random.normal(key, (fan_in, fan_out)) * (2 / fan_in) ** 0.5, jnp.zeros(fan_out)


def _drop(x, key, layer, rate):
    if key is None or not rate:
        return x
    return x * jax.random.bernoulli(jax.random.fold_in(key, layer), 1 - rate, x.shape) / (1 - rate)


def classification(init, logits, shape, classes, batch_size, examples=2000):
    """A task whose labels are a linear function of random inputs, so that it can be learned."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((examples + 400, *shape), np.float32)
    flat = x.reshape(len(x), -1)
    y = (flat @ rng.standard_normal((flat.shape[1], classes), np.float32)).argmax(1)

    def loss(params, batch, key):
        scores = logits(params, batch[0], key)
        return optax.softmax_cross_entropy_with_integer_labels(scores, batch[1]).mean()

    train, validation = (x[:examples], y[:examples]), (x[examples:], y[examples:])
    return og.Task(init, loss, train, validation, batch_size=batch_size)


def mlp(sizes, batch_size, dropout=0.0, activation=jax.nn.relu, examples=2000):
    def init(key):
        keys = jax.random.split(key, len(sizes) - 1)
        return [_dense(k, *pair) for k, pair in zip(keys, itertools.pairwise(sizes), strict=True)]

    def logits(params, x, key):
        for layer, (w, b) in enumerate(params[:-1]):
            x = _drop(activation(x @ w + b), key, layer, dropout)
        return x @ params[-1][0] + params[-1][1]

    return classification(init, logits, sizes[:1], sizes[-1], batch_size, examples)


def cnn(side, channels, batch_size, kernel=3, pool=False, dropout=0.0):
    """Each layer halves the image, by its stride or by max pooling."""

    def init(key):
        *keys, last = jax.random.split(key, len(channels))
        layers = [
            (jax.random.normal(k, (kernel, kernel, a, b)) * (2 / a) ** 0.5 / kernel, jnp.zeros(b))
            for k, (a, b) in zip(keys, itertools.pairwise(channels), strict=True)
        ]
        return [*layers, _dense(last, (side >> len(layers)) ** 2 * channels[-1], 10)]

    def logits(params, x, key):
        for w, b in params[:-1]:
            strides, layout = (1, 1) if pool else (2, 2), ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=layout)
            x = jax.nn.relu(x + b)
            if pool:
                window = (1, 2, 2, 1)
                x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
        return _drop(x.reshape(len(x), -1), key, 0, dropout) @ params[-1][0] + params[-1][1]

    return classification(init, logits, (side, side, channels[0]), 10, batch_size, 1000)


def transformer(length, width, heads, batch_size):
    def init(key):
        sizes = [(8, width), (width, 3 * width), (width, width)]
        sizes += [(width, 2 * width), (2 * width, width), (width, 10)]
        return [_dense(k, *pair) for k, pair in zip(jax.random.split(key, 6), sizes, strict=True)]

    def logits(params, x, key):
        def layer(number, x):
            return x @ params[number][0] + params[number][1]

        x = layer(0, x)
        qkv = layer(1, jax.nn.standardize(x)).reshape(len(x), length, 3 * heads, -1)
        x += layer(2, jax.nn.dot_product_attention(*jnp.split(qkv, 3, 2)).reshape(x.shape))
        x += layer(4, jax.nn.gelu(layer(3, jax.nn.standardize(x))))
        return layer(5, x.mean(1))

    return classification(init, logits, (length, 8), 10, batch_size)


def gpt(layers=4, width=128, heads=4, context=64, batch_size=12, vocabulary=65):
    """By default nanoGPT's small character model: pre-norm, a tied head, and no biases."""
    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    block = {name: (a * width, b * width) for name, (a, b) in sizes.items()}
    block |= {"norm1": (width,), "norm2": (width,)}
    shapes = {"wte": (vocabulary, width), "wpe": (context, width), "norm": (width,)}

    def init(key):
        rng = iter(jax.random.split(key, 6 * layers + 3))
        return jax.tree.map(
            lambda s: 0.02 * jax.random.normal(next(rng), s) if len(s) == 2 else jnp.ones(s),
            shapes | {"blocks": [block] * layers},
            is_leaf=lambda node: isinstance(node, tuple),
        )

    def loss(params, tokens, key):
        x = params["wte"][tokens[:, :-1]] + params["wpe"]
        for p in params["blocks"]:
            qkv = (jax.nn.standardize(x) * p["norm1"]) @ p["qkv"]
            q, k, v = jnp.split(qkv.reshape(len(x), context, 3 * heads, -1), 3, 2)
            x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["out"]
            x += jax.nn.gelu((jax.nn.standardize(x) * p["norm2"]) @ p["up"]) @ p["down"]
        logits = (jax.nn.standardize(x) * params["norm"]) @ params["wte"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    # A random walk over the vocabulary, so that there is something to learn.
    moves = np.random.default_rng(0).geometric(0.3, (10 * batch_size, context + 1))
    train, validation = np.split(moves.cumsum(1) % vocabulary, [8 * batch_size])
    return og.Task(init, loss, train, validation, batch_size=batch_size)


def recurrent(length, width, batch_size):
    def init(key):
        sizes = [(4, width), (width, width), (width, 10)]
        return [_dense(k, *pair) for k, pair in zip(jax.random.split(key, 3), sizes, strict=True)]

    def logits(params, x, key):
        (w, b), (u, _), (v, c) = params

        def cell(h, inputs):
            return jnp.tanh(inputs @ w + 0.5 * h @ u + b), None

        h, _ = jax.lax.scan(cell, jnp.zeros((len(x), width)), x.swapaxes(0, 1))
        return h @ v + c

    return classification(init, logits, (length, 4), 10, batch_size)


def module_mlp(library):
    """64-128-10 with BatchNorm and dropout, in Flax Linen, Flax NNX or Equinox."""
    import equinox as eqx
    import flax.linen as nn
    from flax import nnx

    class Linen(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.relu(nn.BatchNorm(not train)(nn.Dense(128)(x)))
            return nn.Dense(10)(nn.Dropout(0.2, deterministic=not train)(x))

    def make_nnx(rngs):
        first, norm = nnx.Linear(64, 128, rngs=rngs), nnx.BatchNorm(128, rngs=rngs)
        drop, last = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(128, 10, rngs=rngs)
        return nnx.Sequential(first, norm, nnx.relu, drop, last)

    def make_equinox(key):
        keys, norm = jax.random.split(key), eqx.nn.BatchNorm(128, "batch", mode="batch")
        first, last = eqx.nn.Linear(64, 128, key=keys[0]), eqx.nn.Linear(128, 10, key=keys[1])
        return eqx.nn.Sequential([first, norm, eqx.nn.Lambda(nn.relu), eqx.nn.Dropout(0.2), last])

    model = {"linen": Linen(), "nnx": make_nnx, "equinox": make_equinox}[library]
    data, adapter = mlp([64, 10], 64), getattr(og.tasks, f"from_{library}")
    return adapter(model, data.train, validation=data.validation, batch_size=64)
