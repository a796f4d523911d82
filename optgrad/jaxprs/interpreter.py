"""Traced functions: reading them, and running them under other rules."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

Rule = Callable[[JaxprEqn, list[Any]], list[Any]]

# Calls that only wrap a body, by the parameter that holds it.
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# A checkpoint is one too, but it must stay in a program whose memory it is there to save.
WRAPPERS = CALLS | {"remat2": "jaxpr", "closed_call": "call_jaxpr"}
ELEMENTWISE = frozenset({
    "abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh",
    "cbrt", "ceil", "clamp", "complex", "conj", "convert_element_type", "copy", "cos", "cosh",
    "digamma", "div", "eq", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt",
    "imag", "integer_pow", "is_finite", "le", "lgamma", "log", "log1p", "logistic", "lt", "max",
    "min", "mul", "name", "ne", "neg", "not", "one_minus_square", "or", "polynomial", "pow",
    "real", "reduce_precision", "rem", "round", "rsqrt", "select_n", "shift_left",
    "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sqrt", "square",
    "stop_gradient", "sub", "tan", "tanh", "xor",
})  # fmt: skip


class ScanParts(NamedTuple):
    """Where the three kinds of a scan's operands lie. Its outputs begin with the carry."""

    consts: slice
    carry: slice
    xs: slice
    carry_size: int

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "ScanParts":
        # The parameters that say this differ between versions of JAX. The ranks do not.
        def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

        body = eqn.params["jaxpr"].jaxpr
        carry_size = count_unstacked(eqn.outvars, body.outvars)
        first_x = count_unstacked(eqn.invars, body.invars)
        first_carry = first_x - carry_size
        return cls(
            slice(first_carry), slice(first_carry, first_x), slice(first_x, None), carry_size
        )


class WhileParts(NamedTuple):
    """Where the three kinds of a while loop's operands lie."""

    test_consts: slice
    body_consts: slice
    carry: slice

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "WhileParts":
        middle = eqn.params["cond_nconsts"]
        end = middle + eqn.params["body_nconsts"]
        return cls(slice(middle), slice(middle, end), slice(end, None))


def as_closed(body: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    return body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, [])


def is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def has_tracers(values: Iterable[Any]) -> bool:
    """Whether any value belongs to a trace, as a trace's constant does if it closed over one."""
    return any(isinstance(value, jax.core.Tracer) for value in values)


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


def inlined(function: Callable[[], Any], rule: Rule = bind) -> Any:
    """The result of `function()`, with jitted calls opened up and `rule` used for each step."""

    def opening(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        if eqn.primitive.name != "jit":
            return rule(eqn, inputs)
        return call(eqn.params["jaxpr"], inputs, opening)

    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.structure(shapes).unflatten(call(traced, [], opening))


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
    return not has_tracers(consts)


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def primitives(jaxpr: Jaxpr) -> set[str]:
    """The names of the primitives, at any depth."""
    return {eqn.primitive.name for eqn in equations(jaxpr)}
