"""The quadratic model of a loss at a point: its Newton step, and the directions it knows least of.

The Hessian is either formed, or known only by its products. Everything after that is the same.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optgrad.second_order.hessian.derivatives import OfVector
from optgrad.second_order.hessian.factorization import (
    add_diagonal,
    epsilon,
    least_shift,
    make_definite,
    scaled,
    solve,
)
from optgrad.second_order.newton.verdict.conjugate_gradients import Shift, solve_shifted

# Without the matrix, its rows are sized in so many rounds of so many products with random signs.
_SIZING_ROUNDS, _SIZING_PRODUCTS = 4, 12
# Enough for any spectrum with a condition number of about 10⁵, and for most that are far worse.
_MAX_PRODUCTS = 3000
# About the chance that a random vector lies too nearly orthogonal to a direction to reveal it.
_CHANCE_OF_A_MISS = 1e-3


class Hessian(NamedTuple):
    """A Hessian as the model needs it.

    Attributes:
        product: Multiplies by it.
        precise_product_at: Given the point, multiplies by it without the matrix's rounding.
        steepness: The square root of each variable's own curvature.
        preconditioner: Given a scale d, a guess at the inverse of H / ddᵀ.
    """

    product: OfVector
    precise_product_at: Callable[[jax.Array], OfVector]
    steepness: jax.Array
    preconditioner: Callable[[jax.Array], OfVector]

    @classmethod
    def from_matrix(
        cls, matrix: jax.Array, product_at: Callable[[jax.Array], OfVector]
    ) -> "Hessian":
        def preconditioner(scale: jax.Array) -> OfVector:
            # Without the solver's own shift, the inverse of a faded curvature would overflow.
            factor = make_definite(add_diagonal(scaled(matrix, scale), least_shift(matrix))).factor
            return lambda vector: solve(factor, vector)[0]

        steepness = jnp.sqrt(abs(jnp.diag(matrix)))
        return cls(lambda vector: matrix @ vector, product_at, steepness, preconditioner)

    @classmethod
    def from_products(cls, product: OfVector, point: jax.Array) -> "Hessian":
        """The diagonal is not known, so the scale that gives all rows one length stands in."""
        signs = jnp.sign(random_like(point))

        def rescale(round_number: jax.Array, steepness: jax.Array) -> jax.Array:
            scale = jnp.where(steepness > 0, steepness, 1)

            def add_product(number: jax.Array, total: jax.Array) -> jax.Array:
                other_signs = jnp.roll(signs, round_number * _SIZING_PRODUCTS + number)
                return total + abs(product(other_signs / scale))

            total = lax.fori_loop(0, _SIZING_PRODUCTS, add_product, jnp.zeros_like(point))
            return jnp.sqrt(total / _SIZING_PRODUCTS) * jnp.sqrt(scale)

        steepness = lax.fori_loop(0, _SIZING_ROUNDS, rescale, jnp.ones_like(point))
        return cls(product, lambda point: product, steepness, lambda scale: lambda vector: vector)


class Units(NamedTuple):
    """What counts as large for each variable.

    Attributes:
        sizes: A long way for it to move.
        steepness: The square root of its own curvature, which may be 0.
        scale: The same, but no less than rounding in the other variables could account for.
    """

    sizes: jax.Array
    steepness: jax.Array
    scale: jax.Array

    @classmethod
    def of(
        cls, position: jax.Array, steepness: jax.Array, travel: jax.Array, loss_unit: jax.Array
    ) -> "Units":
        """How far the variables and the loss have come sets the scale for any that head for 0."""
        sizes = abs(position) + jnp.minimum(travel, 1)
        sizes = jnp.where(sizes > 0, sizes, 1)
        steepest = (steepness * jnp.minimum(abs(position), 1)).max()
        steepest = jnp.maximum(steepest, jnp.sqrt(loss_unit))
        # At a minimum such as that of (ab)², a variable's curvature vanishes together with the
        # gradient. Scaled up to 1, what is left of it would look like a saddle.
        floor = 4 * epsilon(sizes) ** 0.25 * steepest / jnp.maximum(sizes, 1)
        scale = jnp.maximum(steepness, floor)
        scale = jnp.where(scale > 0, scale, 1 / sizes)
        # A variable that has stayed near 0 is measured by how far it must go to matter, up to 1.
        return cls(jnp.maximum(sizes, jnp.minimum(steepest / scale, 1)), steepness, scale)

    def distance(self, move: jax.Array) -> jax.Array:
        """The farthest that a move takes any variable, as a share of its size."""
        return (abs(move) / self.sizes).max(axis=-1)

    def stretched(self, vector: jax.Array) -> jax.Array:
        """`vector`, stretched until one of its entries is as large as its variable."""
        longest = self.distance(vector)[..., None]
        return vector / jnp.where(longest > 0, longest, 1)


class Model(NamedTuple):
    """What the Hessian says about a point.

    Attributes:
        step: The Newton step, with the Hessian's diagonal raised by `shift`.
        gain: The fall in the loss that the step should bring.
        directions: Rows that are stretched to the variables' sizes, or zero. In order: the step;
            a random mix of the flattest directions; the flattest for the variables' sizes; a
            random one; the flat part of the way out from the origin; and one that curves down.
        curvatures: The second derivative along each.
        shift: What makes the scaled Hessian positive definite, up to the most that was allowed.
        is_solved: Whether the equations behind all this were solved.
    """

    step: jax.Array
    gain: jax.Array
    directions: jax.Array
    curvatures: jax.Array
    shift: jax.Array
    is_solved: jax.Array


def random_like(point: jax.Array) -> jax.Array:
    """A fixed vector in which every variable has a fair part, and no two have the same."""
    # NumPy's numbers take no time to compile.
    rng = np.random.default_rng(0)
    entries = rng.choice([-1, 1], point.size) * rng.uniform(0.5, 1, point.size)
    return jnp.asarray(entries, point.dtype)


def model_at(
    point: jax.Array,
    gradient: jax.Array,
    hessian: Hessian,
    units: Units,
    *,
    max_shift: Any,
    is_wanted: jax.Array,
) -> Model:
    """Solve for the Newton step and the flat directions. If not `is_wanted`, skip the work."""
    scale, precondition = units.scale, hessian.preconditioner(units.scale)
    accuracy = _CHANCE_OF_A_MISS / point.size**0.5

    # Solving with the Hessian magnifies the flat directions in a vector: inverse iteration. All
    # four solves share one loop, so that the products are compiled once.
    def solve_next(number: jax.Array, carry: Any) -> Any:
        solutions, shift, all_solved = carry
        step_and_flat = units.stretched(solutions[:2] / scale).sum(axis=0)
        targets = [
            -gradient / scale,
            random_like(point),
            step_and_flat / units.sizes / (units.sizes * scale),
            point * scale,
        ]
        target = jnp.where(is_wanted & all_solved, lax.select_n(number, *targets), 0)
        # On a plateau the squares of the gradient would underflow, and the directions overflow.
        magnitude = abs(target).max()
        solution, shift, is_solved = solve_shifted(
            lambda vector: hessian.product(vector / scale) / scale,
            precondition,
            target / jnp.where(magnitude > 0, magnitude, 1),
            shift,
            max_shift=max_shift,
            accuracy=accuracy,
            max_products=_MAX_PRODUCTS,
        )
        solution *= jnp.where(number == 0, magnitude, 1)
        return solutions.at[number].set(solution), shift, all_solved & is_solved

    no_shift = Shift(jnp.asarray(least_shift(point), point.dtype), jnp.zeros_like(point))
    start = jnp.zeros((4, point.size), point.dtype), no_shift, jnp.asarray(True)
    solutions, shift, is_solved = lax.fori_loop(jnp.int32(0), jnp.int32(4), solve_next, start)
    step = solutions[0] / scale
    anywhere = random_like(point) * units.sizes * scale
    rows = jnp.vstack([solutions[:3], anywhere, solutions[3], shift.cause])
    directions = units.stretched(rows / scale)
    curvatures = lax.map(lambda direction: direction @ hessian.product(direction), directions)
    return Model(step, -gradient @ step / 2, directions, curvatures, shift.size, is_solved)
