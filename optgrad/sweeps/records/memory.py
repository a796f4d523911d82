"""What runs have recorded so far, with a row for each configuration and a column for each seed."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.records.report import HEALTHY, NEVER, Kind, Report
from optgrad.sweeps.spec.configs import Configs
from optgrad.sweeps.spec.settings import is_regular

MARKS = ("diverged", "diverged_at", "pruned", "finished")


@dataclasses.dataclass(frozen=True, eq=False)
class Outline:
    """What is known of a sweep's records before anything has run.

    Attributes:
        lengths: The number of updates in each configuration's full run.
        steps: The steps at which runs are evaluated.
        probes: The largest shape that each probe's value has.
        tuned_by: The `metric` and `maximize` that a search went by, which rankings default to.
        monitor: The metric by which a run's best evaluation is judged, if not the usual one.
        examples: For each configuration, (step, examples seen) wherever its batch size changes, and
            at both ends.
        state_bytes: For each configuration, the size of the optimizer's state.
    """

    configs: Configs
    seeds: Sequence[int]
    lengths: NDArray[np.int64]
    steps: NDArray[np.int64]
    metrics: Sequence[str]
    dtype: Any
    probes: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    probe_every: int = 1
    eval_every: int | None = None
    monitor: str | None = None
    patience: int | None = None
    examples: Sequence[Sequence[tuple[int, int]]] | None = None
    state_bytes: Sequence[float] | None = None
    tuned_by: Sequence[Any] = (None, None)

    def take(self, rows: NDArray[np.intp], seeds: Sequence[int]) -> Self:
        """The outline of some rows with other seeds, and without probes."""
        examples, sizes = (
            x and [x[row] for row in rows] for x in (self.examples, self.state_bytes)
        )
        changes: dict[str, Any] = {"examples": examples, "state_bytes": sizes, "probes": {}}
        return dataclasses.replace(
            self,
            configs=self.configs.take(rows),
            seeds=seeds,
            lengths=self.lengths[rows],
            **changes,
        )


def corner(cells: tuple[Any, Any], values: NDArray[Any]) -> Any:
    """Where some runs' probed values go in a table that may have room for more and larger ones."""
    return *cells, *map(slice, values.shape[1:])


class Records:
    """The results of a sweep, which fill up as reports arrive in any order.

    Attributes:
        seeds: How many there are.
        updates: The updates that the third axis of each probe belongs to.
        reached: How far each run has trained.
        cut_at: The step at which successive halving dropped each configuration, or 0.
    """

    def __init__(self, outline: Outline) -> None:
        self.outline, self.configs, self.seeds = outline, outline.configs, len(outline.seeds)
        self.lengths, self.steps = outline.lengths, outline.steps
        self.updates = np.arange(0, self.steps[-1] if outline.probes else 0, outline.probe_every)
        shape = self.configs.size, self.seeds

        def blank(*own: int, dtype: Any = outline.dtype) -> NDArray[Any]:
            return np.full((*shape, *own), np.nan, dtype)

        self.metrics = {name: blank(len(self.steps)) for name in outline.metrics}
        self.seconds = blank(len(self.steps), dtype=np.float32)
        self.probes = {name: blank(len(self.updates), *own) for name, own in outline.probes.items()}
        self.diverged_at, self.stopped_at = np.full(shape, HEALTHY), np.full(shape, NEVER)
        self.reached = np.zeros(shape, np.int64)
        self.cut_at = np.zeros(self.configs.size, np.int64)
        self.has_state = np.zeros(shape, bool)
        # For each run, the report that holds its latest checkpoints, and its row there.
        self._holders = np.full(shape, None, object)
        self._places = np.zeros(shape, np.intp)
        # For each run, the slot that `final` reads, if that is not its last.
        self._judged: NDArray[np.intp] | None = None

    @property
    def diverged(self) -> NDArray[np.bool_]:
        return self.diverged_at != HEALTHY  # type: ignore[no-any-return]

    @property
    def finished(self) -> NDArray[np.bool_]:
        """Whether each run has ended: at its last step, for want of progress, or by diverging."""
        return np.asarray((self.reached == self.lengths[:, None]) | self.diverged)

    @property
    def pruned(self) -> NDArray[np.bool_]:
        """Whether each configuration was dropped for its rank, and not for diverging."""
        return (self.cut_at > 0) & ~self.diverged.any(axis=1)

    @property
    def ends(self) -> NDArray[np.int64]:
        """The last step of each run, if all goes well."""
        return np.where(self.stopped_at == NEVER, self.lengths[:, None], self.stopped_at)

    def add(self, report: Report) -> None:
        """Take in a report, except for runs that are already known to have gone further."""
        is_news = self.reached[report.rows, report.seeds] <= report.step
        report = report if is_news.all() else report.take(is_news)
        if not len(report.rows):
            return
        cells = report.rows, report.seeds
        slots = np.searchsorted(self.steps, report.recorded)
        curves = [(self.metrics[name], values) for name, values in report.metrics.items()]
        for table, values in [*curves, (self.seconds, report.seconds)]:
            table[report.rows[:, None], report.seeds[:, None], slots] = values
            # Where runs differ in length, a shorter one's final value holds to the last step.
            table[*cells, slots[-1] :] = values[:, -1:]
        for name, values in report.probes.items():
            self.probes[name][corner(cells, values)] = values
        self.diverged_at[cells], self.stopped_at[cells] = report.diverged_at, report.stopped_at
        self.reached[cells], self.has_state[cells] = report.step, Kind.STATE in report.checkpoints
        self._holders[cells] = report.without_curves() if report.checkpoints else None
        self._places[cells] = np.arange(len(report.rows))

    def take_over(self, earlier: "Records", rows: NDArray[np.intp]) -> None:
        """Copy the records of a sweep with the same steps and seeds, whose rows are `rows` here."""
        marks = ("seconds", "diverged_at", "stopped_at", "reached", "_holders", "_places")
        for name in marks:
            getattr(self, name)[rows] = getattr(earlier, name)
        for name, values in earlier.metrics.items():
            self.metrics[name][rows] = values

    def held(self, row: int, seed: int) -> tuple[Report | None, int]:
        """The report with a run's latest checkpoints, and the run's place in it."""
        return self._holders[row, seed], int(self._places[row, seed])

    def cut(self, rows: NDArray[np.bool_], steps: NDArray[np.int64]) -> None:
        """Drop configurations at `steps`.

        Whatever a store knew of their later steps is forgotten, so that it cannot sway the result.
        """
        self.cut_at[rows] = steps[rows]
        has_more = (self.reached > steps[:, None]) | (self.stopped_at != NEVER)
        for row in np.flatnonzero(rows & has_more.any(axis=1)):
            for values in (*self.metrics.values(), self.seconds):
                values[row, :, self.steps > steps[row]] = np.nan
            for values in self.probes.values():
                values[row, :, self.updates >= steps[row]] = np.nan
        self.reached[rows] = np.minimum(self.reached, steps[:, None])[rows]
        for marks in (self.diverged_at, self.stopped_at):
            marks[rows[:, None] & (marks > steps[:, None])] = NEVER
        self._holders[rows], self.has_state[rows] = None, False

    def at(self, metric: str, steps: NDArray[np.int64]) -> NDArray[np.float64]:
        """A metric of every run, at one step for each configuration."""
        slots = np.searchsorted(self.steps, steps)
        return self.metrics[metric][np.arange(self.configs.size), :, slots].astype(float)

    def best_slots(self, metric: str, sign: int) -> NDArray[np.intp]:
        """Where each run first had its best value, of those at regular steps and at its end."""
        is_own = is_regular(self.steps, self.outline.eval_every) | (
            self.steps == self.lengths[:, None]
        )
        scores = np.where(is_own[:, None], sign * self.metrics[metric], np.nan)
        best = np.fmin(scores, np.inf).argmin(axis=2)
        # With no value at all, the end's NaN stands.
        return np.asarray(np.where(np.isnan(scores).all(axis=2), len(self.steps) - 1, best))

    def first_steps_at(self, metric: str, sign: int, target: float) -> NDArray[np.float64]:
        """When each run is first as good as a target. If never, inf, or NaN for one unfinished."""
        is_there = sign * self.metrics[metric] <= sign * target
        otherwise = np.where(self.finished, np.inf, np.nan)
        return np.where(is_there.any(axis=2), self.steps[is_there.argmax(axis=2)], otherwise)

    def at_best(self, metric: str, sign: int) -> Self:
        """A view in which each run's `final` values are those of its best evaluation."""
        view = copy.copy(self)
        view._judged = self.best_slots(metric, sign)
        return view

    def final(self, metric: str) -> NDArray[np.float64]:
        """A metric of every run after its last update. NaN if the run did not get there."""
        if self._judged is None:
            return self.at(metric, self.lengths)
        values = np.take_along_axis(self.metrics[metric], self._judged[..., None], axis=2)[..., 0]
        return np.where(self.finished, values.astype(float), np.nan)

    def examples(self, row: int, steps: NDArray[np.int64]) -> NDArray[np.float64]:
        """How many examples a configuration's runs have trained on after so many steps."""
        if not (corners := self.outline.examples and self.outline.examples[row]):
            return np.full(steps.shape, np.nan)
        return np.asarray(np.interp(steps, *np.transpose(corners)))
