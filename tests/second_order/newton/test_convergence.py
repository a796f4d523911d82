"""`converged` is true at minima, and nowhere else."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optgrad as og
from optgrad.compiler.options import QUICK_CPU_OPTIONS
from optgrad.second_order.newton import minimization
from optgrad.second_order.newton.verdict import local_model

_rng = np.random.default_rng(0)
# JAX can remember how it converted a float64 array, so data that both precisions share are float32.
YEARS = np.arange(1990, 2021, dtype=np.float32)
TREND = np.float32(0.05 * (YEARS - 2005) ** 2 + 0.3 * (YEARS - 2005) + _rng.standard_normal(31))
LEAST_SQUARES = np.polyfit(YEARS - 2005, TREND, 2, full=True)[1][0]
X = np.float32(_rng.standard_normal(40))
# Every example in the group is positive, so the group's coefficient has no finite best value.
GROUP = np.arange(40) < 5
LABELS = GROUP | (X + _rng.standard_normal(40) > 0)
QUICKLY = {"xla_backend_optimization_level": 0} | QUICK_CPU_OPTIONS


def entropy(logits, labels):
    return optax.sigmoid_binary_cross_entropy(logits, labels).mean()


def years(a, b, c, d):
    return jnp.sum((a * YEARS**2 + b * YEARS + c - TREND) ** 2)


def beale(x, y, *_):
    return sum((c - x + x * y**n) ** 2 for n, c in enumerate([1.5, 2.25, 2.625], 1))


# name: (loss of four variables, start, the lowest loss or None if there is no minimum).
# A run may fail on these, but must not claim to have converged above the lowest loss.
TRAPS = {
    "offset variable": (lambda x, *_: jnp.cosh(x - 1e5), [1e5 + 30], 1),
    "coarse variable": (lambda x, *_: jnp.cosh(x - 1e7), [1e7 + 30], 1),
    "years": (years, [], LEAST_SQUARES),
    "product of four": (lambda a, b, c, d: (a * b * c * d - 1) ** 2, [], 0),
    "curved way down": (lambda x, y, *_: (y - x**2) * (y - 3 * x**2), [], None),
    "inflection beside a quartic": (lambda x, y, *_: x**3 + y**4, [1, 1], None),
    "separable": (lambda a, b, *_: entropy(a * X + b, X > 0), [], None),
    "separating dummy": (lambda a, b, c, _: entropy(a * X + b + c * GROUP, LABELS), [], None),
    "separating baseline": (lambda a, b, c, _: entropy(a * X + b + c * ~GROUP, LABELS), [], None),
    "curved asymptote": (beale, [-2, 2], 0),
    "plateau": (lambda x, *_: 1 - jnp.exp(-(x**2)), [30], 0),
    "far from a well": (lambda x, y, *_: y**2 - jnp.exp(-((x - 500) ** 2)), [0, 1], -1),
    "beside a pole": (lambda x, y, *_: 1 / (x - 1) + y**2, [1 + 1e-6, 1], None),
}
# These must converge.
MINIMA = {
    "unused variables": (lambda x, y, *_: (x - 2) ** 2 + 0 * jnp.tanh(y), [3, 3], 0),
    "quartic": (lambda x, y, *_: 1 + (x + y - 1) ** 4, [3], 1),
    "on a quartic": (lambda x, y, *_: x**4 + y**4, [], 0),
    "not the lowest": (lambda x, *_: x**4 - x**6, [0.3], 0),
    "curved valley": (lambda a, b, *_: (a * b - 1) ** 2 + 1, [2, 0.1], 1),
    "exact fit": (lambda a, b, c, _: jnp.mean((a * X + b + c - 2 * X - 1) ** 2), [], 0),
    "normalized": (lambda a, b, *_: (a**2 + 3 * b**2) / (a**2 + b**2), [1, 0.5], 1),
}


@pytest.mark.parametrize(
    ("has_x64", "optimizer", "is_dense"), [(False, None, True), (True, optax.lbfgs(), False)]
)
@pytest.mark.slow
def test_converged_only_at_a_minimum(has_x64, optimizer, is_dense, monkeypatch):
    monkeypatch.setattr(minimization, "_DENSE", 4 if is_dense else 0)
    cases, wrong = TRAPS | MINIMA, {}
    losses = [lambda p, f=f: f(*p) for f, _, _ in cases.values()]
    # One program serves all cases, since compiling takes far longer than running.
    loss = jax.jit(lambda p, number: jax.lax.switch(number, losses, p))

    def solve(number, start, tolerance):
        return og.minimize(loss, start, optimizer, tolerance=tolerance, args=(number,))

    solve = jax.jit(solve, compiler_options=QUICKLY)
    with jax.enable_x64(has_x64):
        for number, (name, (_, start, lowest)) in enumerate(cases.items()):
            for tolerance in (0.0, 1e-3):
                found = solve(
                    number, np.pad(np.array(start, float), (0, 4 - len(start))), tolerance
                )
                is_lowest = lowest is not None and found.value - lowest < 3e-3 * max(1, lowest)
                if (found.converged and not is_lowest) or (name in MINIMA and not found.converged):
                    wrong[name, tolerance] = found.value, found.reason
                if name in ("plateau", "separable") and not tolerance:
                    assert "cannot tell, since the loss is level" in found.reason
    assert not wrong


def test_newton_goes_all_the_way_in_a_variable_with_an_offset(x64):
    solution = og.minimize(lambda t: jnp.cosh((t - 1.7e9) / 0.01), 1.7e9 + 0.3)
    assert solution.converged
    assert solution.value == pytest.approx(1, abs=1e-9)


def test_a_constant_in_the_loss_does_not_hide_the_gradient():
    solution = og.minimize(lambda x: 1e8 + (x - 1) ** 2, 0.0, og.sgd(0.1))
    assert solution.converged
    assert solution.params == pytest.approx(1, abs=0.01)


def test_no_badly_conditioned_fit_converges_above_its_lowest_loss():
    rng, powers = np.random.default_rng(0), np.vander(YEARS - 2005, 3)
    sizes = 10 ** rng.uniform(-1, 2, (40, 3)) / powers.std(axis=0).clip(1)
    targets = sizes * rng.standard_normal((40, 3)) @ powers.T + rng.standard_normal((40, 31))
    lowest = np.linalg.lstsq(powers, targets.T)[1]

    def fit(y):
        def loss(w):
            return jnp.sum((np.vander(YEARS, 3) @ w - y) ** 2)

        return og.minimize(loss, jnp.zeros(3), optax.lbfgs(), max_steps=100)

    fits = jax.jit(lambda ys: jax.lax.map(fit, ys), compiler_options=QUICKLY)(targets)
    is_above = fits.value > 1.05 * lowest
    assert is_above.sum() >= 10
    assert not (fits.converged & is_above).any()


@pytest.mark.slow
def test_one_faint_negative_curvature_among_thousands():
    # The reflection keeps that direction off the axes, where a diagonal would give it away.
    normal = np.random.default_rng(0).standard_normal(2000)
    normal[0] = np.linalg.norm(normal)
    normal /= np.linalg.norm(normal)

    def status(lowest):
        def loss(x):
            y = x - 2 * normal * (normal @ x)
            return jnp.sum(jnp.linspace(1e-3, 1, 2000).at[0].set(lowest) * y**2) / 2

        return og.minimize(loss, jnp.zeros(2000), optax.lbfgs()).status

    statuses = jax.jit(jax.vmap(status), compiler_options=QUICKLY)(jnp.array([-2e-4, 0, 2e-4]))
    assert statuses.tolist() == [3, 0, 0]


def test_it_says_when_the_products_run_out(monkeypatch):
    monkeypatch.setattr(minimization, "_DENSE", 0)
    monkeypatch.setattr(local_model, "_MAX_PRODUCTS", 2)
    solution = og.minimize(lambda x: jnp.sum(jnp.cumsum(x) ** 2), jnp.zeros(8), og.sgd(0.01))
    assert not solution.converged
    assert "cannot tell, since the Hessian" in solution.reason


def test_a_fit_that_is_drawn_into_a_pole_has_not_converged(x64):
    # Where the numerator and the denominator both vanish at one input, the model can take any
    # value there. The loss falls toward that point in an ever narrower valley.
    rng, x = np.random.default_rng(1), 4 / np.arange(1, 12) ** 1.5
    y = 0.2 * (x**2 + 0.2 * x) / (x**2 + 0.1 * x + 0.15) + 0.005 * rng.standard_normal(11)

    def loss(p):
        return jnp.sum((p[0] * (x**2 + p[1] * x) / (x**2 + p[2] * x + p[3]) - y) ** 2)

    starts = 35 * np.exp(0.7 * rng.standard_normal((300, 4)))
    solve = jax.jit(lambda start: og.minimize(loss, start, max_steps=300), compiler_options=QUICKLY)
    ends = [solve(start) for start in starts]
    denominators = np.array([x**2 + end.params[2] * x + end.params[3] for end in ends])
    is_at_pole = abs(denominators).min(axis=1) < 1e-7
    converged = np.array([end.converged for end in ends])
    assert is_at_pole.sum() > 3
    assert converged.sum() > 3
    assert not converged[is_at_pole].any()
