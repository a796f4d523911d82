"""A task from a model of any library, once that model is a set of pure functions."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.compiler import without_leaks
from optgrad.sweeps.spec.task import Task
from optgrad.tasks.modules.buffers import Buffers, find_buffers
from optgrad.tasks.supervised import Objective, as_pair
from optgrad.transforms.leaves import Tree


class Adapter(Protocol):
    """A library's model as pure functions.

    A sweep makes a task many times and calls these in any order, so an adapter traces the model
    only when it must, and remembers nothing but shapes and static parts.
    """

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        """The parameters and the state."""

    def apply(self, params: Tree, state: Tree, x: Any, key: Any) -> tuple[Any, Tree]:
        """The outputs and the new state. The key is None in evaluation."""

    def build(self, params: Tree, state: Tree) -> Any:
        """The model in the library's own form, for `Result.params`."""


def first_batch(objective: Objective, key: jax.Array) -> tuple[Tree, Tree]:
    """A training batch: the first examples, or those generated from `key`."""
    train, batch_size = objective.data["train"], objective.data["batch_size"]
    if callable(train):
        return as_pair("A batch", train(key))

    def head(array: Any) -> Any:
        return (array if isinstance(array, jax.Array) else np.asarray(array))[:batch_size]

    return as_pair("train", jax.tree.map(head, train))


def blank_batch(objective: Objective) -> tuple[Tree, Tree]:
    """Zeros like a training batch, for a trace that is never run. No data is copied."""
    shapes = jax.eval_shape(lambda: first_batch(objective, jax.random.key(0)))
    return as_pair("A batch", jax.tree.map(jnp.zeros_like, shapes))


def _check_no_hidden_arrays(adapter: Adapter, objective: Objective, model: Tree) -> None:
    def call(params: Tree, state: Tree) -> Any:
        x, _ = blank_batch(objective)
        outputs, state = adapter.apply(params, state, x, jax.random.key(0))
        return [leaf for leaf in jax.tree.leaves([outputs, state]) if isinstance(leaf, jax.Array)]

    if without_leaks(lambda: jax.make_jaxpr(call)(*model)) is None:
        raise TypeError(
            "The function that makes the model computes a JAX array and keeps it in a closure or "
            "a static field, where each run cannot have its own. Store it as an ordinary "
            "attribute of a module, or compute it outside that function."
        )


def module_task(adapter: Adapter, objective: Objective, traces_maker: bool = False) -> Task:
    """The task of fitting the adapter's model.

    With `traces_maker`, the model's static part comes from a trace, and must keep nothing of it.
    """

    def fit(params: Tree, state: Tree, batch: Tree, key: Any) -> tuple[jax.Array, Tree]:
        x, y = as_pair("A batch", batch)
        outputs, state = adapter.apply(params, state, x, key)
        return objective.scoring.loss(outputs, y), state

    @functools.cache
    def buffers() -> Buffers:
        params, state = jax.eval_shape(lambda: adapter.init(jax.random.key(0)))
        if traces_maker:
            _check_no_hidden_arrays(adapter, objective, (params, state))
        return find_buffers(
            lambda params, state, key: fit(params, state, blank_batch(objective), key),
            params,
            state,
            has_penalty=objective.penalty is not None,
        )

    def init(key: jax.Array) -> tuple[Tree, Tree]:
        return buffers().set_aside(*adapter.init(key))

    def loss(params: Tree, state: Tree, batch: Tree, key: Any) -> tuple[jax.Array, Tree]:
        params, state = buffers().put_back(params, state)
        value, state = fit(params, state, batch, key)
        _, state = buffers().set_aside(params, state)
        return objective.penalized(value, params, key), state

    def metrics(params: Tree, state: Tree, batch: Tree) -> dict[str, jax.Array]:
        x, y = as_pair("A batch", batch)
        outputs, _ = adapter.apply(*buffers().put_back(params, state), x, None)
        return objective.scoring.metrics(outputs, y)

    def build(model: Tree) -> Any:
        return adapter.build(*buffers().put_back(*model))

    return Task(init, loss, metrics=metrics, has_state=True, build=build, **objective.data)
