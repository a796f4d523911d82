"""Stages that pull the weights toward zero."""

from collections.abc import Callable
from typing import Any

import jax

from optgrad.transforms.hyperparameters import Hyperparameter, start_count, tick, value_at
from optgrad.transforms.leaves import Mask, Tree, is_none, select
from optgrad.transforms.stage import CountState, Role, Stage, stage


def _on_weights(
    formula: Callable[..., jax.Array], mask: Mask | None, *hyperparameters: Hyperparameter
) -> Stage:
    """Return formula(g, w, *hyperparameters) for the leaves in the mask, and g for the rest."""

    def init(params: Tree) -> CountState:
        return CountState(start_count(*hyperparameters))

    def update(g: Tree, state: CountState, params: Tree, **_: Any) -> tuple[Tree, CountState]:
        if params is None and jax.tree.leaves(g):
            raise ValueError("This stage reads the weights: call update(grads, state, params).")
        values = [value_at(each, state.step) for each in hyperparameters]
        result = jax.tree.map(
            lambda x, w: x if x is None or w is None else formula(x, w, *values),
            g,
            g if params is None else select(params, mask),
            is_leaf=is_none,
        )
        return result, CountState(tick(state.step))

    return Stage.of(init, update)


@stage(Role.PENALTY)
def add_decayed_weights(weight_decay: Hyperparameter = 0.0, mask: Mask | None = None) -> Stage:
    """Return g + weight_decay·w. After an adaptive scaling, this is AdamW's decoupled decay.

    Args:
        weight_decay: The strength of the decay. The learning rate multiplies it later.
        mask: Which leaves decay: a tree of flags, a prefix of one, or a function from the
            parameters to either. By default all do.
    """
    return _on_weights(lambda g, w, strength: g + strength * w, mask, weight_decay)
