"""Configurations that share a compiled program."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.planning.hardware import Width
from optgrad.sweeps.planning.run import Columns, Run
from optgrad.sweeps.planning.task_cache import Data
from optgrad.sweeps.spec.settings import Settings


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Configurations that differ only in traced numbers.

    Attributes:
        rows: Their places in the table of configurations.
        static: The labels of the hyperparameters that are compiled in.
        reasons: For each numeric one of those, why it is not traced.
        columns: The traced values of each row.
        source: The run as its code is written.
        run: The run that is trained.
        closed_over: The NumPy arrays that the code reads from its closures, with their digests.
        steps: The number of updates.
        last_batch: The size of the last update's batch.
        trace_plain: Traces the run of any plain values on the traced axes.
        shorter_stops: Where the rounds of the sweep's other groups end, up to `steps`.
    """

    rows: NDArray[np.intp]
    static: Mapping[str, Any]
    reasons: Mapping[str, str]
    columns: Columns
    data: Data
    source: Run
    run: Run
    closed_over: list[tuple[Any, str]]
    width: Width
    steps: int
    last_batch: int | None
    settings: Settings
    trace_plain: Callable[[Mapping[str, Any]], Run]
    shorter_stops: tuple[int, ...] = ()

    @property
    def stops(self) -> list[int]:
        return self.settings.stops(self.steps)

    @functools.cached_property
    def recorded(self) -> NDArray[np.int64]:
        """The steps at which the runs are evaluated."""
        every = self.settings.eval_every
        regular = np.arange(0, self.steps if every else 0, every or 1)
        return np.union1d(regular, [*self.stops, *self.shorter_stops])
