"""A sweep's figures, as methods. Each chooses its rows, and `plots.py` draws them.

Matplotlib is imported only when one is called.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from optgrad.sweeps.analysis import ranking
from optgrad.sweeps.analysis.conclusions import Conclusions
from optgrad.sweeps.spec.configs import UNUSED, describe
from optgrad.sweeps.spec.task import whole_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Figures(Conclusions):
    """The part of `Result` that plots."""

    def plot_heatmap(
        self,
        x: str,
        y: str,
        metric: str | None = None,
        *,
        limits: tuple[float, float] | None = None,
        maximize: bool | None = None,
        ax: Axes | None = None,
        **fixed: Any,
    ) -> Axes:
        """The final mean over two axes, at the best values of any others.

        A star marks the winner and crosses mark divergence. Outliers do not stretch the colours,
        and `limits` fixes their range.
        """
        from optgrad.sweeps.analysis import drawing, plots

        chosen, rows = self._metric(metric, maximize), self._rows(fixed, x, y)
        ax = ax or drawing.new_axes()
        return self._noted(ax, plots.heatmap(self._records, x, y, *chosen, rows, limits, ax), fixed)

    def plot_curves(
        self,
        metric: str | None = None,
        *,
        by: str | None = None,
        top: int = 5,
        against: str = "steps",
        ranked_by: str | None = None,
        ax: Axes | None = None,
        **fixed: Any,
    ) -> Axes:
        """A metric or probe over training: the mean over seeds, within their range.

        It shows the best configuration for each value of the axis `by`, which defaults to the
        optimizer. Without either, it shows the `top` best. It is drawn `against` "steps",
        "examples", or "seconds" of training. A probe that gives arrays has a line for each entry.
        "Best" goes by the metric `ranked_by`, or else as in `best`.
        """
        from optgrad.sweeps.analysis import drawing, plots

        records, by = self._records, self._by(by, fixed)
        name = ranking.metric_name(
            [*records.metrics, *records.probes], metric or self._metric(None)[0]
        )
        rows = self._rows(fixed, *filter(None, [by]))
        shown = plots.curves_to_show(
            records, self._scores(ranked_by), rows, by, whole_number("top", top)
        )
        plots.check_horizontal(records, against)
        ax = ax or drawing.new_axes()
        sign = ranking.direction(name) or 1
        return self._noted(ax, plots.curves(records, name, sign, shown, by, against, ax), fixed)

    def plot_sensitivity(
        self,
        axis: str,
        metric: str | None = None,
        *,
        by: str | None = None,
        maximize: bool | None = None,
        ax: Axes | None = None,
        **fixed: Any,
    ) -> Axes:
        """The final mean along one axis, at the best values of the others.

        There is a line for each value of the axis `by`, which defaults to the optimizer.
        """
        from optgrad.sweeps.analysis import drawing, plots

        by = self._by(by, {axis: None, **fixed})
        chosen, rows = self._metric(metric, maximize), self._rows(fixed, *filter(None, [axis, by]))
        ax = ax or drawing.new_axes()
        return self._noted(ax, plots.sensitivity(self._records, axis, *chosen, rows, by, ax), fixed)

    def plot_budget(
        self, metric: str | None = None, *, ax: Axes | None = None, **options: Any
    ) -> Axes:
        """The curves of `budget`, which takes the same arguments, within their intervals."""
        from optgrad.sweeps.analysis import drawing, plots

        table = self.budget(metric, **options)
        ax = ax or drawing.new_axes()
        return self._noted(ax, plots.budget(table, ax), {})

    def figures(self, metric: str | None = None) -> dict[str, Figure]:
        """The usual figures, as far as the axes allow: curves, sensitivity, heatmap and budget."""
        from matplotlib.figure import Figure

        configs, draw = (
            self._records.configs,
            {"curves": functools.partial(self.plot_curves, metric, ranked_by=metric)},
        )
        varied = [name for name, labels in self.axes.items() if len(labels) > 1]
        for first in [name for name in varied if name != "optimizer"][:1]:
            draw["sensitivity"] = functools.partial(self.plot_sensitivity, first, metric)
            is_used = {name: configs.codes[name] != UNUSED for name in varied}
            others = [x for x in varied if x != first and (is_used[x] & is_used[first]).any()]
            for other in sorted(others, key=lambda name: name == "optimizer")[:1]:
                draw["heatmap"] = functools.partial(self.plot_heatmap, first, other, metric)
            is_ranked = not np.isnan(self._scores(metric)).any(axis=1).all()
            if (
                "optimizer" in varied
                and self.is_complete
                and is_ranked
                and configs.searched is None
            ):
                draw["budget"] = functools.partial(self.plot_budget, metric)
        figures = {name: Figure(figsize=(6.4, 4.4), layout="constrained") for name in draw}
        for name, figure in figures.items():
            draw[name](ax=figure.subplots())
        return figures

    def _noted(self, ax: Axes, sentences: list[str], fixed: Mapping[str, Any]) -> Axes:
        """The axes, with a note that ends with the sweep's axes that do not vary in them."""
        from optgrad.sweeps.analysis import drawing

        single = {name: labels[0] for name, labels in self.axes.items() if len(labels) == 1}
        held = describe(single | dict(fixed))
        drawing.add_note(ax, [*sentences, f"Fixed: {held}." * bool(held)])
        return ax

    def _by(self, by: str | None, fixed: Mapping[str, Any]) -> str | None:
        return by or ("optimizer" if "optimizer" in self.axes.keys() - fixed.keys() else None)
