"""Linear algebra on Hessians that may be singular, indefinite or badly scaled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from optgrad.compiler import one_at_a_time

# A naturally scaled matrix that this does not make positive definite is not finite.
LARGEST_SHIFT = 1e12


def epsilon(array: jax.Array) -> float:
    """The gap between 1 and the next number of the array's type."""
    return float(jnp.finfo(array.dtype).eps)


def natural_scale(hessian: jax.Array) -> jax.Array:
    """Units d for the variables, in which no entry of H / ddᵀ is above 1 in size.

    For a positive definite H this is √diag(H), which makes Newton's safeguards independent of how
    the problem was scaled.
    """
    scale = jnp.sqrt(abs(jnp.diag(hessian)))
    largest = scale.max(initial=0)
    scale = jnp.where(scale > 0, scale, jnp.where(largest > 0, largest, 1))
    return scale * jnp.sqrt(abs(scaled(hessian, scale)).max(axis=1, initial=1))


def scaled(hessian: jax.Array, scale: jax.Array) -> jax.Array:
    return hessian / scale / scale[:, None]


def add_diagonal(matrix: jax.Array, diagonal: Any) -> jax.Array:
    return matrix + jnp.eye(len(matrix), dtype=matrix.dtype) * diagonal


@one_at_a_time
def cholesky(matrix: jax.Array) -> jax.Array:
    """The lower factor, or NaN if the symmetric matrix is not positive definite."""
    # LAPACK is column-major, so handing it the transpose spares a copy.
    return lax.linalg.cholesky(matrix.T, symmetrize_input=False)


@one_at_a_time
def solve(factor: jax.Array, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The x with L·Lᵀ·x = vector, and L⁻¹x."""
    half = solve_triangular(factor, vector, lower=True)
    whole = solve_triangular(factor, half, lower=True, trans="T")
    return whole, solve_triangular(factor, whole, lower=True)


@one_at_a_time
def eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(matrix, symmetrize_input=False)
    return values, vectors


class Definite(NamedTuple):
    """The Cholesky factor of a matrix, after its diagonal was raised to make it positive definite.

    Attributes:
        shift: The share of each row's size that was added.
        added_diagonal: What that came to.
    """

    shift: jax.Array
    added_diagonal: jax.Array
    factor: jax.Array


def least_shift(matrix: jax.Array) -> float:
    """The shift that every matrix gets. It is about the rounding in the matrix's entries."""
    return 4 * epsilon(matrix)


def next_shift(shift: jax.Array) -> jax.Array:
    """The shift to try when one has failed. Tiny ones grow faster, to save attempts."""
    return jnp.maximum(8 * shift, shift**0.75)


def make_definite(matrix: jax.Array, give_up_above: float = LARGEST_SHIFT) -> Definite:
    """Factor a naturally scaled matrix, with a shift that grows until that works."""
    size = jnp.maximum(abs(matrix).max(axis=1, initial=0) ** 2, abs(jnp.diag(matrix)))
    size = jnp.where(size > 0, size, 1)

    def with_shift(shift: jax.Array) -> Definite:
        return Definite(shift, shift * size, cholesky(add_diagonal(matrix, shift * size)))

    found: Definite = lax.while_loop(
        lambda last: jnp.isnan(jnp.diag(last.factor)).any() & (last.shift < give_up_above),
        lambda last: with_shift(next_shift(last.shift)),
        with_shift(jnp.asarray(least_shift(matrix), matrix.dtype)),
    )
    return found


def only_if(
    is_needed: jax.Array, compute: Callable[[jax.Array], Any], matrix: jax.Array, otherwise: Any
) -> Any:
    """`compute(matrix)` if needed. Unlike `lax.cond`, under `vmap` it is skipped if none is."""

    def once(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        is_pending, _ = carry
        # Reading the carry keeps XLA from hoisting the work out of the loop.
        return jnp.asarray(False), compute(jnp.where(is_pending, matrix, 0))

    return lax.while_loop(lambda carry: carry[0], once, (is_needed, otherwise))[1]
