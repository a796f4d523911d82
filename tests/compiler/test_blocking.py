"""A function that runs in blocks of examples computes what it does whole, in less memory."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from optgrad import compiler

# Eight of everything else, and as many classes, so that a wrong axis cannot fail on its shape.
SIZE = 8
W = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32) / 2
entropy = optax.softmax_cross_entropy_with_integer_labels


def logits(x):
    return jnp.tanh(x @ W) @ W.T


def masked(x, y):
    mask = y > 2
    return (entropy(logits(x), y) * mask).sum() / mask.sum()


def flattened(x, y):
    scores = jax.nn.log_softmax(logits(x).reshape(-1, SIZE))
    return jnp.exp(-jnp.mean(jax.nn.one_hot(y.ravel(), SIZE) * scores))


def ranks(x, y):
    return jnp.argsort(logits(x)[:, 0, 0]) @ y[:, 0]


def r_squared(x, y):
    predicted = logits(x).sum((1, 2))
    return ((predicted - predicted.mean()) ** 2).sum() / y[:, 0].var()


def recurrent(x, y):
    def cell(carry, inputs):
        hidden = jnp.where(inputs > 0, jax.nn.sigmoid(carry[0] @ W + inputs), 1.0)
        return (hidden, carry[1] + 1), hidden * carry[1]

    start = jnp.zeros((len(x), SIZE)), 0
    (last, _), hidden = lax.scan(cell, start, x.swapaxes(0, 1), reverse=True)
    return last.max() + jnp.sin(hidden).mean()


def attention(x, y):
    heads = jnp.asarray(W)[y].reshape(len(x), SIZE, 2, -1)
    mixed = jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)
    return jax.checkpoint(logits)(mixed.reshape(x.shape) + x)[:, -1].std()


def convolutional(x, y):
    image = jax.nn.relu(lax.conv(x, jnp.stack([W, W.T, W], -1), (1,), "SAME"))
    pooled = lax.reduce_window(image, -np.inf, lax.max, (1, 1, 2), (1, 1, 2), "VALID")
    return jnp.pad(pooled, ((0, 0), (1, 0), (0, 2))).cumsum(1)[:, ::-1, ::2].min(1).mean()


def residual_of_an_equation(x, y):
    def solution(point):
        return logits(point)[0] * point[1]

    return jnp.mean(jax.vmap(jax.vmap(jax.hessian(solution)))(x) ** 2)


def rearranged(x, y):
    z = jnp.concatenate([jnp.sort(logits(x), 1), jnp.tile(x, (1, 1, 2))], 2).at[:, 1].set(2.0)
    z = lax.dynamic_update_slice(z, x, (0, 0, 3)).at[:, :, np.array([0, 2])].add(1.0)
    return lax.top_k(jnp.stack(jnp.unstack(z, axis=1), 2), 3)[0].prod(2).max()


def until_small(x, y):
    def shrink(row):
        return lax.while_loop(lambda z: abs(z).sum() > 3, lambda z: logits(z) / 50 + z / 2, row)

    return jnp.sin(jax.vmap(shrink)(x)).sum(1).max()


def solved(x, y):
    gram = logits(x) @ logits(x).mT + jnp.eye(SIZE)
    return jnp.linalg.solve(gram, x).mean() + jnp.linalg.cholesky(gram).sum(1).max()


def pooled_gradient(x, y):
    def pooled(x):
        return lax.reduce_window(logits(x), -np.inf, lax.max, (1, 2, 2), (1, 2, 2), "VALID").sum()

    return jnp.mean(jax.grad(pooled)(x) ** 2)


BOUNDED = [
    *(until_small, solved, pooled_gradient),
    lambda x, y: entropy(jnp.roll(logits(x), 1, 1), jnp.roll(y, -1, 1)).mean(),
    lambda x, y: abs(jnp.fft.fft2(lax.optimization_barrier(logits(x)))).max(),
    lambda x, y: lax.cond(jnp.sin(W[0, 0]) > 0, logits, jnp.ones_like, x).var(),
    lambda x, y: jnp.sin(lax.map(logits, x)).sum(),
    *(masked, flattened, ranks, r_squared, recurrent, attention, convolutional, rearranged),
    residual_of_an_equation,
    lambda x, y: logits(x)[jnp.arange(len(x)), 0, y[:, 0] - 3].cumsum().mean(),
    lambda x, y: logits(x)[np.arange(len(x))[:, None], np.arange(SIZE), y].cumsum(0).mean(),
    lambda x, y: entropy(logits(x[:-1]), y[1:]).mean(),
    lambda x, y: jnp.sin(logits(x - x.mean((0, 1)))).ravel().sum(),
    lambda x, y: jax.nn.standardize(logits(x), (0, 1)).max(),
]
# These mix the examples in their large values, so only the result can be asked of them.
MIXING = [
    lambda x, y: jnp.sin(logits(x) * logits(x)[::-1]).sum(),
    lambda x, y: jnp.sin(jnp.einsum("aij,bij->ab", logits(x), x)).sum(),
    lambda x, y: jnp.sin(logits(x).cumsum(0)).sum(),
    lambda x, y: jnp.sin(logits(x).swapaxes(0, 1).reshape(-1, SIZE) @ W).cumsum(0).mean(),
    lambda x, y: logits(x)[jnp.arange(len(x))[::-1], 0, y[:, 0]].cumsum().mean(),
    lambda x, y: logits(x)[np.arange(SIZE), np.arange(SIZE), y[:SIZE, 0]].cumsum().mean(),
    lambda x, y: logits(x)[np.arange(SIZE), np.arange(len(x))[:, None] % SIZE, y].cumsum().mean(),
    lambda x, y: jnp.sin(lax.scan(lambda h, z: (logits(h + z),) * 2, x[0], x)[1]).sum(),
    lambda x, y: lax.fori_loop(0, 3, lambda _, z: logits(z) - z.mean(0), x).std(),
    lambda x, y: sum(
        map(jnp.sum, lax.scan(lambda c, _: ((logits(c[0]), c[1] + 1), None), (x, 1.0), length=2)[0])
    ),
    lambda x, y: (logits(x) * jax.random.normal(jax.random.key(0), x.shape)).sum(),
    lambda x, y: (logits(x) * jnp.arange(x.size).reshape(x.shape)).mean(),
    lambda x, y: lax.cond(x.sum() > 0, jnp.sin, lambda z: z[::-1], logits(x)).cumsum(0).sum(),
    lambda x, y: lax.while_loop(lambda z: z.std() > 0.1, lambda z: logits(z) / 20, x).max(),
    lambda x, y: jnp.zeros(SIZE).at[y].add(logits(x).sum(2)).max(),
]


def whole_and_blocked(function, examples, budget):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((examples, SIZE, SIZE), np.float32)
    data = x, rng.integers(SIZE, size=(examples, SIZE), dtype=np.int32)
    whole = jax.make_jaxpr(function)(*data)
    return data, whole, compiler.in_blocks(whole, len(data), budget)


@pytest.mark.parametrize("function", [*BOUNDED, *MIXING], ids=lambda function: function.__name__)
def test_blocks_give_the_whole_result(function):
    # One size is that of the other axes, and the other is cut with a remainder.
    cases = whole_and_blocked(function, SIZE, 2**10), whole_and_blocked(function, 37, 2**15)
    for data, *ways in cases:
        results = jax.jit(lambda *data, ways=ways: [compiler.call(way, data) for way in ways])(
            *data
        )
        chex.assert_trees_all_close(*results, rtol=2e-4, atol=1e-4)


@pytest.mark.parametrize("function", BOUNDED, ids=lambda function: function.__name__)
def test_blocks_need_no_array_as_large_as_the_logits(function):
    data, whole, blocked = whole_and_blocked(function, 4001, 2**16)
    # A shifted copy of the data is one array of that size.
    copies = "slice" in {
        eqn.primitive.name for eqn in whole.jaxpr.eqns if whole.jaxpr.invars[0] in eqn.invars
    }
    assert (
        compiler.peak(blocked.jaxpr) < (copies + 0.75) * data[0].nbytes < compiler.peak(whole.jaxpr)
    )
