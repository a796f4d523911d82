"""Matrix products in the form that XLA runs fastest."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from optgrad.compiler.jaxprs.interpreter import bind

# The sides of a product change places if that transposes so many times fewer numbers.
_SWAPPING_GAIN = 2


def free_axes(rank: int, summed: Sequence[int], batch: Sequence[int]) -> list[int]:
    """The axes of a product's operand that are neither summed nor shared with the other."""
    return [axis for axis in range(rank) if axis not in (*summed, *batch)]


def _merged(array: jax.Array, *groups: Sequence[int]) -> jax.Array:
    """`array` with one axis for each group of its axes. An empty group gets none."""
    sizes = [math.prod(array.shape[axis] for axis in group) for group in groups if group]
    return lax.reshape(array, sizes, [axis for group in groups for axis in group])


def _is_of_matrices(eqn: JaxprEqn) -> bool:
    """Whether neither side of a product is a vector, and there is something to sum."""
    return all(
        math.prod(atom.aval.shape[axis] for axis in group) > 1
        for atom, summed, batch in zip(eqn.invars, *eqn.params["dimension_numbers"], strict=True)
        for group in (summed, free_axes(atom.aval.ndim, summed, batch))
    )


def _row_major(eqn: JaxprEqn, numbers: Any, left: jax.Array, right: jax.Array) -> jax.Array:
    """A product of matrices whose left side is summed along its rows.

    XLA's fast kernels take only that form, though the right side may lie either way. The barriers
    stop XLA from folding a transpose back in.
    """
    (left_summed, summed), (left_batch, batch) = numbers
    if left.ndim - 1 not in left_summed:
        # Fused with the transpose, whatever computes this side would go one number at a time.
        left = lax.optimization_barrier(left)
    left = _merged(left, left_batch, free_axes(left.ndim, left_summed, left_batch), left_summed)
    free, is_turned = free_axes(right.ndim, summed, batch), right.ndim - 1 in summed
    right = _merged(right, batch, *((free, summed) if is_turned else (summed, free)))
    lead = (0,) if batch else ()
    numbers = ((len(lead) + 1,), (len(lead) + is_turned,)), (lead, lead)
    (product,) = bind(eqn, [lax.optimization_barrier(left), right], dimension_numbers=numbers)
    return lax.optimization_barrier(product)


def _with_least_transposing(eqn: JaxprEqn, left: jax.Array, right: jax.Array) -> jax.Array:
    """The product as it is, or as (rightᵀ·leftᵀ)ᵀ if that moves far fewer numbers."""
    numbers, result = eqn.params["dimension_numbers"], eqn.outvars[0].aval
    moved_left, moved_right = (
        0 if side.ndim - 1 in summed else side.size
        for side, summed in zip((left, right), numbers[0], strict=True)
    )
    if moved_left < _SWAPPING_GAIN * (moved_right + result.size):
        return _row_major(eqn, numbers, left, right).reshape(result.shape)
    swapped = _row_major(eqn, [pair[::-1] for pair in numbers], right, left)
    return lax.optimization_barrier(swapped.mT).reshape(result.shape)


def in_row_major(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """A product in the fast form in place of any other product of matrices."""
    is_wanted = eqn.primitive.name == "dot_general" and _is_of_matrices(eqn)
    return functools.partial(_with_least_transposing, eqn) if is_wanted else None
