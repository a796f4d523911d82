"""Conclusions, tables and figures, on sweeps whose answers are known."""

import itertools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import optgrad as og
from optgrad.sweeps.execution import keeping
from tests import toys
from tests.toys import adam, parabola, regression, sgd, sweep


def heavy(lr, momentum):
    return og.sgd(lr, momentum)


@pytest.fixture(scope="module")
def result():
    space = og.grid(lr=[1e-3, 0.01, 0.1, 1e6], momentum=[0, 0.5, 0.9])
    return sweep(
        regression(), {"sgd": heavy, "adam": adam}, space, steps=30, seeds=3, eval_every=10
    )


def descend(rates, steps=20):
    return sweep(parabola(), sgd, og.grid(lr=rates), steps=steps)


def test_best_is_the_lowest_mean_validation_loss(result):
    finals = result.data.sel(step=30)
    best, means = result.best(), finals.val_loss.mean("seed", skipna=False)
    assert best.value == pytest.approx(float(means.min()))
    cell = finals.sel(best.hyperparams).squeeze()
    assert best.spread == pytest.approx(float(cell.val_loss.std("seed", ddof=1).max()), rel=1e-4)
    assert best.metrics["test_loss"] == pytest.approx(float(cell.test_loss.mean()))


def test_best_by_any_metric_and_per_axis(result):
    accuracy = result.data.val_accuracy.sel(step=30).mean("seed", skipna=False)
    assert result.best("accuracy").value == pytest.approx(float(accuracy.max()))
    assert result.best("accuracy", maximize=False).value == pytest.approx(float(accuracy.min()))
    winners = result.best_per("lr", "accuracy", optimizer="sgd")
    assert winners[1e6] is None
    assert winners[0.01].value == pytest.approx(float(accuracy.sel(optimizer="sgd", lr=0.01).max()))
    assert set(result.best(optimizer="adam").hyperparams) == {"optimizer", "lr"}
    with pytest.raises(ValueError, match="Did you mean 'val_loss'"):
        result.best("val_los")


def test_a_metric_of_unknown_direction_must_be_given_one():
    task = regression(metrics=lambda params, batch: {"size": abs(params["v"]).sum()})
    with pytest.raises(ValueError, match="maximize=True or"):
        sweep(task, adam, og.grid(lr=[0.1]), steps=1).best("size")


@pytest.mark.parametrize(
    ("rates", "on_edge", "next_to_divergence"),
    [([0.1, 0.5, 1.9], (), ()), ([0.1, 0.5, 0.2], ("lr",), ()), ([0.1, 0.5, 1e9], (), ("lr",))],
)
def test_the_edge_is_told_from_divergence(rates, on_edge, next_to_divergence):
    best = descend(rates).best()
    assert best.hyperparams == {"lr": 0.5}
    assert (best.on_edge, best.next_to_divergence) == (on_edge, next_to_divergence)
    assert ("edge" in repr(best)) == bool(on_edge)


def test_when_every_run_diverges_best_says_so_and_the_rest_still_works():
    result = sweep(parabola(), heavy, og.grid(lr=[1e9, 1e10], momentum=[0, 0.5]), steps=20)
    with pytest.raises(ValueError, match="Every run diverged"):
        result.best()
    assert "Every run diverged" in repr(result)
    for ax in (result.plot_heatmap("lr", "momentum"), result.plot_curves()):
        ax.figure.canvas.draw()


def test_a_diverged_seed_never_wins_or_drops_out():
    def loss(x, batch, key):
        return x[0] ** 2 / 2 + jnp.where((x[0] < 0.1) & (x[1] > 0), jnp.nan, 0)

    task = og.Task(lambda key: jnp.array([1.0, jax.random.key_data(key)[-1]]), loss)
    result = sweep(task, sgd, og.grid(lr=[0.01, 0.5]), steps=10, seeds=2)
    assert result.data.diverged.values.tolist() == [[False, False], [False, True]]
    assert result.best().hyperparams == {"lr": 0.01}
    assert np.isnan(result.summary().train_loss[1])
    assert result.summary().diverged.tolist() == [0, 1]


def test_an_optimizer_is_not_rerun_for_an_axis_that_it_does_not_take(result):
    assert result.data.val_loss.dims == ("optimizer", "lr", "momentum", "seed", "step")
    assert len(result.summary()) == 12 + 4
    loss = result.data.val_loss.sel(optimizer="adam")
    np.testing.assert_array_equal(loss.sel(momentum=0), loss.sel(momentum=0.9))


def test_each_optimizer_may_have_its_own_space():
    optimizers = {"a": sgd, "b": heavy}
    spaces = {"a": og.grid(lr=[0.3, 0.1]), "b": og.grid(lr=[0.2, 0.3], momentum=[0])}
    data = sweep(parabola(), optimizers, spaces, steps=1).data.squeeze()
    np.testing.assert_allclose(
        2 * data.train_loss, [[0.81, np.nan, 0.49], [np.nan, 0.64, 0.49]], 1e-6
    )
    assert data.finished.sum() == 4
    spaces["b"] = og.sobol(5, lr=og.uniform(0, 1), momentum=og.uniform(0, 1))
    scattered = sweep(parabola(), optimizers, spaces, steps=1)
    data = scattered.data.squeeze()
    assert data.train_loss.dims == ("optimizer", "trial")
    np.testing.assert_allclose(data.train_loss, (1 - data.lr) ** 2 / 2, rtol=1e-4)
    assert len(scattered.plot_heatmap("lr", "momentum").collections[0].get_offsets()) == 5


def test_budget_is_the_average_over_all_draws(result):
    budget = result.budget(report="accuracy", worst=0).sel(optimizer="sgd")
    table = result.summary().query("optimizer == 'sgd'")
    outcomes = table.test_accuracy.fillna(0).tolist()  # Ranked by validation loss.
    for k in (1, 2, 3):
        draws = [outcomes[min(draw)] for draw in itertools.product(range(12), repeat=k)]
        assert budget.expected.sel(trials=k) == pytest.approx(np.mean(draws))
    assert ((budget.low < budget.expected) & (budget.expected < budget.high)).all()
    assert budget.all_diverged.sel(trials=2) == pytest.approx((3 / 12) ** 2)
    assert budget.trials.max() == 4


def test_a_blown_up_loss_counts_as_an_untrained_model(result):
    budget = result.budget()
    assert budget.worst == pytest.approx(float(result.data.test_loss.sel(step=0).mean()))
    assert result.data.test_loss.max() > 1e6
    assert budget.high.max() <= budget.worst


def test_steps_to_a_target_keeps_never_distinct():
    result = sweep(parabola(), sgd, og.grid(lr=[0.5, 1e-3, 1e9]), steps=9, eval_every=1)
    assert result.steps_to(0.01).values.ravel().tolist() == [3, np.inf, np.inf]


def test_parameters_are_the_same_whether_kept_or_trained_again(result, monkeypatch):
    kept = result.params(optimizer="adam", lr=0.01, seed=1)
    monkeypatch.setattr(keeping, "_KEPT_BYTES", 0)
    again = sweep(regression(), adam, og.grid(lr=[1e-3, 0.01, 0.1, 1e6]), steps=30, seeds=3)
    np.testing.assert_allclose(again.params(lr=0.01, seed=1)["w"], kept["w"], rtol=1e-6)
    with pytest.raises(ValueError, match="diverged"):
        result.params(optimizer="sgd", lr=1e6, momentum=0)


def test_an_ensemble_averages_over_seeds(result):
    batch = toys.X, toys.Y
    members = [toys.errors(result.params(seed=seed), batch) for seed in range(3)]
    np.testing.assert_allclose(result.ensemble(toys.errors)(batch), np.mean(members, 0), atol=1e-6)


def test_labels_stay_text(tmp_path):
    labels = ["=SUM(A1)", "<b>$\\x$</b>", "-1+2"]
    result = sweep(parabola(), dict.fromkeys(labels, sgd), og.grid(lr=[0.1, 0.2]), steps=2)
    result.to_csv(tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv")
    assert table.optimizer.unique().tolist() == ["'=SUM(A1)", labels[1], "'-1+2"]
    assert "<b>" not in result._repr_html_()
    for ax in (result.plot_curves(), result.plot_heatmap("lr", "optimizer")):
        ax.figure.canvas.draw()


def test_the_tidy_table_matches_the_array(result):
    table = (
        result.to_dataframe()
        .query("optimizer == 'sgd'")
        .set_index(["lr", "momentum", "seed", "step"])
    )
    expected = result.data.val_loss.sel(optimizer="sgd", drop=True)
    xr.testing.assert_equal(table.val_loss.to_xarray(), expected)


def test_the_heatmap_marks_the_winner_and_divergence():
    space = og.grid(lr=og.log_range(1e-3, 1e3, 7), momentum=[0, 0.1, 0.2])
    result = sweep(parabola(), heavy, space, steps=8)
    ax = plt.subplots()[1]
    assert result.plot_heatmap("lr", "momentum", ax=ax) is ax
    mesh, crosses, star = ax.collections
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "linear")
    assert star.get_offsets().tolist() == [list(result.best().hyperparams.values())]
    assert crosses.get_offsets()[:, 0].tolist() == [1e3] * 3
    assert mesh.norm.vmax < 10 < 1e20 < mesh.get_array().max()


def test_line_plots_draw_the_seed_means(result):
    best = result.best(optimizer="sgd")
    expected = result.data.val_loss.sel(best.hyperparams).mean("seed")
    np.testing.assert_allclose(result.plot_curves().lines[0].get_ydata(), expected, rtol=1e-5)
    line = result.plot_sensitivity("lr").lines[0]
    assert np.nanmin(line.get_ydata()) == pytest.approx(best.value)
    assert np.isnan(line.get_ydata()[-1])
    np.testing.assert_allclose(
        result.plot_budget().lines[1].get_ydata(), result.budget().expected[1]
    )


@pytest.mark.parametrize("kept_bytes", [0, 2**28])
def test_halving_continues_the_best_and_marks_the_rest(monkeypatch, kept_bytes):
    monkeypatch.setattr(keeping, "_KEPT_BYTES", kept_bytes)
    arguments = regression(), sgd, og.grid(lr=[*og.log_range(1e-4, 0.3, 15), 1e12])
    full = sweep(*arguments, steps=64, seeds=2, eval_every=4).data
    result = sweep(*arguments, steps=64, seeds=2, eval_every=4, prune=og.halving())
    data = result.data
    assert data.val_loss.notnull().sum("lr")[0].sel(step=[4, 8, 16, 20]).values.tolist() == [
        15,
        4,
        4,
        1,
    ]
    xr.testing.assert_allclose(data.val_loss, full.val_loss.where(data.val_loss.notnull()))
    survivors = data.lr[data.val_loss.sel(step=8, seed=0).notnull()]
    assert set(survivors.values) == set(
        full.lr.sortby(full.val_loss.sel(step=4).mean("seed"))[:4].values
    )
    assert (data.pruned.sum(), data.diverged.sum(), (data.pruned & data.diverged).sum()) == (
        28,
        2,
        0,
    )
    assert data.finished.sel(result.best().hyperparams).all()
    with pytest.raises(ValueError, match="none pruned"):
        result.budget()
