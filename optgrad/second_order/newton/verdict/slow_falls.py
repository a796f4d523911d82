"""Tell a fit that is badly conditioned from one that is singular.

In float32, a quadratic in the years 1990 to 2020 has a curvature far below the rounding in its
Hessian's entries. Products with the Hessian still resolve it, since they go through the residuals,
which round far less. So they give a way down that the model misses. The loss falls along it very
slowly, but steadily, and just as the gradient predicts.
"""

import jax
import jax.numpy as jnp

from optgrad.second_order.hessian.derivatives import OfVector
from optgrad.second_order.hessian.factorization import epsilon
from optgrad.second_order.newton.verdict.conjugate_gradients import Shift, solve_shifted
from optgrad.second_order.newton.verdict.valleys import Baseline

_MAX_PRODUCTS = 200
# The loss is tried where it should have fallen by these multiples of the least that counts.
_MULTIPLES = (16, 64, 256)


def undamped_step(product: OfVector, baseline: Baseline) -> jax.Array:
    """The Newton step with next to no shift, as far as conjugate gradients get with it."""
    gradient, units = baseline.point.gradient, baseline.units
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


def probing_distances(baseline: Baseline, rays: jax.Array) -> jax.Array:
    """For each ray, a row of distances at which its slope should show. Zeros if it never will."""
    point, eps = baseline.point, epsilon(rays)
    descents = -rays @ point.gradient
    # Rounding the data of a singular fit leaves about this much slope.
    lengths = jnp.linalg.norm(rays * baseline.units.steepness, axis=1)
    is_sloping = descents > 2 * eps * jnp.sqrt(abs(point.value)) * lengths
    # That estimate needs a loss that is more than its own rounding.
    is_sloping &= abs(point.value) > baseline.near.rounding.total
    shortest = baseline.least_predicted_fall / descents
    shortest = jnp.where(is_sloping & (shortest < 1 / eps), shortest, 0)
    return shortest[:, None] * jnp.asarray(_MULTIPLES, rays.dtype)


def falls_as_predicted(
    baseline: Baseline, rays: jax.Array, distances: jax.Array, rises: jax.Array
) -> jax.Array:
    """Whether the loss matches the slope of some ray at one of its `probing_distances`."""
    predicted = distances * (rays @ baseline.point.gradient)[:, None]
    return (abs(rises - predicted) < -predicted / 2).any()
