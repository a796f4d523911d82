"""Decide whether a planned sweep may add to a store, and which of the store's rows are its own."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.planning.describing import manifest_of
from optgrad.sweeps.planning.group import Group
from optgrad.sweeps.planning.identity import identities
from optgrad.sweeps.planning.new_axes import ALL, aligned, current_rows, default_of
from optgrad.sweeps.planning.plan import Plan, largest_shapes
from optgrad.sweeps.planning.run import Columns, Run
from optgrad.sweeps.records.manifest import COLUMNS, PARTS, Manifest, StoreError
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.spec.configs import describe, stacked

# The row in the store of a configuration that it does not have.
_ABSENT = -1
# A difference in these parts alone can be put down to an edit of one optimizer.
_OF_THE_OPTIMIZER = ("step", "start")


class _Finding(NamedTuple):
    """The outcome of checking some of an optimizer's code against the store.

    Attributes:
        optimizer: Its label, or `ALL` if the difference is not one optimizer's.
        difference: In words, or None.
    """

    optimizer: Any
    difference: str | None


def _finding(labels: dict[str, Any], part: str | None) -> _Finding:
    optimizer = labels.get("optimizer", ALL) if part in (None, *_OF_THE_OPTIMIZER) else ALL
    where = f" (for {describe(labels)})" if labels else ""
    return _Finding(optimizer, part and PARTS[part] + where)


def _check_row(stored: Manifest, row: int, new: Manifest, own: int) -> _Finding:
    labels = new.configs.labels(own)
    part = next((x for x in PARTS if stored.identities[x][row] != new.identities[x][own]), None)
    for name, label in labels.items() if part else ():
        before, now = stored.numbers[name][row], new.numbers[name][own]
        if before != now:
            return _Finding(ALL, f"{name}={label} stood for {before} and now stands for {now}")
    return _finding(labels, part)


def _witness(stored: Manifest, static: dict[str, Any], group: Group) -> int | None:
    """A stored row that differs from the group's only in the values that it traces."""
    for row in current_rows(stored).tolist():
        labels = stored.configs.labels(row)
        if (
            labels.keys() == static.keys() | group.columns.keys()
            and all(labels[name] == label for name, label in static.items())
            and all(stored.numbers[name][row] is not None for name in group.columns)
        ):
            return int(row)
    return None


def _first_change(
    stored: Manifest, row: int, group: Group, run: Run, columns: Columns
) -> str | None:
    digests = identities(group, run, columns, 1)
    return next((x for x, own in digests.items() if own != [stored.identities[x][row]]), None)


def _changed_part(stored: Manifest, row: int, group: Group) -> str | None:
    """What differs if the group's code, given a stored row's values, is not that row's."""
    values = {name: stored.numbers[name][row] for name in group.columns}
    columns = {name: np.array([value]) for name, value in values.items()}
    found = _first_change(stored, row, group, group.source, columns)
    # The code may treat that plain value, such as 0, in a way of its own, or now refuse it.
    with contextlib.suppress(Exception):
        found = found and _first_change(stored, row, group, group.trace_plain(values), {})
    return found


def _values_of(stored: Manifest, row: int, plan: Plan) -> dict[str, Any]:
    """What a stored row's labels stand for, as far as the store or the new sweep can say."""
    labels = stored.configs.labels(row)
    optimizer, values = labels.pop("optimizer", None), {}
    for name, label in labels.items():
        axes = filter(None, [default_of(name, optimizer, plan), plan.configs.axes.get(name)])
        known = {
            x: value for axis in axes for x, value in zip(axis.labels, axis.values, strict=True)
        }
        number = stored.numbers[name][row]
        values[name] = known.get(label, label) if number is None else number
    return values


def _check_at_other_values(stored: Manifest, plan: Plan, group: Group) -> Iterator[_Finding]:
    """Check a group against its optimizer's first stored row, if its code takes those values."""
    for row in current_rows(stored, group.static.get("optimizer", ALL))[:1]:
        with contextlib.suppress(Exception):
            run = group.trace_plain(_values_of(stored, row, plan))
            yield _finding(stored.configs.labels(row), _first_change(stored, row, group, run, {}))


def _findings(
    stored: Manifest, new: Manifest, plan: Plan, rows: NDArray[np.intp]
) -> list[_Finding]:
    found = [_check_row(stored, rows[x], new, x) for x in np.flatnonzero(rows != _ABSENT).tolist()]
    unchecked = []
    for group in (group for group in plan.groups if (rows[group.rows] == _ABSENT).all()):
        labels = new.configs.labels(group.rows[0])
        static = {name: label for name, label in labels.items() if name not in group.columns}
        if (witness := _witness(stored, static, group)) is None:
            unchecked.append(group)
        else:
            found.append(_finding(static, _changed_part(stored, witness, group)))
    for group in unchecked:
        if all(each.optimizer != group.static.get("optimizer", ALL) for each in found):
            found += _check_at_other_values(stored, plan, group)
    return found


def _edited(findings: list[_Finding]) -> list[Any]:
    """The optimizers that have been edited, or a `StoreError` if more than that may have changed.

    A rival that is as it was shows that the task and the probes are too.
    """
    differences = {each.optimizer: each.difference for each in findings[::-1] if each.difference}
    if ALL in differences:
        raise StoreError(differences[ALL])
    if not findings:
        raise StoreError("it has nothing in common with this call to check the code against")
    if differences.keys() >= {each.optimizer for each in findings}:
        raise StoreError(
            f"{differences[findings[0].optimizer]}. To edit an optimizer, pass it beside a stored "
            "rival that is unchanged, which is not trained again"
        )
    return list(differences)


def _check_settings(stored: Manifest, new: Manifest) -> None:
    has_lengths = any("steps" in each.configs.axes for each in (stored, new))
    for name, value in new.settings.items():
        if value != stored.settings[name] and not (name == "steps" and has_lengths):
            raise StoreError(f"{name} was {stored.settings[name]} and is now {value}")


def _joined(stored: Manifest, new: Manifest, rows: NDArray[np.intp]) -> tuple[Manifest, Any]:
    """The stored manifest with the new rows at its end, and where each of the sweep's rows is."""
    added = np.flatnonzero(rows == _ABSENT)
    rows = np.where(rows == _ABSENT, stored.configs.size + np.cumsum(rows == _ABSENT) - 1, rows)
    size = stored.configs.size + len(added)

    def overlaid(old: list[Any], own: list[Any]) -> list[Any]:
        column = old + [None] * (size - len(old))
        for row, value in zip(rows.tolist(), own, strict=False):
            column[row] = value
        return column

    blueprints = stored.blueprints + [x for x in new.blueprints if x not in stored.blueprints]
    places = list(map(blueprints.index, new.blueprints))
    new = dataclasses.replace(new, blueprint_of=[places[each] for each in new.blueprint_of])
    configs = stacked([stored.configs, new.configs.take(added)]) if len(added) else stored.configs
    columns: dict[str, Any] = {x: overlaid(getattr(stored, x), getattr(new, x)) for x in COLUMNS}
    joined = dataclasses.replace(
        stored,
        configs=configs,
        seeds=sorted({*stored.seeds, *new.seeds}),
        steps=sorted({*stored.steps, *new.steps}),
        metrics=list(dict.fromkeys(stored.metrics + new.metrics)),
        probes=largest_shapes([stored.probes, new.probes]),
        identities={k: overlaid(old, new.identities[k]) for k, old in stored.identities.items()},
        numbers={
            k: overlaid(stored.numbers.get(k, []), new.numbers.get(k, [])) for k in configs.axes
        },
        blueprints=blueprints,
        **columns,
    )
    return joined, rows


def _extended(stored: Manifest, new: Manifest, plan: Plan) -> tuple[Manifest, NDArray[np.intp]]:
    _check_settings(stored, new)
    stored, new, failures = aligned(stored, new, plan)
    both = stacked([stored.configs, new.configs])
    keys, new_keys = (
        (keys := both.keys(both.axes))[: stored.configs.size],
        keys[stored.configs.size :],
    )
    current = {keys[row]: row for row in current_rows(stored).tolist()}
    rows = np.array([current.get(key, _ABSENT) for key in new_keys])
    findings = [*map(_Finding._make, failures.items()), *_findings(stored, new, plan, rows)]
    replaced_by = np.array(stored.replaced_by)
    for optimizer in _edited(findings):
        replaced_by[current_rows(stored, optimizer)] = max(stored.replaced_by) + 1
    # A row that an edit replaced serves again if the edit is undone.
    by_content = {(key, stored.identity(row)): row for row, key in enumerate(keys)}
    rows = np.array(
        [by_content.get((x, new.identity(own)), _ABSENT) for own, x in enumerate(new_keys)]
    )
    return _joined(dataclasses.replace(stored, replaced_by=replaced_by.tolist()), new, rows)


def admitted(
    plan: Plan, records: Records, stored: Manifest | None
) -> tuple[Manifest, NDArray[np.intp]]:
    """The manifest of a store with this sweep in it, and the rows that the sweep has there."""
    new = manifest_of(plan, records)
    if stored is None:
        return dataclasses.replace(new, seeds=sorted(new.seeds)), np.arange(plan.configs.size)
    if stored.name is None:
        raise StoreError(
            "it has format version 1, whose digests cannot show that its results are those of "
            "this code. og.load still opens it."
        )
    try:
        return _extended(stored, new, plan)
    except StoreError as objection:
        differences = [
            f" It was made with {name} {value}, not {new.environment[name]}, which may be why."
            for name, value in stored.environment.items()
            if value != new.environment[name]
        ]
        raise StoreError(f"{objection}.{''.join(differences)}") from None
