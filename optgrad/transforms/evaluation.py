"""The weights to evaluate, which for some optimizers are not the ones that they train."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from optgrad.transforms.leaves import Tree, is_float


def is_left_out(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def where_kept(formula: Any, kept: Tree, params: Tree) -> Tree:
    """`formula(kept leaf, parameter)`, for the parameters that a masked state has a leaf for."""

    def one(leaf: Any, param: Any) -> Any:
        if is_left_out(leaf) or not is_float(param):
            return param
        return jnp.asarray(formula(leaf, param), jnp.result_type(param))

    # `optax.flatten` keeps its state in one vector.
    if isinstance(kept, jax.Array) and jax.tree.map(jnp.shape, params) != kept.shape:
        kept = ravel_pytree(params)[1](kept)
    return jax.tree.map(one, kept, params, is_leaf=is_left_out)


def _keeps_weights(node: Any) -> bool:
    known = optax.contrib.ScheduleFreeState, optax.contrib.SAMState
    return isinstance(node, known) or hasattr(node, "eval_params")


def refuse_kept_weights(wrapper: str, state: Any) -> None:
    """Refuse weights that a stage keeps in another form than the one that `eval_params` needs."""
    for node in filter(_keeps_weights, jax.tree.leaves(state, is_leaf=_keeps_weights)):
        raise ValueError(
            f"{wrapper} changes the form of the weights, so it cannot wrap the stage with "
            f"{type(node).__name__}, which keeps weights to evaluate. Put that stage outside it."
        )


def eval_params(state: Any, params: Tree) -> Tree:
    """The weights to evaluate: the average that an optimizer keeps, and otherwise `params`.

    It knows `with_ema`, our schedule-free optimizers and Optax's, the slow weights of
    `optax.lookahead`, and the weights that `optax.contrib.sam` returns to after an ascent step, at
    any depth and under masks. A stage of your own takes part if its state has a method
    `eval_params(params)`. Sweeps evaluate, rank and return these weights.

    Examples:
        >>> import optgrad as og
        >>> optimizer = optax.contrib.schedule_free_sgd(0.5, b1=0.5)
        >>> x, state = jnp.ones(()), optimizer.init(jnp.ones(()))
        >>> for _ in range(2):
        ...     updates, state = optimizer.update(x, state, x)
        ...     x += updates
        >>> float(x), float(og.eval_params(state, x))
        (0.3125, 0.375)
    """
    if isinstance(params, optax.LookaheadParams):
        return params.slow
    for node in filter(_keeps_weights, jax.tree.leaves(state, is_leaf=_keeps_weights)):
        if isinstance(node, optax.contrib.ScheduleFreeState):

            def average(z: Any, y: Any, node: Any = node) -> Any:
                return optax.contrib.schedule_free_eval_params(node._replace(z=z), y)

            params = where_kept(average, node.z, params)
        elif isinstance(node, optax.contrib.SAMState):

            def before_the_ascent(cached: Any, moved: Any, node: Any = node) -> Any:
                return jnp.where(node.steps_since_sync == 0, moved, cached)

            params = eval_params(node.opt_state, where_kept(before_the_ascent, node.cache, params))
        else:
            params = node.eval_params(params)
    return params
