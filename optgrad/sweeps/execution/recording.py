"""Write what a chunk's programs return into its report, and mark the runs that end early."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.analysis.ranking import choose_metric
from optgrad.sweeps.execution import chunks
from optgrad.sweeps.execution.chunks import Chunk
from optgrad.sweeps.execution.compiled_group import CompiledGroup
from optgrad.sweeps.execution.keeper import NONE, Keeper
from optgrad.sweeps.planning.run import BY_RUN, Carry
from optgrad.sweeps.records.report import HEALTHY, NEVER, Kind, Report


class _Lowest:
    """Each run's lowest score so far, and the step at which it first had it. NaN is no score."""

    def __init__(self, runs: int) -> None:
        self._score, self._step = np.full(runs, np.inf), np.full(runs, NEVER)

    def steps_after(self, scores: NDArray[Any], steps: NDArray[np.int64]) -> NDArray[np.int64]:
        """Take in some evaluations, and give each run's best step as it stood after each."""
        lowest = np.fmin.accumulate(np.column_stack([self._score, scores]), axis=1)
        improved = np.where(scores < lowest[:, :-1], steps, NEVER)
        best = np.maximum.accumulate(np.column_stack([self._step, improved]), axis=1)
        self._score, self._step = lowest[:, -1], best[:, -1]
        return best[:, 1:]


class Recorder:
    """Fills in one chunk's report.

    Whatever a run records after it diverges is NaN. After it is stopped, its last values hold.

    Attributes:
        best: Has the model of each run's best regular evaluation, if that is wanted.
        stopped: Has the last model of each run that is stopped.
    """

    def __init__(
        self, compiled: CompiledGroup, chunk: Chunk, report: Report, keeps_best: bool
    ) -> None:
        self.chunk, self.report = chunk, report
        self._layout, self._group = compiled.layout, compiled.group
        self._keeps_best = keeps_best
        self.best = Keeper(compiled, chunk, report.checkpoints.get(Kind.BEST))
        self.stopped = Keeper(compiled, chunk, report.checkpoints.get(Kind.LAST))
        self._monitor, self._sign = choose_metric(
            report.metrics, self._group.settings.monitor, None
        )
        self._seconds = np.fmax.reduce(report.seconds, axis=1, initial=0).astype(float)
        self._lowest = _Lowest(len(report.rows))
        if report.step:
            past = report.recorded[report.recorded <= report.step]
            self._best_steps(report.metrics[self._monitor][:, : len(past)], past)

    def _best_steps(self, values: NDArray[Any], steps: NDArray[np.int64]) -> NDArray[np.int64]:
        """Take in values of the monitored metric. Those of irregular evaluations do not count."""
        scores = np.where(self._group.settings.is_regular(steps), self._sign * values, np.nan)
        return self._lowest.steps_after(scores, steps)

    def _series(self, values: Any, length: int, rank: int = 0) -> NDArray[Any]:
        return chunks.series(self._layout, self.chunk, values, length, rank)

    def _is_alive(self, steps: NDArray[Any]) -> NDArray[np.bool_]:
        """For each run and step, whether the run had neither diverged nor stopped at that step."""
        marks = np.maximum(self.report.diverged_at, self.report.stopped_at)[:, None]
        return np.asarray((marks == NEVER) | (steps < marks))

    def add_seconds(self, seconds: float, start: int, first_slot: int) -> None:
        """Share out the time of the call that trained from `start` up to the report's step."""
        report = self.report
        share = seconds / self._layout.width.runs if report.step > start else 0
        slots = slice(first_slot, np.searchsorted(report.recorded, report.step) + 1)
        parts = np.interp(report.recorded[slots], [start, report.step], [0, share])
        times, is_running = self._seconds[:, None] + parts, report.is_running
        report.seconds[is_running, slots] = times[is_running]
        self._seconds += share

    def add_divergence(self, carry: Carry) -> None:
        """Mark the runs whose batch loss has stopped being finite."""
        seen = chunks.per_run(self._layout, self.chunk, carry.diverged_at, BY_RUN)
        self.report.diverged_at = np.where(self.report.is_running, seen, self.report.diverged_at)

    def add_evaluations(
        self, outputs: dict[str, Any], is_finite: Any, models: list[Any], slots: slice
    ) -> None:
        """Record each split's metrics at the steps in `slots`, and mark the runs that end there."""
        report = self.report
        steps, was_stopped = report.recorded[slots], report.stopped_at != NEVER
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
            own = report.metrics[name][:, slots]
            np.copyto(own, np.where(is_alive, values, np.nan), where=~was_stopped[:, None])
        if self._keeps_best or self._group.settings.patience:
            self._watch(np.where(is_alive, metrics[self._monitor], np.nan), is_alive, models, slots)

    def _watch(self, values: Any, is_alive: Any, models: list[Any], slots: slice) -> None:
        """Stop the runs that are out of patience, and keep the models that are the best so far."""
        group, report, steps = self._group, self.report, self.report.recorded[slots]
        best, last = self._best_steps(values, steps), np.full(len(values), len(steps) - 1)
        if group.settings.patience:
            is_due = group.settings.is_out_of_patience(steps, best.clip(group.start.state_since))
            is_due &= is_alive & (steps < group.steps)
            self._stop(is_due, models, slots)
            last = np.where(is_due.any(axis=1), is_due.argmax(axis=1), last)
        if self._keeps_best:
            best = best[np.arange(len(best)), last]
            is_new = (best >= steps[0]) & is_alive[:, 0]
            self.best.keep(models, np.where(is_new, np.searchsorted(steps, best), NONE))
            report.best_at = np.where(is_new, best, report.best_at)

    def _stop(self, is_due: NDArray[np.bool_], models: list[Any], slots: slice) -> None:
        """End each run at the first of these evaluations that calls for it."""
        report, is_ending, pauses = self.report, is_due.any(axis=1), is_due.argmax(axis=1)
        for run in np.flatnonzero(is_ending):
            slot = slots.start + pauses[run]
            # The chunk trains it on, but what happens to it there does not count.
            report.stopped_at[run], report.diverged_at[run] = report.recorded[slot], HEALTHY
            for values in (*report.metrics.values(), report.seconds):
                values[run, slot:] = values[run, slot]
        self.stopped.keep(models, np.where(is_ending, pauses, NONE))

    def add_probes(self, logs: dict[str, Any], start: int, stop: int) -> None:
        """Record the probes of the updates from `start` up to `stop`."""
        settings = self._group.settings
        first, last = settings.probed(start), settings.probed(stop)
        for name, log in logs.items():
            table = self.report.probes[name][:, first:last]
            is_alive = self._is_alive(np.arange(first, last) * settings.probe_every)
            values = self._series(log, last - first, table.ndim - 2)
            # A probe of a short last batch may be smaller than the others.
            table[tuple(map(slice, values.shape))][is_alive] = values[is_alive]
