"""Find which of a run's values differ within a chunk, so that `vmap` maps no more than it must."""

from typing import Any

import jax

from optgrad import compiler
from optgrad.compiler import NO_TAGS, Tags
from optgrad.sweeps.planning.run import BY_CONFIG, BY_RUN, BY_SEED, Carry, Run, Traced


def number_tags(numbers: Any) -> Any:
    return jax.tree.map(lambda number: BY_CONFIG if number.ndim else NO_TAGS, numbers)


def _propagate(traced: Traced, *tags: Any) -> Any:
    results = compiler.propagate(
        traced.closed, jax.tree.leaves([number_tags(traced.numbers), tags])
    )
    return jax.tree.structure(traced.outputs).unflatten(results)


def counts_by_itself(run: Run, place: int) -> bool:
    """Whether a leaf of the optimizer's state depends on nothing but its own last value."""
    carry = jax.tree.map(lambda _: BY_RUN, run.init_optimizer.outputs)
    carry.optimizer[place] = NO_TAGS
    batch = [BY_RUN] * len(run.step.inputs[-1])
    return not _propagate(run.step, BY_RUN, BY_RUN, carry, batch)[0].optimizer[place]


def starts_from_model(run: Run, place: int) -> bool:
    """Whether the first value of a leaf of the optimizer's state depends on the weights."""
    first = first_tags(run, [BY_SEED] * len(run.init_model.outputs))
    return bool(first.optimizer[place] >= BY_SEED)


def first_tags(run: Run, model: list[Tags]) -> Carry:
    """What each leaf of a new carry varies by, given that of its model."""
    return _propagate(run.init_optimizer, model)  # type: ignore[no-any-return]


def carry_tags(run: Run, first: Carry | None = None) -> Carry:
    """What each leaf of the carry varies by. `first` says that for runs that do not start anew.

    A step counter varies by nothing. Left unmapped, it lets a `lax.cond` skip its work.
    """
    first = first or first_tags(run, _propagate(run.init_model, BY_SEED))
    leaves, structure = jax.tree.flatten(first._replace(diverged_at=BY_RUN))

    def after_a_step(leaves: list[Tags]) -> list[Tags]:
        carry = structure.unflatten(leaves)
        outcomes = [carry]
        for size, step in run.steps.items():
            batch = [NO_TAGS if size is None else BY_SEED] * len(step.inputs[-1])
            outcomes.append(_propagate(step, BY_SEED, NO_TAGS, carry, batch)[0])
        # The model that is evaluated is laid out like the one that is trained.
        if run.eval_model:
            outcomes.append(carry._replace(model=_propagate(run.eval_model, carry)))
        return jax.tree.leaves(jax.tree.map(Tags.union, *outcomes))  # type: ignore[no-any-return]

    return structure.unflatten(compiler.settled(after_a_step, leaves))  # type: ignore[no-any-return]
