"""Let a branch that only hands on its inputs cost nothing, as between two refreshes of a basis.

XLA copies every array into such a branch and out again. A loop that runs once or not at all works
in place.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from optgrad.compiler.jaxprs.interpreter import call


def _handed_on(eqn: JaxprEqn, number: int) -> list[int] | None:
    """For each output of a branch, the place of the operand that it is. None if one is computed."""
    branch = eqn.params["branches"][number].jaxpr
    places = {id(var): place for place, var in enumerate(branch.invars)}
    if branch.eqns or not all(id(var) in places for var in branch.outvars):
        return None
    return [places[id(var)] for var in branch.outvars]


def _at_most_once(eqn: JaxprEqn, idle: int, index: jax.Array, *operands: Any) -> Any:
    atoms, places = eqn.invars[1:], _handed_on(eqn, idle) or []

    def work(loop_state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        # The loop must read the arrays that it carries, or XLA would keep a copy of each to read.
        carried = {id(atoms[place]): x for place, x in zip(places, loop_state[1], strict=True)}
        inputs = [carried.get(id(atom), x) for atom, x in zip(atoms, operands, strict=True)]
        # Otherwise XLA would move what does not depend on those out of the loop.
        _, inputs = lax.optimization_barrier((loop_state[0], inputs))
        return False, call(eqn.params["branches"][1 - idle], inputs)

    first = index != idle, [operands[place] for place in places]
    return lax.while_loop(lambda loop_state: loop_state[0], work, first)[1]


def as_a_loop(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """A loop in place of a choice between some work and none."""
    if eqn.primitive.name != "cond" or len(eqn.params["branches"]) != 2 or eqn.effects:
        return None
    idle = next((number for number in range(2) if _handed_on(eqn, number)), None)
    return None if idle is None else functools.partial(_at_most_once, eqn, idle)
