"""Walk through a traced function, with a rule of one's own for each equation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

Rule = Callable[[JaxprEqn, list[Any]], list[Any]]


def as_closed(body: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    return body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, [])


def bind(eqn: JaxprEqn, inputs: list[Any], **changes: Any) -> list[Any]:
    """Apply an equation to new inputs, optionally with some of its parameters changed."""
    # The context holds the settings that it was traced under, such as the kind of random numbers.
    with eqn.ctx.manager:
        outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def interpret(jaxpr: Jaxpr, inputs: Sequence[Any], rule: Rule = bind) -> list[Any]:
    """Evaluate `jaxpr` on its constants followed by its arguments, with `rule` for each step."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, rule(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def call(body: Jaxpr | ClosedJaxpr, arguments: Sequence[Any], rule: Rule = bind) -> list[Any]:
    """Evaluate a jaxpr that brings its own constants."""
    closed = as_closed(body)
    return interpret(closed.jaxpr, [*closed.consts, *arguments], rule)


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def primitives(jaxpr: Jaxpr) -> set[str]:
    """The names of the primitives, at any depth."""
    return {eqn.primitive.name for eqn in equations(jaxpr)}
