"""The types that a run's state settles into, such as a float for what began as Python's 0."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optgrad.transforms.leaves import Tree


def _type_of(value: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(value)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _joined(old: Any, new: Any) -> jax.ShapeDtypeStruct:
    is_weak = old.weak_type and new.weak_type
    dtype = old.dtype if old.dtype == new.dtype else jnp.result_type(old, new)
    return jax.ShapeDtypeStruct(old.shape, dtype, weak_type=is_weak)


def _static_parts(structure: Any) -> list[Any]:
    """What a tree's nodes hold besides their children. One kind of dict may stand for another."""
    node = structure.node_data()
    own = [node] if node and not issubclass(node[0], Mapping | list | tuple) else []
    return own + [part for child in structure.children() for part in _static_parts(child)]


@dataclasses.dataclass
class StateTypes:
    """The type of each leaf of a state. Tracing a step widens those that it finds too narrow.

    Attributes:
        has_widened: Whether what has been traced so far must be traced again.
    """

    name: str
    structure: Any = None
    paths: list[str] = dataclasses.field(default_factory=list)
    types: list[jax.ShapeDtypeStruct] = dataclasses.field(default_factory=list)
    has_widened: bool = False

    def first(self, state: Tree) -> list[jax.Array]:
        """The leaves of the initial state, in the types known so far."""
        leaves, structure = jax.tree.flatten_with_path(state)
        if self.structure is None:
            self.paths = [jax.tree_util.keystr(path) for path, _ in leaves]
            for path, (_, leaf) in zip(self.paths, leaves, strict=True):
                if not (isinstance(leaf, int | float | complex) or hasattr(leaf, "dtype")):
                    raise TypeError(
                        f"{self.name} can hold only arrays and numbers, but "
                        f"{path or 'its only leaf'} is {leaf!r}. Keep that in a closure or a "
                        "static field."
                    )
            self.structure, self.types = structure, [_type_of(leaf) for _, leaf in leaves]
        return self._cast([leaf for _, leaf in leaves])

    def following(self, state: Tree) -> list[jax.Array]:
        """The leaves of the state after a step."""
        pairs, structure = jax.tree.flatten_with_path(state)
        paths, leaves = [jax.tree_util.keystr(path) for path, _ in pairs], [x for _, x in pairs]
        if paths != self.paths or _static_parts(structure) != _static_parts(self.structure):
            raise TypeError(
                f"{self.name} changes its structure in a step, which a compiled loop cannot carry. "
                "Keep its order and static fields, and start with zeros in place of None. It goes "
                f"from {self.structure} to {structure}."
            )
        for path, old, leaf in zip(self.paths, self.types, leaves, strict=True):
            if old.shape != jnp.shape(leaf):
                raise TypeError(
                    f"{self.name} changes shape at {path or 'its only leaf'}, from {old.shape} to "
                    f"{jnp.shape(leaf)}. Start it with its final shape, as jnp.zeros_like gives."
                )
        joined = list(map(_joined, self.types, map(_type_of, leaves)))
        self.has_widened |= joined != self.types
        self.types = joined
        return self._cast(leaves)

    def _cast(self, leaves: list[Any]) -> list[jax.Array]:
        pairs = zip(map(jnp.asarray, leaves), self.types, strict=True)
        return [
            leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype) for leaf, like in pairs
        ]
