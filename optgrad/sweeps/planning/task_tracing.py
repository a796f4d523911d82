"""Trace a task: how its model starts, its gradient, and its evaluation on each split."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optgrad import compiler
from optgrad.compiler import Phase, Rewriter
from optgrad.sweeps.planning.run import Traced, trace
from optgrad.sweeps.spec.task import (
    SPLIT_NAMES,
    Generated,
    Task,
    check_alike,
    count_examples,
    shape_differences,
)
from optgrad.transforms.driving import descent_gradient
from optgrad.transforms.leaves import Tree, float_leaves, restored
from optgrad.transforms.promotion import StateTypes

INDEX = jax.ShapeDtypeStruct((), jnp.int32)
# These keep the keys of each step apart from those that `init` splits from the same seed.
_LOSS_STREAM, _BATCH_STREAM = 2**31 - 1, 2**31 - 2
# A generated split is evaluated on about this many examples, which puts the mean of a squared
# Gaussian error within 2%. An axis of a batch may not be examples, so there is a least count too.
_GENERATED_EXAMPLES, _FEWEST_GENERATED_BATCHES = 4096, 8


def _with_definite_type(param: Any) -> jax.Array:
    """A Python number as the array that `optax.apply_updates` would make of it."""
    array = jnp.asarray(param)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _key(seed: jax.Array, stream: int, t: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), t)


def scalar(what: str, value: Any) -> jax.Array:
    """`value` as a float of at least single precision, or an error that names it."""
    if not isinstance(value, jax.Array | int | float) and not hasattr(value, "dtype"):
        raise TypeError(f"{what} must be a scalar, but is a {type(value).__name__}.")
    if jnp.shape(value):
        raise ValueError(
            f"{what} must be a scalar, but has shape {jnp.shape(value)}. "
            "Take the mean over the examples."
        )
    if jnp.iscomplexobj(value):
        raise TypeError(f"{what} must be real, but is complex.")
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))


def _batch_shapes(data: Tree, size: int | None) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(
            (size or len(x), *x.shape[1:]),
            jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True),
        )
        for x in jax.tree.leaves(data)
    ]


def _generated_batch(generate: Callable[[jax.Array], Tree]) -> Tree:
    """The shapes of a generated batch, or an error if a compiled loop would repeat one batch."""
    key = jax.eval_shape(jax.random.key, 0)
    first, second = (trace(lambda _, key: generate(key), {}, key) for _ in range(2))
    jaxpr = first.closed.jaxpr
    if not (jaxpr.effects or compiler.depends(jaxpr, jaxpr.invars)):
        problem = "ignores its key"
    elif not first.agrees_with(second):
        problem = "gives other values each time that it is called with one key"
    else:
        return first.outputs
    raise ValueError(
        f"The function in train= {problem}. It is traced once, so every step would get the same "
        "values. Draw them with jax.random and the key, or pass arrays and a batch_size."
    )


class TaskTracer:
    """A task's traced parts, which all optimizers share. A model is a flat list of arrays.

    Args:
        task: Supplies the data, which is the same for every value of the traced numbers.
        make_task: From the traced numbers to the task.
        numbers: The type of each traced number.
    """

    def __init__(
        self, task: Task, make_task: Callable[..., Task], numbers: Mapping[str, Any]
    ) -> None:
        self.task, self.numbers = task, numbers
        self._make_task: Callable[..., Task] = make_task if numbers else lambda: task
        self._params, self._state = StateTypes("The parameters"), StateTypes("The task's state")
        # The gradient is traced once, however many optimizers and values it is then used with.
        self._gradient = jax.jit(self._loss_and_gradient, static_argnums=0, inline=True)
        self.init_model = self._trace_init_model()
        self.examples_per_step, self.generated_batches = task.batch_size or task.examples, 0
        if callable(task.train):
            self.examples_per_step = self._size_of_generated_batch()
            self.generated_batches = self._count_generated_batches()
        while self._state.types and self._widens_state():
            self.init_model = self._trace_init_model()

    @property
    def structure(self) -> Any:
        parts = self._params.structure, self._state.structure
        return jax.tree_util.treedef_tuple(parts) if self.task.has_state else parts[0]

    def batch_shapes(self, size: int | None) -> list[jax.ShapeDtypeStruct]:
        return _batch_shapes(self.task.splits["train"], size)

    def parts(self, model: list[Any]) -> tuple[Tree, ...]:
        """The leading arguments of the loss: (params,) or (params, state)."""
        tree = self.structure.unflatten(model)
        return tuple(tree) if self.task.has_state else (tree,)

    def _task(self, numbers: Mapping[str, Any]) -> Task:
        return self._make_task(**{name: numbers[name] for name in self.numbers})

    def _trace_init_model(self) -> Traced:
        def init_model(numbers: dict[str, Any], seed: jax.Array) -> list[Any]:
            tree = self._task(numbers).init(jax.random.key(seed))
            if self.task.has_state and not (isinstance(tree, tuple) and len(tree) == 2):
                raise TypeError("With has_state=True, init must return (params, state).")
            params, state = tree if self.task.has_state else (tree, None)
            params = jax.tree.map(_with_definite_type, params)
            if not jax.tree.leaves(float_leaves(params)):
                raise ValueError(
                    "init returned no floating-point arrays, so there is nothing to train."
                )
            return [*self._params.first(params), *self._state.first(state)]

        traced = trace(init_model, self.numbers, INDEX)
        return dataclasses.replace(traced, outputs=[*self._params.types, *self._state.types])

    def check_init_is_seeded(self) -> None:
        """Refuse an `init` that draws its weights from something other than its key."""
        jaxpr = self.init_model.closed.jaxpr
        uses_key = compiler.depends(jaxpr, jaxpr.invars[-1:])
        if not (uses_key or self.init_model.agrees_with(self._trace_init_model())):
            raise ValueError(
                "init ignores its key, and gives other values each time. It is traced once, so all "
                "seeds would start alike. Draw the weights with jax.random and the key."
            )

    @functools.cached_property
    def is_loss_repeatable(self) -> bool:
        """Whether the training loss computes the same thing each time that it is traced."""

        def loss(numbers: Any, seed: Any, t: Any, model: list[Any], data: Any) -> Any:
            batch, key = self.batch_and_key(numbers, seed, t, data)
            return self._loss(self._task(numbers), self.parts(model), batch, key)[0]

        inputs = INDEX, INDEX, self.init_model.outputs, self.batch_shapes(self.task.batch_size)
        return trace(loss, self.numbers, *inputs).agrees_with(trace(loss, self.numbers, *inputs))

    def _size_of_generated_batch(self) -> int:
        batch = _generated_batch(self.task.train)
        for split, data in self.task.splits.items():
            check_alike(SPLIT_NAMES[split], data, batch)
        return max([1, *(x.shape[0] for x in jax.tree.leaves(batch) if x.ndim)])

    def _count_generated_batches(self) -> int:
        train = self.task.train
        examples = train.evaluated_on if isinstance(train, Generated) else _GENERATED_EXAMPLES
        return max(math.ceil(examples / self.examples_per_step), _FEWEST_GENERATED_BATCHES)

    def _widens_state(self) -> bool:
        def new_state(numbers: Any, seed: Any, t: Any, model: list[Any], data: Any) -> Any:
            return self.gradient(numbers, model, *self.batch_and_key(numbers, seed, t, data))[1]

        self._state.has_widened = False
        batch = self.batch_shapes(self.task.batch_size)
        trace(new_state, self.numbers, INDEX, INDEX, self.init_model.outputs, batch)
        return self._state.has_widened

    def batch_and_key(self, numbers: Any, seed: Any, t: Any, data: list[Any]) -> tuple[Tree, Any]:
        """What the loss gets at step `t`."""
        if callable(self.task.train):
            batch = self._task(numbers).train(_key(seed, _BATCH_STREAM, t))
        else:
            batch = jax.tree.structure(self.task.train).unflatten(data)
        return batch, _key(seed, _LOSS_STREAM, t)

    def _loss(self, task: Task, parts: tuple[Tree, ...], batch: Tree, key: Any) -> tuple[Any, Tree]:
        """The loss, and the new state if there is one."""
        output = task.loss(*parts, batch, key)
        if task.has_state and not (isinstance(output, tuple) and len(output) == 2):
            raise TypeError("With has_state=True, loss must return (scalar, state).")
        value, state = output if task.has_state else (output, None)
        return scalar("The loss", value), state

    def loss_function(
        self, numbers: Any, model: list[Any], batch: Tree, key: Any, rewriter: Rewriter | None
    ) -> Callable[[Tree], tuple[Any, Tree]]:
        """The loss and the new state, as a function of the trained parameters."""
        whole, *state = self.parts(model)

        def loss(params: Tree) -> Any:
            parts = restored(params, whole), *state
            call = functools.partial(self._loss, self._task(numbers), parts, batch, key)
            return rewriter.call(Phase.FORWARD, call) if rewriter else call()

        return loss

    def _loss_and_gradient(
        self, rewriter: Rewriter | None, numbers: Any, model: list[Any], batch: Tree, key: Any
    ) -> Any:
        loss = self.loss_function(numbers, model, batch, key, rewriter)
        (value, state), grads = jax.value_and_grad(loss, has_aux=True)(
            float_leaves(self.parts(model)[0])
        )
        return value, self._state.following(state), descent_gradient(grads)

    def gradient(
        self,
        numbers: Any,
        model: list[Any],
        batch: Tree,
        key: Any,
        rewriter: Rewriter | None = None,
    ) -> tuple[jax.Array, list[jax.Array], Tree]:
        """The loss, the leaves of the new state, and the gradient."""
        own = {name: numbers[name] for name in self.numbers}
        # A generated batch may hold Python values, which must not become tracers.
        gradient = self._loss_and_gradient if callable(self.task.train) else self._gradient
        return gradient(rewriter, own, model, batch, key)  # type: ignore[no-any-return]

    def example_gradients(
        self, numbers: Any, model: list[Any], batch: Tree, key: Any, rewriter: Rewriter | None
    ) -> Tree:
        """The stacked gradients of the loss on each example alone, with a key of its own."""

        def gradient(example: Tree, key: Any) -> Tree:
            alone = jax.tree.map(lambda x: x[None], example)
            return self._loss_and_gradient(rewriter, numbers, model, alone, key)[-1]

        return jax.vmap(gradient)(batch, jax.random.split(key, count_examples(batch)))

    @functools.cached_property
    def evaluations(self) -> dict[str, Traced]:
        return {split: self._trace_evaluation(split) for split in self.task.splits}

    def _evaluate(self, split: str, key: Any, numbers: Any, model: list[Any], data: Any) -> Any:
        task, parts = self._task(numbers), self.parts(model)
        if split == "train" and self.generated_batches:
            batch = task.train(jax.random.fold_in(jax.random.key(_BATCH_STREAM), *data))
        else:
            batch = jax.tree.structure(self.task.splits[split]).unflatten(data)
        metrics = task.metrics(*parts, batch) if task.metrics else {}
        if not isinstance(metrics, Mapping) or "loss" in metrics:
            raise TypeError("metrics must return a dict of scalars, none of them named 'loss'.")
        values = {k: scalar(f"The metric {k!r}", v) for k, v in metrics.items()}
        return values | {"loss": self._loss(task, parts, batch, key())[0]}

    def _trace_evaluation(self, split: str) -> Traced:
        data, is_generated = self.task.splits[split], split == "train" and self.generated_batches
        inputs = self.init_model.outputs, [INDEX] if is_generated else _batch_shapes(data, None)

        def with_key(key: Callable[[], Any]) -> Traced:
            return trace(functools.partial(self._evaluate, split, key), self.numbers, *inputs)

        try:
            return with_key(lambda: None)
        except Exception as error:
            try:
                with_key(lambda: jax.random.key(0))
            except Exception:
                train = self.task.train
                batch = _generated_batch(train) if callable(train) else train
                for difference in shape_differences(SPLIT_NAMES[split], data, batch):
                    raise ValueError(f"{difference}, and the task fails on it.") from error
                error.add_note(f"In the evaluation of all of {SPLIT_NAMES[split]} at once.")
                raise error from None
            raise TypeError(
                "The loss uses its key in evaluation, where the key is None. Skip dropout and "
                "noise if key is None, or then use a fixed key such as jax.random.key(0)."
            ) from error
