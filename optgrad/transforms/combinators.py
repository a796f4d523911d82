"""Stages made of other stages: in series, or side by side."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optgrad.transforms.foreign import maker_of, marks_of, records_rate
from optgrad.transforms.hyperparameters import (
    Count,
    Hyperparameter,
    Number,
    complement,
    start_count,
    tick,
    value_at,
)
from optgrad.transforms.leaves import (
    Mask,
    Tree,
    leafwise,
    root,
    select,
    squared_magnitude,
    traced_once,
)
from optgrad.transforms.moments import weighted_sum
from optgrad.transforms.order import Role, check_order, in_branches, in_series
from optgrad.transforms.recorded_rate import UnrecordedScaleState
from optgrad.transforms.stage import Stage, is_stage, stage, with_extra_args


@stage()
def identity() -> Stage:
    """Return g unchanged: the branch of `divide_by_root` or `mix` that is the gradient itself."""
    return Stage.of(*optax.with_extra_args_support(optax.identity()))


def _checked_stage(candidate: Any) -> optax.GradientTransformationExtraArgs:
    if not is_stage(candidate):
        raise TypeError(
            f"Expected a stage, but got {getattr(candidate, '__name__', candidate)!r}. Call a "
            "stage's function to make one, and wrap a rate in scale_by_learning_rate(...)."
        )
    return with_extra_args(candidate)


def chain(*stages: optax.GradientTransformation) -> Stage:
    """Apply the stages in order. They may be ours or Optax's.

    Unlike `optax.chain`, this refuses an order that cannot descend, such as two learning rates or
    weight decay after the rate, and computes in at least float32 from end to end.

    >>> import optgrad as og
    >>> og.chain(og.scale_by_momentum(0.9), og.cosine_decay(0.1, 100))
    chain(scale_by_momentum(decay=0.9), cosine_decay(init=0.1, total_steps=100, end=0.0))
    """
    links = [_checked_stage(each) for each in stages or [optax.identity()]]
    for position, each in enumerate(stages):
        if maker_of(each.update) == "scale" and any(map(records_rate, stages[:position])):
            # This tells `learning_rate` that it does not see the whole rate.
            links[position] = links[position]._replace(init=lambda params: UnrecordedScaleState())
    made = Stage._of_series(optax.chain(*links))
    made.name, made.arguments, made.is_elementwise = "chain", {"stages": stages}, True
    made.roles = in_series(map(marks_of, stages))
    check_order(made.roles)
    return made


class BranchesState(NamedTuple):
    """The states of two stages that work side by side."""

    step: Count
    first: optax.OptState
    second: optax.OptState


@stage(elementwise=False)
def split(
    mask: Mask, inside: optax.GradientTransformation, outside: optax.GradientTransformation
) -> Stage:
    """Send the leaves in `mask` through one stage, and the rest through another.

    Unlike `optax.partition`, it allows the gradient of a frozen parameter to be None.
    """
    first, second = _checked_stage(inside), _checked_stage(outside)

    def halves(tree: Tree, kept: Tree) -> tuple[Tree, Tree]:
        if tree is None:
            return None, None
        rest = jax.tree.map(lambda x, k: x if k is None else None, tree, kept)
        return leafwise(lambda x, _: x, tree, kept), rest

    def init(params: Tree) -> BranchesState:
        kept, rest = halves(params, select(params, mask))
        return BranchesState(None, first.init(kept), second.init(rest))

    def update(
        g: Tree, state: BranchesState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, BranchesState]:
        kept = select(g, mask)
        grads, weights = halves(g, kept), halves(params, kept)
        a, first_state = first.update(grads[0], state.first, weights[0], **extra_args)
        b, second_state = second.update(grads[1], state.second, weights[1], **extra_args)
        return jax.tree.map(lambda _, x, y: y if x is None else x, g, a, b), BranchesState(
            None, first_state, second_state
        )

    made = Stage.of(init, update)
    made.roles = in_branches(mask, {True: marks_of(inside), False: marks_of(outside)})
    return made


def _side_by_side(
    formula: Callable[..., jax.Array],
    first: optax.GradientTransformation,
    second: optax.GradientTransformation,
    *hyperparameters: Hyperparameter,
) -> Stage:
    """Feed g to both stages and return formula(first's output, second's, *hyperparameters)."""
    first, second = _checked_stage(first), _checked_stage(second)

    def init(params: Tree) -> BranchesState:
        return BranchesState(start_count(*hyperparameters), first.init(params), second.init(params))

    def update(
        g: Tree, state: BranchesState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, BranchesState]:
        a, first_state = first.update(g, state.first, params, **extra_args)
        b, second_state = second.update(g, state.second, params, **extra_args)
        values = [value_at(each, state.step) for each in hyperparameters]
        result = leafwise(lambda x, y: formula(x, y, *values), a, b)
        return result, BranchesState(tick(state.step), first_state, second_state)

    return Stage.of(init, update)


@traced_once
def _quotient(n: jax.Array, d: jax.Array, eps: Number, eps_root: Number) -> jax.Array:
    divisor = root(d.real + eps_root) + eps
    return n / jnp.where(divisor == 0, 1, divisor)


@traced_once
def _quotient_by_root_alone(n: jax.Array, d: jax.Array, eps: Number, eps_root: Number) -> jax.Array:
    square = d.real + eps_root
    return n * jax.lax.rsqrt(jnp.where(square == 0, 1, square))


@stage(Role.NORMALIZER)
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
    return _side_by_side(formula, numerator, denominator, eps, eps_root)


@stage()
def mix(
    first: optax.GradientTransformation,
    second: optax.GradientTransformation,
    decay: Hyperparameter,
) -> Stage:
    """Feed g to both stages and return decay·first + (1 − decay)·second."""
    made = _side_by_side(lambda x, y, b: weighted_sum(x, y, b, complement(b)), first, second, decay)
    branches = [marks_of(first), marks_of(second)]
    # A mix of two optimizers is an optimizer.
    if all(any(mark.role is Role.RATE for mark in marks) for marks in branches):
        made.roles = branches[0]
    return made


@stage()
def variance(mean: optax.GradientTransformation, square: optax.GradientTransformation) -> Stage:
    """Feed g to both stages and return square − |mean|², which rounding never takes below 0."""

    def formula(m: jax.Array, v: jax.Array) -> jax.Array:
        # An overflowed square has no usable difference: inf − inf is NaN.
        return jnp.where(jnp.isinf(v), v, jnp.maximum(v - squared_magnitude(m), 0))

    return _side_by_side(formula, mean, square)
