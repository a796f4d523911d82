"""Drive any Optax optimizer with a loss, whichever of Optax's conventions it follows."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optgrad.transforms.evaluation import eval_params
from optgrad.transforms.leaves import Tree
from optgrad.transforms.stage import with_extra_args


class DrivenState(NamedTuple):
    """An optimizer's state, and the slow weights if it is a `lookahead`, which needs both sets."""

    inner: Any
    slow: Tree

    def paired(self, params: Tree) -> Tree:
        return params if self.slow is None else optax.LookaheadParams(params, self.slow)

    def eval_params(self, params: Tree) -> Tree:
        return eval_params(self.inner, self.paired(params))


def descent_gradient(grads: Tree) -> Tree:
    """JAX's gradient as optimizers expect it. For complex parameters that is its conjugate."""
    return jax.tree.map(jnp.conj, grads)


def _holds(state: Any, kind: type) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


def _is_not_about_lookahead(record: logging.LogRecord) -> bool:
    return "lookahead init" not in record.getMessage()


def start(optimizer: Any, params: Tree) -> DrivenState:
    """The optimizer's first state."""
    # Only its state shows that an optimizer is a lookahead, which logs a complaint at this call.
    logger = logging.getLogger("absl")
    logger.addFilter(_is_not_about_lookahead)
    try:
        state = optimizer.init(params)
    finally:
        logger.removeFilter(_is_not_about_lookahead)
    return DrivenState(state, params if _holds(state, optax.LookaheadState) else None)


def update(
    optimizer: Any,
    grads: Tree,
    state: DrivenState,
    params: Tree,
    value: jax.Array,
    loss: Callable[[Tree], jax.Array],
    example_gradients: Callable[[], Tree] | None = None,
) -> tuple[Tree, DrivenState]:
    """The updates and the next state. `value` is `loss(params)`."""
    if _holds(state.inner, optax.contrib.DifferentiallyPrivateAggregateState):
        if example_gradients is None:
            raise ValueError(
                "Differentially private optimizers clip each example's gradient, but this loss has "
                "no examples. Use a sweep, on a task with data."
            )
        grads = example_gradients()
    offered = {"value": value, "grad": grads, "value_fn": loss}
    on_request = {
        "obj_fn": loss,
        "grad_fn": lambda params, _: descent_gradient(jax.grad(loss)(params)),
    }
    optimizer = with_extra_args(optimizer)
    while True:
        try:
            updates, inner = optimizer.update(grads, state.inner, state.paired(params), **offered)
            break
        except (TypeError, ValueError) as error:
            # Some stages refuse arguments that they do not use, and others need further ones. A
            # chain hides its stages' signatures, so only their errors say which.
            refused = [
                name for name in offered if f"unexpected keyword argument '{name}'" in str(error)
            ]
            missing = [name for name in on_request if name in str(error)]
            if not (refused or missing):
                raise
            offered = {name: each for name, each in offered.items() if name not in refused}
            offered |= {name: on_request.pop(name) for name in missing}
    if state.slow is None:
        return updates, DrivenState(inner, None)
    return updates.fast, DrivenState(inner, optax.apply_updates(state.slow, updates.slow))
