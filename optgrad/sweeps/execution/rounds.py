"""Train a sweep round by round, with a cut between rounds if it is pruned."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.analysis.ranking import choose_metric, mean_over_seeds, ranked
from optgrad.sweeps.execution import hosts
from optgrad.sweeps.execution.engine import Engine, Round
from optgrad.sweeps.execution.keeping import Keeping
from optgrad.sweeps.planning.plan import Plan, by_row
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.spec.pruning import Cutoff, Halving


def _survivors(
    records: Records, alive: NDArray[np.bool_], steps: NDArray[np.int64], prune: Halving | Cutoff
) -> NDArray[np.bool_]:
    """The configurations that go on, of those that are still alive, judged at `steps`."""
    metric, sign = choose_metric(records.metrics, prune.metric, prune.maximize)
    scores, kept = sign * records.at(metric, steps), np.zeros_like(alive)
    failed_by_then = records.diverged & (records.diverged_at <= steps[:, None])
    has_failed = np.asarray(failed_by_then.any(axis=1))
    if isinstance(prune, Cutoff):
        return np.asarray(alive & ~has_failed & ~(mean_over_seeds(scores) > prune.limits))
    for rows in records.configs.by_optimizer(np.flatnonzero(alive)):
        order, quota = ranked(scores, rows), math.ceil(len(rows) / prune.factor)
        kept[order[:quota]] = True
        # Where the scores cannot fill the places, or are all alike, there is no ground for a cut.
        if len(order) < quota or (len(order) > 1 and (scores[order] == scores[order[0]]).all()):
            kept[rows[~has_failed[rows]]] = True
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
