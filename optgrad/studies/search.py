"""One optimizer's search: which points it has tried, and what that has cost and shown."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.studies.samplers import Point, Ranges, Sampler, point_at
from optgrad.sweeps.spec.axis import Interval
from optgrad.sweeps.spec.sampling import sobol_points, space_of
from optgrad.sweeps.spec.space import Space

# A budget is spent in about so many equal parts, of which the first round, with no guide, takes 3.
_PARTS, _FIRST_PARTS = 8, 3
# A search ends once so many rounds in a row have asked only for what it has tried.
_MAX_REPEATS = 20
# The points that show, before any training, whether a range can be traced.
_PILOT_POINTS = 64


def round_size(budget: int) -> int:
    """An even number, which does not depend on the machine, so that the search does not either."""
    return 2 * max(1, round(budget / _PARTS / 2))


def _space(points: list[Point], ranges: Ranges) -> Space:
    return space_of(dict(zip(ranges, np.transpose(points), strict=True)), ranges)


def pilot_space(ranges: Ranges) -> Space:
    """Points all over the ranges, and at both ends of each."""
    ends = np.repeat([[0.0], [1.0]], len(ranges), axis=1)
    shares = np.vstack([ends, sobol_points(_PILOT_POINTS, len(ranges), 0)])
    return _space([point_at(ranges, each) for each in shares], ranges)


class Search:
    """Each round is a call of `ask`, the training of `space`, and a call of `tell`.

    Attributes:
        limits: For each point so far, the highest early score with which it is trained on.
    """

    def __init__(self, ranges: Ranges, sampler: Sampler, budget: int) -> None:
        self.ranges, self.limits = ranges, dict[Point, float]()
        self._sampler, self._budget, self._left = sampler, budget, float(budget)
        self._asked: list[Point] = []
        self._scores: dict[Point, float] = {}
        self._limit, self._first_round = math.inf, 0

    @property
    def space(self) -> Space:
        return _space(list(self.limits), self.ranges)

    def intervals(self, optimizer: Any) -> list[tuple[Any, str, Interval]]:
        return [(optimizer, k, own) for k, own in self.ranges.items() if isinstance(own, Interval)]

    def ask(self) -> bool:
        """Add a round of points. False if there is no budget for one, or nothing left to try."""
        size = round_size(self._budget) * (1 if self.limits else _FIRST_PARTS)
        self._asked = []
        if self._left < 1 or (self.limits and not self.ranges):
            return False
        for _ in range(_MAX_REPEATS):
            asked: list[Point] = (
                self._sampler.ask(min(size, int(self._left))) if self.ranges else [()]
            )
            if new := [point for point in asked if point not in self.limits]:
                self.limits |= dict.fromkeys(new, self._limit)
                self._asked, self._first_round = asked, self._first_round or len(self.limits)
                return True
            self._sampler.tell([self._scores[point] for point in asked])
        return False

    def tell(self, early: NDArray[np.float64], final: NDArray[np.float64], runs: float) -> None:
        """Take in the scores of all points so far, NaN for none, and how many runs they cost."""
        scores = np.where(np.isnan(final), np.inf, final)
        self._scores = dict(zip(self.limits, scores.tolist(), strict=True))
        self._left = self._budget - runs
        if self._asked and self.ranges:
            self._sampler.tell([self._scores[point] for point in self._asked])
        # A run is hopeless if it starts worse than every run did that ended well, however slowly.
        # The first round is the one that no guess has shaped, so its better half always counts.
        of_first = np.argsort(scores[: self._first_round])[: math.ceil(self._first_round / 2)]
        good = np.r_[of_first, np.argsort(scores)[: math.ceil(len(scores) / 4)]]
        has_evidence = len(of_first) > 2 and np.isfinite(scores[good]).all()
        self._limit = float(early[good].max()) if has_evidence else math.inf
