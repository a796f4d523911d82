"""Train one chunk of runs, call by call."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.execution import chunks
from optgrad.sweeps.execution.chunks import Chunk
from optgrad.sweeps.execution.compiled_group import CompiledGroup
from optgrad.sweeps.execution.recording import Recorder
from optgrad.sweeps.planning.run import Carry
from optgrad.sweeps.records.memory import HEALTHY, Report
from optgrad.sweeps.spec.batches import batch_order


class Progress(NamedTuple):
    """A chunk after a call to the device, and the models to evaluate at that call's pauses."""

    carry: Carry
    models: list[jax.Array]


class Trainer:
    """Trains chunks with a group's programs. Any number of threads may use it at once."""

    def __init__(self, compiled: CompiledGroup) -> None:
        self.compiled, self.group = compiled, compiled.group
        self._layout, self._pace = compiled.layout, compiled.pace
        seeds_in_use = self._layout.width.seeds * compiled.hardware.workers
        self._stream = batch_order(max(self.group.data.examples, 1), seeds_in_use)

    def train(self, chunk: Chunk, report: Report, until: int) -> Iterator[Progress]:
        """Train up to step `until`, filling in `report`. Yields after every call to the device."""
        if report.state:
            carry, report.state = self._restore(chunk, report), []
        else:
            carry = self.compiled.start(chunk, self._seeds(chunk))
        recorder = Recorder(self._layout, chunk, report)
        first = np.searchsorted(report.recorded, report.step, "right") if report.step else 0
        last = np.searchsorted(report.recorded, until, "right")
        while first < last:
            progress, recorded = self._advance(recorder, carry, slice(first, last))
            carry, first = progress.carry, first + recorded
            if (report.diverged_at != HEALTHY).all():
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
        carry, logs, models = compiled.advance[batch_size](
            chunk, carry, seeds, compiled.data["train"], order, np.int32(start), padded_ends
        )
        models = models or carry.model
        report.step += count
        if ends.size:
            outputs = {
                split: evaluate(chunk, models, compiled.data[split])
                for split, evaluate in compiled.evaluate.items()
            }
            is_finite = compiled.are_finite(models)
        # Only now is anything read, so that the device has had all of its work queued.
        recorder.add_divergence(carry)
        if ends.size:
            recorder.add_evaluations(outputs, is_finite, slice(due.start, due.start + len(ends)))
        recorder.add_probes(logs, start, report.step)
        return Progress(carry, models), len(ends)

    def _next_batches(self, step: int) -> tuple[int, int | None]:
        """The most batches that a call may take from `step`, and their size."""
        group, usual_size = self.group, self.group.data.batch_size
        usual_until = group.steps - (group.last_batch != usual_size)
        if step == usual_until:
            return 1, group.last_batch
        return min(self._pace.steps, usual_until - step), usual_size

    def _seeds(self, chunk: Chunk) -> NDArray[np.int32]:
        return chunks.padded(chunk.seeds.astype(np.int32), self._layout.width.seeds)

    def _order(self, seeds: NDArray[np.int32], step: int, count: int, size: int | None) -> Any:
        """The examples of `count` batches, in a buffer whose shape does not depend on `count`."""
        if size is None:
            return None
        order = np.zeros((self._pace.steps, seeds.size, size), np.int32)
        start = step * (self.group.data.batch_size or 0)
        for place, seed in enumerate(seeds.ravel().tolist() if count else []):
            order[:count, place] = self._stream(seed, start, start + count * size).reshape(
                count, -1
            )
        return order.reshape(self._pace.steps, *seeds.shape, size)

    def export_state(self, chunk: Chunk, progress: Progress) -> list[NDArray[Any]]:
        """The leaves of the carry, with a row for each run."""
        export = functools.partial(chunks.exported, self._layout, chunk)
        return list(map(export, *map(jax.tree.leaves, (progress.carry, self._layout.varies))))

    def export_model(self, chunk: Chunk, progress: Progress) -> list[NDArray[Any]]:
        """The leaves of the model that was evaluated last, with a row for each run."""
        model = progress.models if self.group.run.eval_model else progress.carry.model
        if self.group.run.eval_model and self._pace.pauses > 1:
            model = [leaf[-1] for leaf in model]
        export = functools.partial(chunks.exported, self._layout, chunk)
        return list(map(export, model, self._layout.varies.model))

    def _restore(self, chunk: Chunk, report: Report) -> Carry:
        shapes, is_healthy = self.group.run.init_optimizer.outputs, report.diverged_at == HEALTHY
        restore = functools.partial(chunks.restored, self._layout, is_healthy.reshape(chunk.shape))
        state = jax.tree.structure(shapes).unflatten(report.state)
        carry = jax.tree.map(restore, state, shapes, self._layout.varies)
        return Carry(*jax.device_put(carry, self.compiled.device, may_alias=False))
