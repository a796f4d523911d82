"""The hyperparameter values that a sweep tries."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.spec.arguments import keyword_parameters, suggest, taken_by
from optgrad.sweeps.spec.axis import Axis, joined_axis, make_axis
from optgrad.sweeps.spec.task import whole_number

RESERVED = ("optimizer", "seed", "step", "trial", "update")
# The most configurations that a filter, a union or a product will list one by one.
_MAX_LISTED = 2**24


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Space:
    """A set of configurations. Make one with `grid`, `random` or `sobol`.

    `a + b` has the configurations of both, `a * b` joins each of one's with each of the other's,
    and `where` filters.

    Attributes:
        points: Each configuration's position on each axis. None for a full grid.
        sampled: The axes whose values were drawn. In results, a dimension `trial` stands for them.

    Examples:
        >>> sizes = grid(width=[16, 32, 64], depth=[1, 2])
        >>> small = sizes.where(lambda width, depth: width * depth < 64)
        >>> (small + grid(width=256, depth=4)) * grid(lr=[0.01, 0.1])
        Space(8 configurations; width: 3, depth: 3, lr: 2)
    """

    axes: Mapping[str, Axis]
    points: Mapping[str, NDArray[np.intp]] | None = None
    sampled: frozenset[str] = frozenset()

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

    def positions(self, names: Iterable[str]) -> dict[str, NDArray[np.intp]]:
        """Each configuration's position on some axes. A full grid lists only their combinations."""
        if self.points:
            return {name: self.points[name] for name in names}
        lengths = {name: len(self.axes[name].values) for name in names}
        table = np.indices([*lengths.values()]).reshape(len(lengths), math.prod(lengths.values()))
        return dict(zip(lengths, table, strict=True))

    def where(self, predicate: Callable[..., Any]) -> "Space":
        """The configurations for which a function of some axes, by their names, is true."""
        for each in keyword_parameters(predicate):
            is_needed = each.default is each.empty and each.kind is not each.VAR_KEYWORD
            if is_needed and each.name not in self.axes:
                raise ValueError(f"There is no axis {each.name!r}. {suggest(each.name, self.axes)}")
        _check_can_be_listed(self.size)
        points = self.positions(self.axes)
        asked = {k: (self.axes[k].values, points[k].tolist()) for k in taken_by(predicate, points)}
        kept = [
            row
            for row in range(self.size)
            if predicate(**{name: values[at[row]] for name, (values, at) in asked.items()})
        ]
        if not kept:
            raise ValueError(f"where leaves nothing of {self}.")
        return self._only(points, kept)

    def _only(self, points: Mapping[str, NDArray[np.intp]], rows: Any) -> "Space":
        """Some rows of a table of positions, without the values that none of them has."""
        axes, kept = {}, {}
        for name, axis in self.axes.items():
            used, kept[name] = np.unique(points[name][rows], return_inverse=True)
            axes[name] = Axis(
                *(tuple(each[i] for i in used) for each in (axis.labels, axis.values))
            )
        return Space(axes, kept, self.sampled)

    def __add__(self, other: "Space") -> "Space":
        if not isinstance(other, Space):
            return NotImplemented
        if lacking := sorted(self.axes.keys() ^ other.axes.keys()):
            raise ValueError(
                f"The two sides of + need the same axes, but only one has {lacking[0]!r}. Give the "
                f"other its value there, as in space * og.grid({lacking[0]}=...)."
            )
        if not self.axes:
            return self
        _check_can_be_listed(self.size + other.size)
        axes = {
            name: joined_axis(name, [axis, other.axes[name]]) for name, axis in self.axes.items()
        }
        sides = [(side.axes, side.positions(side.axes)) for side in (self, other)]
        points = {
            name: np.concatenate([axis.places_of(own[name])[at[name]] for own, at in sides])
            for name, axis in axes.items()
        }
        _, firsts = np.unique([*points.values()], axis=1, return_index=True)
        return Space(axes, points, self.sampled | other.sampled)._only(points, np.sort(firsts))

    def __mul__(self, other: "Space") -> "Space":
        if not isinstance(other, Space):
            return NotImplemented
        if shared := sorted(self.axes.keys() & other.axes.keys()):
            raise ValueError(
                f"Both sides of * have the axis {shared[0]!r}. To try the values of both, use +."
            )
        axes = {**self.axes, **other.axes}
        if not (self.points or other.points):
            return Space(axes)
        _check_can_be_listed(self.size * other.size)
        slow = {k: at.repeat(other.size) for k, at in self.positions(self.axes).items()}
        fast = {k: np.tile(at, self.size) for k, at in other.positions(other.axes).items()}
        return Space(axes, slow | fast, self.sampled | other.sampled)

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}: {len(axis.values)}" for name, axis in self.axes.items())
        return f"Space({self.size:,} configurations; {axes})"


def _check_can_be_listed(size: int) -> None:
    if size > _MAX_LISTED:
        raise ValueError(
            f"That would list {size:,} configurations, and the limit is {_MAX_LISTED:,}. Filter a "
            "space of fewer axes, and then multiply it by the rest."
        )


def checked_axis(name: str, given: Any) -> Axis:
    """`make_axis`, for what a user gave, which may by mistake be a whole space."""
    if isinstance(given, Space):
        raise TypeError(f"The axis {name!r} is given a whole space. Give it a list of values.")
    return make_axis(name, given)


def grid(**axes: Any) -> Space:
    """Every combination of the axes' values.

    Each axis is a sequence of values, or a dict from labels to values.

    Examples:
        >>> grid(lr=log_range(1e-3, 1, 4), nesterov=[False, True])
        Space(8 configurations; lr: 4, nesterov: 2)
    """
    return Space({name: checked_axis(name, values) for name, values in axes.items()})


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
