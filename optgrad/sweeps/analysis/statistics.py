"""Intervals over seeds, and whether two optimizers' paired runs differ by more than luck."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Two runs that differ by less than this share of their values differ by rounding.
_ROUNDING = 1e-5
# A loss so many times the worse optimizer's median counts as divergence.
_BLOW_UP = 100


def checked_level(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level={level} is out of range: it must be in (0, 1).")
    return level


def with_interval(values: NDArray[Any], level: float) -> tuple[Any, Any, Any]:
    """The mean along the last axis, and the ends of its Student's t interval. NaN for one value."""
    from scipy.special import stdtrit

    count = values.shape[-1]
    with np.errstate(invalid="ignore", over="ignore"):
        mean = values.mean(axis=-1, dtype=float)
        spread = values.std(axis=-1, ddof=1, dtype=float) if count > 1 else np.nan
        margin = stdtrit(count - 1, (1 + level) / 2) * spread / np.sqrt(count)
        return mean, mean - margin, mean + margin


def interval_columns(name: str, values: NDArray[Any], level: float) -> dict[str, Any]:
    """The columns `name`, `name_low` and `name_high` of a table."""
    return dict(
        zip((name, f"{name}_low", f"{name}_high"), with_interval(values, level), strict=True)
    )


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Two optimizers' winners, on seeds that had no part in choosing them.

    Attributes:
        values: For each of the two, its final metric on each seed. NaN where it diverged.
        difference: The first's mean minus the second's, on the seeds where neither diverged.
        low: The lower end of its interval.
        high: The upper end.
        level: The chance that the interval holds the true difference, together with those of any
            other rivals.
        p_value: Of a paired t test. If a seed diverged, of a sign test in which that is a loss.
            With several rivals it is multiplied by their number.
        better: The one that is better at that level, or None. Never one that diverged more often.
    """

    metric: str
    values: Mapping[Any, NDArray[np.float64]]
    difference: float
    low: float
    high: float
    level: float
    p_value: float
    better: Any

    @property
    def diverged(self) -> dict[Any, int]:
        """On how many of the seeds each of the two diverged."""
        return {name: int(np.isnan(values).sum()) for name, values in self.values.items()}

    def __repr__(self) -> str:
        first, second = self.values
        worse = second if self.better == first else first
        is_tie = self.better is None
        verdict = (
            f"{first} and {second} are not told apart" if is_tie else f"{self.better} beats {worse}"
        )
        failures = [
            f" {k} diverged on {count} of them." for k, count in self.diverged.items() if count
        ]
        return (
            f"{verdict}: the {self.metric} of {first} minus that of {second} is "
            f"{self.difference:.3g} ({self.level:.0%} interval {self.low:.3g} to {self.high:.3g}; "
            f"p = {self.p_value:.2g}), on {len(self.values[first])} fresh seeds.{''.join(failures)}"
        )


def _paired_test(differences: NDArray[np.float64]) -> float:
    from scipy import stats

    if np.ptp(differences) <= _ROUNDING * abs(differences).max():
        # The seed makes no difference, so there is no luck to allow for.
        return float(not differences.any())
    return float(stats.ttest_1samp(differences, 0).pvalue)


def _with_blow_ups_as_nan(values: Mapping[Any, NDArray[np.float64]]) -> dict[Any, Any]:
    """One huge loss would swamp a t test, and hide what all of the other seeds show."""
    finite = [each[np.isfinite(each)] for each in values.values()]
    usual = max((np.median(each) for each in finite if len(each)), default=0)
    is_a_loss = usual > 0 and all((each >= 0).all() for each in finite)
    limit = _BLOW_UP * usual if is_a_loss else np.inf
    return {name: np.where(each < limit, each, np.nan) for name, each in values.items()}


def compared(
    values: Mapping[Any, NDArray[np.float64]], metric: str, sign: int, level: float, rivals: int
) -> Comparison:
    """Compare two rows of paired values, as one of `rivals` such comparisons (Bonferroni)."""
    from scipy import stats

    values = _with_blow_ups_as_nan(values) if sign > 0 else values
    (first, ours), (second, theirs) = values.items()
    is_healthy = np.isfinite(ours) & np.isfinite(theirs)
    is_same = np.isclose(ours, theirs, rtol=_ROUNDING, atol=0)
    differences = np.subtract(ours, theirs, out=np.zeros(len(ours)), where=is_healthy & ~is_same)
    healthy = differences[is_healthy] if is_healthy.any() else np.full(1, np.nan)
    mean, low, high = map(float, with_interval(healthy, 1 - (1 - level) / rivals))
    failures = {name: np.isnan(each).sum() for name, each in values.items()}
    if is_healthy.all():
        p_value, leader = _paired_test(differences), first if sign * mean < 0 else second
    else:
        ours, theirs = (np.fmin(sign * each, np.inf)[~is_same] for each in (ours, theirs))
        wins, losses = int((ours < theirs).sum()), int((ours > theirs).sum())
        p_value = float(stats.binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
        leader = first if wins > losses else second
    p_value = min(1.0, rivals * p_value)
    is_clear = p_value < 1 - level and failures[leader] == min(failures.values())
    return Comparison(metric, values, mean, low, high, level, p_value, leader if is_clear else None)
