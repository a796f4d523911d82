"""The built-in schedules.

Steps count from 0 and the end value holds past the end. Every argument may be traced.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.compiler import is_concrete
from optgrad.transforms.decorator import stage
from optgrad.transforms.hyperparameters import Hyperparameter, Number, checked
from optgrad.transforms.order import Role
from optgrad.transforms.schedule import Schedule, arithmetic

_schedule = stage(Role.RATE, elementwise=True)
_ROUNDING = 1e-12


def _float(x: Any) -> jax.Array:
    return jnp.asarray(x, jnp.result_type(float))


def _progress(t: jax.Array, length: Number) -> jax.Array:
    """How far t is through `length` steps, from 0 to 1. A length of 0 is over after step 0."""
    return jnp.minimum(_float(t) / jnp.where(length > 0, _float(length), 1), 1)


def _between(start: Any, end: Any, share: jax.Array) -> jax.Array:
    return _float(start) * (1 - share) + _float(end) * share


@_schedule
def constant(value: Number) -> Schedule:
    """`value` at every step."""
    return Schedule.from_formula(lambda t: jnp.full(t.shape, _float(value)))


@_schedule
def step_decay(init: Number, every: Number, factor: Number = 0.5) -> Schedule:
    """init·factor^⌊t / every⌋."""
    return Schedule.from_formula(lambda t: init * _float(factor) ** _float(t // every))


@_schedule
def milestone_decay(
    init: Number, milestones: Sequence[Number] | jax.Array, factor: Number = 0.1
) -> Schedule:
    """init·factor^(the number of milestones ≤ t)."""

    def formula(t: jax.Array) -> Any:
        passed = sum((_float(t >= milestone) for milestone in milestones), _float(0 * t))
        return init * _float(factor) ** passed

    return Schedule.from_formula(formula)


@_schedule
def exp_decay(init: Number, rate: Number) -> Schedule:
    """init·exp(−rate·t)."""
    return Schedule.from_formula(lambda t: init * jnp.exp(-rate * _float(t)))


@_schedule
def inverse_time_decay(init: Number, rate: Number) -> Schedule:
    """init / (1 + rate·t)."""
    return Schedule.from_formula(lambda t: init / (1 + rate * _float(t)))


@_schedule
def inverse_sqrt_decay(init: Number) -> Schedule:
    """init / √(t + 1)."""
    return Schedule.from_formula(lambda t: init / jnp.sqrt(_float(t) + 1))


@_schedule
def linear_decay(init: Number, total_steps: Number, end: Number = 0.0) -> Schedule:
    """A straight line from `init` at step 0 to `end` at `total_steps`."""
    return Schedule.from_formula(lambda t: _between(init, end, _progress(t, total_steps)))


@_schedule
def cosine_decay(init: Number, total_steps: Number, end: Number = 0.0) -> Schedule:
    """end + (init − end)·(1 + cos(πt / total_steps)) / 2."""
    return Schedule.from_formula(
        lambda t: _between(end, init, (1 + jnp.cos(jnp.pi * _progress(t, total_steps))) / 2)
    )


@_schedule
def with_warmup(
    schedule: Callable[[Any], Any], warmup_steps: Number, init: Number = 0.0
) -> Schedule:
    """A straight line from `init` to schedule(0), then schedule(t − warmup_steps)."""

    def formula(t: jax.Array) -> jax.Array:
        # During the warmup this is schedule(0).
        value = schedule(jnp.maximum(t - warmup_steps, 0))
        return jnp.where(t < warmup_steps, _between(init, value, _progress(t, warmup_steps)), value)

    return Schedule.from_formula(formula)


@_schedule
def warmup_cosine(
    peak: Number, warmup_steps: Number, total_steps: Number, init: Number = 0.0, end: Number = 0.0
) -> Schedule:
    """A warmup from `init` to `peak`, then a cosine to `end`. `total_steps` includes the warmup."""
    if is_concrete(warmup_steps, total_steps) and np.any(np.greater(warmup_steps, total_steps)):
        raise ValueError(
            f"warmup_steps={warmup_steps} is out of range: it must be at most "
            f"total_steps={total_steps}, which includes the warmup."
        )
    return with_warmup(cosine_decay(peak, total_steps - warmup_steps, end), warmup_steps, init)


@_schedule
def join_schedules(
    schedules: Sequence[Hyperparameter], boundaries: Sequence[Number] | jax.Array
) -> Schedule:
    """Schedules end to end. Each after the first starts at its boundary, from its own step 0.

    A number among them is a constant.

    Examples:
        >>> rate = join_schedules([1.0, linear_decay(1.0, total_steps=4)], boundaries=[10])
        >>> float(rate(9)), float(rate(11))
        (1.0, 0.75)
    """
    if len(boundaries) != len(schedules) - 1:
        raise ValueError(
            f"{len(schedules)} schedules need {len(schedules) - 1} boundaries between them, but "
            f"there are {len(boundaries)}."
        )
    if is_concrete(boundaries) and np.any(np.diff(boundaries) < 0):
        raise ValueError(f"boundaries={boundaries} must be in order: each is a step of the run.")
    first, *later = [each if callable(each) else constant(each) for each in schedules]

    def formula(t: jax.Array) -> Any:
        value = first(t)
        for boundary, schedule in zip(boundaries, later, strict=True):
            value = jnp.where(t < boundary, value, schedule(jnp.maximum(t - boundary, 0)))
        return value

    return Schedule.from_formula(formula)


@_schedule
def warmup_stable_decay(
    peak: Number, warmup_steps: Number, total_steps: Number, decay_steps: Number, end: Number = 0.0
) -> Schedule:
    """A warmup from 0 to `peak`, a plateau, and a line to `end` over the last `decay_steps`."""
    plateau = total_steps - warmup_steps - decay_steps
    # Shares of a run, such as 0.1 and 0.9 of it, may add up to a rounding more than the whole.
    if is_concrete(plateau) and np.any(np.less(plateau, -_ROUNDING * total_steps)):
        raise ValueError(
            f"warmup_steps={warmup_steps} and decay_steps={decay_steps} are out of range: together "
            f"they must be at most total_steps={total_steps}."
        )
    parts = [constant(peak), linear_decay(peak, decay_steps, end)]
    return with_warmup(join_schedules(parts, [jnp.maximum(plateau, 0)]), warmup_steps)


@_schedule
def per_epoch(schedule: Callable[[Any], Any], steps_per_epoch: Number) -> Schedule:
    """schedule(⌊t / steps_per_epoch⌋): the schedule's steps become epochs."""
    return Schedule.from_formula(lambda t: schedule(t // steps_per_epoch))


@checked
def scale_for_batch_size(
    learning_rate: Hyperparameter, batch_size: Number, base_batch_size: Number
) -> Any:
    """The linear scaling rule, learning_rate·batch_size / base_batch_size, for a rate or schedule.

    Examples:
        >>> scale_for_batch_size(0.1, batch_size=512, base_batch_size=256)
        0.2
    """
    ratio = batch_size / base_batch_size
    return (
        arithmetic(ratio, "*", learning_rate) if callable(learning_rate) else ratio * learning_rate
    )
