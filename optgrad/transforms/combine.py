"""Feed the gradient to several stages, and combine their outputs by a formula."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optgrad.transforms.combinators import BranchesState, checked_stage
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
from optgrad.transforms.leaves import Tree, leafwise, safe_sqrt, squared_magnitude
from optgrad.transforms.order import Role
from optgrad.transforms.stage import Stage, is_stage


def _as_state(step: Count, states: Sequence[Any]) -> BranchesState:
    first, *rest = states
    return BranchesState(step, first, rest[0] if len(rest) == 1 else rest)


@stage()
def combine(
    formula: Callable[..., jax.Array],
    *stages: optax.GradientTransformation,
    hyperparameters: Sequence[Hyperparameter] = (),
) -> Stage:
    """Feed g to each stage, and return formula(*outputs, *values) leaf by leaf.

    Args:
        formula: Takes one leaf of each stage's output, and then the values.
        *stages: One or more stages, ours or Optax's. `identity()` gives g itself.
        hyperparameters: Numbers or schedules, whose values at this step the formula gets.

    Examples:
        Keep the momentum only where it agrees with the gradient:

        >>> import optgrad as og
        >>> def agreeing(m, g):
        ...     return jnp.where(m * g > 0, m, 0)
        >>> og.combine(agreeing, og.scale_by_momentum(0.9), og.identity())
        combine(formula=agreeing, scale_by_momentum(decay=0.9), identity())
    """
    if is_stage(formula) or not callable(formula) or not stages:
        raise TypeError("combine takes a formula, and then a stage for each of its arguments.")
    branches = [checked_stage(each) for each in stages]

    def init(params: Tree) -> BranchesState:
        return _as_state(start_count(*hyperparameters), [each.init(params) for each in branches])

    def update(
        g: Tree, state: BranchesState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, BranchesState]:
        states = [state.first, *([state.second] if len(branches) == 2 else state.second)]
        pairs = zip(branches, states, strict=True)
        results = [each.update(g, own, params, **extra_args) for each, own in pairs]
        outputs, new_states = zip(*results, strict=True)
        values = [value_at(each, state.step) for each in hyperparameters]
        combined = leafwise(lambda *leaves: formula(*leaves, *values), *outputs)
        return combined, _as_state(tick(state.step), new_states)

    return Stage.of(init, update)


@jax.jit(inline=True)  # type: ignore[untyped-decorator]
def _quotient(n: jax.Array, d: jax.Array, eps: Number, eps_root: Number) -> jax.Array:
    divisor = safe_sqrt(d.real + eps_root) + eps
    return n / jnp.where(divisor == 0, 1, divisor)


@jax.jit(inline=True)  # type: ignore[untyped-decorator]
def _quotient_by_root_alone(n: jax.Array, d: jax.Array, eps: Number, eps_root: Number) -> jax.Array:
    square = d.real + eps_root
    return n * jax.lax.rsqrt(jnp.where(square == 0, 1, square))


@stage(Role.NORMALIZER, elementwise=True)
def divide_by_root(
    numerator: optax.GradientTransformation,
    denominator: optax.GradientTransformation,
    eps: Hyperparameter = 1e-8,
    *,
    eps_root: Hyperparameter = 0.0,
) -> Stage:
    """Feed g to both stages and return n / (√(d + eps_root) + eps) of their outputs n and d.

    The result and its derivatives stay finite where g is 0, even with eps = 0.
    """
    formula = _quotient_by_root_alone if isinstance(eps, float) and eps == 0 else _quotient
    return combine(formula, numerator, denominator, hyperparameters=(eps, eps_root))


@stage(elementwise=True)
def mix(
    first: optax.GradientTransformation,
    second: optax.GradientTransformation,
    decay: Hyperparameter,
) -> Stage:
    """Feed g to both stages and return decay·first + (1 − decay)·second."""

    def formula(x: jax.Array, y: jax.Array, decay: Number) -> jax.Array:
        return decay * x + complement(decay) * y

    return combine(formula, first, second, hyperparameters=[decay])


@stage(elementwise=True)
def variance(mean: optax.GradientTransformation, square: optax.GradientTransformation) -> Stage:
    """Feed g to both stages and return square − |mean|², which rounding never takes below 0."""

    def formula(m: jax.Array, v: jax.Array) -> jax.Array:
        # An overflowed square has no usable difference: inf − inf is NaN.
        return jnp.where(jnp.isinf(v), v, jnp.maximum(v - squared_magnitude(m), 0))

    return combine(formula, mean, square)
