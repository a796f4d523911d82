"""A branch equals the whole run that it stands for."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import optgrad as og
from optgrad.sweeps.execution import keeping
from optgrad.sweeps.spec.batches import batch_order
from tests.toys import X, Y, adam, parabola, regression, sgd, sweep

SPACE = og.grid(lr=[0.01, 0.03, 0.1])
OPTIONS = {"seeds": 2, "eval_every": 4}


def assert_same(branch, whole):
    xr.testing.assert_allclose(branch.data, whole.data, rtol=1e-4)
    xr.testing.assert_equal(branch.cost.examples, whole.cost.examples)
    for at in ("last", "best"):
        chex.assert_trees_all_close(branch.params(at=at), whole.params(at=at), rtol=1e-4)


@pytest.mark.parametrize("source", ["memory", "store", "too large to keep"])
def test_more_steps(source, tmp_path, monkeypatch, trained):
    options = OPTIONS | {"probes": [og.grad_norm]}
    whole = sweep(regression(), adam, SPACE, steps=12, **options)
    if source == "too large to keep":
        monkeypatch.setattr(keeping, "_KEPT_BYTES", 0)
    stored = {"store": tmp_path, "keep": "states"} if source == "store" else {}
    trunk = sweep(regression(), adam, SPACE, steps=6, **options, **stored)
    trained.clear()
    start_from = tmp_path if stored else trunk
    branch = sweep(regression(), adam, SPACE, steps=12, start_from=start_from, **options)
    assert [step for *_, step in trained] == [0] * 6 * (source == "too large to keep") + [6] * 6
    assert_same(branch, whole)
    assert (branch.cost.seconds.sel(step=8) > trunk.cost.seconds.sel(step=6)).all()


@pytest.mark.parametrize("make", [og.adam, optax.adam])
def test_cooldowns_from_a_trunk_at_a_constant_rate(make):
    def cooled(lr, total_steps, share):
        return make(og.warmup_stable_decay(lr, 0, total_steps, share * total_steps))

    trunk = sweep(regression(), lambda lr: make(lr), SPACE, steps=8, seeds=[7, 3])
    arguments = regression(), cooled, og.grid(lr=[0.1, 0.01], share=[0.1, 0.2])
    branch = sweep(*arguments, steps=10, seeds=[3], start_from=trunk)
    assert_same(branch, sweep(*arguments, steps=10, seeds=[3]))


def test_a_study_of_eight_lengths_does_under_045_of_the_updates():
    updates = []

    def cooled(lr, total_steps):
        return og.sgd(og.warmup_stable_decay(lr, 0, total_steps, total_steps // 5))

    def count(step):
        jax.debug.callback(count_one)
        return step

    def count_one():
        updates.append(1)

    trunk, lengths, options = None, range(5, 41, 5), {"probes": [count]}
    for steps in lengths:
        space = og.grid(lr=[0.1], steps=[steps * 4 // 5])
        trunk = sweep(parabola(), sgd, space, start_from=trunk, **options)
        space = og.grid(lr=[0.1], total_steps=[steps])
        branch = sweep(parabola(), cooled, space, steps=steps, start_from=trunk, **options)
        rates = 0.1 * np.minimum(1, (steps - np.arange(steps)) / (steps // 5))
        assert branch.params() == pytest.approx(np.prod(1 - rates), rel=1e-5)
    assert 0.3 < len(updates) / sum(lengths) < 0.45


def test_another_optimizer_gets_a_fresh_state_a_wider_type_and_the_length_that_is_left():
    def decaying(total_steps):
        return og.sgd(og.linear_decay(0.5, total_steps))

    trunk = sweep(parabola(), adam, SPACE, steps=3)
    with pytest.raises(ValueError, match=r"has no state\[0\]\.rate.*fresh_state=True"):
        sweep(parabola(), decaying, SPACE, steps=5, start_from=trunk)
    with jax.enable_x64():
        branch = sweep(parabola(), decaying, SPACE, steps=5, start_from=trunk, fresh_state=True)
    for lr in SPACE.axes["lr"].labels:
        x = np.asarray(branch.params(lr=lr))
        assert (x.dtype, x) == (np.float64, pytest.approx(trunk.params(lr=lr) * 0.5 * 0.75))


def test_the_order_of_examples_goes_on_when_the_batch_size_changes():
    def task(batch_size):
        return og.Task(
            lambda key: 0.0, lambda w, x, key: w * x.sum(), np.arange(50.0), batch_size=batch_size
        )

    trunk = sweep(task(4), og.sgd(1.0), og.grid(), steps=3)
    branch = sweep(task(16), og.sgd(1.0), og.grid(), steps=5, start_from=trunk)
    assert branch.params() == -batch_order(50, 1)(0, 0, 44).sum()
    assert branch.cost.examples.item() == 44
    assert sweep(task(16), og.sgd(1.0), og.grid(), epochs=2, start_from=trunk).params() == -2450


def test_diverged_and_stopped_runs_stay_so_and_pruning_works():
    space, options = og.grid(lr=[0.0, 0.1, 0.2, 1e30]), {"eval_every": 2, "patience": 2}
    trunk = sweep(parabola(), sgd, space, steps=6, **options)
    branch = sweep(parabola(), sgd, space, steps=14, start_from=trunk, **options)
    assert_same(branch, sweep(parabola(), sgd, space, steps=14, **options))
    assert branch.params(lr=0.0) == 1
    with pytest.raises(ValueError, match=r"lr=0, seed=0 was stopped"):
        sweep(parabola(), sgd, space, steps=14, start_from=trunk, eval_every=2, patience=3)
    pruned = sweep(
        parabola(), sgd, space, steps=14, start_from=trunk, prune=og.halving(4, 1), **options
    )
    assert pruned.data.pruned.values.ravel().tolist() == [True, True, False, False]
    assert pruned.params() == pytest.approx(0.8**14)
    with pytest.raises(ValueError, match="was pruned or is unfinished"):
        sweep(parabola(), sgd, space, steps=20, start_from=pruned, **options)


@pytest.mark.parametrize("length", [3, 4])
def test_a_trunk_may_end_between_evaluations_or_just_as_its_patience_does(length):
    task = og.Task(lambda key: 0.0, lambda w, x, key: abs(w - 3) if key is None else -w)
    arguments, options = (task, sgd, og.grid(lr=[1.0, 1.5])), {"eval_every": 2, "patience": 1}
    trunk = sweep(*arguments, steps=length, **options)
    branch = sweep(*arguments, steps=9, start_from=trunk, **options)
    assert_same(branch, sweep(*arguments, steps=9, **options))
    assert branch.params(lr=1.0, at="best") == 2


class Rate(NamedTuple):
    value: float


@pytest.mark.parametrize(
    "make",
    [
        optax.inject_hyperparams(optax.sgd),
        lambda lr: optax.GradientTransformation(
            lambda _: Rate(jnp.float32(lr)), lambda g, s, _: (-s.value * g, s)
        ),
    ],
)
def test_hyperparameters_in_the_state_are_the_branchs_own(make):
    trunk = sweep(parabola(), make(0.5), og.grid(), steps=2)
    branch = sweep(
        parabola(), lambda lr: make(lr), og.grid(lr=[0.0, 0.1, 0.2, 1.0]), steps=3, start_from=trunk
    )
    assert [branch.params(lr=lr) for lr in (0.0, 1.0)] == [0.25, 0]


def test_a_branch_of_a_branch_chooses_by_both_lengths():
    trunk = sweep(parabola(), og.sgd(0.5), og.grid(steps=[1, 2]))
    middle = sweep(parabola(), og.sgd(0.0), og.grid(start_step=[1, 2], steps=3), start_from=trunk)
    last = sweep(parabola(), og.sgd(0.0), og.grid(earlier_start_step=2), steps=4, start_from=middle)
    assert last.params() == 0.25


def test_another_tasks_curves_are_not_taken_over():
    trunk = sweep(regression(), adam, SPACE, steps=4, **OPTIONS)
    task = regression(validation=(X[50:70], -Y[50:70]))
    branch = sweep(task, adam, SPACE, steps=12, start_from=trunk, **OPTIONS)
    assert branch.data.val_loss.isnull().all(["lr", "seed"]).values.tolist() == [1, 1, 0, 0]


def test_a_stored_branch_resumes_only_from_the_same_trunk(tmp_path, trained):
    def branch(optimizer):
        trunk = sweep(parabola(), optimizer, SPACE, steps=3)
        trained.clear()
        return sweep(parabola(), sgd, SPACE, steps=5, start_from=trunk, store=tmp_path)

    xr.testing.assert_identical(branch(sgd).data, branch(sgd).data)
    assert not trained
    with pytest.raises(og.StoreError, match="start_from have changed"):
        branch(lambda lr: og.sgd(2 * lr))
    winner = og.grid(lr=[0.1])
    assert sweep(
        parabola(), sgd, winner, steps=6, start_from=og.load(tmp_path)
    ).params() == pytest.approx(0.9**6)
    with pytest.raises(ValueError, match=r"lr=0\.01, seed=0 is not among.*keep='states'"):
        sweep(parabola(), sgd, SPACE, steps=6, start_from=tmp_path)


WIDER = og.Task(lambda key: jnp.ones(2), lambda x, batch, key: x @ x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": WIDER}, r"params is float32\[\] there, and float32\[2\] here"),
        ({"optimizer": adam}, r"optimizer state .* it has no state\[0\]"),
        ({"optimizer": lambda lr: og.refresh_every(2, og.sgd(lr))}, "it has no state.timer"),
        ({"steps": 3}, "already taken 3 steps"),
        ({"seeds": 2}, "no seed 1"),
        ({"space": og.grid(lr=[0.5])}, r"no run with lr=0\.5"),
        ({"optimizer": og.sgd(0.1), "space": og.grid()}, "3 runs .* Add the axis 'lr'"),
        ({"start_from": None, "fresh_state": True}, "needs start_from"),
        ({"start_from": {"w": 1}}, "a sweep's result or its store"),
    ],
)
def test_what_does_not_fit_is_refused(changes, message):
    arguments = {"task": parabola(), "optimizer": sgd, "space": SPACE, "steps": 3}
    with pytest.raises((TypeError, ValueError), match=message):
        og.plan(**arguments | {"start_from": sweep(**arguments), "steps": 5} | changes)
