"""Traced functions: running them under other rules, sizing them, and telling them apart."""

import hashlib
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

Rule = Callable[[JaxprEqn, list[Any]], list[Any]]

# Calls that only wrap a body, by the parameter that holds it.
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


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


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """A value that is equal for two jaxprs only if they compute the same thing.

    It covers literals and nested constants by content. Callbacks and other opaque parameters
    count by identity, so at worst a program is compiled again. Top-level constants are left out,
    since they are passed as arguments.
    """
    numbers: dict[Any, int] = {}

    def define(variables: Sequence[Any]) -> Hashable:
        for var in variables:
            numbers[var] = len(numbers)
        return tuple(var.aval for var in variables)

    def use(atoms: Sequence[Any]) -> Hashable:
        return tuple(
            (atom.aval, _frozen(atom.val)) if isinstance(atom, Literal) else numbers[atom]
            for atom in atoms
        )

    def step(eqn: JaxprEqn) -> Hashable:
        name = eqn.primitive.name
        # A call's derivative rules are made anew by every trace, and are never used again.
        params = eqn.params[CALLS[name]] if name in CALLS else sorted(eqn.params.items())
        return eqn.primitive, _frozen(params), use(eqn.invars), define(eqn.outvars)

    inputs = define([*jaxpr.constvars, *jaxpr.invars])
    return inputs, tuple(map(step, jaxpr.eqns)), use(jaxpr.outvars)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return fingerprint(value.jaxpr), _frozen(value.consts)
    if isinstance(value, Jaxpr):
        return fingerprint(value)
    if isinstance(value, tuple | list):
        return tuple(map(_frozen, value))
    if isinstance(value, float | complex):
        return repr(complex(value))
    if hasattr(value, "__array__") and not isinstance(value, type):
        return digest(value)
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value


def digest(array: Any) -> str:
    """A hash of an array's type, shape and contents."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return f"{array.dtype}{array.shape}{hashlib.sha256(contents.data).hexdigest()}"
