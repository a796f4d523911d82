"""Run an optimizer on many small leaves as if they were one."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.transforms.decorator import stage
from optgrad.transforms.elementwise import treats_alike
from optgrad.transforms.evaluation import refuse_kept_weights
from optgrad.transforms.leaves import Tree, matrices_only
from optgrad.transforms.stage import Stage

# Above this size, copying a leaf in and out costs more than the kernel launches that it saves.
_SMALL = 4096


class PackedState(NamedTuple):
    """The wrapped state, and an empty array whose shape records how many numbers were packed."""

    layout: jax.Array
    inner: Any


def _parts(transform: Any) -> Iterator[Any]:
    """The transformation, and the stages that it was given, at any depth."""
    yield transform
    for inner in getattr(transform, "inner_stages", ()):
        yield from _parts(inner)


def _objection(part: Any) -> str | None:
    """What a part is called, if it is known to tell packed leaves from separate ones."""
    if not isinstance(part, Stage):
        return "a stage from another library"
    if part.is_elementwise is False:
        return part.name
    has_other_mask = part.arguments.get("mask", matrices_only) is not matrices_only
    return f"the mask of {part.name}" if has_other_mask else None


def _refusal(what: str) -> ValueError:
    return ValueError(f"packed could change the results of {what}, so it cannot wrap it.")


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
    leaves are refused, as are masks other than `matrices_only`. A stage that does not say which
    kind it is gets traced by `init`, and is refused unless packing provably changes nothing.
    """
    parts = list(_parts(optimizer))
    for objection in filter(None, map(_objection, parts)):
        raise _refusal(objection)
    unproven = [part.name for part in parts if part.is_elementwise is None]

    def init(params: Tree) -> Any:
        leaves = jax.tree.leaves(params)
        packs = _packs(leaves)
        joined = _pack(leaves, packs)
        if unproven and leaves and not treats_alike(optimizer, params, joined, packs):
            raise _refusal(" or ".join(dict.fromkeys(unproven)))
        layout = jnp.zeros((0, sum(leaf.size for leaf in leaves)))
        state = optimizer.init(joined)
        refuse_kept_weights("packed", state)
        return PackedState(layout, state)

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

    return Stage.of(init, update)
