"""Turn a run as it was traced into one that trains a group quickly, and in bounded memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from optgrad import compiler
from optgrad.compiler import UNMAPPABLE, Phase, Rewriter, Storage
from optgrad.sweeps.planning import mapping
from optgrad.sweeps.planning.hardware import Hardware
from optgrad.sweeps.planning.run import Columns, Run, Traced, trace
from optgrad.sweeps.planning.task_cache import Data
from optgrad.sweeps.planning.tracing import RunTracer
from optgrad.sweeps.spec.settings import Settings

# Cutting takes time, so it waits for the budget. Once it is due, smaller blocks run faster.
_BLOCKS_PER_BUDGET = 4


def _with_numbers(traced: Traced, columns: Columns) -> Traced:
    closed, derived = compiler.hoisted(traced.closed, [columns[axis] for axis in traced.axes])
    # Bytes are compared, since NaN differs from itself and −0 does not differ from 0.
    shared = [x[:1].repeat(len(x)).tobytes() == x.tobytes() for x in derived]
    numbers = tuple(
        np.asarray(x[0]) if is_shared else x for x, is_shared in zip(derived, shared, strict=True)
    )
    return dataclasses.replace(traced, closed=closed, axes=(), numbers=numbers)


def _mean_over_batches(one_batch: Traced, count: int, budget: int) -> Traced:
    """The evaluation of a generated split, from that of one numbered batch."""
    at_once = max(
        n
        for n in range(1, count + 1)
        if count % n == 0 and (n == 1 or n * one_batch.footprint <= budget)
    )
    is_mapped = at_once > 1 and not one_batch.primitives & UNMAPPABLE

    def evaluate(numbers: dict[str, Any], model: list[Any], _: Any) -> Any:
        each = lax.map(
            lambda number: one_batch([*numbers.values()], model, number),
            jnp.arange(count, dtype=jnp.int32),
            batch_size=at_once if is_mapped else None,
        )
        return jax.tree.map(jnp.mean, each)

    numbers = dict(zip(one_batch.axes, one_batch.closed.in_avals, strict=False))
    return trace(evaluate, numbers, one_batch.inputs[0], [])


def _bounded(evaluation: Traced, budget: int) -> Traced:
    """The evaluation of a split, with its per-example work in blocks if that is large."""
    data = evaluation.inputs[-1]
    if not data or evaluation.footprint <= budget or evaluation.primitives & UNMAPPABLE:
        return evaluation
    closed = compiler.in_blocks(evaluation.closed, len(data), budget // _BLOCKS_PER_BUDGET)
    return dataclasses.replace(evaluation, closed=closed)


def _changed(run: Run, change: Callable[[Traced], Traced]) -> Run:
    return dataclasses.replace(
        run,
        init_model=change(run.init_model),
        init_optimizer=change(run.init_optimizer),
        steps={size: change(step) for size, step in run.steps.items()},
        eval_model=run.eval_model and change(run.eval_model),
        evaluations={split: change(each) for split, each in run.evaluations.items()},
    )


def _rewritten(rewriter: Rewriter, phase: Phase, traced: Traced) -> Traced:
    return dataclasses.replace(traced, closed=rewriter.rewrite(traced.closed, phase))


def _with_rewritten_loss(run: Run, tracer: RunTracer, rewriter: Rewriter) -> Run:
    """The run, with the loss in its steps rewritten before it is differentiated."""
    if rewriter.rewrite(run.step.closed, Phase.FORWARD) is run.step.closed:
        return run
    steps: dict[int | None, Traced] = {}

    def trace_again() -> list[ClosedJaxpr]:
        steps.update(tracer.trace_steps(rewriter))
        return [step.closed for step in steps.values()]

    # The loss is now traced apart from its gradient, which a custom derivative that closes over one
    # of the loss's values does not survive.
    return dataclasses.replace(run, steps=steps) if compiler.without_leaks(trace_again) else run


def _with_whole_evaluations(run: Run, hardware: Hardware, count: int) -> Run:
    """The run, with each of `count` evaluations taking a whole split in bounded memory."""
    evaluations = {}
    for split, traced in run.evaluations.items():
        if split == "train" and run.generated_batches:
            traced = _mean_over_batches(traced, run.generated_batches, hardware.block_bytes)
        rewriter = hardware.rewriter.for_evaluation(hardware.seconds(traced, count))
        rewritten = functools.partial(_rewritten, rewriter, Phase.FORWARD)
        # A pass can add to the footprint, and can find work in a block that was too large whole.
        evaluations[split] = rewritten(_bounded(rewritten(traced), hardware.block_bytes))
    return dataclasses.replace(run, evaluations=evaluations)


def _without_probes(step: Traced) -> Traced:
    jaxpr, (carry, _) = step.closed.jaxpr, step.outputs
    jaxpr = jaxpr.replace(outvars=jaxpr.outvars[: len(jax.tree.leaves(carry))])
    closed = ClosedJaxpr(jaxpr.replace(eqns=compiler.without_dead_code(jaxpr)), step.closed.consts)
    return dataclasses.replace(step, closed=closed, outputs=(carry, {}))


def prepared(run: Run, tracer: RunTracer, hardware: Hardware, evaluations: int) -> Run:
    """The run, rewritten for any values of its traced axes. Only its rounding differs.

    `evaluations` is how many of them there will be in all, which decides what is worth compiling.
    """
    rewriter = hardware.rewriter
    run = _with_rewritten_loss(run, tracer, rewriter)
    run = _changed(run, lambda x: dataclasses.replace(x, closed=compiler.for_any_device(x.closed)))
    with jax.set_mesh(None):
        run = _changed(run, functools.partial(_rewritten, rewriter, Phase.UNMAPPED))
        return _with_whole_evaluations(run, hardware, evaluations)


def for_columns(
    run: Run, columns: Columns, data: Data, settings: Settings, rewriter: Rewriter
) -> Run:
    """The prepared run, for the configurations that have these values."""
    with jax.set_mesh(None):
        run = _changed(run, lambda each: _with_numbers(each, columns))
        run = _changed(run, functools.partial(_rewritten, rewriter, Phase.RUN))
    largest_weight = max(leaf.size for leaf in run.init_model.outputs)
    storage = rewriter.storage(run.step.closed, data.batch_size or data.examples, largest_weight)
    if any(each.primitives & UNMAPPABLE for each in run.functions):
        # A mutable array cannot be rearranged.
        storage = Storage()
    unprobed = _without_probes(run.step) if settings.probe_every > 1 else None
    varies = mapping.carry_tags(run)
    return dataclasses.replace(run, storage=storage, varies=varies, unprobed=unprobed)
