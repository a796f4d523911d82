"""Small convolutions and poolings, worked out from shifted slices of their input.

On a CPU, XLA's own kernels for them are slow with few channels, very slow in the gradient, and
slower still under `vmap`. The product of the slices with a flattened kernel is none of these, and
nor is their sum or their maximum.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

# Each tap of the kernel is one more slice to compile, and one more copy of the input to hold.
_MAX_TAPS = 49
_MAX_PATCH_BYTES = 2**29


def _is_small_convolution(eqn: JaxprEqn) -> bool:
    """Whether the equation is a convolution that is better done as a product."""
    if eqn.primitive.name != "conv_general_dilated":
        return False
    params, kernel = eqn.params, eqn.invars[1].aval.shape
    filters, channels, *window = (kernel[axis] for axis in params["dimension_numbers"].rhs_spec)
    output = eqn.outvars[0].aval
    patches = output.size // max(filters, 1) * channels * math.prod(window)
    return (
        params["feature_group_count"] == params["batch_group_count"] == 1
        and all(dilation == 1 for dilation in params["lhs_dilation"])
        and math.prod(window) <= _MAX_TAPS
        and 0 < patches * output.dtype.itemsize <= _MAX_PATCH_BYTES
    )


def _is_small_pooling(eqn: JaxprEqn) -> bool:
    return (
        eqn.primitive.name in ("reduce_window_max", "reduce_window_sum")
        and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
        and eqn.outvars[0].aval.dtype.itemsize >= 4
        and all(dilation == 1 for dilation in eqn.params["base_dilation"])
        and math.prod(eqn.params["window_dimensions"]) <= _MAX_TAPS
        and eqn.outvars[0].aval.size > 0
    )


def _taps(
    array: jax.Array,
    fill: float,
    padding: Sequence[tuple[int, int]],
    window: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
) -> list[jax.Array]:
    """For each place in a sliding window, all that passes under it."""
    array = lax.pad(array, jnp.asarray(fill, array.dtype), [(*ends, 0) for ends in padding])
    extent = array.shape - (np.array(window) - 1) * dilation
    starts = [np.multiply(tap, dilation) for tap in np.ndindex(*window)]
    return [lax.slice(array, at.tolist(), (at + extent).tolist(), strides) for at in starts]


def _first_largest(a: jax.Array, b: jax.Array) -> jax.Array:
    # As in XLA's pooling, the first of equals gets the whole gradient.
    return lax.select((a >= b) | jnp.isnan(a), a, b)


def _pooled(eqn: JaxprEqn, array: jax.Array) -> jax.Array:
    is_max = eqn.primitive.name == "reduce_window_max"
    join, fill = (_first_largest, -math.inf) if is_max else (lax.add, 0)
    names = "padding", "window_dimensions", "window_strides", "window_dilation"
    return functools.reduce(join, _taps(array, fill, *(eqn.params[name] for name in names)))


def _as_product(eqn: JaxprEqn, image: jax.Array, kernel: jax.Array) -> jax.Array:
    params = eqn.params
    (batch, channel, *space), (out, inner, *window), result = params["dimension_numbers"]
    image = lax.transpose(image, (batch, *space, channel))
    kernel = lax.transpose(kernel, (*window, inner, out))
    spatial = kernel.shape[:-2], params["window_strides"], params["rhs_dilation"]
    padding = [(0, 0), *params["padding"], (0, 0)]
    slices = _taps(image, 0, padding, *((1, *sizes, 1) for sizes in spatial))
    product = jnp.dot(
        lax.concatenate(slices, image.ndim - 1),
        kernel.reshape(-1, kernel.shape[-1]),
        precision=params["precision"],
        preferred_element_type=eqn.outvars[0].aval.dtype,
    )
    return lax.transpose(product, np.argsort((result[0], *result[2:], result[1])).tolist())


def from_slices(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """A function of slices in place of a small convolution or pooling."""
    if _is_small_convolution(eqn):
        return functools.partial(_as_product, eqn)
    return functools.partial(_pooled, eqn) if _is_small_pooling(eqn) else None
