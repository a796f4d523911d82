"""Faults that optimizer libraries are known for, each with its right value."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import optgrad as og
from optgrad.testing import assert_matches

OPTIMIZERS = {
    "sgd": functools.partial(og.sgd, momentum=0.9),
    "rmsprop": functools.partial(og.rmsprop, centered=True),
    **{n: getattr(og, n) for n in ["adamw", "nadam", "amsgrad", "adagrad", "lion", "lamb", "muon"]},
    **{n: getattr(og, n) for n in ["ademamix", "schedule_free_adamw", "soap", "shampoo"]},
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def repeat(transform, params, grads, steps=1):
    """The last update and state after many steps on one gradient."""

    def step(state, _):
        return transform.update(grads, state, params)[::-1]

    state, updates = jax.lax.scan(step, transform.init(params), length=steps)
    return jax.tree.map(lambda x: x[-1], updates), state


def test_moments_in_low_precision_do_not_stall():
    one = jnp.ones(2, jnp.bfloat16)
    update, state = repeat(og.adam(1.0), one, one, 5000)
    np.testing.assert_allclose(state[0].second[0].moment, 1 - 0.999**5000, rtol=1e-3)
    assert update.dtype == jnp.bfloat16
    assert update.tolist() == [-1, -1]


@every_optimizer
def test_float16_gives_what_float32_does(make):
    def update(dtype, lr):
        grads = jnp.array([[0, 1e-3], [6e4, -2]], jnp.float16).astype(dtype)
        return repeat(make(lr), jnp.ones((2, 2), dtype), grads, 3)[0]

    half, single = jax.jit(lambda lr: (update(jnp.float16, lr), update(jnp.float32, lr)))(0.1)
    assert half.dtype == jnp.float16
    np.testing.assert_allclose(half, single, rtol=2e-3, atol=1e-7, equal_nan=False)


def test_state_keeps_its_dtype_under_traced_hyperparameters():
    def run(b1):
        optimizer = og.chain(optax.trace(b1), og.adam(0.1, b1, eps=b1 * 1e-8))
        return repeat(optimizer, jnp.ones(2, jnp.bfloat16), jnp.ones(2), 3)[0]

    assert (jax.vmap(run)(jnp.array([0.5, 0.9])) < 0).all()


@pytest.mark.parametrize("b2", [0.999999, 1 - 1e-8])
def test_bias_correction_keeps_its_digits(b2):
    def first(b2):
        return repeat(og.adam(1.0, b2=b2), 0.0, 1.0)[0]

    np.testing.assert_allclose([first(b2), jax.jit(first)(b2)], -1, rtol=1e-6)


def test_a_scheduled_decay_is_corrected_by_its_product():
    decay = og.linear_decay(0.5, 4, end=0.9)
    update, _ = repeat(og.scale_by_bias_correction(decay), 0.0, 1.0, 3)
    assert float(update) == pytest.approx(1 / (1 - 0.5 * 0.6 * 0.7))
    scheduled = og.adam(1.0, decay, decay, og.constant(0.0))
    assert float(repeat(scheduled, 0.0, 3.0, 3)[0]) == pytest.approx(-1)


@every_optimizer
def test_derivatives_at_a_zero_gradient_are_finite_in_float32(make):
    def total(grads):
        return repeat(make(0.1), jnp.ones((2, 2)), grads, 2)[0].sum()

    assert np.isfinite(jax.jit(jax.grad(total))(jnp.array([[0.0, 1.0], [0.0, 0.0]]))).all()


@pytest.mark.parametrize("options", [{}, {"eps_in_sqrt": True}, {"bias_correction": True}])
def test_a_variance_never_rounds_below_zero(options):
    grads = jnp.linspace(0.1, 10, 100)
    update, _ = repeat(og.rmsprop(1.0, centered=True, **options), grads, grads, 500)
    assert np.isfinite(update).all()
    assert (update < 0).all()


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ((og.sgd(0.1), og.add_decayed_weights(0.1)), "add_decayed_weights .* Move it before"),
        ((og.constant(0.1), og.chain(og.add_l1_penalty(0.1))), "add_l1_penalty .* Move it before"),
        ((og.adam(), og.cosine_decay(1.0, 10)), "cosine_decay .* would climb"),
        ((og.muon(0.1), og.sgd(0.1)), "would climb"),
        ((og.sgd(0.1), og.scale_by_adam()), "scale_by_adam .* cancel the rate"),
        ((og.proximal_l1(0.1, 0.1), og.sgd(0.1)), "Move it to the end"),
        ((og.scale_by_adam, og.sgd(0.1)), "Call a stage's function"),
    ],
)
def test_stages_in_the_wrong_order_are_refused(stages, message):
    with pytest.raises((ValueError, TypeError), match=message):
        og.chain(*stages)


@every_optimizer
def test_leaves_that_are_not_trainable_stay(make):
    params = {"n": jnp.int32(2**30 + 1), "m": jnp.int32(5), "on": True, "frozen": 2.0, "w": 1.0}
    no_gradient = np.zeros((), jax.dtypes.float0)
    grads = {"n": no_gradient, "m": jnp.int32(1), "on": None, "frozen": None, "w": 1.0}
    optimizer = make(0.5)
    _, state = optimizer.update(grads, optimizer.init(params), params)
    result = optax.apply_updates(params, optimizer.update(grads, state, params)[0])
    assert result.pop("w") < 1
    assert result == {"n": 2**30 + 1, "m": 5, "on": True, "frozen": 2}


@every_optimizer
def test_complex_parameters_descend(make):
    z, optimizer = jnp.array([[1 + 2j, -1j], [0.5, 2 - 1j]]), make(0.01)
    update, _ = repeat(og.chain(optax.clip_by_global_norm(1.0), optimizer), z, z, 2)
    assert jnp.vdot(z, update).real < 0


def test_complex_adam_has_a_real_second_moment():
    z = jnp.array([1 + 2j, -1j])
    update, state = repeat(og.adam(0.1), z, z, 3)
    assert state[0].second[0].moment.dtype == jnp.float32
    np.testing.assert_allclose(update, -0.1 * z / abs(z), rtol=1e-5)


def test_degenerate_lengths():
    steps = jnp.arange(6)
    np.testing.assert_allclose(og.warmup_cosine(1.0, 4, 4)(steps), [0, 0.25, 0.5, 0.75, 1, 0])
    np.testing.assert_allclose(og.warmup_cosine(1.0, 0, 4)(steps), og.cosine_decay(1.0, 4)(steps))
    assert np.isfinite(jax.grad(lambda w: og.warmup_cosine(1.0, w, w)(0))(0.0))


def test_long_runs():
    with pytest.raises(ValueError, match="2,147,483,647, the limit"):
        og.cosine_decay(1.0, 2**32)
    assert float(og.inverse_sqrt_decay(1.0)(2**40)) == pytest.approx(2**-20)
    assert og.step_decay(1.0, 2**30)(jnp.array([2**30 - 1, 2**30])).tolist() == [1, 0.5]
    schedule = og.linear_decay(1.0, 10, end=0.5)
    state = schedule.init(0.0)._replace(step=jnp.int32(2**31 - 1))
    assert schedule.update(1.0, schedule.update(1.0, state)[1])[0] == -0.5


NONSENSE = {
    r"learning_rate=-1 .* at least 0": lambda: og.adam(-1),
    r"b1=1.5 .* in \[0, 1\)": lambda: og.amsgrad(0.1, b1=1.5),
    "b2=1 ": lambda: og.lamb(0.1, b2=1),
    "momentum=1.0": lambda: og.sgd(0.1, jnp.array(1.0)),
    "eps=nan": lambda: og.adagrad(0.1, eps=np.nan),
    "beta=-0.1": lambda: og.muon(0.1, beta=-0.1),
    "strength=-1": lambda: og.proximal_l1(-1, 0.1),
    "every=0": lambda: og.step_decay(0.1, 0),
    "milestones=-3": lambda: og.milestone_decay(0.1, [5, -3]),
    "b1's end=1.2": lambda: og.adam(b1=og.linear_decay(0.9, 10, end=1.2)),
    "learning_rate must be a number or a schedule": lambda: og.sgd("0.1"),
    "peak must be a number": lambda: og.warmup_cosine(og.constant(1.0), 1, 2),
    r"update\(grads, state, params\)": lambda: og.adamw().update(1.0, og.adamw().init(1.0)),
    "scale_by_trust_ratio": lambda: og.packed(og.lamb(0.1)),
    "the mask of": lambda: og.packed(og.adamw(mask={"w": True})),
    "another library": lambda: og.packed(og.chain(optax.clip_by_block_rms(1.0))),
}


@pytest.mark.parametrize("message", NONSENSE)
def test_nonsense_is_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        NONSENSE[message]()


def test_the_current_rate_can_be_read():
    schedule = og.linear_decay(1.0, 10)
    injected = optax.inject_hyperparams(optax.sgd)
    for make in (og.adamw, og.muon, lambda s: s, injected):
        assert float(og.learning_rate(repeat(make(schedule), 1.0, 1.0, 4)[1])) == pytest.approx(0.7)
    with pytest.raises(ValueError, match="records no learning rate"):
        og.learning_rate(optax.adam(0.1).init(1.0))
    assert float(og.scale_for_batch_size(schedule, 64, 16)(5)) == 2


def test_repr_shows_stages_and_values():
    assert repr(og.adamw(og.constant(0.1), b1=0.8, mask=og.matrices_only)) == (
        "chain(\n"
        "    scale_by_adam(b1=0.8, b2=0.999, eps=1e-08, eps_root=0.0),\n"
        "    add_decayed_weights(weight_decay=0.0001, mask=matrices_only),\n"
        "    scale_by_learning_rate(learning_rate=constant(value=0.1)),\n"
        ")"
    )


def test_hypergradients_match_finite_differences(x64):
    def final_loss(values):
        peak, warmup, total, b1, b2, decay = values
        optimizer = og.adamw(og.warmup_cosine(peak, warmup, total), b1, b2, weight_decay=decay)

        def loss(w):
            return (w[0] - 1) ** 2 + 3 * w[1] ** 4  # w[2] never has a gradient.

        def step(carry, _):
            updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
            return (carry[0] + updates, state), None

        start = jnp.array([-1.0, 1.0, 1.0])
        return loss(jax.lax.scan(step, (start, optimizer.init(start)), length=30)[0][0])

    point, nudges = np.array([0.05, 5.5, 40.5, 0.8, 0.99, 0.1]), 1e-6 * np.eye(6)
    losses = jax.jit(jax.vmap(final_loss))
    numeric = (losses(point + nudges) - losses(point - nudges)) / 2e-6
    chex.assert_trees_all_close(jax.jit(jax.grad(final_loss))(point), numeric, rtol=1e-5)


shapes = array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3).map(np.ones)
trees = st.recursive(
    shapes,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
decays = st.floats(0, 0.99)


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(trees, st.floats(1e-5, 10), decays, decays, st.floats(1e-8, 0.1), st.booleans())
def test_adamw_matches_optax_on_any_tree(tree, rate, b1, b2, eps, nesterov):
    ours, theirs = (each.adamw(rate, b1, b2, eps, nesterov=nesterov) for each in (og, optax))
    assert_matches(ours, theirs, params=[tree], steps=30)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.floats(1e-6, 10), st.integers(0, 100), st.integers(1, 100), st.floats(0, 1))
def test_warmup_cosine_matches_optax_for_any_arguments(peak, warmup, decay, share):
    steps, total, end = jnp.arange(220), warmup + decay, share * peak
    expected = optax.warmup_cosine_decay_schedule(0, peak, warmup, total, end)(steps)
    actual = og.warmup_cosine(peak, warmup, total, end=end)(steps)
    np.testing.assert_allclose(actual, expected, atol=1e-6 * peak)
