"""Configurations that share a compiled program."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.planning.hardware import Width
from optgrad.sweeps.planning.run import Columns, Run
from optgrad.sweeps.planning.task_cache import Data
from optgrad.sweeps.records.report import HEALTHY, NEVER, Report
from optgrad.sweeps.spec.settings import Settings, Start


class Workload(NamedTuple):
    """How much a group's programs will do in all, which decides how hard to optimize them."""

    runs: float
    updates: float
    evaluations: float


class Origin(NamedTuple):
    """What a group's runs take over from those that they start from.

    Attributes:
        report: Their past and their checkpoints, member by member and within that seed by seed.
        digests: For each member, the identity of the configuration that it starts from.
        settings: The leaves of the optimizer's state that a run sets for itself.
    """

    report: Report
    digests: list[str]
    settings: list[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Configurations that differ only in traced numbers.

    Attributes:
        rows: Their places in the table of configurations.
        static: The labels of the hyperparameters that are compiled in.
        reasons: For each numeric one of those, why it is not traced.
        columns: The traced values of each row.
        source: The run as its code is written.
        general: The same, rewritten for any values of its traced axes.
        run: The run that is trained.
        closed_over: The NumPy arrays that the code reads from its closures, with their digests.
        steps: The number of updates.
        last_batch: The size of the last update's batch.
        trace_plain: Traces the run of any plain values on the traced axes.
        recorded: The steps at which the runs are evaluated, which depend on the other groups.
    """

    rows: NDArray[np.intp]
    static: Mapping[str, Any]
    reasons: Mapping[str, str]
    columns: Columns
    data: Data
    source: Run
    general: Run
    run: Run
    closed_over: list[tuple[Any, str]]
    width: Width
    steps: int
    last_batch: int | None
    settings: Settings
    trace_plain: Callable[[Mapping[str, Any]], Run]
    start: Start
    workload: Workload
    recorded: NDArray[np.int64] = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    origin: Origin | None = None

    @property
    def stops(self) -> list[int]:
        return self.settings.stops(self.steps, self.start.step)

    def examples_before(self, step: int) -> int:
        """How many examples a run has trained on when it comes to a step."""
        return self.start.examples + (step - self.start.step) * self.run.examples_per_step

    @property
    def examples(self) -> list[tuple[int, int]]:
        """(step, examples seen) wherever the batch size changes, and at both ends."""
        before_last = self.examples_before(self.steps - 1)
        total = before_last + (self.last_batch or self.run.examples_per_step)
        return sorted({*self.start.past, (self.steps - 1, before_last), (self.steps, total)})

    def blank_report(
        self, members: NDArray[np.intp], seeds: NDArray[np.intp], dtype: Any
    ) -> Report:
        """The report of runs that have recorded nothing, given the member and the seed of each."""

        def blank(*shape: int, dtype: Any = dtype) -> NDArray[Any]:
            return np.full((len(members), *shape), np.nan, dtype)

        slots, probed = len(self.recorded), self.settings.probed(self.steps)
        return Report(
            self.rows[members],
            seeds,
            self.start.step,
            self.recorded,
            {name: blank(slots) for name in self.run.metrics},
            blank(slots, dtype=np.float32),
            {name: blank(probed, *shape) for name, shape in self.run.probes.items()},
            diverged_at=np.full(len(members), HEALTHY),
            stopped_at=np.full(len(members), NEVER),
            best_at=np.full(len(members), NEVER),
            checkpoints={},
        )
