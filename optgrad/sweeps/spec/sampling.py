"""Random and quasi-random spaces."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.spec.axis import Axis, Interval
from optgrad.sweeps.spec.space import Space, checked_axis
from optgrad.sweeps.spec.task import whole_number


def uniform(low: float, high: float) -> Interval:
    """Values spread evenly from `low` to `high`."""
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"A range needs finite ends with low < high, but got {low} and {high}.")
    return Interval(low, high, False)


def log_uniform(low: float, high: float) -> Interval:
    """Values from `low` to `high`, spread evenly in the logarithm."""
    if low <= 0:
        raise ValueError(f"log_uniform needs ends above 0, but got {low} and {high}.")
    return dataclasses.replace(uniform(low, high), is_logarithmic=True)


def checked_range(name: str, given: Any) -> Interval | Axis:
    """An interval, or an axis of choices."""
    if isinstance(given, tuple):
        raise TypeError(
            f"{name}={given} could be a range or choices. For a range write og.uniform or "
            "og.log_uniform, and for choices a list."
        )
    return given if isinstance(given, Interval) else checked_axis(name, given)


def space_of(columns: Mapping[str, NDArray[Any]], ranges: Mapping[str, Interval | Axis]) -> Space:
    """The space of some points, which have values on intervals, and positions among choices."""
    axes, points = {}, {}
    for name, own in ranges.items():
        if isinstance(own, Interval):
            distinct, points[name] = np.unique(columns[name], return_inverse=True)
            axes[name] = checked_axis(name, distinct.tolist())
        else:
            axes[name], points[name] = own, columns[name].astype(np.intp)
    return Space(axes, points, frozenset(axes))


def _space(unit_points: NDArray[np.float64], given: dict[str, Any]) -> Space:
    ranges = {name: checked_range(name, each) for name, each in given.items()}
    columns = {
        name: own.value_at(unit) if isinstance(own, Interval) else unit * len(own.values)
        for (name, own), unit in zip(ranges.items(), unit_points.T, strict=True)
    }
    return space_of(columns, ranges)


def sobol_points(count: int, dimensions: int, seed: Any) -> NDArray[np.float64]:
    """The first points of a scrambled Sobol sequence in the unit cube."""
    from scipy.stats import qmc

    power = math.ceil(math.log2(whole_number("count", count)))
    return np.asarray(qmc.Sobol(dimensions, rng=seed).random_base2(power)[:count])


def random(count: int, /, *, seed: int = 0, **ranges: Any) -> Space:
    """`count` independent points. Each range is `uniform`, `log_uniform` or a list of choices.

    A larger count keeps the earlier points. Points that coincide are trained once.

    Examples:
        >>> len(random(20, lr=log_uniform(1e-4, 1), b1=uniform(0.5, 0.99)))
        20
    """
    shape = whole_number("count", count), len(ranges)
    return _space(np.random.default_rng(seed).random(shape), ranges)


def sobol(count: int, /, *, seed: int = 0, **ranges: Any) -> Space:
    """Like `random`, but from a scrambled Sobol sequence, which covers the ranges more evenly."""
    return _space(sobol_points(count, len(ranges), seed), ranges)
