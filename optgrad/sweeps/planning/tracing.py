"""Trace a run as its code is written: a task's parts, joined to an optimizer.

Tracing happens afresh for every sweep, so a changed closure or global is always seen.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optgrad.compiler import Rewriter
from optgrad.sweeps.planning.run import Carry, Run, Traced, trace
from optgrad.sweeps.planning.task_tracing import INDEX, TaskTracer
from optgrad.sweeps.records.report import HEALTHY
from optgrad.sweeps.spec.probes import Probes, observe
from optgrad.transforms import driving
from optgrad.transforms.leaves import float_leaves, restored
from optgrad.transforms.promotion import StateTypes
from optgrad.transforms.stage import is_stage


@dataclasses.dataclass
class RunTracer:
    """Traces the runs of one task and one optimizer.

    Attributes:
        make_optimizer: From the traced numbers to the optimizer.
        numbers: The type of each traced number that it takes.
        batch_sizes: Each size of batch that training meets, the usual one first.
    """

    task: TaskTracer
    make_optimizer: Callable[..., Any]
    numbers: Mapping[str, Any]
    batch_sizes: Sequence[int | None]
    probes: Probes
    probe_every: int

    def __post_init__(self) -> None:
        self._state = StateTypes("The optimizer's state")

    def _optimizer(self, numbers: Mapping[str, Any]) -> Any:
        optimizer = self.make_optimizer(**{name: numbers[name] for name in self.numbers})
        if not is_stage(optimizer):
            raise TypeError(
                "The optimizer function must return an Optax transformation, but returned "
                f"{optimizer!r}."
            )
        return optimizer

    @property
    def _carry(self) -> Carry:
        return Carry(self.task.init_model.outputs, self._state.types, INDEX)

    def _trace_init_optimizer(self) -> Traced:
        def init_optimizer(numbers: dict[str, Any], model: list[Any]) -> Carry:
            state = driving.start(self._optimizer(numbers), float_leaves(self.task.parts(model)[0]))
            return Carry(model, self._state.first(state), jnp.int32(HEALTHY))

        traced = trace(init_optimizer, self.numbers, self.task.init_model.outputs)
        return dataclasses.replace(traced, outputs=self._carry)

    def _when_due(self, probe: Callable[[], Any], t: jax.Array) -> Any:
        """What the probes give, or zeros at a step that skips them."""
        if self.probe_every == 1:
            return probe()
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(probe))
        return jax.lax.cond(t % self.probe_every == 0, probe, lambda: blank)

    def trace_steps(self, rewriter: Rewriter | None = None) -> dict[int | None, Traced]:
        """The step for each batch size. A rewriter sees the loss before it is differentiated."""

        def step(numbers: Any, seed: jax.Array, t: jax.Array, carry: Carry, data: Any) -> Any:
            batch, key = self.task.batch_and_key(numbers, seed, t, data)
            inputs = numbers, carry.model, batch, key
            value, model_state, grads = self.task.gradient(*inputs, rewriter)
            loss, whole = (
                self.task.loss_function(*inputs, rewriter),
                self.task.parts(carry.model)[0],
            )
            each_example = functools.partial(self.task.example_gradients, *inputs, rewriter)
            updates, state = driving.update(
                self._optimizer(numbers),
                grads,
                self._state.structure.unflatten(carry.optimizer),
                float_leaves(whole),
                value,
                lambda params: loss(params)[0],
                None if self.task.task.train is None else each_example,
            )
            params = restored(optax.apply_updates(float_leaves(whole), updates), whole)
            has_failed = (carry.diverged_at == HEALTHY) & ~jnp.isfinite(value)
            new_carry = Carry(
                [*jax.tree.leaves(params), *model_state],
                self._state.following(state),
                jnp.where(has_failed, t, carry.diverged_at),
            )
            probe = functools.partial(
                observe,
                self.probes,
                params=whole,
                grads=grads,
                updates=updates,
                state=state.inner,
                loss=value,
                step=t,
                batch=batch,
            )
            return new_carry, self._when_due(probe, t)

        numbers = {**self.task.numbers, **self.numbers}
        return {
            size: trace(step, numbers, INDEX, INDEX, self._carry, self.task.batch_shapes(size))
            for size in self.batch_sizes
        }

    def _trace_eval_model(self) -> Traced | None:
        def eval_model(_: Any, carry: Carry) -> list[Any]:
            whole, *model_state = self.task.parts(carry.model)
            state = self._state.structure.unflatten(carry.optimizer)
            params = restored(state.eval_params(float_leaves(whole)), whole)
            return [*jax.tree.leaves([params, model_state])]

        traced = trace(eval_model, {}, self._carry)
        jaxpr = traced.closed.jaxpr
        return None if jaxpr.outvars == jaxpr.invars[: len(jaxpr.outvars)] else traced

    def check_is_repeatable(self, run: Run) -> None:
        """Refuse a step that would differ each time that Python ran it, since it is traced once."""
        if not self.task.is_loss_repeatable:
            culprit = "loss"
        # An optimizer with traced numbers has already been compared with other traces of itself.
        elif not (self.numbers or run.step.agrees_with(self.trace_steps()[self.batch_sizes[0]])):
            culprit = "optimizer, or a probe,"
        else:
            return
        raise ValueError(
            f"The {culprit} computes something else each time that it is called, as it does if it "
            "draws from NumPy. It is traced once, so every step would get the same values. Draw "
            "them with jax.random and a key, and keep counters in the state."
        )

    def run(self) -> Run:
        while True:
            self._state.has_widened = False
            init_optimizer, steps = self._trace_init_optimizer(), self.trace_steps()
            if not self._state.has_widened:
                break
        task = self.task
        return Run(
            task.init_model,
            init_optimizer,
            steps,
            self._trace_eval_model(),
            task.evaluations,
            task.generated_batches,
            task.examples_per_step,
            self._state.paths,
            task.structure,
            task.task.has_state,
        )
