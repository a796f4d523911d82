"""Try the points right beside a point, to measure rounding and to check the quadratic model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optgrad.second_order.derivatives import OfVector
from optgrad.second_order.factorization import epsilon
from optgrad.second_order.local_model import Model, Units

# A change in the loss counts once it is this many times the rounding that was measured.
MARGIN = 8
_ROUNDING_SAMPLES = 3
# The model is checked along this many of its directions, so many Newton steps to either side.
_CHECKED_DIRECTIONS, _CHECKED_STEPS = 3, 8


class Point(NamedTuple):
    """A point with the loss and the gradient there, and the gap to each variable's next value."""

    position: jax.Array
    value: jax.Array
    gradient: jax.Array
    spacing: jax.Array


class Neighbours(NamedTuple):
    """What the points beside a point show.

    Attributes:
        rounding: A change in the loss up to this large may be rounding in its arithmetic.
        graininess: A change up to this large may come from rounding the variables.
        still_to_fall: About the most that the loss can fall, if the point is beside a minimum.
        next_is_lower: Whether the loss falls a few last digits downhill.
        has_own_slope: For each variable, whether it has a slope that only moving it can remove.
        confirms_model: Whether the slopes turn upward on all sides, as steeply as predicted.
    """

    rounding: jax.Array
    graininess: jax.Array
    still_to_fall: jax.Array
    next_is_lower: jax.Array
    has_own_slope: jax.Array
    confirms_model: jax.Array


def shortest_distances(point: Point, units: Units, directions: jax.Array) -> jax.Array:
    """How far to go along each direction for rounding not to hide the loss's shape."""
    last_digits = MARGIN * point.spacing
    half_the_digits = MARGIN * epsilon(point.position) ** 0.5 * jnp.minimum(units.sizes, 1)
    reach = (abs(directions) / jnp.maximum(last_digits, half_the_digits)).max(axis=1)
    return 1 / jnp.where(reach > 0, reach, 1)


def visit_neighbours(loss: OfVector, point: Point, units: Units, model: Model) -> Neighbours:
    """Evaluate the loss and its gradient at about a dozen nearby points."""
    eps, size = epsilon(point.position), point.position.size
    patterns = np.cos(np.outer(np.arange(1, _ROUNDING_SAMPLES + 1), np.arange(1, size + 1)))
    last_digits = 2 * point.spacing * jnp.asarray(patterns, point.position.dtype)
    downhill = -4 * point.spacing * jnp.sign(point.gradient)
    directions = model.directions[:_CHECKED_DIRECTIONS]
    curvatures = model.curvatures[:_CHECKED_DIRECTIONS]
    slopes = directions @ point.gradient
    distances = jnp.fmax(
        _CHECKED_STEPS * abs(slopes) / curvatures, shortest_distances(point, units, directions)
    )
    outward = distances[:, None] * directions
    trials = point.position + jnp.vstack([last_digits, downhill, model.step, outward, -outward])
    # One loop for all of them, so that the gradient is compiled once.
    values, gradients = lax.map(jax.value_and_grad(loss), trials)
    moves, changes = trials - point.position, values - point.value
    # The slope along each move, at its two ends.
    before, after = moves @ point.gradient, jnp.sum(moves * gradients, axis=1)
    at_downhill, at_step, first_check = range(_ROUNDING_SAMPLES, _ROUNDING_SAMPLES + 3)

    # Over a short move, the loss changes by something between those two. The rest is rounding.
    unexplained = abs(changes - jnp.clip(changes, *jnp.sort(jnp.stack([before, after]), axis=0)))
    # A loss that is a difference of large terms can ignore the variables' last digits. Its
    # rounding then shows over the Newton step, if that is short.
    is_step_short = (abs(model.step) <= 4 * eps**0.5 * jnp.minimum(units.sizes, 1)).all()
    is_sample = np.arange(len(trials)) < at_step + is_step_short
    measured = unexplained.max(where=is_sample & jnp.isfinite(unexplained), initial=0)
    rounding = MARGIN * (measured + eps * abs(point.value))
    graininess = MARGIN * jnp.sum((units.steepness * point.spacing) ** 2)

    # At a minimum like that of x⁴, the step stops short. The slope at its end shows by how much.
    # The share of the gain is for what a step misses in a curved valley.
    beyond_step = 2 * abs(after[at_step]) + model.gain / 16
    still_to_fall = jnp.fmin(jnp.fmax(-changes[at_step], 0) + beyond_step, 3 * model.gain)

    predicted_turns = jnp.tile(curvatures * distances**2, 2)
    turns = (after - before)[first_check:]
    is_as_predicted = abs(turns - predicted_turns) < predicted_turns / 4
    # A curvature as small as the shift says that the Newton step is too short along it.
    shift_along = model.shift * jnp.sum((units.scale * directions) ** 2, axis=1)
    is_confirmed = is_as_predicted.reshape(2, -1).all(axis=0) & (curvatures > MARGIN * shift_along)

    # A slope is not the variable's own if it is rounding, or if it goes when the others move.
    is_kept = abs(gradients[:first_check] - point.gradient) < 0.75 * abs(point.gradient)
    has_moved = abs(model.step) > eps**0.25 * units.sizes
    return Neighbours(
        rounding,
        graininess,
        still_to_fall,
        next_is_lower=changes[at_downhill] < -rounding,
        has_own_slope=is_kept[:at_step].all(axis=0) & (is_kept[at_step] | has_moved),
        confirms_model=(is_confirmed | ~directions.any(axis=1)).all(),
    )
