"""The conclusions and tables that a sweep's records give.

xarray and pandas are imported by the methods that need them, so that a script pays only for what it
uses.
"""

from __future__ import annotations

import functools
import html
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.analysis import ranking
from optgrad.sweeps.analysis.ranking import Best
from optgrad.sweeps.analysis.statistics import checked_level
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.records.report import NEVER
from optgrad.sweeps.spec.configs import UNUSED

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_SHOWN_ROWS = 5


class Conclusions:
    """The part of `Result` that ranks and tabulates."""

    def __init__(self, records: Records, environment: Mapping[str, str]) -> None:
        self._records, self.environment = records, dict(environment)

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

        Each run also has `diverged`, `diverged_at` (NaN if it did not), `pruned` and `finished`,
        and with `patience`, `stopped_at`. A probe that gives arrays has further dimensions.
        A random space has a `trial` dimension in place of its axes. xarray's reductions skip NaN,
        so write `.mean("seed", skipna=False)` to keep a diverged seed from dropping out.

        Where optimizers share few of their values, most cells of that array would be gaps or
        copies. If it would also be large, one dimension `configuration` stands for the axes. It is
        indexed by all of them, so `.sel(optimizer="adam", lr=0.1)` still selects.
        """
        from optgrad.sweeps.analysis import tables

        return tables.dataset(self._records).assign_attrs(self.environment)

    @functools.cached_property
    def cost(self) -> xr.Dataset:
        """What the runs took, over the same axes as `data`.

        `seconds` is each run's training time up to each step: its share of the time of one worker,
        without compiling or evaluating. `examples` counts those trained on up to each step, and
        `state_bytes` is the size of the optimizer's state.
        """
        from optgrad.sweeps.analysis import tables

        return tables.cost(self._records)

    def _metric(self, metric: str | None, maximize: bool | None = None) -> tuple[str, int]:
        if metric is None:
            metric, usual = self._records.outline.tuned_by
            maximize = usual if maximize is None else maximize
        return ranking.choose_metric(self._records.metrics, metric, maximize)

    def _scores(self, metric: str | None = None, maximize: bool | None = None) -> Any:
        name, sign = self._metric(metric, maximize)
        return sign * self._records.final(name)

    def _judged(
        self, metric: str | None, maximize: bool | None, at: str
    ) -> tuple[Records, str, int]:
        """The records with each run's final values from `at`, and the metric and its sign."""
        if at == "last":
            return self._records, *self._metric(metric, maximize)
        if at != "best":
            raise ValueError(f"at={at!r} is neither 'last' nor 'best'.")
        name, sign = self._metric(metric or self._records.outline.monitor or "loss", maximize)
        if name.startswith("test_"):
            raise ValueError(
                f"at='best' by {name!r} would choose on the test split. Rank by a validation "
                "metric, and read the test's from the result's metrics."
            )
        return self._records.at_best(name, sign), name, sign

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
        self,
        metric: str | None = None,
        *,
        maximize: bool | None = None,
        at: str = "last",
        **fixed: Any,
    ) -> Best:
        """The configuration with the best final mean over seeds.

        One with a diverged seed never wins. If there is no other, this raises a ValueError.

        With `at="best"`, each run counts with its best evaluation, even if it diverged later, and
        its other metrics are read at that step. `metric` then defaults to the sweep's `monitor`.
        """
        (records, name, sign), rows = self._judged(metric, maximize, at), self._rows(fixed)
        row = ranking.best_row(records, sign * records.final(name), rows, name)
        return ranking.describe_best(records, row, name, rows)

    def best_per(
        self,
        axis: str,
        metric: str | None = None,
        *,
        maximize: bool | None = None,
        at: str = "last",
        **fixed: Any,
    ) -> dict[Any, Best | None]:
        """The best configuration for each value of an axis, or None where none can be ranked."""
        (records, name, sign), rows = self._judged(metric, maximize, at), self._rows(fixed, axis)
        codes = records.configs.codes[axis]

        def describe(row: int) -> Best:
            return ranking.describe_best(records, row, name, rows[codes[rows] == codes[row]])

        winners = ranking.winners(records, sign * records.final(name), rows, axis)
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
        from optgrad.sweeps.analysis import budgets

        records, (name, sign) = self._records, self._metric(metric, maximize)
        if records.configs.searched is not None:
            raise ValueError("A budget needs independent trials, and those of og.tune are not.")
        if not self.is_complete:
            raise ValueError("A budget needs every run to be finished, and none pruned.")
        checked_level(level)
        ranking.best_row(records, self._scores(metric, maximize), self._rows({}), name)
        asked = report or name.partition("_")[2]
        on_test = f"test_{asked}"
        reported = on_test if on_test in records.metrics else self._metric(report or name, True)[0]
        report_sign = self._metric(reported)[1] if report else sign
        return budgets.budget(records, (name, sign), (reported, report_sign), worst, level)

    def steps_to(
        self, target: float, metric: str | None = None, *, maximize: bool | None = None
    ) -> xr.DataArray:
        """For each run, the first recorded step at which the metric is as good as `target`.

        A run that never gets there has infinity, which no mean can hide. One that was pruned or is
        unfinished has NaN.
        """
        from optgrad.sweeps.analysis import budgets

        return budgets.steps_to(self._records, target, *self._metric(metric, maximize))

    def summary(
        self,
        metric: str | None = None,
        *,
        maximize: bool | None = None,
        at: str = "last",
        level: float | None = 0.95,
    ) -> pd.DataFrame:
        """A row for each configuration, the best first, with its final means over seeds.

        Columns that end in `_low` and `_high` hold their t intervals at `level`, unless that is
        None. `diverged` counts the seeds that did. One such seed makes the means NaN.
        """
        from optgrad.sweeps.analysis import tables

        return tables.summary(*self._judged(metric, maximize, at), level and checked_level(level))

    def to_dataframe(self) -> pd.DataFrame:
        """A tidy table, with a row for each configuration, seed and recorded step."""
        from optgrad.sweeps.analysis import tables

        return tables.tidy(self._records)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the tidy table. A label that begins like a formula gets a leading apostrophe."""
        from optgrad.sweeps.analysis import tables

        tables.as_text(self.to_dataframe()).to_csv(path, index=False)

    def _headline(self, metric: str | None = None) -> list[str]:
        records = self._records
        counts = {
            "diverged": records.diverged.sum(),
            "stopped early": (records.stopped_at != NEVER).sum(),
            "pruned": records.pruned.sum() * records.seeds,
            "unfinished": (
                ~records.finished[~records.pruned & ~records.diverged.any(axis=1)]
            ).sum(),
        }
        notes = "".join(f", {count:,} {kind}" for kind, count in counts.items() if count)
        try:
            verdict = repr(self.best(metric))
        except ValueError as error:
            verdict = str(error)
        return [
            f"{records.reached.size:,} runs ({records.configs.size:,} configurations × "
            f"{records.seeds} seeds) of up to {records.steps[-1]:,} steps{notes}",
            verdict,
        ]

    def __repr__(self) -> str:
        table = (
            self.summary(level=None)
            .head(_SHOWN_ROWS)
            .to_string(index=False, float_format="{:.4g}".format)
        )
        return "\n".join([*self._headline(), table])

    def _repr_html_(self) -> str:
        table = (
            self.summary(level=None)
            .head(_SHOWN_ROWS)
            .to_html(index=False, float_format="{:.4g}".format)
        )
        return "".join(f"<p>{html.escape(line)}</p>" for line in self._headline()) + str(table)
