"""Tell traced functions apart by what they compute."""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from optgrad.compiler.jaxprs.families import CALLS
from optgrad.compiler.jaxprs.values import is_key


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
        return eqn.primitive, eqn.ctx, _frozen(params), use(eqn.invars), define(eqn.outvars)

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
    return type(value).__name__, value


def digest(array: Any) -> str:
    """A hash of an array's type, shape and contents."""
    if is_key(array):
        array = jax.random.key_data(array)
    contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return f"{array.dtype}{array.shape}{hashlib.sha256(contents.data).hexdigest()}"
