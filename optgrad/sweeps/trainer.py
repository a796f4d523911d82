"""Train one chunk of runs on one device."""

from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps import programs
from optgrad.sweeps.batches import batch_order
from optgrad.sweeps.grouping import Group
from optgrad.sweeps.hardware import Hardware, Width
from optgrad.sweeps.pacing import pace
from optgrad.sweeps.records import Records, Report
from optgrad.sweeps.run import HEALTHY, Block, Carry, Traced, from_host, is_key


class Chunk(NamedTuple):
    """Runs that train side by side: each of some seeds with each of some members of a group."""

    seeds: NDArray[np.intp]
    members: NDArray[np.intp]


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


def _padded(values: NDArray[Any], size: int, dtype: Any) -> NDArray[Any]:
    """`values` filled up to a chunk's width by repetition, or a scalar for a width of one."""
    return np.resize(values, size if size > 1 else ()).astype(dtype)


def _is_alive(report: Report, steps: NDArray[Any]) -> NDArray[np.bool_]:
    """For each run and step, whether the run had not yet diverged at that step."""
    marks = report.diverged_at[:, None]
    return (marks == HEALTHY) | (steps < marks)  # type: ignore[no-any-return]


class Trainer:
    """A group's programs and data on one device. Any number of threads may use it at once."""

    def __init__(
        self,
        group: Group,
        width: Width,
        hardware: Hardware,
        device: Any,
        data: dict[str, list[jax.Array]],
        pool: Executor,
    ) -> None:
        self.group, self.width, self.data, self.device = group, width, data, device
        self.float = jnp.result_type(float)
        run, task = group.run, group.task
        layout = programs.Layout(width, run.is_reversed)

        def prepare(
            program: Any, traced: Traced, *arguments: Any, static: Any = (), calls: float = 1
        ) -> Any:
            consts = jax.device_put(list(traced.closed.consts), device)
            seconds = hardware.seconds(traced, len(group.rows) * group.settings.seeds * calls)
            future = programs.compile_program(
                program, static, traced, layout, (consts, *arguments), device, seconds, pool
            )
            return lambda *values: future.result()(consts, *values)

        self.call_steps, self.pauses = pace(group, width, hardware)
        self.stream = batch_order(max(task.examples, 1), width.seeds * hardware.workers)
        numbers, seeds = self._inputs(Chunk(np.arange(1), np.arange(1)))
        carry = layout.shapes(run.init_optimizer.outputs)
        span = np.int32(0), np.zeros(self.pauses, np.int32)
        # The step is the slowest to compile, so it goes first.
        self.advance = {
            size: prepare(
                programs.advance,
                step,
                *(carry, numbers, seeds, data["train"], self._order(seeds, 0, 0, size), *span),
                static=(self.call_steps,),
                calls=group.steps if step is run.step else 1,
            )
            for size, step in run.steps.items()
        }
        self.init_model = prepare(
            programs.init_model, run.init_model, numbers[0], seeds, calls=1 / width.configs
        )
        self.init_optimizer = prepare(
            programs.init_optimizer, run.init_optimizer, numbers[1], carry.model
        )

        def at_once(traced: Traced) -> int:
            total = self.pauses * width.runs
            # A remainder would be compiled separately.
            fitting = range(min(hardware.runs_that_fit(traced), total), 0, -1)
            return next(n for n in fitting if total % n == 0)

        models = layout.shapes(run.init_model.outputs, self.pauses)
        self.evaluate = [
            prepare(
                programs.evaluate,
                block.evaluate,
                *(numbers[0], models, block.evaluate.inputs[-1]),
                static=(at_once(block.evaluate), self.pauses),
                calls=len(group.recorded) * sum(len(each.starts) for each in run.blocks),
            )
            for block in run.blocks
        ]

    def _inputs(self, chunk: Chunk) -> tuple[Any, NDArray[np.int32]]:
        numbers = jax.tree.map(
            lambda column: _padded(column[chunk.members], self.width.configs, self.float),
            self.group.numbers,
        )
        return numbers, _padded(chunk.seeds, self.width.seeds, np.int32)

    def _order(self, seeds: NDArray[np.int32], step: int, count: int, size: int | None) -> Any:
        """The examples of `count` batches, in a buffer whose shape does not depend on `count`."""
        if size is None:
            return None
        order = np.zeros((self.call_steps, seeds.size, size), np.int32)
        start = step * (self.group.task.batch_size or 0)
        for place, seed in enumerate(seeds.ravel().tolist() if count else []):
            order[:count, place] = self.stream(seed, start, start + count * size).reshape(count, -1)
        return order.reshape(self.call_steps, *seeds.shape, size)

    def _per_run(self, chunk: Chunk, values: Any, trailing: tuple[int, ...] = ()) -> NDArray[Any]:
        """A copy on the host of a chunk's array, with a row for each run and no padding."""
        grid = np.array(values).reshape(*self.width, *trailing)
        real = grid[: len(chunk.seeds), : len(chunk.members)]
        return real.reshape(len(chunk.seeds) * len(chunk.members), *trailing)

    def _turned(self, runs: NDArray[Any], rank: int) -> NDArray[Any]:
        """Between the device's layout and the usual one, for runs of arrays of some rank."""
        if not self.group.run.is_reversed:
            return runs
        return runs.transpose(0, *range(rank, 0, -1), *range(rank + 1, runs.ndim))

    def export(self, chunk: Chunk, leaves: list[jax.Array]) -> list[NDArray[Any]]:
        """Some of a carry's leaves in a form that does not depend on the chunk or the device."""
        lead, exported = len(self.width.shape), []
        for leaf in leaves:
            data = jax.random.key_data(leaf) if is_key(leaf) else leaf
            exported.append(
                self._turned(self._per_run(chunk, data, data.shape[lead:]), leaf.ndim - lead)
            )
        return exported

    def _restore(self, chunk: Chunk, state: list[NDArray[Any]]) -> Carry:
        """The inverse of `export`."""
        shapes, structure = jax.tree.flatten(self.group.run.init_optimizer.outputs)
        runs = np.arange(len(state[0])).reshape(len(chunk.seeds), len(chunk.members))
        padded = runs[
            np.ix_(*(np.arange(w) % n for w, n in zip(self.width, runs.shape, strict=True)))
        ]
        leaves = [
            from_host(self._turned(leaf, like.ndim)[padded.reshape(self.width.shape)], like)
            for leaf, like in zip(state, shapes, strict=True)
        ]
        return jax.device_put(structure.unflatten(leaves), self.device, may_alias=False)  # type: ignore[no-any-return]

    def _examples(self, block: Block, start: int) -> list[jax.Array]:
        data = self.data[block.split]
        return data if block.share == 1 else programs.cut(data, start, block.starts.step)

    def _series(self, chunk: Chunk, values: Any, length: int) -> NDArray[Any]:
        """The first so many values of a series, whose axis leads, with a row for each run."""
        series = np.asarray(values).reshape(-1, self.width.runs)[:length]
        return self._per_run(chunk, series.T, (length,))

    def _record(
        self, chunk: Chunk, numbers: Any, models: Any, report: Report, slots: slice
    ) -> None:
        """Evaluate the models, which are those of the recorded steps in `slots`."""
        outputs = [
            (block, evaluate(numbers[0], models, self._examples(block, start)))
            for block, evaluate in zip(self.group.run.blocks, self.evaluate, strict=True)
            for start in block.starts
        ]
        steps, means = report.recorded[slots], dict[str, Any].fromkeys(report.metrics, 0.0)
        with np.errstate(all="ignore"):
            for block, (metrics, _) in outputs:
                for name, values in metrics.items():
                    series = self._series(chunk, values, len(steps)).astype(float)
                    means[f"{block.split}_{name}"] += block.share * series
        # The test split has no say in whether a run counts as diverged.
        is_well = self._series(chunk, outputs[0][1][1], len(steps))
        is_well &= np.isfinite(means["train_loss"]) & np.isfinite(means.get("val_loss", 0))
        is_alive = _is_alive(report, steps - 1)
        failing = is_alive & ~is_well
        # A run that an earlier evaluation marked keeps its mark, which is before any of these.
        first = steps[failing.argmax(axis=1)]
        report.diverged_at = np.where(failing.any(axis=1), first, report.diverged_at)
        is_alive &= np.logical_and.accumulate(is_well, axis=1)
        for name, mean in means.items():
            report.metrics[name][:, slots] = np.where(is_alive, mean, np.nan)

    def _advance(self, chunk: Chunk, inputs: Any, carry: Carry, report: Report, due: slice) -> Any:
        """One call to the device, toward the slots `due`. Returns the carry and how many it met."""
        group, step, size = self.group, report.step, self.group.task.batch_size
        usual_until = group.steps - (group.last_batch != size)
        count = min(self.call_steps, usual_until - step)
        if step == usual_until:
            count, size = 1, group.last_batch
        ends = report.recorded[due][: self.pauses] - step
        ends = ends[ends <= count]
        count = int(ends[-1]) if ends.size else count
        padded = np.append(ends, [count] * (self.pauses - len(ends))).astype(np.int32)
        order = self._order(inputs[1], step, count, size)
        carry, logs, models = self.advance[size](
            carry, *inputs, self.data["train"], order, np.int32(step), padded
        )
        seen = self._per_run(chunk, carry.diverged_at)
        report.diverged_at = np.where(report.diverged_at == HEALTHY, seen, report.diverged_at)
        report.step += count
        if ends.size:
            slots = slice(due.start, due.start + len(ends))
            self._record(chunk, inputs[0], models or carry.model, report, slots)
        for name, log in logs.items():
            is_alive = _is_alive(report, np.arange(step, report.step))
            values = self._series(chunk, log, count)
            report.probes[name][:, step : report.step] = np.where(is_alive, values, np.nan)
        return Carry(*carry), len(ends)

    def train(self, chunk: Chunk, report: Report, until: int) -> Iterator[Carry]:
        """Train up to step `until`, filling in `report`. Yields after every call to the device."""
        numbers, seeds = inputs = self._inputs(chunk)
        if report.state:
            carry, report.state = self._restore(chunk, report.state), []
        else:
            carry = self.init_optimizer(numbers[1], self.init_model(numbers[0], seeds))
        first = np.searchsorted(report.recorded, report.step, "right") if report.step else 0
        last = np.searchsorted(report.recorded, until, "right")
        while first < last:
            carry, recorded = self._advance(chunk, inputs, carry, report, slice(first, last))
            first += recorded
            if (report.diverged_at != HEALTHY).all():
                first, report.step = last, until
            yield carry
