"""What all of a sweep's runs have in common."""

from typing import NamedTuple

from optgrad.sweeps.spec.halving import Halving
from optgrad.sweeps.spec.probes import Probes
from optgrad.sweeps.spec.task import Task, whole_number


class Settings(NamedTuple):
    """The arguments of `sweep` that are not hyperparameters."""

    steps: int | None
    epochs: int | None
    seeds: int
    eval_every: int | None
    probes: Probes
    prune: Halving | None
    chunk_size: int | None

    def stops(self, steps: int) -> list[int]:
        """Where each round ends in a run of this length. Without pruning there is one round."""
        return [*(self.prune.rungs(steps) if self.prune else []), steps]

    def evaluations(self, lengths: set[int]) -> int:
        """The most times that a run is evaluated, among runs of these lengths."""
        regular = max(lengths) // self.eval_every + 1 if self.eval_every else 0
        return regular + len(lengths) * (1 + (self.prune.rounds if self.prune else 0))

    def batches(self, task: Task, on_axis: int | None = None) -> tuple[int, int | None]:
        """The number of updates and the size of the last batch, given any value on `steps`."""
        if self.epochs and callable(task.train):
            raise ValueError(
                f"epochs={self.epochs} needs examples to count, but train= generates its batches. "
                "Give steps= instead."
            )
        if self.epochs is None or task.batch_size is None:
            return on_axis or self.steps or self.epochs or 0, task.batch_size
        before_last, rest = divmod(self.epochs * task.examples - 1, task.batch_size)
        return whole_number("steps", before_last + 1), rest + 1
