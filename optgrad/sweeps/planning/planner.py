"""Make a plan. Whatever is wrong with a sweep's arguments shows up here, before any training."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from optgrad.sweeps.analysis.ranking import choose_metric, direction, metric_name
from optgrad.sweeps.planning import diagnosis
from optgrad.sweeps.planning.branching import branched
from optgrad.sweeps.planning.group import Group
from optgrad.sweeps.planning.grouping import find_groups
from optgrad.sweeps.planning.hardware import Hardware, host_memory
from optgrad.sweeps.planning.interrupts import Interrupts
from optgrad.sweeps.planning.plan import (
    JAX_SETTINGS,
    Plan,
    bytes_at_work,
    bytes_of_results,
    in_units,
    under,
)
from optgrad.sweeps.planning.task_cache import TaskCache
from optgrad.sweeps.planning.trunk import Trunk
from optgrad.sweeps.records.checkpoints import HasCheckpoints, checkpoints_of
from optgrad.sweeps.records.memory import MARKS
from optgrad.sweeps.spec.arguments import taken_by
from optgrad.sweeps.spec.axis import make_axis
from optgrad.sweeps.spec.configs import Configs, tabulate
from optgrad.sweeps.spec.lengths import asks_for_length, check_lengths, told_length
from optgrad.sweeps.spec.probes import Probes, named, probe_dims
from optgrad.sweeps.spec.pruning import Halving
from optgrad.sweeps.spec.settings import Settings, Start, seeds_of
from optgrad.sweeps.spec.space import RESERVED, Space
from optgrad.sweeps.spec.task import SPLIT_NAMES, Task, whole_number


def _check_fits(result_bytes: int) -> None:
    # `Result.data` is a second copy.
    limit = host_memory() // 2
    if result_bytes > limit:
        raise ValueError(
            f"The results would take at least {in_units(result_bytes)}, and the limit is "
            f"{in_units(limit)}, half of this machine's memory. Raise eval_every, drop probes, or "
            "sweep fewer runs."
        )


def _fitted(hardware: Hardware, group: Group) -> Hardware:
    """The hardware with no more workers than have room, or an error if an evaluation has none."""
    room = hardware.memory - group.data.size
    for split, evaluation in group.run.evaluations.items():
        if evaluation.peak > room:
            raise ValueError(
                f"Evaluating {SPLIT_NAMES[split]} would take {in_units(evaluation.peak)} of "
                f"memory, and there is {in_units(hardware.memory)}. While its arrays are large, "
                "the loss or a metric does something that mixes the examples, or is not known to "
                "keep them apart. Reduce each example to a few numbers first, under jax.lax.map if "
                "need be, or use a smaller split."
            )
    # A CPU's workers share its memory, of which the rest of the program needs some.
    fitting = room // 2 // bytes_at_work(group, hardware) if hardware.is_cpu else hardware.workers
    return dataclasses.replace(hardware, workers=max(1, min(hardware.workers, fitting)))


def with_common_steps(groups: list[Group], trunk: Trunk | None) -> list[Group]:
    """The groups in the order of their rows, each also evaluated wherever a shorter one stops."""
    every, longest = groups[0].settings.eval_every, max(group.steps for group in groups)
    stops = [stop for group in groups for stop in group.stops]
    steps = np.union1d(np.arange(0, longest if every else 0, every or 1), stops)
    if trunk:
        is_ahead = steps > min(group.start.step for group in groups)
        steps = steps[is_ahead | np.isin(steps, trunk.checkpoints.records.steps)]
    return [
        dataclasses.replace(group, recorded=steps[steps <= group.steps])
        for group in sorted(groups, key=lambda group: group.rows[0])
    ]


def _check_batch_size_axis(configs: Configs, group: Group) -> None:
    """Refuse runs that would be labelled with a batch size that they do not have."""
    size = group.data.batch_size or group.data.examples
    for row in group.rows if size else ():
        labelled = configs.values(row).get("batch_size", size)
        if labelled not in (size, group.data.batch_size):
            raise ValueError(
                f"The axis 'batch_size' has {labelled}, but the task always trains on batches of "
                f"{size}. Make the task a function of batch_size, or rename the axis."
            )


def _as_factory(what: str, given: Any, kind: type) -> Callable[..., Any]:
    if isinstance(given, kind):
        return lambda: given
    if not callable(given):
        raise TypeError(
            f"{what} must be a {kind.__name__} or a function that makes one, but is {given!r}."
        )
    return given  # type: ignore[no-any-return]


def _spaces(space: Any, optimizers: Mapping[Any, Any]) -> dict[Any, Space]:
    is_each = isinstance(space, Mapping) and all(isinstance(s, Space) for s in space.values())
    if is_each and set(space) != set(optimizers):
        raise ValueError(
            f"A dict of spaces needs a dict of optimizers with the same keys, {list(space)}."
        )
    if not is_each and not isinstance(space, Space):
        raise TypeError(f"space must come from og.grid, og.random or og.sobol, but is {space!r}.")
    return dict(space) if is_each else dict.fromkeys(optimizers, space)


def _optional(name: str, value: int | None) -> int | None:
    return None if value is None else whole_number(name, value)


def _check_settings(settings: Settings, start_from: Any) -> None:
    if not isinstance(settings.prune, Halving | None):
        raise TypeError(f"prune must come from og.halving(), but is {settings.prune!r}.")
    if settings.patience and not settings.eval_every:
        raise ValueError("patience counts evaluations, so it needs eval_every.")
    if settings.monitor and settings.monitor.startswith("test_"):
        raise ValueError(f"monitor={settings.monitor!r} would choose by the test split.")
    if settings.fresh_state and start_from is None:
        raise ValueError("fresh_state=True needs start_from, whose weights it keeps.")


def _check_names(planned: Plan) -> None:
    """Refuse names that clash in the results, and metrics that are asked for and missing."""
    settings, others = planned.settings, [x for x in planned.configs.axes if x != "optimizer"]
    dimensions = [x for name, shape in planned.probes.items() for x in probe_dims(name, shape)]
    marks = [*MARKS, "stopped_at"] if settings.patience else MARKS
    names = [*RESERVED, *marks, *others, *planned.metrics, *planned.probes, *dimensions]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"The results would have two things called {name!r}. Rename one.")
    if settings.prune:
        choose_metric(planned.metrics, settings.prune.metric, settings.prune.maximize)
    for group in planned.groups if settings.monitor else ():
        if direction(name := metric_name(group.run.metrics, settings.monitor)) is None:
            raise ValueError(
                f"monitor={name!r} does not say whether higher is better. Give the metric a name "
                "with a word such as error or accuracy in it."
            )


def plan(
    task: Task | Callable[..., Task],
    optimizer: Any,
    space: Space | Mapping[Any, Space],
    *,
    steps: int | None = None,
    epochs: int | None = None,
    seeds: int | Iterable[int] = 1,
    eval_every: int | None = None,
    probes: Probes | Iterable[Callable[..., Any]] = (),
    probe_every: int = 1,
    prune: Halving | None = None,
    patience: int | None = None,
    monitor: str | None = None,
    start_from: HasCheckpoints | str | os.PathLike[str] | None = None,
    fresh_state: bool = False,
    chunk_size: int | None = None,
    rewrites: bool | Collection[str] = True,
) -> Plan:
    """Check a sweep and show its groups and memory, without compiling or training anything.

    The arguments are those of `sweep`. Only runs of `start_from` whose states were too large to
    keep are trained here, again.
    """
    settings = Settings(
        _optional("steps", steps),
        _optional("epochs", epochs),
        seeds_of(seeds),
        _optional("eval_every", eval_every),
        named(probes),
        whole_number("probe_every", probe_every),
        prune,
        _optional("patience", patience),
        monitor,
        bool(fresh_state),
        _optional("chunk_size", chunk_size),
    )
    _check_settings(settings, start_from)
    trunk = None if start_from is None else Trunk(checkpoints_of(start_from))
    make_task = _as_factory("task", task, Task)
    axis = make_axis("optimizer", list(optimizer)) if isinstance(optimizer, Mapping) else None
    optimizers = {
        name: _as_factory("optimizer", each, optax.GradientTransformation)
        for name, each in (optimizer if axis else {None: optimizer}).items()
    }
    spaces = _spaces(space, optimizers)
    check_lengths(spaces.values(), steps, epochs)
    is_on_an_axis = any("total_steps" in each.axes for each in spaces.values())
    # Under `epochs` the length follows from the task, which therefore cannot be told it.
    if asks_for_length(make_task) and not is_on_an_axis and epochs is None:
        make_task = told_length(make_task, settings.steps)
    # A first bound, since even the table of a vast space would not fit.
    least_runs = max(each.size for each in spaces.values()) * len(settings.seeds)
    _check_fits(bytes_of_results(least_runs, settings.evaluations({steps or epochs or 0})))
    inherited = trunk.axes(optimizers) if trunk else dict.fromkeys(optimizers, ())
    configs = tabulate(make_task, optimizers, spaces, axis, inherited)
    rows, hardware = np.arange(configs.size), Hardware.detect(rewrites)
    parents = trunk.parents(configs) if trunk else rows
    starts = trunk.starts(parents, settings) if trunk else {Start(): rows}
    # `learning_rate` is often both an axis and a probe.
    renamed = {f"probe_{k}" if k in configs.axes else k: v for k, v in settings.probes.items()}
    settings = settings._replace(probes=renamed)
    tasks, functions, groups = TaskCache(make_task), list(optimizers.values()), []
    jax_config = {name: getattr(jax.config, name) for name in JAX_SETTINGS}
    with Interrupts(are_deferred=False) as interrupts:
        for group in find_groups(tasks, functions, configs, settings, hardware, starts):
            interrupts.check()
            if "batch_size" in configs.axes and not taken_by(make_task, ["batch_size"]):
                _check_batch_size_axis(configs, group)
            hardware = _fitted(hardware, group)
            with under(jax_config):
                diagnosis.check_infinities(group, tasks.task(configs.values(group.rows[0])))
            groups.append(group)
    groups = with_common_steps(groups, trunk)
    by_label = dict(zip(axis.labels if axis else [None], functions, strict=True))
    planned = Plan(configs, settings, tuple(groups), hardware, tasks, by_label, jax_config)
    _check_fits(planned.result_bytes)
    _check_names(planned)
    if trunk:
        groups = [branched(x, trunk, parents, planned.environment["float"]) for x in groups]
    return dataclasses.replace(planned, groups=tuple(groups))
