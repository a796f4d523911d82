"""Compile a function that is made anew at every call, without compiling it at every call."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend.core import Jaxpr

from optgrad.jaxprs.fingerprints import fingerprint
from optgrad.jaxprs.interpreter import interpret


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)


def _jit(jaxpr: Jaxpr) -> Any:
    return jax.jit(lambda inputs: interpret(jaxpr, inputs), inline=True)


@functools.lru_cache(maxsize=16)
def _remembered_jit(keyed: _Keyed) -> Any:
    return _jit(keyed.jaxpr)


def compiled(function: Callable[..., Any], *args: Any) -> Any:
    """`jax.jit(function)(*args)`, with arrays in the closure passed in and not compiled in.

    The function is traced every time, and compiled only if it computes something new.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    inputs, jaxpr = [*traced.consts, *jax.tree.leaves(args)], traced.jaxpr
    # Fingerprints leave out custom derivatives, which an outer transformation might still use.
    is_final = not any(isinstance(each, jax.core.Tracer) for each in inputs)
    run = _remembered_jit(_Keyed(fingerprint(jaxpr), jaxpr)) if is_final else _jit(jaxpr)
    return jax.tree.structure(shapes).unflatten(run(inputs))
