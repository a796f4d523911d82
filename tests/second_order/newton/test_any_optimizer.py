"""`minimize` drives whatever can be driven, and names the cause where it cannot."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optgrad as og


def bowl(p):
    return jnp.sum((p - 2) ** 2)


def with_state(first, following):
    return optax.GradientTransformation(
        lambda params: first, lambda g, state, params=None: (-g / 10, following(state, g))
    )


def test_a_state_that_starts_as_a_python_integer_is_promoted():
    def update(g, total, params=None):
        total = total + g @ g
        return -g / jnp.sqrt(total) / 4, total

    optimizer = optax.GradientTransformation(lambda params: 0, update)
    start = np.array([1.6], np.float32)
    expected, total = start, 0
    for _ in range(3):
        move, total = update(2 * (expected - 2), total)
        expected = expected + move
    np.testing.assert_allclose(og.minimize(bowl, start, optimizer, max_steps=3).params, expected)


def test_optimizers_get_the_extra_arguments_that_they_want_and_no_others():
    # SAM refuses `value` and needs `grad_fn`.
    optimizer = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True)
    solution = og.minimize(bowl, jnp.zeros(2), optimizer)
    assert solution.converged
    np.testing.assert_allclose(solution.params, 2, atol=1e-3)


def test_lookahead_follows_its_fast_weights():
    optimizer = optax.lookahead(optax.sgd(0.1), 3, 0.5)
    params = optax.LookaheadParams.init_synced(jnp.zeros(2))
    state = optimizer.init(params)
    for _ in range(7):
        updates, state = optimizer.update(2 * (params.fast - 2), state, params)
        params = optax.apply_updates(params, updates)
    found = og.minimize(bowl, jnp.zeros(2), optimizer, max_steps=7)
    np.testing.assert_allclose(found.params, params.fast, rtol=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (og.adam, r"function adam, .* call it: minimize\(fn, params, adam\(...\)\)"),
        (functools.partial(optax.sgd, 0.1), "function sgd, "),
        (optax.MultiSteps, "function MultiSteps, "),
        (0.1, "Optax transformation, .* type float"),
        ((1.0, 2.0), "go in args="),
        (with_state(0, lambda state, g: state + g), r"changes shape .* \(\) to \(2,\)"),
        (with_state(None, lambda state, g: g), "changes its structure"),
        (with_state({"mode": "fast"}, lambda state, g: state), r"\['mode'\] is 'fast'"),
    ],
)
def test_clear_refusals(optimizer, message):
    with pytest.raises(TypeError, match=message):
        og.minimize(bowl, jnp.zeros(2), optimizer)
