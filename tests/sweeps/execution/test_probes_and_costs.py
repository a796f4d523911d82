"""Probes at an interval and of arrays, and what runs cost."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import optgrad as og
from optgrad.sweeps.execution import pacing, trainer
from tests import plain
from tests.toys import adam, parabola, regression, sgd, sweep


def test_probes_at_an_interval_are_computed_only_then(monkeypatch):
    monkeypatch.setattr(pacing, "_MAX_CALL_STEPS", 5)
    seen = []

    def x(params, step):
        jax.debug.callback(seen.append, step)
        return params

    options = {"steps": 14, "eval_every": 4, "probes": [x], "probe_every": 3}
    result = sweep(parabola(), sgd, og.grid(lr=[0.5]), **options)
    assert seen == result.data["update"].values.tolist() == [0, 3, 6, 9, 12]
    np.testing.assert_array_equal(result.data.x.squeeze(), 0.5 ** result.data["update"])


def test_arrays_become_dimensions_and_smaller_ones_are_padded(tmp_path):
    probes = {
        "w": lambda params: params[0]["w"],
        "singular": lambda params: jnp.linalg.svdvals(params[1]["w"]),
        "norms": lambda params: [og.safe_norm(layer["w"]) for layer in params],
        "nested": lambda params: {"last": {"bias": params[1]["b"][0]}},
    }
    space = og.grid(width=[3, 4], learning_rate=[0.1, 0.2, 0.3, 0.4])
    options = {"seeds": 2, "probes": probes, "probe_every": 2}
    plan = og.plan(og.tasks.moons, og.sgd, space, steps=3, **options)
    assert all(x.width.runs > 1 and x.run.storage.is_column_major for x in plan.groups)
    result = og.run(plan, store=tmp_path, progress=False)
    xr.testing.assert_identical(og.load(tmp_path).data, result.data)
    cell = result.data.sel(width=3, learning_rate=0.2, seed=1, update=2)
    assert (cell.w.dims, cell.singular.dims) == (("w_index0", "w_index1"), ("singular_index",))
    first, last = plain.loop(og.tasks.moons(3), og.sgd(0.2), 1, [2])[1]
    np.testing.assert_allclose(cell.w, np.c_[first["w"], [np.nan] * 2], rtol=1e-4)
    np.testing.assert_allclose(cell.singular, np.linalg.svd(last["w"])[1], rtol=1e-4)
    np.testing.assert_allclose(
        cell.norms, [np.linalg.norm(x["w"]) for x in (first, last)], rtol=1e-4
    )
    assert cell.nested_last_bias == pytest.approx(float(last["b"][0]), rel=1e-3)
    assert len(result.plot_curves("singular", top=3).lines) == 6


def test_a_probe_of_a_short_last_batch_is_padded():
    task = og.Task(lambda key: 0.0, lambda w, x, key: w, np.ones(3), batch_size=2)
    result = sweep(task, og.sgd(0.1), og.grid(), epochs=1, probes={"x": lambda batch: batch})
    np.testing.assert_array_equal(result.data.x[0], [[1, 1], [1, np.nan]])


@pytest.mark.parametrize(
    ("probe", "message"),
    [(lambda x: jnp.zeros(10**5), "limit is 65,536"), (lambda x: "a", "gives a str")],
)
def test_a_probe_that_cannot_be_recorded_is_refused(probe, message):
    with pytest.raises((TypeError, ValueError), match=message):
        og.plan(parabola(), og.sgd(0.1), og.grid(), steps=1, probes={"p": probe})


def test_seconds_leave_out_compiling_and_evaluating(monkeypatch):
    clock = [0.0]

    def tick(seconds):
        jax.debug.callback(lambda: clock.append(clock[-1] + seconds))

    def loss(x, batch, key):
        tick(1000 if key is None else 1)
        return x**2

    monkeypatch.setattr(trainer, "time", types.SimpleNamespace(perf_counter=lambda: clock[-1]))
    monkeypatch.setattr(pacing, "_MAX_CALL_STEPS", 3)
    result = sweep(og.Task(lambda key: 1.0, loss), og.adam(0.1), og.grid(), steps=10, eval_every=4)
    assert result.cost.seconds.values.tolist() == [[0, 4, 8, 10]]
    assert result.plot_curves(against="seconds").lines[0].get_xdata().tolist() == [0, 4, 8, 10]
    with pytest.raises(ValueError, match="no examples"):
        result.plot_curves(against="examples")


def test_examples_and_state_bytes_are_recorded_and_stored(tmp_path):
    space = og.grid(lr=[0.1])
    result = sweep(
        regression(), {"adam": adam, "sgd": sgd}, space, epochs=1, eval_every=2, store=tmp_path
    )
    xr.testing.assert_identical(og.load(tmp_path).cost, result.cost)
    of_adam, of_sgd = result.cost.state_bytes.squeeze().values
    assert 2 * 20 * 4 <= of_adam - of_sgd <= 2 * 20 * 4 + 16
    assert result.plot_curves(against="examples").lines[0].get_xdata().tolist() == [0, 32, 50]
    assert (result.cost.seconds.sel(step=4) > 0).all()
