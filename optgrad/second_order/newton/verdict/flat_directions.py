"""Search the directions in which the Hessian is too flat to say whether a point is a minimum.

x⁴, x³, an unused variable and exp(−x) far out all have no slope and no curvature to speak of.
They differ farther away. So the loss is followed along rays to either side, over every scale of
distance. From a minimum it rises on both sides or, along a symmetry, stays level on both. If it
rises on one side only, the point is on a plateau or on its way to infinity. A way down may also be
curved, or very slow, and `valleys.py` and `slow_falls.py` look for those.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optgrad.second_order.hessian.derivatives import OfVector
from optgrad.second_order.hessian.factorization import epsilon
from optgrad.second_order.newton.verdict import slow_falls
from optgrad.second_order.newton.verdict.local_model import Model
from optgrad.second_order.newton.verdict.neighbours import MARGIN, shortest_distances
from optgrad.second_order.newton.verdict.saturation import unsaturated_gradient
from optgrad.second_order.newton.verdict.valleys import GROWTH, Baseline, follow_valleys

# Distances run from the variables' last digits to this many times their sizes.
_FARTHEST = 64
# A rise is beyond doubt at this many times the least that could be seen.
_CLEARLY = 16
# Each ray is also tried at this share of the way to where it passes the origin.
_INWARD = 0.75


class Findings(NamedTuple):
    """What the search found.

    Attributes:
        is_lower: Whether some point is lower, with no ridge in between.
        is_sloping: Whether the loss falls steadily along a straight line.
        is_level: Whether the loss fails to rise somewhere that no symmetry accounts for.
    """

    is_lower: jax.Array
    is_sloping: jax.Array
    is_level: jax.Array


class _Profiles(NamedTuple):
    """The loss along the rays, with a row for each ray and a column for each distance.

    Attributes:
        rises: The loss there, less the loss at the point.
        least_rises: The least that counts as a rise there.
        least_falls: The least that counts as a fall.
    """

    rises: jax.Array
    least_rises: jax.Array
    least_falls: jax.Array

    def columns(self, start: int, stop: int | None) -> "_Profiles":
        return _Profiles(*(table[:, start:stop] for table in self))

    def rises_by(self, factor: float) -> jax.Array:
        """For each ray, whether it anywhere rises by that many times the least that counts."""
        return (self.rises > factor * self.least_rises).any(axis=1)

    def falls_first(self) -> jax.Array:
        """Whether some ray falls before it has risen."""
        has_risen = jnp.cumsum(~(self.rises <= self.least_rises), axis=1) > 0
        return ((self.rises < -self.least_falls) & ~has_risen).any()


def _profiles(
    loss: OfVector, baseline: Baseline, rays: jax.Array, distances: jax.Array
) -> _Profiles:
    def visit(number: jax.Array) -> _Profiles:
        move = distances.ravel()[number] * rays[number // distances.shape[1]]
        rise = loss(baseline.point.position + move) - baseline.point.value
        return _Profiles(rise, baseline.least_rise(move), baseline.least_fall(move))

    columns = lax.map(visit, jnp.arange(distances.size))
    return _Profiles(*(column.reshape(distances.shape) for column in columns))


def _plateau_direction(baseline: Baseline, unsaturated: jax.Array) -> jax.Array:
    """Along the variable that is likeliest to be on a plateau of its own, or zeros if none is."""
    point, units = baseline.point, baseline.units
    has_no_derivatives = (point.gradient == 0) & (units.steepness == 0)
    is_saturated = has_no_derivatives & (abs(unsaturated) * units.sizes > baseline.least_change)
    own_steps = abs(point.gradient) / units.steepness / units.steepness / units.sizes
    plateau_scores = jnp.where(
        is_saturated, jnp.inf, jnp.where(baseline.near.has_own_slope, own_steps, 0)
    )
    is_chosen = jnp.arange(len(plateau_scores)) == plateau_scores.argmax()
    return jnp.where(is_chosen & (plateau_scores > 0), units.sizes, 0)


def _is_like_a_rescaling(
    baseline: Baseline, rays: jax.Array, inward: _Profiles, unsaturated: jax.Array
) -> jax.Array:
    """For each ray, whether it may only rescale something that the loss normalizes.

    That symmetry ends at the origin, so it is level on one side only. Unlike an asymptote, it is
    still level most of the way in, and does not owe that to a saturated function.
    """
    scale = baseline.units.scale
    lengths = jnp.linalg.norm(unsaturated / scale) * jnp.linalg.norm(rays * scale, axis=1)
    least_slopes = baseline.least_change + MARGIN * epsilon(rays) ** 0.5 * lengths
    is_saturated = abs(rays @ unsaturated) > least_slopes
    is_level_inward = (abs(inward.rises) <= _CLEARLY * inward.least_rises).all(axis=1)
    return is_level_inward & ~is_saturated & baseline.units.steepness.any()


def _falls_short(
    baseline: Baseline,
    rays: jax.Array,
    distances: jax.Array,
    curvatures: jax.Array,
    profiles: _Profiles,
) -> jax.Array:
    """Whether a rise that the Hessian predicts fails to come, as on the way to an asymptote."""
    expected = curvatures[:, None] * distances**2 / 2 / _CLEARLY
    is_due = expected > _CLEARLY * profiles.least_rises
    # A loss that is a difference of large terms moves in steps, and so at first not at all.
    is_due &= distances >= shortest_distances(baseline.point, baseline.units, rays)[:, None]
    is_due &= profiles.rises != 0
    has_come = jnp.cumsum(profiles.rises > jnp.maximum(profiles.least_rises, expected), axis=1) > 0
    return (is_due & ~has_come).any()


def search_flat_directions(
    loss: OfVector, product: OfVector, baseline: Baseline, model: Model
) -> Findings:
    """Follow the model's directions and three more. `product` multiplies by the Hessian."""
    position, units = baseline.point.position, baseline.units
    unsaturated = unsaturated_gradient(loss, position)
    plateau = _plateau_direction(baseline, unsaturated)
    others = jnp.stack([position, slow_falls.undamped_step(product, baseline), plateau])
    directions = jnp.vstack([model.directions, units.stretched(others)])
    rays = jnp.vstack([directions, -directions])
    # No curvature is known for the directions that are not the model's.
    curvatures = jnp.tile(jnp.pad(model.curvatures, (0, len(others))), 2)

    count = math.floor(math.log(_FARTHEST / epsilon(rays), GROWTH))
    distances = jnp.asarray(_FARTHEST / float(GROWTH) ** np.arange(count)[::-1], rays.dtype)
    weighted = rays * units.scale**2
    to_origin = -weighted @ position / jnp.sum(weighted * rays, axis=1)
    probing = slow_falls.probing_distances(baseline, rays)
    # One loop for all of them, so that the loss is compiled once.
    tried = jnp.column_stack([jnp.tile(distances, (len(rays), 1)), _INWARD * to_origin, probing])
    everywhere = _profiles(loss, baseline, rays, tried)
    profiles, inward = everywhere.columns(0, count), everywhere.columns(count, count + 1)
    probed_rises = everywhere.columns(count + 1, None).rises

    rises = profiles.rises_by(1)
    opposite_rises = jnp.roll(rises, len(directions))
    is_one_sided = profiles.rises_by(_CLEARLY) & ~opposite_rises
    is_level = (
        (is_one_sided & ~_is_like_a_rescaling(baseline, rays, inward, unsaturated)).any()
        | _falls_short(baseline, rays, distances, curvatures, profiles)
        | (plateau.any() & ~(rises & opposite_rises)[-1])
        | (~rises.any() & ~units.steepness.any())
    )
    walk = follow_valleys(loss, baseline, rays)
    # The gradient shows a slope long after the loss has stopped showing its effect.
    has_slope = baseline.near.slope_persists & (
        -baseline.point.gradient @ rays[0] > baseline.negligible
    )
    is_level |= has_slope & walk.first_is_open & ~walk.is_lower
    is_sloping = slow_falls.falls_as_predicted(baseline, rays, probing, probed_rises)
    return Findings(walk.is_lower | profiles.falls_first(), is_sloping, is_level)
