"""Keep LAPACK from deadlocking a CPU.

Given a stack of matrices, a routine hands them to XLA's thread pool and waits, though it is running
in that pool itself. Once there are as many such calls as threads, none is left to do the work.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from optgrad.compiler.jaxprs.families import LAPACK, stack_shape
from optgrad.compiler.jaxprs.interpreter import bind


def _looped(eqn: JaxprEqn, *operands: jax.Array) -> list[Any]:
    stack = stack_shape(eqn)
    flat = [x.reshape(math.prod(stack), *x.shape[len(stack) :]) for x in operands]
    results = lax.map(functools.partial(bind, eqn), flat)
    return [x.reshape(*stack, *x.shape[1:]) for x in results]


def one_matrix_at_a_time(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """A loop in place of a LAPACK routine that is given a stack."""
    is_stacked = eqn.primitive.name in LAPACK and math.prod(stack_shape(eqn)) > 1
    return functools.partial(_looped, eqn) if is_stacked else None
