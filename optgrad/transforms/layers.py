"""Which weights of the stock layers of Flax and Equinox are matrices, and which way round."""

import re
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from optax.contrib import MuonDimensionNumbers

from optgrad.transforms.leaves import Tree
from optgrad.transforms.paths import Path, name_of

Shape: TypeAlias = tuple[int, ...]
# The shape of the leaf with this name, relative to some layer, or () if there is none.
Lookup: TypeAlias = Callable[[str], Shape]

# These may have several axes, but they are added, looked up, or multiplied entry by entry.
_NOT_A_MATRIX = re.compile(r"bias|scale|wte|wpe|.*embed.*|(.*_)?emb", re.IGNORECASE)
_ATTENTION_INPUTS = ("query", "key", "value")
_EQUINOX_MATRICES = ("weight", "weight_ih", "weight_hh")


def _inputs_first(rank: int, stacked: int, outputs: int) -> MuonDimensionNumbers:
    """Flax's order: the axes of a stack of layers, then those of the input, then of the output."""
    first_output = rank - outputs
    return MuonDimensionNumbers(
        tuple(range(stacked, first_output)), tuple(range(first_output, rank))
    )


def _is_attention(in_parent: Lookup) -> bool:
    """Whether a layer named "out" takes the query's heads and the value's features."""
    query, value, out = (in_parent(f"{name}/kernel") for name in ("query", "value", "out"))
    return len(query) == len(value) == len(out) > 2 and (query[-2], value[-1]) == out[-3:-1]


def _flax_kernel(shape: Shape, layer: str, bias: Shape, in_parent: Lookup) -> MuonDimensionNumbers:
    rank = len(shape)
    if layer in (*_ATTENTION_INPUTS, "out") and _is_attention(in_parent):
        return _inputs_first(rank, stacked=rank - 3, outputs=1 if layer == "out" else 2)
    # A bias has the kernel's stacked axes and then its output axes, and so tells their numbers.
    if 0 < len(bias) < rank:
        for stacked in reversed(range(len(bias))):
            outputs = len(bias) - stacked
            if bias == shape[:stacked] + shape[-outputs:]:
                return _inputs_first(rank, stacked, outputs)
    # Linen's own name for a dense layer, whose kernel has more than two axes only in a stack.
    is_dense = re.search(r"Dense_\d+$", layer)
    return _inputs_first(rank, stacked=rank - 2 if is_dense else 0, outputs=1)


def _by_name(name: str, shapes: dict[str, Shape]) -> MuonDimensionNumbers | None:
    *parents, own = name.split("/")
    shape, layer = shapes[name], parents[-1] if parents else ""

    def lookup(folder: list[str]) -> Lookup:
        return lambda relative: shapes.get("/".join([*folder, relative]), ())

    beside = lookup(parents)
    if own == "kernel":
        return _flax_kernel(shape, layer, beside("bias"), lookup(parents[:-1]))
    if own == "w" and beside("b") == shape[-1:]:
        return _inputs_first(len(shape), stacked=0, outputs=1)
    telling_name = layer if own == "weight" else own
    is_matrix = len(shape) == 2 and not _NOT_A_MATRIX.fullmatch(telling_name)
    return MuonDimensionNumbers((0,), (1,)) if is_matrix else None


def _equinox_weights(params: Tree) -> dict[Path, MuonDimensionNumbers | None]:
    """The view of each array that one of Equinox's own layers holds."""
    # No tree can hold its layers unless it has been imported.
    if "equinox" not in sys.modules:
        return {}
    nn = sys.modules["equinox"].nn
    convolutions, dense = (nn.Conv, nn.ConvTranspose), (nn.Linear, nn.GRUCell, nn.LSTMCell)
    others = (nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.BatchNorm, nn.PReLU)

    def is_layer(node: Any) -> bool:
        return isinstance(node, convolutions + dense + others)

    def view(layer: Any, field: str, rank: int) -> MuonDimensionNumbers | None:
        if isinstance(layer, others) or field not in _EQUINOX_MATRICES:
            return None
        # The order is the axes of a stack, the output, the input, and a convolution's window.
        output = rank - 2 - (layer.num_spatial_dims if isinstance(layer, convolutions) else 0)
        return MuonDimensionNumbers(tuple(range(output + 1, rank)), (output,))

    return {
        (*path, *field): view(layer, name_of(field), leaf.ndim)
        for path, layer in jax.tree.leaves_with_path(params, is_leaf=is_layer)
        if is_layer(layer)
        for field, leaf in jax.tree.leaves_with_path(layer)
        if hasattr(leaf, "ndim")
    }


def dimension_numbers(params: Tree) -> Tree:
    """For each leaf, the axes of its input and of its output, or None if it is not a matrix.

    Each entry is an `optax.contrib.MuonDimensionNumbers`. Axes that it does not name form a stack
    of matrices. The dense, convolutional, recurrent and attention layers of Flax Linen, Flax NNX
    and Equinox are known by their types, names and biases. Their embeddings, biases and norm scales
    get None. Any other leaf is a matrix if it has two axes, with the input first.

    Examples:
        >>> import numpy as np
        >>> dimension_numbers({"embedding": np.ones((9, 4)), "kernel": np.ones((3, 4, 8))})
        {'embedding': None, 'kernel': MuonDimensionNumbers(reduction_axis=(0, 1), output_axis=(2,))}
    """
    leaves, structure = jax.tree.flatten_with_path(params)
    shapes = {name_of(path): getattr(leaf, "shape", ()) for path, leaf in leaves}
    known = _equinox_weights(params)

    def numbers(path: Path) -> MuonDimensionNumbers | None:
        if len(shapes[name_of(path)]) < 2:
            return None
        return known[path] if path in known else _by_name(name_of(path), shapes)

    return structure.unflatten([numbers(path) for path, _ in leaves])
