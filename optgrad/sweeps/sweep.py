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
from optgrad.sweeps.execution.keeping import Keeping
from optgrad.sweeps.execution.retraining import trained_again
from optgrad.sweeps.execution.rounds import train_rounds
from optgrad.sweeps.planning import diagnosis, planner
from optgrad.sweeps.planning.describing import manifest_of
from optgrad.sweeps.planning.interrupts import Interrupts
from optgrad.sweeps.planning.plan import Plan, blank_records
from optgrad.sweeps.planning.resuming import admitted
from optgrad.sweeps.records.checkpoints import Checkpoints, read
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.records.store import Store
from optgrad.sweeps.result import Result
from optgrad.sweeps.spec.probes import Probes
from optgrad.sweeps.spec.pruning import Halving
from optgrad.sweeps.spec.settings import Keep
from optgrad.sweeps.spec.space import Space
from optgrad.sweeps.spec.task import Task


def sweep(
    task: Task | Callable[..., Task],
    optimizer: Any,
    space: Space | Mapping[Any, Space],
    *,
    steps: int | None = None,
    epochs: int | None = None,
    seeds: int | Iterable[int] = 1,
    eval_every: int | None = None,
    store: str | os.PathLike[str] | None = None,
    keep: str = "winners",
    prune: Halving | None = None,
    patience: int | None = None,
    monitor: str | None = None,
    start_from: Result | str | os.PathLike[str] | None = None,
    fresh_state: bool = False,
    progress: bool = True,
    probes: Probes | Iterable[Callable[..., Any]] = (),
    probe_every: int = 1,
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
        seeds: The number of seeds, or a list of them. A seed fixes the initial weights, the batch
            order and the loss's keys, for all configurations alike.
        eval_every: Evaluate at step 0 and every so many steps. The last step always is.
        store: A directory to save to as the sweep goes. The same call resumes from it, and a
            call with more values or seeds computes only the new cells.
        keep: The checkpoints that the store gets: each optimizer's "winners", the "weights" of
            all runs, their optimizers' "states" too, or "nothing". Without a store, "weights" and
            "states" stay in memory whatever their size.
        prune: From `halving`, to stop poor configurations early.
        patience: Stop a run after so many evaluations in a row that do not improve on its best.
        monitor: The metric that says which evaluation is a run's best. By default the validation
            loss, or without that split the training loss.
        start_from: A result or a store. Each run carries on from the one there that has its seed
            and its values on the axes of both. `steps` or `epochs` is the new total.
        fresh_state: Whether those runs take only the weights, and start their optimizers anew.
        progress: Whether to show a progress bar.
        probes: Functions to record during training, in a list or by name. Each receives what its
            arguments name (`params`, `grads`, `updates`, `state`, `loss`, `step`, `batch`), or else
            the parameters, and returns a number, a small array, or a dict of those.
        probe_every: Record them at update 0 and every so many updates.
        chunk_size: The most runs to train side by side. By default it suits the hardware.
        rewrites: Whether to rewrite the traced code for speed, or the names of the passes that may.
            `og.plan` shows which apply.
    """
    keep = Keep(keep)
    planned = planner.plan(
        task,
        optimizer,
        space,
        steps=steps,
        epochs=epochs,
        seeds=seeds,
        eval_every=eval_every,
        probes=probes,
        probe_every=probe_every,
        prune=prune,
        patience=patience,
        monitor=monitor,
        start_from=start_from,
        fresh_state=fresh_state,
        chunk_size=chunk_size,
        rewrites=rewrites,
    )
    return run(planned, store=store, keep=keep, progress=progress)


def run(
    plan: Plan,
    /,
    *,
    store: str | os.PathLike[str] | None = None,
    keep: str = "winners",
    progress: bool = True,
) -> Result:
    """Carry out what `og.plan` returned, without tracing it again. `sweep` is the two in turn."""
    if not isinstance(plan, Plan):
        raise TypeError(f"run takes what og.plan returns, but got {plan!r}.")
    with progress_bar(progress) as bar:
        return carry_out(plan, blank_records(plan), store, Keep(keep), bar)


def progress_bar(is_wanted: bool, kind: type = tqdm, **options: Any) -> Any:
    is_shown = is_wanted and jax.process_index() == 0
    return kind(unit=" updates", unit_scale=True, disable=not is_shown, **options)


def carry_out(
    plan: Plan, records: Records, store: str | os.PathLike[str] | None, keep: Keep, bar: Any
) -> Result:
    """Train what the records and the store lack of a plan."""
    keeping = Keeping(plan, records, keep, has_store=store is not None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(plan.jax_settings())
        interrupts = stack.enter_context(Interrupts(are_deferred=True))
        engine = Engine(plan, records, interrupts, takes_snapshots=store is not None)
        if store is not None:
            admit = functools.partial(admitted, plan, records)
            opened = stack.enter_context(Store(Path(store), records, admit, keeping.worth_keeping))
            for report in hosts.from_first(opened.open):
                records.add(report)
            keeping.store = opened if jax.process_index() == 0 else None
            # An interrupted engine leaves snapshots of the runs that were under way.
            stack.callback(lambda: keeping.take_in(engine.reports()))
        had_results = bool(records.finished.any())
        with engine:
            train_rounds(plan, records, engine, keeping, bar)
        keeping.complete_store(had_results)
        if records.diverged.all() and not (group := plan.groups[0]).origin:
            diagnosis.check_first_step(group, plan.tasks.task(plan.configs.values(group.rows[0])))
    checkpoints = Checkpoints(
        records,
        functools.partial(manifest_of, plan, records),
        keeping.store.files if keeping.store else None,
        functools.partial(trained_again, plan),
    )
    return Result(checkpoints, plan.environment, plan)


def load(store: str | os.PathLike[str], *, replaced: bool = False) -> Result:
    """Open a stored sweep, finished or not, without the code that made it.

    A damaged file is named in a warning, and its runs count as unfinished.

    Args:
        store: Its directory.
        replaced: Whether to include the runs of optimizers as they were before an edit.
    """
    checkpoints = read(Path(store), replaced)
    return Result(checkpoints, checkpoints.manifest.environment)
