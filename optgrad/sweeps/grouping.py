"""Sort configurations into groups that share a compiled program, by trying to trace them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from optgrad import jaxprs
from optgrad.sweeps.configs import Configs, describe, given, taken_by
from optgrad.sweeps.halving import Halving
from optgrad.sweeps.hardware import Hardware, Width
from optgrad.sweeps.probes import Probes
from optgrad.sweeps.run import Run
from optgrad.sweeps.space import Axis
from optgrad.sweeps.task import Task, whole_number
from optgrad.sweeps.tracing import trace_run

# Whole numbers are traced as floats, where 10**-k and n * n mean what they do in Python.
_LARGEST_EXACT = 2**24
# Narrower chunks would slow the first round by more than they save in the last.
_NARROWEST_PRUNED = 8


class Settings(NamedTuple):
    """What all of a sweep's runs have in common."""

    steps: int | None
    epochs: int | None
    seeds: int
    eval_every: int | None
    probes: Probes
    prune: Halving | None
    chunk_size: int | None

    def stops(self, steps: int) -> list[int]:
        """Where each round ends in a run of this length. Without pruning there is one round."""
        return [*(self.prune.rungs(steps) if self.prune else []), steps]

    def batches(self, task: Task) -> tuple[int, int | None]:
        """The number of updates, and the size of the last batch."""
        if self.epochs is None or task.batch_size is None:
            return self.steps or self.epochs or 0, task.batch_size
        before_last, rest = divmod(self.epochs * task.examples - 1, task.batch_size)
        return whole_number("steps", before_last + 1), rest + 1


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Configurations that differ only in traced numbers.

    Attributes:
        rows: Their places in the table of configurations.
        static: The labels of the hyperparameters that are compiled in.
        numbers: The traced values for each row: those of the task, and those of the optimizer.
        steps: The number of updates.
        last_batch: The size of the last update's batch.
    """

    rows: NDArray[np.intp]
    static: Mapping[str, Any]
    numbers: tuple[dict[str, NDArray[Any]], ...]
    task: Task
    run: Run
    width: Width
    steps: int
    last_batch: int | None
    settings: Settings

    @property
    def stops(self) -> list[int]:
        return self.settings.stops(self.steps)

    @functools.cached_property
    def recorded(self) -> NDArray[np.int64]:
        """The steps at which the runs are evaluated."""
        every = self.settings.eval_every
        return np.union1d(np.arange(0, self.steps if every else 0, every or 1), self.stops)


def _may_be_traced(axis: Axis) -> bool:
    return axis.is_numeric and all(
        type(v) is float or abs(v) <= _LARGEST_EXACT for v in axis.values
    )


def _check_values(factory: Callable[..., Any], columns: Mapping[str, NDArray[Any]]) -> None:
    """Let `factory` see the real values of its traced arguments, so that it can refuse them."""
    if not columns:
        return
    try:
        # Whole columns at once is quick, and suits most factories.
        factory(**columns)
    except Exception:
        rows = dict.fromkeys(zip(*(column.tolist() for column in columns.values()), strict=True))
    else:
        return
    for row in rows:
        values = dict(zip(columns, row, strict=True))
        try:
            factory(**values)
        except Exception as error:
            error.add_note(f"In the configuration {describe(values)}.")
            raise


@dataclasses.dataclass
class _Grouper:
    make_task: Callable[..., Task]
    optimizers: list[Callable[..., Any]]
    configs: Configs
    settings: Settings
    hardware: Hardware
    tasks: dict[tuple[Any, ...], Task] = dataclasses.field(default_factory=dict)

    def task(self, row: int) -> Task:
        """The task for a row's real values. Optimizers share it, and so its data."""
        values = self.configs.values(row)
        names = taken_by(self.make_task, values)
        key = tuple((name, self.configs.codes[name][row]) for name in names)
        if key not in self.tasks:
            task = given(self.make_task, values)()
            if not isinstance(task, Task):
                raise TypeError(f"The task function must return an og.Task, but returned {task!r}.")
            self.tasks[key] = task
        return self.tasks[key]

    def factories(self, row: int) -> list[Callable[..., Any]]:
        """The task's and the optimizer's functions, with the row's values as their defaults."""
        values, codes = self.configs.values(row), self.configs.codes
        optimizer = self.optimizers[codes["optimizer"][row] if "optimizer" in codes else 0]
        return [given(factory, values) for factory in (self.make_task, optimizer)]

    def group(self, rows: NDArray[np.intp], traced: list[str]) -> Group:
        task, (make_task, make_optimizer) = self.task(rows[0]), self.factories(rows[0])
        names = taken_by(make_task, traced), taken_by(make_optimizer, traced)
        if names[0]:
            trace = jax.make_jaxpr(lambda numbers: make_task(**numbers).splits)
            data = trace(dict.fromkeys(names[0], 0.0)).jaxpr
            if jaxprs.depends(data, data.invars):
                raise TypeError("Runs that share a program must share their data.")
        settings = self.settings
        steps, last_batch = settings.batches(task)
        run = trace_run(
            task,
            (make_task if names[0] else lambda: task, make_optimizer),
            names,
            list(dict.fromkeys([task.batch_size, last_batch])),
            settings.probes,
            self.hardware.is_cpu,
        )
        planned = len(rows)
        if settings.prune and self.hardware.is_cpu:
            # One program serves every round if it is narrow enough for the last.
            survivors = math.ceil(planned / settings.prune.factor**settings.prune.rounds)
            planned = max(survivors, min(planned, _NARROWEST_PRUNED))
        return Group(
            rows,
            {k: v for k, v in self.configs.labels(rows[0]).items() if k not in traced},
            tuple({name: self.configs.column(name, rows) for name in each} for each in names),
            task,
            run,
            self.hardware.width(run, planned, settings.seeds, task.examples, settings.chunk_size),
            steps,
            last_batch,
            settings,
        )

    def attempt(self, rows: NDArray[np.intp], traced: list[str]) -> Group | None:
        # A tracer can fail in any way in code that expects a number. A real fault fails again,
        # and is raised, once nothing is traced.
        try:
            return self.group(rows, traced)
        except Exception:
            return None

    def groups(self, rows: NDArray[np.intp], candidates: list[str]) -> Iterator[Group]:
        static = [name for name in self.configs.axes if name not in candidates]
        for part in self.configs.split(rows, static):
            traced = [name for name in candidates if name in self.configs.values(part[0])]
            if not traced:
                yield self.group(part, [])
            elif group := self.attempt(part, traced):
                for factory, columns in zip(self.factories(part[0]), group.numbers, strict=True):
                    _check_values(factory, columns)
                yield group
            else:
                fine = [name for name in traced if len(traced) > 1 and self.attempt(part, [name])]
                # Axes that fail only together are told apart by giving one of them up.
                yield from self.groups(part, fine[1:] if fine == traced else fine)


def find_groups(
    make_task: Callable[..., Task],
    optimizers: list[Callable[..., Any]],
    configs: Configs,
    settings: Settings,
    hardware: Hardware,
) -> tuple[Group, ...]:
    """Trace every numeric axis that can be traced, and make a group for each value of the rest."""
    candidates = [
        k for k, axis in configs.axes.items() if k != "optimizer" and _may_be_traced(axis)
    ]
    grouper = _Grouper(make_task, optimizers, configs, settings, hardware)
    return tuple(grouper.groups(np.arange(configs.size), candidates))
