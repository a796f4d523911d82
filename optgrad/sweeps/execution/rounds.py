"""Train a sweep round by round, with a cut between rounds if it is pruned."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.analysis.ranking import choose_metric, ranked
from optgrad.sweeps.execution import hosts
from optgrad.sweeps.execution.engine import Engine, Round
from optgrad.sweeps.execution.keeping import Keeping
from optgrad.sweeps.planning.plan import Plan, by_row
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.spec.halving import Halving


def _survivors(
    records: Records, alive: NDArray[np.bool_], steps: NDArray[np.int64], prune: Halving
) -> NDArray[np.bool_]:
    """The best of each optimizer's configurations that are still alive, judged at `steps`."""
    metric, sign = choose_metric(records.metrics, prune.metric, prune.maximize)
    scores, kept = sign * records.at(metric, steps), np.zeros_like(alive)
    for rows in records.configs.by_optimizer(np.flatnonzero(alive)):
        order, quota = ranked(scores, rows), math.ceil(len(rows) / prune.factor)
        kept[order[:quota]] = True
        # Where the scores cannot fill the places, or are all alike, there is no ground for a cut.
        if len(order) < quota or (len(order) > 1 and (scores[order] == scores[order[0]]).all()):
            has_failed = records.diverged[rows] & (records.diverged_at[rows] <= steps[rows, None])
            kept[rows[~has_failed.any(axis=1)]] = True
    return kept


def train_rounds(plan: Plan, records: Records, engine: Engine, keeping: Keeping, bar: Any) -> None:
    """Fill the records, saving to the store and reporting to the progress bar on the way."""
    prune, stops = plan.settings.prune, np.array(by_row(plan, lambda group: group.stops))
    starts = np.array(by_row(plan, lambda group: group.start.step))[:, None]
    alive = np.ones(plan.configs.size, bool)
    for stop, until in enumerate(stops.T):
        is_last = stop == stops.shape[1] - 1
        wanted = alive[:, None] & (records.reached < until[:, None])
        own = hosts.own_share(plan, wanted)
        remaining = until[:, None] - np.where(records.has_state, records.reached, starts)
        bar.reset(int(remaining[own].sum()))
        if prune:
            bar.set_description(f"round {stop + 1} of {stops.shape[1]}")
        job = Round(own, stop, keeping.begin_round(alive, is_last))
        for reports in hosts.shared(engine.train(job)):
            keeping.take_in(reports)
            bar.update(engine.updates_done())
        if prune and not is_last:
            kept = _survivors(records, alive, until, prune)
            records.cut(alive & ~kept, until)
            alive = kept
            if keeping.store:
                keeping.store.save_cuts()
