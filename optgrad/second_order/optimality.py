"""Whether a point is a minimum, as nearly as rounding or a tolerance allows.

A small gradient does not show it: that also happens at saddles, on plateaus, and in any loss with
small units. So the point must pass three tests. No direction curves down. A Newton step would gain
or move next to nothing. And a look along the flattest directions finds nothing lower.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optgrad.second_order.curvature import lanczos
from optgrad.second_order.factorization import (
    eigh,
    epsilon,
    make_definite,
    natural_scale,
    scaled,
    solve,
)
from optgrad.second_order.flat import Flat
from optgrad.second_order.hessian import of_leaves

_KRYLOV_SIZE = 50
# Shares of each variable's size at which to look, to either side.
_DISTANCES = (0.1, 1e-3, -0.1, -1e-3)


class Verdict(NamedTuple):
    is_minimum: jax.Array
    is_saddle: jax.Array


class _Local(NamedTuple):
    """What a quadratic model says: the Newton step and its gain, and directions worth a look.

    Attributes:
        shift: How much of itself the scaled Hessian had to be raised by to be positive definite.
        bends: The second derivative along each direction.
    """

    shift: jax.Array
    step: jax.Array
    gain: jax.Array
    directions: jax.Array
    bends: jax.Array


def _unit(vector: jax.Array, sizes: Any = 1) -> jax.Array:
    """`vector`, stretched until one of its entries is as large as its variable."""
    longest = (abs(vector) / sizes).max(initial=0)
    return vector / jnp.where(longest > 0, longest, 1)


def _dense(loss: Callable[..., Any], flat: Flat, gradient: jax.Array, sizes: jax.Array) -> _Local:
    hessian = of_leaves(loss, flat)
    scale = natural_scale(hessian)
    definite = make_definite(scaled(hessian, scale))
    step = solve(definite.factor, gradient / scale)[0] / scale
    # Inverse iteration, from a vector that favours no direction.
    start = jnp.asarray(np.random.default_rng(0).standard_normal(flat.size), flat.dtype)
    flattest = lax.fori_loop(0, 2, lambda _, x: _unit(solve(definite.factor, x)[0]), start) / scale
    directions = jnp.stack([_unit(step, sizes), _unit(flattest, sizes)])
    bends = jnp.sum(directions @ hessian * directions, axis=1)
    return _Local(definite.shift, step, gradient @ step / 2, directions, bends)


def _matrix_free(
    loss: Callable[..., Any], flat: Flat, gradient: jax.Array, sizes: jax.Array
) -> _Local:
    spectrum = eigh(lanczos(loss, flat, None, _KRYLOV_SIZE))[0]
    top, slope = (
        jnp.maximum(abs(spectrum).max(), jnp.finfo(flat.dtype).tiny),
        jnp.linalg.norm(gradient),
    )
    projected = lanczos(loss, flat, gradient, _KRYLOV_SIZE) / top
    first = jnp.eye(_KRYLOV_SIZE, dtype=flat.dtype)[0]
    along = solve(make_definite(projected).factor, first)[0] / top
    direction = _unit(gradient, sizes)
    bend = top * projected[0, 0] * jnp.sum(direction**2)
    # Only the step's length is known, so the gradient stands in for its direction.
    step = gradient * jnp.linalg.norm(along)
    return _Local(-spectrum[0] / top, step, slope**2 * along[0] / 2, direction[None], bend[None])


def judge(
    loss: Callable[[list[jax.Array]], jax.Array],
    flat: Flat,
    sizes: jax.Array,
    allowed_gain: jax.Array,
    tolerance: Any,
    is_dense: bool,
) -> Verdict:
    """Test a point.

    Args:
        loss: A function of the leaves.
        flat: The point.
        sizes: The typical size of each variable.
        allowed_gain: How much lower than here a minimum may be, besides rounding.
        tolerance: How far from here it may be, as a share of `sizes`.
        is_dense: Whether to form the Hessian.
    """
    point = flat.ravel(flat.leaves)
    eps = epsilon(point)

    def at(vector: jax.Array) -> jax.Array:
        return loss(flat.unravel(vector)).astype(point.dtype)

    value, gradient = jax.value_and_grad(at)(point)
    looked_at = jnp.where(sizes > 0, sizes, 1)
    with jax.default_matmul_precision("highest"):
        local = (_dense if is_dense else _matrix_free)(loss, flat, gradient, looked_at)
    distances = jnp.asarray(_DISTANCES, point.dtype)
    looks = (distances[:, None, None] * local.directions).reshape(
        len(distances) * len(local.bends), flat.size
    )
    # The last digits of the point are shaken to see how much of the loss is rounding.
    shakes = (
        2
        * eps
        * point
        * jnp.cos(jnp.arange(1, 5)[:, None] * jnp.arange(1, flat.size + 1)).astype(point.dtype)
    )
    offsets = jnp.concatenate([shakes, looks, -local.step[None]])
    falls = value - lax.map(lambda offset: at(point + offset), offsets)
    falls, step_fall = falls[:-1], falls[-1]
    allowed = allowed_gain + 8 * (jnp.nanmax(abs(falls[: len(shakes)])) + eps * abs(value))
    # Where the model predicts a steep rise, a lower point is another valley, and no objection.
    rises = abs(distances[:, None] ** 2 * local.bends).ravel() / 2
    finds_lower = (falls[len(shakes) :] > allowed + 10 * rises).any()
    is_near = (local.gain <= allowed) | (abs(local.step) <= tolerance * sizes).all()
    # Rounding can also hide the whole gain of a short step, if the loss is a difference.
    is_near |= (abs(local.step) <= 4 * eps**0.5 * sizes).all() & (step_fall <= 0)
    curves_down = local.shift > jnp.maximum(eps**0.5, tolerance)
    is_minimum = is_near & ~curves_down & ~finds_lower & jnp.isfinite(value)
    return Verdict(is_minimum, is_near & (curves_down | finds_lower))
