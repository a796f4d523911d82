"""What a run's leaves are, in a form that JSON holds, so that its weights need no code."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optgrad.compiler import is_key, size_of
from optgrad.transforms.leaves import Tree
from optgrad.transforms.paths import name_of

_KEY_PREFIX = "key:"


class Leaf(NamedTuple):
    """An array of a run. A random key has the shape of its data, and a type that names its kind."""

    path: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, path: str, like: Any) -> Self:
        if not is_key(like):
            return cls(path, like.shape, like.dtype.name)
        shape = jax.eval_shape(jax.random.key_data, like).shape
        key = jax.random.wrap_key_data(np.zeros(shape, np.uint32), dtype=like.dtype)
        return cls(path, shape, f"{_KEY_PREFIX}{jax.random.key_impl(key)}")

    @property
    def host_dtype(self) -> Any:
        return jnp.dtype("uint32" if self.dtype.startswith(_KEY_PREFIX) else self.dtype)

    def typed(self, array: NDArray[Any]) -> Any:
        """A stored array with the type that a file could not hold, such as bfloat16 or a key."""
        array = array.view(self.host_dtype)
        kind = self.dtype.removeprefix(_KEY_PREFIX)
        return array if kind == self.dtype else jax.random.wrap_key_data(array, impl=kind)


def skeleton(node: Tree, place_of: Callable[[Any], int | None]) -> Any:
    """A tree's form, with a number for each array. Nodes but lists and tuples become dicts."""
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda each: each is not node)
    if node is None or jax.tree_util.all_leaves([node]):
        return place_of(node)
    parts = [skeleton(child, place_of) for _, child in children]
    if type(node) in (list, tuple):
        return {type(node).__name__: parts}
    # A dict's keys may be numbers, which JSON allows only as values.
    keys = [getattr(path[0], "key", None) for path, _ in children]
    if isinstance(node, Mapping) and all(type(key) in (int, str) for key in keys):
        return {"dict": [[key, part] for key, part in zip(keys, parts, strict=True)]}
    names = [name_of(path) for path, _ in children]
    # Flax puts an array in a box, whose only field has no name.
    if names == [""]:
        return parts[0]
    return {
        "dict": [
            [int(name) if name.isdecimal() else name, part]
            for name, part in zip(names, parts, strict=True)
            if part not in (None, {"dict": []})
        ]
    }


def _filled(form: Any, leaves: list[Any]) -> Tree:
    match form:
        case {"dict": pairs}:
            return {name: _filled(part, leaves) for name, part in pairs}
        case {"list": parts}:
            return [_filled(part, leaves) for part in parts]
        case {"tuple": parts}:
            return tuple(_filled(part, leaves) for part in parts)
    return None if form is None else leaves[form]


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """The leaves of a model and of an optimizer's state, and the `skeleton` of the model's tree."""

    tree: Any
    model: tuple[Leaf, ...]
    optimizer: tuple[Leaf, ...]

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        model, optimizer = (
            tuple(Leaf(path, tuple(shape), dtype) for path, shape, dtype in fields[part])
            for part in ("model", "optimizer")
        )
        return cls(fields["tree"], model, optimizer)

    @property
    def state_bytes(self) -> int:
        return size_of([jax.ShapeDtypeStruct(x.shape, x.host_dtype) for x in self.optimizer])

    def model_from(self, arrays: list[NDArray[Any]]) -> Tree:
        return _filled(self.tree, list(map(Leaf.typed, self.model, arrays)))
