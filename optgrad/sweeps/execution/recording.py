"""Write what a chunk's programs return into its report, and mark the runs that have diverged."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.execution import chunks
from optgrad.sweeps.execution.chunks import Chunk
from optgrad.sweeps.execution.layout import Layout
from optgrad.sweeps.planning.group import Group
from optgrad.sweeps.planning.run import BY_RUN, Carry
from optgrad.sweeps.records.memory import HEALTHY, Records, Report


def opening_report(group: Group, chunk: Chunk, records: Records, is_resumed: bool) -> Report:
    """The report that a chunk starts from: a blank one, or how far its runs have got."""
    rows = np.tile(group.rows[chunk.members], len(chunk.seeds))
    seeds = np.repeat(chunk.seeds, len(chunk.members))
    slots = np.searchsorted(records.steps, group.recorded)
    return Report(
        rows,
        seeds,
        int(records.reached[rows[0], seeds[0]]) if is_resumed else 0,
        group.recorded,
        {name: records.metrics[name][rows, seeds][:, slots] for name in group.run.metrics},
        {name: records.probes[name][rows, seeds, : group.steps] for name in group.run.probes},
        np.where(is_resumed, records.diverged_at[rows, seeds], HEALTHY),
        records.state(rows, seeds) if is_resumed else [],
    )


@dataclasses.dataclass
class Recorder:
    """Fills in one chunk's report. Whatever a run records after it diverges is NaN."""

    layout: Layout
    chunk: Chunk
    report: Report

    def _series(self, values: Any, length: int) -> NDArray[Any]:
        """The first so many values of a series, whose axis leads, with a row for each run."""
        series = np.asarray(values).reshape(-1, self.layout.width.runs)[:length]
        by_run = series.T.reshape(*self.layout.lead(), length)
        return chunks.per_run(self.layout, self.chunk, by_run, BY_RUN)

    def _is_alive(self, steps: NDArray[Any]) -> NDArray[np.bool_]:
        """For each run and step, whether the run had not yet diverged at that step."""
        marks = self.report.diverged_at[:, None]
        return np.asarray((marks == HEALTHY) | (steps < marks))

    def add_divergence(self, carry: Carry) -> None:
        """Mark the runs whose batch loss has stopped being finite."""
        known = self.report.diverged_at
        seen = chunks.per_run(self.layout, self.chunk, carry.diverged_at, BY_RUN)
        self.report.diverged_at = np.where(known == HEALTHY, seen, known)

    def add_evaluations(self, outputs: dict[str, Any], is_finite: Any, slots: slice) -> None:
        """Record each split's metrics at the steps in `slots`, and mark those that fail."""
        report = self.report
        steps = report.recorded[slots]
        metrics = {
            f"{split}_{name}": self._series(values, len(steps))
            for split, evaluation in outputs.items()
            for name, values in evaluation.items()
        }
        # The test split has no say in whether a run counts as diverged.
        is_well = self._series(is_finite, len(steps))
        is_well &= np.isfinite(metrics["train_loss"]) & np.isfinite(metrics.get("val_loss", 0))
        is_alive = self._is_alive(steps - 1)
        failing = is_alive & ~is_well
        # A run that an earlier evaluation marked keeps its mark, which is before any of these.
        first_failure = steps[failing.argmax(axis=1)]
        report.diverged_at = np.where(failing.any(axis=1), first_failure, report.diverged_at)
        is_alive &= np.logical_and.accumulate(is_well, axis=1)
        for name, values in metrics.items():
            report.metrics[name][:, slots] = np.where(is_alive, values, np.nan)

    def add_probes(self, logs: dict[str, Any], start: int, stop: int) -> None:
        """Record the probes of the updates from `start` up to `stop`."""
        for name, log in logs.items():
            is_alive = self._is_alive(np.arange(start, stop))
            values = self._series(log, stop - start)
            self.report.probes[name][:, start:stop] = np.where(is_alive, values, np.nan)
