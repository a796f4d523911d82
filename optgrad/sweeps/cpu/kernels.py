"""Steer XLA toward its fastest kernels, once a whole chunk's program has been traced."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from optgrad.jaxprs import QUICK_CPU_OPTIONS, bind, calling, one_matrix_at_a_time
from optgrad.sweeps.cpu import products, threefry

# Estimated seconds of work, below which machine code is not worth optimizing at all (it then runs
# tens of times slower), or not worth the better code generator (it then runs up to twice as slow).
_UNOPTIMIZED_SECONDS, _QUICK_SECONDS = 0.001, 1.5
# An evaluation that runs for less than this loses more in compiling our kernels than they save.
BRIEF_EVALUATION_SECONDS = 0.2
# From this size on, XLA hands a reduction and the arithmetic before it to a library, which is slow
# at the arithmetic.
_LIBRARY_REDUCTION = 4096


def compiler_options(seconds: float) -> dict[str, Any]:
    """Options for a program that will run for about this long in all."""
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


def _reduce_alone(eqn: JaxprEqn, array: jax.Array) -> list[jax.Array]:
    return bind(eqn, [lax.optimization_barrier(array)])


def _faster(eqn: JaxprEqn) -> Callable[..., Any] | None:
    match eqn.primitive.name:
        case "random_bits" | "random_split" | "random_fold_in":
            return threefry.unrolled(eqn)
        case "dot_general" if products.is_of_matrices(eqn):
            return functools.partial(products.row_major, eqn)
        case "reduce_sum" | "reduce_max" if eqn.invars[0].aval.size >= _LIBRARY_REDUCTION:
            return functools.partial(_reduce_alone, eqn)
    return None


def choose_kernels(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations, each replaced by a faster or safer equal where there is one."""
    equations = one_matrix_at_a_time(jaxpr)
    return [calling(eqn, faster) if (faster := _faster(eqn)) else eqn for eqn in equations]


def edit_for_evaluation(seconds: float) -> Callable[[Jaxpr], list[JaxprEqn]]:
    """The edit for an evaluation that will run for about this long in all."""
    return choose_kernels if seconds > BRIEF_EVALUATION_SECONDS else one_matrix_at_a_time
