"""What runs have recorded so far, with a row for each configuration and a column for each seed."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.spec.configs import Configs

# What `diverged_at` holds for a run that has not diverged.
HEALTHY = -1
MARKS = ("diverged", "diverged_at", "pruned", "finished")


@dataclasses.dataclass(eq=False)
class Report:
    """What some runs have recorded up to `step`. Every array has a row for each run.

    Attributes:
        recorded: The steps that the columns of `metrics` belong to.
        probes: A column for each update.
        state: The leaves of each run's carry, only those of its model, or nothing.
        stamps: In a store's file, what marks each run as belonging there.
    """

    rows: NDArray[np.intp]
    seeds: NDArray[np.intp]
    step: int
    recorded: NDArray[np.int64]
    metrics: dict[str, NDArray[Any]]
    probes: dict[str, NDArray[Any]]
    diverged_at: NDArray[np.int64]
    state: list[NDArray[Any]]
    stamps: NDArray[np.uint64] | None = None

    @staticmethod
    def joined(parts: "list[Report]") -> "Report":
        """One report, without state, from several that agree in all but their runs."""
        first = parts[0]
        return Report(
            np.concatenate([part.rows for part in parts]),
            np.concatenate([part.seeds for part in parts]),
            first.step,
            first.recorded,
            {k: np.concatenate([part.metrics[k] for part in parts]) for k in first.metrics},
            {k: np.concatenate([part.probes[k] for part in parts]) for k in first.probes},
            np.concatenate([part.diverged_at for part in parts]),
            [],
        )

    def at_steps(self, steps: NDArray[np.int64]) -> "Report":
        """The report with only some of its recorded steps."""
        slots = np.searchsorted(self.recorded, steps)
        metrics = {name: values[:, slots] for name, values in self.metrics.items()}
        return dataclasses.replace(self, recorded=steps, metrics=metrics)

    def take(self, runs: NDArray[Any]) -> "Report":
        """A copy with only some of the runs."""
        return Report(
            self.rows[runs],
            self.seeds[runs],
            self.step,
            self.recorded,
            {name: values[runs] for name, values in self.metrics.items()},
            {name: values[runs] for name, values in self.probes.items()},
            self.diverged_at[runs],
            [leaf[runs] for leaf in self.state],
        )


class Records:
    """The results of a sweep, which fill up as reports arrive in any order.

    Attributes:
        lengths: The number of updates in each configuration's full run.
        steps: The steps that the last axis of each metric belongs to.
        reached: How far each run has trained.
        cut_at: The step at which successive halving dropped each configuration, or 0.
    """

    def __init__(
        self,
        configs: Configs,
        seeds: int,
        lengths: NDArray[np.int64],
        steps: NDArray[np.int64],
        names: tuple[Iterable[str], Iterable[str]],
        dtype: Any,
    ) -> None:
        self.configs, self.seeds, self.lengths, self.steps = configs, seeds, lengths, steps
        shape = configs.size, seeds
        self.metrics = {name: np.full((*shape, len(steps)), np.nan, dtype) for name in names[0]}
        self.probes = {name: np.full((*shape, steps[-1]), np.nan, dtype) for name in names[1]}
        self.diverged_at = np.full(shape, HEALTHY)
        self.reached = np.zeros(shape, np.int64)
        self.cut_at = np.zeros(configs.size, np.int64)
        # For each run, the report that holds its latest state, and its row there.
        self._holders = np.full(shape, None, object)
        self._places = np.zeros(shape, np.intp)

    @property
    def diverged(self) -> NDArray[np.bool_]:
        return self.diverged_at != HEALTHY  # type: ignore[no-any-return]

    @property
    def finished(self) -> NDArray[np.bool_]:
        """Whether each run has ended, at its last step or by diverging."""
        return np.asarray((self.reached == self.lengths[:, None]) | self.diverged)

    @property
    def pruned(self) -> NDArray[np.bool_]:
        """Whether each configuration was dropped for its rank, and not for diverging."""
        return (self.cut_at > 0) & ~self.diverged.any(axis=1)

    @property
    def has_state(self) -> NDArray[np.bool_]:
        return self._holders.astype(bool)

    def add(self, report: Report) -> None:
        """Take in a report, except for runs that are already known to have gone further."""
        is_news = self.reached[report.rows, report.seeds] <= report.step
        report = report if is_news.all() else report.take(is_news)
        if not len(report.rows):
            return
        cells = report.rows, report.seeds
        slots = np.searchsorted(self.steps, report.recorded)
        for name, values in report.metrics.items():
            self.metrics[name][report.rows[:, None], report.seeds[:, None], slots] = values
            # Where runs differ in length, a shorter one's final value holds to the last step.
            self.metrics[name][*cells, slots[-1] :] = values[:, -1:]
        for name, values in report.probes.items():
            self.probes[name][*cells, : values.shape[1]] = values
        self.diverged_at[cells], self.reached[cells] = report.diverged_at, report.step
        holder = dataclasses.replace(report, metrics={}, probes={}) if report.state else None
        self._holders[cells], self._places[cells] = holder, np.arange(len(report.rows))

    def state(self, rows: NDArray[np.intp], seeds: NDArray[np.intp]) -> list[NDArray[Any]]:
        """The stacked states of some runs, which must all have one."""
        sources = zip(self._holders[rows, seeds], self._places[rows, seeds], strict=True)
        runs = [[leaf[place] for leaf in holder.state] for holder, place in sources]
        return [np.stack(leaves) for leaves in zip(*runs, strict=False)]

    def cut(self, rows: NDArray[np.bool_], steps: NDArray[np.int64]) -> None:
        """Drop configurations at `steps`.

        Whatever a store knew of their later steps is forgotten, so that it cannot sway the result.
        """
        failed_by_then = self.diverged & (self.diverged_at <= steps[:, None])
        self.cut_at[rows] = steps[rows]
        for row in np.flatnonzero(rows & (self.reached > steps[:, None]).any(axis=1)):
            for values in self.metrics.values():
                values[row, :, self.steps > steps[row]] = np.nan
            for values in self.probes.values():
                values[row, :, steps[row] :] = np.nan
        self.reached[rows] = np.minimum(self.reached, steps[:, None])[rows]
        self.diverged_at[rows[:, None] & ~failed_by_then] = HEALTHY
        self._holders[rows] = None

    def at(self, metric: str, steps: NDArray[np.int64]) -> NDArray[np.float64]:
        """A metric of every run, at one step for each configuration."""
        slots = np.searchsorted(self.steps, steps)
        return self.metrics[metric][np.arange(self.configs.size), :, slots].astype(float)

    def final(self, metric: str) -> NDArray[np.float64]:
        """A metric of every run after its last update. NaN if the run did not get there."""
        return self.at(metric, self.lengths)
