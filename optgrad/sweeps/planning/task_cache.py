"""The tasks of a sweep, of whose data only so much is held at once."""

import collections
import dataclasses
import gc
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax

from optgrad import compiler
from optgrad.sweeps.planning.task_tracing import TaskTracer
from optgrad.sweeps.spec.arguments import given, taken_by
from optgrad.sweeps.spec.configs import describe
from optgrad.sweeps.spec.task import Task, check_fits_types, check_functions

# Past this much data, the task that was used longest ago is dropped, to be made again when needed.
HELD_BYTES = 2**27


class Data(NamedTuple):
    """All that a sweep needs to know of a task's data without holding it."""

    digests: dict[str, list[str]]
    size: int
    examples: int
    batch_size: int | None
    has_build: bool

    @classmethod
    def of(cls, task: Task) -> "Data":
        arrays = {split: jax.tree.leaves(data) for split, data in task.splits.items()}
        digests = {split: list(map(compiler.digest, leaves)) for split, leaves in arrays.items()}
        size = compiler.size_of(jax.tree.leaves(arrays))
        return cls(digests, size, task.examples, task.batch_size, task.build is not None)


@dataclasses.dataclass
class _Held:
    task: Task
    tracers: dict[Hashable, TaskTracer] = dataclasses.field(default_factory=dict)


class TaskCache:
    """Gives the task for some hyperparameters, always with the data that it had the first time."""

    def __init__(self, make_task: Callable[..., Task]) -> None:
        self.make_task = make_task
        self._data: dict[Hashable, Data] = {}
        self._held: collections.OrderedDict[Hashable, _Held] = collections.OrderedDict()

    def _key(self, values: Mapping[str, Any]) -> Hashable:
        # An axis keeps its values alive, so those that may not be hashable can go by their ids.
        taken = {name: values[name] for name in taken_by(self.make_task, values)}
        return tuple((k, repr(v) if type(v) in (int, float) else id(v)) for k, v in taken.items())

    def _check(self, task: Task, values: Mapping[str, Any]) -> None:
        data = Data.of(task)
        if self._data.setdefault(self._key(values), data) != data:
            where = describe({name: values[name] for name in taken_by(self.make_task, values)})
            raise ValueError(
                f"The task's data{f' for {where}' if where else ''} has changed since the sweep "
                "was planned. Leave its arrays as they are, and seed whatever generates them."
            )

    def _hold(self, values: Mapping[str, Any], is_checked: bool = False) -> _Held:
        key = self._key(values)
        if key not in self._held:
            while sum(self._data[each].size for each in self._held) > HELD_BYTES:
                self._held.popitem(last=False)
                # A tracer refers to itself through its jitted gradient.
                gc.collect()
            task = given(self.make_task, values)()
            if not isinstance(task, Task):
                raise TypeError(f"The task function must return an og.Task, but returned {task!r}.")
            check_functions(task)
            check_fits_types(task)
            self._check(task, values)
            self._held[key] = _Held(task)
        elif is_checked:
            self._check(self._held[key].task, values)
        self._held.move_to_end(key)
        return self._held[key]

    def task(self, values: Mapping[str, Any], *, is_checked: bool = False) -> Task:
        """The task. With `is_checked`, an error if its arrays have been changed in place."""
        return self._hold(values, is_checked).task

    def builder(self, values: Mapping[str, Any]) -> Callable[[Any], Any] | None:
        """The task's `build`, which needs none of its data."""
        held = self._held.get(self._key(values))
        return (held.task if held else given(self.make_task, values)()).build

    def data(self, values: Mapping[str, Any]) -> Data:
        if self._key(values) not in self._data:
            self._hold(values)
        return self._data[self._key(values)]

    def tracer(self, values: Mapping[str, Any], numbers: Mapping[str, Any]) -> TaskTracer:
        """The task's tracer, with tracers of the types in `numbers` for those of its arguments."""
        held, key = self._hold(values), tuple(numbers.items())
        if key not in held.tracers:
            held.tracers[key] = TaskTracer(held.task, given(self.make_task, values), numbers)
        return held.tracers[key]
