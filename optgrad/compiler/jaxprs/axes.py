"""Follow an axis through an equation, where each slice of the result reads only the same slice.

These rules are proofs. An equation that they do not know is taken to mix all of its slices.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from optgrad.compiler.jaxprs.families import ELEMENTWISE, LAPACK, ScanParts, stack_shape
from optgrad.compiler.jaxprs.parameters import has_known_parameters

# For each operand, the axis that it is sliced along, or None if all of it is read.
Axes = list[int | None]

REDUCTIONS = frozenset(f"reduce_{kind}" for kind in ("sum", "max", "min", "prod", "and", "or"))
# By primitive, the parameter that names the axes that it removes.
_REMOVES = dict.fromkeys((*REDUCTIONS, "argmax", "argmin"), "axes") | {
    "squeeze": "dimensions",
    "unstack": "axis",
}
# By primitive, the parameter that names the only axes that it works along.
_WORKS_ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"),
    **dict.fromkeys(("split", "top_k"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    "rev": "dimensions",
}
# By primitive, the parameter that holds the shape of its result.
_RESULT_SHAPE = {
    "broadcast_in_dim": "shape",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
    "dynamic_slice": "slice_sizes",
}


def _others(rank: int, *removed: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in removed]


def _named(value: int | Sequence[int]) -> Sequence[int]:
    return np.atleast_1d(value).tolist()  # type: ignore[no-any-return]


def _reshape(before: Sequence[int], after: Sequence[int], axis: int) -> Axes | None:
    # If the axes before them hold as many entries, equal shares of two axes hold the same entries.
    for candidate, length in enumerate(before):
        if math.prod(before[:candidate]) == math.prod(after[:axis]) and length > 1:
            return [candidate]
    return None


def _product(eqn: JaxprEqn, axis: int) -> Axes:
    summed, batch = eqn.params["dimension_numbers"]
    left, right = (
        _others(atom.aval.ndim, *summed[side], *batch[side]) for side, atom in enumerate(eqn.invars)
    )
    of_result: list[Axes] = [
        *map(list, zip(*batch, strict=True)),
        *([free, None] for free in left),
        *([None, free] for free in right),
    ]
    return of_result[axis]


def _gather(eqn: JaxprEqn, axis: int) -> Axes | None:
    numbers, operand = eqn.params["dimension_numbers"], eqn.invars[0].aval
    if axis in numbers.offset_dims:
        kept = _others(operand.ndim, *numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        source = kept[numbers.offset_dims.index(axis)]
        is_whole = eqn.params["slice_sizes"][source] == operand.shape[source]
        return [source, None] if is_whole and source not in numbers.start_index_map else None
    of_indices = _others(eqn.outvars[0].aval.ndim, *numbers.offset_dims).index(axis)
    paired = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    return [dict(paired).get(of_indices), of_indices]


def _scatter(eqn: JaxprEqn, axis: int) -> Axes | None:
    numbers, operand, updates = eqn.params["dimension_numbers"], *(x.aval for x in eqn.invars[::2])
    if axis in numbers.operand_batching_dims:
        place = numbers.operand_batching_dims.index(axis)
        of_indices = numbers.scatter_indices_batching_dims[place]
        return [axis, of_indices, _others(updates.ndim, *numbers.update_window_dims)[of_indices]]
    window = _others(operand.ndim, *numbers.inserted_window_dims, *numbers.operand_batching_dims)
    if axis not in window or axis in numbers.scatter_dims_to_operand_dims:
        return None
    of_updates = numbers.update_window_dims[window.index(axis)]
    return [axis, None, of_updates] if updates.shape[of_updates] == operand.shape[axis] else None


def operand_axes(eqn: JaxprEqn, axis: int) -> Axes | None:
    """What a stretch of the results along `axis` is computed from, or None if that is not known.

    A stretch is a share of the axis, which matters only where a reshape changes its length.
    """
    name, params, after = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.shape
    shapes = [atom.aval.shape for atom in eqn.invars]
    every: Axes = [axis] * len(shapes)
    first: Axes = [axis, *[None] * (len(shapes) - 1)]
    # A routine treats the matrices of a stack apart, whatever its parameters are.
    if name not in LAPACK and not has_known_parameters(eqn):
        return None
    if name in ELEMENTWISE:
        return [axis if shape and shape[axis] == after[axis] else None for shape in shapes]
    if name in _REMOVES:
        return [_others(len(shapes[0]), *_named(params[_REMOVES[name]]))[axis]]
    if name in _WORKS_ALONG:
        return None if axis in _named(params[_WORKS_ALONG[name]]) else every
    if name.startswith("scatter"):
        return _scatter(eqn, axis)
    if name == "triangular_solve" and axis == len(after) - (1 if params["left_side"] else 2):
        return [None, axis]
    if name in LAPACK:
        return every if axis < len(stack_shape(eqn)) else None
    match name:
        case "fft" if axis < len(after) - len(params["fft_lengths"]):
            return every
        case "lu_pivots_to_permutation" if axis < len(after) - 1:
            return every
        case "bitcast_convert_type" if shapes[0] == after:
            return every
        case "scan" if axis == 0 and not (parts := ScanParts.of(eqn)).carry_size:
            return [*[None] * parts.xs.start, *every[parts.xs]]
        case "broadcast_in_dim":
            kept = list(params["broadcast_dimensions"])
            source = kept.index(axis) if axis in kept else None
            return [source if source is not None and shapes[0][source] == after[axis] else None]
        case "iota" if axis != params["dimension"]:
            return []
        case "transpose":
            return [params["permutation"][axis]]
        case "reshape" if params["dimensions"] is None:
            return _reshape(shapes[0], after, axis)
        case "stack" if axis != params["axis"]:
            return [axis - (axis > params["axis"])] * len(shapes)
        case "slice" | "dynamic_slice" | "tile" if shapes[0][axis] == after[axis]:
            return first
        case "pad" if not any(params["padding_config"][axis]):
            return first
        case "dynamic_update_slice" if shapes[1][axis] == after[axis]:
            return [axis, *first[:-1]]
        case "dot_general":
            return _product(eqn, axis)
        case "gather":
            return _gather(eqn, axis)
        case "conv_general_dilated" if params["batch_group_count"] == 1:
            numbers = params["dimension_numbers"]
            return [numbers.lhs_spec[0], None] if axis == numbers.out_spec[0] else None
        case (
            "reduce_window_sum"
            | "reduce_window_max"
            | "reduce_window_min"
            | "select_and_scatter_add"
            | "select_and_gather_add"
        ):
            sizes = params.keys() & {"window_dimensions", "window_strides", "base_dilation"}
            is_apart = all(params[each][axis] == 1 for each in sizes)
            return every if is_apart and not any(params["padding"][axis]) else None
    return None


def result_axis(eqn: JaxprEqn, sliced: Axes) -> int | None:
    """The axis of the results whose stretches read only those of the operands that are `sliced`."""
    for axis, length in enumerate(eqn.outvars[0].aval.shape if eqn.outvars else ()):
        read = operand_axes(eqn, axis) if length > 1 else None
        if read and all(given in (None, each) for given, each in zip(sliced, read, strict=True)):
            return axis
    return None


def resized(eqn: JaxprEqn, axis: int, length: int) -> dict[str, Any]:
    """The parameters that must change for the results to be only `length` long along `axis`."""
    if eqn.primitive.name == "scan":
        return {"length": length}
    name, place = _RESULT_SHAPE.get(eqn.primitive.name), axis
    if eqn.primitive.name == "gather" and axis in eqn.params["dimension_numbers"].offset_dims:
        name, place = "slice_sizes", (_gather(eqn, axis) or [0])[0] or 0
    if name is None:
        return {}
    sizes = eqn.params[name]
    return {name: (*sizes[:place], length, *sizes[place + 1 :])}
