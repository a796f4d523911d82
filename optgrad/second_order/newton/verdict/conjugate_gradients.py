"""Solve with a symmetric matrix that is known by its products, and find where it curves down.

Conjugate gradients cannot reduce the part of the residual that lies along an eigenvector of
negative curvature. So if they solve for a random vector and never meet such curvature, then almost
surely there is none. No fixed number of products can show that.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optgrad.second_order.hessian.derivatives import OfVector
from optgrad.second_order.hessian.factorization import next_shift


class Shift(NamedTuple):
    """How far the diagonal is raised, and the direction that last forced it up, or zeros."""

    size: jax.Array
    cause: jax.Array


class _Iterate(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    # The last residual's product with its preconditioned self.
    weight: jax.Array


def solve_shifted(
    product: OfVector,
    precondition: OfVector,
    target: jax.Array,
    shift: Shift,
    *,
    max_shift: Any,
    accuracy: Any,
    max_products: int,
) -> tuple[jax.Array, Shift, jax.Array]:
    """Solve (A + shift·I)·x = target, starting again with a larger shift wherever that curves down.

    Args:
        product: Multiplies by A.
        precondition: Multiplies by a positive definite guess at the inverse of A.
        shift: The shift to try first.
        max_shift: If this one curves down too, it gives up, with x as far as it had come.
        accuracy: The length of the residual to reach, as a share of the target's.

    Returns:
        x, the shift that was reached, and whether the residual is small enough.
    """
    enough = accuracy**2 * (target @ target)
    zeros = jnp.zeros_like(target)
    start = _Iterate(zeros, target, zeros, jnp.ones((), target.dtype))

    def advance(carry: tuple[_Iterate, Shift, int]) -> tuple[_Iterate, Shift, int]:
        last, shift, products = carry
        guess = precondition(last.residual)
        weight = last.residual @ guess
        direction = guess + weight / last.weight * last.direction
        image = product(direction) + shift.size * direction
        curvature = direction @ image
        length = weight / curvature
        advanced = _Iterate(
            last.solution + length * direction, last.residual - length * image, direction, weight
        )
        # The largest shift that is allowed gets its turn before any that is larger.
        larger = next_shift(shift.size)
        larger = jnp.where(shift.size < max_shift, jnp.minimum(larger, max_shift), larger)
        kept = jnp.where(larger > max_shift, last.solution, 0)
        restarted = start._replace(solution=kept), Shift(larger, direction)
        iterate, shift = jax.tree.map(
            lambda a, b: jnp.where(curvature <= 0, a, b), restarted, (advanced, shift)
        )
        return iterate, shift, products + 1

    def goes_on(carry: tuple[_Iterate, Shift, int]) -> jax.Array:
        last, shift, products = carry
        is_unsolved = last.residual @ last.residual > enough
        return is_unsolved & (shift.size <= max_shift) & (products < max_products)

    end, shift, _ = lax.while_loop(goes_on, advance, (start, shift, 0))
    return end.solution, shift, end.residual @ end.residual <= enough
