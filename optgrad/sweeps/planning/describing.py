"""Describe a planned sweep, for a store or for a sweep that starts from it."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optgrad.sweeps.planning.group import Group
from optgrad.sweeps.planning.identity import identities, shared_settings
from optgrad.sweeps.planning.plan import Plan, by_row
from optgrad.sweeps.planning.run import Run
from optgrad.sweeps.records.blueprint import Blueprint, Leaf, skeleton
from optgrad.sweeps.records.manifest import PARTS, Manifest
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.spec.axis import Axis
from optgrad.sweeps.spec.configs import UNUSED, Configs


def number_in(value: Any) -> float | None:
    return value if type(value) in (int, float) else None


def _numbers(configs: Configs, name: str) -> list[float | None]:
    """Each row's value on an axis, or None where that is no number."""
    values = list(map(number_in, configs.axes[name].values))
    return [None if code == UNUSED else values[code] for code in configs.codes[name].tolist()]


def _built_skeleton(run: Run, build: Callable[[Any], Any]) -> Any:
    """The skeleton of what `build` returns, if that holds every parameter as it is."""
    found, met = [], set[int | None]()

    def trace(leaves: list[jax.Array]) -> None:
        places = {id(leaf): place for place, leaf in enumerate(leaves)}
        model = build(run.structure.unflatten(leaves))
        met.update(places.get(id(leaf)) for leaf in jax.tree.leaves(model))
        found.append(skeleton(model, lambda leaf: places.get(id(leaf))))

    # It may need real arrays.
    with contextlib.suppress(Exception):
        jax.eval_shape(trace, run.init_model.outputs)
    return found[0] if found and met >= set(run.trained.values()) else None


def blueprint_of(run: Run, build: Callable[[Any], Any] | None = None) -> Blueprint:
    carry = run.init_optimizer.outputs
    plain = skeleton(run.structure.unflatten(range(len(carry.model))), lambda place: place)
    paths = ["state" + path.removeprefix(".inner") for path in run.optimizer_paths]
    return Blueprint(
        (build and _built_skeleton(run, build)) or plain,
        tuple(map(Leaf.of, run.places, carry.model)),
        tuple(map(Leaf.of, paths, carry.optimizer)),
    )


def manifest_of(plan: Plan, records: Records) -> Manifest:
    """The manifest of a store that holds only this sweep."""
    configs = plan.configs
    digests = {part: np.full(configs.size, "", object) for part in PARTS}
    for group in plan.groups:
        own = identities(group, group.source, group.columns, len(group.rows))
        for part, column in (
            own | ({"start": group.origin.digests} if group.origin else {})
        ).items():
            digests[part][group.rows] = column

    def blueprint(group: Group) -> Blueprint:
        has_build, values = group.data.has_build, configs.values(group.rows[0])
        return blueprint_of(group.source, plan.tasks.builder(values) if has_build else None)

    labelled = {k: Axis(axis.labels, axis.labels) for k, axis in configs.axes.items()}
    with plan.jax_settings():
        blueprints = list(map(blueprint, plan.groups))
    return Manifest(
        dataclasses.replace(configs, axes=labelled),
        list(plan.settings.seeds),
        records.lengths.tolist(),
        records.steps.tolist(),
        plan.metrics,
        plan.probes,
        shared_settings(plan),
        {part: column.tolist() for part, column in digests.items()},
        plan.environment,
        records.cut_at.tolist(),
        {name: _numbers(configs, name) for name in configs.axes},
        by_row(plan, lambda group: group.examples),
        by_row(plan, lambda group: group.start.state_since),
        blueprints,
        by_row(plan, plan.groups.index),
        [0] * configs.size,
        uuid.uuid4().hex,
    )
