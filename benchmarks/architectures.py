"""Flax models unlike those of `models.py`, to show how far the figures for those carry over."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax

import optgrad as og
from benchmarks.models import classification


def _task(model, shape, batch_size, examples=1111):
    data = classification(None, None, shape, 7, batch_size, examples)
    return og.tasks.from_linen(model, data.train, validation=data.validation, batch_size=batch_size)


def residual_mlp(width=48, depth=3, batch_size=40):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(width)(x)
            for _ in range(depth):
                x += nn.Dense(width)(nn.gelu(nn.Dense(width)(nn.LayerNorm()(x))))
            return nn.Dense(7)(x)

    return _task(Model(), (13,), batch_size)


def residual_cnn(channels=12):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            def block(x):
                return nn.relu(nn.BatchNorm(not train)(nn.Conv(channels, (3, 3))(x)))

            x = nn.avg_pool(block(x), (2, 2), (2, 2))
            return nn.Dense(7)((x + block(block(x))).mean((1, 2)))

    return _task(Model(), (12, 12, 3), 24)


def gru(width=24):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(7)(nn.RNN(nn.GRUCell(width))(x)[:, -1])

    return _task(Model(), (12, 5), 48)


def language_model(vocabulary=200, width=24):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x, mask = nn.Embed(vocabulary, width)(tokens), nn.make_causal_mask(tokens)
            x += nn.MultiHeadAttention(2)(nn.RMSNorm()(x), mask=mask)
            return nn.Dense(vocabulary)(x + nn.Dense(width)(nn.silu(nn.Dense(2 * width)(x))))

    text = np.random.default_rng(0).integers(vocabulary, size=(900, 25))
    train, validation = ((part[:, :-1], part[:, 1:]) for part in np.split(text, [777]))
    return og.tasks.from_linen(Model(), train, validation=validation, batch_size=8)


def autoencoder(sizes=(300, 400, 20, 400, 300)):
    layers = [part for size in sizes[1:] for part in (nn.Dense(size), jnp.tanh)]
    x = np.random.default_rng(0).standard_normal((1500, sizes[0]), np.float32)
    options = {"validation": (x[1234:],) * 2, "batch_size": 50, "loss": optax.huber_loss}
    return og.tasks.from_linen(nn.Sequential(layers[:-1]), (x[:1234],) * 2, **options)
