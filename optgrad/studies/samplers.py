"""Where a search looks next."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.spec.axis import Axis, Interval
from optgrad.sweeps.spec.sampling import sobol_points

Ranges: TypeAlias = Mapping[str, Interval | Axis]
# For each range in turn, a value of an interval or a position among choices.
Point: TypeAlias = tuple[float, ...]

# Values are rounded to a share of their range that no result could tell apart, to be easy to read.
_RESOLUTION = 1e-3
# Each choice of a round is the best of so many candidates.
_CANDIDATES = 512
# Candidates are drawn around the best few trials, at these distances in the unit cube.
_CENTRES, _SPREADS = 5, (0.03, 0.1, 0.3)
# The model is fitted to no more than so many trials, since its cost grows with their cube.
_MODELLED = 192
_FITTING_STEPS = 10


class Sampler(Protocol):
    def ask(self, count: int) -> list[Point]:
        """Points to try, which may repeat earlier ones."""

    def tell(self, scores: list[float]) -> None:
        """Take the scores of the points last asked for. Lower is better, and a failure's is inf."""


def point_at(ranges: Ranges, shares: NDArray[np.float64]) -> Point:
    """The point that lies so far along each range."""

    def value(own: Interval | Axis, share: float) -> float:
        if isinstance(own, Axis):
            return min(int(share * len(own.values)), len(own.values) - 1)
        exact = own.value_at(share)
        step = abs(own.value_at(share + _RESOLUTION) - exact)
        rounded = round(exact, -int(np.floor(np.log10(step))))
        # A decay or a momentum must stay below 1.
        highest = own.value_at(1 - _RESOLUTION) if own.high == 1 else own.high
        return float(np.clip(rounded, own.low, highest))

    return tuple(map(value, ranges.values(), shares.tolist()))


def _few_steps(objective: Any, start: Any, bounds: Any) -> tuple[Any, float]:
    """Each fit goes on from the last, so it needs only a few steps."""
    from scipy.optimize import minimize

    options = {"maxfun": _FITTING_STEPS}
    found = minimize(objective, start, method="L-BFGS-B", jac=True, bounds=bounds, options=options)
    return found.x, found.fun


class ThompsonSampler:
    """Sobol points at first. Then each round has a bisection, and minima of draws from a model.

    The model is a Gaussian process of the scores' ranks, which no scale or failure can distort.
    """

    def __init__(self, ranges: Ranges, seed: int) -> None:
        from sklearn.gaussian_process import kernels

        self._ranges, self._rng = ranges, np.random.default_rng(seed)
        self._shares, self._scores = np.zeros((0, len(ranges))), np.zeros(0)
        smooth = kernels.Matern(np.full(len(ranges), 0.5), (0.02, 5), nu=1.5)
        self._kernel = kernels.ConstantKernel(1, (0.2, 10)) * smooth + kernels.WhiteKernel(
            0.05, (1e-3, 1)
        )

    def _snapped(self, shares: NDArray[np.float64]) -> NDArray[np.float64]:
        """The shares within the cube, and in the middle of their choices."""
        shares = shares.clip(0, 1)
        for column, own in zip(shares.T, self._ranges.values(), strict=True):
            if isinstance(own, Axis):
                count = len(own.values)
                column[:] = (np.minimum(np.floor(column * count), count - 1) + 0.5) / count
        return shares

    def _candidates(self, count: int) -> NDArray[np.float64]:
        rng, shape = self._rng, (count, len(self._ranges))
        centres = self._shares[rng.choice(np.argsort(self._scores)[:_CENTRES], count)]
        near = centres + rng.choice(_SPREADS, (count, 1)) * rng.standard_normal(shape)
        # An eighth of them lie anywhere.
        shares = np.where(rng.random((count, 1)) < 1 / 8, rng.random(shape), near)
        return np.unique(self._snapped(shares), axis=0)

    def _bisection(self) -> NDArray[np.float64]:
        """The best point, moved halfway across its wider gap on the axis that matters most.

        The best rate often lies just short of divergence, a cliff that a smooth model keeps off.
        """
        best = self._shares[self._scores.argmin()].copy()
        axis = np.argmin(self._kernel.k1.k2.length_scale)
        offsets = self._shares[:, axis] - best[axis]
        # With no trial beyond it, half of the gap reaches the end of the range.
        above = offsets[offsets > 0].min(initial=2 * (1 - best[axis]))
        below = offsets[offsets < 0].max(initial=-2 * best[axis])
        best[axis] += max(above, below, key=abs) / 2
        return self._snapped(best[None])

    def _chosen(self, count: int) -> NDArray[np.float64]:
        from scipy import stats
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.gaussian_process import GaussianProcessRegressor

        order = np.argsort(self._scores, kind="stable")
        # The best half of those, and an even spread of the rest.
        rest = order[_MODELLED // 2 :]
        kept = np.r_[order[: _MODELLED // 2], rest[:: len(rest) // (_MODELLED // 2 + 1) + 1]]
        targets = stats.norm.ppf(stats.rankdata(self._scores[kept]) / (len(kept) + 1))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = GaussianProcessRegressor(self._kernel, optimizer=_few_steps)
            self._kernel = model.fit(self._shares[kept], targets).kernel_
        candidates = self._candidates(max(_CANDIDATES, 2 * count))
        mean, covariance = model.predict(candidates, return_cov=True)
        # The draws are of the function itself, without the noise of a single run.
        np.fill_diagonal(covariance, covariance.diagonal() - self._kernel.k2.noise_level + 1e-6)
        draws = self._rng.multivariate_normal(mean, covariance, count, method="cholesky")
        seen, chosen = {point_at(self._ranges, shares) for shares in self._shares}, []
        for number, draw in enumerate(draws):
            ranked = candidates[np.argsort(draw)]
            for shares in ranked if number else np.vstack([self._bisection(), ranked]):
                if (point := point_at(self._ranges, shares)) not in seen:
                    break
            seen.add(point)
            chosen.append(shares)
        return np.array(chosen)

    def ask(self, count: int) -> list[Point]:
        if len(self._scores):
            shares = self._chosen(count)
        else:
            shares = self._snapped(sobol_points(count, len(self._ranges), self._rng))
        self._shares = np.vstack([self._shares, shares])
        return [point_at(self._ranges, each) for each in shares]

    def tell(self, scores: list[float]) -> None:
        self._scores = np.append(self._scores, scores)


class OptunaSampler:
    """Any of Optuna's samplers. It is copied, so each search starts from the state that it has."""

    def __init__(self, ranges: Ranges, sampler: Any) -> None:
        import optuna
        from optuna.distributions import CategoricalDistribution, FloatDistribution

        if not isinstance(sampler, optuna.samplers.BaseSampler):
            raise TypeError(f"sampler must be one of Optuna's, but is {sampler!r}.")
        self._ranges = ranges
        self._study = optuna.create_study(sampler=copy.deepcopy(sampler))
        # A sampler that has run out of points calls this, which raises outside `optimize`.
        self._study.stop = lambda: None  # type: ignore[method-assign]
        self._distributions: dict[str, Any] = {
            name: FloatDistribution(own.low, own.high, log=own.is_logarithmic)
            if isinstance(own, Interval)
            else CategoricalDistribution(own.labels)
            for name, own in ranges.items()
        }

    def ask(self, count: int) -> list[Point]:
        self._trials = [self._study.ask(self._distributions) for _ in range(count)]
        return [
            tuple(
                own.labels.index(trial.params[name])
                if isinstance(own, Axis)
                else trial.params[name]
                for name, own in self._ranges.items()
            )
            for trial in self._trials
        ]

    def tell(self, scores: list[float]) -> None:
        for trial, score in zip(self._trials, scores, strict=True):
            self._study.tell(trial, score)
