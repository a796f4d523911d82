"""Train one chunk of runs, call by call."""

import functools
import time
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.execution import chunks
from optgrad.sweeps.execution.chunks import Chunk
from optgrad.sweeps.execution.compiled_group import CompiledGroup
from optgrad.sweeps.execution.keeper import overlaid
from optgrad.sweeps.execution.recording import Recorder
from optgrad.sweeps.planning.run import Carry
from optgrad.sweeps.records.report import NEVER, Kind, Report
from optgrad.sweeps.spec.batches import batch_order


class Progress(NamedTuple):
    """A chunk after a call to the device, and the models to evaluate at that call's pauses."""

    recorder: Recorder
    carry: Carry
    models: list[jax.Array]


class Trainer:
    """Trains chunks with a group's programs. Any number of threads may use it at once."""

    def __init__(self, compiled: CompiledGroup) -> None:
        self.compiled, self.group = compiled, compiled.group
        self._layout, self._pace = compiled.layout, compiled.pace
        seeds_in_use = self._layout.width.seeds * compiled.hardware.workers
        self._stream = batch_order(max(self.group.data.examples, 1), seeds_in_use)

    def train(
        self, chunk: Chunk, report: Report, until: int, keeps_best: bool
    ) -> Iterator[Progress]:
        """Train up to step `until`, filling in `report`. Yields after every call to the device."""
        carry = self._first_carry(chunk, report)
        recorder = Recorder(self.compiled, chunk, report, keeps_best)
        report.checkpoints = {}
        first = np.searchsorted(report.recorded, report.step, "right") if report.step else 0
        last = np.searchsorted(report.recorded, until, "right")
        while first < last:
            progress, recorded = self._advance(recorder, carry, slice(first, last))
            carry, first = progress.carry, first + recorded
            if not report.is_running.any():
                first, report.step = last, until
            yield progress

    def _advance(self, recorder: Recorder, carry: Carry, due: slice) -> tuple[Progress, int]:
        """One call to the device, toward the slots `due`. Also returns how many of them it met."""
        chunk, report, compiled, pace = recorder.chunk, recorder.report, self.compiled, self._pace
        start = report.step
        count, batch_size = self._next_batches(start)
        ends = report.recorded[due][: pace.pauses] - start
        ends = ends[ends <= count]
        count = int(ends[-1]) if ends.size else count
        padded_ends = np.append(ends, [count] * (pace.pauses - len(ends))).astype(np.int32)
        seeds = self._seeds(chunk)
        order = self._order(seeds, start, count, batch_size)
        arguments = carry, seeds, compiled.data["train"], order, np.int32(start), padded_ends
        # The clock runs from when the program and its input are ready until the steps are taken.
        advance = compiled.advance[batch_size].ready()
        carry.diverged_at.block_until_ready()
        began = time.perf_counter()
        carry, logs, models = advance(chunk, *arguments)
        carry.diverged_at.block_until_ready()
        seconds = time.perf_counter() - began
        models = models or carry.model
        report.step += count
        if ends.size:
            outputs = {
                split: evaluate(chunk, models, compiled.data[split])
                for split, evaluate in compiled.evaluate.items()
            }
            is_finite = compiled.are_finite(models)
        # Only now is anything read, so that the device has had all of its work queued.
        recorder.add_seconds(seconds, start, due.start)
        recorder.add_divergence(carry)
        if ends.size:
            slots = slice(due.start, due.start + len(ends))
            recorder.add_evaluations(outputs, is_finite, models, slots)
        recorder.add_probes(logs, start, report.step)
        return Progress(recorder, carry, models), len(ends)

    def _next_batches(self, step: int) -> tuple[int, int | None]:
        """The most batches that a call may take from `step`, and their size."""
        group, usual_size = self.group, self.group.data.batch_size
        usual_until = group.steps - (group.last_batch != usual_size)
        if step == usual_until:
            return 1, group.last_batch
        return min(self._pace.steps, usual_until - step), usual_size

    def _seeds(self, chunk: Chunk) -> NDArray[np.int32]:
        seeds = np.array([self.group.settings.seeds[x] for x in chunk.seeds], np.int32)
        return chunks.padded(seeds, self._layout.width.seeds)

    def _order(self, seeds: NDArray[np.int32], step: int, count: int, size: int | None) -> Any:
        """The examples of `count` batches, in a buffer whose shape does not depend on `count`."""
        if size is None:
            return None
        order = np.zeros((self._pace.steps, seeds.size, size), np.int32)
        start = self.group.examples_before(step)
        for place, seed in enumerate(seeds.ravel().tolist() if count else []):
            order[:count, place] = self._stream(seed, start, start + count * size).reshape(
                count, -1
            )
        return order.reshape(self._pace.steps, *seeds.shape, size)

    def _exported(self, chunk: Chunk, tree: Any, tags: Any, shapes: Any) -> list[NDArray[Any]]:
        ranks = [each.ndim for each in jax.tree.leaves(shapes)]
        export = functools.partial(chunks.exported, self._layout, chunk)
        return list(map(export, jax.tree.leaves(tree), jax.tree.leaves(tags), ranks))

    def _last_model(self, progress: Progress, state: list[NDArray[Any]] | None) -> Any:
        """The leaves of the model that each run was last evaluated with."""
        recorder, run = progress.recorder, self.group.run
        if state and not run.eval_model:
            leaves = state[: len(progress.carry.model)]
        else:
            model = progress.models if run.eval_model else progress.carry.model
            if run.eval_model and self._pace.pauses > 1:
                model = [leaf[-1] for leaf in model]
            tags = self._layout.varies.model
            leaves = self._exported(recorder.chunk, model, tags, run.init_model.outputs)
        is_stopped = recorder.report.stopped_at != NEVER
        if is_stopped.any() and (of_stopped := recorder.stopped.exported()):
            return overlaid(leaves, of_stopped, is_stopped)
        return leaves

    def checkpoints(self, progress: Progress, kinds: Collection[Kind]) -> dict[Kind, Any]:
        """Those of the kinds that hold anything of use, each with a row for each run."""
        recorder, report, found = progress.recorder, progress.recorder.report, {}
        is_over = report.step == self.group.steps
        if Kind.STATE in kinds:
            shapes, tags = self.group.run.init_optimizer.outputs, self._layout.varies
            found[Kind.STATE] = self._exported(recorder.chunk, progress.carry, tags, shapes)
        if Kind.LAST in kinds and (is_over or (report.stopped_at != NEVER).any()):
            found[Kind.LAST] = self._last_model(progress, found.get(Kind.STATE))
        is_last_best = is_over and Kind.LAST in kinds and (report.best_at == report.step).all()
        if Kind.BEST in kinds and not is_last_best and (best := recorder.best.exported()):
            found[Kind.BEST] = best
        return found

    def _restored(self, chunk: Chunk, report: Report, kind: Kind, shapes: Any, tags: Any) -> Any:
        restore = functools.partial(
            chunks.restored, self._layout, report.is_running.reshape(chunk.shape)
        )
        tree = jax.tree.structure(shapes).unflatten(report.checkpoints[kind])
        tree = jax.tree.map(restore, tree, shapes, tags)
        return jax.device_put(tree, self.compiled.device, may_alias=False)

    def _first_carry(self, chunk: Chunk, report: Report) -> Any:
        run, varies, start = self.group.run, self._layout.varies, self.compiled.start
        if Kind.STATE in report.checkpoints:
            carry = self._restored(chunk, report, Kind.STATE, run.init_optimizer.outputs, varies)
            if start and (origin := self.group.origin) and origin.settings:
                fresh = start(chunk, carry.model)
                for place in origin.settings:
                    carry.optimizer[place] = fresh.optimizer[place]
            return carry
        assert start, "Only a branch that takes over its parent's state has no such program."
        if self.group.origin:
            model = self._restored(chunk, report, Kind.LAST, run.init_model.outputs, varies.model)
            return start(chunk, model)
        return start(chunk, self._seeds(chunk))
