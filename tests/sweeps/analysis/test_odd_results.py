"""Conclusions on axes of unusual values, on grids that share little, and with nothing to rank."""

import io
import math
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

import optgrad as og
from optgrad.cli import commands
from optgrad.sweeps.records.checkpoints import Checkpoints
from optgrad.sweeps.records.memory import Outline, Records
from optgrad.sweeps.spec.axis import make_axis
from optgrad.sweeps.spec.configs import tabulate
from tests.toys import parabola, sgd, sweep


def recorded(spaces, loss, seeds=1, steps=(10,)):
    """A result with no training behind it: each run's loss is loss(**values), and NaN diverged."""
    names = make_axis("optimizer", list(spaces)) if len(spaces) > 1 else None
    configs = tabulate(
        lambda: None,
        dict.fromkeys(spaces, lambda **_: None),
        spaces,
        names,
        dict.fromkeys(spaces, ()),
    )
    lengths = np.full(configs.size, steps[-1])
    records = Records(
        Outline(configs, range(seeds), lengths, np.array(steps), ["train_loss"], "f4")
    )
    losses = np.array([loss(**configs.values(row)) for row in range(configs.size)], float)
    records.metrics["train_loss"][:] = losses[:, None, None]
    records.reached[:], records.diverged_at[np.isnan(losses)] = steps[-1], 1
    return og.Result(Checkpoints(records, describe=None), {})


@pytest.mark.parametrize(
    "values",
    [
        [1, math.inf, 10],
        [-math.inf, math.inf],
        [math.inf],
        [-1, -100, -10],
        ["a", None, "b"],
        [0.9999, None, "a", False],
    ],
    ids=str,
)
def test_any_axis_can_be_drawn_tabled_and_ranked(values):
    winner = values[len(values) // 2]
    space = og.grid(lr=[0.1, 1.0], c=values)
    result = recorded({"only": space}, lambda lr, c: lr + (c != winner))
    assert result.best().hyperparams == {"lr": 0.1, "c": winner}
    assert result.summary().c[0] == result.to_dataframe().c[values.index(winner)] == winner
    assert result.data.train_loss.sel(lr=1.0, c=winner) == 1
    table = io.StringIO()
    result.to_csv(table)
    assert f"0.1,{winner}," in table.getvalue()
    ax = result.plot_heatmap("lr", "c")
    ax.figure.canvas.draw()
    ticks = dict(zip(ax.get_yticks(), ax.get_yticklabels(), strict=True))
    assert {tick.get_text() for tick in ticks.values()} == set(map(str, values))
    assert ticks[ax.collections[-1].get_offsets()[0, 1]].get_text() == str(winner)
    line = result.plot_sensitivity("c").lines[0]
    assert np.isfinite(line.get_xydata()).sum() == 2 * len(values)


def test_nothing_lies_beyond_infinity():
    result = recorded({"only": og.grid(clip=[1, 10, math.inf])}, lambda clip: 1 / clip)
    assert result.best().on_edge == ()


def test_edges_and_neighbours_are_those_of_the_rows_asked_for():
    def loss(lr, width):
        return math.nan if width == 8 else abs(lr - 2) + 1 / width

    result = recorded({"only": og.grid(lr=[1, 2, 3], width=[8, 16, 32, 64])}, loss)
    assert result.best().on_edge == ("width",)
    assert [best.caveats for best in result.best_per("width").values() if best] == [""] * 3
    assert result.best(width=64).caveats == result.best(width=16).caveats == ""
    assert result.best(width=[16, 32], lr=[2, 3]).on_edge == ("lr", "width")
    assert result.best(width=[8, 16]).next_to_divergence == ("width",)


def test_grids_that_share_little_take_memory_in_proportion_to_their_runs():
    def space(shift, *names):
        return og.grid(
            lr=og.log_range(1e-4, 1, 22) * shift, **{k: np.arange(5) * shift for k in names}
        )

    spaces = {"a": space(1, "p", "q"), "b": space(2, "p", "r"), "c": space(3, "s", "t")}
    spaces["d"] = space(4, "u", "v")
    result = recorded(spaces, lambda optimizer, **values: sum(values.values()), 3, (0, 5, 10))
    tracemalloc.start()
    try:
        data, reached = result.data, result.steps_to(1)
        repr(result), result.to_dataframe(), commands._ranking(result, None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reached.size == data.finished.sum() == 6600
    assert peak < 50e6
    assert (data.train_loss.sel(optimizer="b", lr=2.0, p=4, r=6) == 12).all()
    best = result.best(optimizer="c")
    np.testing.assert_allclose(data.train_loss.sel(best.hyperparams), best.value)


def test_a_metric_that_is_nan_is_not_put_down_to_divergence():
    task = og.Task(parabola().init, parabola().loss, metrics=lambda x, batch: {"auc": x * jnp.nan})
    result = sweep(task, sgd, og.grid(lr=[0.1, 1e30]), steps=4)
    with pytest.raises(ValueError, match="NaN for train_auc, without diverging") as caught:
        result.best("auc", lr=0.1)
    assert "learning rate" not in str(caught.value)
    with pytest.raises(ValueError, match=r"1 had a seed that diverged; 1 ended with a mean of NaN"):
        result.best("auc")


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"diverged_at": 0}, "at step 0, before any update"),
        ({"diverged_at": -1, "reached": 5}, "stopped before the last step"),
        ({"diverged_at": -1, "reached": 5, "cut_at": 5}, "through pruning"),
    ],
)
def test_with_nothing_to_rank_the_true_cause_is_named(marks, message):
    result = recorded({"only": og.grid(lr=[1, 2])}, lambda lr: math.nan)
    for name, value in marks.items():
        getattr(result._records, name)[:] = value
    with pytest.raises(ValueError, match=message) as caught:
        result.best()
    assert "learning rate" not in str(caught.value)
