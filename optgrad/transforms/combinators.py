"""Stages made of other stages: in series, or each for its own leaves."""

from typing import Any, NamedTuple

import jax
import optax

from optgrad.transforms.decorator import stage
from optgrad.transforms.foreign import maker_of, marks_of, records_rate
from optgrad.transforms.hyperparameters import (
    Count,
)
from optgrad.transforms.leaves import Mask, Tree, leafwise, masked_leaves
from optgrad.transforms.order import check_order, in_branches, in_series
from optgrad.transforms.recorded_rate import UnrecordedScaleState
from optgrad.transforms.stage import UNNAMED, Stage, is_stage, with_extra_args


@stage(elementwise=True)
def identity() -> Stage:
    """Return g unchanged: the branch of `divide_by_root` or `mix` that is the gradient itself."""
    return Stage.of(*optax.with_extra_args_support(optax.identity()))


def checked_stage(candidate: Any) -> optax.GradientTransformationExtraArgs:
    """A transformation that takes extra arguments, or an error if it is no transformation."""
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

    Examples:
        >>> import optgrad as og
        >>> og.chain(og.scale_by_momentum(0.9), og.cosine_decay(0.1, 100))
        chain(scale_by_momentum(decay=0.9), cosine_decay(init=0.1, total_steps=100, end=0.0))
    """
    links = [checked_stage(each) for each in stages or [optax.identity()]]
    for position, each in enumerate(stages):
        if maker_of(each.update) == "scale" and any(map(records_rate, stages[:position])):
            # This tells `learning_rate` that it does not see the whole rate.
            links[position] = links[position]._replace(init=lambda params: UnrecordedScaleState())
    chained = Stage.of_series(optax.chain(*links))
    chained.name, chained.arguments, chained.is_elementwise = "chain", {UNNAMED: stages}, True
    chained.roles = in_series(map(marks_of, stages))
    check_order(chained.roles)
    return chained


class BranchesState(NamedTuple):
    """The states of stages side by side. With more or fewer than two, `second` is a list."""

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
    first, second = checked_stage(inside), checked_stage(outside)

    def halves(tree: Tree, kept: Tree) -> tuple[Tree, Tree]:
        if tree is None:
            return None, None
        rest = jax.tree.map(lambda x, k: x if k is None else None, tree, kept)
        return leafwise(lambda x, _: x, tree, kept), rest

    def init(params: Tree) -> BranchesState:
        kept, rest = halves(params, masked_leaves(params, mask))
        return BranchesState(None, first.init(kept), second.init(rest))

    def update(
        g: Tree, state: BranchesState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, BranchesState]:
        kept = masked_leaves(g, mask)
        grads, weights = halves(g, kept), halves(params, kept)
        a, first_state = first.update(grads[0], state.first, weights[0], **extra_args)
        b, second_state = second.update(grads[1], state.second, weights[1], **extra_args)
        updates = jax.tree.map(lambda _, x, y: y if x is None else x, g, a, b)
        return updates, BranchesState(None, first_state, second_state)

    joined = Stage.of(init, update)
    joined.roles = in_branches(mask, {True: marks_of(inside), False: marks_of(outside)})
    return joined
