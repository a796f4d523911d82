"""The one entry point to all rewriting: a list of named passes, and the choice among them."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

from jax.extend.core import ClosedJaxpr, JaxprEqn

from optgrad.compiler.jaxprs.editing import Edit, edited, replacing
from optgrad.compiler.jaxprs.interpreter import bind
from optgrad.compiler.jaxprs.parameters import has_known_parameters
from optgrad.compiler.jaxprs.replay import opening_jits, replayed
from optgrad.compiler.passes import (
    column_major,
    lapack,
    products,
    threefry,
    transposes,
    unmappable,
    windows,
)
from optgrad.compiler.passes.column_major import Storage
from optgrad.compiler.target import Target

# An evaluation that runs for less than this loses more in compiling the costly passes' code than
# that code saves.
_BRIEF_SECONDS = 0.2


class Phase(enum.Enum):
    """What a function is when a pass sees it."""

    # A loss or an evaluation, which may yet be differentiated.
    FORWARD = enum.auto()
    # Any function of one run, before anything has mapped it.
    UNMAPPED = enum.auto()
    # The same, in its final form.
    RUN = enum.auto()
    # A whole program, after `vmap`.
    PROGRAM = enum.auto()


class Pass(NamedTuple):
    """A rewrite.

    Attributes:
        is_costly: Whether its code takes longer to compile than the code that it replaces.
    """

    name: str
    phase: Phase
    edit: Edit
    is_costly: bool = False
    is_for_cpus_only: bool = True


def _if_known(replacement: Callable[[JaxprEqn], Callable[..., Any] | None]) -> Edit:
    return replacing(lambda eqn: replacement(eqn) if has_known_parameters(eqn) else None)


# These are for speed.
_OPTIMIZATIONS = (
    Pass("windows", Phase.FORWARD, _if_known(windows.from_slices), is_costly=True),
    Pass("transposes", Phase.RUN, transposes.absorb_transposes),
    Pass("threefry", Phase.PROGRAM, _if_known(threefry.unrolled), is_costly=True),
    Pass("products", Phase.PROGRAM, _if_known(products.in_row_major), is_costly=True),
)
# So is this one, which changes how arrays are kept between programs too. See `Rewriter.storage`.
_COLUMN_MAJOR = "column_major"
PASS_NAMES = (*(each.name for each in _OPTIMIZATIONS), _COLUMN_MAJOR)
# Without these a sweep would be wrong, or would hang, so they always run. Each only wraps an
# equation in a loop, and need not know its parameters.
_SAFEGUARDS = (
    Pass(
        "unmappable",
        Phase.UNMAPPED,
        replacing(unmappable.looping_under_vmap),
        is_for_cpus_only=False,
    ),
    Pass("lapack", Phase.PROGRAM, replacing(lapack.one_matrix_at_a_time)),
)


@dataclasses.dataclass(frozen=True)
class Rewriter:
    """Rewrites traced functions for a target, with the safeguards and the `allowed` passes."""

    target: Target
    allowed: frozenset[str] = frozenset(PASS_NAMES)

    @classmethod
    def of(cls, target: Target, rewrites: bool | Collection[str]) -> Self:
        """A rewriter with all of the passes, with none, or with those of some names."""
        if isinstance(rewrites, bool):
            return cls(target, frozenset(PASS_NAMES if rewrites else ()))
        if not isinstance(rewrites, Collection) or not set(rewrites) <= set(PASS_NAMES):
            raise ValueError(
                f"rewrites must be True, False or a list of some of {', '.join(PASS_NAMES)}, but "
                f"is {rewrites!r}."
            )
        return cls(target, frozenset(rewrites))

    def _passes(self) -> list[Pass]:
        chosen = [*_SAFEGUARDS, *(each for each in _OPTIMIZATIONS if each.name in self.allowed)]
        return [each for each in chosen if self.target.is_cpu or not each.is_for_cpus_only]

    def for_evaluation(self, seconds: float) -> Self:
        """The rewriter for an evaluation that will run for about this long in all."""
        costly = {each.name for each in _OPTIMIZATIONS if each.is_costly}
        is_brief = seconds < _BRIEF_SECONDS
        return dataclasses.replace(self, allowed=self.allowed - costly) if is_brief else self

    def rewrite(self, traced: ClosedJaxpr, phase: Phase) -> ClosedJaxpr:
        """The function after the passes of a phase. It is the same object if none changes it."""
        for each in self._passes():
            if each.phase is phase:
                traced = edited(traced, each.edit)
        return traced

    def call(self, phase: Phase, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, as the passes of a phase would have it computed."""
        if all(each.phase is not phase for each in self._passes()):
            return function(*args)
        # What is still to be differentiated must show its operations to the analyses that follow.
        rule = opening_jits if phase is Phase.FORWARD else bind
        change = functools.partial(self.rewrite, phase=phase)
        return replayed(function, *args, change=change, rule=rule)

    def storage(self, step: ClosedJaxpr, examples: int, largest_weight: int) -> Storage:
        """How to keep the arrays of a training step on so many examples."""
        is_allowed = self.target.is_cpu and _COLUMN_MAJOR in self.allowed
        return Storage(is_allowed and column_major.pays_off(step.jaxpr, examples, largest_weight))

    def passes_that_change(self, step: ClosedJaxpr, storage: Storage) -> list[str]:
        """The names of the passes that find work in a step, for a person to read."""
        names = [each.name for each in self._passes() if edited(step, each.edit) is not step]
        return names + [_COLUMN_MAJOR] * storage.is_column_major
