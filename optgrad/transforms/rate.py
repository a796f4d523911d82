"""The learning-rate stage, which turns a direction into a step downhill."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optgrad.transforms.decorator import stage
from optgrad.transforms.hyperparameters import Hyperparameter, start_count, tick, value_at
from optgrad.transforms.leaves import Tree, leafwise
from optgrad.transforms.order import Role
from optgrad.transforms.recorded_rate import FactorState, RateState, rate_in_effect
from optgrad.transforms.stage import Stage


def rate_rule(rate: Hyperparameter, sign: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The `init` and `update` that multiply by sign·rate."""
    record = RateState if sign < 0 else FactorState

    def init(params: Tree) -> Any:
        count = start_count(rate)
        return record(count, jnp.asarray(value_at(rate, count), jnp.result_type(float)))

    def update(g: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        value = value_at(rate, state.step)
        factor = sign * value
        used = jnp.asarray(value, state.rate.dtype)
        if not callable(rate):
            # Returning a bare constant would cost XLA two copies and a new buffer at every step.
            used = jnp.where(state.rate == used, state.rate, used)
        return leafwise(lambda x: factor * x, g), record(tick(state.step), used)

    return init, update


@stage(Role.RATE)
def _descend(learning_rate: Hyperparameter) -> Stage:
    return Stage.of(*rate_rule(learning_rate, -1))


@stage(Role.SCALE)
def _rescale(learning_rate: Hyperparameter) -> Stage:
    return Stage.of(*rate_rule(learning_rate, 1))


@stage(elementwise=True)
def scale_by_learning_rate(
    learning_rate: Hyperparameter | None = None, *, flip_sign: bool = True
) -> Stage:
    """Return −learning_rate·g, or +learning_rate·g without `flip_sign`, or g with no rate."""
    if learning_rate is None:
        return _rescale(1)
    return _descend(learning_rate) if flip_sign else _rescale(learning_rate)


def learning_rate(state: Any) -> jax.Array:
    """The rate that the last update used, or before any update the rate of the first.

    It finds our learning-rate stages and the `learning_rate` of `optax.inject_hyperparams`, however
    deeply they are nested, and multiplies by the factors that the state records, such as those of
    `optax.contrib.reduce_on_plateau` and of a line search. If different leaves have different
    optimizers, it reads the first.

    Raises:
        ValueError: If the state records no rate, or shows a factor whose value it does not hold,
            such as that of `optax.scale_by_schedule`.

    Examples:
        >>> import optgrad as og
        >>> float(learning_rate(og.adam(0.5).init(1.0)))
        0.5
    """
    return rate_in_effect(state)
