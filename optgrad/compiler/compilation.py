"""Compile a function that is made anew at every call, without compiling it at every call."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend.core import Jaxpr, get_opaque_trace_state

from optgrad.compiler import options
from optgrad.compiler.jaxprs.fingerprints import fingerprint
from optgrad.compiler.jaxprs.interpreter import interpret
from optgrad.compiler.jaxprs.replay import trace_call
from optgrad.compiler.rewriter import Phase, Rewriter
from optgrad.compiler.target import Target


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)


def _jit(jaxpr: Jaxpr, options: dict[str, Any] | None = None) -> Any:
    return jax.jit(lambda inputs: interpret(jaxpr, inputs), inline=True, compiler_options=options)


@functools.lru_cache(maxsize=16)
def _remembered_jit(keyed: _Keyed, target: Target) -> Any:
    # A direct call spends far longer on compiling than on running.
    chosen = options.QUICK_CPU_OPTIONS | {"xla_backend_optimization_level": 1}
    safe = Rewriter.of(target, rewrites=False).rewrite(keyed.jaxpr, Phase.PROGRAM)
    return _jit(safe, options.known_options(chosen) if target.is_cpu else None)


def _is_outermost() -> bool:
    """Whether no `jit`, `vmap` or other transformation is under way."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(state == get_opaque_trace_state())


def compiled(function: Callable[..., Any], *args: Any) -> Any:
    """`jax.jit(function)(*args)`, with arrays in the closure passed in and not compiled in.

    The function is traced every time, and compiled only if it computes something new.
    """
    traced, rebuild = trace_call(function, *args)
    inputs, jaxpr = [*traced.consts, *jax.tree.leaves(args)], traced.jaxpr
    # Compiler options need a top-level jit. And fingerprints leave out custom derivatives, which an
    # outer transformation might still use.
    if _is_outermost():
        run = _remembered_jit(_Keyed(fingerprint(jaxpr), jaxpr), Target.default())
    else:
        run = _jit(jaxpr)
    return rebuild(run(inputs))
