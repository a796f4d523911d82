"""The learning-rate stage, which turns a direction into a step downhill."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optgrad.transforms.hyperparameters import Count, Hyperparameter, start_count, tick, value_at
from optgrad.transforms.leaves import Tree, leafwise
from optgrad.transforms.stage import Role, Stage, stage


class RateState(NamedTuple):
    """The rate that the last update used, or that the first will use."""

    step: Count
    rate: jax.Array


def rate_rule(rate: Hyperparameter, sign: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The `init` and `update` that multiply by sign·rate."""

    def init(params: Tree) -> RateState:
        count = start_count(rate)
        return RateState(count, jnp.asarray(value_at(rate, count), jnp.result_type(float)))

    def update(g: Tree, state: RateState, params: Tree, **_: Any) -> tuple[Tree, RateState]:
        value = value_at(rate, state.step)
        factor = sign * value
        used = jnp.asarray(value, state.rate.dtype)
        return leafwise(lambda x: factor * x, g), RateState(tick(state.step), used)

    return init, update


@stage()
def scale_by_learning_rate(
    learning_rate: Hyperparameter | None = None, *, flip_sign: bool = True
) -> Stage:
    """Return −learning_rate·g, or +learning_rate·g without `flip_sign`, or g with no rate."""
    descends = flip_sign and learning_rate is not None
    made = Stage.of(
        *rate_rule(1 if learning_rate is None else learning_rate, -1 if descends else 1)
    )
    made.roles = ((Role.RATE, ""),) if descends else ()
    return made
