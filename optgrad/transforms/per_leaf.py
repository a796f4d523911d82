"""Stages that keep nothing: a formula of the gradient, and perhaps the weights, leaf by leaf."""

from collections.abc import Callable
from typing import Any

import jax

from optgrad.transforms.decorator import stage
from optgrad.transforms.hyperparameters import Hyperparameter, start_count, tick, value_at
from optgrad.transforms.leaves import Mask, Tree, is_none, masked_leaves, required_weights
from optgrad.transforms.stage import CountState, Stage


@stage()
def per_leaf(
    formula: Callable[..., jax.Array],
    *hyperparameters: Hyperparameter,
    reads_weights: bool = False,
    mask: Mask | None = None,
) -> Stage:
    """A stage that returns formula(g, *values) for each leaf in the mask, and g for the rest.

    The values are the hyperparameters' at this step. With `reads_weights` the call is
    formula(g, w, *values).
    """

    def init(params: Tree) -> CountState:
        return CountState(start_count(*hyperparameters))

    def update(g: Tree, state: CountState, params: Tree, **_: Any) -> tuple[Tree, CountState]:
        params = required_weights(params, g) if reads_weights else params
        values = [value_at(each, state.step) for each in hyperparameters]

        def apply(x: Any, w: Any) -> Any:
            if x is None or w is None:
                return x
            return formula(x, w, *values) if reads_weights else formula(x, *values)

        selected = masked_leaves(g if params is None else params, mask)
        return jax.tree.map(apply, g, selected, is_leaf=is_none), CountState(tick(state.step))

    return Stage.of(init, update)
