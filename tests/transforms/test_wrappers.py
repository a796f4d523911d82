"""Averages of the weights, master weights, cautious updates, SAM and per-leaf rates."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optgrad as og
from optgrad.testing import assert_matches
from tests import plain
from tests.toys import regression, sweep

GRADIENTS = np.random.default_rng(0).standard_normal((30, 3)).astype(np.float32)


def walk(optimizer, start, gradients=GRADIENTS):
    """The weights after each step, and the last state."""

    def step(carry, g):
        w, state = carry
        updates, state = optimizer.update(jax.tree.map(lambda x: g.astype(x.dtype), w), state, w)
        w = optax.apply_updates(w, updates)
        return (w, state), w

    (_, state), path = jax.lax.scan(step, (start, optimizer.init(start)), gradients)
    return path, state


def test_the_average_weighs_each_step_by_a_power_of_the_decay():
    optimizer, start = og.with_ema(og.adam(0.1), 0.9), jnp.ones(3)
    path, state = walk(optimizer, start)
    expected = np.average(path, axis=0, weights=0.9 ** np.arange(30)[::-1])
    np.testing.assert_allclose(og.eval_params(state, path[-1]), expected, rtol=1e-5)
    np.testing.assert_array_equal(og.eval_params(optimizer.init(start), start), start)


@pytest.mark.parametrize("b1", [0.9, 1.0, og.linear_decay(0.5, 30, end=0.9)])
def test_schedule_free_evaluates_the_mean_of_its_iterates(b1):
    path, state = walk(og.schedule_free_sgd(0.1, b1=b1), jnp.ones(3))
    iterates = 1 - 0.1 * GRADIENTS.cumsum(0)
    np.testing.assert_allclose(og.eval_params(state, path[-1]), iterates.mean(0), rtol=1e-5)


def test_averages_are_found_under_masks():
    average, start = og.with_ema(og.sgd(0.1), 0.5), {"a": jnp.ones(3), "b": jnp.ones(3)}
    path, state = walk(average, start["a"])
    expected = {"a": og.eval_params(state, path[-1]), "b": path[-1]}
    for optimizer in (
        og.split({"a": True, "b": False}, average, og.sgd(0.1)),
        optax.partition({"a": average, "b": og.sgd(0.1)}, {"a": "a", "b": "b"}),
    ):
        last = dict.fromkeys(start, path[-1])
        actual = og.eval_params(walk(optimizer, start)[1], last)
        chex.assert_trees_all_close(actual, expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("inner", [og.adamw(1e-4), og.schedule_free_adamw(1e-4)], ids=["a", "b"])
def test_master_weights_follow_the_run_in_float32(dtype, inner):
    gradients = (GRADIENTS.repeat(20, axis=0) + 2).astype(dtype).astype(np.float32)
    start = jnp.ones(3, dtype)
    assert (walk(inner, start, gradients)[0] == 1).all()
    path, state = walk(og.chain(optax.clip(9.0), og.master_weights(inner)), start, gradients)
    precise, precise_state = walk(inner, jnp.ones(3), gradients)
    ours = path, og.eval_params(state, path[-1])
    for actual, expected in zip(
        ours, (precise, og.eval_params(precise_state, precise[-1])), strict=True
    ):
        assert actual.dtype == dtype
        np.testing.assert_allclose(
            np.float32(actual), expected, rtol=0.51 * float(jnp.finfo(dtype).eps)
        )


def test_state_that_starts_as_the_weights_can_be_donated_with_them():
    for optimizer in (og.with_ema(og.sgd(0.5)), og.master_weights(og.schedule_free_sgd(0.5))):
        w = jnp.ones(3)
        step = jax.jit(optimizer.update, donate_argnums=(1, 2))
        np.testing.assert_allclose(step(jnp.ones(3), optimizer.init(w), w)[0], -0.5)


@pytest.mark.parametrize("whole", [og.adam(0.1), optax.adam(0.1)], ids=["ours", "Optax's"])
def test_cautious_knows_a_step_from_a_direction(whole):
    assert_matches(og.cautious(whole), og.chain(og.cautious(og.scale_by_adam()), og.constant(0.1)))


def test_sam_in_a_sweep_equals_its_formula():
    def uphill(grads, state, params, value_fn):
        worst = optax.tree.add_scale(params, 0.3 / optax.tree.norm(grads), grads)
        return jax.grad(value_fn)(worst), state

    by_hand = optax.chain(
        optax.GradientTransformationExtraArgs(lambda _: (), uphill), optax.adam(0.1)
    )
    task, space = regression(), og.grid(rho=[0.1, 0.3])
    result = sweep(task, lambda rho: og.sam(og.adam(0.1), rho), space, steps=7)
    expected, _ = plain.loop(task, by_hand, 0, [7], extras=lambda _, g, loss: {"value_fn": loss})
    plain.assert_cell_equals(result.data.sel(rho=0.3), expected)


def test_each_leaf_gets_its_own_factor_or_schedule():
    start = {"body": [jnp.zeros(3), jnp.zeros(3)], "head": jnp.zeros(3)}
    factors = {"body": 0.5, "head": og.linear_decay(1.0, 2)}
    for given in (factors, lambda name, leaf: factors[name.partition("/")[0]]):
        path, _ = walk(og.chain(og.sgd(1.0), og.scale_by_leaf(given)), start, np.ones((3, 3)))
        assert path["body"][1][:, 0].tolist() == [-0.5, -1, -1.5]
        assert path["head"][:, 0].tolist() == [-1, -1.5, -1.5]


def test_degenerate_lengths_of_warmup_stable_decay():
    def values(*lengths):
        return og.warmup_stable_decay(1.0, *lengths)(np.arange(4)).tolist()

    assert values(0, 4, 0) == [1, 1, 1, 1]
    assert values(0, 4, 4) == [1, 0.75, 0.5, 0.25]
    assert values(2, 4, 2) == [0, 0.5, 1, 0.5]
    assert og.warmup_stable_decay(1.0, 0.1 * 7, 7, 0.9 * 7)(7) == pytest.approx(0, abs=1e-6)


W = {"a": jnp.ones((2, 2)), "b": jnp.ones((2, 2))}
NONSENSE = {
    "precondition_frequency=0 .* from 1": lambda: og.soap(0.1, precondition_frequency=0),
    "frequency=0.5": lambda: og.refresh_every(0.5, og.identity()),
    "max_precond_dim=-1": lambda: og.shampoo(0.1, max_precond_dim=-1),
    "alpha=-1": lambda: og.ademamix(0.1, alpha=-1),
    r"b1=0 .* \(0, 1\]": lambda: og.schedule_free_adamw(b1=0),
    "learning_rate=-1": lambda: og.schedule_free_sgd(-1, 5),
    "rho=-1": lambda: og.sam(og.sgd(0.1), -1),
    "value_fn=loss": lambda: og.sam(og.sgd(0.1)).update(W, og.sam(og.sgd(0.1)).init(W), W),
    r"update\(grads, state, params\)": lambda: (o := og.with_ema(og.sgd(1))).update(W, o.init(W)),
    "with_ema comes before": lambda: og.chain(og.with_ema(og.scale_by_adam()), og.constant(1.0)),
    "cannot tell": lambda: jax.jit(lambda rate: og.cautious(optax.adam(rate)))(0.1),
    "exclude names 'haed'": lambda: og.muon(0.1, exclude="haed").init(W),
    "must be an optax.contrib": lambda: og.as_matrices(og.identity(), dimension_numbers=1).init(W),
    r"no factor for params\['b'\]": lambda: og.scale_by_leaf({"a": 1}).init(W),
    "factor of 'a'=-1": lambda: og.scale_by_leaf({"a": -1, "b": 1}).init(W),
    "need 1 boundaries": lambda: og.join_schedules([1.0, 2.0], [1, 2]),
    "must be in order": lambda: og.join_schedules([1.0, 2.0, 3.0], [5, 2]),
    "b1's part=1.5": lambda: og.adam(b1=og.join_schedules([0.9, 1.5], [3])),
    "together they must": lambda: og.warmup_stable_decay(0.1, 6, 10, 5),
    "a matrix for each axis": lambda: og.in_eigenbasis(og.identity(), og.identity()).init(W),
    "leave out packed": lambda: og.in_eigenbasis(og.packed(og.adam())).init(W),
    "in_eigenbasis changes": lambda: og.in_eigenbasis(og.schedule_free_sgd()).init(W),
    "as_matrices changes": lambda: og.as_matrices(og.with_ema(og.sgd(1))).init(W),
    "packed changes": lambda: og.packed(og.schedule_free_sgd()).init(W),
    "has no examples": lambda: og.minimize(jnp.cos, 1.0, optimizer=optax.contrib.dpsgd(1, 1, 1, 0)),
}


@pytest.mark.parametrize("message", NONSENSE)
def test_nonsense_is_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        NONSENSE[message]()
