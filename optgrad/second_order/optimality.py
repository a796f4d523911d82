"""Whether a point is a minimum, as nearly as rounding or a tolerance allows.

A small gradient does not show it: that also happens at saddles, on plateaus, and in any loss with
small units. Nor does a short step, in variables with a large offset. So there are three tests.

1. A Newton step would gain next to nothing.
2. No direction curves down.
3. The loss bears the Hessian out: on all sides its slope turns upward as predicted. Where it does
   not, the Hessian is singular or misleading, and `flat_directions.py` searches the loss itself.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optgrad.second_order.derivatives import OfVector
from optgrad.second_order.factorization import epsilon, only_if
from optgrad.second_order.flat_directions import Findings, search_flat_directions
from optgrad.second_order.local_model import Hessian, Units, model_at
from optgrad.second_order.neighbours import MARGIN, Point, visit_neighbours
from optgrad.second_order.valleys import Ground

# Once the optimizer can go no further, a variable may be this share of its size from its best.
_LAST_SLACK = 0.01
# The most that a tolerance excuses, as a share of the loss, where the model is not borne out. With
# more, a loss that only levels off could not be told from one that turns upward.
_UNCONFIRMED_GAIN = 1e-4


class Verdict(enum.IntEnum):
    MINIMUM = enum.auto()
    SADDLE = enum.auto()
    NOT_STATIONARY = enum.auto()
    LEVEL = enum.auto()
    UNRESOLVED = enum.auto()
    # To be decided one Newton step further on, where the steep directions hide less of the rest.
    DEFERRED = enum.auto()


class Journey(NamedTuple):
    """How the optimizer came to the point. Small is measured against this, which no offset changes.

    Attributes:
        travel: The farthest that each variable has been from its start.
        fall: How far the loss has come down.
        is_over: Whether the optimizer can go no further.
    """

    travel: jax.Array
    fall: jax.Array
    is_over: jax.Array


def precision_for(tolerance: Any, array: jax.Array) -> Any:
    """The relative length of a step that is negligible: by default, the last third of the digits."""
    # At a minimum like that of x⁴, the error is three times the Newton step.
    return jnp.maximum(tolerance / 3, epsilon(array) ** (2 / 3))


def judge(
    loss: OfVector,
    point: Point,
    hessian: Hessian,
    journey: Journey,
    tolerance: Any,
    may_defer: jax.Array,
) -> tuple[jax.Array, Point]:
    """The number of the point's `Verdict`, and the point to judge next if that is deferred.

    `tolerance` is 0 to allow only for rounding.
    """
    half_precision = epsilon(point.position) ** 0.5
    fall = jnp.maximum(journey.fall, 0)
    units = Units.of(point.position, hessian.steepness, journey.travel, fall)

    # A large constant in the loss hides any gain, but it does not hide the gradient.
    slack = jnp.maximum(8 * half_precision, tolerance**0.5)
    slack = jnp.maximum(slack, _LAST_SLACK * journey.is_over)
    own_steps = abs(point.gradient) / units.scale / units.scale
    is_stationary = (own_steps <= slack * units.sizes + point.spacing).all()

    # Beside a curved valley of minima, the Hessian curves down in proportion to the distance.
    max_shift = jnp.maximum(16 * half_precision, tolerance)
    model = model_at(
        point.position, point.gradient, hessian, units, max_shift=max_shift, is_wanted=is_stationary
    )
    near = visit_neighbours(loss, point, units, model)

    share = jnp.where(near.confirms_model, tolerance, jnp.minimum(tolerance, _UNCONFIRMED_GAIN))
    has_little_to_gain = model.gain <= near.rounding.arithmetic + share * jnp.minimum(fall, abs(point.value))
    # A loss that heads for 0 always has all of itself to gain. Then the rest of the way must be a
    # small share of the way so far. The cap of 1 keeps a very bad start from excusing a bad end.
    precision = precision_for(tolerance, point.position)
    has_arrived = (abs(model.step) <= precision * journey.travel + point.spacing).all()
    has_arrived &= model.gain <= precision * jnp.minimum(fall, 1)
    is_at_last_digit = journey.is_over & (model.gain <= near.rounding.variables) & ~near.next_is_lower
    is_near = has_little_to_gain | has_arrived | is_at_last_digit

    def search(position: jax.Array) -> Findings:
        # A loss that heads for 0 can always fall further, by amounts that no one could want.
        negligible = (MARGIN * epsilon(position)) ** 2 * jnp.minimum(fall, 1)
        ground = Ground(point._replace(position=position), units, near, model.gain, negligible)
        return search_flat_directions(loss, ground, model)

    is_open = is_stationary & model.is_solved & is_near & ~near.confirms_model
    is_deferred, no = is_open & may_defer & near.step_succeeds, jnp.asarray(False)
    found = only_if(is_open & ~is_deferred, search, point.position, Findings(no, no))
    # Flat directions are judged by the loss's values. That takes some digits, unless it is all but 0.
    has_few_digits = near.rounding.arithmetic > _UNCONFIRMED_GAIN * abs(point.value)
    is_all_but_zero = abs(point.value) <= jnp.clip(MARGIN * near.rounding.arithmetic, precision, precision * jnp.maximum(fall, 1))
    has_few_digits &= ~is_all_but_zero
    verdicts = [
        (~is_stationary, Verdict.NOT_STATIONARY),
        (model.shift > max_shift, Verdict.SADDLE),
        (~model.is_solved, Verdict.UNRESOLVED),
        (~is_near, Verdict.NOT_STATIONARY),
        (is_deferred, Verdict.DEFERRED),
        (found.is_level, Verdict.LEVEL),
        (found.is_lower & near.slope_persists, Verdict.NOT_STATIONARY),
        (found.is_lower, Verdict.SADDLE),
        (is_open & has_few_digits, Verdict.UNRESOLVED),
    ]
    holds, numbers = zip(*verdicts, strict=True)
    verdict = jnp.select(holds, list(map(jnp.int32, numbers)), jnp.int32(Verdict.MINIMUM))
    return verdict, near.after_step
