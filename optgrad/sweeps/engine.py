"""Keep every core or accelerator busy with chunks of runs.

Host threads call one compiled program on a chunk each, which needs no global setting. While they
train, the calling thread lowers the next group and passes on their reports.
"""

import collections
import dataclasses
import itertools
import math
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import NDArray

from optgrad.jaxprs import size_of
from optgrad.sweeps.grouping import Group
from optgrad.sweeps.hardware import Width
from optgrad.sweeps.plan import Plan
from optgrad.sweeps.records import Records, Report
from optgrad.sweeps.trainer import Chunk, Trainer, opening_report

# States are kept in memory up to this total. Past it, a run is trained again when it is needed.
_KEPT_BYTES = 2**28
# A run's state is saved this often, and a second later for each so many bytes that are in flight,
# which holds the cost to a few percent on an ordinary disk.
_SNAPSHOT_SECONDS, _SNAPSHOT_BYTES_PER_SECOND = 3.0, 5e6
# A narrower program is worth compiling if it saves about this long.
_COMPILE_SECONDS = 1.0
_TICK_SECONDS = 0.25


@dataclasses.dataclass(frozen=True)
class Round:
    """A stretch of training.

    Attributes:
        wanted: Which runs to train, by configuration and seed.
        stop: Which of each group's `stops` to train up to.
        keeps_state: Whether the final reports carry the state, or at the very end the model.
    """

    wanted: NDArray[np.bool_]
    stop: int
    keeps_state: bool


def state_fits(plan: Plan, rows: NDArray[np.bool_], is_last: bool) -> bool:
    """Whether there is room to keep the states, or after the last round the models, of the rows."""

    def size(group: Group) -> int:
        return size_of(group.run.init_model.outputs) if is_last else group.run.state_bytes

    total = sum(size(group) * int(rows[group.rows].sum()) for group in plan.groups)
    return total * plan.settings.seeds <= _KEPT_BYTES


def _rectangles(
    group: Group, wanted: NDArray[np.bool_], records: Records
) -> Iterator[tuple[Chunk, int]]:
    """Cut the group's wanted runs into sets of seeds by members, with the step that each is at."""
    starts = np.where(records.has_state[group.rows], records.reached[group.rows], 0)
    starts[starts == group.steps] = 0
    patterns = collections.defaultdict(list)
    for member, pattern in enumerate(np.where(wanted[group.rows], starts, -1).tolist()):
        patterns[tuple(pattern)].append(member)
    for key, members in patterns.items():
        for start in sorted(set(key) - {-1}):
            yield Chunk(np.flatnonzero(np.equal(key, start)), np.array(members)), start


class Engine:
    """Trains rounds of one plan. Use it as a context manager, which stops its threads."""

    def __init__(self, plan: Plan, records: Records, takes_snapshots: bool = False) -> None:
        self.plan, self.records, self.takes_snapshots = plan, records, takes_snapshots
        self._pool = ThreadPoolExecutor(plan.hardware.workers, "optgrad")
        self._stop = threading.Event()
        self._reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._progress: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._placed: dict[tuple[int, Any], jax.Array] = {}
        self._has_x64 = jax.config.jax_enable_x64
        # An accelerator's chunk is sized to fill it, so a second one must wait its turn.
        share = math.ceil(plan.hardware.workers / len(plan.hardware.devices))
        self._turns = {device: threading.Semaphore(share) for device in plan.hardware.devices}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)

    def reports(self) -> list[Report]:
        """The reports that have arrived since the last call."""
        return [self._reports.get() for _ in range(self._reports.qsize())]

    def updates_done(self) -> int:
        """How many updates, summed over runs, have been made since the last call."""
        return sum(self._progress.get() for _ in range(self._progress.qsize()))

    def _place(self, array: Any, device: Any) -> jax.Array:
        if (id(array), device) not in self._placed:
            self._placed[id(array), device] = jax.device_put(array, device)
        return self._placed[id(array), device]

    def _width(self, group: Group, runs: Chunk, steps: int) -> Width:
        """The planned width, unless so much would be padding that a new program pays for itself."""
        hardware, shape = self.plan.hardware, (len(runs.seeds), len(runs.members))
        fitted = hardware.width(
            group.run, shape[1], shape[0], group.task.examples, group.settings.chunk_size
        )

        def seconds(width: Width) -> float:
            chunks = math.prod(math.ceil(n / w) for n, w in zip(shape, width, strict=True))
            rounds = math.ceil(chunks / hardware.workers)
            return hardware.seconds(group.run.step, rounds * width.runs * steps)

        return fitted if seconds(fitted) + _COMPILE_SECONDS < seconds(group.width) else group.width

    def _jobs(self, group: Group, job: Round, devices: Iterator[Any]) -> Iterator[tuple[Any, ...]]:
        trainers: dict[tuple[Width, Any], Trainer] = {}
        until = group.stops[job.stop]
        for runs, start in _rectangles(group, job.wanted, self.records):
            width = self._width(group, runs, until - start)
            for seeds, members in itertools.product(
                *(
                    np.split(axis, range(size, len(axis), size))
                    for axis, size in zip(runs, width, strict=True)
                )
            ):
                chunk, device = Chunk(seeds, members), next(devices)
                if (width, device) not in trainers:
                    data = {
                        split: [self._place(x, device) for x in jax.tree.leaves(arrays)]
                        for split, arrays in group.task.splits.items()
                    }
                    trainers[width, device] = Trainer(
                        group, width, self.plan.hardware, device, data, self._pool
                    )
                report = opening_report(group, chunk, self.records, start > 0)
                yield trainers[width, device], chunk, report, until, job.keeps_state

    def _work(
        self, trainer: Trainer, chunk: Chunk, report: Report, until: int, keeps_state: bool
    ) -> None:
        group, runs = trainer.group, len(report.rows)
        in_flight = group.run.state_bytes + sum(
            values[0].nbytes for values in (*report.metrics.values(), *report.probes.values())
        )
        interval = (
            _SNAPSHOT_SECONDS
            + in_flight * runs * self.plan.hardware.workers / _SNAPSHOT_BYTES_PER_SECOND
        )
        done, due = report.step, time.monotonic() + interval
        with self._turns[trainer.device], jax.enable_x64(self._has_x64):
            for carry in trainer.train(chunk, report, until):
                self._progress.put((report.step - done) * runs)
                done, is_stopping = report.step, self._stop.is_set()
                if done == until:
                    kept = carry.model if until == group.steps else jax.tree.leaves(carry)
                    report.state = trainer.export(chunk, kept if keeps_state else [])
                    self._reports.put(report)
                    return
                if self.takes_snapshots and done and (is_stopping or time.monotonic() > due):
                    snapshot = report.take(np.arange(runs))
                    snapshot.state = trainer.export(chunk, jax.tree.leaves(carry))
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
        while True:
            # A short queue bounds the memory, and still gives the next group time to compile.
            for arguments in itertools.islice(waiting, 4 * hardware.workers - len(running)):
                running.add(self._pool.submit(self._work, *arguments))
            if not running:
                return
            finished, running = wait(running, _TICK_SECONDS, FIRST_COMPLETED)
            for future in finished:
                future.result()
            yield self.reports()
