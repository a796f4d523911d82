"""One safeguarded Newton step on a vector.

The step minimizes a convex model of the loss within a radius, in naturally scaled variables. The
model is the Hessian itself where a Cholesky factorization succeeds. Otherwise its negative
eigenvalues change sign, so that the step runs away from saddles and maxima. The radius shrinks
until the loss really falls.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optgrad.second_order.hessian.factorization import (
    LARGEST_SHIFT,
    add_diagonal,
    cholesky,
    eigh,
    epsilon,
    least_shift,
    make_definite,
    natural_scale,
    only_if,
    scaled,
    solve,
)
from optgrad.second_order.newton.quasi_newton import with_quasi_newton_steps

# An eigendecomposition costs some 15 factorizations. Above this size an indefinite Hessian is
# shifted instead, unless that leaves no way down.
_SMALL = 128
# A variable's unit shrinks by at most this factor per step. Otherwise a variable whose curvature
# fades takes ever longer steps, out onto a plateau.
_SCALE_MEMORY = 0.8
# The most trial points for one step, in all and below rounding, and factorizations for one radius.
_MAX_TRIALS, _MAX_UNRESOLVED_TRIALS, _MAX_REFINEMENTS = 64, 8, 20
# As shares of the predicted reduction: a step is accepted above the first, the radius shrinks below
# the second, and it grows above the third (Nocedal and Wright, algorithm 4.1).
_SUFFICIENT, _POOR, _GOOD = 1e-4, 0.25, 0.75
# The next radius, as a multiple of the step's length. A step that only rounding rejected is tried
# again almost whole.
_SHRINK, _GROW, _RETRY = 0.25, 2, 0.99
# A step may be this much longer than the radius, which saves factorizations.
_SLACK = 1.1


class Region(NamedTuple):
    """The variables' units, and the radius in those units. Zeros mean that nothing is known."""

    scale: jax.Array
    radius: jax.Array


class _Step(NamedTuple):
    """The step p = −(B + damping·I)⁻¹g.

    Attributes:
        damping_slope: ‖L⁻¹p‖ for the Cholesky factor L, whose square is how fast ‖p‖²/2 falls as
            the damping grows.
    """

    damping: jax.Array
    vector: jax.Array
    damping_slope: jax.Array

    @classmethod
    def of(cls, damping: Any, factor: jax.Array, gradient: jax.Array) -> "_Step":
        vector, halfway = solve(factor, -gradient)
        return cls(damping, vector, _length(halfway))


class _Model(NamedTuple):
    """A positive definite B in place of the Hessian, and its step with no damping.

    Attributes:
        lowest_direction: The eigenvector of the Hessian's lowest eigenvalue, pointing downhill.
            Zeros if no eigenvalues were needed.
        lowest: That eigenvalue, raised by its rounding, or 0.
    """

    matrix: jax.Array
    full_step: _Step
    lowest_direction: jax.Array
    lowest: jax.Array


class _Search(NamedTuple):
    """The search for a radius whose step the loss accepts.

    Attributes:
        unresolved_trials: The trials whose predicted reduction was lost in rounding.
    """

    trials: jax.Array
    unresolved_trials: jax.Array
    radius: jax.Array
    step: _Step
    move: jax.Array
    is_accepted: jax.Array


def _length(vector: jax.Array) -> jax.Array:
    """The Euclidean norm, scaled so that no square overflows."""
    largest = jnp.maximum(abs(vector).max(initial=0), jnp.finfo(vector.dtype).tiny)
    return largest * jnp.sqrt(jnp.sum((vector / largest) ** 2))


def _model(
    hessian: jax.Array, gradient: jax.Array, rounding: jax.Array
) -> tuple[_Model, jax.Array]:
    """The model, and the Cholesky factor that it came from unless it needed eigenvalues."""
    eps, is_small, zero = epsilon(hessian), len(hessian) <= _SMALL, jnp.zeros((), hessian.dtype)
    definite = make_definite(hessian, 0 if is_small else LARGEST_SHIFT)
    step = _Step.of(zero, definite.factor, gradient)

    def by_eigenvalues(hessian: jax.Array) -> _Model:
        values, vectors = eigh(hessian)
        floor = least_shift(hessian) * jnp.maximum(abs(values).max(), eps)
        sizes = abs(values) + floor
        along = -(gradient @ vectors) / sizes
        full_step = _Step(zero, vectors @ along, _length(along / jnp.sqrt(sizes)))
        lowest_direction = vectors[:, 0] * jnp.where(along[0] < 0, -1, 1)
        return _Model(
            (vectors * sizes) @ vectors.T, full_step, lowest_direction, values[0] + 4 * floor
        )

    is_singular = (jnp.diag(hessian) == 0).any()
    if is_small:
        # The factorization gives NaN unless the Hessian is positive definite.
        is_needed = jnp.isnan(step.vector).any() | is_singular
    else:
        is_level = ~(-gradient @ step.vector > rounding / eps**0.5)
        is_needed = ((definite.shift > eps**0.5) & is_level) | (is_singular & ~gradient.any())
    shifted = _Model(add_diagonal(hessian, definite.added_diagonal), step, 0 * gradient, zero)
    return only_if(is_needed, by_eigenvalues, hessian, shifted), definite.factor


def _within(step: _Step, radius: jax.Array, model: _Model, gradient: jax.Array) -> _Step:
    """Raise the damping until the step fits, by Moré and Sorensen's iteration."""

    def refine(carry: tuple[int, _Step]) -> tuple[int, _Step]:
        count, last = carry
        length, enough = _length(last.vector), _length(gradient) / radius
        damping = last.damping + (length / radius - 1) * (length / last.damping_slope) ** 2
        # This also recovers from an overflow or a failed factorization.
        damping = jnp.where((damping > last.damping) & (damping < enough), damping, enough)
        factor = cholesky(add_diagonal(model.matrix, damping))
        return count + 1, _Step.of(damping, factor, gradient)

    def is_too_long(carry: tuple[int, _Step]) -> jax.Array:
        count, last = carry
        return ~(_length(last.vector) <= _SLACK * radius) & (count < _MAX_REFINEMENTS)

    _, fitted = lax.while_loop(is_too_long, refine, (0, step))
    return _Step(*fitted)


def newton_step(
    loss: Callable[[jax.Array], jax.Array],
    point: jax.Array,
    gradient: jax.Array,
    hessian: jax.Array,
    region: Region,
) -> tuple[jax.Array, Region]:
    """A move that does not raise the loss, or zero if none is found, and the next region."""
    value, eps = loss(point).astype(point.dtype), epsilon(point)
    hessian = jnp.where(jnp.isfinite(hessian), hessian, 0)
    scale = jnp.maximum(natural_scale(hessian), _SCALE_MEMORY * region.scale)
    hessian, gradient, rounding = scaled(hessian, scale), gradient / scale, 4 * eps * abs(value)
    (model, factor), long_move = _model(hessian, gradient, rounding), scale * (1 + abs(point))

    # Along a direction with no curvature, the full step has no bound of its own.
    full_length = jnp.fmin(_length(model.full_step.vector), _length(long_move) / eps**0.5)
    # A radius too small for the loss to show a change could never be judged, and so never grow.
    visible = jnp.fmin(rounding / eps**0.5 / _length(gradient), full_length)
    radius = jnp.where(region.radius > 0, jnp.maximum(region.radius, visible), full_length)
    is_level = -gradient @ model.full_step.vector <= rounding / eps**0.5
    # With no slope and no curvature, only a trial point to either side can show a way down.
    is_flat = model.lowest_direction.any() & ~gradient.any() & (model.lowest >= 0)
    is_stuck = (is_level & (model.lowest < 0)) | is_flat
    radius = jnp.where(
        is_stuck, jnp.maximum(radius, _length(long_move * model.lowest_direction)), radius
    )

    def attempt(last: _Search) -> _Search:
        step = _within(last.step, last.radius, model, gradient)
        vector = step.vector * jnp.fmin(1, last.radius / _length(step.vector))
        # Where the slope promises less than negative curvature does, the step follows that too.
        follows_curvature = -gradient @ vector < -_SUFFICIENT * model.lowest * last.radius**2
        side = jnp.where(is_flat & (last.trials % 2 == 1), -1, 1)
        vector += jnp.where(
            follows_curvature | is_flat, side * last.radius * model.lowest_direction, 0
        )
        predicted = -vector @ (gradient + hessian @ vector / 2)
        move, length = vector / scale, _length(vector)
        new_value = loss(point + move).astype(point.dtype)
        is_valid = jnp.isfinite(new_value) & jnp.isfinite(point + move).all()
        reduction = jnp.where(is_valid, value - new_value, -jnp.inf)
        # Near a minimum the reduction is lost in rounding, and a step need only not raise the loss.
        is_below_rounding = ~(predicted > rounding) | (point + move == point).all()
        least_reduction = jnp.where(is_flat, rounding, _SUFFICIENT * predicted)
        is_accepted = jnp.where(
            is_below_rounding & ~is_flat, reduction >= 0, reduction > least_reduction
        )
        # A loss that is a difference of large terms hides more than its own last digits.
        is_accepted |= (
            (reduction == 0) & (abs(vector) <= 16 * eps**0.5 * long_move).all() & ~is_flat
        )
        next_radii = [
            (is_below_rounding & is_accepted, last.radius),
            (is_below_rounding & ~is_flat, _RETRY * length),
            (reduction < _POOR * predicted, _SHRINK * length),
            (reduction > _GOOD * predicted, jnp.maximum(last.radius, _GROW * length)),
            (is_accepted, last.radius),
        ]
        radius = jnp.select(*zip(*next_radii, strict=True), _SHRINK * length)
        counts = last.trials + 1, last.unresolved_trials + is_below_rounding
        return _Search(*counts, radius, step, move, is_accepted)

    def goes_on(last: _Search) -> jax.Array:
        has_tries = (last.trials < _MAX_TRIALS) & (last.unresolved_trials < _MAX_UNRESOLVED_TRIALS)
        return has_tries & ~last.is_accepted & (last.radius > 0) & jnp.isfinite(gradient).all()

    none, no = jnp.int32(0), jnp.asarray(False)
    start = _Search(none, none, radius, model.full_step, jnp.zeros_like(point), no)
    found = lax.while_loop(goes_on, attempt, start)
    is_exact = found.is_accepted & (found.step.damping == 0) & ~model.lowest_direction.any()
    move = with_quasi_newton_steps(
        loss,
        point,
        found.move,
        gradient * scale,
        lambda g: solve(factor, g / scale)[0] / scale,
        is_exact,
    )
    outcome = move, Region(scale, found.radius)
    return jax.tree.map(lambda x: jnp.where(found.is_accepted, x, 0), outcome)  # type: ignore[no-any-return]
