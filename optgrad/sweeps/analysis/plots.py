"""Figures of a sweep. Each draws on the axes that it is given, and returns what to note there."""

from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from optgrad.sweeps.analysis.drawing import (
    MAX_LEGEND,
    add_legend,
    as_text,
    band,
    cell_edges,
    label_text,
    plain_ticks,
    positions_on,
    usual_range,
    value_axis,
)
from optgrad.sweeps.analysis.ranking import ranked, winners
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.spec.configs import UNUSED, describe

# A line plot's frame reaches this many times its usual values' span beyond them.
_TOLERATED_EXCESS = 2


def heatmap(
    records: Records,
    x: str,
    y: str,
    metric: str,
    sign: int,
    rows: NDArray[np.intp],
    limits: tuple[float, float] | None,
    ax: Axes,
) -> list[str]:
    configs, scores = records.configs, sign * records.final(metric)
    along = [
        positions_on(records, n, rows, a)[configs.codes[n][rows]]
        for n, a in ((x, ax.xaxis), (y, ax.yaxis))
    ]
    with np.errstate(invalid="ignore", over="ignore"):
        means = scores[rows].mean(axis=1)
    has_diverged = records.diverged[rows].any(axis=1)
    if configs.is_grid:
        (xs, column), (ys, line) = (np.unique(each, return_inverse=True) for each in along)
        best, is_bad = np.full((len(ys), len(xs)), np.nan), np.zeros((len(ys), len(xs)), bool)
        np.fmin.at(best, (line, column), means)
        np.logical_or.at(is_bad, (line, column), has_diverged)
        is_bad &= np.isnan(best)
        values, (bad_x, bad_y) = sign * best, (each[is_bad] for each in np.meshgrid(xs, ys))
    else:
        values, (bad_x, bad_y) = sign * means, (each[has_diverged] for each in along)
    low, high, is_logarithmic = usual_range(values, sign)
    if limits:
        low, high = limits
        is_logarithmic = 0 < 5 * low < high
    style: dict[str, Any] = {
        "norm": (LogNorm if is_logarithmic else Normalize)(low, high),
        "cmap": "viridis_r" if sign > 0 else "viridis",
    }
    drawn: Any
    if configs.is_grid:
        drawn = ax.pcolormesh(
            cell_edges(xs, ax.xaxis), cell_edges(ys, ax.yaxis), values, rasterized=True, **style
        )
        ax.set_facecolor("0.92")
    else:
        drawn = ax.scatter(along[0], along[1], c=values, **style)
    size = min(25, 5000 / values.size)
    ax.scatter(
        bad_x,
        bad_y,
        size,
        "firebrick",
        marker="x",
        linewidths=min(1, size / 5),
        label="diverged",
        rasterized=True,
    )
    if not np.isnan(means).all():
        best_x, best_y = (each[np.nanargmin(means)] for each in along)
        ax.scatter(
            best_x, best_y, 160, "white", marker="*", edgecolors="black", label="best", zorder=3
        )
    extend = "max" if (values > high).any() else "min" if (values < low).any() else "neither"
    bar = ax.figure.colorbar(drawn, ax=ax, label=as_text(metric), extend=extend)
    plain_ticks(bar.ax.yaxis, low, high)
    beyond = np.count_nonzero((values > high) | (values < low))
    others = ", at the best of the other axes" * (configs.is_grid and len(rows) > values.size)
    return [
        f"Colours are means over {_seeds(records)}{others}.",
        *(f"★ {settings(records, row)}." for row in ranked(scores, rows)[:1]),
        "× diverged." * bool(len(bad_x)),
        f"Beyond the colours' range: {beyond}." * bool(beyond),
        _pruned(records, rows),
    ]


def _seeds(records: Records) -> str:
    return f"{records.seeds} seed{'s' * (records.seeds > 1)}"


def _bands(records: Records) -> str:
    return (
        f"Means over {_seeds(records)}, within their range." if records.seeds > 1 else "One seed."
    )


def _pruned(records: Records, rows: NDArray[np.intp]) -> str:
    count = np.count_nonzero(
        ~records.finished[rows].all(axis=1) & ~records.diverged[rows].any(axis=1)
    )
    return f"Pruned or unfinished, and not shown: {count}." * bool(count)


def settings(records: Records, row: int, but: str | None = None) -> str:
    """A row's values on the axes that have several."""
    axes, labels = records.configs.axes, records.configs.labels(row)
    return ", ".join(
        f"{k}={label_text(x)}" for k, x in labels.items() if k != but and len(axes[k].labels) > 1
    )


def check_horizontal(records: Records, against: str) -> None:
    if against not in ("steps", "examples", "seconds"):
        raise ValueError(f"against={against!r} is not one of 'steps', 'examples', 'seconds'.")
    if against != "steps" and not records.outline.state_bytes:
        raise ValueError(f"A store of format version 1 has no record of {against}.")
    if against == "examples" and not records.examples(0, records.lengths[:1]):
        raise ValueError("This task has no examples to count. Draw against steps or seconds.")


def _horizontal(records: Records, row: int, steps: NDArray[np.int64], against: str) -> Any:
    """Where a configuration's steps lie. Its time is that of the mean seed that got so far."""
    if against != "seconds":
        return steps if against == "steps" else records.examples(row, steps)
    is_timed = ~np.isnan(records.seconds[row]) & (records.steps <= records.ends[row, :, None])
    is_known = is_timed.any(axis=0)
    seconds = records.seconds[row][:, is_known].mean(axis=0, where=is_timed[:, is_known])
    return np.interp(steps, [0, *records.steps[is_known]], [0, *seconds])


def curves(
    records: Records,
    name: str,
    sign: int,
    shown: dict[str, int],
    by: str | None,
    against: str,
    ax: Axes,
) -> list[str]:
    is_probe = name in records.probes
    values = (records.probes if is_probe else records.metrics)[name]
    # A number is an array of one entry.
    values = values.reshape(*values.shape[:3], -1)
    steps = records.updates if is_probe else records.steps
    is_ordered = by is not None and records.configs.axes[by].is_ordered
    colours = mpl.colormaps["viridis"](np.linspace(0, 0.9, len(shown))) if is_ordered else None
    lines = {}
    for number, (label, row) in enumerate(shown.items()):
        # Runs of different lengths are not all evaluated at the same steps.
        kept = (steps <= records.ends[row].max()) & ~np.isnan(values[row]).all(axis=(0, 2))
        note = " (diverged)" if records.diverged[row].any() else ""
        colour, x = (
            None if colours is None else colours[number],
            _horizontal(records, row, steps[kept], against),
        )
        for entry in np.moveaxis(values[row][:, kept], 2, 0):
            line = lines[as_text(label) + note] = band(ax, x, entry, colour)
            colour = line.get_color()
    drawn = values[list(shown.values())]
    start = np.fmax.reduce(drawn[:, :, 0], axis=None)
    has_ceiling = name.endswith("_loss") and steps[0] == 0 and start > 0
    cut_off = value_axis(ax, name, drawn, 10 * start if has_ceiling else np.inf, sign)
    ax.set_xlabel(against if against != "steps" else "update" if is_probe else "step")
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=against != "seconds", steps=[1, 2, 5, 10]))
    add_legend(ax, lines, by)
    chosen = {label: settings(records, row, but=by) for label, row in shown.items() if by}
    named = [f"{label}: {each}." for label, each in chosen.items() if each][:MAX_LEGEND]
    return [_bands(records), *named, cut_off]


def curves_to_show(
    records: Records, scores: NDArray[np.float64], rows: NDArray[np.intp], by: str | None, top: int
) -> dict[str, int]:
    """The best row for each value of an axis, or else the best few rows, by legend label."""
    configs = records.configs
    if by is None:
        order = dict.fromkeys([*ranked(scores, rows)[:top], *rows[:top]])
        return {describe(configs.labels(row)): row for row in list(order)[:top]}
    # A value with no ranked row still shows how far one of its runs got.
    return {
        describe({"": label})[1:]: row
        if row is not None
        else int(rows[configs.codes[by][rows] == configs.code(by, label)][0])
        for label, row in winners(records, scores, rows, by).items()
    }


def sensitivity(
    records: Records,
    name: str,
    metric: str,
    sign: int,
    rows: NDArray[np.intp],
    by: str | None,
    ax: Axes,
) -> list[str]:
    configs, finals = records.configs, records.final(metric)
    positions, lines, drawn = positions_on(records, name, rows, ax.xaxis), {}, []
    for part in configs.split(rows, [by] if by else []):
        best = winners(records, sign * finals, part, name)
        x = positions[np.setdiff1d(configs.codes[name][part], [UNUSED])]
        gap = np.full(records.seeds, np.nan)
        runs = np.array([gap if row is None else finals[row] for row in best.values()])
        line = band(ax, np.sort(x), runs[np.argsort(x)].T)
        if not configs.is_grid and name not in configs.crossed:
            # Sampled points differ on other axes too, so no line joins them.
            line.set(linestyle="none", marker="o")
        lines[as_text(configs.labels(part[0]).get(by, "")) if by else ""] = line
        drawn.append(runs.ravel())
        # Crosses along the top mark the values at which everything diverged.
        healthy = configs.codes[name][part][~records.diverged[part].any(axis=1)]
        bad = np.setdiff1d(x, positions[healthy])
        height = np.full(len(bad), 1 - 0.03 * len(lines))
        ax.plot(bad, height, "x", color=line.get_color(), transform=ax.get_xaxis_transform())
    values = np.concatenate(drawn)
    low, high, _ = usual_range(values, sign)
    # A point is left out only if it would flatten the rest.
    shown = values[values <= high + _TOLERATED_EXCESS * (high - low)]
    cut_off = value_axis(ax, metric, values, shown.max(initial=high), sign)
    add_legend(ax, lines, by)
    return [
        _bands(records),
        "Other axes are at their best." * (len(rows) * records.seeds > len(values)),
        *(f"Best: {settings(records, row)}." for row in ranked(sign * finals, rows)[:1]),
        "× diverged."
        * any(np.size(line.get_xdata()) for line in ax.lines if line.get_marker() == "x"),
        cut_off,
        _pruned(records, rows),
    ]


def budget(table: xr.Dataset, ax: Axes) -> list[str]:
    lines = {}
    for label, curve in zip(table.optimizer.values, table.expected, strict=True):
        (line,) = ax.plot(table.trials, curve)
        low, high = (table[end].sel(optimizer=label) for end in ("low", "high"))
        ax.fill_between(table.trials, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        lines[as_text(label)] = line
    ax.set(xscale="log", xlabel="tuning trials")
    plain_ticks(ax.xaxis, 1, int(table.trials[-1]))
    value_axis(ax, f"expected {table.reported}", table.expected.values, np.inf, 1)
    add_legend(ax, lines if len(lines) > 1 else {})
    return [
        f"Chosen by {table.selected_on}. Bands are {table.level:.0%} bootstrap intervals.",
        f"No result counts as worse than {table.worst:.3g}.",
    ]
