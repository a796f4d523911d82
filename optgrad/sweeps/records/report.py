"""What some runs have recorded so far."""

import dataclasses
import enum
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

# What stands for the step of something that has not happened.
NEVER = -1
# What `diverged_at` holds for a run that has not diverged.
HEALTHY = NEVER
# The fields that hold an array, or a dict of arrays, with a row for each run.
_BY_RUN = (
    *("rows", "seeds", "metrics", "seconds", "probes"),
    *("diverged_at", "stopped_at", "best_at", "checkpoints"),
)


class Kind(enum.StrEnum):
    """The kinds of checkpoint, from the most wanted down. Each is a list of leaves."""

    # The model as it was last evaluated.
    LAST = "last"
    # The model at the best of the run's regular evaluations.
    BEST = "best"
    # The carry, from which training can go on.
    STATE = "state"


@dataclasses.dataclass(eq=False)
class Report:
    """What some runs have recorded up to `step`. Every array but `recorded` has a row for each.

    Attributes:
        seeds: The column that each run has in the records. In a store's file, its seed.
        recorded: The steps that the columns of `metrics` and `seconds` belong to.
        seconds: The training time up to each of those steps, or so far on the way to it.
        probes: A column for each update that is probed.
        stopped_at: The step at which a run's patience ran out.
        best_at: The step that its best checkpoint is from.
        is_snapshot: Whether the runs are in the middle of a round.
        stamps: In a store's file, what marks each run as belonging there.
    """

    rows: NDArray[np.intp]
    seeds: NDArray[np.intp]
    step: int
    recorded: NDArray[np.int64]
    metrics: dict[str, NDArray[Any]]
    seconds: NDArray[np.float32]
    probes: dict[str, NDArray[Any]]
    diverged_at: NDArray[np.int64]
    stopped_at: NDArray[np.int64]
    best_at: NDArray[np.int64]
    checkpoints: dict[Kind, list[NDArray[Any]]]
    is_snapshot: bool = False
    stamps: NDArray[np.uint64] | None = None

    @property
    def is_running(self) -> NDArray[np.bool_]:
        """For each run, whether it has neither diverged nor been stopped."""
        return np.asarray((self.diverged_at == HEALTHY) & (self.stopped_at == NEVER))

    @property
    def form(self) -> tuple[Any, ...]:
        """What reports must have in common to be joined."""
        arrays, structure = jax.tree.flatten(self._arrays())
        return self.step, self.recorded.tobytes(), structure, *(x.shape[1:] for x in arrays)

    def _arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _BY_RUN}

    def _mapped(self, function: Callable[..., Any], *others: "Report") -> "Report":
        arrays = jax.tree.map(function, self._arrays(), *(each._arrays() for each in others))
        return dataclasses.replace(self, **arrays, stamps=None)

    def joined(self, *others: "Report") -> "Report":
        """One report with the runs of all."""
        return self._mapped(lambda *arrays: np.concatenate(arrays), *others)

    def take(self, runs: NDArray[Any]) -> "Report":
        """A copy with only some of the runs."""
        return self._mapped(lambda array: array[runs])

    def at_steps(self, steps: NDArray[np.int64]) -> "Report":
        """The report with only some of its recorded steps."""
        slots = np.searchsorted(self.recorded, steps)
        metrics = {name: values[:, slots] for name, values in self.metrics.items()}
        return dataclasses.replace(
            self, recorded=steps, metrics=metrics, seconds=self.seconds[:, slots]
        )

    def with_only(self, kinds: Collection[Kind]) -> "Report":
        """The report without its other checkpoints."""
        kept = {kind: leaves for kind, leaves in self.checkpoints.items() if kind in kinds}
        return dataclasses.replace(self, checkpoints=kept)

    def without_curves(self) -> "Report":
        return dataclasses.replace(self, metrics={}, seconds=self.seconds[:, :0].copy(), probes={})

    def checkpoint(self, place: int, step: int, is_state: bool) -> list[NDArray[Any]] | None:
        """One run's model or carry at a step, if the report has it."""
        end = self.step if self.stopped_at[place] == NEVER else self.stopped_at[place]
        models = {Kind.LAST: end, Kind.BEST: self.best_at[place]}
        for kind, own_step in ({Kind.STATE: self.step} if is_state else models).items():
            if own_step == step and kind in self.checkpoints:
                return [leaf[place, ...] for leaf in self.checkpoints[kind]]
        return None
