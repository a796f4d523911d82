"""The options that XLA compiles with. They change speed, and nothing else."""

import functools
from typing import Any

import jax

from optgrad.compiler.target import Target

# XLA's older code generator takes about half the time. Later versions of JAX do not have it.
QUICK_CPU_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# Estimated seconds of work, below which machine code is not worth optimizing at all (it then runs
# tens of times slower), or not worth the better code generator (it then runs up to twice as slow).
_UNOPTIMIZED_SECONDS, _QUICK_SECONDS = 0.001, 1.5


def compiler_options(target: Target, seconds: float) -> dict[str, Any]:
    """Options for a program that will run for about this long in all."""
    if not target.is_cpu:
        return {}
    options = {
        # The wider vectors run up to a tenth faster, and take a sixth longer to compile.
        "xla_cpu_prefer_vector_width": 256 if seconds < _QUICK_SECONDS else 512,
        # Higher levels unroll more, which can double the time to compile and runs no faster.
        "xla_backend_optimization_level": int(seconds > _UNOPTIMIZED_SECONDS),
        # Some versions drop optimization barriers before fusion, which is where ours are needed.
        # The pass that makes one kernel of a tiny loop then fails on them.
        "xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting",
    }
    return options | (QUICK_CPU_OPTIONS if seconds < _QUICK_SECONDS else {})


@functools.cache
def _are_known(options: tuple[tuple[str, Any], ...]) -> bool:
    try:
        jax.jit(lambda: None).lower().compile(dict(options))
    except jax.errors.JaxRuntimeError:
        return False
    return True


def known_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of the compiler options that this XLA has."""
    if _are_known(tuple(options.items())):
        return options
    return dict(option for option in options.items() if _are_known((option,)))


def compile_with(lowered: Any, options: dict[str, Any]) -> Any:
    """Compile a lowered program, with as many of the options as this XLA has."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError:
        if (known := known_options(options)) == options:
            raise
        return lowered.compile(known)
