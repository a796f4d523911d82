"""What figures have in common: scales, ticks, bands, legends and notes."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from numpy.typing import NDArray

from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.spec.configs import UNUSED

_MAX_TICKS = 12
MAX_LEGEND = 12
# Curves with more points than this get no markers.
_MAX_MARKED = 12
_NOTE_POINTS, _NOTE_LETTERS_PER_INCH = 7, 18
_NUMBER = FuncFormatter(lambda value, _: f"{value:.3g}")


def new_axes() -> Axes:
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(6, 4), layout="constrained")[1]


def label_text(label: Any) -> str:
    if isinstance(label, float):
        # A value that was typed in is shown whole, since 0.9999 is not 1. The rest are rounded.
        whole = f"{label:.5g}"
        return whole if float(whole) == label else f"{label:.3g}"
    return str(label)


def as_text(label: Any) -> str:
    """A label as literal text: Matplotlib would read dollars as mathematics."""
    return label_text(label).replace("$", r"\$")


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


def positions_on(records: Records, name: str, rows: NDArray[np.intp], axis: Any) -> NDArray[Any]:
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


def cell_edges(centres: NDArray[np.float64], axis: Any) -> NDArray[np.float64]:
    scale = axis.get_transform()
    even = scale.transform(centres)
    gaps = np.diff(even) if len(even) > 1 else np.ones(1)
    edges = np.r_[even[0] - gaps[0] / 2, (even[1:] + even[:-1]) / 2, even[-1] + gaps[-1] / 2]
    return scale.inverted().transform(edges)  # type: ignore[no-any-return]


def usual_range(values: NDArray[Any], sign: int) -> tuple[float, float, bool]:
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


def add_legend(ax: Axes, handles: dict[str, Any], title: str | None = None) -> None:
    if 0 < len(handles) <= MAX_LEGEND and any(handles):
        ax.legend(
            handles.values(),
            handles,
            title=title and as_text(title),
            frameon=False,
            fontsize="small",
        )


def plain_ticks(axis: Any, low: float, high: float) -> None:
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
        plain_ticks(ax.yaxis, low, high)
    if low < high < finite.max():
        margin = (high / low) ** 0.05 if is_logarithmic else (high - low) / 20
        ax.set_ylim(
            (low / margin, high * margin) if is_logarithmic else (low - margin, high + margin)
        )
    above = np.count_nonzero(values > ax.get_ylim()[1])
    return f"Above the frame: {above} values, up to {np.nanmax(values):.3g}." if above else ""
