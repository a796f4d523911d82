"""Look for a lower point along the floors of the valleys that lead away from a point.

(y − x²)(y − 3x²) rises along every straight line from the origin, and yet falls along y = 2x².
So each step outward is followed by a descent to the side, as in a profile likelihood.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optgrad.second_order.derivatives import OfVector
from optgrad.second_order.factorization import epsilon
from optgrad.second_order.local_model import Units
from optgrad.second_order.neighbours import MARGIN, Neighbours, Point

# Each distance from the point is this many times the last.
GROWTH = 4
_MAX_DESCENT_STEPS = 40
# A descent ends when a step would gain less than this share of the least fall that counts.
_USEFUL_GAIN = 2**-8


class Ground(NamedTuple):
    """A point, and how far the loss must be from its value there to count as changed.

    Attributes:
        negligible: A change that is too small to matter, even where rounding lets it be seen.
    """

    point: Point
    units: Units
    near: Neighbours
    negligible: jax.Array

    @property
    def least_change(self) -> jax.Array:
        near = self.near
        return near.rounding + near.graininess + near.still_to_fall + self.negligible

    def least_rise(self, move: jax.Array) -> jax.Array:
        return self._least_change_after(move) + self._rounding_in_curvature(move)

    def least_fall(self, move: jax.Array) -> jax.Array:
        # A quadratic form rounds as badly as its Hessian, but a sum of squares far less. So the
        # rounding that was measured at the point, scaled up, may give a tighter bound.
        growth = self._squared_length(move) / self._squared_length(self.point.position)
        measured = (self.near.rounding + self.near.graininess) * growth
        return self._least_change_after(move) + jnp.fmin(measured, self._rounding_in_curvature(move))

    def _least_change_after(self, move: jax.Array) -> jax.Array:
        # Larger variables bring more rounding, even along a direction with no curvature.
        return self.least_change + self.near.rounding * self.units.distance(move) ** 2

    def _rounding_in_curvature(self, move: jax.Array) -> jax.Array:
        return MARGIN * epsilon(move) * self._squared_length(move)

    def _squared_length(self, move: jax.Array) -> jax.Array:
        return jnp.sum((self.units.steepness * move) ** 2)


class _Descent(NamedTuple):
    """A descent, with each place given as a move from the point under test.

    Attributes:
        move: The last place, which had `gradient`, and is left by `step`.
        best_move: The lowest place, where the loss is `best_rise` above the point's.
    """

    move: jax.Array
    gradient: jax.Array
    step: jax.Array
    rate: jax.Array
    best_move: jax.Array
    best_rise: jax.Array
    steps_left: jax.Array


def _descend(loss: OfVector, ground: Ground, start: jax.Array) -> _Descent:
    """Go down from the end of a move and square to it, at Barzilai and Borwein's rates."""
    point, units = ground.point, ground.units
    distance = units.distance(start)
    normal = start / distance / units.sizes**2

    def advance(last: _Descent) -> _Descent:
        move = last.move + last.step
        value, gradient = jax.value_and_grad(loss)(point.position + move)
        rise = value - point.value
        best_move = jnp.where(rise < last.best_rise, move, last.best_move)
        best_rise, least_fall = jnp.fmin(rise, last.best_rise), ground.least_fall(best_move)

        # A variable with no curvature of its own gets the mean curvature on the way here.
        mean_curvature = (abs(best_rise) + least_fall) / (distance * units.sizes) ** 2
        weights = units.steepness**2 + mean_curvature
        turn = last.step @ (gradient - last.gradient)
        rate = jnp.where(turn > 0, (weights * last.step) @ last.step / turn, 2 * last.rate)
        step = -rate * gradient / weights
        step -= normal / weights * (normal @ step) / (normal @ (normal / weights))
        step *= jnp.fmin(1, distance / units.distance(step))

        goes_on = (-gradient @ step > _USEFUL_GAIN * least_fall) & (best_rise >= -least_fall)
        steps_left = jnp.where(goes_on, last.steps_left - 1, 0)
        return _Descent(move, gradient, step, rate, best_move, best_rise, steps_left)

    zeros, (rate, unseen) = jnp.zeros_like(start), jnp.array([0.5, jnp.inf], start.dtype)
    first = _Descent(start, zeros, zeros, rate, start, unseen, jnp.int32(_MAX_DESCENT_STEPS))
    end: _Descent = lax.while_loop(lambda last: last.steps_left > 0, advance, first)
    return end


class _Walk(NamedTuple):
    """Which valley is being followed, how many steps out, and the move to its floor there."""

    valley: jax.Array
    steps: jax.Array
    move: jax.Array
    is_lower: jax.Array


def way_down(loss: OfVector, ground: Ground, first_moves: jax.Array, max_steps: int) -> jax.Array:
    """A move to a lower point, or zeros. Each row of `first_moves` starts along one valley.

    A valley is given up once its floor rises. What lies beyond a ridge is another minimum, and no
    objection to this one.
    """

    def step_out(last: _Walk) -> _Walk:
        start = jnp.where(last.steps == 0, first_moves[last.valley], GROWTH * last.move)
        floor = _descend(loss, ground, start)
        is_open = floor.best_rise <= ground.least_rise(floor.best_move)
        is_open &= start.any() & (last.steps + 1 < max_steps)
        return _Walk(
            jnp.where(is_open, last.valley, last.valley + 1),
            jnp.where(is_open, last.steps + 1, 0),
            floor.best_move,
            floor.best_rise < -ground.least_fall(floor.best_move),
        )

    start = _Walk(jnp.int32(0), jnp.int32(0), jnp.zeros_like(first_moves[0]), jnp.asarray(False))
    end = lax.while_loop(
        lambda last: (last.valley < len(first_moves)) & ~last.is_lower, step_out, start
    )
    return jnp.where(end.is_lower, end.move, 0)
