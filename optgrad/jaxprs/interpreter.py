"""Traced functions: running them under other rules, and sizing them."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

Rule = Callable[[JaxprEqn, list[Any]], list[Any]]

# Calls that only wrap a body, by the parameter that holds it.
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
ELEMENTWISE = frozenset({
    "abs", "add", "add_any", "and", "atan2", "clamp", "conj", "convert_element_type", "copy", "cos",
    "div", "eq", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "ge", "gt", "integer_pow",
    "is_finite", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not",
    "one_minus_square", "or", "pow", "rem", "rsqrt", "select_n", "shift_left",
    "shift_right_logical", "sign", "sin", "sqrt", "square", "stop_gradient", "sub", "tanh", "xor",
})  # fmt: skip
# A `while` loop does not say how often it runs.
_GUESSED_TRIPS = 20


def bind(eqn: JaxprEqn, inputs: list[Any], **changes: Any) -> list[Any]:
    """Apply an equation to new inputs, optionally with some of its parameters changed."""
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


def inlined(function: Callable[[], Any], rule: Rule = bind) -> Any:
    """The result of `function()`, with jitted calls opened up and `rule` used for each step."""

    def opening(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        if eqn.primitive.name != "jit":
            return rule(eqn, inputs)
        body = eqn.params["jaxpr"]
        return interpret(body.jaxpr, [*body.consts, *inputs], opening)

    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.structure(shapes).unflatten(interpret(traced.jaxpr, traced.consts, opening))


def is_replayable(traced: ClosedJaxpr) -> bool:
    """Whether a traced scalar function can still be differentiated by its arguments.

    It cannot if a custom derivative closes over one of its values, which ended with the trace.
    """
    jaxpr = traced.jaxpr
    gradient = jax.grad(lambda args, consts: interpret(jaxpr, consts + args)[0], allow_int=True)
    shapes = [[var.aval for var in each] for each in (jaxpr.invars, jaxpr.constvars)]
    try:
        consts = jax.make_jaxpr(gradient)(*shapes).consts
    except jax.errors.UnexpectedTracerError:
        return False
    return not any(isinstance(const, jax.core.Tracer) for const in consts)


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def depends(jaxpr: Jaxpr, sources: Collection[Any]) -> bool:
    """Whether any output is computed from the source variables."""
    reached = set(sources)
    for eqn in jaxpr.eqns:
        if any(not isinstance(atom, Literal) and atom in reached for atom in eqn.invars):
            reached.update(eqn.outvars)
    return any(not isinstance(atom, Literal) and atom in reached for atom in jaxpr.outvars)


def size_of(avals: Sequence[Any]) -> int:
    """The bytes in some arrays."""
    return sum(math.prod(a.shape) * a.dtype.itemsize for a in avals if hasattr(a, "dtype"))


def footprint(jaxpr: Jaxpr) -> int:
    """The bytes in every intermediate value: a generous bound on the working memory."""
    leaves = (eqn for eqn in equations(jaxpr) if eqn.primitive.name not in CALLS)
    return size_of([var.aval for eqn in leaves for var in eqn.outvars])


def traffic(jaxpr: Jaxpr) -> int:
    """The bytes that a call computes: its footprint, with a loop's counted on every trip."""
    total = 0
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        trips = {"scan": eqn.params.get("length"), "while": _GUESSED_TRIPS}.get(name, 1)
        total += trips * sum(map(traffic, jaxprs_in_params(eqn.params)))
        total += 0 if name in CALLS else size_of([var.aval for var in eqn.outvars])
    return total
