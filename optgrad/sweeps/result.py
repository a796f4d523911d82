"""What a sweep returns.

xarray, pandas and Matplotlib are imported by the methods that need them, so that a script pays
only for what it uses.
"""

from __future__ import annotations

import functools
import html
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps import ranking
from optgrad.sweeps.configs import UNUSED
from optgrad.sweeps.models import trained_models
from optgrad.sweeps.plan import Plan
from optgrad.sweeps.ranking import Best
from optgrad.sweeps.records import Records
from optgrad.sweeps.task import whole_number
from optgrad.transforms.leaves import Tree

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes

_SHOWN_ROWS = 5


class Result:
    """The metrics of every run of a sweep, and the conclusions and figures drawn from them.

    In the methods, `metric` defaults to the validation loss, or else the training loss. A name
    without a split, such as "accuracy", is resolved the same way. `maximize` is read from the
    name unless it is given. Keyword arguments such as `optimizer="adam"` fix an axis, and
    a list of values narrows it.

    Attributes:
        environment: The library versions, device and precision that the sweep ran with.
    """

    def __init__(
        self, records: Records, environment: Mapping[str, str], plan: Plan | None = None
    ) -> None:
        self._records, self._plan, self.environment = records, plan, dict(environment)

    @property
    def axes(self) -> dict[str, tuple[Any, ...]]:
        """The labels along each axis."""
        return {name: axis.labels for name, axis in self._records.configs.axes.items()}

    @property
    def is_complete(self) -> bool:
        """Whether every run has ended, at its last step or by diverging."""
        return bool(self._records.finished.all())

    @functools.cached_property
    def data(self) -> xr.Dataset:
        """The metrics over (axes…, seed, step), and probes over (axes…, seed, update).

        Each run also has `diverged`, `diverged_at` (NaN if it did not), `pruned` and `finished`.
        A random space has a `trial` dimension in place of its axes. xarray's reductions skip NaN,
        so write `.mean("seed", skipna=False)` to keep a diverged seed from dropping out.

        Where optimizers share few of their values, most cells of that array would be gaps or
        copies. If it would also be large, one dimension `configuration` stands for the axes. It is
        indexed by all of them, so `.sel(optimizer="adam", lr=0.1)` still selects.
        """
        from optgrad.sweeps import tables

        return tables.dataset(self._records).assign_attrs(self.environment)

    def _metric(self, metric: str | None, maximize: bool | None = None) -> tuple[str, int]:
        return ranking.choose_metric(self._records.metrics, metric, maximize)

    def _scores(self, metric: str | None = None, maximize: bool | None = None) -> Any:
        name, sign = self._metric(metric, maximize)
        return sign * self._records.final(name)

    def _rows(self, fixed: Mapping[str, Any], *taking: str) -> NDArray[np.intp]:
        """The rows that have the fixed values, and take the named axes."""
        configs = self._records.configs
        rows = configs.matching(fixed)
        for name in taking:
            configs.check_axis(name)
            rows = rows[configs.codes[name][rows] != UNUSED]
        if not len(rows):
            raise ValueError(f"No configuration has {dict(fixed)} and takes {list(taking)}.")
        return rows

    def best(
        self, metric: str | None = None, *, maximize: bool | None = None, **fixed: Any
    ) -> Best:
        """The configuration with the best final mean over seeds.

        One with a diverged seed never wins. If there is no other, this raises a ValueError.
        """
        name, rows = self._metric(metric, maximize)[0], self._rows(fixed)
        row = ranking.best_row(self._records, self._scores(metric, maximize), rows, name)
        return ranking.describe_best(self._records, row, name, rows)

    def best_per(
        self, axis: str, metric: str | None = None, *, maximize: bool | None = None, **fixed: Any
    ) -> dict[Any, Best | None]:
        """The best configuration for each value of an axis, or None where none can be ranked."""
        name, scores = self._metric(metric, maximize)[0], self._scores(metric, maximize)
        rows = self._rows(fixed, axis)
        codes = self._records.configs.codes[axis]

        def describe(row: int) -> Best:
            rivals = rows[codes[rows] == codes[row]]
            return ranking.describe_best(self._records, row, name, rivals)

        winners = ranking.winners(self._records, scores, rows, axis)
        return {label: None if row is None else describe(row) for label, row in winners.items()}

    def budget(
        self,
        metric: str | None = None,
        *,
        report: str | None = None,
        maximize: bool | None = None,
        worst: float | None = None,
        level: float = 0.9,
    ) -> xr.Dataset:
        """What each optimizer is expected to reach when it is tuned with k random trials.

        Trials are drawn from the optimizer's configurations, with replacement. The best by
        `metric` is chosen, and its `report` is the outcome: by default the same metric on the test
        split. A trial with a diverged seed ranks last and scores `worst`, and no outcome counts as
        worse than that, or one loss of 1e12 would swamp the mean. By default `worst` is the value
        of the untrained models if step 0 was recorded, and otherwise the worst in the sweep.

        Returns:
            Over (optimizer, trials): `expected`; `low` and `high`, a bootstrap interval at `level`
            over configurations and seeds; and `all_diverged`, the chance that every trial fails.
        """
        from optgrad.sweeps import comparison

        records, (name, sign) = self._records, self._metric(metric, maximize)
        if not self.is_complete:
            raise ValueError("A budget needs every run to be finished, and none pruned.")
        if not 0 < level < 1:
            raise ValueError(f"level={level} is out of range: it must be in (0, 1).")
        ranking.best_row(records, self._scores(metric, maximize), self._rows({}), name)
        asked = report or name.partition("_")[2]
        on_test = f"test_{asked}"
        reported = on_test if on_test in records.metrics else self._metric(report or name, True)[0]
        report_sign = self._metric(reported)[1] if report else sign
        return comparison.budget(records, (name, sign), (reported, report_sign), worst, level)

    def steps_to(
        self, target: float, metric: str | None = None, *, maximize: bool | None = None
    ) -> xr.DataArray:
        """For each run, the first recorded step at which the metric is as good as `target`.

        A run that never gets there has infinity, which no mean can hide. One that was pruned or is
        unfinished has NaN.
        """
        from optgrad.sweeps import comparison

        return comparison.steps_to(self._records, target, *self._metric(metric, maximize))

    def _models(self, seeds: list[int], fixed: Mapping[str, Any]) -> list[Tree]:
        if self._plan is None:
            raise ValueError(
                "A loaded result has no code to build a model with. Repeat the og.sweep call and "
                "ask its result. If it can resume the store, only that cell is trained again."
            )
        rows = self._rows(fixed)
        row = rows[0] if len(rows) == 1 else ranking.best_row(self._records, self._scores(), rows)
        return trained_models(self._plan, self._records, int(row), seeds)

    def params(self, *, seed: int = 0, **fixed: Any) -> Tree:
        """The trained parameters of one run: of the best configuration that has the fixed values.

        A sweep keeps its models if they fit in 256 MiB. Otherwise the run is trained again.
        """
        return self._models([whole_number("seed", seed, 0, self._records.seeds - 1)], fixed)[0]

    def ensemble(self, predict: Callable[..., Any], **fixed: Any) -> Callable[..., Any]:
        """A function that averages `predict(params, *inputs)` over a configuration's seeds."""
        models = self._models(list(range(self._records.seeds)), fixed)

        def averaged(*inputs: Any) -> Any:
            outputs = [predict(model, *inputs) for model in models]
            return jax.tree.map(lambda *each: jnp.mean(jnp.stack(each), axis=0), *outputs)

        return averaged

    def summary(self, metric: str | None = None, *, maximize: bool | None = None) -> pd.DataFrame:
        """A row for each configuration, the best first, with its final means over seeds.

        `diverged` counts the seeds that did. One such seed makes the means NaN.
        """
        from optgrad.sweeps import tables

        return tables.summary(self._records, *self._metric(metric, maximize))

    def to_dataframe(self) -> pd.DataFrame:
        """A tidy table, with a row for each configuration, seed and recorded step."""
        from optgrad.sweeps import tables

        return tables.tidy(self._records)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the tidy table. A label that begins like a formula gets a leading apostrophe."""
        from optgrad.sweeps import tables

        tables.as_text(self.to_dataframe()).to_csv(path, index=False)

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
        from optgrad.sweeps import plots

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
        ax: Axes | None = None,
        **fixed: Any,
    ) -> Axes:
        """A metric or probe over training: the mean over seeds, within their range.

        It shows the best configuration for each value of the axis `by`, which defaults to the
        optimizer. Without either, it shows the `top` best.
        """
        from optgrad.sweeps import plots

        records, by = self._records, self._by(by, fixed)
        name = ranking.metric_name([*records.metrics, *records.probes], metric)
        rows = self._rows(fixed, *filter(None, [by]))
        shown = plots.curves_to_show(records, self._scores(), rows, by, whole_number("top", top))
        ax = ax or plots.new_axes()
        plots.curves(records, name, ranking.direction(name) or 1, shown, by, ax)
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
        from optgrad.sweeps import plots

        by = self._by(by, {axis: None, **fixed})
        chosen, rows = self._metric(metric, maximize), self._rows(fixed, *filter(None, [axis, by]))
        ax = ax or plots.new_axes()
        plots.sensitivity(self._records, axis, *chosen, rows, by, ax)
        return ax

    def plot_budget(
        self, metric: str | None = None, *, ax: Axes | None = None, **options: Any
    ) -> Axes:
        """The curves of `budget`, which takes the same arguments, within their intervals."""
        from optgrad.sweeps import plots

        table = self.budget(metric, **options)
        ax = ax or plots.new_axes()
        plots.budget(table, ax)
        return ax

    def _by(self, by: str | None, fixed: Mapping[str, Any]) -> str | None:
        return by or ("optimizer" if "optimizer" in self.axes.keys() - fixed.keys() else None)

    def _headline(self) -> list[str]:
        records = self._records
        counts = {
            "diverged": records.diverged.sum(),
            "pruned": records.pruned.sum() * records.seeds,
            "unfinished": (
                ~records.finished[~records.pruned & ~records.diverged.any(axis=1)]
            ).sum(),
        }
        notes = "".join(f", {count:,} {kind}" for kind, count in counts.items() if count)
        try:
            verdict = repr(self.best())
        except ValueError as error:
            verdict = str(error)
        return [
            f"{records.reached.size:,} runs ({records.configs.size:,} configurations × "
            f"{records.seeds} seeds) of up to {records.steps[-1]:,} steps{notes}",
            verdict,
        ]

    def __repr__(self) -> str:
        table = (
            self.summary().head(_SHOWN_ROWS).to_string(index=False, float_format="{:.4g}".format)
        )
        return "\n".join([*self._headline(), table])

    def _repr_html_(self) -> str:
        table = self.summary().head(_SHOWN_ROWS).to_html(index=False, float_format="{:.4g}".format)
        return "".join(f"<p>{html.escape(line)}</p>" for line in self._headline()) + str(table)
