"""How much memory a traced function uses, and how much it moves."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from optgrad.compiler.jaxprs.families import CALLS
from optgrad.compiler.jaxprs.interpreter import equations

# A `while` loop does not say how often it runs.
_GUESSED_TRIPS = 20
# XLA works these out inside the kernels that read them.
_NEVER_STORED = ("broadcast_in_dim", "iota")


def size_of(avals: Sequence[Any]) -> int:
    """The bytes in some arrays."""
    return sum(math.prod(a.shape) * a.dtype.itemsize for a in avals if hasattr(a, "dtype"))


def _computed(eqn: JaxprEqn) -> int:
    """The bytes in the equation's results, unless its body already accounts for them."""
    return 0 if eqn.primitive.name in CALLS else size_of([var.aval for var in eqn.outvars])


def footprint(jaxpr: Jaxpr) -> int:
    """The bytes in every intermediate value together."""
    return sum(map(_computed, equations(jaxpr)))


def traffic(jaxpr: Jaxpr) -> int:
    """The bytes that a call computes: its footprint, with a loop's counted on every trip."""
    total = 0
    for eqn in jaxpr.eqns:
        trips = {"scan": eqn.params.get("length"), "while": _GUESSED_TRIPS}.get(
            eqn.primitive.name, 1
        )
        total += _computed(eqn) + trips * sum(map(traffic, jaxprs_in_params(eqn.params)))
    return total


def peak(jaxpr: Jaxpr) -> int:
    """The most bytes of intermediate values that are alive at once, if nothing is fused."""
    last_reader = {id(atom): eqn for eqn in jaxpr.eqns for atom in eqn.invars}
    results = set(map(id, jaxpr.outvars))
    alive: dict[Var, int] = {}
    total = highest = 0
    for eqn in jaxpr.eqns:
        inside = max(map(peak, jaxprs_in_params(eqn.params)), default=0)
        is_stored = eqn.primitive.name not in _NEVER_STORED
        made = {var: size_of([var.aval]) for var in eqn.outvars if is_stored}
        highest = max(highest, total + inside + is_stored * _computed(eqn))
        alive |= made
        total += sum(made.values())
        for var in (*eqn.invars, *eqn.outvars):
            if isinstance(var, Var) and last_reader.get(id(var), eqn) is eqn:
                total -= 0 if id(var) in results else alive.pop(var, 0)
    return highest
