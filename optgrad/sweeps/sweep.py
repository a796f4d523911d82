"""Run a sweep, or open a stored one."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from optgrad.sweeps import diagnosis, hosts
from optgrad.sweeps.engine import Engine, Round, state_fits
from optgrad.sweeps.halving import Halving
from optgrad.sweeps.interrupts import Interrupts
from optgrad.sweeps.manifest import blank_records, environment
from optgrad.sweeps.plan import Plan, plan
from optgrad.sweeps.probes import Probes
from optgrad.sweeps.ranking import choose_metric, ranked
from optgrad.sweeps.records import Records
from optgrad.sweeps.result import Result
from optgrad.sweeps.space import Space
from optgrad.sweeps.store import Store, read
from optgrad.sweeps.task import Task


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


def _train(made: Plan, records: Records, engine: Engine, store: Store | None, bar: Any) -> None:
    prune = made.settings.prune
    stops = np.zeros((made.configs.size, len(made.groups[0].stops)), int)
    for group in made.groups:
        stops[group.rows] = group.stops
    alive = np.ones(made.configs.size, bool)
    for stop, until in enumerate(stops.T):
        is_last = stop == stops.shape[1] - 1
        wanted = alive[:, None] & (records.reached < until[:, None])
        own = hosts.own_share(made, wanted)
        remaining = until[:, None] - np.where(records.has_state, records.reached, 0)
        bar.reset(int(remaining[own].sum()))
        if prune:
            bar.set_description(f"round {stop + 1} of {stops.shape[1]}")
        for reports in hosts.shared(
            engine.train(Round(own, stop, state_fits(made, alive, is_last)))
        ):
            for report in reports:
                records.add(report)
            if store:
                store.add(reports)
            bar.update(engine.updates_done())
        if prune and not is_last:
            kept = _survivors(records, alive, until, prune)
            records.cut(alive & ~kept, until)
            alive = kept
            if store:
                store.save_cuts()


def sweep(
    task: Task | Callable[..., Task],
    optimizer: Any,
    space: Space | Mapping[Any, Space],
    *,
    steps: int | None = None,
    epochs: int | None = None,
    seeds: int = 1,
    eval_every: int | None = None,
    store: str | os.PathLike[str] | None = None,
    prune: Halving | None = None,
    progress: bool = True,
    probes: Probes | Iterable[Callable[..., Any]] = (),
    chunk_size: int | None = None,
) -> Result:
    """Train every configuration of a space with every seed.

    Axes go to the task's and the optimizer's functions by argument name. Numeric axes are traced
    where that gives what their plain values do, so a whole grid is one compilation. The rest are
    compiled once for each value.

    Args:
        task: A `Task`, or a function from hyperparameters to one.
        optimizer: A function from hyperparameters to any Optax transformation. A dict of them
            adds an `optimizer` axis.
        space: From `grid`, `random` or `sobol`, or a dict with one for each optimizer.
        steps: The number of updates.
        epochs: Instead of `steps`, how many times each training example is visited.
        seeds: The number of seeds. A seed fixes the initial weights, the batch order and the
            loss's keys, for all configurations alike.
        eval_every: Evaluate at step 0 and every so many steps. The last step always is.
        store: A directory to save to as the sweep goes. The same call resumes from it, and a
            call with more values or seeds computes only the new cells.
        prune: From `halving`, to stop poor configurations early.
        progress: Whether to show a progress bar.
        probes: Functions to record at every update, in a list or by name. Each receives what
            its arguments name (`params`, `grads`, `updates`, `state`, `loss`), or else the
            parameters, and returns a scalar or a dict of scalars.
        chunk_size: The most runs to train side by side. By default it suits the hardware.
    """
    made = plan(
        task,
        optimizer,
        space,
        steps=steps,
        epochs=epochs,
        seeds=seeds,
        eval_every=eval_every,
        probes=probes,
        prune=prune,
        chunk_size=chunk_size,
    )
    return run(made, store=store, progress=progress)


def run(
    made: Plan, /, *, store: str | os.PathLike[str] | None = None, progress: bool = True
) -> Result:
    """Carry out what `plan` returned, without tracing it again. `sweep` is the two in turn."""
    if not isinstance(made, Plan):
        raise TypeError(f"run takes what og.plan returns, but got {made!r}.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(made.jax_settings())
        interrupts = stack.enter_context(Interrupts(are_deferred=True))
        records, is_first = blank_records(made), jax.process_index() == 0
        engine, writer = Engine(made, records, interrupts, takes_snapshots=store is not None), None
        if store is not None:
            opened = Store(Path(store), made, records)
            stack.push(opened)
            for report in hosts.from_first(opened.open):
                records.add(report)
            if is_first:
                writer = opened
                # An interrupted engine leaves snapshots of the runs that were under way.
                stack.callback(lambda: opened.add(engine.reports()))
        stack.enter_context(engine)
        bar = tqdm(unit=" updates", unit_scale=True, disable=not (progress and is_first))
        _train(made, records, engine, writer, stack.enter_context(bar))
        if records.diverged.all():
            group = made.groups[0]
            diagnosis.check_first_step(group, made.tasks.task(made.configs.values(group.rows[0])))
        return Result(records, environment(made), made)


def load(store: str | os.PathLike[str]) -> Result:
    """Open a stored sweep, finished or not, without the code that made it.

    A damaged file is named in a warning, and its runs count as unfinished.
    """
    return Result(*read(Path(store)))
