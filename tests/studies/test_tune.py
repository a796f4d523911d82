"""Searches find good settings, at an equal budget, and the same ones every time."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import optuna
import pytest
import xarray as xr

import optgrad as og
from optgrad.studies import search
from tests.toys import adam, parabola, sgd

RATES = {"lr": og.log_uniform(1e-4, 1e4)}


def tune(*arguments, **options):
    return og.tune(*arguments, **{"steps": 6, "budget": 24, "progress": False} | options)


def valley(x=0.0, y=0.0, kind="a"):
    """The loss is a function of the hyperparameters alone, and least at x = 0.3, y = 100, "b"."""

    def loss(w, batch, key):
        return 0 * w + (x - 0.3) ** 2 + (jnp.log10(y) - 2) ** 2 / 16 + (kind != "b")

    return og.Task(lambda key: 0.0, loss)


def test_it_beats_as_many_sobol_points_and_compiles_once(compilations):
    ranges = {"x": og.uniform(-1, 1), "y": og.log_uniform(1e-3, 1e5), "kind": ["a", "b"]}
    plain = og.sweep(valley, og.sgd(0.1), og.sobol(48, **ranges), steps=6, progress=False)
    result = tune(valley, og.sgd(0.1), ranges, budget=48)
    assert result.best().value < min(1e-2, plain.best().value / 3)
    assert not result.best().on_edge
    compilations.clear()
    tune(parabola(), lambda lr: og.sgd(lr, 0.123), RATES)
    assert len(compilations) == 3  # To start, to train and to evaluate.


def test_each_optimizer_spends_the_same_and_steers_clear_of_divergence():
    result = tune(parabola(), {"sgd": sgd, "adam": adam}, {"lr": og.log_uniform(1e-4, 1e12)})
    table = result.to_dataframe()
    reached = np.where(
        table.query("step == 6").pruned | (table.query("step == 6").diverged_at <= 2), 2, 6
    )
    spent = table.query("step == 6").assign(reached=reached).groupby("optimizer").reached.sum()
    assert ((spent > 23 * 6) & (spent <= 24 * 6)).all()
    diverged = result.data.diverged.sel(optimizer="sgd", seed=0)
    assert diverged[:12].sum() > 2 * diverged[12:].sum()
    assert result.best(optimizer="sgd").hyperparams["lr"] == pytest.approx(1, abs=0.5)
    with pytest.raises(ValueError, match="independent trials"):
        result.budget()


def test_hopeless_runs_are_dropped_and_slow_starters_are_not():
    def optimizer(delay, lr):
        # The longer it waits, the further it goes.
        return og.sgd(lambda t: lr * (t >= delay) * (1 + delay) ** 2 / 30)

    line = og.Task(lambda key: 0.0, lambda w, batch, key: w)
    ranges = {"delay": og.uniform(0, 8), "lr": [1.0]}
    assert tune(line, optimizer, ranges, steps=12).best().hyperparams["delay"] > 6
    result = tune(
        parabola(),
        sgd,
        {"lr": og.log_uniform(1e-4, 1)},
        sampler=optuna.samplers.RandomSampler(seed=0),
    )
    data = result.data.sel(seed=0)
    assert data.pruned.sum() > 3
    assert data.lr.where(data.pruned).max() < data.lr[12:].where(~data.pruned[12:]).min()


def test_a_winner_at_the_end_of_a_range_is_flagged_also_when_loaded(tmp_path):
    result = tune(parabola(), sgd, {"lr": og.log_uniform(1e-5, 1e-2)}, store=tmp_path)
    assert result.best().on_edge == og.load(tmp_path).best().on_edge == ("lr",)
    assert og.load(tmp_path).params() == result.params()
    with pytest.raises(og.StoreError, match="'seeds': \\[1\\]"):
        tune(parabola(), sgd, RATES, store=tmp_path, seed=1)
    assert (
        tune(parabola(), sgd, {"lr": og.log_uniform(1e-5, 1e-2)}, budget=4, seeds=2).best().on_edge
    )


@pytest.mark.parametrize("sampler", [None, optuna.samplers.TPESampler(seed=1, n_startup_trials=4)])
def test_it_repeats_from_its_seed_and_resumes_from_a_store(tmp_path, monkeypatch, trained, sampler):
    arguments, options, tell = (
        (parabola(), sgd, RATES),
        {"sampler": sampler, "budget": 12},
        search.Search.tell,
    )
    expected, whole = tune(*arguments, **options).data, len(trained)

    def fail_later(self, *scores):
        if len(self.limits) > 7:
            raise InterruptedError
        tell(self, *scores)

    trained.clear()
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):  # noqa: PT012
        patch.setattr(search.Search, "tell", fail_later)
        tune(*arguments, **options, store=tmp_path)
    xr.testing.assert_identical(tune(*arguments, **options, store=tmp_path).data, expected)
    xr.testing.assert_identical(og.load(tmp_path).data, expected)
    assert len(trained) == whole
    assert sampler or not np.isin(tune(*arguments, seed=1, budget=4).data.lr, expected.lr).any()


def test_the_result_ranks_by_the_metric_that_was_tuned(tmp_path):
    task = dataclasses.replace(parabola(), metrics=lambda x, batch: {"size": -abs(x - 0.5)})
    options = {"metric": "size", "maximize": True, "steps": 1, "store": tmp_path}
    result = tune(task, sgd, {"lr": og.uniform(0, 1)}, **options)
    assert result.params() == og.load(tmp_path).params() == pytest.approx(0.5, abs=0.03)


def test_few_choices_and_values_that_cannot_be_traced_are_searched_too():
    assert tune(parabola(), sgd, {"lr": [0.5, 1.0, 3.0]}).data.trial.size == 3
    choices = {"lr": [0.5, 1.0, 3.0]}
    assert (
        tune(parabola(), sgd, choices, sampler=optuna.samplers.GridSampler(choices)).params() == 0
    )
    assert tune(parabola(), lambda m: og.sgd(0.1, m), {"m": og.uniform(0, 1)}, budget=1).is_complete
    assert tune(parabola(), og.sgd(1.0), {}).best().value == 0
    result = tune(parabola(), lambda lr: og.sgd(float(lr)), {"lr": og.uniform(0, 1)}, budget=2)
    np.testing.assert_allclose(
        result.data.train_loss[:, 0, -1], (1 - result.data.lr) ** 12 / 2, 1e-4
    )


@pytest.mark.parametrize(
    ("ranges", "options", "message"),
    [
        ({"lr": (1e-3, 1)}, {}, "could be a range or choices"),
        (og.grid(lr=[1]), {}, "ranges must be a dict"),
        (RATES | {"rl": [1]}, {}, "takes the axis 'rl'"),
        (RATES | {"steps": [1]}, {}, "steps cannot be tuned"),
        (RATES, {"budget": 0}, "budget=0 is out of range"),
        (RATES, {"sampler": "tpe"}, "one of Optuna's"),
    ],
)
def test_mistakes_are_named(ranges, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tune(parabola(), sgd, ranges, **options)
