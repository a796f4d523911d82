"""What a store says about its sweep, and whether another sweep may add to it."""

import contextlib
import dataclasses
import functools
import hashlib
import uuid
from typing import Any, Self

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import optax
from numpy.typing import NDArray

from optgrad.sweeps.configs import UNUSED, Configs, describe, merge
from optgrad.sweeps.group import Group
from optgrad.sweeps.identity import PARTS, identities, shared_settings
from optgrad.sweeps.plan import Plan
from optgrad.sweeps.records import Records
from optgrad.sweeps.run import Run
from optgrad.sweeps.space import Axis
from optgrad.version import __version__

FORMAT_VERSION = 2


class StoreError(ValueError):
    """A store cannot be used as asked. Nothing in it has been changed."""


def environment(plan: Plan) -> dict[str, str]:
    """The library versions, device and precision that a sweep runs with."""
    versions = {library.__name__: library.__version__ for library in (jax, jaxlib, optax, np)}
    return {
        "optgrad": __version__,
        **versions,
        "device": plan.hardware.devices[0].device_kind,
        "matmul_precision": str(jax.config.jax_default_matmul_precision or "default"),
        "float": jnp.result_type(float).name,
    }


def blank_records(plan: Plan) -> Records:
    """Records for a plan, with nothing in them yet."""
    lengths = np.zeros(plan.configs.size, np.int64)
    for group in plan.groups:
        lengths[group.rows] = group.steps
    steps = np.unique(np.concatenate([group.recorded for group in plan.groups]))
    names = plan.metrics, plan.probes
    return Records(plan.configs, plan.settings.seeds, lengths, steps, names, jnp.result_type(float))


def _numbers(configs: Configs, name: str) -> list[float | None]:
    """Each row's value on an axis, or None where that is no number."""
    values = [x if type(x) in (int, float) else None for x in configs.axes[name].values]
    return [None if code == UNUSED else values[code] for code in configs.codes[name].tolist()]


def _overlaid(old: list[Any], new: list[Any], rows: NDArray[np.intp], size: int) -> list[Any]:
    """A stored column, lengthened to `size`, with the new sweep's values in its rows."""
    column = np.full(size, None, object)
    column[: len(old)], column[rows] = old, new
    return column.tolist()  # type: ignore[no-any-return]


@dataclasses.dataclass
class Manifest:
    """The description of a stored sweep. Its table of configurations only ever grows.

    Attributes:
        settings: The arguments that must be the same for a sweep to add to this one.
        identities: For each part of `identity.PARTS`, each row's digest.
        cut_at: For each row, the step at which the latest call pruned it, or 0.
        numbers: For each axis, the number that each row's label stands for, or None.
        name: Tells this store's files from those of others. Version 1 has none.
        revision: How many times the manifest has been written.
    """

    configs: Configs
    seeds: int
    lengths: list[int]
    steps: list[int]
    metrics: list[str]
    probes: list[str]
    settings: dict[str, Any]
    identities: dict[str, list[str]]
    environment: dict[str, str]
    cut_at: list[int]
    numbers: dict[str, list[float | None]] = dataclasses.field(default_factory=dict)
    name: str | None = None
    revision: int = 0

    @classmethod
    def of(cls, plan: Plan, records: Records) -> Self:
        configs = plan.configs
        digests = {part: np.full(configs.size, None, object) for part in PARTS}
        for group in plan.groups:
            for part, column in identities(
                group, group.source, group.columns, len(group.rows)
            ).items():
                digests[part][group.rows] = column
        labelled = {k: Axis(axis.labels, axis.labels) for k, axis in configs.axes.items()}
        return cls(
            dataclasses.replace(configs, axes=labelled),
            plan.settings.seeds,
            records.lengths.tolist(),
            records.steps.tolist(),
            plan.metrics,
            plan.probes,
            shared_settings(plan),
            {part: column.tolist() for part, column in digests.items()},
            environment(plan),
            records.cut_at.tolist(),
            {name: _numbers(configs, name) for name in configs.axes},
            uuid.uuid4().hex,
        )

    @functools.cached_property
    def stamps(self) -> NDArray[np.uint64]:
        """For each row, a number that marks its results as this store's, and as that row's."""
        rows = zip(*(self.identities[part] for part in PARTS), strict=True)
        texts = (f"{self.name}{row}".encode() for row in rows)
        return np.frombuffer(b"".join(hashlib.sha256(x).digest()[:8] for x in texts), "<u8")

    def to_json(self) -> dict[str, Any]:
        configs = {
            "labels": {name: list(axis.labels) for name, axis in self.configs.axes.items()},
            "codes": {name: codes.tolist() for name, codes in self.configs.codes.items()},
            "is_grid": self.configs.is_grid,
        }
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"configs": configs}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        table = fields["configs"]
        configs = Configs(
            {name: Axis(tuple(labels), tuple(labels)) for name, labels in table["labels"].items()},
            {name: np.array(codes, np.intp) for name, codes in table["codes"].items()},
            len(fields["lengths"]),
            table["is_grid"],
        )
        return cls(configs, **{name: value for name, value in fields.items() if name != "configs"})

    def blank_records(self) -> Records:
        arrays, names = (np.array(self.lengths), np.array(self.steps)), (self.metrics, self.probes)
        return Records(self.configs, self.seeds, *arrays, names, self.environment["float"])

    def _changed_row(self, new: Self, rows: NDArray[np.intp]) -> str | None:
        """What differs in the first of the new sweep's rows that is stored as something else."""
        for own, row in enumerate(rows.tolist()):
            if row >= self.configs.size:
                continue
            for part, reason in PARTS.items():
                if self.identities[part][row] == new.identities[part][own]:
                    continue
                labels = new.configs.labels(own)
                for name, label in labels.items():
                    before, now = self.numbers[name][row], new.numbers[name][own]
                    if before != now:
                        return f"{name}={label} stood for {before} and now stands for {now}"
                return f"{reason} (for {describe(labels)})" if labels else reason
        return None

    def _witness(self, group: Group) -> int | None:
        """A stored row that differs from the group's only in the values that it traces."""
        for row in range(self.configs.size):
            labels = self.configs.labels(row)
            if (
                labels.keys() == group.static.keys() | group.columns.keys()
                and all(labels[name] == label for name, label in group.static.items())
                and all(self.numbers[name][row] is not None for name in group.columns)
            ):
                return row
        return None

    def _changed_code(self, group: Group, row: int) -> str | None:
        """What differs if the group's code, given a stored row's values, is not that row's."""
        values = {name: self.numbers[name][row] for name in group.columns}
        columns = {name: np.array([value]) for name, value in values.items()}

        def change(run: Run) -> str | None:
            digests = identities(group, run, columns, 1)
            changed = (
                x for part, x in PARTS.items() if digests[part] != [self.identities[part][row]]
            )
            return next(changed, None)

        found = change(group.source)
        # The code may treat that plain value, such as 0, in a way of its own, or now refuse it.
        with contextlib.suppress(Exception):
            found = found and change(group.trace_plain(values))
        return found and found + (f" (for {describe(group.static)})" if group.static else "")

    def _objection(self, new: Self, plan: Plan, rows: NDArray[np.intp]) -> str | None:
        for name, value in new.settings.items():
            if value != self.settings[name]:
                return f"{name} was {self.settings[name]} and is now {value}"
        if change := self._changed_row(new, rows):
            return change
        is_stored = rows < self.configs.size
        is_checked = bool(is_stored.any())
        for group in (group for group in plan.groups if not is_stored[group.rows].any()):
            if (witness := self._witness(group)) is not None:
                is_checked = True
                if change := self._changed_code(group, witness):
                    return change
        if not is_checked:
            return "it has no optimizer or compiled-in value in common to check the code against"
        return None

    def extended(self, new: Self, plan: Plan) -> tuple[Self, NDArray[np.intp]]:
        """This manifest with the new sweep's cells added, and the rows that the new ones have."""
        if self.name is None:
            raise StoreError(
                "it has format version 1, whose digests cannot show that its results are those of "
                "this code. og.load still opens it."
            )
        configs, (_, rows) = merge([self.configs, new.configs])
        if objection := self._objection(new, plan, rows):
            differences = [
                f" It was made with {name} {value}, not {new.environment[name]}, which may be why."
                for name, value in self.environment.items()
                if value != new.environment[name]
            ]
            raise StoreError(f"{objection}.{''.join(differences)}")
        overlaid = functools.partial(_overlaid, rows=rows, size=configs.size)
        joined = dataclasses.replace(
            self,
            configs=configs,
            seeds=max(self.seeds, new.seeds),
            lengths=overlaid(self.lengths, new.lengths),
            cut_at=overlaid(self.cut_at, new.cut_at),
            steps=sorted({*self.steps, *new.steps}),
            metrics=list(dict.fromkeys(self.metrics + new.metrics)),
            probes=list(dict.fromkeys(self.probes + new.probes)),
            identities={k: overlaid(old, new.identities[k]) for k, old in self.identities.items()},
            numbers={k: overlaid(old, new.numbers[k]) for k, old in self.numbers.items()},
        )
        return joined, rows
