"""Tell a fit that is badly conditioned from one that is singular.

In float32, a quadratic in the years 1990 to 2020 has a curvature far below the rounding in its
Hessian's entries. Products with the Hessian still resolve it, since they go through the residuals,
which round far less. So they give a way down that the model misses. The loss falls along it very
slowly, but steadily, and just as the gradient foretells.
"""

import jax
import jax.numpy as jnp

from optgrad.second_order.conjugate_gradients import Shift, solve_shifted
from optgrad.second_order.derivatives import OfVector
from optgrad.second_order.factorization import epsilon
from optgrad.second_order.valleys import Ground

_MAX_PRODUCTS = 200
# The loss is tried where it should have fallen by these multiples of the least that counts.
_MULTIPLES = (16, 64, 256)


def undamped_step(product: OfVector, ground: Ground) -> jax.Array:
    """The Newton step with next to no shift, as far as conjugate gradients get with it."""
    gradient, units = ground.point.gradient, ground.units
    eps, scale = epsilon(gradient), jnp.where(units.steepness > 0, units.steepness, units.scale)
    target = -gradient / scale
    least_shift = jnp.asarray(eps**2, gradient.dtype)
    solution, _, _ = solve_shifted(
        lambda vector: product(vector / scale) / scale,
        lambda vector: vector,
        target / abs(target).max(initial=jnp.finfo(target.dtype).tiny),
        Shift(least_shift, jnp.zeros_like(target)),
        max_shift=least_shift,
        accuracy=eps,
        max_products=_MAX_PRODUCTS,
    )
    return solution / scale


def telling_distances(ground: Ground, rays: jax.Array) -> jax.Array:
    """For each ray, a row of distances at which its slope should show. Zeros if it never will."""
    point, eps = ground.point, epsilon(rays)
    descents = -rays @ point.gradient
    # Rounding the data of a singular fit leaves about this much slope.
    lengths = jnp.linalg.norm(rays * ground.units.steepness, axis=1)
    is_sloping = descents > 2 * eps * jnp.sqrt(abs(point.value)) * lengths
    # That estimate needs a loss that is more than its own rounding.
    is_sloping &= abs(point.value) > ground.near.rounding.total
    shortest = ground.least_foretold_fall / descents
    shortest = jnp.where(is_sloping & (shortest < 1 / eps), shortest, 0)
    return shortest[:, None] * jnp.asarray(_MULTIPLES, rays.dtype)


def falls_as_foretold(
    ground: Ground, rays: jax.Array, distances: jax.Array, rises: jax.Array
) -> jax.Array:
    """Whether the loss matches the slope of some ray at one of its `telling_distances`."""
    foretold = distances * (rays @ ground.point.gradient)[:, None]
    return (abs(rises - foretold) < -foretold / 2).any()
