"""What a store says about its sweep."""

import dataclasses
import functools
import hashlib
import json
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.spec.axis import Axis
from optgrad.sweeps.spec.configs import Configs

FORMAT_VERSION = 2
# What it means when each part of a configuration's identity differs.
PARTS = {
    "data": "the data has changed",
    "batch_size": "the task's batch size has changed",
    "init": "the task's initial parameters have changed",
    "loss": "the task's loss or metrics have changed",
    "step": "the optimizer has changed, or a probe, or the task's loss in training mode",
}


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
            "crossed": list(self.configs.crossed),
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
            tuple(table.get("crossed", ())),
        )
        return cls(configs, **{name: value for name, value in fields.items() if name != "configs"})

    def blank_records(self) -> Records:
        arrays, names = (np.array(self.lengths), np.array(self.steps)), (self.metrics, self.probes)
        return Records(self.configs, self.seeds, *arrays, names, self.environment["float"])
