"""Keep LAPACK from deadlocking a CPU.

Given a stack of matrices, a routine hands them to XLA's thread pool and waits, though it is running
in that pool itself. Once there are as many such calls as threads, none is left to do the work.
"""

import functools
import math
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from optgrad.jaxprs.editing import calling
from optgrad.jaxprs.interpreter import bind

LAPACK = frozenset({
    "cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "ormqr",
    "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve",
})  # fmt: skip


def stack_shape(eqn: JaxprEqn) -> tuple[int, ...]:
    """The leading axes that all of a routine's operands share."""
    return tuple(max((atom.aval.shape for atom in eqn.invars), key=len)[:-2])


def _looped(eqn: JaxprEqn, *operands: jax.Array) -> list[Any]:
    stack = stack_shape(eqn)
    flat = [x.reshape(math.prod(stack), *x.shape[len(stack) :]) for x in operands]
    results = lax.map(functools.partial(bind, eqn), flat)
    return [x.reshape(*stack, *x.shape[1:]) for x in results]


def one_matrix_at_a_time(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations, with a loop around each LAPACK routine that is given a stack."""
    return [
        calling(eqn, functools.partial(_looped, eqn))
        if eqn.primitive.name in LAPACK and math.prod(stack_shape(eqn)) > 1
        else eqn
        for eqn in jaxpr.eqns
    ]
