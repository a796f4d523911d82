"""Turn a run as it was traced into one that trains a group quickly, and in bounded memory."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optgrad import jaxprs
from optgrad.sweeps import mapping
from optgrad.sweeps.cpu import column_major, kernels, labels, products
from optgrad.sweeps.hardware import Hardware
from optgrad.sweeps.run import Columns, Run, Traced, trace
from optgrad.sweeps.task import Task
from optgrad.sweeps.tracing import RunTracer

# Cutting takes time, so it waits for the budget. Once it is due, smaller blocks run faster.
_BLOCKS_PER_BUDGET = 4


def _edited(traced: Traced, *edits: Any) -> Traced:
    closed = traced.closed
    for edit in edits:
        closed = jaxprs.edited(closed, edit)
    return dataclasses.replace(traced, closed=closed)


def _with_numbers(traced: Traced, columns: Columns) -> Traced:
    closed, derived = jaxprs.hoisted(traced.closed, [columns[axis] for axis in traced.axes])
    # Bytes are compared, since NaN differs from itself and −0 does not differ from 0.
    shared = [x[:1].repeat(len(x)).tobytes() == x.tobytes() for x in derived]
    numbers = tuple(
        np.asarray(x[0]) if is_shared else x for x, is_shared in zip(derived, shared, strict=True)
    )
    return dataclasses.replace(traced, closed=closed, axes=(), numbers=numbers)


def _steps_from_slices(run: Run, tracer: RunTracer) -> Mapping[int | None, Traced]:
    """The steps, with small convolutions and poolings cut from slices if there are any."""
    if not any(map(jaxprs.has_small_window, jaxprs.equations(run.step.closed.jaxpr))):
        return run.steps
    # The rewrite traces the loss apart from its gradient, which a custom derivative that closes
    # over one of the loss's values does not survive.
    try:
        steps = tracer.trace_steps(uses_slices=True)
    except jax.errors.UnexpectedTracerError:
        return run.steps
    consts = (const for step in steps.values() for const in step.closed.consts)
    return run.steps if jaxprs.has_tracers(consts) else steps


def _mean_over_batches(one_batch: Traced, count: int, budget: int) -> Traced:
    """The evaluation of a generated split, from that of one numbered batch."""
    at_once = max(
        n
        for n in range(1, count + 1)
        if count % n == 0 and (n == 1 or n * one_batch.footprint <= budget)
    )
    is_mapped = at_once > 1 and not one_batch.primitives & mapping.UNMAPPABLE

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
    if not data or evaluation.footprint <= budget or evaluation.primitives & mapping.UNMAPPABLE:
        return evaluation
    closed = jaxprs.in_blocks(evaluation.closed, len(data), budget // _BLOCKS_PER_BUDGET)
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


def _with_whole_evaluations(run: Run, hardware: Hardware, count: int) -> Run:
    """The run, with each evaluation taking a whole split in bounded memory."""
    evaluations = {}
    for split, traced in run.evaluations.items():
        if split == "train" and run.generated_batches:
            traced = _mean_over_batches(traced, run.generated_batches, hardware.block_bytes)
        is_brief = hardware.seconds(traced, count) < kernels.BRIEF_EVALUATION_SECONDS
        edits = [jaxprs.windows_from_slices] if hardware.is_cpu and not is_brief else []
        # Slices add to the footprint. A window that is too large for them may fit once in blocks.
        evaluations[split] = _edited(
            _bounded(_edited(traced, *edits), hardware.block_bytes), *edits
        )
    return dataclasses.replace(run, evaluations=evaluations)


def _for_a_cpu(run: Run, task: Task) -> Run:
    run = _changed(run, lambda each: _edited(each, products.absorb_transposes, labels.mask_labels))
    examples, largest = (
        task.batch_size or task.examples,
        max(x.size for x in run.init_model.outputs),
    )
    has_refs = any(each.primitives & mapping.UNMAPPABLE for each in run.functions)
    is_reversed = not has_refs and column_major.pays_off(run.step.closed.jaxpr, examples, largest)
    return dataclasses.replace(run, is_reversed=is_reversed)


def prepared(
    run: Run, tracer: RunTracer, columns: Columns, hardware: Hardware, evaluations: int
) -> Run:
    """The run for the configurations in `columns`. Only the rounding of its results differs.

    `evaluations` is how many of them there will be in all, which decides what is worth compiling.
    """
    if hardware.is_cpu:
        run = dataclasses.replace(run, steps=_steps_from_slices(run, tracer))
    run = _changed(run, lambda x: dataclasses.replace(x, closed=jaxprs.for_any_device(x.closed)))
    with jax.set_mesh(None):
        run = _changed(run, lambda each: _edited(each, mapping.loop_where_vmap_differs))
        run = _with_whole_evaluations(run, hardware, evaluations)
        run = _changed(run, lambda each: _with_numbers(each, columns))
        run = _for_a_cpu(run, tracer.task.task) if hardware.is_cpu else run
    return dataclasses.replace(run, varies=mapping.carry_tags(run))
