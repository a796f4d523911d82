"""The hyperparameter values that a sweep tries."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.spec.task import whole_number

RESERVED = ("optimizer", "seed", "step", "trial", "update")


@dataclasses.dataclass(frozen=True)
class Interval:
    """A range to draw from. Make one with `uniform` or `log_uniform`."""

    low: float
    high: float
    is_logarithmic: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """The values of one hyperparameter, and the labels that stand for them in results."""

    labels: tuple[Any, ...]
    values: tuple[Any, ...]

    @functools.cached_property
    def is_numeric(self) -> bool:
        return all(type(value) in (int, float) for value in self.values)

    @functools.cached_property
    def is_ordered(self) -> bool:
        """Whether the labels are numbers, so that the axis has ends and neighbours."""
        return all(type(label) in (int, float) for label in self.labels)

    @functools.cached_property
    def is_whole(self) -> NDArray[np.bool_]:
        """For each value, whether it is a Python int."""
        return np.array([type(value) is int for value in self.values])

    @functools.cached_property
    def numbers(self) -> NDArray[Any]:
        return np.array(self.values)

    @functools.cached_property
    def coordinate(self) -> NDArray[Any]:
        """The labels as an array. Mixed kinds stay as they are, so that selection finds them."""
        kinds = {float if type(label) is int else type(label) for label in self.labels}
        return np.array(self.labels, dtype=None if len(kinds) == 1 else object)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Space:
    """A set of configurations. Make one with `grid`, `random` or `sobol`.

    Attributes:
        points: For scattered points, each one's position on each axis. None for a full grid.
    """

    axes: Mapping[str, Axis]
    points: Mapping[str, NDArray[np.intp]] | None = None

    def __post_init__(self) -> None:
        for name in self.axes:
            if name in RESERVED:
                raise ValueError(f"An axis cannot be called {name!r}: results use that name.")

    def __len__(self) -> int:
        return self.size

    @property
    def size(self) -> int:
        """The number of configurations."""
        if self.points:
            return len(next(iter(self.points.values())))
        return math.prod(len(axis.values) for axis in self.axes.values())

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}: {len(axis.values)}" for name, axis in self.axes.items())
        return f"Space({self.size:,} configurations; {axes})"


def plain(value: Any) -> Any:
    """A NumPy or JAX scalar as the Python value that it prints as, so float32's 0.1 is 0.1."""
    if not isinstance(value, np.generic | np.ndarray | jax.Array) or value.ndim:
        return value
    scalar = np.asarray(value)[()]
    return float(str(scalar)) if isinstance(scalar, np.floating) else scalar.item()


def _label(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return getattr(value, "__name__", None) or str(value)


def make_axis(name: str, given: Any) -> Axis:
    """An axis from a sequence of values, a dict from labels to values, or one value."""
    if isinstance(given, Space):
        raise TypeError(f"The axis {name!r} is given a whole space. Give it a list of values.")
    if isinstance(given, jax.Array):
        given = np.asarray(given)
    given = plain(given)
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    values = tuple(map(plain, given.values() if isinstance(given, Mapping) else given))
    labels = tuple(_label(plain(x)) for x in (given if isinstance(given, Mapping) else values))
    if any(isinstance(value, Interval) for value in values):
        raise TypeError(
            f"The axis {name!r} needs a list of values, such as og.log_range gives, but has a "
            "range to draw from. Give that to og.random or og.sobol, and not inside a list."
        )
    if not values:
        raise ValueError(f"The axis {name!r} is empty: give it at least one value.")
    seen = set()
    for label in labels:
        if isinstance(label, float) and math.isnan(label):
            raise ValueError(f"The axis {name!r} contains NaN.")
        if label in seen:
            raise ValueError(
                f"The axis {name!r} has {label!r} twice. If the values differ, name them with a "
                "dict from labels to values."
            )
        seen.add(label)
    return Axis(labels, values)


def grid(**axes: Any) -> Space:
    """Every combination of the axes' values.

    Each axis is a sequence of values, or a dict from labels to values.

    Examples:
        >>> grid(lr=log_range(1e-3, 1, 4), nesterov=[False, True])
        Space(8 configurations; lr: 4, nesterov: 2)
    """
    return Space({name: make_axis(name, values) for name, values in axes.items()})


def log_range(low: float, high: float, count: int) -> NDArray[np.float64]:
    """`count` values from `low` to `high`, evenly spaced in the logarithm.

    Round values come out exactly, so `.sel(lr=1e-3)` finds them.

    Examples:
        >>> log_range(1e-4, 1, 5).tolist()
        [0.0001, 0.001, 0.01, 0.1, 1.0]
    """
    if not (0 < low < math.inf and 0 < high < math.inf):
        raise ValueError(f"log_range needs finite ends above 0, but got {low} and {high}.")
    values = np.geomspace(low, high, whole_number("count", count))
    rounded = np.array([float(f"{value:.12g}") for value in values])
    rounded[-1], rounded[0] = high, low
    return rounded
