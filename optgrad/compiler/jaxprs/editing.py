"""Edit the equations of a traced function, at any depth, without tracing it again."""

import operator
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

# Gives a jaxpr's new equations, which are the same objects wherever nothing changes.
Edit = Callable[[Jaxpr], list[JaxprEqn]]


def edited(jaxpr: Jaxpr | ClosedJaxpr, edit: Edit) -> Any:
    """`jaxpr` with `edit` applied to it and to every jaxpr inside it."""
    # JAX lowers a function once if all of its calls hold the same object.
    done: dict[int, Any] = {}

    def same(old: Any, new: Any) -> bool:
        return len(old) == len(new) and all(map(operator.is_, old, new))

    def inside(eqn: JaxprEqn) -> JaxprEqn:
        params = {name: visit(value) for name, value in eqn.params.items()}
        return eqn if same(eqn.params.values(), params.values()) else eqn.replace(params=params)

    def visit(value: Any) -> Any:
        if isinstance(value, tuple):
            parts = tuple(map(visit, value))
            # A linear solve keeps its jaxprs in a named tuple.
            return value if same(value, parts) else getattr(value, "_make", tuple)(parts)
        if isinstance(value, Jaxpr | ClosedJaxpr) and id(value) not in done:
            if isinstance(value, Jaxpr):
                eqns = edit(value.replace(eqns=list(map(inside, value.eqns))))
                done[id(value)] = value if same(value.eqns, eqns) else value.replace(eqns=eqns)
            else:
                body = visit(value.jaxpr)
                done[id(value)] = value if body is value.jaxpr else value.replace(jaxpr=body)
        return done.get(id(value), value)

    return visit(jaxpr)


def calling(eqn: JaxprEqn, function: Callable[..., Any]) -> JaxprEqn:
    """An equation that gets the outputs of `eqn` by calling `function` on its inputs."""
    with eqn.ctx.manager, jax.disable_jit(False):
        (call,) = jax.make_jaxpr(jax.jit(function))(*(atom.aval for atom in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def replacing(replacement: Callable[[JaxprEqn], Callable[..., Any] | None]) -> Edit:
    """The edit that makes each equation a call of `replacement(eqn)`, unless that is None."""

    def edit(jaxpr: Jaxpr) -> list[JaxprEqn]:
        pairs = ((eqn, replacement(eqn)) for eqn in jaxpr.eqns)
        return [eqn if function is None else calling(eqn, function) for eqn, function in pairs]

    return edit


def without_dead_code(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations that an output depends on, or that have an effect."""
    needed, kept = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            kept.append(eqn)
    return kept[::-1]
