"""Small convolutions as matrix products.

On a CPU, XLA's convolution is slow with few channels, very slow in the kernel's gradient, and
slower still under `vmap`. The product of the input's patches with the flattened kernel is none of
these.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from optgrad.jaxprs import bind, inlined

# Each tap of the kernel is one more slice to compile, and one more copy of the input to hold.
_MAX_TAPS = 49
_MAX_PATCH_BYTES = 2**29


def is_small_convolution(eqn: JaxprEqn) -> bool:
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


def _as_product(eqn: JaxprEqn, image: jax.Array, kernel: jax.Array) -> jax.Array:
    params = eqn.params
    (batch, channel, *space), (out, inner, *window), result = params["dimension_numbers"]
    image = lax.transpose(image, (batch, *space, channel))
    kernel = lax.transpose(kernel, (*window, inner, out))
    padding = [(0, 0, 0), *((low, high, 0) for low, high in params["padding"]), (0, 0, 0)]
    image = lax.pad(image, jnp.zeros((), image.dtype), padding)
    strides = np.array(params["window_strides"], int)
    extent = (np.array([eqn.outvars[0].aval.shape[a] for a in result[2:]], int) - 1) * strides + 1
    starts = [np.multiply(tap, params["rhs_dilation"]) for tap in np.ndindex(kernel.shape[:-2])]
    slices = [
        lax.slice(
            image,
            (0, *start.tolist(), 0),
            (image.shape[0], *(start + extent).tolist(), image.shape[-1]),
            (1, *strides.tolist(), 1),
        )
        for start in starts
    ]
    product = jnp.dot(
        lax.concatenate(slices, image.ndim - 1),
        kernel.reshape(-1, kernel.shape[-1]),
        precision=params["precision"],
        preferred_element_type=eqn.outvars[0].aval.dtype,
    )
    return lax.transpose(product, np.argsort((result[0], *result[2:], result[1])).tolist())


def _rule(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    return [_as_product(eqn, *inputs)] if is_small_convolution(eqn) else bind(eqn, inputs)


def with_products(function: Callable[[], Any]) -> Any:
    """The result of `function()`, computed with its small convolutions done as products."""
    return inlined(function, _rule)
