"""Try the points right beside a point, to measure rounding and to check the quadratic model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optgrad.second_order.hessian.derivatives import OfVector
from optgrad.second_order.hessian.factorization import epsilon
from optgrad.second_order.newton.verdict.local_model import Model, Units

# A change in the loss counts once it is this many times the rounding that was measured.
MARGIN = 8
# The rows of the trials. Those before these two change only the variables' last digits.
_DOWNHILL, _STEP = 3, 4
# The model is checked along this many of its directions, so many Newton steps to either side.
_CHECKED_DIRECTIONS, _CHECKED_STEPS = 4, 8
# The last of them is random, and so about as steep as any. Beside a pole, the slope along it turns
# by less than this share of what its curvature predicts.
_LEAST_SMOOTH_TURN = 1 / 64


class Point(NamedTuple):
    """A point with the loss and the gradient there, and the gap to each variable's next value."""

    position: jax.Array
    value: jax.Array
    gradient: jax.Array
    spacing: jax.Array


class Rounding(NamedTuple):
    """Changes in the loss up to these sizes may be rounding.

    Attributes:
        arithmetic: From the loss's own arithmetic, as measured over the variables' last digits.
        farther_out: The same, as measured over somewhat longer moves as well.
        variables: From rounding the variables.
        was_seen: Whether the measurements showed any, or only the loss's last digit is known of.
    """

    arithmetic: jax.Array
    farther_out: jax.Array
    variables: jax.Array
    was_seen: jax.Array

    @property
    def total(self) -> jax.Array:
        return self.farther_out + self.variables


class Neighbours(NamedTuple):
    """What the points beside a point show.

    Attributes:
        after_step: The point that the Newton step leads to.
        still_to_fall: About the most that the loss can fall, if the point is beside a minimum.
        next_is_lower: Whether the loss falls a few last digits downhill.
        step_succeeds: Whether the Newton step removes nearly all of the slope along it.
        slope_persists: Whether it leaves much of that slope, which is more than rounding.
        has_own_slope: For each variable, whether it has a slope that only moving it can remove.
        confirms_model: Whether the slopes turn upward on all sides, as steeply as predicted.
        is_beside_a_pole: Whether the curvature is far greater at the point than right beside it.
        slope_outlasts_model: Whether a slope persists where the Hessian is lost in its rounding,
            and would lead to a visible fall.
    """

    rounding: Rounding
    after_step: Point
    still_to_fall: jax.Array
    next_is_lower: jax.Array
    step_succeeds: jax.Array
    slope_persists: jax.Array
    has_own_slope: jax.Array
    confirms_model: jax.Array
    is_beside_a_pole: jax.Array
    slope_outlasts_model: jax.Array


class _Trials(NamedTuple):
    """Moves from a point, a row for each, with the rise in the loss and the gradient they reach."""

    moves: jax.Array
    rises: jax.Array
    gradients: jax.Array
    slopes_before: jax.Array
    slopes_after: jax.Array


def shortest_distances(point: Point, units: Units, directions: jax.Array) -> jax.Array:
    """How far to go along each direction for rounding not to hide the loss's shape."""
    reach = (abs(directions) / _short_move(point, units)).max(axis=1)
    return 1 / jnp.where(reach > 0, reach, 1)


def _short_move(point: Point, units: Units) -> jax.Array:
    half_the_digits = epsilon(point.position) ** 0.5 * jnp.minimum(units.sizes, 1)
    return MARGIN * jnp.maximum(point.spacing, half_the_digits)


def _try_moves(loss: OfVector, point: Point, moves: jax.Array) -> _Trials:
    positions = point.position + moves
    values, gradients = lax.map(jax.value_and_grad(loss), positions)
    moves = positions - point.position
    slopes = moves @ point.gradient, jnp.sum(moves * gradients, axis=1)
    return _Trials(moves, values - point.value, gradients, *slopes)


def _measure_rounding(point: Point, units: Units, trials: _Trials) -> Rounding:
    # Over a short move, the loss changes by something between the slopes at the move's two ends.
    # Whatever lies outside that range is rounding.
    least = jnp.minimum(trials.slopes_before, trials.slopes_after)
    most = jnp.maximum(trials.slopes_before, trials.slopes_after)
    unexplained = abs(trials.rises - jnp.clip(trials.rises, least, most))
    is_short = (abs(trials.moves) <= 2 * _short_move(point, units)).all(axis=1)
    unexplained = jnp.where(is_short & jnp.isfinite(unexplained), unexplained, 0)
    last_digit = epsilon(point.position) * abs(point.value)
    farther_out = MARGIN * (unexplained.max() + last_digit)
    # A loss that has cancelled to 0 takes only a few values, which a dozen trials can understate.
    farther_out *= jnp.where(abs(point.value) <= farther_out, MARGIN, 1)
    # The Newton step counts, since a difference of large terms can ignore the last digits.
    return Rounding(
        arithmetic=MARGIN * (unexplained[: _STEP + 1].max() + last_digit),
        farther_out=farther_out,
        variables=MARGIN * jnp.sum((units.steepness * point.spacing) ** 2),
        was_seen=unexplained.max(where=trials.rises != 0, initial=0) > last_digit / 4,
    )


def visit_neighbours(loss: OfVector, point: Point, units: Units, model: Model) -> Neighbours:
    """Evaluate the loss and its gradient at about a dozen nearby points."""
    eps, size = epsilon(point.position), point.position.size
    patterns = np.cos(np.outer(np.arange(1, _DOWNHILL + 1), np.arange(1, size + 1)))
    last_digits = 2 * point.spacing * jnp.asarray(patterns, point.position.dtype)
    downhill = -2 * point.spacing * jnp.sign(point.gradient)
    directions = model.directions[:_CHECKED_DIRECTIONS]
    curvatures = model.curvatures[:_CHECKED_DIRECTIONS]
    past_the_minimum = _CHECKED_STEPS * abs(directions @ point.gradient) / curvatures
    distances = jnp.fmax(past_the_minimum, shortest_distances(point, units, directions))
    outward = distances[:, None] * directions
    # One loop for all of them, so that the gradient is compiled once.
    moves = jnp.vstack([last_digits, downhill, model.step, outward, -outward])
    trials = _try_moves(loss, point, moves)
    rounding = _measure_rounding(point, units, trials)

    predicted_turns = jnp.tile(curvatures * distances**2, 2)
    turns = (trials.slopes_after - trials.slopes_before)[_STEP + 1 :]
    is_as_predicted = (
        (abs(turns - predicted_turns) < predicted_turns / 4).reshape(2, -1).all(axis=0)
    )
    # A curvature as small as the shift says that the Newton step is too short along it.
    shift_along = model.shift * jnp.sum((units.scale * directions) ** 2, axis=1)
    is_resolved = curvatures > MARGIN * shift_along
    is_confirmed = is_as_predicted & is_resolved
    least_turn = _LEAST_SMOOTH_TURN * predicted_turns[-1]
    fails_to_turn = (turns.reshape(2, -1)[:, -1] < least_turn).all()

    # What is left of the slope along the step: over the last digits, and at the step's end.
    beside = trials.gradients[: _STEP + 1]
    shares_left = beside @ directions[0] / (point.gradient @ directions[0])
    is_real = (abs(shares_left[:_STEP] - 1) < 1 / 4).all()
    slope_persists = is_real & (shares_left[_STEP] >= 1 / 4)
    is_slope_visible = -point.gradient @ directions[0] > MARGIN * rounding.total
    # A variable's slope is not its own if it is rounding, or if it goes when the others move.
    is_kept = abs(beside - point.gradient) < 3 / 4 * abs(point.gradient)
    has_moved = abs(model.step) > eps**0.25 * units.sizes

    # At a minimum like that of x⁴, the step stops short. The slope at its end shows by how much.
    # The share of the gain is for what a step misses in a curved valley.
    beyond_step = 2 * abs(trials.slopes_after[_STEP]) + model.gain / 16
    still_to_fall = jnp.fmin(jnp.fmax(-trials.rises[_STEP], 0) + beyond_step, 3 * model.gain)
    step_is_safe = trials.rises[_STEP] <= rounding.arithmetic
    return Neighbours(
        rounding,
        after_step=point._replace(
            position=point.position + model.step,
            value=point.value + trials.rises[_STEP],
            gradient=beside[_STEP],
        ),
        still_to_fall=still_to_fall,
        next_is_lower=trials.rises[_DOWNHILL] < -rounding.arithmetic,
        step_succeeds=step_is_safe & (abs(shares_left[_STEP]) < 1 / 4),
        slope_persists=slope_persists,
        has_own_slope=is_kept[:_STEP].all(axis=0) & (is_kept[_STEP] | has_moved),
        confirms_model=(is_confirmed | ~directions.any(axis=1)).all(),
        is_beside_a_pole=fails_to_turn & (least_turn > rounding.total),
        slope_outlasts_model=slope_persists & is_slope_visible & ~is_resolved[0],
    )
