"""Losses whose derivatives are not those of their traced equations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from jax.experimental.ode import odeint

import optgrad as og
from optgrad.second_order.hessian import custom_rules, dense, matrix

_rng = np.random.default_rng(0)
X, W = np.float32(_rng.standard_normal((5, 3))), np.float32(_rng.standard_normal((3, 3)))
TIMES = np.linspace(0, 2, 4)


def with_tangent(rule, *, calls_itself=True):
    identity = jax.custom_jvp(lambda z: z)
    identity.defjvp(lambda z, t: (identity(*z) if calls_itself else z[0], rule(*z, *t)))
    return identity


@pytest.mark.parametrize(
    "custom",
    [
        with_tangent(lambda z, t: t - t.mean(0)),
        with_tangent(lambda z, t: t * jnp.cos(z), calls_itself=False),
    ],
    ids=["mixes examples", "asymmetric"],
)
def test_the_hessian_follows_the_rule_and_not_the_function(custom, monkeypatch):
    monkeypatch.setattr(matrix, "_CPU_BYTES", 2**10)

    def loss(w):
        return jax.nn.logsumexp(custom(X @ w), 1).sum()

    expected = jax.jit(jax.hessian(loss))(W).reshape(9, 9)
    np.testing.assert_allclose(og.hessian(loss)(W), expected, atol=1e-5)
    top = np.linalg.eigvalsh((expected + expected.T) / 2)[-1]
    assert og.sharpness(loss, W) == pytest.approx(top, rel=1e-4)


@pytest.mark.parametrize(
    "activation",
    [
        *(jax.nn.relu, jax.nn.softplus, jax.nn.log_softmax, jax.nn.softmax, jax.nn.log_sigmoid),
        lambda z: jax.vmap(jax.nn.relu, 1)(z.T),
        with_tangent(lambda z, t: t / (1 + z**2)),
    ],
)
def test_ordinary_rules_keep_the_shortcut(activation, monkeypatch):
    layers = []
    monkeypatch.setattr(matrix, "_CPU_BYTES", 2**10)
    monkeypatch.setattr(dense, "add_blocks", lambda matrix, *_: layers.append(1) or matrix)
    jax.eval_shape(og.hessian(lambda w: jnp.sin(activation(jnp.tanh(X @ w))).sum()), W)
    assert layers


@pytest.mark.parametrize(
    "rule", [lambda z, t: t.T, lambda z, t: t * z.mean(), lambda z, t: jnp.flip(t)]
)
def test_rules_that_mix_entries_are_found_inside_loops(rule):
    def loss(w):
        return jax.lax.fori_loop(0, 2, lambda _, z: with_tangent(rule)(z), w).sum()

    assert not custom_rules.are_regular(jax.make_jaxpr(loss)(W))


@jax.custom_vjp
def project(w):
    return X @ w


project.defvjp(lambda w: (project(w), None), lambda _, cotangent: (jnp.matmul(X.T, cotangent),))


def projected(w):
    return jnp.cosh(project(w)).sum()


@pytest.mark.parametrize(
    "function",
    [
        og.hessian(projected),
        lambda w: og.curvature(projected, w),
        lambda w: og.sharpness(projected, w),
        lambda w: og.newton().update(w, og.newton().init(w), w, value_fn=projected),
        lambda w: og.minimize(projected, w, optax.lbfgs()),
    ],
    ids=["hessian", "curvature", "sharpness", "newton", "minimize"],
)
def test_products_in_a_custom_rule_have_the_highest_precision(function):
    with jax.default_matmul_precision("bfloat16"):
        module = jax.jit(function).trace(W).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def misfit(curve):
    return jnp.sum((curve - 2 * np.exp(-0.7 * TIMES)) ** 2)


def integrated(p):
    return misfit(odeint(lambda y, t, rate: -rate * y, p[0], jnp.asarray(TIMES), p[1]))


def test_a_loss_through_odeint(x64):
    start = jnp.ones(2)
    expected = jax.jit(jax.hessian(lambda p: misfit(p[0] * jnp.exp(-p[1] * TIMES))))(start)
    np.testing.assert_allclose(og.hessian(integrated)(start), expected, atol=1e-5)
    assert og.check_gradient(integrated, start).uncertainty < 1e-3


def test_a_loss_with_reverse_mode_only():
    def loss(w):
        return jnp.cosh(project(w - 1)).sum()

    start, top = jnp.zeros(3), np.linalg.eigvalsh(X.T @ X)[-1]
    solution = og.minimize(loss, start)
    assert solution.converged
    np.testing.assert_allclose(solution.params, 1, atol=1e-3)
    assert og.sharpness(loss, solution.params) == pytest.approx(top, rel=1e-3)
    assert og.curvature(loss, solution.params).eigenvalues[-1] == pytest.approx(top, rel=1e-3)


def test_a_gradient_from_outside_jax():
    def outside(function, x):
        return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    bessel = jax.custom_vjp(lambda x: outside(scipy.special.i0, x))
    bessel.defvjp(lambda x: (bessel(x), x), lambda x, g: (g * outside(scipy.special.i1, x),))
    solution = og.minimize(lambda x: bessel(x - 2), 0.0, og.adam(0.1))
    assert solution.converged
    assert solution.params == pytest.approx(2, abs=0.01)
    with pytest.raises(TypeError, match="cannot differentiate that gradient"):
        og.hessian(bessel)(1.0)
