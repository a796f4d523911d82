"""The `Schedule` type: a function of the step that is also a stage, and its arithmetic."""

import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.transforms.hyperparameters import MAX_STEPS, RANGES, Range, check_range, tick
from optgrad.transforms.order import Mark, Role
from optgrad.transforms.rate import rate_rule
from optgrad.transforms.recorded_rate import RateState
from optgrad.transforms.stage import UNNAMED, Stage, shown

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_FINITE = Range("finite", np.isfinite, schedulable=False)


class Schedule(Stage):
    """Called with a step, returns its value there. In a chain, multiplies by minus that value.

    `+`, `-`, `*` and `/` with a number or another function of the step give another schedule.

    Examples:
        >>> import optgrad as og
        >>> decay = og.linear_decay(1.0, total_steps=4)
        >>> float(decay(1)), float((0.5 * decay + 1)(1))
        (0.75, 1.375)
    """

    # NumPy's numbers then leave an operation to this class, and do not take it for a sequence.
    __array_ufunc__ = None

    formula: Callable[[jax.Array], Any]

    @classmethod
    def from_formula(cls, formula: Callable[[jax.Array], Any]) -> Self:
        """Make a schedule from a function of the step."""
        init, scale = Stage.of(*rate_rule(formula, -1))

        def update(updates: Any, state: Any = None, params: Any = None, **extra_args: Any) -> Any:
            # `optax.inject_hyperparams` takes this for its own kind of stateful schedule, and
            # calls init(), self(state) and update(state).
            if isinstance(updates, RateState):
                return RateState(tick(updates.step), schedule(updates))
            return scale(updates, state, params, **extra_args)

        schedule = cls.labelled(init, update)
        schedule.formula, schedule.is_elementwise = formula, True
        schedule.roles = (Mark(Role.RATE, "schedule"),)
        return schedule

    def __call__(self, step: Any, **_: Any) -> jax.Array:
        if isinstance(step, RateState):
            step = step.step
        if not isinstance(step, jax.Array) and np.max(step, initial=0) > MAX_STEPS:
            step = np.asarray(step, float)
        return jnp.asarray(self.formula(jnp.asarray(step)), jnp.result_type(float))

    def __add__(self, other: Any) -> "Schedule":
        return arithmetic(self, "+", other)

    def __radd__(self, other: Any) -> "Schedule":
        return arithmetic(other, "+", self)

    def __sub__(self, other: Any) -> "Schedule":
        return arithmetic(self, "-", other)

    def __rsub__(self, other: Any) -> "Schedule":
        return arithmetic(other, "-", self)

    def __mul__(self, other: Any) -> "Schedule":
        return arithmetic(self, "*", other)

    def __rmul__(self, other: Any) -> "Schedule":
        return arithmetic(other, "*", self)

    def __truediv__(self, other: Any) -> "Schedule":
        return arithmetic(self, "/", other)

    def __rtruediv__(self, other: Any) -> "Schedule":
        return arithmetic(other, "/", self)

    def __repr__(self) -> str:
        if self.name not in _OPERATORS:
            return super().__repr__()
        left, right = map(shown, self.arguments[UNNAMED])
        return f"({left} {self.name} {right})"


def arithmetic(left: Any, symbol: str, right: Any) -> Schedule:
    """The schedule of an operator on two operands, each a number or a function of the step."""
    for number in (each for each in (left, right) if not callable(each)):
        if symbol == "/" and number is right:
            check_range("A schedule's divisor", number, RANGES["factor"])
        elif symbol in "*/":
            # A negative rate would climb the loss.
            check_range("A schedule's factor", number, RANGES["rate"])
        else:
            check_range("A schedule's offset", number, _FINITE)

    def formula(t: jax.Array) -> Any:
        return _OPERATORS[symbol](*(each(t) if callable(each) else each for each in (left, right)))

    schedule = Schedule.from_formula(formula)
    schedule.name, schedule.arguments = symbol, {UNNAMED: (left, right)}
    return schedule
