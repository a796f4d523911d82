"""Figures of a sweep. Each draws on the axes that it is given, and returns its note's sentences."""

import textwrap
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray

from optgrad.sweeps.analysis.ranking import ranked, winners
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.spec.configs import UNUSED, describe

_MAX_TICKS = 12
_MAX_LEGEND = 12
# Curves with more points than this get no markers.
_MAX_MARKED = 12
# A line plot's frame reaches this many times its usual values' span beyond them.
_TOLERATED_EXCESS = 2
_NOTE_POINTS, _NOTE_LETTERS_PER_INCH = 7, 18
_NUMBER = FuncFormatter(lambda value, _: f"{value:.3g}")


def new_axes() -> Axes:
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(6, 4), layout="constrained")[1]


def _label(label: Any) -> str:
    if isinstance(label, float):
        # A value that was typed in is shown whole, since 0.9999 is not 1. The rest are rounded.
        whole = f"{label:.5g}"
        return whole if float(whole) == label else f"{label:.3g}"
    return str(label)


def as_text(label: Any) -> str:
    """A label as literal text: Matplotlib would read dollars as mathematics."""
    return _label(label).replace("$", r"\$")


def add_note(ax: Axes, sentences: list[str]) -> None:
    """Say under the axes how they are to be read."""
    width = int(ax.bbox.width / ax.figure.dpi * _NOTE_LETTERS_PER_INCH)
    text = textwrap.fill(" ".join(filter(None, sentences)), max(width, 20))
    place = {"xycoords": ("axes fraction", ax.xaxis.label), "textcoords": "offset points"}
    style: dict[str, Any] = {"fontsize": _NOTE_POINTS, "color": "0.35", "va": "top", **place}
    ax.annotate(as_text(text), (0, 0), (0, -3), **style)


def _is_logarithmic(values: NDArray[Any]) -> bool:
    """Whether distinct, sorted values are spread more evenly in the logarithm."""
    if len(values) < 2 or values[0] <= 0:
        return False
    if len(values) == 2:
        return bool(values[1] >= 10 * values[0])
    even = np.linspace(0, 1, len(values))
    linear, log = (
        np.abs((v - v[0]) / (v[-1] - v[0]) - even).mean() for v in (values, np.log(values))
    )
    return bool(log < linear)


def _positions(records: Records, name: str, rows: NDArray[np.intp], axis: Any) -> NDArray[Any]:
    """Where each value of a sweep's axis lies along a plot's axis, which is set up to match."""
    sweep_axis, ax, which = records.configs.axes[name], axis.axes, axis.axis_name
    present = np.setdiff1d(records.configs.codes[name][rows], [UNUSED])
    axis.set_label_text(as_text(name))
    if sweep_axis.is_ordered:
        numbers = sweep_axis.coordinate.astype(float)
        present = present[np.argsort(numbers[present])]
    if sweep_axis.is_ordered and np.isfinite(numbers[present]).all():
        is_logarithmic = _is_logarithmic(numbers[present])
        if is_logarithmic:
            ax.set(**{f"{which}scale": "log"})
        is_even = len(present) > 1 and np.allclose(
            np.diff(numbers[present], 2), 0, atol=0.01 * np.ptp(numbers[present])
        )
        if is_logarithmic or is_even or not records.configs.is_grid:
            if len(present) <= _MAX_TICKS // 2:
                axis.set_ticks(numbers[present], [as_text(sweep_axis.labels[c]) for c in present])
                axis.set_ticks([], minor=True)
            return numbers
    # Labels, and numbers such as 0, 0.1, 1 or 1, 2, inf that suit no scale, are spaced evenly.
    positions = np.full(len(sweep_axis.labels), np.nan)
    positions[present] = np.arange(len(present))
    shown = present[:: -(-len(present) // _MAX_TICKS)]
    axis.set_ticks(positions[shown], [as_text(sweep_axis.labels[code]) for code in shown])
    return positions


def _edges(centres: NDArray[np.float64], axis: Any) -> NDArray[np.float64]:
    scale = axis.get_transform()
    even = scale.transform(centres)
    gaps = np.diff(even) if len(even) > 1 else np.ones(1)
    edges = np.r_[even[0] - gaps[0] / 2, (even[1:] + even[:-1]) / 2, even[-1] + gaps[-1] / 2]
    return scale.inverted().transform(edges)  # type: ignore[no-any-return]


def _range(values: NDArray[Any], sign: int) -> tuple[float, float, bool]:
    """Limits that cut off runs that blew up, and whether the values call for a log scale."""
    values = values[np.isfinite(values)]
    if not values.size:
        return 0.0, 1.0, False
    low, high = float(values.min()), float(values.max())
    is_logarithmic = sign > 0 and low > 0 and high > 5 * low
    scores = np.log(values) if is_logarithmic else sign * values
    best, lower, median, upper = np.quantile(scores, [0, 0.25, 0.5, 0.75], method="lower")
    # The upper quartile is itself an outlier when much of a grid blows up.
    reach = min(upper + (upper - lower) - best, 6 * (median - best)) or np.inf
    worst = float(values[scores <= best + reach][scores[scores <= best + reach].argmax()])
    low, high = (low, worst) if sign > 0 else (worst, high)
    return low, high, is_logarithmic and high > 5 * low


def _legend(ax: Axes, handles: dict[str, Any], title: str | None = None) -> None:
    if 0 < len(handles) <= _MAX_LEGEND and any(handles):
        ax.legend(
            handles.values(),
            handles,
            title=title and as_text(title),
            frameon=False,
            fontsize="small",
        )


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
        _positions(records, n, rows, a)[configs.codes[n][rows]]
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
    low, high, is_logarithmic = _range(values, sign)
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
            _edges(xs, ax.xaxis), _edges(ys, ax.yaxis), values, rasterized=True, **style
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
    _plain_ticks(bar.ax.yaxis, low, high)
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
        f"{k}={_label(x)}" for k, x in labels.items() if k != but and len(axes[k].labels) > 1
    )


def _plain_ticks(axis: Any, low: float, high: float) -> None:
    if axis.get_scale() == "log" and high < 1000 * low:
        axis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=_NUMBER)
        axis.set_minor_formatter(NullFormatter())


def band(ax: Axes, x: NDArray[Any], runs: NDArray[Any], colour: Any = None) -> Any:
    """The mean over seeds, which are the first axis, within their range. NaN leaves a gap."""
    marker = "o" if len(x) <= _MAX_MARKED else None
    with np.errstate(invalid="ignore", over="ignore"):
        (line,) = ax.plot(
            x, runs.mean(axis=0, dtype=float), marker=marker, markersize=3, color=colour
        )
    ax.fill_between(
        x, runs.min(axis=0), runs.max(axis=0), color=line.get_color(), alpha=0.2, linewidth=0
    )
    return line


def value_axis(ax: Axes, name: str, values: NDArray[Any], ceiling: float, sign: int) -> str:
    """Scale the vertical axis to the values, leaving out those above `ceiling`, and say so."""
    ax.set_ylabel(as_text(name))
    finite = values[np.isfinite(values)]
    if not finite.size:
        return ""
    low, high = float(finite.min()), float(min(finite.max(), ceiling))
    is_logarithmic = sign > 0 and low > 0 and high > 5 * low
    if is_logarithmic:
        ax.set_yscale("log")
        _plain_ticks(ax.yaxis, low, high)
    if low < high < finite.max():
        margin = (high / low) ** 0.05 if is_logarithmic else (high - low) / 20
        ax.set_ylim(
            (low / margin, high * margin) if is_logarithmic else (low - margin, high + margin)
        )
    above = np.count_nonzero(values > ax.get_ylim()[1])
    return f"Above the frame: {above} values, up to {np.nanmax(values):.3g}." if above else ""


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
    _legend(ax, lines, by)
    chosen = {label: settings(records, row, but=by) for label, row in shown.items() if by}
    named = [f"{label}: {each}." for label, each in chosen.items() if each][:_MAX_LEGEND]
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
    positions, lines, drawn = _positions(records, name, rows, ax.xaxis), {}, []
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
    low, high, _ = _range(values, sign)
    # A point is left out only if it would flatten the rest.
    shown = values[values <= high + _TOLERATED_EXCESS * (high - low)]
    cut_off = value_axis(ax, metric, values, shown.max(initial=high), sign)
    _legend(ax, lines, by)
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
    _plain_ticks(ax.xaxis, 1, int(table.trials[-1]))
    value_axis(ax, f"expected {table.reported}", table.expected.values, np.inf, 1)
    _legend(ax, lines if len(lines) > 1 else {})
    return [
        f"Chosen by {table.selected_on}. Bands are {table.level:.0%} bootstrap intervals.",
        f"No result counts as worse than {table.worst:.3g}.",
    ]
