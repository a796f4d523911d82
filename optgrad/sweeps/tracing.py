"""Trace a run: how it starts, takes a step and is evaluated.

Tracing happens afresh for every sweep, so a changed closure or global is always seen.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optgrad import jaxprs
from optgrad.sweeps.blocks import find_blocks
from optgrad.sweeps.cpu import column_major, labels, products
from optgrad.sweeps.probes import Probes, observe
from optgrad.sweeps.run import HEALTHY, Carry, Run, Traced
from optgrad.sweeps.task import Task, Tree

# These keep the keys of each step apart from those that `init` splits from the same seed.
_LOSS_STREAM, _BATCH_STREAM = 2**31 - 1, 2**31 - 2


def _strong(leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if getattr(array, "weak_type", False) else array


def _like(old: list[Any], new: list[Any]) -> list[Any]:
    return [jnp.asarray(y).astype(x.dtype) for x, y in zip(old, new, strict=True)]


def _trained(params: Tree) -> Tree:
    """The parameters as the optimizer sees them: None stands for integer leaves."""
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else None, params)


def _merged(trained: Tree, params: Tree) -> Tree:
    return jax.tree.map(lambda old, new: old if new is None else new, params, trained)


def _key(seed: jax.Array, stream: int, t: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), t)


def _scalar(what: str, value: Any) -> jax.Array:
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


@dataclasses.dataclass
class _Tracer:
    """The functions of a run. Those that start it also note the trees that the others rebuild."""

    make_task: Callable[..., Task]
    make_optimizer: Callable[..., Any]
    task: Task
    probes: Probes
    is_cpu: bool
    uses_slices: bool = False
    model_tree: Any = None
    optimizer_tree: Any = None

    def trace(self, function: Callable[..., Any], *inputs: Any) -> Traced:
        # JAX caches traces by function, so the function must be a new one.
        closed, outputs = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*inputs)
        for edit in (products.absorb_transposes, labels.mask_labels) if self.is_cpu else ():
            closed = jaxprs.edited(closed, edit)
        return Traced(closed, inputs, outputs)

    def call(self, function: Callable[[], Any]) -> Any:
        return jaxprs.inlined(function, jaxprs.from_slices) if self.uses_slices else function()

    def parts(self, model: list[Any]) -> tuple[Tree, ...]:
        """The leading arguments of the loss: (params,) or (params, state)."""
        tree = self.model_tree.unflatten(model)
        return tuple(tree) if self.task.has_state else (tree,)

    def optimizer(self, numbers: dict[str, Any]) -> optax.GradientTransformationExtraArgs:
        optimizer = self.make_optimizer(**numbers)
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(
                "The optimizer function must return an Optax transformation, but returned "
                f"{optimizer!r}."
            )
        return optax.with_extra_args_support(optimizer)

    def init_model(self, numbers: dict[str, Any], seed: jax.Array) -> list[Any]:
        tree = self.make_task(**numbers).init(jax.random.key(seed))
        if self.task.has_state and not (isinstance(tree, tuple) and len(tree) == 2):
            raise TypeError("With has_state=True, init must return (params, state).")
        leaves, self.model_tree = jax.tree.flatten(tree)
        model = [_strong(leaf) for leaf in leaves]
        if not jax.tree.leaves(_trained(self.parts(model)[0])):
            raise ValueError(
                "init returned no floating-point arrays, so there is nothing to train."
            )
        return model

    def init_optimizer(self, numbers: dict[str, Any], model: list[Any]) -> Carry:
        state = self.optimizer(numbers).init(_trained(self.parts(model)[0]))
        leaves, self.optimizer_tree = jax.tree.flatten(state)
        return Carry(model, [_strong(leaf) for leaf in leaves], jnp.int32(HEALTHY))

    def loss(self, task: Task, parts: tuple[Tree, ...], batch: Tree, key: Any) -> tuple[Any, Any]:
        """The loss, and a list that holds the new state if there is one."""
        output = task.loss(*parts, batch, key)
        if task.has_state and not (isinstance(output, tuple) and len(output) == 2):
            raise TypeError("With has_state=True, loss must return (scalar, state).")
        value, *state = output if task.has_state else (output,)
        return _scalar("The loss", value), state

    def step(self, numbers: Any, seed: jax.Array, t: jax.Array, carry: Carry, data: Any) -> Any:
        task, optimizer = self.make_task(**numbers[0]), self.optimizer(numbers[1])
        if callable(task.train):
            batch = task.train(_key(seed, _BATCH_STREAM, t))
        else:
            batch = jax.tree.structure(self.task.train).unflatten(data)
        whole, *model_state = self.parts(carry.model)
        key = _key(seed, _LOSS_STREAM, t)

        def loss(params: Tree) -> Any:
            parts = (_merged(params, whole), *model_state)
            return self.call(lambda: self.loss(task, parts, batch, key))

        params = _trained(whole)
        (value, new_model_state), grads = jax.value_and_grad(loss, has_aux=True)(params)
        # For complex parameters JAX's gradient is the conjugate of the direction of ascent.
        grads = jax.tree.map(jnp.conj, grads)
        updates, state = optimizer.update(
            grads,
            self.optimizer_tree.unflatten(carry.optimizer),
            params,
            value=value,
            grad=grads,
            value_fn=lambda params: loss(params)[0],
        )
        model = jax.tree.leaves(
            [_merged(optax.apply_updates(params, updates), whole), new_model_state]
        )
        has_failed = (carry.diverged_at == HEALTHY) & ~jnp.isfinite(value)
        new_carry = Carry(
            _like(carry.model, model),
            _like(carry.optimizer, self.optimizer_tree.flatten_up_to(state)),
            jnp.where(has_failed, t, carry.diverged_at),
        )
        seen = {"params": whole, "grads": grads, "updates": updates, "state": state, "loss": value}
        probed = observe(self.probes, seen)
        return new_carry, {k: _scalar(f"The probe {k!r}", v) for k, v in probed.items()}

    def evaluate(self, split: str, numbers: Any, model: list[Any], data: Any) -> Any:
        task, parts = self.make_task(**numbers), self.parts(model)
        if split == "train" and callable(task.train):
            batch = task.train(jax.random.key(_BATCH_STREAM))
        else:
            batch = jax.tree.structure(self.task.splits[split]).unflatten(data)

        def measure() -> dict[str, jax.Array]:
            metrics = task.metrics(*parts, batch) if task.metrics else {}
            if not isinstance(metrics, Mapping) or "loss" in metrics:
                raise TypeError("metrics must return a dict of scalars, none of them named 'loss'.")
            values = {k: _scalar(f"The metric {k!r}", v) for k, v in metrics.items()}
            return values | {"loss": self.loss(task, parts, batch, None)[0]}

        # One sum finds any NaN or infinity, with fewer kernels to compile than a test of each leaf.
        zeros = [(0 * x).real.astype(jnp.float32) for x in jax.tree.leaves(_trained(parts[0]))]
        return self.call(measure), jnp.concatenate([x.ravel() for x in zeros]).sum() == 0


def trace_run(
    task: Task,
    factories: tuple[Callable[..., Task], Callable[..., Any]],
    traced_names: tuple[list[str], list[str]],
    batch_sizes: list[int | None],
    probes: Probes,
    is_cpu: bool,
) -> Run:
    """Trace a run.

    Args:
        task: Supplies the data, which is the same for every value of the traced numbers.
        factories: From the traced numbers to the task, and to the optimizer.
        traced_names: The names of the numbers that each of the two takes.
        batch_sizes: Each size of batch that training meets, the usual one first.
        probes: What to record at every step.
        is_cpu: Whether to apply the rewrites that suit a CPU.
    """
    tracer = _Tracer(*factories, task, probes, is_cpu)
    # Weakly typed, so that the numbers mix with low precision as Python floats do.
    number = jax.ShapeDtypeStruct((), jnp.result_type(float), weak_type=True)
    numbers = tuple(dict.fromkeys(names, number) for names in traced_names)
    index = jax.ShapeDtypeStruct((), jnp.int32)
    init_model = tracer.trace(tracer.init_model, numbers[0], index)
    init_optimizer = tracer.trace(tracer.init_optimizer, numbers[1], init_model.outputs)

    def trace_step(size: int | None) -> Traced:
        batch = _batch_shapes(task.splits["train"], size)
        return tracer.trace(tracer.step, numbers, index, index, init_optimizer.outputs, batch)

    def trace_evaluation(split: str, size: int) -> Traced:
        inputs = numbers[0], init_model.outputs, _batch_shapes(task.splits[split], size)
        return tracer.trace(functools.partial(tracer.evaluate, split), *inputs)

    step = trace_step(batch_sizes[0])
    if is_cpu and any(map(jaxprs.has_small_window, jaxprs.equations(step.closed.jaxpr))):
        tracer.uses_slices = True
        # The rewrite traces the loss apart from its gradient, which a custom derivative that closes
        # over one of the loss's values does not survive.
        try:
            sliced = trace_step(batch_sizes[0])
            tracer.uses_slices = not any(
                isinstance(x, jax.core.Tracer) for x in sliced.closed.consts
            )
        except jax.errors.UnexpectedTracerError:
            tracer.uses_slices = False
        step = sliced if tracer.uses_slices else step
    examples, largest = task.batch_size or task.examples, max(x.size for x in init_model.outputs)
    return Run(
        init_model,
        init_optimizer,
        {batch_sizes[0]: step} | {size: trace_step(size) for size in batch_sizes[1:]},
        find_blocks(task, trace_evaluation),
        tracer.model_tree,
        is_cpu and column_major.pays_off(step.closed.jaxpr, examples, largest),
    )
