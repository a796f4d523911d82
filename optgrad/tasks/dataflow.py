"""Which values of a traced function are computed from which."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Literal


def has_tracers(values: Iterable[Any]) -> bool:
    """Whether any value belongs to a trace, as a trace's constant does if it closed over one."""
    return any(isinstance(value, jax.core.Tracer) for value in values)


def are_among(atoms: Sequence[Any], variables: set[Any]) -> list[bool]:
    """For each input or output of an equation, whether it is one of `variables`."""
    return [not isinstance(atom, Literal) and atom in variables for atom in atoms]


def computed_from(jaxpr: Jaxpr, sources: Iterable[Any]) -> set[Any]:
    """The source variables, and every variable of `jaxpr` that may depend on them."""
    reached = set(sources)
    for eqn in jaxpr.eqns:
        if any(are_among(eqn.invars, reached)):
            reached.update(eqn.outvars)
    return reached
