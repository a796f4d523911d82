"""The values of one hyperparameter."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

# So much of a range, at each end, counts as its edge.
_EDGE_SHARE = 0.05


@dataclasses.dataclass(frozen=True)
class Interval:
    """A range to draw from. Make one with `uniform` or `log_uniform`."""

    low: float
    high: float
    is_logarithmic: bool

    def value_at(self, share: Any) -> Any:
        """The value that lies so far along the range, from 0 to 1."""
        if self.is_logarithmic:
            return self.low * (self.high / self.low) ** share
        return self.low + (self.high - self.low) * share

    def is_near_an_end(self, value: float) -> bool:
        """Whether a better value may lie outside. Nothing lies below an end of 0."""
        is_low = self.low != 0 and value < self.value_at(_EDGE_SHARE)
        return bool(is_low or value > self.value_at(1 - _EDGE_SHARE))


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

    def places_of(self, other: "Axis") -> NDArray[np.intp]:
        """Where each value of another axis is on this one, which has them all."""
        places = {label: place for place, label in enumerate(self.labels)}
        return np.array([places[label] for label in other.labels], np.intp)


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


def is_same(one: Any, other: Any) -> bool:
    """Whether two values of an axis, which may be arrays, are equal."""
    if hasattr(one, "shape") or hasattr(other, "shape"):
        return one is other or np.array_equal(one, other)
    return one is other or bool(one == other)


def joined_axis(name: str, axes: list[Axis]) -> Axis:
    """An axis with the values of all."""
    if all(axis is axes[0] for axis in axes):
        return axes[0]
    values: dict[Any, Any] = {}
    for axis in axes:
        for label, value in zip(axis.labels, axis.values, strict=True):
            if not is_same(values.setdefault(label, value), value):
                raise ValueError(f"The label {label!r} of {name!r} stands for two values.")
    is_numeric = all(type(label) in (int, float) for label in values)
    return make_axis(name, dict(sorted(values.items())) if is_numeric else values)
