"""Describe a planned sweep to a store, and decide whether it may add to what is there."""

import contextlib
import dataclasses
import functools
import uuid
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.planning.group import Group
from optgrad.sweeps.planning.identity import identities, shared_settings
from optgrad.sweeps.planning.plan import Plan
from optgrad.sweeps.planning.run import Run
from optgrad.sweeps.records.manifest import PARTS, Manifest, StoreError
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.spec.axis import Axis
from optgrad.sweeps.spec.configs import UNUSED, Configs, describe, merge


def _numbers(configs: Configs, name: str) -> list[float | None]:
    """Each row's value on an axis, or None where that is no number."""
    values = [x if type(x) in (int, float) else None for x in configs.axes[name].values]
    return [None if code == UNUSED else values[code] for code in configs.codes[name].tolist()]


def _overlaid(old: list[Any], new: list[Any], rows: NDArray[np.intp], size: int) -> list[Any]:
    """A stored column, lengthened to `size`, with the new sweep's values in its rows."""
    column = np.full(size, None, object)
    column[: len(old)], column[rows] = old, new
    return column.tolist()  # type: ignore[no-any-return]


def _manifest_of(plan: Plan, records: Records) -> Manifest:
    """The manifest of a store that holds only this sweep."""
    configs = plan.configs
    digests = {part: np.full(configs.size, None, object) for part in PARTS}
    for group in plan.groups:
        own = identities(group, group.source, group.columns, len(group.rows))
        for part, column in own.items():
            digests[part][group.rows] = column
    labelled = {k: Axis(axis.labels, axis.labels) for k, axis in configs.axes.items()}
    return Manifest(
        dataclasses.replace(configs, axes=labelled),
        plan.settings.seeds,
        records.lengths.tolist(),
        records.steps.tolist(),
        plan.metrics,
        plan.probes,
        shared_settings(plan),
        {part: column.tolist() for part, column in digests.items()},
        plan.environment,
        records.cut_at.tolist(),
        {name: _numbers(configs, name) for name in configs.axes},
        uuid.uuid4().hex,
    )


def _changed_row(stored: Manifest, new: Manifest, rows: NDArray[np.intp]) -> str | None:
    """What differs in the first of the new sweep's rows that is stored as something else."""
    for own, row in enumerate(rows.tolist()):
        if row >= stored.configs.size:
            continue
        for part, reason in PARTS.items():
            if stored.identities[part][row] == new.identities[part][own]:
                continue
            labels = new.configs.labels(own)
            for name, label in labels.items():
                before, now = stored.numbers[name][row], new.numbers[name][own]
                if before != now:
                    return f"{name}={label} stood for {before} and now stands for {now}"
            return f"{reason} (for {describe(labels)})" if labels else reason
    return None


def _witness(stored: Manifest, group: Group) -> int | None:
    """A stored row that differs from the group's only in the values that it traces."""
    for row in range(stored.configs.size):
        labels = stored.configs.labels(row)
        if (
            labels.keys() == group.static.keys() | group.columns.keys()
            and all(labels[name] == label for name, label in group.static.items())
            and all(stored.numbers[name][row] is not None for name in group.columns)
        ):
            return row
    return None


def _changed_code(stored: Manifest, group: Group, row: int) -> str | None:
    """What differs if the group's code, given a stored row's values, is not that row's."""
    values = {name: stored.numbers[name][row] for name in group.columns}
    columns = {name: np.array([value]) for name, value in values.items()}

    def change(run: Run) -> str | None:
        digests = identities(group, run, columns, 1)
        changed = (
            x for part, x in PARTS.items() if digests[part] != [stored.identities[part][row]]
        )
        return next(changed, None)

    found = change(group.source)
    # The code may treat that plain value, such as 0, in a way of its own, or now refuse it.
    with contextlib.suppress(Exception):
        found = found and change(group.trace_plain(values))
    return found and found + (f" (for {describe(group.static)})" if group.static else "")


def _objection(stored: Manifest, new: Manifest, plan: Plan, rows: NDArray[np.intp]) -> str | None:
    for name, value in new.settings.items():
        if value != stored.settings[name]:
            return f"{name} was {stored.settings[name]} and is now {value}"
    if change := _changed_row(stored, new, rows):
        return change
    is_stored = rows < stored.configs.size
    is_checked = bool(is_stored.any())
    for group in (group for group in plan.groups if not is_stored[group.rows].any()):
        if (witness := _witness(stored, group)) is not None:
            is_checked = True
            if change := _changed_code(stored, group, witness):
                return change
    if not is_checked:
        return "it has no optimizer or compiled-in value in common to check the code against"
    return None


def _extended(stored: Manifest, new: Manifest, plan: Plan) -> tuple[Manifest, NDArray[np.intp]]:
    """The stored manifest with the new sweep's cells added, and the rows that the new ones have."""
    if stored.name is None:
        raise StoreError(
            "it has format version 1, whose digests cannot show that its results are those of "
            "this code. og.load still opens it."
        )
    configs, (_, rows) = merge([stored.configs, new.configs])
    if objection := _objection(stored, new, plan, rows):
        differences = [
            f" It was made with {name} {value}, not {new.environment[name]}, which may be why."
            for name, value in stored.environment.items()
            if value != new.environment[name]
        ]
        raise StoreError(f"{objection}.{''.join(differences)}")
    overlaid = functools.partial(_overlaid, rows=rows, size=configs.size)
    joined = dataclasses.replace(
        stored,
        configs=configs,
        seeds=max(stored.seeds, new.seeds),
        lengths=overlaid(stored.lengths, new.lengths),
        cut_at=overlaid(stored.cut_at, new.cut_at),
        steps=sorted({*stored.steps, *new.steps}),
        metrics=list(dict.fromkeys(stored.metrics + new.metrics)),
        probes=list(dict.fromkeys(stored.probes + new.probes)),
        identities={k: overlaid(old, new.identities[k]) for k, old in stored.identities.items()},
        numbers={k: overlaid(old, new.numbers[k]) for k, old in stored.numbers.items()},
    )
    return joined, rows


def admitted(
    plan: Plan, records: Records, stored: Manifest | None
) -> tuple[Manifest, NDArray[np.intp]]:
    """The manifest of a store with this sweep in it, and the rows that the sweep has there."""
    new = _manifest_of(plan, records)
    return _extended(stored, new, plan) if stored else (new, np.arange(plan.configs.size))
