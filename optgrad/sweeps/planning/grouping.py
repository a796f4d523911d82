"""Sort configurations into groups that share a compiled program, by trying to trace them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optgrad import compiler
from optgrad.sweeps.planning.agreement import Agreement
from optgrad.sweeps.planning.collector import collector_paused
from optgrad.sweeps.planning.group import Group, Workload
from optgrad.sweeps.planning.hardware import Hardware
from optgrad.sweeps.planning.preparing import for_columns, prepared
from optgrad.sweeps.planning.run import Columns, Run
from optgrad.sweeps.planning.task_cache import TaskCache
from optgrad.sweeps.planning.task_tracing import TaskTracer
from optgrad.sweeps.planning.tracing import RunTracer
from optgrad.sweeps.spec.arguments import given, taken_by
from optgrad.sweeps.spec.axis import Axis
from optgrad.sweeps.spec.configs import Configs, describe
from optgrad.sweeps.spec.lengths import asks_for_length, told_length
from optgrad.sweeps.spec.pruning import Halving
from optgrad.sweeps.spec.settings import Settings, Start
from optgrad.sweeps.spec.task import Task

# A whole number up to this is exact whether it is traced as an integer or as a float.
_LARGEST_EXACT = 2**24
# Narrower chunks would slow the first round by more than they save in the last.
_NARROWEST_PRUNED = 8
_DISAGREES = "the code computes something else from a plain value than from a tracer"


class _UntraceableError(Exception):
    """Some axes cannot be traced together. Its text says why."""


class _Trial(NamedTuple):
    """A traced run, the axes that are traced in it, and the rows that it is right for."""

    tracer: RunTracer
    run: Run
    traced: list[str]
    rows: NDArray[np.intp]


def _may_be_traced(axis: Axis) -> bool:
    return axis.is_numeric and all(
        type(v) is float or abs(v) <= _LARGEST_EXACT for v in axis.values
    )


def _number_type(kind: type) -> jax.ShapeDtypeStruct:
    # Weakly typed, so that it mixes with low precision as a Python number does.
    return jax.ShapeDtypeStruct((), jnp.result_type(kind), weak_type=True)


def _reason(error: Exception) -> str:
    """An error's kind and first sentence."""
    sentence = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return (
        sentence if isinstance(error, _UntraceableError) else f"{type(error).__name__}: {sentence}"
    )


def _check_values(factory: Callable[..., Any], columns: Columns) -> None:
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
    tasks: TaskCache
    optimizers: list[Callable[..., Any]]
    configs: Configs
    settings: Settings
    hardware: Hardware
    start: Start

    def factories(self, values: Mapping[str, Any], row: int) -> list[Callable[..., Any]]:
        """The task's and the row's optimizer's functions, with the values as their defaults."""
        codes = self.configs.codes
        optimizer = self.optimizers[codes["optimizer"][row] if "optimizer" in codes else 0]
        if asks_for_length(optimizer) and "total_steps" not in values:
            steps, _ = self.batches(self.tasks.task(self.configs.values(row)), values)
            optimizer = told_length(optimizer, steps - self.start.state_since)
        return [given(factory, values) for factory in (self.tasks.make_task, optimizer)]

    def batches(self, task: Task, values: Mapping[str, Any]) -> tuple[int, int | None]:
        """A run's number of updates, and the size of its last batch."""
        return self.settings.batches(task, values.get("steps"), self.start)

    def columns(self, rows: NDArray[np.intp], names: Any) -> Columns:
        return {name: self.configs.column(name, rows) for name in names}

    def tracer(
        self, row: int, task: TaskTracer, optimizer: Any, numbers: Mapping[str, Any]
    ) -> RunTracer:
        _, last_batch = self.batches(task.task, self.configs.values(row))
        sizes, settings = dict.fromkeys([task.task.batch_size, last_batch]), self.settings
        own = {name: numbers[name] for name in taken_by(optimizer, numbers)}
        return RunTracer(task, optimizer, own, list(sizes), settings.probes, settings.probe_every)

    @collector_paused()
    def trace(self, rows: NDArray[np.intp], numbers: Mapping[str, Any]) -> _Trial:
        """Trace the rows' run, with tracers of the types in `numbers` for those axes."""
        values = self.configs.values(rows[0])
        make_task, make_optimizer = self.factories(values, rows[0])
        of_task = {name: numbers[name] for name in taken_by(make_task, numbers)}
        if of_task:
            data = jax.make_jaxpr(lambda numbers: make_task(**numbers).splits)(of_task).jaxpr
            if compiler.depends(data, data.invars):
                raise _UntraceableError("it changes the data")
        tracer = self.tracer(rows[0], self.tasks.tracer(values, of_task), make_optimizer, numbers)
        return _Trial(tracer, tracer.run(), list(numbers), rows)

    def trace_plain(self, row: int, changes: Mapping[str, Any]) -> Run:
        """The row's run, with plain numbers changed."""
        original = self.configs.values(row)
        values = {**original, **changes}
        make_task, make_optimizer = self.factories(values, row)
        if all(type(changes[name]) in (int, float) for name in taken_by(make_task, changes)):
            if self.tasks.data(values) != self.tasks.data(original):
                raise _UntraceableError("it changes the data")
            task = self.tasks.tracer(values, {})
        else:
            task = TaskTracer(make_task(), make_task, {})
        return self.tracer(row, task, make_optimizer, {}).run()

    def tested(self, row: int, traced: list[str]) -> set[str]:
        """The axes that go to code which may ask for their type."""
        factories = self.factories(self.configs.values(row), row)
        taken = {factory: taken_by(factory, traced) for factory in factories}
        return {
            x for f, names in taken.items() if names and compiler.may_test_types(f) for x in names
        }

    @collector_paused()
    def attempt(self, rows: NDArray[np.intp], traced: list[str]) -> _Trial:
        """The run with these axes traced, and the rows for which it equals the plain one."""
        axes, codes = self.configs.axes, self.configs.codes
        is_whole = {name: axes[name].is_whole[codes[name][rows]] for name in traced}
        natural = {name: int if column.all() else float for name, column in is_whole.items()}
        columns, reasons = self.columns(rows, traced), []
        # Whole numbers stay integers if they can. `10**k` is one use that needs a float.
        for kinds in (natural, dict.fromkeys(traced, float))[: 1 + (int in natural.values())]:
            # A tracer can fail in any way in code that expects a number. A real fault fails again,
            # and is raised, once nothing is traced.
            try:
                trial = self.trace(rows, {name: _number_type(kind) for name, kind in kinds.items()})
            except Exception as error:
                reasons.append(_reason(error))
                continue
            for factory in self.factories(self.configs.values(rows[0]), rows[0]):
                _check_values(factory, {name: columns[name] for name in taken_by(factory, traced)})
            plain, tested = (
                functools.partial(self.trace_plain, rows[0]),
                self.tested(rows[0], traced),
            )
            try:
                is_right = Agreement(trial.run, columns, is_whole, kinds, plain, tested).members()
            except Exception as error:
                reasons.append(_reason(error))
                continue
            if is_right.any():
                return trial._replace(rows=rows[is_right])
            reasons.append(_DISAGREES)
        raise _UntraceableError(reasons[0])

    @collector_paused()
    def group(self, trial: _Trial, reasons: Mapping[str, str]) -> Group:
        tracer, source, traced, rows = trial
        task, settings, seeds = tracer.task.task, self.settings, len(self.settings.seeds)
        tracer.check_is_repeatable(source)
        if seeds > 1:
            tracer.task.check_init_is_seeded()
        columns = self.columns(rows, {**tracer.task.numbers, **tracer.numbers})
        steps, last_batch = self.batches(task, self.configs.values(rows[0]))
        evaluations = len(rows) * seeds * settings.evaluations({steps})
        general = prepared(source, tracer, self.hardware, evaluations)
        data = self.tasks.data(self.configs.values(rows[0]))
        run = for_columns(general, columns, data, settings, self.hardware.rewriter)
        planned = len(rows)
        if isinstance(settings.prune, Halving) and self.hardware.is_cpu:
            # One program serves every round if it is narrow enough for the last.
            survivors = math.ceil(planned / settings.prune.factor**settings.prune.rounds)
            planned = max(survivors, min(planned, _NARROWEST_PRUNED))
        static = {k: v for k, v in self.configs.labels(rows[0]).items() if k not in traced}
        return Group(
            rows,
            static,
            {name: reason for name, reason in reasons.items() if name in static},
            columns,
            data,
            source,
            general,
            run,
            compiler.closed_over_arrays([each.closed for each in source.functions]),
            self.hardware.width(run, planned, seeds, task.examples, settings.chunk_size),
            steps,
            last_batch,
            settings,
            functools.partial(self.trace_plain, rows[0]),
            self.start,
            Workload(len(rows) * seeds, len(rows) * seeds * (steps - self.start.step), evaluations),
        )

    def objections(self, rows: NDArray[np.intp], traced: list[str], reason: str) -> dict[str, str]:
        """Which of the axes that failed together to give up, and why."""
        found = {}
        for name in traced if len(traced) > 1 else ():
            line = self.configs.split(rows, [other for other in traced if other != name])[0]
            try:
                self.attempt(line, [name])
            except _UntraceableError as error:
                found[name] = str(error)
        # Axes that fail only together are told apart by giving up the one with fewest values.
        shortest = min(traced, key=lambda name: len(np.unique(self.configs.codes[name][rows])))
        return found or {shortest: reason}

    def groups(
        self, rows: NDArray[np.intp], candidates: list[str], reasons: Mapping[str, str]
    ) -> Iterator[Group]:
        configs = self.configs
        candidates = [name for name in candidates if name not in reasons]
        for part in configs.split(rows, [name for name in configs.axes if name not in candidates]):
            traced = [name for name in candidates if name in configs.values(part[0])]
            if not traced:
                yield self.group(self.trace(part, {}), reasons)
                continue
            try:
                trial = self.attempt(part, traced)
            except _UntraceableError as error:
                rest, given_up = part, self.objections(part, traced, str(error))
            else:
                yield self.group(trial, reasons)
                rest, given_up = np.setdiff1d(part, trial.rows), {}
                # It holds the task, whose data may have to make room for the next.
                del trial
            if len(rest):
                yield from self.groups(rest, candidates, {**reasons, **given_up})


def find_groups(
    tasks: TaskCache,
    optimizers: list[Callable[..., Any]],
    configs: Configs,
    settings: Settings,
    hardware: Hardware,
    starts: Mapping[Start, NDArray[np.intp]],
) -> Iterator[Group]:
    """Trace every numeric axis that can be traced, and make a group for each value of the rest.

    `starts` has the rows that begin at each point.
    """
    candidates = [
        k
        for k, axis in configs.axes.items()
        if k not in ("optimizer", "steps") and _may_be_traced(axis)
    ]
    for start, rows in starts.items():
        grouper = _Grouper(tasks, optimizers, configs, settings, hardware, start)
        yield from grouper.groups(rows, candidates, {})
