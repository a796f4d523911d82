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
        if isinstance(value, float):
            # Returning a bare constant would cost XLA two copies and a new buffer at every step.
            used = jnp.where(state.rate == used, state.rate, used)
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


def learning_rate(state: Any) -> jax.Array:
    """The rate that the last update used, or before any update the rate of the first.

    It finds our learning-rate stages and the `learning_rate` of `optax.inject_hyperparams`, however
    deeply they are nested. If there are several, it reads the first.

    >>> import optgrad as og
    >>> float(learning_rate(og.adam(0.5).init(1.0)))
    0.5
    """

    def has_rate(node: Any) -> bool:
        return isinstance(node, RateState) or "learning_rate" in getattr(node, "hyperparams", ())

    for node in filter(has_rate, jax.tree.leaves(state, is_leaf=has_rate)):
        return node.rate if isinstance(node, RateState) else node.hyperparams["learning_rate"]
    raise ValueError(
        "This state records no learning rate. Use one of optgrad's optimizers or schedules, or "
        "wrap Optax's in optax.inject_hyperparams."
    )
