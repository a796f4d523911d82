"""What a sweep will do. Whatever is wrong with its arguments shows up here, before any training."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import optax
import psutil
from tqdm import tqdm

from optgrad.sweeps.configs import Configs, describe, tabulate
from optgrad.sweeps.grouping import Group, Settings, find_groups
from optgrad.sweeps.halving import Halving
from optgrad.sweeps.hardware import Hardware
from optgrad.sweeps.probes import Probes, named
from optgrad.sweeps.ranking import choose_metric
from optgrad.sweeps.records import MARKS
from optgrad.sweeps.space import RESERVED, Space, make_axis
from optgrad.sweeps.task import Task, whole_number

# Besides its metrics, a run costs its marks and its row in the table of configurations.
_BYTES_PER_RUN = 128
_SHOWN_GROUPS = 12


def _size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The groups that a sweep will compile, and the memory that it needs. Print it to see them."""

    configs: Configs
    settings: Settings
    groups: tuple[Group, ...]
    hardware: Hardware
    make_task: Callable[..., Task]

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
        values = len(self.metrics) * _evaluations(self.settings, lengths)
        return _result_bytes(self.runs, values + len(self.probes) * max(lengths))

    @property
    def working_bytes(self) -> int:
        """A generous bound on the memory that one chunk trains in."""
        return max(group.width.runs * group.run.step.footprint for group in self.groups)

    def __repr__(self) -> str:
        devices = self.hardware.devices
        lines = [
            f"{self.runs:,} runs ({self.configs.size:,} configurations × {self.settings.seeds} "
            f"seeds) in {len(self.groups)} group(s), on {len(devices)} {devices[0].platform} "
            f"device(s) with {self.hardware.workers} worker(s)"
        ]
        for group in self.groups[:_SHOWN_GROUPS]:
            traced = ", ".join(group.numbers[0] | group.numbers[1]) or "nothing"
            lines.append(
                f"  compiled for {describe(group.static) or 'all'}: traces {traced}; "
                f"{len(group.rows) * self.settings.seeds:,} runs of {group.steps:,} steps, "
                f"{group.width.runs} at a time"
            )
        if len(self.groups) > _SHOWN_GROUPS:
            lines.append(f"  and {len(self.groups) - _SHOWN_GROUPS} more groups")
        lines.append(
            f"memory: up to {_size(self.working_bytes)} per worker, "
            f"{_size(self.result_bytes)} for the results"
        )
        return "\n".join(lines)


def _evaluations(settings: Settings, lengths: set[int]) -> int:
    regular = max(lengths) // settings.eval_every + 1 if settings.eval_every else 0
    return regular + len(lengths) * (1 + (settings.prune.rounds if settings.prune else 0))


def _result_bytes(runs: int, values_per_run: int) -> int:
    return runs * (_BYTES_PER_RUN + values_per_run * int(jnp.result_type(float).itemsize))


def _check_fits(result_bytes: int) -> None:
    # `Result.data` is a second copy.
    limit = psutil.virtual_memory().total // 2
    if result_bytes > limit:
        raise ValueError(
            f"The results would take at least {_size(result_bytes)}, and the limit is "
            f"{_size(limit)}, half of this machine's memory. Raise eval_every, drop probes, or "
            "sweep fewer runs."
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
    _check_fits(_result_bytes(least_runs, _evaluations(settings, {steps or epochs or 0})))
    configs, hardware = tabulate(make_task, optimizers, spaces, axis), Hardware.detect()
    # `learning_rate` is often both an axis and a probe.
    renamed = {f"probe_{k}" if k in configs.axes else k: v for k, v in settings.probes.items()}
    settings = settings._replace(probes=renamed)
    groups = find_groups(make_task, list(optimizers.values()), configs, settings, hardware)
    made = Plan(configs, settings, groups, hardware, make_task)
    _check_fits(made.result_bytes)
    others = [name for name in configs.axes if name != "optimizer"]
    names = [*RESERVED, *MARKS, *others, *made.metrics, *made.probes]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"The results would have two things called {name!r}. Rename one.")
    if prune:
        choose_metric(made.metrics, prune.metric, prune.maximize)
    return made
