"""Make a plan. Whatever is wrong with a sweep's arguments shows up here, before any training."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import optax

from optgrad.sweeps.analysis.ranking import choose_metric
from optgrad.sweeps.planning import diagnosis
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
from optgrad.sweeps.records.memory import MARKS
from optgrad.sweeps.spec.arguments import taken_by
from optgrad.sweeps.spec.axis import make_axis
from optgrad.sweeps.spec.configs import Configs, tabulate
from optgrad.sweeps.spec.halving import Halving
from optgrad.sweeps.spec.lengths import asks_for_length, check_lengths, told_length
from optgrad.sweeps.spec.probes import Probes, named
from optgrad.sweeps.spec.settings import Settings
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


def _with_common_steps(groups: list[Group]) -> tuple[Group, ...]:
    """The groups in the order of their rows, each also evaluated wherever a shorter one stops."""
    stops = sorted({stop for group in groups for stop in group.stops})
    return tuple(
        dataclasses.replace(group, shorter_stops=tuple(s for s in stops if s < group.steps))
        for group in sorted(groups, key=lambda group: group.rows[0])
    )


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


def plan(
    task: Task | Callable[..., Task],
    optimizer: Any,
    space: Space | Mapping[Any, Space],
    *,
    steps: int | None = None,
    epochs: int | None = None,
    seeds: int = 1,
    eval_every: int | None = None,
    probes: Probes | Iterable[Callable[..., Any]] = (),
    prune: Halving | None = None,
    chunk_size: int | None = None,
    rewrites: bool | Collection[str] = True,
) -> Plan:
    """Check a sweep and show its groups and memory, without compiling or training anything.

    The arguments are those of `sweep`.
    """
    if not isinstance(prune, Halving | None):
        raise TypeError(f"prune must come from og.halving(), but is {prune!r}.")

    def optional(name: str, value: int | None) -> int | None:
        return None if value is None else whole_number(name, value)

    settings = Settings(
        optional("steps", steps),
        optional("epochs", epochs),
        whole_number("seeds", seeds),
        optional("eval_every", eval_every),
        named(probes),
        prune,
        optional("chunk_size", chunk_size),
    )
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
    least_runs = max(each.size for each in spaces.values()) * settings.seeds
    _check_fits(bytes_of_results(least_runs, settings.evaluations({steps or epochs or 0})))
    configs, hardware = tabulate(make_task, optimizers, spaces, axis), Hardware.detect(rewrites)
    # `learning_rate` is often both an axis and a probe.
    renamed = {f"probe_{k}" if k in configs.axes else k: v for k, v in settings.probes.items()}
    settings = settings._replace(probes=renamed)
    tasks, groups = TaskCache(make_task), []
    jax_config = {name: getattr(jax.config, name) for name in JAX_SETTINGS}
    with Interrupts(are_deferred=False) as interrupts:
        for group in find_groups(tasks, list(optimizers.values()), configs, settings, hardware):
            interrupts.check()
            if "batch_size" in configs.axes and not taken_by(make_task, ["batch_size"]):
                _check_batch_size_axis(configs, group)
            hardware = _fitted(hardware, group)
            with under(jax_config):
                diagnosis.check_infinities(group, tasks.task(configs.values(group.rows[0])))
            groups.append(group)
    planned = Plan(configs, settings, _with_common_steps(groups), hardware, tasks, jax_config)
    _check_fits(planned.result_bytes)
    others = [name for name in configs.axes if name != "optimizer"]
    names = [*RESERVED, *MARKS, *others, *planned.metrics, *planned.probes]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"The results would have two things called {name!r}. Rename one.")
    if prune:
        choose_metric(planned.metrics, prune.metric, prune.maximize)
    return planned
