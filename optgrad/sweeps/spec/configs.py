"""The table of distinct configurations in a sweep, and which function takes which axis."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.spec.arguments import keyword_parameters, suggest, taken_by
from optgrad.sweeps.spec.axis import Axis, Interval, is_same, joined_axis, plain
from optgrad.sweeps.spec.space import Space

UNUSED = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Configs:
    """One row for each configuration that is trained.

    `codes[name][row]` is the position of the row's value on that axis, or `UNUSED` where the
    row's optimizer does not take the axis. `crossed` has the axes of a grid that multiplies sampled
    points. If a search chose the rows, `searched` has (optimizer, axis, range) for its intervals.
    """

    axes: Mapping[str, Axis]
    codes: Mapping[str, NDArray[np.intp]]
    size: int
    is_grid: bool
    crossed: tuple[str, ...] = ()
    searched: tuple[tuple[Any, str, Interval], ...] | None = None

    def values(self, row: int) -> dict[str, Any]:
        """The row's hyperparameters, as they were given."""
        return {k: self.axes[k].values[c[row]] for k, c in self.codes.items() if c[row] != UNUSED}

    def labels(self, row: int) -> dict[str, Any]:
        """The row's hyperparameters, as results show them."""
        return {k: self.axes[k].labels[c[row]] for k, c in self.codes.items() if c[row] != UNUSED}

    def column(self, name: str, rows: NDArray[np.intp]) -> NDArray[Any]:
        """The values that some rows have on a numeric axis."""
        return np.asarray(self.axes[name].numbers[self.codes[name][rows]])

    def searched_interval(self, row: int, name: str) -> Interval | None:
        wanted = self.labels(row).get("optimizer"), name
        return next((each[2] for each in self.searched or () if each[:2] == wanted), None)

    def keys(self, names: Collection[str]) -> list[tuple[int, ...]]:
        """For each row, its codes on some axes."""
        columns = [self.codes[name].tolist() for name in names]
        return list(zip(*columns, strict=True)) if columns else [()] * self.size

    def take(self, rows: NDArray[np.intp]) -> "Configs":
        """The table of some rows, without the values and axes that only others have."""
        axes, codes = {}, {}
        for name, axis in self.axes.items():
            column = self.codes[name][rows]
            if len(present := np.setdiff1d(column, [UNUSED])):
                axes[name] = Axis(
                    *(tuple(x[i] for i in present) for x in (axis.labels, axis.values))
                )
                codes[name] = np.where(column == UNUSED, UNUSED, np.searchsorted(present, column))
        return dataclasses.replace(self, axes=axes, codes=codes, size=len(rows))

    def with_axis(self, name: str, axis: Axis, codes: NDArray[np.intp]) -> "Configs":
        """The table with one more axis, or with one changed."""
        return dataclasses.replace(
            self, axes={**self.axes, name: axis}, codes={**self.codes, name: codes}
        )

    def check_axis(self, name: str) -> None:
        if name not in self.axes:
            raise ValueError(f"There is no axis {name!r}. {suggest(name, self.axes)}")

    def _find(self, name: str, label: Any) -> int | None:
        self.check_axis(name)
        axis, label = self.axes[name], plain(label)
        for known in (axis.labels, axis.values):
            for place, candidate in enumerate(known):
                if is_same(candidate, label):
                    return place
        return None

    def code(self, name: str, label: Any) -> int:
        """The position on an axis of a label, or of the value that a label stands for."""
        if (place := self._find(name, label)) is None:
            labels = list(self.axes[name].labels)
            raise ValueError(f"The axis {name!r} has no value {label!r}. It has {labels}.")
        return place

    def matching(self, labels: Mapping[str, Any]) -> NDArray[np.intp]:
        """The rows that have these labels, or one in a list, or do not depend on their axes."""
        keep = np.ones(self.size, bool)
        for name, label in labels.items():
            # A list that is itself one of the axis's values means that value.
            are_several = type(label) is list and self._find(name, label) is None
            codes = [self.code(name, each) for each in (label if are_several else [label])]
            keep &= np.isin(self.codes[name], (*codes, UNUSED))
        return np.flatnonzero(keep)

    def by_optimizer(self, rows: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        return self.split(rows, self.axes.keys() & {"optimizer"})

    def split(self, rows: NDArray[np.intp], names: Collection[str]) -> list[NDArray[np.intp]]:
        """The rows, parted into the sets that agree on the named axes."""
        if not names or not len(rows):
            return [rows]
        keys = np.stack([self.codes[name][rows] for name in names], axis=1)
        _, part, sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        return np.split(rows[np.argsort(part.ravel(), kind="stable")], np.cumsum(sizes)[:-1])


def describe(labels: Mapping[str, Any]) -> str:
    """A configuration in a few words."""
    return ", ".join(
        f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in labels.items()
    )


def _check_names(
    space: Space, factories: Mapping[str, Callable[..., Any]], inherited: Collection[str]
) -> None:
    for name in space.axes.keys() & {"epochs", "seeds"}:
        raise ValueError(
            f"An axis cannot be called {name!r}: it would label runs with {name} that they do not "
            f"have, since only the sweep's own arguments set those. Rename it, as in total_{name}."
        )
    taken = {name for factory in factories.values() for name in taken_by(factory, space.axes)}
    for name in space.axes:
        if name not in {*taken, *inherited, "steps"}:
            known = {p.name: None for f in factories.values() for p in keyword_parameters(f)}
            raise ValueError(
                f"Neither the optimizer nor the task takes the axis {name!r}. "
                + suggest(name, known)
            )
    for owner, factory in factories.items():
        for p in keyword_parameters(factory):
            is_told = p.name == "total_steps" and owner != "task"
            is_needed = p.default is p.empty and p.kind is not p.VAR_KEYWORD and not is_told
            if is_needed and p.name not in space.axes:
                raise ValueError(f"The {owner} needs {p.name!r}, but there is no such axis.")


def stacked(tables: list[Configs]) -> Configs:
    """One table with the rows of each in turn."""
    names = dict.fromkeys(name for table in tables for name in table.axes)
    axes = {n: joined_axis(n, [t.axes[n] for t in tables if n in t.axes]) for n in names}

    def recoded(table: Configs, name: str) -> NDArray[np.intp]:
        if name not in table.axes:
            return np.full(table.size, UNUSED)
        moves = np.append(axes[name].places_of(table.axes[name]), UNUSED)
        return np.asarray(moves[table.codes[name]])

    codes = {name: np.concatenate([recoded(table, name) for table in tables]) for name in axes}
    crossed = tuple(n for n in axes if all(n in t.crossed for t in tables if n in t.axes))
    size, is_grid = sum(table.size for table in tables), all(table.is_grid for table in tables)
    # The latest search of a range comes first.
    searches = [table.searched for table in tables[::-1] if table.searched is not None]
    searched = tuple(dict.fromkeys(itertools.chain(*searches))) if searches else None
    return Configs(axes, codes, size, is_grid, crossed, searched)


def _distinct(table: Configs) -> Configs:
    """The table with each row where it first appears."""
    first: dict[tuple[int, ...], int] = {}
    for row, key in enumerate(table.keys(table.axes)):
        first.setdefault(key, row)
    codes = {name: column[list(first.values())] for name, column in table.codes.items()}
    return dataclasses.replace(table, codes=codes, size=len(first))


def tabulate(
    task: Callable[..., Any],
    optimizers: Mapping[Any, Callable[..., Any]],
    spaces: Mapping[Any, Space],
    optimizer_axis: Axis | None,
    inherited: Mapping[Any, Collection[str]],
) -> Configs:
    """List the configurations. An optimizer is not run again for an axis that it does not take.

    `inherited` has, for each optimizer, the axes that choose which run it starts from.
    """
    tables = []
    for position, (label, optimizer) in enumerate(optimizers.items()):
        space = spaces[label]
        sharing = {k: v for k, v in optimizers.items() if spaces[k] is space}
        owners = {
            f"optimizer {k!r}" if optimizer_axis else "optimizer": v for k, v in sharing.items()
        }
        _check_names(space, {"task": task, **owners}, {x for k in sharing for x in inherited[k]})
        taken = {*taken_by(task, space.axes), *taken_by(optimizer, space.axes)}
        used = {"steps", *taken, *inherited[label]}
        axes = {name: axis for name, axis in space.axes.items() if name in used}
        codes = space.positions(axes)
        size = len(next(iter(codes.values()), [None]))
        crossed = tuple(name for name in axes if space.sampled and name not in space.sampled)
        if optimizer_axis:
            axes = {"optimizer": optimizer_axis, **axes}
            codes["optimizer"] = np.full(size, position)
        tables.append(Configs(axes, codes, size, not space.sampled, crossed))
    merged = _distinct(stacked(tables))
    # Axes keep the order in which the user wrote them, whoever takes them.
    order = dict.fromkeys(["optimizer", *(n for space in spaces.values() for n in space.axes)])
    names = [name for name in order if name in merged.axes]
    return dataclasses.replace(
        merged, axes={n: merged.axes[n] for n in names}, codes={n: merged.codes[n] for n in names}
    )
