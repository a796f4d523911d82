"""What a sweep will do. Whatever is wrong with its arguments shows up here, before any training."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from tqdm import tqdm

from optgrad.sweeps import diagnosis
from optgrad.sweeps.configs import Configs, describe, tabulate, taken_by
from optgrad.sweeps.group import Group
from optgrad.sweeps.grouping import find_groups
from optgrad.sweeps.halving import Halving
from optgrad.sweeps.hardware import Hardware, host_memory
from optgrad.sweeps.interrupts import Interrupts
from optgrad.sweeps.probes import Probes, named
from optgrad.sweeps.ranking import choose_metric
from optgrad.sweeps.records import MARKS
from optgrad.sweeps.settings import Settings
from optgrad.sweeps.space import RESERVED, Space, make_axis
from optgrad.sweeps.task import SPLIT_NAMES, Task, whole_number
from optgrad.sweeps.task_cache import TaskCache

# Besides its metrics, a run costs its marks and its row in the table of configurations.
_BYTES_PER_RUN = 128
_SHOWN_GROUPS = 12
# The settings of JAX that change a run's numbers, and that a plan is carried out under.
_JAX_SETTINGS = {
    "jax_enable_x64": jax.enable_x64,
    "jax_threefry_partitionable": jax.threefry_partitionable,
    "jax_default_prng_impl": jax.default_prng_impl,
    "jax_default_matmul_precision": jax.default_matmul_precision,
}


def _size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


@contextlib.contextmanager
def _under(jax_config: Mapping[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in jax_config.items():
            stack.enter_context(_JAX_SETTINGS[name](value))
        # Each run trains on one device, whatever mesh the caller has set.
        stack.enter_context(jax.set_mesh(None))
        stack.enter_context(jax.disable_jit(False))
        yield


def _working_bytes(group: Group, hardware: Hardware) -> int:
    run, runs = group.run, group.width.runs
    evaluating = (min(hardware.runs_that_fit(x), runs) * x.peak for x in run.evaluations.values())
    return runs * run.state_bytes + max(runs * max(run.step.peak, run.init_model.peak), *evaluating)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The groups that a sweep will compile, and the memory that it needs. Print it to see them."""

    configs: Configs
    settings: Settings
    groups: tuple[Group, ...]
    hardware: Hardware
    tasks: TaskCache
    jax_config: Mapping[str, Any]

    def jax_settings(self) -> contextlib.AbstractContextManager[None]:
        """A context with the settings that JAX had when the plan was made."""
        return _under(self.jax_config)

    @property
    def runs(self) -> int:
        return self.configs.size * self.settings.seeds

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for group in self.groups for name in group.run.metrics))

    @property
    def probes(self) -> list[str]:
        return list(dict.fromkeys(name for group in self.groups for name in group.run.probes))

    @property
    def result_bytes(self) -> int:
        """The host memory that the results will take."""
        lengths = {group.steps for group in self.groups}
        values = len(self.metrics) * self.settings.evaluations(lengths)
        return _result_bytes(self.runs, values + len(self.probes) * max(lengths))

    @property
    def working_bytes(self) -> int:
        """The memory that one worker needs for its chunk's states, steps and evaluations."""
        return max(_working_bytes(group, self.hardware) for group in self.groups)

    def __repr__(self) -> str:
        devices = self.hardware.devices
        lines = [
            f"{self.runs:,} runs ({self.configs.size:,} configurations × {self.settings.seeds} "
            f"seeds) in {len(self.groups)} group(s), on {len(devices)} {devices[0].platform} "
            f"device(s) with {self.hardware.workers} worker(s)"
        ]
        for group in self.groups[:_SHOWN_GROUPS]:
            traced = ", ".join(group.columns) or "nothing"
            lines.append(
                f"  compiled for {describe(group.static) or 'all'}: traces {traced}; "
                f"{len(group.rows) * self.settings.seeds:,} runs of {group.steps:,} steps, "
                f"{group.width.runs} at a time"
            )
        if len(self.groups) > _SHOWN_GROUPS:
            lines.append(f"  and {len(self.groups) - _SHOWN_GROUPS} more groups")
        reasons = {name: why for group in self.groups for name, why in group.reasons.items()}
        lines += [f"{name} could not be traced: {why}" for name, why in reasons.items()]
        lines.append(
            f"memory: up to {_size(self.working_bytes)} per worker, "
            f"{_size(self.result_bytes)} for the results"
        )
        return "\n".join(lines)


def _result_bytes(runs: int, values_per_run: int) -> int:
    return runs * (_BYTES_PER_RUN + values_per_run * int(jnp.result_type(float).itemsize))


def _check_fits(result_bytes: int) -> None:
    # `Result.data` is a second copy.
    limit = host_memory() // 2
    if result_bytes > limit:
        raise ValueError(
            f"The results would take at least {_size(result_bytes)}, and the limit is "
            f"{_size(limit)}, half of this machine's memory. Raise eval_every, drop probes, or "
            "sweep fewer runs."
        )


def _fitted(hardware: Hardware, group: Group) -> Hardware:
    """The hardware with no more workers than have room, or an error if an evaluation has none."""
    room = hardware.memory - group.data.size
    for split, evaluation in group.run.evaluations.items():
        if evaluation.peak > room:
            raise ValueError(
                f"Evaluating {SPLIT_NAMES[split]} would take {_size(evaluation.peak)} of memory, "
                f"and there is {_size(hardware.memory)}. While its arrays are large, the loss or a "
                "metric does something that mixes the examples, or is not known to keep them "
                "apart. Reduce each example to a few numbers first, under jax.lax.map if need be, "
                "or use a smaller split."
            )
    # A CPU's workers share its memory, of which the rest of the program needs some.
    fitting = room // 2 // _working_bytes(group, hardware) if hardware.is_cpu else hardware.workers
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
) -> Plan:
    """Check a sweep and show its groups and memory, without compiling or training anything.

    The arguments are those of `sweep`.
    """
    if (steps is None) == (epochs is None):
        raise ValueError("Give either steps or epochs, and not both.")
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
    # A first bound, since even the table of a vast space would not fit.
    least_runs = max(each.size for each in spaces.values()) * settings.seeds
    _check_fits(_result_bytes(least_runs, settings.evaluations({steps or epochs or 0})))
    configs, hardware = tabulate(make_task, optimizers, spaces, axis), Hardware.detect()
    # `learning_rate` is often both an axis and a probe.
    renamed = {f"probe_{k}" if k in configs.axes else k: v for k, v in settings.probes.items()}
    settings = settings._replace(probes=renamed)
    tasks, groups = TaskCache(make_task), []
    jax_config = {name: getattr(jax.config, name) for name in _JAX_SETTINGS}
    with Interrupts(are_deferred=False) as interrupts:
        for group in find_groups(tasks, list(optimizers.values()), configs, settings, hardware):
            interrupts.check()
            if "batch_size" in configs.axes and not taken_by(make_task, ["batch_size"]):
                _check_batch_size_axis(configs, group)
            hardware = _fitted(hardware, group)
            with _under(jax_config):
                diagnosis.check_infinities(group, tasks.task(configs.values(group.rows[0])))
            groups.append(group)
    made = Plan(configs, settings, _with_common_steps(groups), hardware, tasks, jax_config)
    _check_fits(made.result_bytes)
    others = [name for name in configs.axes if name != "optimizer"]
    names = [*RESERVED, *MARKS, *others, *made.metrics, *made.probes]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"The results would have two things called {name!r}. Rename one.")
    if prune:
        choose_metric(made.metrics, prune.metric, prune.maximize)
    return made
