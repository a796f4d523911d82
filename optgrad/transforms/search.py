"""Optimizers that try points, and so need the loss itself."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optgrad.transforms.decorator import stage
from optgrad.transforms.hyperparameters import Hyperparameter, tick, value_at
from optgrad.transforms.leaves import Tree
from optgrad.transforms.order import Role
from optgrad.transforms.stage import Stage

# Rechenberg's rule: these balance when one trial in five succeeds.
_GROWTH = 1.5
_SHRINKAGE = _GROWTH**-0.25


def loss_function(params: Tree, extra_args: Mapping[str, Any]) -> Callable[[Tree], Any]:
    """The `value_fn` that `update` was given, bound to the other extra arguments that it names.

    A stage that tries points calls this with its `params` and its `**extra_args`.
    """
    value_fn = extra_args.get("value_fn")
    if value_fn is None or params is None:
        raise TypeError(
            "This optimizer needs the parameters and the loss as a function of them: call "
            "update(grads, state, params, value_fn=loss), or let og.minimize or og.sweep do it."
        )
    names = list(inspect.signature(value_fn).parameters)[1:]
    return functools.partial(value_fn, **{k: extra_args[k] for k in names if k in extra_args})


class SearchState(NamedTuple):
    """The number of trials, and the factor on the step size that they have led to."""

    step: Any
    factor: jax.Array


@stage(Role.RATE, elementwise=False)
def random_search(step_size: Hyperparameter = 0.1, *, seed: int = 0, adapt: bool = True) -> Stage:
    """Try a Gaussian step, and keep it if the loss falls. The gradient is ignored.

    `update` takes `value_fn=`, the loss as a function of the parameters.

    Args:
        step_size: The standard deviation of each entry of a step.
        seed: Seeds the steps.
        adapt: Lengthen steps after a success and shorten them after a failure.
    """

    def init(params: Tree) -> SearchState:
        return SearchState(jnp.zeros((), jnp.int32), jnp.ones((), float))

    def update(
        g: Tree, state: SearchState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, SearchState]:
        loss, key = loss_function(params, extra_args), jax.random.key(seed)
        noise = optax.tree.random_like(jax.random.fold_in(key, state.step), params)
        step = optax.tree.scale(value_at(step_size, state.step) * state.factor, noise)
        trial = loss(optax.apply_updates(params, step))
        is_better = jnp.isfinite(trial) & (trial < loss(params))
        factor = state.factor * jnp.where(is_better, _GROWTH, _SHRINKAGE) if adapt else state.factor
        kept = jax.tree.map(lambda x: jnp.where(is_better, x, 0), step)
        return kept, SearchState(tick(state.step), factor)

    return Stage.of(init, update)
