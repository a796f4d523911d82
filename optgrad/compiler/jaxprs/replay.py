"""Trace a function, and call it again through its trace."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from optgrad.compiler.jaxprs.interpreter import Rule, bind, call, interpret, primitives
from optgrad.compiler.jaxprs.values import is_concrete

T = TypeVar("T")


def trace_call(function: Callable[..., Any], *args: Any) -> tuple[ClosedJaxpr, Callable[..., Any]]:
    """The trace of a call, and the function that puts its flat results back into their tree."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    return traced, jax.tree.structure(shapes).unflatten


def opening_jits(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """A rule for `interpret` that replaces each jitted call by its body."""
    if eqn.primitive.name != "jit":
        return bind(eqn, inputs)
    return call(eqn.params["jaxpr"], inputs, opening_jits)


def replayed(
    function: Callable[..., Any],
    *args: Any,
    change: Callable[[ClosedJaxpr], ClosedJaxpr] = lambda traced: traced,
    rule: Rule = bind,
) -> Any:
    """`function(*args)`, computed from its trace after `change`, with `rule` for each equation."""
    traced, rebuild = trace_call(function, *args)
    return rebuild(call(change(traced), jax.tree.leaves(args), rule))


def without_leaks(trace: Callable[[], T]) -> T | None:
    """What `trace` returns, or None if the code that it traces uses a value of an ended trace.

    `trace` returns a closed jaxpr, or a list of them. Such a value fails at once, or else becomes
    one of their constants.
    """
    try:
        traced = trace()
    except jax.errors.UnexpectedTracerError:
        return None
    every: list[Any] = traced if isinstance(traced, list) else [traced]
    return traced if is_concrete([each.consts for each in every]) else None


def is_replayable(traced: ClosedJaxpr) -> bool:
    """Whether a traced scalar function can still be differentiated by its arguments.

    It cannot if a custom derivative closes over one of its values, which ended with the trace.
    """
    jaxpr = traced.jaxpr
    if not any(name.startswith(("custom_", "call_hi")) for name in primitives(jaxpr)):
        return True
    gradient = jax.grad(lambda args, consts: interpret(jaxpr, consts + args)[0], allow_int=True)
    shapes = [[var.aval for var in each] for each in (jaxpr.invars, jaxpr.constvars)]
    return without_leaks(lambda: jax.make_jaxpr(gradient)(*shapes)) is not None
