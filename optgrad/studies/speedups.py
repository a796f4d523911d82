"""How many fewer steps an optimizer needs than the baseline, and AlgoPerf's score of that."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# By the length of a run, its final loss on each seed. NaN where it diverged.
Losses: TypeAlias = Mapping[int, NDArray[np.float64]]

# Runs are at least and at most so many times as long as those that are tuned.
SHORTEST, LONGEST = 1 / 8, 4
# The performance profile is integrated up to this ratio.
MAX_RATIO = 4


def subsets(seeds: int) -> NDArray[np.bool_]:
    """All of the seeds, and then all but each in turn."""
    return np.vstack([np.ones(seeds, bool), ~np.eye(seeds, dtype=bool)])


def mean_losses(losses: NDArray[np.float64]) -> NDArray[np.float64]:
    """The mean over each of the `subsets`, which is infinite if a seed in it diverged."""
    every = np.broadcast_to(np.fmin(losses, np.inf), (len(losses) + 1, len(losses)))
    return np.asarray(every.mean(axis=1, where=subsets(len(losses))))


def _crossing(lengths: list[int], losses: NDArray[np.float64], target: float) -> float:
    """The length at which the final loss first falls to the target, along a power law."""
    if not (losses <= target).any():
        return np.inf
    after = int((losses <= target).argmax())
    if after == 0 or np.isinf(losses[after - 1]):
        return lengths[after]
    values = np.array([losses[after - 1], target, losses[after]])
    high, middle, low = np.log(values) if values.min() > 0 else values
    share = (high - middle) / (high - low)
    return float(lengths[after - 1] ** (1 - share) * lengths[after] ** share)


def steps_needed(losses: Losses, targets: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each of the `subsets`, the length of run that ends at its target."""
    lengths = sorted(losses)
    means = np.transpose([mean_losses(losses[length]) for length in lengths])
    return np.array([_crossing(lengths, *each) for each in zip(means, targets, strict=True)])


def pseudo_values(estimates: NDArray[Any]) -> NDArray[np.float64]:
    """From estimates on the `subsets`, a value per seed, whose t interval is the jackknife's."""
    whole, others = estimates[0], estimates[1:]
    return np.asarray(whole + (len(others) - 1) * (others.mean() - others))


def ratios_to_fastest(times: NDArray[np.float64]) -> NDArray[np.float64]:
    """For times by optimizer and task, each over the task's shortest. Infinite for a failure."""
    times = np.fmin(times, np.inf)
    ratios = np.divide(
        times, times.min(axis=0), out=np.full(times.shape, np.inf), where=np.isfinite(times)
    )
    return np.asarray(ratios)


def score(ratios: NDArray[np.float64]) -> NDArray[np.float64]:
    """The area under each performance profile from 1 to `MAX_RATIO`, as a share of the most."""
    return np.asarray(((MAX_RATIO - ratios) / (MAX_RATIO - 1)).clip(0).mean(axis=1))
