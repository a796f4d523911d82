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

from optgrad.second_order.hessian.derivatives import OfVector
from optgrad.second_order.hessian.factorization import epsilon, only_if
from optgrad.second_order.newton.verdict.flat_directions import Findings, search_flat_directions
from optgrad.second_order.newton.verdict.local_model import Hessian, Model, Units, model_at
from optgrad.second_order.newton.verdict.neighbours import (
    MARGIN,
    Neighbours,
    Point,
    visit_neighbours,
)
from optgrad.second_order.newton.verdict.valleys import Baseline

# Once the optimizer can go no further, a variable may be this share of its size from its best.
_LAST_SLACK = 0.01
# The share of the loss that a tolerance or rounding may excuse, where the model is not borne out.
# With more, a loss that only levels off could not be told from one that turns upward.
_UNCONFIRMED_SHARE = 1e-4
# A loss that is lost in its own rounding passes for 0 up to this size. A larger one may be large
# only because the variables are, and be far lower elsewhere.
_MOST_FOR_ZERO = 1e-3


class Verdict(enum.IntEnum):
    MINIMUM = enum.auto()
    SADDLE = enum.auto()
    NOT_STATIONARY = enum.auto()
    LEVEL = enum.auto()
    UNRESOLVED = enum.auto()
    # To be decided one Newton step further on, where the steep directions hide less of the rest.
    DEFERRED = enum.auto()


class History(NamedTuple):
    """How the optimizer came to the point. Small is measured against this, which no offset changes.

    Attributes:
        travel: The farthest that each variable has been from its start.
        fall: How far the loss has come down.
        is_over: Whether the optimizer can go no further.
    """

    travel: jax.Array
    fall: jax.Array
    is_over: jax.Array

    @property
    def loss_unit(self) -> jax.Array:
        """A large change in the loss. The cap keeps a very bad start from excusing a bad end."""
        return jnp.minimum(self.fall, 1)


def precision_for(tolerance: Any, array: jax.Array) -> Any:
    """The relative length of a negligible step: by default, the last third of the digits."""
    # At a minimum like that of x⁴, the error is three times the Newton step.
    return jnp.where(tolerance > 0, tolerance / 3, epsilon(array) ** (2 / 3))


def _is_stationary(point: Point, units: Units, history: History, tolerance: Any) -> jax.Array:
    """Whether each variable is near its best, with the others held.

    A large constant in the loss hides any gain, but it does not hide the gradient.
    """
    slack = jnp.maximum(MARGIN * epsilon(point.position) ** 0.5, tolerance**0.5)
    slack = jnp.maximum(slack, _LAST_SLACK * history.is_over)
    own_steps = abs(point.gradient) / units.scale / units.scale
    return (own_steps <= slack * units.sizes + point.spacing).all()


def _is_near(
    point: Point, model: Model, near: Neighbours, history: History, tolerance: Any
) -> jax.Array:
    """Whether the Newton step is negligible, in any of three senses."""
    share = jnp.where(near.confirms_model, tolerance, jnp.minimum(tolerance, _UNCONFIRMED_SHARE))
    tolerated = share * jnp.minimum(history.fall, abs(point.value))
    has_little_to_gain = model.gain <= near.rounding.arithmetic + tolerated

    # A loss that heads for 0 always has all of itself to gain. Then the rest of the way must be a
    # small share of the way so far.
    # No tolerance asks for more than the default from an optimizer that has stopped.
    precision = jnp.maximum(
        precision_for(tolerance, point.position), history.is_over * precision_for(0, point.position)
    )
    has_arrived = (abs(model.step) <= precision * history.travel + point.spacing).all()
    has_arrived &= model.gain <= precision * history.loss_unit

    is_at_last_digit = (model.gain <= near.rounding.variables) & ~near.next_is_lower
    return has_little_to_gain | has_arrived | (is_at_last_digit & history.is_over)


def _defeats_search(point: Point, near: Neighbours) -> jax.Array:
    """Whether the loss is too rough or too sharp to search, without being all but 0."""
    rounding, size = near.rounding, abs(point.value)
    has_few_digits = (rounding.farther_out > _UNCONFIRMED_SHARE * size) | (
        rounding.variables > size
    )
    all_but_zero = jnp.clip(
        MARGIN * rounding.total, precision_for(0, point.position), _MOST_FOR_ZERO
    )
    is_too_sharp = near.is_beside_a_pole | near.slope_outlasts_model
    return (has_few_digits | is_too_sharp) & (size > all_but_zero)


def judge(
    loss: OfVector,
    point: Point,
    hessian: Hessian,
    history: History,
    tolerance: Any,
    may_defer: jax.Array,
) -> tuple[jax.Array, Point]:
    """The number of the point's `Verdict`, and the point to judge next if that is deferred.

    `tolerance` is 0 to allow only for rounding.
    """
    eps = epsilon(point.position)
    units = Units.of(point.position, hessian.steepness, history.travel, history.loss_unit)
    is_stationary = _is_stationary(point, units, history, tolerance)
    # Beside a curved valley of minima, the Hessian curves down in proportion to the distance.
    # Less negative curvature than that is left to the search, which sees what it leads to.
    max_shift = jnp.maximum(2 * MARGIN * eps**0.5, tolerance).astype(point.position.dtype)
    model = model_at(
        point.position, point.gradient, hessian, units, max_shift=max_shift, is_wanted=is_stationary
    )
    near = visit_neighbours(loss, point, units, model)
    is_near = _is_near(point, model, near, history, tolerance)

    def search(position: jax.Array) -> Findings:
        # A loss that heads for 0 can always fall further, by amounts that no one could want.
        negligible = (MARGIN * eps) ** 2 * history.loss_unit
        baseline = Baseline(point._replace(position=position), units, near, model.gain, negligible)
        return search_flat_directions(loss, hessian.precise_product_at(position), baseline, model)

    needs_search = is_stationary & model.is_solved & is_near & ~near.confirms_model
    is_deferred, no = needs_search & may_defer & near.step_succeeds, jnp.asarray(False)
    found = only_if(needs_search & ~is_deferred, search, point.position, Findings(no, no, no))
    objections = [
        (~is_stationary, Verdict.NOT_STATIONARY),
        (model.shift > max_shift, Verdict.SADDLE),
        (~model.is_solved, Verdict.UNRESOLVED),
        (~is_near, Verdict.NOT_STATIONARY),
        (is_deferred, Verdict.DEFERRED),
        (found.is_sloping, Verdict.NOT_STATIONARY),
        (found.is_level, Verdict.LEVEL),
        (found.is_lower & near.slope_persists, Verdict.NOT_STATIONARY),
        (found.is_lower, Verdict.SADDLE),
        (needs_search & _defeats_search(point, near), Verdict.UNRESOLVED),
    ]
    holds, verdicts = zip(*objections, strict=True)
    first = jnp.select(holds, list(map(jnp.int32, verdicts)), jnp.int32(Verdict.MINIMUM))
    return first, near.after_step
