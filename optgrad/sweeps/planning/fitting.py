"""Fit the checkpoint of one run to the model and the optimizer of another, leaf by leaf."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from optgrad.sweeps.planning import mapping
from optgrad.sweeps.planning.run import Run
from optgrad.sweeps.records.blueprint import Blueprint, Leaf
from optgrad.sweeps.records.checkpoints import Leaves

_FRESH = "Pass fresh_state=True to keep only the weights."


def _is_counter(leaf: Leaf) -> bool:
    """Whether a leaf counts steps, as a schedule's does. A constant rate needs none."""
    is_whole = leaf.shape == () and np.issubdtype(leaf.host_dtype, np.integer)
    return is_whole and leaf.path.endswith((".step", ".count"))


def _can_become(old: Leaf, new: Leaf) -> bool:
    """Whether the new leaf can hold the old one's values, as float64 does float32's."""
    kinds = (jnp.floating, jnp.complexfloating, jnp.signedinteger)
    is_alike = any(all(jnp.issubdtype(x.host_dtype, kind) for x in (old, new)) for kind in kinds)
    is_wider = is_alike and new.host_dtype.itemsize > old.host_dtype.itemsize
    return old.shape == new.shape and (old.dtype == new.dtype or is_wider)


def settings_in_state(run: Run) -> list[int]:
    """The places in the optimizer's state that hold its hyperparameters, and not its history.

    Those are the leaves of `optax.inject_hyperparams`, and any that a step hands on as they are
    and that do not come from the first weights.
    """
    step, count = run.step.closed.jaxpr, len(run.init_model.outputs)
    before = step.invars[: len(step.invars) - len(run.step.inputs[-1])]
    before = before[len(before) - len(run.optimizer_paths) - 1 :]
    return [
        place
        for place, path in enumerate(run.optimizer_paths)
        if ".hyperparams[" in path
        or (
            step.outvars[count + place] is before[place]
            and not mapping.starts_from_model(run, place)
        )
    ]


def _sources(
    old: tuple[Leaf, ...], new: tuple[Leaf, ...], optional: set[Leaf], what: str, mend: str
) -> list[int | None]:
    """For each new leaf, its place among the old. Only the `optional` may be in just one."""
    places = {leaf.path: place for place, leaf in enumerate(old)}
    problems = []
    for leaf in new:
        if leaf.path not in places:
            hint = ", which it would have under a schedule" * _is_counter(leaf)
            problems += [] if leaf in optional else [f"it has no {leaf.path}{hint}"]
        elif not _can_become(before := old[places[leaf.path]], leaf):
            problems.append(
                f"{leaf.path} is {before.dtype}{list(before.shape)} there, and "
                f"{leaf.dtype}{list(leaf.shape)} here"
            )
    known = {leaf.path for leaf in (*new, *optional)}
    problems += [f"its {leaf.path} has no place here" for leaf in old if leaf.path not in known]
    if problems:
        raise ValueError(f"The {what} of start_from does not fit: {problems[0]}. {mend}")
    return [places.get(leaf.path) for leaf in new]


def fitting(
    old: Blueprint, new: Blueprint, run: Run, steps_taken: int, with_state: bool
) -> Callable[[Leaves], Leaves]:
    """A function from an old checkpoint to the leaves of the new model, and then of its state.

    `steps_taken` counts the updates that the old state has made. The leaves that
    `settings_in_state` lists are still to be set.
    """
    sources = _sources(old.model, new.model, set(), "model", "Use a task with the same model.")
    if with_state:
        optional = set(filter(_is_counter, old.optimizer)) - set(new.optimizer)
        optional |= {new.optimizer[place] for place in settings_in_state(run)}
        optional |= {
            leaf
            for place, leaf in enumerate(new.optimizer)
            if _is_counter(leaf)
            and leaf not in old.optimizer
            and mapping.counts_by_itself(run, place)
        }
        of_state = _sources(old.optimizer, new.optimizer, optional, "optimizer state", _FRESH)
        sources += [None if place is None else len(old.model) + place for place in of_state]
    old_types = [leaf.host_dtype for leaf in (*old.model, *old.optimizer)]
    new_types = [leaf.host_dtype for leaf in (*new.model, *new.optimizer)]

    def fitted(leaves: Leaves) -> Leaves:
        values: list[Any] = [
            steps_taken if place is None else leaves[place].view(old_types[place])
            for place in sources
        ]
        return list(map(np.asarray, values, new_types))

    return fitted
