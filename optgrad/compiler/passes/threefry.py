"""JAX's default random numbers, bit for bit, from one kernel.

On a CPU, JAX runs the Threefry hash (Salmon et al., 2011) as a loop of kernels that each pass over
memory. Written out, it stays in registers and is several times faster.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

_IMPLEMENTATION = "threefry2x32"
_ROTATIONS = np.array([[13, 15, 26, 6], [17, 29, 16, 24]], np.uint32)
_PARITY = np.uint32(0x1BD11BDA)


@jax.jit  # type: ignore[untyped-decorator]
def _rounds(first: jax.Array, second: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    # The functions of `lax` trace several times faster than the operators.
    keys = first, second, lax.bitwise_xor(lax.bitwise_xor(first, second), _PARITY)
    a, b = first, lax.add(count, second)
    for i in range(5):
        for shift in _ROTATIONS[i % 2]:
            a = lax.add(a, b)
            high, low = lax.shift_left(b, shift), lax.shift_right_logical(b, np.uint32(32) - shift)
            b = lax.bitwise_xor(a, lax.bitwise_or(high, low))
        a = lax.add(a, keys[(i + 1) % 3])
        b = lax.add(b, lax.add(keys[(i + 2) % 3], np.uint32(i + 1)))
    return a, b


def _hash(key: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Without barriers, XLA would repeat each hash in every kernel that reads it.
    words = jnp.unstack(lax.optimization_barrier(jax.random.key_data(key)), axis=-1)
    return _rounds(*jnp.broadcast_arrays(*words, count))  # type: ignore[no-any-return]


def _fold_in(key: jax.Array, data: jax.Array) -> jax.Array:
    words = lax.optimization_barrier(jnp.stack(_hash(key, data), axis=-1))
    return jax.random.wrap_key_data(words, impl=_IMPLEMENTATION)


def _bits(key: jax.Array, count: jax.Array, dtype: Any) -> jax.Array:
    a, b = _hash(key, count)
    bits = (a.astype(dtype) << 32) | b.astype(dtype) if dtype.itemsize == 8 else a ^ b
    return lax.optimization_barrier(bits.astype(dtype))


def _for_each_place(draw: Callable[..., jax.Array], shape: tuple[int, ...], key: jax.Array) -> Any:
    places = lax.iota(np.uint32, math.prod(shape))
    return draw(key.reshape(*key.shape, 1), places).reshape((*key.shape, *shape))


def unrolled(eqn: JaxprEqn) -> Callable[..., jax.Array] | None:
    """A faster function for an equation that draws bits or derives keys, if there is one."""
    if eqn.primitive.name not in ("random_bits", "random_split", "random_fold_in"):
        return None
    name, output = eqn.primitive.name, eqn.outvars[0].aval
    with eqn.ctx.manager:
        is_partitionable = jax.config.jax_threefry_partitionable
    if (
        eqn.invars[0].aval.dtype != jax.random.key_dtype(_IMPLEMENTATION)
        or not is_partitionable
        or eqn.params.get("num_streams", 1) != 1
        or not 0 < output.size < 2**32
    ):
        return None
    if name == "random_fold_in":
        return _fold_in
    draw = functools.partial(_bits, dtype=output.dtype) if name == "random_bits" else _fold_in
    return functools.partial(_for_each_place, draw, eqn.params["shape"])
