"""What a store says about its sweep, and whether another sweep may add to it."""

import dataclasses
import hashlib
import importlib.metadata
import json
import re
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optgrad.jaxprs import digest
from optgrad.sweeps.configs import Configs, describe, merge
from optgrad.sweeps.grouping import Group
from optgrad.sweeps.plan import Plan
from optgrad.sweeps.records import Records
from optgrad.sweeps.run import Traced
from optgrad.sweeps.space import Axis

FORMAT_VERSION = 1

_PARTS = {
    "data": "the data has changed",
    "batch_size": "the task's batch size has changed",
    "init": "the task's initial parameters have changed",
    "loss": "the task's loss or metrics have changed",
    "step": "the optimizer has changed, or a probe, or the task's loss in training mode",
}


class StoreError(ValueError):
    """A store cannot be used as asked. Nothing in it has been changed."""


def checksum(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _code_digest(*functions: Traced) -> str:
    # Addresses appear in the names of opaque objects, and differ from process to process.
    texts = [re.sub(r" at 0x[0-9a-f]+", "", repr(each.fingerprint)) for each in functions]
    return checksum([texts, [digest(const) for each in functions for const in each.closed.consts]])


def _identity(group: Group, data_digests: dict[int, str]) -> dict[str, Any]:
    """Digests of all that decides a run's results, given its traced numbers and its seed."""
    run, arrays = group.run, jax.tree.leaves(group.task.splits)
    data_digests |= {id(x): digest(x) for x in arrays if id(x) not in data_digests}
    return {
        "data": checksum([data_digests[id(array)] for array in arrays]),
        "batch_size": group.task.batch_size,
        "init": _code_digest(run.init_model),
        "loss": _code_digest(*(block.evaluate for block in run.blocks)),
        "step": _code_digest(run.init_optimizer, run.step),
    }


def environment(plan: Plan) -> dict[str, str]:
    """The library versions, device and precision that a sweep runs with."""
    libraries = "optgrad", "jax", "jaxlib", "optax", "numpy"
    versions = {name: importlib.metadata.version(name) for name in libraries}
    return versions | {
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


@dataclasses.dataclass
class Manifest:
    """The description of a stored sweep. Its table of configurations only ever grows.

    Attributes:
        settings: The arguments that must be the same for a sweep to add to this one.
        identities: Digests of each group's code and data, by the group's compiled-in labels.
        cut_at: For each row, the step at which the latest call pruned it, or 0.
    """

    configs: Configs
    seeds: int
    lengths: list[int]
    steps: list[int]
    metrics: list[str]
    probes: list[str]
    settings: dict[str, Any]
    identities: dict[str, dict[str, Any]]
    environment: dict[str, str]
    cut_at: list[int]

    @classmethod
    def of(cls, plan: Plan, records: Records) -> Self:
        settings, digests = plan.settings, dict[int, str]()
        labelled = {k: Axis(axis.labels, axis.labels) for k, axis in plan.configs.axes.items()}
        return cls(
            dataclasses.replace(plan.configs, axes=labelled),
            settings.seeds,
            records.lengths.tolist(),
            records.steps.tolist(),
            plan.metrics,
            plan.probes,
            {
                "axes": sorted(plan.configs.axes),
                "steps": settings.steps,
                "epochs": settings.epochs,
                "eval_every": settings.eval_every,
                "prune": settings.prune and dataclasses.asdict(settings.prune),
                "probes": sorted(settings.probes),
            },
            {_key(group): _identity(group, digests) for group in plan.groups},
            environment(plan),
            records.cut_at.tolist(),
        )

    def to_json(self) -> dict[str, Any]:
        configs = {
            "labels": {name: list(axis.labels) for name, axis in self.configs.axes.items()},
            "codes": {name: codes.tolist() for name, codes in self.configs.codes.items()},
            "is_grid": self.configs.is_grid,
        }
        return vars(self) | {"configs": configs}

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

    def _objection(self, new: Self, plan: Plan, rows: NDArray[np.intp]) -> str | None:
        for name, value in new.settings.items():
            if value != self.settings[name]:
                return f"{name} was {self.settings[name]} and is now {value}"
        if not self.identities.keys() & new.identities.keys():
            return "it has no optimizer or compiled-in value in common to check the code against"
        for group in plan.groups:
            where = f" (for {describe(group.static)})" if group.static else ""
            stored = self.identities.get(_key(group))
            if stored is None and (rows[group.rows] < self.configs.size).any():
                return f"its axes are now traced differently{where}"
            for part, reason in _PARTS.items():
                if stored and stored[part] != new.identities[_key(group)][part]:
                    return reason + where
        return None

    def extended(self, new: Self, plan: Plan) -> tuple[Self, NDArray[np.intp]]:
        """This manifest with the new sweep's cells added, and the rows that the new ones have."""
        configs, (_, rows) = merge([self.configs, new.configs])
        if objection := self._objection(new, plan, rows):
            differences = [
                f" It was made with {name} {value}, not {new.environment[name]}, which may be why."
                for name, value in self.environment.items()
                if value != new.environment[name]
            ]
            raise StoreError(f"{objection}.{''.join(differences)}")
        lengths = np.zeros(configs.size, np.int64)
        lengths[: self.configs.size], lengths[rows] = self.lengths, new.lengths
        cut_at = np.pad(self.cut_at, (0, configs.size - self.configs.size))
        cut_at[rows] = 0
        joined = dataclasses.replace(
            self,
            configs=configs,
            seeds=max(self.seeds, new.seeds),
            lengths=lengths.tolist(),
            cut_at=cut_at.tolist(),
            steps=sorted({*self.steps, *new.steps}),
            metrics=list(dict.fromkeys(self.metrics + new.metrics)),
            probes=list(dict.fromkeys(self.probes + new.probes)),
            identities=self.identities | new.identities,
        )
        return joined, rows


def _key(group: Group) -> str:
    # 1 and 1.0 are one label.
    labels = {k: float(v) if type(v) is int else v for k, v in group.static.items()}
    return json.dumps(labels, sort_keys=True)
