"""Plan further configurations of a study with the traces and the programs of a first plan."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.planning import planner
from optgrad.sweeps.planning.group import Group, Workload
from optgrad.sweeps.planning.plan import Plan
from optgrad.sweeps.planning.preparing import for_columns
from optgrad.sweeps.spec.configs import Configs, tabulate
from optgrad.sweeps.spec.settings import Settings
from optgrad.sweeps.spec.space import Space


def sized_for(pilot: Plan, round_size: int, runs: float) -> Plan:
    """The plan, with programs that suit each optimizer's rounds, and its runs in all."""
    settings, configs = pilot.settings, pilot.configs
    parts = configs.by_optimizer(np.arange(configs.size))

    def sized(group: Group) -> Group:
        share = len(group.rows) / next(len(rows) for rows in parts if group.rows[0] in rows)
        members, seeds = math.ceil(share * round_size), len(settings.seeds)
        examples, limit = group.data.examples, settings.chunk_size
        width = pilot.hardware.width(group.run, members, seeds, examples, limit)
        workload = Workload(*(x * share * runs / group.workload.runs for x in group.workload))
        return dataclasses.replace(group, width=width, workload=workload)

    return dataclasses.replace(pilot, groups=tuple(map(sized, pilot.groups)))


def _rows_like(group: Group, configs: Configs) -> NDArray[np.intp]:
    """The rows that have the group's compiled-in values."""
    is_like = np.ones(configs.size, bool)
    for name, label in group.static.items():
        is_like &= np.array([x == label for x in configs.axes[name].labels])[configs.codes[name]]
    return np.flatnonzero(is_like)


def _like(group: Group, rows: NDArray[np.intp], plan: Plan) -> Group:
    columns = {name: plan.configs.column(name, rows) for name in group.columns}
    settings, rewriter = plan.settings, plan.hardware.rewriter
    run = for_columns(group.general, columns, group.data, settings, rewriter)
    steps = settings.steps or group.steps
    return dataclasses.replace(
        group, rows=rows, columns=columns, run=run, steps=steps, settings=settings
    )


def _planned_afresh(pilot: Plan, spaces: Mapping[Any, Space], settings: Settings) -> Plan:
    has_labels = "optimizer" in pilot.configs.axes
    arguments = (pilot.optimizers, spaces) if has_labels else (pilot.optimizers[None], spaces[None])
    options = {
        name: getattr(settings, name) for name in ("steps", "seeds", "eval_every", "chunk_size")
    }
    plan = planner.plan(pilot.tasks.make_task, *arguments, **options)
    groups = tuple(dataclasses.replace(group, settings=settings) for group in plan.groups)
    return dataclasses.replace(plan, settings=settings, groups=groups)


def replanned(pilot: Plan, spaces: Mapping[Any, Space], **changes: Any) -> Plan:
    """A plan for other values within the pilot's ranges, and with some settings changed.

    The pilot has shown which axes can be traced over those ranges, so as a rule nothing is traced
    or compiled again. `steps` may change only if no function is told it.
    """
    settings, axis = pilot.settings._replace(**changes), pilot.configs.axes.get("optimizer")
    inherited = dict.fromkeys(spaces, ())
    configs = tabulate(pilot.tasks.make_task, pilot.optimizers, spaces, axis, inherited)
    plan = dataclasses.replace(pilot, configs=configs, settings=settings)
    parts = [(group, _rows_like(group, configs)) for group in pilot.groups]
    with pilot.jax_settings():
        # A row has no group if a value of it is compiled in, and two if its values decide that.
        if sorted(row for _, rows in parts for row in rows) == list(range(configs.size)):
            groups = [_like(group, rows, plan) for group, rows in parts if len(rows)]
        else:
            plan = _planned_afresh(pilot, spaces, settings)
            groups = list(plan.groups)
    return dataclasses.replace(plan, groups=tuple(planner.with_common_steps(groups, None)))


def with_seeds(plan: Plan, seeds: list[int]) -> Plan:
    """The same plan, with other seeds and no pruning."""
    settings = plan.settings._replace(seeds=seeds, prune=None)
    with plan.jax_settings():
        for group in plan.groups if len(plan.settings.seeds) == 1 else ():
            plan.tasks.tracer(plan.configs.values(group.rows[0]), {}).check_init_is_seeded()
    change = functools.partial(dataclasses.replace, settings=settings)
    return change(plan, groups=tuple(map(change, plan.groups)))
