"""Look for a lower point along the floors of the valleys that lead away from a point.

(y − x²)(y − 3x²) rises along every straight line from the origin, and yet falls along y = 2x².
So each step outward is followed by a descent to the side, as in a profile likelihood.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optgrad.second_order.hessian.derivatives import OfVector
from optgrad.second_order.hessian.factorization import epsilon
from optgrad.second_order.newton.verdict.local_model import Units
from optgrad.second_order.newton.verdict.neighbours import MARGIN, Neighbours, Point

# Each distance from the point is this many times the last.
GROWTH = 4
# Valleys are followed to this share of the variables' sizes. Longer strides would cross ridges.
_FARTHEST = 0.5
_MAX_DESCENT_STEPS = 40
# How far a descent holds back the flat variables at first, as a multiple of their curvature.
_CAUTION = 64
# The highest power of the distance at which a floor is expected to fall, over a long stride.
_MAX_ORDER = 6
# A descent ends when a step would gain less than this share of the least fall that counts.
_USEFUL_GAIN = 2**-8


class Baseline(NamedTuple):
    """A point, and how far the loss must be from its value there to count as changed.

    Attributes:
        gain: The fall that the Newton step should bring.
        negligible: A change that is too small to matter, even where rounding lets it be seen.
    """

    point: Point
    units: Units
    near: Neighbours
    gain: jax.Array
    negligible: jax.Array

    @property
    def least_change(self) -> jax.Array:
        return self.near.rounding.total + self.near.still_to_fall + self.negligible

    def least_rise(self, move: jax.Array) -> jax.Array:
        return self._least_change_after(move) + self._rounding_in_curvature(move)

    def least_fall(self, move: jax.Array) -> jax.Array:
        return self._least_change_after(move) + self._rounding_over(move)

    @property
    def least_predicted_fall(self) -> jax.Array:
        """A fall that the gradient predicted is no accident of rounding, and needs less margin."""
        return self.near.rounding.total / 4 + 2 * self.gain + self.negligible

    def is_lower(self, move: jax.Array, rise: jax.Array) -> jax.Array:
        """Whether the loss has really fallen over a move."""
        is_predicted = self.point.gradient @ move < rise / 2
        least_predicted = self.least_predicted_fall + self._rounding_over(move)
        return (-rise > self.least_fall(move)) | (is_predicted & (-rise > least_predicted))

    def _rounding_over(self, move: jax.Array) -> jax.Array:
        # A quadratic form rounds as badly as its Hessian, but a sum of squares far less. So the
        # rounding that was measured at the point, scaled up, may give a tighter bound.
        growth = self._squared_length(move) / self._squared_length(self.point.position)
        measured = jnp.where(
            self.near.rounding.was_seen, self.near.rounding.total * growth, jnp.inf
        )
        return jnp.fmin(measured, self._rounding_in_curvature(move))

    def _least_change_after(self, move: jax.Array) -> jax.Array:
        # Larger variables bring more rounding, even along a direction with no curvature.
        return self.least_change + self.near.rounding.farther_out * self.units.distance(move) ** 2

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


def _descend(loss: OfVector, baseline: Baseline, start: jax.Array, normal: jax.Array) -> _Descent:
    """Descend from the end of a move, orthogonal to `normal`, at Barzilai and Borwein's rates."""
    point, units = baseline.point, baseline.units
    distance, least_fall = units.distance(start), baseline.least_fall(start)
    normal = normal / abs(normal).max()

    def advance(last: _Descent) -> _Descent:
        move = last.move + last.step
        value, gradient = jax.value_and_grad(loss)(point.position + move)
        rise = value - point.value
        best_move = jnp.where(rise < last.best_rise, move, last.best_move)
        best_rise = jnp.fmin(rise, last.best_rise)

        # A variable with no curvature of its own is held back, so that the others settle first.
        mean_curvature = (abs(best_rise) + least_fall) / (distance * units.sizes) ** 2
        weights = units.steepness**2 + _CAUTION * mean_curvature
        turn = last.step @ (gradient - last.gradient)
        rate = jnp.where(turn > 0, (weights * last.step) @ last.step / turn, 2 * last.rate)
        step = -rate * gradient / weights
        step -= normal / weights * (normal @ step) / (normal @ (normal / weights))
        step *= jnp.fmin(1, distance / 2 / units.distance(step))

        can_gain = -gradient @ step > _USEFUL_GAIN * least_fall
        is_clearly_lower = best_rise < -4 * least_fall
        steps_left = jnp.where(can_gain & ~is_clearly_lower, last.steps_left - 1, 0)
        return _Descent(move, gradient, step, rate, best_move, best_rise, steps_left)

    zeros, (rate, unseen) = jnp.zeros_like(start), jnp.array([0.5, jnp.inf], start.dtype)
    first = _Descent(start, zeros, zeros, rate, start, unseen, jnp.int32(_MAX_DESCENT_STEPS))
    end: _Descent = lax.while_loop(lambda last: last.steps_left > 0, advance, first)
    return end


class Walk(NamedTuple):
    """How far the valleys have been followed.

    Attributes:
        valley: The number of the one in hand, which has been followed for `strides` to `move`.
        is_lower: Whether the loss is lower there than at the point.
        first_is_open: Whether the first valley's floor stayed down for as far as the others go.
    """

    valley: jax.Array
    strides: jax.Array
    move: jax.Array
    is_lower: jax.Array
    first_is_open: jax.Array


def follow_valleys(loss: OfVector, baseline: Baseline, rays: jax.Array) -> Walk:
    """Follow the valley that starts along each ray, until one leads lower. The first is downhill.

    A valley is given up once its floor rises. What lies beyond a ridge is another minimum, and no
    objection to this one.
    """
    strides_to_farthest = math.floor(math.log(_FARTHEST / epsilon(rays), GROWTH))
    first_distance = _FARTHEST / GROWTH ** (strides_to_farthest - 1)

    def stride(last: Walk) -> Walk:
        is_first, units = last.valley == 0, baseline.units
        # The valley that leads downhill is followed farther, to show a slow fall.
        farthest = jnp.where(is_first, GROWTH * _FARTHEST, _FARTHEST)
        ahead = jnp.where(last.strides == 0, first_distance * rays[last.valley], GROWTH * last.move)
        distance = units.distance(ahead)
        start = ahead * jnp.minimum(1, farthest / distance)
        # Orthogonal to the gradient, a descent cannot drift back along a symmetry.
        normal = jnp.where(is_first, baseline.point.gradient, start / units.sizes**2)
        floor = _descend(loss, baseline, start, normal)
        move, rise = floor.best_move, floor.best_rise

        # No smooth floor drops so suddenly within one stride. A long one has crossed a ridge.
        is_sudden = rise < -(GROWTH**_MAX_ORDER) * baseline.least_fall(move)
        has_crossed = is_sudden & (distance > _FARTHEST / 2)
        is_open = start.any() & (rise <= baseline.least_rise(move)) & ~has_crossed
        goes_on = is_open & (distance < farthest) & (last.strides <= strides_to_farthest)
        return Walk(
            jnp.where(goes_on, last.valley, last.valley + 1),
            jnp.where(goes_on, last.strides + 1, 0),
            move,
            is_open & baseline.is_lower(move, rise),
            jnp.where(is_first & (distance < 2 * _FARTHEST), is_open, last.first_is_open),
        )

    zero, no = jnp.int32(0), jnp.asarray(False)
    end: Walk = lax.while_loop(
        lambda last: (last.valley < len(rays)) & ~last.is_lower,
        stride,
        Walk(zero, zero, jnp.zeros_like(rays[0]), no, no),
    )
    return end
