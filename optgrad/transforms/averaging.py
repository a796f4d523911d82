"""Wrappers that keep a second set of weights: an average of them, or a more precise copy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optgrad.transforms.combinators import chain, checked_stage
from optgrad.transforms.decorator import stage
from optgrad.transforms.evaluation import eval_params, where_kept
from optgrad.transforms.hyperparameters import (
    Count,
    Hyperparameter,
    Range,
    check_range,
    complement,
    start_count,
    tick,
    value_at,
)
from optgrad.transforms.leaves import Tree, leafwise, required_weights
from optgrad.transforms.order import Role
from optgrad.transforms.stage import Stage

# The average is recovered from the weights by dividing by b1.
_SCHEDULE_FREE_B1 = Range("in (0, 1]", lambda x: (x > 0) & (x <= 1))


def _copy(params: Tree, dtype: Any = None) -> Tree:
    """State that starts as the parameters. It has buffers of its own, so both can be donated."""
    return jax.tree.map(lambda w: jnp.array(w, dtype), params)


class AverageState(NamedTuple):
    """An average of the weights, and the total share, 1 − Π decay, that it has given to them."""

    step: Count
    total_share: jax.Array
    average: Tree

    def eval_params(self, params: Tree) -> Tree:
        return where_kept(lambda average, _: average, self.average, params)


@stage(Role.PROXIMAL, elementwise=True)
def _average_weights(decay: Hyperparameter) -> Stage:
    def init(params: Tree) -> AverageState:
        return AverageState(start_count(decay), jnp.zeros((), float), _copy(params))

    def update(u: Tree, state: AverageState, params: Tree, **_: Any) -> tuple[Tree, AverageState]:
        b = value_at(decay, state.step)
        total = b * state.total_share + complement(b)
        share = complement(b) / total
        average = leafwise(
            lambda u, w, old: old + share * (w + u - old),
            u,
            required_weights(params, u),
            state.average,
        )
        return u, AverageState(tick(state.step), total, average)

    return Stage.of(init, update)


@stage(elementwise=True)
def with_ema(optimizer: optax.GradientTransformation, decay: Hyperparameter = 0.999) -> Stage:
    """The same optimizer, which also keeps a moving average of the weights for `eval_params`.

        a = decay·a + (1 − decay)·w

    It takes in the weights after each step, and is corrected for its start as Adam's averages are.
    So the random initial weights have no share in it, however short the run.

    Examples:
        >>> import optgrad as og
        >>> optimizer, w = og.with_ema(og.sgd(1.0), decay=0.5), 0.0
        >>> state = optimizer.init(w)
        >>> for gradient in (-3.0, -3.0):
        ...     update, state = optimizer.update(gradient, state, w)
        ...     w += update
        >>> float(w), float(og.eval_params(state, w))
        (6.0, 5.0)
    """
    return chain(optimizer, _average_weights(decay))


class ScheduleFreeState(NamedTuple):
    """The sequence z, and what is needed to find the average x from it and the weights y."""

    step: Any
    b1: jax.Array
    largest_rate: jax.Array
    total_weight: jax.Array
    z: Tree

    def eval_params(self, params: Tree) -> Tree:
        return where_kept(lambda z, y: z + (y - z) / self.b1, self.z, params)


@stage(Role.PROXIMAL, ranges={"b1": None}, elementwise=True)
def _interpolate(learning_rate: Any, b1: Any, power: Any, state_dtype: Any) -> Stage:
    def init(params: Tree) -> ScheduleFreeState:
        step = jnp.zeros((), jnp.int32)
        first_b1 = jnp.asarray(value_at(b1, step), float)
        zeros = jnp.zeros((), float), jnp.zeros((), float)
        return ScheduleFreeState(step, first_b1, *zeros, _copy(params, state_dtype))

    def update(
        u: Tree, state: ScheduleFreeState, params: Tree, **_: Any
    ) -> tuple[Tree, ScheduleFreeState]:
        step, new_b1 = tick(state.step), jnp.asarray(value_at(b1, state.step), float)
        # As in Optax, the weight comes from the next step's rate, which in a warmup is above 0.
        largest_rate = jnp.maximum(state.largest_rate, value_at(learning_rate, step))
        weight = largest_rate ** value_at(power, state.step)
        total_weight = state.total_weight + weight
        share = weight / jnp.where(total_weight == 0, 1, total_weight)

        # The new y is z − b1·(z − x). Its step is written with the new z, and not the old, so that
        # XLA can update both in place.
        pull = new_b1 * (1 - share)
        toward_z, along_u = 1 - pull / state.b1, pull / state.b1 - pull
        z = leafwise(jnp.add, u, state.z)
        steps = leafwise(
            lambda u, y, z: toward_z * (z - y) + along_u * u, u, required_weights(params, u), z
        )
        return steps, ScheduleFreeState(step, new_b1, largest_rate, total_weight, z)

    return Stage.of(init, update)


@stage(ranges={"b1": None}, elementwise=True)
def schedule_free(
    base_optimizer: optax.GradientTransformation,
    learning_rate: Hyperparameter,
    b1: Hyperparameter = 0.9,
    weight_lr_power: Hyperparameter = 2.0,
    state_dtype: Any = None,
) -> Stage:
    """Replace an optimizer's momentum and its rate's decay with an average of its iterates.

        z = z + the base optimizer's step, from the gradient at y
        x = (1 − c)·x + c·z
        y = b1·x + (1 − b1)·z

    The weights that train are y. Evaluate x, which `eval_params` gives. c is this step's share of
    the weights so far. Defazio et al. (2024), "The Road Less Scheduled".

    Args:
        base_optimizer: A whole optimizer, with no momentum.
        learning_rate: Its rate.
        b1: Plays the part of momentum. It must be above 0.
        weight_lr_power: A step's weight in x is the largest rate so far, to this power.
        state_dtype: How z is stored. By default like the parameters, but at least float32.
    """
    check_range("b1", b1, _SCHEDULE_FREE_B1)
    return chain(base_optimizer, _interpolate(learning_rate, b1, weight_lr_power, state_dtype))


class MasterState(NamedTuple):
    """An optimizer's state, and the precise weights that it trains."""

    inner: optax.OptState
    weights: Tree

    def eval_params(self, params: Tree) -> Tree:
        return where_kept(lambda w, _: w, eval_params(self.inner, self.weights), params)


@stage(Role.RATE, elementwise=True)
def master_weights(optimizer: optax.GradientTransformation) -> Stage:
    """Train a float32 copy of the weights, so that steps too small for 16 bits still add up.

    Each update moves the parameters to the nearest that their type has to that copy. To change the
    weights between steps, as in loading others, call `init` again. Micikevicius et al. (2018),
    "Mixed Precision Training".

    Examples:
        >>> import optgrad as og
        >>> optimizer, w = og.master_weights(og.sgd(0.001)), jnp.bfloat16(1)
        >>> state = optimizer.init(w)
        >>> for _ in range(250):
        ...     update, state = optimizer.update(jnp.bfloat16(1), state, w)
        ...     w += update
        >>> float(w)
        0.75
    """
    inner = checked_stage(optimizer)

    def update(g: Tree, state: MasterState, params: Tree, **extra_args: Any) -> Any:
        masters = leafwise(lambda _, master: master, g, state.weights)
        steps, inner_state = inner.update(g, state.inner, masters, **extra_args)
        masters = leafwise(jnp.add, masters, steps)
        to_masters = leafwise(jnp.subtract, masters, required_weights(params, g))
        return to_masters, MasterState(inner_state, masters)

    return Stage.of(lambda params: MasterState(inner.init(params), _copy(params)), update)
