"""Train finished runs again, for checkpoints that were not kept."""

from collections.abc import Iterable, Iterator

import numpy as np

from optgrad.sweeps.execution.engine import Engine, Round
from optgrad.sweeps.planning.interrupts import Interrupts
from optgrad.sweeps.planning.plan import Plan, blank_records
from optgrad.sweeps.records.checkpoints import Cell
from optgrad.sweeps.records.report import Kind, Report


def trained_again(plan: Plan, cells: Iterable[Cell], kinds: Iterable[Kind]) -> Iterator[Report]:
    """The final reports of some runs, with these kinds of checkpoint."""
    records = blank_records(plan)
    wanted = np.zeros_like(records.diverged)
    wanted[*np.transpose(list(cells))] = True
    with (
        plan.jax_settings(),
        Interrupts(are_deferred=True) as interrupts,
        Engine(plan, records, interrupts) as engine,
    ):
        for reports in engine.train(Round(wanted, stop=-1, kinds=frozenset(kinds))):
            yield from reports
