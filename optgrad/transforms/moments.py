"""Running statistics of the gradient, and the correction for an average's start at zero."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optgrad.transforms.decorator import stage
from optgrad.transforms.hyperparameters import (
    Count,
    Hyperparameter,
    Number,
    complement,
    start_count,
    tick,
    value_at,
)
from optgrad.transforms.leaves import Tree, filled_like, leafwise, squared_magnitude
from optgrad.transforms.stage import Stage


class MomentState(NamedTuple):
    """A running statistic for each parameter."""

    step: Count
    moment: Tree


class MomentumState(MomentState):
    """The same for an average of gradients, which is a direction, and so turns with the basis."""


class BiasCorrectionState(NamedTuple):
    """The total weight, 1 − Π decay, that a running average has given to its inputs."""

    step: Count
    weight: jax.Array


# Jitted, it is traced once for each shape of leaf, and not once for each leaf.
@jax.jit(inline=True)  # type: ignore[untyped-decorator]
def _weighted_sum(m: jax.Array, x: jax.Array, decay: Number, share: Number) -> jax.Array:
    return decay * m.astype(x.dtype) + share * x


def _accumulate(moment: Tree, values: Tree, decay: Number, average: bool = True) -> Tree:
    share = complement(decay) if average else 1
    return leafwise(lambda x, m: _weighted_sum(m, x, decay, share), values, moment)


@stage(elementwise=True)
def scale_by_momentum(
    decay: Hyperparameter,
    *,
    average: bool = True,
    nesterov: bool = False,
    delayed: bool = False,
    dtype: Any = None,
) -> Stage:
    """Replace the gradient g by its running average, m = decay·m + (1 − decay)·g.

    Args:
        decay: How much of the past is kept at each step.
        average: If false, use the heavy ball m = decay·m + g, as `optax.trace` does.
        nesterov: Look ahead: return the result of accumulating g once more.
        delayed: Return m as it was before this gradient, as Lion does.
        dtype: How m is stored. By default like the parameters, but at least float32.
    """

    def init(params: Tree) -> MomentumState:
        return MomentumState(start_count(decay), filled_like(params, dtype=dtype))

    def update(g: Tree, state: MomentState, params: Tree, **_: Any) -> tuple[Tree, MomentState]:
        b = value_at(decay, state.step)
        m = _accumulate(state.moment, g, b, average)
        result = leafwise(lambda x, old: old.astype(x.dtype), g, state.moment) if delayed else m
        result = _accumulate(result, g, b, average) if nesterov else result
        return result, MomentumState(tick(state.step), m)

    return Stage.of(init, update)


@stage(elementwise=True)
def mean_square(decay: Hyperparameter, *, initial_scale: Number = 0.0) -> Stage:
    """Replace the gradient g by v = decay·v + (1 − decay)·|g|², starting at `initial_scale`."""

    def init(params: Tree) -> MomentState:
        return MomentState(start_count(decay), filled_like(params, initial_scale, real=True))

    def update(g: Tree, state: MomentState, params: Tree, **_: Any) -> tuple[Tree, MomentState]:
        v = _accumulate(state.moment, leafwise(squared_magnitude, g), value_at(decay, state.step))
        return v, MomentState(tick(state.step), v)

    return Stage.of(init, update)


def _running(formula: Callable[[Any, Any], jax.Array], start: Number) -> Stage:
    """Keep and return a real statistic, s = formula(s, g)."""

    def update(g: Tree, state: MomentState, params: Tree, **_: Any) -> tuple[Tree, MomentState]:
        statistic = leafwise(formula, state.moment, g)
        return statistic, MomentState(None, statistic)

    return Stage.of(lambda params: MomentState(None, filled_like(params, start, real=True)), update)


@stage(elementwise=True)
def sum_of_squares(initial_accumulator_value: Number = 0.0) -> Stage:
    """Replace the gradient g by s = s + |g|², starting at `initial_accumulator_value`."""
    return _running(lambda s, g: s + squared_magnitude(g), initial_accumulator_value)


@stage(elementwise=True)
def running_max() -> Stage:
    """Replace a real input by the largest that it has been, or 0 if that is larger."""
    return _running(lambda s, x: jnp.maximum(s, x.real), 0.0)


@stage(elementwise=True)
def scale_by_bias_correction(decay: Hyperparameter, *, ahead: bool = False) -> Stage:
    """Divide by 1 − decayᵗ at update t = 1, 2, …, or by 1 − Π decay if the decay is scheduled.

    The divisor is kept as the running average of ones. It rounds just as the average that it
    corrects does, so no digits are lost however near to 1 the decay is.

    Args:
        decay: The decay of the running average to correct.
        ahead: Use the divisor of update t + 1, as Nesterov's form of Adam does.
    """

    def init(params: Tree) -> BiasCorrectionState:
        return BiasCorrectionState(start_count(decay), jnp.zeros((), float))

    def update(
        g: Tree, state: BiasCorrectionState, params: Tree, **_: Any
    ) -> tuple[Tree, BiasCorrectionState]:
        b, one = value_at(decay, state.step), jnp.ones_like(state.weight)
        weight = _accumulate(state.weight, one, b)
        # One division here spares one for each parameter.
        scale = 1 / (_accumulate(weight, one, b) if ahead else weight)
        corrected = leafwise(lambda x: x * scale, g)
        return corrected, BiasCorrectionState(tick(state.step), weight)

    return Stage.of(init, update)
