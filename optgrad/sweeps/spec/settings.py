"""What all of a sweep's runs have in common."""

import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from optgrad.sweeps.spec.probes import Probes
from optgrad.sweeps.spec.pruning import Cutoff, Halving
from optgrad.sweeps.spec.task import Task, whole_number


class Keep(enum.StrEnum):
    """Which checkpoints a store keeps."""

    NOTHING = "nothing"
    WINNERS = "winners"
    WEIGHTS = "weights"
    STATES = "states"

    @classmethod
    def _missing_(cls, value: object) -> None:
        raise ValueError(f"keep={value!r} is not one of {', '.join(map(repr, map(str, cls)))}.")


class Start(NamedTuple):
    """Where a run begins.

    Attributes:
        past: (step, examples seen) at step 0, wherever the batch size changed, and at this point.
        state_since: The step at which the optimizer's state began, and so its schedule.
    """

    past: tuple[tuple[int, int], ...] = ((0, 0),)
    state_since: int = 0

    @property
    def step(self) -> int:
        return self.past[-1][0]

    @property
    def examples(self) -> int:
        return self.past[-1][1]


def seeds_of(given: Any) -> Sequence[int]:
    """The seeds that a count or a list stands for."""
    if not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        return range(whole_number("seeds", given))
    seeds = [whole_number("Each seed", seed, 0) for seed in given]
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"seeds={seeds} must list at least one seed, and none twice.")
    return seeds


def is_regular(steps: Any, eval_every: int | None) -> Any:
    """Whether `eval_every` calls for these evaluations. Others depend on the rest of the sweep."""
    return (steps % (eval_every or 1) == 0) & bool(eval_every)


class Settings(NamedTuple):
    """The arguments of `sweep` that are not hyperparameters."""

    steps: int | None
    epochs: int | None
    seeds: Sequence[int]
    eval_every: int | None
    probes: Probes
    probe_every: int
    prune: Halving | Cutoff | None
    patience: int | None
    monitor: str | None
    fresh_state: bool
    chunk_size: int | None

    def stops(self, steps: int, start: int) -> list[int]:
        """Where each round ends in a run of this length. Without pruning there is one round."""
        rungs = self.prune.rungs(steps - start) if self.prune else []
        return [*(start + rung for rung in rungs), steps]

    def evaluations(self, lengths: set[int]) -> int:
        """The most times that a run is evaluated, among runs of these lengths."""
        regular = max(lengths) // self.eval_every + 1 if self.eval_every else 0
        return regular + len(lengths) * (1 + (self.prune.rounds if self.prune else 0))

    def is_regular(self, steps: Any) -> Any:
        return is_regular(steps, self.eval_every)

    def is_out_of_patience(self, steps: Any, best_at: Any) -> Any:
        """Whether a run stops at these steps, given where it was at its best until each."""
        longest_wait = (self.patience or math.inf) * (self.eval_every or 1)
        return self.is_regular(steps) & (steps - best_at >= longest_wait)

    def probed(self, steps: int) -> int:
        """How many of so many first updates are probed."""
        return -(-steps // self.probe_every)

    def batches(self, task: Task, on_axis: int | None, start: Start) -> tuple[int, int | None]:
        """The number of updates and the size of the last batch, given any value on `steps`."""
        if self.epochs and callable(task.train):
            raise ValueError(
                f"epochs={self.epochs} needs examples to count, but train= generates its batches. "
                "Give steps= instead."
            )
        steps, last_batch = on_axis or self.steps or self.epochs or 0, task.batch_size
        if self.epochs and task.batch_size:
            left = self.epochs * task.examples - start.examples
            before_last, rest = divmod(left - 1, task.batch_size)
            steps, last_batch = start.step + before_last + 1, rest + 1
        if steps <= start.step:
            raise ValueError(
                f"A run of start_from has already taken {start.step:,} steps, so none are left. "
                "steps and epochs give the new total, and not what is added."
            )
        return whole_number("steps", steps), last_batch
