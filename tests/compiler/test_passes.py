"""The rewrites for a CPU compute what the original functions do."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from optgrad.compiler import (
    PASS_NAMES,
    Phase,
    Rewriter,
    Storage,
    Target,
    edited,
    equations,
)
from optgrad.compiler.jaxprs.parameters import has_known_parameters

CPU, COLUMN_MAJOR = Target("cpu"), Storage(is_column_major=True)
REWRITER = Rewriter(CPU)


def rewritten_for(phase, function):
    return functools.partial(REWRITER.call, phase, function)


def primitives(function, *inputs):
    return {eqn.primitive.name for eqn in equations(jax.make_jaxpr(function)(*inputs).jaxpr)}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


# Of x with shape (3, 3, 4) and w with shape (4, 4). Equal sizes let a wrong axis pass as a shape.
FUNCTIONS = {
    "dense": lambda x, w: jax.nn.gelu(jax.nn.relu(x @ w) @ w.T + w[0]),
    "contractions": lambda x, w: (
        jnp.einsum("abc,bad->dc", x, x) @ w[0] + jnp.einsum("abc,dbe->edca", x, x).sum((0, 1, 3))
    ),
    "permuted products": lambda x, w: jnp.tensordot(x, x, 0).transpose(3, 0, 5, 1, 2, 4),
    "transposed sides": lambda x, w: (
        jnp.einsum("abc,dc->abd", x.transpose(1, 0, 2), w.T)
        + jnp.einsum("cab,cd->abd", x.transpose(2, 0, 1), w)
        + jax.vmap(jax.vmap(lambda row: w @ row))(x)
        + ((w @ w).T @ w.T).T[:3]
    ),
    "transposed batches": lambda x, w: (
        jnp.einsum("kbi,jbk->bji", x.transpose(2, 0, 1), (x @ w).swapaxes(0, 1))
        + lax.batch_matmul(x, jnp.cos(x).mT).mT
    ),
    "a product read twice": lambda x, w: (y := w @ jnp.sin(w)).T * y[::-1],
    "vectors": lambda x, w: (w[0] @ w[1]) * (w[2] @ w) * (w @ w[3]),
    "batched product": lambda x, w: jnp.einsum("bik,bjk->bij", x, x @ w),
    "reductions": lambda x, w: x.max(1).sum(0) * x.min((0, 1)) + x.argmax(0).sum() + w.prod(0),
    "rearranging": lambda x, w: jnp.concatenate(jnp.split(x[:, ::-1, 1::2], 3, 1), 0).reshape(2, 9),
    "windows": lambda x, w: lax.dynamic_update_slice(
        x, lax.dynamic_slice(x, (1, jnp.argmax(w[0]), 0), (2, 1, 3)) ** 2, (0, 2, 1)
    ),
    "padding": lambda x, w: lax.pad(x, w[0, 0], [(1, 0, 0), (0, 2, 1), (-1, 0, 0)])[None].squeeze(),
    "labels": lambda x, w: optax.softmax_cross_entropy_with_integer_labels(
        x[0], np.array([2, 0, 3])
    ),
    "dropout": lambda x, w: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape),
    "constants": lambda x, w: jax.jit(lambda y: y * normal(3, 3, 1))(x) + normal(3, 1, 4),
    "loops": lambda x, w: lax.scan(lambda h, y: (jnp.tanh(h @ w + y), h), x[0], x)[1].cumsum(1),
    "nested loops": lambda x, w: lax.scan(
        lambda h, y: lax.scan(lambda g, z: (jnp.sin(g @ w.T * z), g[0] * normal(4)), h, y),
        x[0],
        x,
        reverse=True,
    )[1],
    "branches": lambda x, w: lax.cond(
        w[0, 0] > 0, lambda: x @ w, lambda: jax.remat(jnp.dot)(x, w.T)
    ),
    "a long left side": lambda x, w: jnp.einsum(
        "bki,bkj->bij", jnp.tile(x, (1, 5, 9)), normal(3, 15, 2)
    ),
    "a large sum": lambda x, w: (x[..., None] * normal(200)).sum((0, 3)),
    "selection": lambda x, w: jnp.where(x > 0, x, w[0]).clip(-1, 1) * jnp.tri(3, 4) + jnp.sort(x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_rewrites_give_the_same_values_and_gradients(name):
    def function(x, w):
        value, pull_back = jax.vjp(FUNCTIONS[name], x, w)
        return [value, *pull_back(jnp.sin(value))]

    inputs = normal(3, 3, 4), normal(4, 4)
    traced = REWRITER.rewrite(jax.make_jaxpr(function)(*inputs), Phase.RUN)
    jax.extend.core.check_jaxpr(traced.jaxpr)

    def reversed_function(*inputs):
        stored = COLUMN_MAJOR.converted([*traced.consts, *inputs])
        return COLUMN_MAJOR.converted(COLUMN_MAJOR.interpret(traced.jaxpr, stored))

    def three_ways(*inputs):
        ways = reversed_function, jax.extend.core.jaxpr_as_fun(traced)
        return [function(*inputs), *(REWRITER.call(Phase.PROGRAM, way, *inputs) for way in ways)]

    chex.assert_trees_all_close(*jax.jit(three_ways)(*inputs), rtol=1e-3, atol=1e-3)


def test_a_dense_layers_gradient_is_left_with_no_transpose():
    gradient = jax.grad(lambda w, x: jax.vmap(lambda row: jnp.sin(w @ row))(x).sum())
    traced = REWRITER.rewrite(jax.make_jaxpr(gradient)(normal(3, 4), normal(5, 4)), Phase.RUN)
    assert traced.jaxpr.eqns[-1].primitive.name == "dot_general"


@pytest.mark.parametrize("has_x64", [False, True])
def test_random_numbers_are_jaxs_own_bit_for_bit(has_x64):
    def draws(keys, steps):
        key = jax.random.fold_in(keys[0], 2**32 - 1)
        derived = [
            jax.random.split(key, (2, 3)),
            jax.vmap(jax.random.split)(keys),
            jax.vmap(jax.random.fold_in)(keys, steps),
            jax.vmap(jax.random.fold_in, (None, 0))(key, steps),
        ]
        bits = jax.vmap(lambda key: jax.random.bits(key, (5, 2)))(keys)
        return [*map(jax.random.key_data, derived), bits, jax.random.bits(key, (), jnp.uint8)]

    with jax.enable_x64(has_x64):
        inputs = jax.random.split(jax.random.key(3), 3), jnp.arange(3)
        rewritten = rewritten_for(Phase.PROGRAM, draws)
        assert not primitives(rewritten, *inputs) & {
            "random_bits",
            "random_split",
            "random_fold_in",
        }
        chex.assert_trees_all_equal(jax.jit(rewritten)(*inputs), jax.jit(draws)(*inputs))


@pytest.mark.parametrize(("impl", "is_partitionable"), [("rbg", True), ("threefry2x32", False)])
def test_other_generators_are_left_alone(impl, is_partitionable):
    with jax.threefry_partitionable(is_partitionable):
        key = jax.random.key(1, impl=impl)
        assert REWRITER.call(Phase.PROGRAM, jax.random.bits, key) == jax.random.bits(key)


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

    rewritten = jax.value_and_grad(rewritten_for(Phase.FORWARD, convolve), (0, 1))
    inputs = normal(*image), normal(*kernel)
    assert "conv_general_dilated" not in primitives(rewritten, *inputs)
    expected = jax.value_and_grad(convolve, (0, 1))(*inputs)
    chex.assert_trees_all_close(jax.jit(rewritten)(*inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("fill", "join"), [(-np.inf, lax.max), (0.0, lax.add)])
@pytest.mark.parametrize(("strides", "padding"), [((1, 2, 2), "VALID"), ((1, 1, 3), "SAME")])
def test_poolings_from_slices_break_ties_alike(fill, join, strides, padding):
    def pool(x):
        y = lax.reduce_window(x, fill, join, (1, 3, 2), strides, padding)
        return jnp.sum(y * normal(*y.shape))

    rewritten, tied = (
        jax.value_and_grad(rewritten_for(Phase.FORWARD, pool)),
        normal(2, 7, 6).round(),
    )
    assert not any("window" in name for name in primitives(rewritten, tied))
    chex.assert_trees_all_close(jax.jit(rewritten)(tied), jax.value_and_grad(pool)(tied), atol=1e-5)
    for place in (0, 1):
        assert np.isnan(jax.jit(rewritten)(jnp.asarray(tied).at[0, 0, place].set(np.nan))[0])


def with_everything(x, w):
    image = lax.conv_general_dilated(
        x, w[..., None], (1,), "SAME", None, None, ("NHC", "IOH", "NHC")
    )
    noise = jax.random.normal(jax.random.key(0), (5000,)).sum()
    return FUNCTIONS["labels"](image, w).sum() + (w.T @ w).sum() + noise


def test_each_pass_finds_its_work_unless_it_is_off_or_meets_a_parameter_that_it_does_not_know():
    traced = jax.make_jaxpr(with_everything)(normal(3, 3, 4), normal(4, 4))
    assert REWRITER.passes_that_change(traced, COLUMN_MAJOR) == list(PASS_NAMES)
    assert Rewriter.of(CPU, ["windows"]).passes_that_change(traced, Storage()) == ["windows"]
    for rewriter in (Rewriter.of(CPU, False), Rewriter(Target("gpu"))):
        assert not rewriter.passes_that_change(traced, rewriter.storage(traced, 1000, 1))

    def with_a_new_parameter(jaxpr):
        is_new = {"conv_general_dilated", "dot_general", "random_bits"}
        return [
            eqn.replace(params=eqn.params | {"new": 1}) if eqn.primitive.name in is_new else eqn
            for eqn in jaxpr.eqns
        ]

    assert not REWRITER.passes_that_change(edited(traced, with_a_new_parameter), Storage())


def test_the_table_of_parameters_covers_this_version_of_jax():
    def gradient_of(function):
        return jax.grad(lambda x, w: function(x, w).sum(), (0, 1))

    unknown = {
        eqn.primitive.name
        for function in (with_everything, *FUNCTIONS.values())
        for eqn in equations(
            jax.make_jaxpr(gradient_of(function))(normal(3, 3, 4), normal(4, 4)).jaxpr
        )
        if not has_known_parameters(eqn)
    }
    # No pass changes these, though some look inside them.
    assert unknown <= {"cond", "custom_jvp_call", "empty2", "jit", "random_seed", "remat2"}
