"""What a store says about its sweep."""

import dataclasses
import functools
import hashlib
import json
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.records.blueprint import Blueprint
from optgrad.sweeps.records.memory import Outline
from optgrad.sweeps.spec.axis import Axis, Interval
from optgrad.sweeps.spec.configs import Configs
from optgrad.sweeps.spec.pruning import tuned_by

FORMAT_VERSION = 2
# What it means when each part of a configuration's identity differs.
PARTS = {
    "data": "the data has changed",
    "batch_size": "the task's batch size has changed",
    "init": "the task's initial parameters have changed",
    "loss": "the task's loss or metrics have changed",
    "held_out": "the task's loss or metrics have changed",
    "step": "the optimizer has changed, or a probe, or the task's loss in training mode",
    "start": "the runs in start_from have changed",
}
# The fields of a manifest that have an entry for each row, besides `identities` and `numbers`.
COLUMNS = ("lengths", "cut_at", "examples", "state_since", "blueprint_of", "replaced_by")


def checksum(value: Any) -> str:
    """The SHA-256 of a value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class StoreError(ValueError):
    """A store cannot be used as asked. Nothing in it has been changed."""


@dataclasses.dataclass
class Manifest:
    """The description of a stored sweep. Its table of configurations only ever grows.

    Attributes:
        settings: The arguments that must be the same for a sweep to add to this one.
        identities: For each part of `PARTS`, each row's digest.
        cut_at: For each row, the step at which the latest call pruned it, or 0.
        numbers: For each axis, the number that each row's label stands for, or None.
        examples: As in `Outline`.
        state_since: For each row, the step at which its optimizer's state began.
        blueprint_of: For each row, its place among the `blueprints`.
        replaced_by: For each row, which edit of its optimizer replaced it, or 0 if it is current.
        name: Tells this store's files from those of others. Version 1 has none.
        revision: How many times the manifest has been written.
    """

    configs: Configs
    seeds: list[int]
    lengths: list[int]
    steps: list[int]
    metrics: list[str]
    probes: dict[str, list[int]]
    settings: dict[str, Any]
    identities: dict[str, list[str]]
    environment: dict[str, str]
    cut_at: list[int]
    numbers: dict[str, list[float | None]]
    examples: list[Any]
    state_since: list[int]
    blueprints: list[Blueprint]
    blueprint_of: list[int]
    replaced_by: list[int]
    name: str | None
    revision: int = 0

    def blueprint(self, row: int) -> Blueprint:
        return self.blueprints[self.blueprint_of[row]]

    def identity(self, row: int) -> tuple[Any, ...]:
        """What is the same for two rows only if their runs are."""
        return self.lengths[row], *(self.identities[part][row] for part in PARTS)

    def take(self, rows: NDArray[np.intp]) -> Self:
        """The manifest of some of the rows."""

        def some(columns: dict[str, list[Any]]) -> dict[str, Any]:
            return {name: [column[row] for row in rows] for name, column in columns.items()}

        return dataclasses.replace(
            self,
            configs=self.configs.take(rows),
            identities=some(self.identities),
            numbers=some(self.numbers),
            **some({name: getattr(self, name) for name in COLUMNS}),
        )

    @functools.cached_property
    def stamps(self) -> NDArray[np.uint64]:
        """For each row, a number that marks its results as this store's, and as that row's."""
        rows = zip(*(self.identities[part] for part in PARTS), strict=True)
        texts = (f"{self.name}{row}".encode() for row in rows)
        return np.frombuffer(b"".join(hashlib.sha256(x).digest()[:8] for x in texts), "<u8")

    def to_json(self) -> dict[str, Any]:
        searched = self.configs.searched
        configs = {
            "labels": {name: list(axis.labels) for name, axis in self.configs.axes.items()},
            "codes": {name: codes.tolist() for name, codes in self.configs.codes.items()},
            "is_grid": self.configs.is_grid,
            "crossed": list(self.configs.crossed),
            "searched": searched and [[*x[:2], *dataclasses.astuple(x[2])] for x in searched],
        }
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        blueprints = list(map(dataclasses.asdict, self.blueprints))
        return fields | {"configs": configs, "blueprints": blueprints}

    @classmethod
    def from_json(cls, fields: dict[str, Any], version: int) -> Self:
        fields = _from_version_1(fields) if version == 1 else fields
        table, searched = fields["configs"], fields["configs"]["searched"]
        configs = Configs(
            {name: Axis(tuple(labels), tuple(labels)) for name, labels in table["labels"].items()},
            {name: np.array(codes, np.intp) for name, codes in table["codes"].items()},
            len(fields["lengths"]),
            table["is_grid"],
            tuple(table["crossed"]),
            None if searched is None else tuple((a, b, Interval(*x)) for a, b, *x in searched),
        )
        blueprints = list(map(Blueprint.from_json, fields["blueprints"]))
        fields = fields | {"configs": configs, "blueprints": blueprints}
        return cls(**fields)

    @property
    def outline(self) -> Outline:
        sizes = [each.state_bytes for each in self.blueprints]
        return Outline(
            self.configs,
            self.seeds,
            np.array(self.lengths),
            np.array(self.steps),
            self.metrics,
            self.environment["float"],
            self.probes,
            self.settings["probe_every"],
            self.settings["eval_every"],
            self.settings["monitor"],
            self.settings["patience"],
            self.examples,
            [sizes[place] for place in self.blueprint_of] if sizes else None,
            tuned_by(self.settings["prune"]),
        )


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    rows = len(fields["lengths"])
    return fields | {
        "configs": fields["configs"] | {"crossed": [], "searched": None},
        "seeds": list(range(fields["seeds"])),
        "probes": {name: [] for name in fields["probes"]},
        "settings": fields["settings"] | {"probe_every": 1, "monitor": None, "patience": None},
        # Its digests are of groups, and its stores are only read.
        "identities": {},
        "numbers": {},
        "examples": [[]] * rows,
        "state_since": [0] * rows,
        "blueprints": [],
        "blueprint_of": [0] * rows,
        "replaced_by": [0] * rows,
        "name": None,
    }
