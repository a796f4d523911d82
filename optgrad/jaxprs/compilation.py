"""Compile a function that is made anew at every call, without compiling it at every call."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend.core import Jaxpr, get_opaque_trace_state

from optgrad.jaxprs.editing import edited
from optgrad.jaxprs.fingerprints import fingerprint
from optgrad.jaxprs.interpreter import interpret
from optgrad.jaxprs.lapack import one_matrix_at_a_time

# XLA's older code generator takes about half the time. Later versions of JAX do not have it.
QUICK_CPU_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


@functools.cache
def _are_known(options: tuple[tuple[str, Any], ...]) -> bool:
    try:
        jax.jit(lambda: None).lower().compile(dict(options))
    except jax.errors.JaxRuntimeError:
        return False
    return True


def known_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of the compiler options that this XLA has. They change speed, and nothing else."""
    if _are_known(tuple(options.items())):
        return options
    return dict(option for option in options.items() if _are_known((option,)))


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)


def _jit(jaxpr: Jaxpr, options: dict[str, Any] | None = None) -> Any:
    return jax.jit(lambda inputs: interpret(jaxpr, inputs), inline=True, compiler_options=options)


@functools.lru_cache(maxsize=16)
def _remembered_jit(keyed: _Keyed, backend: str) -> Any:
    if backend != "cpu":
        return _jit(keyed.jaxpr)
    # A direct call spends far longer on compiling than on running.
    options = QUICK_CPU_OPTIONS | {"xla_backend_optimization_level": 1}
    return _jit(edited(keyed.jaxpr, one_matrix_at_a_time), known_options(options))


def _is_outermost() -> bool:
    """Whether no `jit`, `vmap` or other transformation is under way."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(state == get_opaque_trace_state())


def compiled(function: Callable[..., Any], *args: Any) -> Any:
    """`jax.jit(function)(*args)`, with arrays in the closure passed in and not compiled in.

    The function is traced every time, and compiled only if it computes something new.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    inputs, jaxpr = [*traced.consts, *jax.tree.leaves(args)], traced.jaxpr
    # Compiler options need a top-level jit. And fingerprints leave out custom derivatives, which an
    # outer transformation might still use.
    if _is_outermost():
        run = _remembered_jit(_Keyed(fingerprint(jaxpr), jaxpr), jax.default_backend())
    else:
        run = _jit(jaxpr)
    return jax.tree.structure(shapes).unflatten(run(inputs))
