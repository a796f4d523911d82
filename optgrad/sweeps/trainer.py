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
from optgrad.sweeps.records import Records, Report
from optgrad.sweeps.run import HEALTHY, Block, Carry, Traced, from_host, is_key

# Between calls to the device, the host reports progress and hears Ctrl-C.
_CALL_SECONDS = 0.3
_MAX_CALL_STEPS = 4096
# The most example numbers that one call is sent, and the most values of a probe that it returns.
_MAX_ORDER, _MAX_PROBED = 2**18, 2**22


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

        self.call_steps = max(
            1,
            min(
                int(_CALL_SECONDS / hardware.seconds(run.step, width.runs)),
                _MAX_ORDER // (width.seeds * (task.batch_size or 1)),
                _MAX_PROBED // width.runs if run.probes else _MAX_CALL_STEPS,
                _MAX_CALL_STEPS,
            ),
        )
        self.stream = batch_order(max(task.examples, 1), width.seeds * hardware.workers)
        numbers, seeds = self._inputs(Chunk(np.arange(1), np.arange(1)))
        carry, index = layout.shapes(run.init_optimizer.outputs), np.int32(0)
        # The step is the slowest to compile, so it goes first.
        self.advance = {
            size: prepare(
                programs.advance,
                step,
                *(
                    carry,
                    numbers,
                    seeds,
                    data["train"],
                    self._order(seeds, 0, 1, size),
                    index,
                    index,
                ),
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
            fitting = min(hardware.runs_that_fit(traced), width.runs)
            # A remainder would be compiled separately.
            return next(n for n in range(fitting, 0, -1) if width.runs % n == 0)

        self.evaluate = [
            prepare(
                programs.evaluate,
                block.evaluate,
                *(numbers[0], carry.model, block.evaluate.inputs[-1]),
                static=(at_once(block.evaluate),),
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
        for place, seed in enumerate(seeds.ravel().tolist()):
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

    def _record(self, chunk: Chunk, numbers: Any, carry: Carry, report: Report, slot: int) -> None:
        outputs = [
            (block, evaluate(numbers[0], carry.model, self._examples(block, start)))
            for block, evaluate in zip(self.group.run.blocks, self.evaluate, strict=True)
            for start in block.starts
        ]
        means: dict[str, Any] = dict.fromkeys(report.metrics, 0.0)
        with np.errstate(all="ignore"):
            for block, (metrics, _) in outputs:
                for name, values in metrics.items():
                    means[f"{block.split}_{name}"] += block.share * self._per_run(
                        chunk, values
                    ).astype(float)
        # The test split has no say in whether a run counts as diverged.
        is_finite = self._per_run(chunk, outputs[0][1][1]) & np.isfinite(means["train_loss"])
        is_finite &= np.isfinite(means.get("val_loss", 0))
        report.diverged_at[~is_finite & (report.diverged_at == HEALTHY)] = report.step
        for name, mean in means.items():
            report.metrics[name][:, slot] = np.where(report.diverged_at == HEALTHY, mean, np.nan)

    def _advance(
        self, chunk: Chunk, inputs: Any, carry: Carry, report: Report, target: int
    ) -> Carry:
        """One call to the device, which goes no further than step `target`."""
        group, step, size = self.group, report.step, self.group.task.batch_size
        usual_until = group.steps - (group.last_batch != size)
        count = min(self.call_steps, min(target, usual_until) - step)
        if step == usual_until:
            count, size = 1, group.last_batch
        order = self._order(inputs[1], step, count, size)
        carry, logs = self.advance[size](
            carry, *inputs, self.data["train"], order, np.int32(step), np.int32(count)
        )
        seen = self._per_run(chunk, carry.diverged_at)
        report.diverged_at = np.where(report.diverged_at == HEALTHY, seen, report.diverged_at)
        report.step += count
        for name, log in logs.items():
            values = self._per_run(chunk, np.moveaxis(np.asarray(log)[:count], 0, -1), (count,))
            end = np.where(report.diverged_at == HEALTHY, report.step, report.diverged_at)
            is_alive = np.arange(step, report.step) < end[:, None]
            report.probes[name][:, step : report.step] = np.where(is_alive, values, np.nan)
        return Carry(*carry)

    def train(self, chunk: Chunk, report: Report, until: int) -> Iterator[Carry]:
        """Train up to step `until`, filling in `report`. Yields after every call to the device."""
        numbers, seeds = inputs = self._inputs(chunk)
        if report.state:
            carry, report.state = self._restore(chunk, report.state), []
        else:
            carry = self.init_optimizer(numbers[1], self.init_model(numbers[0], seeds))
        first = np.searchsorted(report.recorded, report.step, "right") if report.step else 0
        for slot in range(first, np.searchsorted(report.recorded, until, "right")):
            target = int(report.recorded[slot])
            while report.step < target:
                carry = self._advance(chunk, inputs, carry, report, target)
                if (report.diverged_at != HEALTHY).all():
                    report.step = until
                    yield carry
                    return
                if report.step < target:
                    yield carry
            self._record(chunk, numbers, carry, report, slot)
            yield carry
