import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import optgrad as og
from optgrad.second_order.newton import minimization, trust_region


def rosenbrock(p):
    return jnp.sum(100 * (p[1:] - p[:-1] ** 2) ** 2 + (1 - p[:-1]) ** 2)


# name: (loss of x and y, start, |x| and |y| at a minimum, or None if there is none to reach)
SURFACES = {
    "near a maximum": (lambda x, y: x**4 / 4 - x**2 / 2 + y**2, (0.1, 1), (1, 0)),
    "toward a saddle": (lambda x, y: x**2 - y**2 + y**4, (1, 0), (0, 0.5**0.5)),
    "on a maximum": (lambda x, y: (x**2 - 1) ** 2 + (y**2 - 4) ** 2, (0, 0), (1, 2)),
    "on a flat maximum": (lambda x, y: x**6 / 6 - x**4 / 4 + 0 * y, (0, 0), (1, 0)),
    "zero diagonal": (lambda x, y: x * y + (x**4 + y**4) / 4, (0, 0), (1, 1)),
    "edge of the domain": (lambda x, y: x - jnp.log(x) + y**2, (10, 0), (1, 0)),
    "rosenbrock": (lambda x, y: rosenbrock(jnp.array([x, y])), (-1.2, 1), (1, 1)),
    "tiny units": (lambda x, y: 1e-12 * rosenbrock(jnp.array([x, y])), (-1.2, 1), (1, 1)),
    "badly scaled": (lambda x, y: rosenbrock(jnp.array([1e-5 * x, 1e5 * y])), (0, 0), (1e5, 1e-5)),
    "singular": (lambda x, y: (x - 2) ** 2 + 0 * y, (3, 3), (2, 3)),
    "quartic": (lambda x, y: (x - 1) ** 4 + y**4, (3, 1), (1, 0)),
    "cancelling": (lambda x, y: x**2 - y**2 + y**4 + 0.25, (10, 0), (0, 0.5**0.5)),
    "saturated": (lambda x, y: jnp.logaddexp(x - 1, 1 - x) + y**2, (30, 1), (1, 0)),
    "linear": (lambda x, y: x + y**2, (1, 1), None),
    "concave": (lambda x, y: -(x**2) - y**2, (0, 0), None),
    "logarithmic": (lambda x, y: y**2 - jnp.log(x), (1, 1), None),
    "inflection": (lambda x, y: x**3 + y**2, (1, 1), None),
    "nan": (lambda x, y: jnp.sqrt(x) + y, (-1, 1), None),
}


@functools.cache
def solver(has_x64, is_large):
    """One compiled program for all surfaces, for each precision and way of handling them."""
    losses = [lambda p, f=f: f(*p) for f, _, _ in SURFACES.values()]

    def solve(number, start):
        return og.minimize(lambda p: jax.lax.switch(number, losses, p), start, return_path=True)

    return jax.jit(solve), jax.jit(jax.vmap(lambda n, p: jax.lax.switch(n, losses, p), (None, 0)))


@pytest.mark.parametrize(("has_x64", "is_large"), [(False, False), (True, False), (True, True)])
@pytest.mark.slow
def test_newton_finds_minima_and_tells_the_truth(has_x64, is_large, monkeypatch):
    monkeypatch.setattr(trust_region, "_SMALL", 0 if is_large else 2)
    (solve, values), wrong = solver(has_x64, is_large), {}
    with jax.enable_x64(has_x64):
        for number, (name, (_, start, expected)) in enumerate(SURFACES.items()):
            solution = solve(number, np.array(start, float))
            is_right = bool(solution.converged) == (expected is not None)
            if expected:
                is_right &= np.allclose(
                    abs(solution.params), expected, 1e-3, 3e-4 * min(1, max(expected[1], 0.5))
                )
                # Another program computes these, and at a minimum of 0 it squares other roundings.
                losses = values(number, solution.path)
                is_right &= (np.diff(losses) <= (16 * np.finfo(losses.dtype).eps) ** 2).all()
            if not is_right:
                wrong[name] = solution.params, solution.steps, solution.reason
    assert not wrong


def test_convergence_is_quadratic_and_the_path_holds_its_end(x64):
    solution = og.minimize(lambda x: jnp.exp(x) - x, 1.0, max_steps=20, return_path=True)
    errors = np.asarray(solution.path)
    np.testing.assert_allclose(errors[3:6] / errors[2:5] ** 2, 0.5, rtol=0.03)
    assert errors.shape == (21,)
    assert (errors[int(solution.steps) :] == solution.params).all()


@pytest.mark.parametrize("condition", [1, 1e6, 1e12])
def test_the_textbook_step_solves_a_quadratic_at_once(condition, x64):
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((4, 4)))[0]
    matrix = rotation * np.geomspace(1, condition, 4) @ rotation.T

    def loss(p):
        return p["k"] * (p["x"] - 1) @ matrix @ (p["x"] - 1)

    params = {"x": jnp.zeros(4), "k": jnp.int32(3), "unused": 2.0}
    optimizer = og.chain(og.scale_by_newton(), og.scale_by_learning_rate(1.0))
    grads = jax.grad(loss, allow_int=True)(params)
    updates, _ = optimizer.update(grads, optimizer.init(params), params, value_fn=loss)
    np.testing.assert_allclose(updates.pop("x"), 1, rtol=1e-14 * condition)
    assert updates == {"k": 0, "unused": 0}


def test_a_regularization_path_reaches_scikit_learns_coefficients(x64):
    x, y = load_breast_cancer(return_X_y=True)  # Left unscaled, so badly conditioned.

    def fit(c):
        def loss(p):
            terms = optax.sigmoid_binary_cross_entropy(x @ p["w"] + p["b"], y)
            return c * terms.sum() + og.l2_penalty(p["w"]) / 2

        return og.minimize(loss, {"w": jnp.zeros(30), "b": 0.0})

    strengths = [0.01, 1, 100]
    solutions = jax.vmap(fit)(jnp.array(strengths))
    assert solutions.converged.all()
    for c, actual in zip(strengths, solutions.params["w"], strict=True):
        expected = LogisticRegression(C=c, solver="newton-cholesky", tol=1e-12).fit(x, y).coef_[0]
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_newton_in_a_sweep():
    result = og.sweep(
        og.tasks.bowl, og.newton, og.grid(condition=[1, 1e6]), steps=2, progress=False
    )
    assert (result.data.train_loss < 1e-10).all()


def bowl(p):
    return jnp.sum(abs(p - 2) ** 2)


@pytest.mark.parametrize(
    ("optimizer", "start"),
    [
        (og.sgd(og.warmup_cosine(0.1, 5, 500)), np.zeros(2)),
        (og.adam(0.1), np.zeros(2)),
        (optax.lbfgs(), np.zeros(2)),
        (og.random_search(), np.zeros(2)),
        (og.sgd(0.1), np.array([1j])),
    ],
)
def test_any_optimizer_converges(optimizer, start):
    solution = og.minimize(bowl, start, optimizer)
    assert solution.converged
    np.testing.assert_allclose(solution.params, 2, atol=1e-3)


@pytest.mark.parametrize("is_dense", [True, False])
def test_the_reason_is_truthful(is_dense, monkeypatch):
    monkeypatch.setattr(minimization, "_DENSE", 2 if is_dense else 0)

    def run(rate, curve, tolerance):
        def loss(p):
            return p[0] ** 2 + curve * p[1] ** 2

        return og.minimize(loss, jnp.array([1.0, 0]), og.sgd(rate), tolerance=tolerance)

    cases = {
        "gradient is small": (0.1, 1, 1e-2),
        "stopped changing": (0.1, 1, 0),
        "saddle": (0.5, -1, 1e-2),
        "step limit": (1e-5, 1, 1e-2),
        "not finite": (2, 1, 1e-2),
        "stalled away": (0, 1, 1e-2),
    }
    found = jax.vmap(run)(*jnp.array(list(cases.values())).T)
    assert [words in reason for words, reason in zip(cases, found.reason, strict=True)] == [
        True
    ] * 6
    assert found.converged.tolist() == [True, True] + [False] * 4
    assert found.steps[0] < found.steps[1] < 100
    assert np.isfinite(found.value).all()


def network():
    task = og.tasks.digits(width=6)
    return lambda p: task.loss(p, task.validation, None), task.init(jax.random.key(0))


def test_check_gradient_passes_right_gradients_in_float32():
    assert og.check_gradient(*network()).uncertainty < 0.1

    def awkward(p):
        return 1e4 + jnp.sin(300 * p[0]) + abs(p[1]) + jnp.log(p[2]) + (1e-4 * p[3]) ** 2 - 1e4

    assert og.check_gradient(awkward, jnp.array([0.3, 0, 1e-3, 1e4])).where.startswith("params[")


@pytest.mark.parametrize(
    "spoil", [lambda g: 1.05 * g, jnp.zeros_like, lambda g: g.at[1].set(jnp.nan)]
)
def test_check_gradient_names_a_wrong_leaf(spoil):
    def loss(p):
        return jnp.mean(jnp.tanh(p["a"] @ p["b"]) ** 2)

    params = {"a": jnp.linspace(-1, 1, 900).reshape(300, 3), "b": jnp.array([0.5, -1, 2])}
    right = jax.grad(loss)(params)
    for name in "ab":
        with pytest.raises(AssertionError, match=rf"wrong at params\['{name}'\]"):
            og.check_gradient(loss, params, right | {name: spoil(right[name])})
