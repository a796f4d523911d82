"""Which values of a traced function depend on which."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from optgrad.compiler.jaxprs.families import ScanParts, WhileParts
from optgrad.compiler.jaxprs.interpreter import call

Tags = frozenset[str]
NO_TAGS: Tags = frozenset()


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


def depends(jaxpr: Jaxpr, sources: Iterable[Any]) -> bool:
    """Whether any output may depend on the source variables."""
    return any(are_among(jaxpr.outvars, computed_from(jaxpr, sources)))


def _tags(value: Any) -> Tags:
    """Literals and constants arrive as their values, and carry no tags."""
    return value if isinstance(value, frozenset) else NO_TAGS


def settled(step: Callable[[list[Tags]], Sequence[Tags]], carry: list[Tags]) -> list[Tags]:
    """The tags that a loop's carry has after any number of steps."""
    while (grown := list(map(operator.or_, carry, step(carry)))) != carry:
        carry = grown
    return carry


def _scan(eqn: JaxprEqn, tags: list[Tags]) -> list[Tags]:
    parts = ScanParts.of(eqn)

    def body(carry: list[Tags]) -> list[Tags]:
        return propagate(eqn.params["jaxpr"], [*tags[parts.consts], *carry, *tags[parts.xs]])

    carry = settled(body, tags[parts.carry])
    return [*carry, *body(carry)[parts.carry_size :]]


def _while(eqn: JaxprEqn, tags: list[Tags]) -> list[Tags]:
    parts = WhileParts.of(eqn)

    def body(carry: list[Tags]) -> list[Tags]:
        (condition,) = propagate(eqn.params["cond_jaxpr"], [*tags[parts.test_consts], *carry])
        results = propagate(eqn.params["body_jaxpr"], [*tags[parts.body_consts], *carry])
        return [result | condition for result in results]

    return settled(body, tags[parts.carry])


def _rule(eqn: JaxprEqn, inputs: list[Any]) -> list[Tags]:
    tags = list(map(_tags, inputs))
    match eqn.primitive.name:
        case "jit":
            return propagate(eqn.params["jaxpr"], tags)
        case "scan":
            return _scan(eqn, tags)
        case "while":
            return _while(eqn, tags)
        case "cond":
            index, *operands = tags
            branches = [propagate(branch, operands) for branch in eqn.params["branches"]]
            return [index.union(*results) for results in zip(*branches, strict=True)]
    return [functools.reduce(operator.or_, tags, NO_TAGS)] * len(eqn.outvars)


def propagate(closed: ClosedJaxpr, tags: Sequence[Tags]) -> list[Tags]:
    """For each output, the tags of all the arguments that it may depend on.

    It sees through calls and loops, and errs toward too many: an output without a tag is one that
    `vmap` would leave unmapped.
    """
    return list(map(_tags, call(closed, tags, _rule)))
