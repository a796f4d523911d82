"""Train one chunk of runs on one device."""

import functools
import operator
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps import chunks, programs
from optgrad.sweeps.batches import batch_order
from optgrad.sweeps.chunks import Chunk
from optgrad.sweeps.collector import collector_paused
from optgrad.sweeps.group import Group
from optgrad.sweeps.hardware import Hardware, Width
from optgrad.sweeps.layout import Layout
from optgrad.sweeps.pacing import Pace
from optgrad.sweeps.records import Records, Report
from optgrad.sweeps.run import BY_RUN, HEALTHY, Carry, Traced


class Progress(NamedTuple):
    """A chunk after a call to the device, and the models to evaluate at that call's pauses."""

    carry: Carry
    models: list[jax.Array]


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


def _is_alive(report: Report, steps: NDArray[Any]) -> NDArray[np.bool_]:
    """For each run and step, whether the run had not yet diverged at that step."""
    marks = report.diverged_at[:, None]
    return (marks == HEALTHY) | (steps < marks)  # type: ignore[no-any-return]


def _all_finite(numpy: Any, grids: Any, whole: tuple[int, ...], leaves: list[Any]) -> Any:
    each = (
        numpy.isfinite(x).reshape(*grid, -1).all(-1) for x, grid in zip(leaves, grids, strict=True)
    )
    return functools.reduce(operator.and_, each, numpy.ones(whole, bool))


_all_finite_on_device = jax.jit(functools.partial(_all_finite, jnp), static_argnums=(0, 1))


class Trainer:
    """A group's programs and data on one device. Any number of threads may use it at once."""

    @collector_paused()
    def __init__(
        self,
        group: Group,
        width: Width,
        pace: Pace,
        hardware: Hardware,
        device: Any,
        data: dict[str, list[jax.Array]],
        pool: Executor,
    ) -> None:
        run = group.run
        self.group, self.pace, self.data, self.device = group, pace, data, device
        self.layout = layout = Layout(width, run.is_reversed, run.varies)
        self.stream = batch_order(max(group.data.examples, 1), width.seeds * hardware.workers)
        prepare = functools.partial(self._prepare, hardware, pool)
        seeds = self._seeds(Chunk(np.arange(1), np.arange(1)))
        carry = layout.shapes(run.init_optimizer.outputs, run.varies)
        span = np.int32(0), np.zeros(pace.pauses, np.int32)
        # The step is the slowest to compile, so it goes first.
        self.advance = {
            size: prepare(
                programs.advance,
                [step, *filter(None, [run.eval_model])],
                (carry, seeds, data["train"], self._order(seeds, 0, 0, size), *span),
                static=(pace,),
                calls=group.steps if step is run.step else 1,
            )
            for size, step in run.steps.items()
        }
        self.start = prepare(
            programs.start, [run.init_model, run.init_optimizer], (seeds,), calls=1 / width.configs
        )

        def at_once(traced: Traced) -> int:
            total = pace.pauses * width.runs
            # A remainder would be compiled separately.
            fitting = range(min(hardware.runs_that_fit(traced), total), 0, -1)
            return next(n for n in fitting if total % n == 0)

        models = layout.shapes(run.init_model.outputs, run.varies.model, pace.pauses)
        self.evaluate = {
            split: prepare(
                programs.evaluate,
                [evaluation],
                (models, data[split]),
                static=(at_once(evaluation), pace.pauses),
                calls=len(group.recorded),
            )
            for split, evaluation in run.evaluations.items()
        }

    def _prepare(
        self,
        hardware: Hardware,
        pool: Executor,
        program: Callable[..., Any],
        traced: list[Traced],
        arguments: tuple[Any, ...],
        static: tuple[Any, ...] = (),
        calls: float = 1,
    ) -> Callable[..., Any]:
        """Start compiling a program. Returns a function of a chunk and the other arguments."""
        consts = jax.device_put([list(each.closed.consts) for each in traced], self.device)
        configs = self.layout.width.configs

        def numbers(members: NDArray[np.intp]) -> list[list[NDArray[Any]]]:
            return [
                [chunks.padded(x[members], configs) if x.ndim else x for x in each.numbers]
                for each in traced
            ]

        runs = len(self.group.rows) * self.group.settings.seeds
        future = programs.compile_program(
            program,
            static,
            self.layout,
            traced,
            (consts, numbers(np.arange(1)), *arguments),
            self.device,
            hardware.seconds(traced[0], runs * calls),
            pool,
        )
        return lambda chunk, *values: future.result()(consts, numbers(chunk.members), *values)

    def _seeds(self, chunk: Chunk) -> NDArray[np.int32]:
        return chunks.padded(chunk.seeds.astype(np.int32), self.layout.width.seeds)

    def _order(self, seeds: NDArray[np.int32], step: int, count: int, size: int | None) -> Any:
        """The examples of `count` batches, in a buffer whose shape does not depend on `count`."""
        if size is None:
            return None
        order = np.zeros((self.pace.steps, seeds.size, size), np.int32)
        start = step * (self.group.data.batch_size or 0)
        for place, seed in enumerate(seeds.ravel().tolist() if count else []):
            order[:count, place] = self.stream(seed, start, start + count * size).reshape(count, -1)
        return order.reshape(self.pace.steps, *seeds.shape, size)

    def export_state(self, chunk: Chunk, progress: Progress) -> list[NDArray[Any]]:
        """The leaves of the carry, with a row for each run."""
        export = functools.partial(chunks.exported, self.layout, chunk)
        return jax.tree.leaves(jax.tree.map(export, progress.carry, self.layout.varies))  # type: ignore[no-any-return]

    def export_model(self, chunk: Chunk, progress: Progress) -> list[NDArray[Any]]:
        """The leaves of the model that was evaluated last, with a row for each run."""
        model = progress.models if self.group.run.eval_model else progress.carry.model
        if self.group.run.eval_model and self.pace.pauses > 1:
            model = [leaf[-1] for leaf in model]
        export = functools.partial(chunks.exported, self.layout, chunk)
        return list(map(export, model, self.layout.varies.model))

    def _restore(self, chunk: Chunk, report: Report) -> Carry:
        shapes, is_healthy = self.group.run.init_optimizer.outputs, report.diverged_at == HEALTHY
        restore = functools.partial(chunks.restored, self.layout, is_healthy.reshape(chunk.shape))
        state = jax.tree.structure(shapes).unflatten(report.state)
        carry = jax.tree.map(restore, state, shapes, self.layout.varies)
        return jax.device_put(carry, self.device, may_alias=False)  # type: ignore[no-any-return]

    def _series(self, chunk: Chunk, values: Any, length: int) -> NDArray[Any]:
        """The first so many values of a series, whose axis leads, with a row for each run."""
        series = np.asarray(values).reshape(-1, self.layout.width.runs)[:length]
        return chunks.per_run(
            self.layout, chunk, series.T.reshape(*self.layout.lead(), length), BY_RUN
        )

    def _are_finite(self, models: list[jax.Array]) -> Any:
        """For each pause and run, whether all of the parameters are finite."""
        layout, places = self.layout, self.group.run.trained.values()
        grids = tuple((self.pace.pauses, *layout.grid(layout.varies.model[i])) for i in places)
        leaves, whole = [models[i] for i in places], (self.pace.pauses, *layout.width)
        # A CPU's arrays can be read where they are, which saves compiling a program for this.
        if self.device.platform == "cpu":
            return _all_finite(np, grids, whole, list(map(np.asarray, leaves)))
        return _all_finite_on_device(grids, whole, leaves)

    def _note_divergence(self, chunk: Chunk, carry: Carry, report: Report) -> None:
        seen = chunks.per_run(self.layout, chunk, carry.diverged_at, BY_RUN)
        report.diverged_at = np.where(report.diverged_at == HEALTHY, seen, report.diverged_at)

    def _record(self, chunk: Chunk, progress: Progress, report: Report, slots: slice) -> None:
        """Evaluate the models, which are those of the recorded steps in `slots`."""
        outputs = {
            split: evaluate(chunk, progress.models, self.data[split])
            for split, evaluate in self.evaluate.items()
        }
        is_finite = self._are_finite(progress.models)
        # Only now is anything read, so that the device has had all of its work queued.
        self._note_divergence(chunk, progress.carry, report)
        steps = report.recorded[slots]
        metrics = {
            f"{split}_{name}": self._series(chunk, values, len(steps))
            for split, evaluation in outputs.items()
            for name, values in evaluation.items()
        }
        # The test split has no say in whether a run counts as diverged.
        is_well = self._series(chunk, is_finite, len(steps))
        is_well &= np.isfinite(metrics["train_loss"]) & np.isfinite(metrics.get("val_loss", 0))
        is_alive = _is_alive(report, steps - 1)
        failing = is_alive & ~is_well
        # A run that an earlier evaluation marked keeps its mark, which is before any of these.
        first = steps[failing.argmax(axis=1)]
        report.diverged_at = np.where(failing.any(axis=1), first, report.diverged_at)
        is_alive &= np.logical_and.accumulate(is_well, axis=1)
        for name, values in metrics.items():
            report.metrics[name][:, slots] = np.where(is_alive, values, np.nan)

    def _advance(
        self, chunk: Chunk, carry: Carry, report: Report, due: slice
    ) -> tuple[Progress, int]:
        """One call to the device, toward the slots `due`. Also returns how many of them it met."""
        group, step, size = self.group, report.step, self.group.data.batch_size
        usual_until = group.steps - (group.last_batch != size)
        count = min(self.pace.steps, usual_until - step)
        if step == usual_until:
            count, size = 1, group.last_batch
        ends = report.recorded[due][: self.pace.pauses] - step
        ends = ends[ends <= count]
        count = int(ends[-1]) if ends.size else count
        padded = np.append(ends, [count] * (self.pace.pauses - len(ends))).astype(np.int32)
        seeds = self._seeds(chunk)
        order = self._order(seeds, step, count, size)
        carry, logs, models = self.advance[size](
            chunk, carry, seeds, self.data["train"], order, np.int32(step), padded
        )
        progress = Progress(carry, models or carry.model)
        report.step += count
        if ends.size:
            self._record(chunk, progress, report, slice(due.start, due.start + len(ends)))
        else:
            self._note_divergence(chunk, carry, report)
        for name, log in logs.items():
            is_alive = _is_alive(report, np.arange(step, report.step))
            values = self._series(chunk, log, count)
            report.probes[name][:, step : report.step] = np.where(is_alive, values, np.nan)
        return progress, len(ends)

    def train(self, chunk: Chunk, report: Report, until: int) -> Iterator[Progress]:
        """Train up to step `until`, filling in `report`. Yields after every call to the device."""
        if report.state:
            carry, report.state = self._restore(chunk, report), []
        else:
            carry = self.start(chunk, self._seeds(chunk))
        first = np.searchsorted(report.recorded, report.step, "right") if report.step else 0
        last = np.searchsorted(report.recorded, until, "right")
        while first < last:
            progress, recorded = self._advance(chunk, carry, report, slice(first, last))
            carry, first = progress.carry, first + recorded
            if (report.diverged_at != HEALTHY).all():
                first, report.step = last, until
            yield progress
