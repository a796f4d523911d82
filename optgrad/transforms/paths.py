"""Leaves by their paths: their names, and what another tree says about each."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax

Path: TypeAlias = tuple[Any, ...]

# Flax wraps a leaf in a box in some trees, and not in others.
_BOX = (jax.tree_util.GetAttrKey("value"),)


def unboxed(path: Path) -> Path:
    return path[:-1] if path[-1:] == _BOX else path


def name_of(path: Path) -> str:
    """A leaf's name, such as "params/Dense_0/kernel"."""
    return str(jax.tree_util.keystr(unboxed(path), simple=True, separator="/"))


def is_function(candidate: Any) -> bool:
    """Whether it is a function, and not a tree that can be called, as an Equinox module can."""
    return callable(candidate) and all(map(callable, jax.tree.leaves(candidate)))


def entries_for(
    params: Any, table: Any, what: str, is_entry: Callable[[Any], bool] = lambda _: False
) -> list[Any]:
    """For each leaf of `params`, its entry in `table`, which is a like tree or a prefix of one.

    `what` completes the error "... for params['w']" about a leaf that has none.
    """
    entries = dict(jax.tree.leaves_with_path(table, is_leaf=lambda x: x is None or is_entry(x)))
    out_of_boxes = {unboxed(path): entry for path, entry in entries.items()}

    def entry_at(path: Path) -> Any:
        for end in range(len(path), -1, -1):
            if path[:end] in entries:
                return entries[path[:end]]
        if path in out_of_boxes:
            return out_of_boxes[path]
        raise ValueError(f"{what} for params{jax.tree_util.keystr(path)}.")

    return [entry_at(path) for path, _ in jax.tree.leaves_with_path(params)]
