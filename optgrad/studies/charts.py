"""The figures of the benchmark's report."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from optgrad.studies.measuring import Outcome
from optgrad.studies.speedups import MAX_RATIO
from optgrad.sweeps.analysis.drawing import add_note, as_text, band, value_axis

_COLUMNS, _PANEL_INCHES = 3, (4.2, 3.2)
# The frame of a search ends this many times above the worst of the winners' losses.
_HEADROOM = 10


def _colours(names: Iterable[str]) -> dict[str, Any]:
    palette = mpl.colormaps["tab20"]
    # Its ten strong colours come first.
    return {name: palette((2 * i + i // 10) % 20) for i, name in enumerate(names)}


def _panels(titles: list[str], colours: Mapping[str, Any]) -> tuple[Figure, dict[str, Axes]]:
    columns = min(len(titles), _COLUMNS)
    rows, (width, height) = math.ceil(len(titles) / columns), _PANEL_INCHES
    figure = Figure(figsize=(columns * width, rows * height + 0.6), layout="constrained")
    panels = {
        x: figure.add_subplot(rows, columns, i + 1, title=as_text(x)) for i, x in enumerate(titles)
    }
    handles = [Line2D([], [], color=colour) for colour in colours.values()]
    figure.legend(
        handles, map(as_text, colours), loc="outside upper center", ncols=2 * columns, frameon=False
    )
    return figure, panels


def profiles(ratios: Mapping[str, pd.DataFrame]) -> Figure:
    """For each unit, the share of tasks on which an optimizer is within τ of the fastest."""
    colours = _colours(next(iter(ratios.values())).index)
    figure, panels = _panels(list(ratios), colours)
    taus = np.linspace(1, MAX_RATIO, 601)
    for unit, ax in panels.items():
        for name, own in ratios[unit].iterrows():
            ax.plot(taus, (own.to_numpy() <= taus[:, None]).mean(axis=1), color=colours[name])
        ax.set(xlabel="τ", ylabel="share of tasks", ylim=(-0.03, 1.03), title=f"Profile in {unit}")
        add_note(ax, [f"The tasks on which it takes at most τ times the fastest's {unit}."])
    return figure


def _lengths(ax: Axes, outcomes: Mapping[str, Outcome], target: float, colours: Any) -> None:
    for name, outcome in outcomes.items():
        lengths = sorted(outcome.losses)
        runs = np.column_stack([outcome.losses[x] for x in lengths])
        band(ax, np.array(lengths), runs, colours[name])
    ax.axhline(target, color="0.4", linestyle=":")
    ticks = sorted({length for each in outcomes.values() for length in each.losses})
    ax.set(xscale="log", xlabel="length of the run")
    ax.set_xticks(ticks, map(str, ticks))
    ax.set_xticks([], minor=True)
    losses = np.concatenate([x for each in outcomes.values() for x in each.losses.values()])
    cut_off = value_axis(ax, "final loss", losses, np.inf, 1)
    add_note(ax, ["Means over the fresh seeds, within their range. Dotted: the target.", cut_off])


def _searches(ax: Axes, outcomes: Mapping[str, Outcome], colours: Any) -> None:
    for name, outcome in outcomes.items():
        ax.plot(*outcome.trials.T, "o", markersize=3, color=colours[name])
        ax.plot(
            outcome.best.hyperparams["lr"],
            outcome.best.value,
            "*",
            markersize=11,
            color=colours[name],
        )
    ax.set(xscale="log", xlabel="peak rate")
    losses = np.concatenate([each.trials[:, 1] for each in outcomes.values()])
    worst = max(each.best.value for each in outcomes.values())
    cut_off = value_axis(ax, "final loss", losses, _HEADROOM * worst if worst > 0 else np.inf, 1)
    lost = f"Dropped or diverged, and not shown: {np.isnan(losses).sum()}."
    lost *= bool(np.isnan(losses).any())
    add_note(ax, ["The trials of each search. ★ its winner.", cut_off, lost])


def by_task(
    outcomes: Mapping[str, Mapping[str, Outcome | str]], baseline: str
) -> dict[str, Figure]:
    """The final loss against the length of the run, and against the rate."""
    usual = {task: x for task, x in outcomes[baseline].items() if isinstance(x, Outcome)}
    if not usual:
        return {}
    colours = _colours(outcomes)
    (by_length, of_lengths), (by_rate, of_rates) = (_panels(list(usual), colours) for _ in range(2))
    for task, theirs in usual.items():
        own = {name: x for name, each in outcomes.items() if isinstance(x := each[task], Outcome)}
        _lengths(of_lengths[task], own, theirs.targets[0], colours)
        _searches(of_rates[task], own, colours)
    return {"final loss by length": by_length, "final loss by rate": by_rate}
