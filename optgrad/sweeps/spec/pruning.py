"""Rules for pruning: train everything a little, and only some of it further."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.spec.task import whole_number


@dataclasses.dataclass(frozen=True)
class Halving:
    """A rule for pruning. Make one with `halving`."""

    factor: int
    rounds: int
    metric: str | None
    maximize: bool | None

    def rungs(self, steps: int) -> list[int]:
        """The steps after which a cut is made."""
        return [math.ceil(steps / self.factor**k) for k in range(self.rounds, 0, -1)]

    @property
    def setting(self) -> dict[str, Any]:
        """What a store remembers of the rule."""
        return dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True, eq=False)
class Cutoff:
    """Drop each configuration that is worse than a limit of its own after a third of the steps.

    Attributes:
        limits: By row, the highest score that goes on. A score is the metric's mean over seeds,
            with the sign that makes lower better.
    """

    metric: str | None
    maximize: bool | None
    seeds: list[int]
    limits: NDArray[np.float64]
    rounds = 1

    def rungs(self, steps: int) -> list[int]:
        return [math.ceil(steps / 3)]

    @property
    def setting(self) -> dict[str, Any]:
        return {"tuned_by": [self.metric, self.maximize], "seeds": self.seeds}


def tuned_by(setting: dict[str, Any] | None) -> Any:
    """From a rule's `setting`, the `metric` and `maximize` of the search that it served, if any."""
    return (setting or {}).get("tuned_by", (None, None))


def halving(
    factor: int = 4, rounds: int = 2, *, metric: str | None = None, maximize: bool | None = None
) -> Halving:
    """Prune a sweep by successive halving: `og.sweep(..., prune=og.halving())`.

    Each round keeps the best 1/`factor` of each optimizer's configurations by their mean over
    seeds, and trains them `factor` times as far. The defaults cut to a quarter after a sixteenth of
    the steps, and again after a quarter of them. Schedules still span the whole run, so a cut made
    during a long warmup favours high rates.

    Args:
        factor: How sharply each round cuts.
        rounds: The number of cuts.
        metric: What to rank by. By default, what `Result.best` ranks by.
        maximize: Whether higher is better. By default this is read from the metric's name.
    """
    if metric and metric.startswith("test_"):
        raise ValueError(f"Pruning by {metric!r} would tune on the test split.")
    factor, rounds = whole_number("factor", factor, 2), whole_number("rounds", rounds, 1, 30)
    return Halving(factor, rounds, metric, maximize)
