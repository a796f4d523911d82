"""Keep every core or accelerator busy with chunks of runs.

Host threads call one compiled program on a chunk each, which needs no global setting. While they
train, the calling thread lowers the next group and passes on their reports.
"""

import collections
import dataclasses
import functools
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import NDArray

from optgrad.compiler import digest, size_of
from optgrad.sweeps.execution.blas import blas_threads_shared_out
from optgrad.sweeps.execution.chunks import Chunk
from optgrad.sweeps.execution.compiled_group import CompiledGroup
from optgrad.sweeps.execution.opening import opening_report
from optgrad.sweeps.execution.pacing import Pace, pace
from optgrad.sweeps.execution.trainer import Trainer
from optgrad.sweeps.execution.workers import Workers
from optgrad.sweeps.planning.group import Group
from optgrad.sweeps.planning.hardware import Width
from optgrad.sweeps.planning.interrupts import Interrupts
from optgrad.sweeps.planning.plan import Plan
from optgrad.sweeps.planning.task_cache import HELD_BYTES
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.records.report import Kind, Report

# A run's state is saved this often, and a second later for each so many bytes that are in flight,
# which holds the cost to a few percent on an ordinary disk.
_SNAPSHOT_SECONDS, _SNAPSHOT_BYTES_PER_SECOND = 3.0, 5e6
# A narrower program is worth compiling if it saves about this long.
_COMPILE_SECONDS = 1.0
# Reports are passed on, and Ctrl-C is heard, at least this often.
_TICK_SECONDS = 0.25
# So many chunks wait for each worker. That bounds the memory, and still gives the next group time
# to compile.
_QUEUED_PER_WORKER = 4
# So much of earlier groups' data may stay on the device while the next group starts.
_STALE_BYTES = HELD_BYTES // 4
# After Ctrl-C, the calls under way get this long to end and to leave snapshots.
_GRACE_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class Round:
    """A stretch of training.

    Attributes:
        wanted: Which runs to train, by configuration and seed.
        stop: Which of each group's `stops` to train up to.
        kinds: The checkpoints that the round's final reports carry.
    """

    wanted: NDArray[np.bool_]
    stop: int
    kinds: frozenset[Kind]


def _rectangles(
    group: Group, wanted: NDArray[np.bool_], records: Records
) -> Iterator[tuple[Chunk, int]]:
    """Cut the group's wanted runs into sets of seeds by members, with the step that each is at."""
    starts = np.where(records.has_state[group.rows], records.reached[group.rows], group.start.step)
    patterns = collections.defaultdict(list)
    for member, pattern in enumerate(np.where(wanted[group.rows], starts, -1).tolist()):
        patterns[tuple(pattern)].append(member)
    for key, members in patterns.items():
        for start in sorted(set(key) - {-1}):
            yield Chunk(np.flatnonzero(np.equal(key, start)), np.array(members)), start


class Engine:
    """Trains rounds of one plan. Use it as a context manager, which stops its threads."""

    def __init__(
        self, plan: Plan, records: Records, interrupts: Interrupts, takes_snapshots: bool = False
    ) -> None:
        self.plan, self.records, self.takes_snapshots = plan, records, takes_snapshots
        self._interrupts, self._stop = interrupts, threading.Event()
        self._reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._progress: queue.SimpleQueue[int] = queue.SimpleQueue()
        # The latest group's data, by digest and device.
        self._placed: dict[tuple[str, Any], jax.Array] = {}
        # An accelerator's chunk is sized to fill it, so a second one must wait its turn.
        share = math.ceil(plan.hardware.workers / len(plan.hardware.devices))
        self._turns = {device: threading.Semaphore(share) for device in plan.hardware.devices}

    def __enter__(self) -> Self:
        self._blas_limit = blas_threads_shared_out(self.plan)
        self._pool = Workers(self.plan.hardware.workers)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stop.set()
        deadline = time.monotonic() + _GRACE_SECONDS

        def should_wait() -> bool:
            presses = self._interrupts.count or int(kind is KeyboardInterrupt)
            return presses == 0 or (presses == 1 and time.monotonic() < deadline)

        with self._blas_limit:
            self._pool.close(should_wait)

    def reports(self) -> list[Report]:
        """The reports that have arrived since the last call."""
        return [self._reports.get() for _ in range(self._reports.qsize())]

    def updates_done(self) -> int:
        """How many updates, summed over runs, have been made since the last call."""
        return sum(self._progress.get() for _ in range(self._progress.qsize()))

    def _data(self, group: Group, device: Any) -> dict[str, list[jax.Array]]:
        """The group's splits on a device."""
        digests = group.data.digests
        if any((each, device) not in self._placed for each in itertools.chain(*digests.values())):
            task = self.plan.tasks.task(self.plan.configs.values(group.rows[0]), is_checked=True)
            for split, arrays in task.splits.items():
                for name, array in zip(digests[split], jax.tree.leaves(arrays), strict=True):
                    if (name, device) not in self._placed:
                        self._placed[name, device] = jax.device_put(array, device)
        return {
            split: [self._placed[name, device] for name in names]
            for split, names in digests.items()
        }

    def _width(self, group: Group, runs: Chunk, steps: int) -> Width:
        """The planned width, unless so much would be padding that a new program pays for itself."""
        hardware, shape = self.plan.hardware, (len(runs.seeds), len(runs.members))
        fitted = hardware.width(
            group.run, shape[1], shape[0], group.data.examples, group.settings.chunk_size
        )

        def seconds(width: Width) -> float:
            chunks = math.prod(math.ceil(n / w) for n, w in zip(shape, width, strict=True))
            rounds = math.ceil(chunks / hardware.workers)
            return hardware.seconds(group.run.step, rounds * width.runs * steps)

        return fitted if seconds(fitted) + _COMPILE_SECONDS < seconds(group.width) else group.width

    def _jobs(
        self, group: Group, job: Round, devices: Iterator[Any]
    ) -> Iterator[Callable[[], None] | None]:
        """The group's chunks as calls to make. None asks for all earlier calls to end first."""
        rectangles = list(_rectangles(group, job.wanted, self.records))
        if not rectangles:
            return
        if any(digest(array) != planned for array, planned in group.closed_over):
            raise ValueError(
                "An array that the task or the optimizer closes over has changed since the sweep "
                "was planned. Change a copy of it instead."
            )
        own = set(itertools.chain(*group.data.digests.values()))
        # Other groups' data can be freed only once their chunks have ended.
        stale = [array for (name, _), array in self._placed.items() if name not in own]
        if size_of(stale) > _STALE_BYTES:
            yield None
        self._placed = {key: array for key, array in self._placed.items() if key[0] in own}
        trainers: dict[tuple[Width, Pace, Any], Trainer] = {}
        until, hardware = group.stops[job.stop], self.plan.hardware
        for runs, start in rectangles:
            width = self._width(group, runs, until - start)
            kind = width, pace(group, width, hardware, start)
            of_seeds, of_members = (
                np.split(axis, range(size, len(axis), size))
                for axis, size in zip(runs, width, strict=True)
            )
            # A configuration's seeds end close together, so a store soon knows whether it wins.
            for members, seeds in itertools.product(of_members, of_seeds):
                chunk, device = Chunk(seeds, members), next(devices)
                if (*kind, device) not in trainers:
                    data = self._data(group, device)
                    compiled = CompiledGroup(group, *kind, hardware, device, data, self._pool)
                    trainers[*kind, device] = Trainer(compiled)
                report = opening_report(group, chunk, self.records, start > group.start.step)
                yield functools.partial(
                    self._work, trainers[*kind, device], chunk, report, until, job.kinds
                )

    def _work(
        self, trainer: Trainer, chunk: Chunk, report: Report, until: int, kinds: frozenset[Kind]
    ) -> None:
        group, runs = trainer.group, len(report.rows)
        keeps_best = Kind.BEST in kinds and bool(group.settings.eval_every)
        in_flight = group.run.state_bytes + keeps_best * group.run.model_bytes
        in_flight += sum(x[0].nbytes for x in (*report.metrics.values(), *report.probes.values()))
        interval = (
            _SNAPSHOT_SECONDS
            + in_flight * runs * self.plan.hardware.workers / _SNAPSHOT_BYTES_PER_SECOND
        )
        done, due = report.step, time.monotonic() + interval
        with self._turns[trainer.compiled.device], self.plan.jax_settings():
            for progress in trainer.train(chunk, report, until, keeps_best):
                self._progress.put((report.step - done) * runs)
                done, is_stopping = report.step, self._stop.is_set()
                if done == until:
                    report.checkpoints = trainer.checkpoints(progress, kinds)
                    self._reports.put(report)
                    return
                if self.takes_snapshots and done and (is_stopping or time.monotonic() > due):
                    snapshot = report.take(np.arange(runs))
                    snapshot.checkpoints = trainer.checkpoints(progress, list(Kind))
                    snapshot.is_snapshot = True
                    self._reports.put(snapshot)
                    due = time.monotonic() + interval
                if is_stopping:
                    return

    def train(self, job: Round) -> Iterator[list[Report]]:
        """Train a round. Yields the new reports, perhaps none, a few times a second."""
        hardware = self.plan.hardware
        devices = itertools.cycle(hardware.devices)
        waiting = (each for group in self.plan.groups for each in self._jobs(group, job, devices))
        running: set[Future[None]] = set()

        def until_at_most(count: int) -> Iterator[list[Report]]:
            while len(running) > count:
                for future in wait(running, _TICK_SECONDS, FIRST_COMPLETED).done:
                    running.remove(future)
                    future.result()
                yield self.reports()
                self._interrupts.check()

        for call in waiting:
            self._interrupts.check()
            if call:
                running.add(self._pool.submit(call))
            yield from until_at_most(_QUEUED_PER_WORKER * hardware.workers - 1 if call else 0)
        yield from until_at_most(0)
