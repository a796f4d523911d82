"""The trained models of a finished sweep."""

import jax
import numpy as np

from optgrad.sweeps.execution.engine import Engine, Round
from optgrad.sweeps.planning.interrupts import Interrupts
from optgrad.sweeps.planning.plan import Plan, blank_records
from optgrad.sweeps.planning.run import from_host
from optgrad.sweeps.records.memory import Records
from optgrad.transforms.leaves import Tree


def trained_models(plan: Plan, records: Records, row: int, seeds: list[int]) -> list[Tree]:
    """One configuration's final models for some seeds, trained again if they were not kept."""
    if records.diverged[row, seeds].any():
        raise ValueError(f"A run of {plan.configs.labels(row)} diverged, so it has no model.")
    if not records.finished[row, seeds].all():
        raise ValueError(f"{plan.configs.labels(row)} was not trained to the end: it was cut.")
    with plan.jax_settings():
        return _models(plan, records, row, seeds)


def _models(plan: Plan, records: Records, row: int, seeds: list[int]) -> list[Tree]:
    if not records.has_state[row, seeds].all():
        records, wanted = blank_records(plan), np.zeros_like(records.diverged)
        wanted[row, seeds] = True
        with (
            Interrupts(are_deferred=True) as interrupts,
            Engine(plan, records, interrupts) as engine,
        ):
            for reports in engine.train(Round(wanted, stop=-1, keeps_state=True)):
                for report in reports:
                    records.add(report)
    group = next(group for group in plan.groups if row in group.rows)
    stacked = records.state(np.full(len(seeds), row), np.array(seeds))
    shapes = group.run.init_model.outputs
    build = plan.tasks.builder(plan.configs.values(row)) if group.data.has_build else None

    def model(run: int) -> Tree:
        leaves = [from_host(leaf[run], like) for leaf, like in zip(stacked, shapes, strict=True)]
        tree = group.run.structure.unflatten(jax.device_put(leaves))
        return build(tree) if build else tree

    return [model(run) for run in range(len(seeds))]
