"""Run an optimizer on many small leaves as if they were one."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.transforms.leaves import Tree, matrices_only
from optgrad.transforms.stage import Stage, is_stage, stage

# Above this size, copying a leaf in and out costs more than the kernel launches that it saves.
_SMALL = 4096


class PackedState(NamedTuple):
    """The wrapped state, and an empty array whose shape records how many numbers were packed."""

    layout: jax.Array
    inner: Any


def _objections(transform: Any) -> Iterator[str]:
    """The parts of a transformation that could tell packed leaves from separate ones."""
    if not getattr(transform, "is_elementwise", False):
        yield getattr(transform, "name", "a stage from another library")
        return
    arguments = transform.arguments
    if arguments.get("mask", matrices_only) is not matrices_only:
        yield f"the mask of {transform.name}"
    for inner in (*arguments.get("stages", ()), *arguments.values()):
        if is_stage(inner):
            yield from _objections(inner)


def _packs(leaves: list[jax.Array]) -> list[list[int]]:
    """The positions of the leaves in each pack. A large leaf has a pack to itself."""
    packs = collections.defaultdict(list)
    for position, leaf in enumerate(leaves):
        packs[(leaf.dtype, leaf.ndim >= 2) if leaf.size <= _SMALL else position].append(position)
    return list(packs.values())


def _pack(leaves: list[jax.Array], packs: list[list[int]]) -> list[jax.Array]:
    def joined(members: list[jax.Array]) -> jax.Array:
        flat = jnp.concatenate([leaf.ravel() for leaf in members])
        # Matrices stay a matrix, for the sake of `matrices_only`.
        return flat[None] if members[0].ndim >= 2 else flat

    return [joined([leaves[i] for i in pack]) if pack[1:] else leaves[pack[0]] for pack in packs]


@stage(elementwise=False)
def packed(optimizer: Stage) -> Stage:
    """The same optimizer, faster on trees with many small leaves.

    Small leaves are joined into one array for each update, and their state stays joined. So the
    state does not mirror the parameters, and `update` needs `params`. Stages that look at whole
    leaves are refused, as are masks other than `matrices_only`.
    """
    for objection in _objections(optimizer):
        raise ValueError(f"packed could change the results of {objection}, so it cannot wrap it.")

    def init(params: Tree) -> Any:
        leaves = jax.tree.leaves(params)
        layout = jnp.zeros((0, sum(leaf.size for leaf in leaves)))
        return PackedState(layout, optimizer.init(_pack(leaves, _packs(leaves))))

    def update(g: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        (weights, structure), grads = jax.tree.flatten(params), jax.tree.leaves(g)
        if len(grads) != len(weights):
            raise ValueError("packed needs the weights: call update(grads, state, params).")
        if sum(leaf.size for leaf in weights) != state.layout.shape[1]:
            raise ValueError("packed needs a gradient for every float leaf that init was given.")
        packs, updates = _packs(weights), list(grads)
        results, inner = optimizer.update(_pack(grads, packs), state.inner, _pack(weights, packs))
        for pack, result in zip(packs, results, strict=True):
            ends = np.cumsum([grads[i].size for i in pack])
            for i, piece in zip(pack, jnp.split(result.ravel(), ends[:-1]), strict=True):
                updates[i] = piece.reshape(grads[i].shape)
        return structure.unflatten(updates), PackedState(state.layout, inner)

    made = Stage.of(init, update)
    made.roles = optimizer.roles
    return made
