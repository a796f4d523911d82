"""The rewrites for a CPU compute what the original functions do."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from optgrad.jaxprs import equations, fingerprint
from optgrad.sweeps.column_major import flip, interpret_reversed
from optgrad.sweeps.convolutions import with_products


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


# Of x with shape (3, 3, 4) and w with shape (4, 4). Equal sizes let a wrong axis pass as a shape.
FUNCTIONS = {
    "dense": lambda x, w: jax.nn.gelu(jax.nn.relu(x @ w) @ w.T + w[0]),
    "contractions": lambda x, w: (
        jnp.einsum("abc,bad->dc", x, x) @ w[0] + jnp.einsum("abc,dbe->edca", x, x).sum((0, 1, 3))
    ),
    "permuted products": lambda x, w: jnp.tensordot(x, x, 0).transpose(3, 0, 5, 1, 2, 4),
    "vectors": lambda x, w: (w[0] @ w[1]) * (w[2] @ w) * (w @ w[3]),
    "batched product": lambda x, w: jnp.einsum("bik,bjk->bij", x, x @ w),
    "reductions": lambda x, w: x.max(1).sum(0) * x.min((0, 1)) + x.argmax(0).sum() + w.prod(0),
    "rearranging": lambda x, w: jnp.concatenate(jnp.split(x[:, ::-1, 1::2], 3, 1), 0).reshape(2, 9),
    "padding": lambda x, w: lax.pad(x, w[0, 0], [(1, 0, 0), (0, 2, 1), (-1, 0, 0)])[None].squeeze(),
    "labels": lambda x, w: optax.softmax_cross_entropy_with_integer_labels(
        x[0], np.array([2, 0, 3])
    ),
    "dropout": lambda x, w: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape),
    "constants": lambda x, w: jax.jit(lambda y: y * normal(3, 3, 1))(x) + normal(3, 1, 4),
    "loops": lambda x, w: lax.scan(lambda h, y: (jnp.tanh(h @ w + y), h), x[0], x)[1].cumsum(1),
    "selection": lambda x, w: jnp.where(x > 0, x, w[0]).clip(-1, 1) * jnp.tri(3, 4) + jnp.sort(x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_reversed_axes_give_the_same_values_and_gradients(name):
    def function(x, w):
        value, pull_back = jax.vjp(FUNCTIONS[name], x, w)
        return [value, *pull_back(jnp.sin(value))]

    inputs = normal(3, 3, 4), normal(4, 4)
    traced = jax.make_jaxpr(function)(*inputs)

    def reversed_function(*inputs):
        outputs = interpret_reversed(traced.jaxpr, [*map(flip, [*traced.consts, *inputs])])
        return [flip(output) for output in outputs]

    actual, expected = jax.jit(lambda *a: (reversed_function(*a), function(*a)))(*inputs)
    chex.assert_trees_all_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("image", "kernel", "layout", "strides", "padding", "dilation"),
    [
        ((2, 7, 6, 3), (3, 2, 3, 4), ("NHWC", "HWIO", "NHWC"), (2, 1), "SAME", (1, 1)),
        ((2, 3, 7, 8), (4, 3, 2, 3), ("NCHW", "OIHW", "CWNH"), (1, 2), [(1, -1), (0, 2)], (2, 1)),
        ((2, 3, 11), (4, 3, 5), None, (3,), "VALID", (1,)),
    ],
)
def test_convolutions_as_products(image, kernel, layout, strides, padding, dilation):
    @jax.jit
    def convolve(x, w):
        y = lax.conv_general_dilated(x, w, strides, padding, None, dilation, layout)
        return jnp.sum(jax.nn.softplus(y) * normal(*y.shape))

    rewritten = jax.value_and_grad(lambda x, w: with_products(lambda: convolve(x, w)), (0, 1))
    inputs = normal(*image), normal(*kernel)
    names = {eqn.primitive.name for eqn in equations(jax.make_jaxpr(rewritten)(*inputs).jaxpr)}
    assert "conv_general_dilated" not in names
    expected = jax.value_and_grad(convolve, (0, 1))(*inputs)
    chex.assert_trees_all_close(jax.jit(rewritten)(*inputs), expected, rtol=1e-4, atol=1e-4)


def test_fingerprints_tell_functions_apart():
    def of(function):
        return fingerprint(jax.make_jaxpr(function)(1.0, 2.0).jaxpr)

    assert of(lambda x, y: jax.nn.relu(x) - y) == of(lambda x, y: jax.nn.relu(x) - y)
    different = [
        lambda x, y: x - y,
        lambda x, y: y - x,
        lambda x, y: x**2,
        lambda x, y: x**3,
        lambda x, y: x * 0.0,
        lambda x, y: x * -0.0,
        lambda x, y: lax.cond(x > 0, lambda: y + 1, lambda: y),
        lambda x, y: lax.cond(x > 0, lambda: y + 1.0001, lambda: y),
    ]
    assert len({of(function) for function in different}) == len(different)
