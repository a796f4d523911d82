"""Run a sweep, or open a stored one."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from optgrad.sweeps.execution import hosts
from optgrad.sweeps.execution.engine import Engine
from optgrad.sweeps.execution.models import trained_models
from optgrad.sweeps.execution.rounds import train_rounds
from optgrad.sweeps.planning import diagnosis, planner
from optgrad.sweeps.planning.interrupts import Interrupts
from optgrad.sweeps.planning.plan import Plan, blank_records
from optgrad.sweeps.planning.resuming import admitted
from optgrad.sweeps.records.store import Store, read
from optgrad.sweeps.result import Result
from optgrad.sweeps.spec.halving import Halving
from optgrad.sweeps.spec.probes import Probes
from optgrad.sweeps.spec.space import Space
from optgrad.sweeps.spec.task import Task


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
    rewrites: bool | Collection[str] = True,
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
        steps: The number of updates, unless the space has an axis of this name. A function's
            argument `total_steps`, if it has no default and is on no axis, gets its run's number.
        epochs: Instead of `steps`, how many times each training example is visited.
        seeds: The number of seeds. A seed fixes the initial weights, the batch order and the
            loss's keys, for all configurations alike.
        eval_every: Evaluate at step 0 and every so many steps. The last step always is.
        store: A directory to save to as the sweep goes. The same call resumes from it, and a
            call with more values or seeds computes only the new cells.
        prune: From `halving`, to stop poor configurations early.
        progress: Whether to show a progress bar.
        probes: Functions to record at every update, in a list or by name. Each receives what
            its arguments name (`params`, `grads`, `updates`, `state`, `loss`, `step`, `batch`), or
            else the parameters, and returns a scalar or a dict of scalars.
        chunk_size: The most runs to train side by side. By default it suits the hardware.
        rewrites: Whether to rewrite the traced code for speed, or the names of the passes that may.
            `og.plan` shows which apply.
    """
    planned = planner.plan(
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
        rewrites=rewrites,
    )
    return run(planned, store=store, progress=progress)


def run(
    plan: Plan, /, *, store: str | os.PathLike[str] | None = None, progress: bool = True
) -> Result:
    """Carry out what `og.plan` returned, without tracing it again. `sweep` is the two in turn."""
    if not isinstance(plan, Plan):
        raise TypeError(f"run takes what og.plan returns, but got {plan!r}.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(plan.jax_settings())
        interrupts = stack.enter_context(Interrupts(are_deferred=True))
        records, is_first = blank_records(plan), jax.process_index() == 0
        engine, writer = Engine(plan, records, interrupts, takes_snapshots=store is not None), None
        if store is not None:
            opened = Store(
                Path(store), records, plan.settings, functools.partial(admitted, plan, records)
            )
            stack.push(opened)
            for report in hosts.from_first(opened.open):
                records.add(report)
            if is_first:
                writer = opened
                # An interrupted engine leaves snapshots of the runs that were under way.
                stack.callback(lambda: opened.add(engine.reports()))
        stack.enter_context(engine)
        bar = tqdm(unit=" updates", unit_scale=True, disable=not (progress and is_first))
        train_rounds(plan, records, engine, writer, stack.enter_context(bar))
        if records.diverged.all():
            group = plan.groups[0]
            diagnosis.check_first_step(group, plan.tasks.task(plan.configs.values(group.rows[0])))
        return Result(records, plan.environment, functools.partial(trained_models, plan, records))


def load(store: str | os.PathLike[str]) -> Result:
    """Open a stored sweep, finished or not, without the code that made it.

    A damaged file is named in a warning, and its runs count as unfinished.
    """
    return Result(*read(Path(store)))
