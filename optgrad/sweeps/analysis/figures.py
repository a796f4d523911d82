"""A sweep's figures, as methods. Each chooses its rows, and `plots.py` draws them.

Matplotlib is imported only when one is called.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from optgrad.sweeps.analysis import ranking
from optgrad.sweeps.analysis.conclusions import Conclusions
from optgrad.sweeps.spec.task import whole_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
        from optgrad.sweeps.analysis import plots

        chosen, rows = self._metric(metric, maximize), self._rows(fixed, x, y)
        ax = ax or plots.new_axes()
        plots.heatmap(self._records, x, y, *chosen, rows, limits, ax)
        return ax

    def plot_curves(
        self,
        metric: str | None = None,
        *,
        by: str | None = None,
        top: int = 5,
        against: str = "steps",
        ax: Axes | None = None,
        **fixed: Any,
    ) -> Axes:
        """A metric or probe over training: the mean over seeds, within their range.

        It shows the best configuration for each value of the axis `by`, which defaults to the
        optimizer. Without either, it shows the `top` best. It is drawn `against` "steps",
        "examples", or "seconds" of training. A probe that gives arrays has a line for each entry.
        """
        from optgrad.sweeps.analysis import plots

        records, by = self._records, self._by(by, fixed)
        name = ranking.metric_name([*records.metrics, *records.probes], metric)
        rows = self._rows(fixed, *filter(None, [by]))
        shown = plots.curves_to_show(records, self._scores(), rows, by, whole_number("top", top))
        plots.check_horizontal(records, against)
        ax = ax or plots.new_axes()
        plots.curves(records, name, ranking.direction(name) or 1, shown, by, against, ax)
        return ax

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
        from optgrad.sweeps.analysis import plots

        by = self._by(by, {axis: None, **fixed})
        chosen, rows = self._metric(metric, maximize), self._rows(fixed, *filter(None, [axis, by]))
        ax = ax or plots.new_axes()
        plots.sensitivity(self._records, axis, *chosen, rows, by, ax)
        return ax

    def plot_budget(
        self, metric: str | None = None, *, ax: Axes | None = None, **options: Any
    ) -> Axes:
        """The curves of `budget`, which takes the same arguments, within their intervals."""
        from optgrad.sweeps.analysis import plots

        table = self.budget(metric, **options)
        ax = ax or plots.new_axes()
        plots.budget(table, ax)
        return ax

    def _by(self, by: str | None, fixed: Mapping[str, Any]) -> str | None:
        return by or ("optimizer" if "optimizer" in self.axes.keys() - fixed.keys() else None)
