"""Check that tracing an axis leaves its meaning alone.

Code can tell a tracer from a number, as `isinstance(c, float)` does, and take another path. So the
run is traced again with plain values, and the two must compute the same thing. Tracing every value
would take too long. But values that the code's comparisons cannot tell apart take one path through
it, so a few of each such class stand for the rest.
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from optgrad.compiler import Arithmetic, NormalForm
from optgrad.sweeps.planning.run import Columns, Run, Traced

# Every value of an axis this short is traced, and of a longer one the ends. Code that may test a
# type can then look at the value in ways that cannot be watched, so it gets many more.
_SHORT_AXIS, _TESTED_AXIS = 4, 32
# How far float32 arithmetic on a hyperparameter may stray from Python's, and count as rounding.
_ROUNDING = 1e-4
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class _Watched:
    """A number that also works out what every other value of its axis would do in its place."""

    column: NDArray[np.float64]
    outcomes: list[NDArray[np.bool_]]
    plain: float

    # Caches then never compare it with the numbers that they hold.
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __neg__(self) -> Any:
        return _watched(-self.plain, -self.column, self.outcomes)

    def __abs__(self) -> Any:
        return _watched(abs(self.plain), abs(self.column), self.outcomes)


def _method(name: str, is_reflected: bool) -> Callable[[_Watched, Any], Any]:
    def method(self: _Watched, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        pair = (self, other)[:: -1 if is_reflected else 1]
        result = getattr(operator, name)(*(getattr(x, "plain", x) for x in pair))
        with np.errstate(all="ignore"):
            column = getattr(operator, name)(*(getattr(x, "column", x) for x in pair))
        if name in _COMPARISONS:
            self.outcomes.append(column)
            return result
        return _watched(result, column, self.outcomes)

    return method


for _name in (*_COMPARISONS, *_ARITHMETIC):
    setattr(_Watched, f"__{_name}__", _method(_name, is_reflected=False))
for _name in _ARITHMETIC:
    setattr(_Watched, f"__r{_name}__", _method(_name, is_reflected=True))


class _WatchedInt(_Watched, int):
    pass


class _WatchedFloat(_Watched, float):
    pass


def _watched(value: Any, column: NDArray[np.float64], outcomes: list[NDArray[np.bool_]]) -> Any:
    number = _WatchedInt(value) if isinstance(value, int) else _WatchedFloat(value)
    number.plain, number.column, number.outcomes = value, column, outcomes
    return number


def _closeness(one: NormalForm, other: NormalForm) -> Iterator[NDArray[np.bool_]]:
    """For each scalar of two forms with one structure, where they differ by rounding at most."""
    for a, b in zip(one.scalars, other.scalars, strict=True):
        if a.ndim or b.ndim or a != b:
            # A whole number may be compared with the step, where the last digit decides.
            is_whole = (a == np.round(a)) | (b == np.round(b))
            yield np.isclose(a, b, rtol=np.where(is_whole, 0, _ROUNDING), atol=0, equal_nan=True)


@dataclasses.dataclass
class Agreement:
    """Compares a run that has traced axes with the runs that their plain values give.

    Attributes:
        columns: The values of the traced axes, for each member of the group to be.
        is_whole: For each such value, whether it is a Python int.
        kinds: Whether each axis is traced as an int or as a float.
        trace_plain: Traces the run of some plain values. It raises if the data would be another.
        tested_axes: The axes that go to code which may test their type.
    """

    run: Run
    columns: Columns
    is_whole: Columns
    kinds: Mapping[str, type]
    trace_plain: Callable[[Mapping[str, Any]], Run]
    tested_axes: Collection[str]

    def __post_init__(self) -> None:
        self._size = len(next(iter(self.columns.values())))
        self._forms: dict[tuple[Traced, Arithmetic], NormalForm] = {}

    def _values(self, member: int) -> dict[str, Any]:
        return {
            axis: (int if self.is_whole[axis][member] else float)(column[member])
            for axis, column in self.columns.items()
        }

    def _trace(self, values: Mapping[str, Any]) -> Run:
        try:
            return self.trace_plain(values)
        except (TypeError, ValueError):
            # Code that needs a float, as `jax.random.bernoulli` does, may still list 0 on its axis.
            floats = {axis: values[axis] * 1.0 for axis in values if self.kinds[axis] is float}
            return self.trace_plain({**values, **floats})

    def _alike(self, members: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Which members take the same path through the code as the first."""
        outcomes = [column[members] for column in self.is_whole.values()]
        watched = {
            axis: _watched(value, self.columns[axis][members].astype(np.float64), outcomes)
            for axis, value in self._values(members[0]).items()
        }
        # A real fault shows again when the first member is traced with its plain values.
        with contextlib.suppress(Exception):
            if len(members) > 1:
                self._trace(watched)
        return np.all([outcome == outcome[0] for outcome in outcomes], axis=0)  # type: ignore[no-any-return]

    def _samples(self, members: NDArray[np.intp]) -> Iterator[int]:
        """Few members that between them have each value of the short axes, and the ends of all."""
        wanted = []
        for axis, column in self.columns.items():
            values = np.unique(column[members])
            if axis in self.tested_axes:
                values = values[np.unique(np.linspace(0, len(values) - 1, _TESTED_AXIS, dtype=int))]
            elif len(values) > _SHORT_AXIS:
                values = values[[0, -1]]
            wanted += [column[members] == value for value in values]
        while wanted:
            best = np.flatnonzero(wanted[0])[np.sum(wanted, axis=0)[wanted[0]].argmax()]
            yield members[best]
            wanted = [has_value for has_value in wanted if not has_value[best]]

    def _equals_plain(self, member: int) -> bool:
        plain = self._trace(self._values(member))
        if len(plain.functions) != len(self.run.functions):
            return False
        for ours, theirs in zip(self.run.functions, plain.functions, strict=True):
            if ours is theirs:
                continue
            form = self._form(ours, Arithmetic.HOISTED)
            own = form._replace(scalars=[x[member] if x.ndim else x for x in form.scalars])
            # Whatever arithmetic a plain value leaves in the trace is done on the device.
            truth = theirs.normal_form({}, Arithmetic.DEVICE)
            has_same_names = jax.tree.structure(ours.outputs) == jax.tree.structure(theirs.outputs)
            if not (has_same_names and own.structure == truth.structure):
                return False
            if not all(np.all(is_close) for is_close in _closeness(own, truth)):
                return False
        return True

    def _form(self, traced: Traced, arithmetic: Arithmetic) -> NormalForm:
        if (traced, arithmetic) not in self._forms:
            self._forms[traced, arithmetic] = traced.normal_form(self.columns, arithmetic)
        return self._forms[traced, arithmetic]

    def _rounding_differences(self) -> Iterator[NDArray[np.bool_]]:
        """For each scalar that depends on where it is worked out, the members for which it does.

        A trace does not show whether plain values would have met an operator in Python or in JAX.
        """
        for traced in (each for each in self.run.functions if each.axes):
            ours = self._form(traced, Arithmetic.HOISTED)
            for other in (self._form(traced, x) for x in (Arithmetic.PYTHON, Arithmetic.DEVICE)):
                is_alike = ours.structure == other.structure
                for is_close in _closeness(ours, other) if is_alike else [np.asarray(False)]:
                    if not is_close.all():
                        yield np.broadcast_to(~is_close, self._size)

    def members(self) -> NDArray[np.bool_]:
        """Which members the traced run is right for."""
        equals_plain, is_right = functools.cache(self._equals_plain), np.ones(self._size, bool)
        # Where an operator runs is a fact about the code, which one such member settles.
        for differs in self._rounding_differences():
            if not equals_plain(differs.argmax()):
                is_right &= ~differs
        unchecked = np.flatnonzero(is_right)
        while len(unchecked):
            is_alike = self._alike(unchecked)
            alike, unchecked = unchecked[is_alike], unchecked[~is_alike]
            is_right[alike] = all(map(equals_plain, self._samples(alike)))
        return is_right
