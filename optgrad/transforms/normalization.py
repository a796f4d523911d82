"""Stages that keep a gradient's direction, in some sense, and set its size."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from optgrad.transforms.decorator import stage
from optgrad.transforms.hyperparameters import Hyperparameter, Number
from optgrad.transforms.leaves import safe_norm
from optgrad.transforms.order import Role
from optgrad.transforms.per_leaf import per_leaf
from optgrad.transforms.sharding import gathered, sharded_like
from optgrad.transforms.stage import Stage

# Jordan's quintic. It trades exact orthogonality for speed: singular values end near 0.7 to 1.2.
MUON_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


@stage(Role.NORMALIZER, elementwise=True)
def scale_by_sign() -> Stage:
    """Return sign(g), which is g / |g| for complex g, and 0 at 0."""
    return per_leaf(jnp.sign)


@stage(Role.NORMALIZER, elementwise=False)
def scale_by_trust_ratio(
    min_norm: Hyperparameter = 0.0,
    trust_coefficient: Hyperparameter = 1.0,
    eps: Hyperparameter = 0.0,
) -> Stage:
    """Return g·trust_coefficient·‖w‖ / (‖g‖ + eps) for each leaf, or g where a norm is 0.

    Norms below `min_norm` count as `min_norm`.
    """

    def formula(g: jax.Array, w: jax.Array, least: Number, trust: Number, eps: Number) -> jax.Array:
        g_norm, w_norm = jnp.maximum(safe_norm(g), least), jnp.maximum(safe_norm(w), least)
        is_zero = (g_norm == 0) | (w_norm == 0)
        return g * jnp.where(is_zero, 1, trust * w_norm / jnp.where(is_zero, 1, g_norm + eps))

    return per_leaf(formula, min_norm, trust_coefficient, eps, reads_weights=True)


@jax.jit(inline=True)  # type: ignore[untyped-decorator]
def _newton_schulz(g: jax.Array, rows: jax.Array, eps: Number, repeats: Any = None) -> jax.Array:
    """A step for each row of coefficients, or so many `repeats` of the first."""

    def step(number: jax.Array, x: jax.Array) -> jax.Array:
        (a, b, c), gram = rows[number if repeats is None else 0], x @ x.T.conj()
        return a * x + (b * gram + c * gram @ gram) @ x

    # The Gram matrix is taken on the shorter side.
    is_tall, size = g.shape[0] > g.shape[1], safe_norm(g) + eps
    x = gathered(g.T if is_tall else g) / jnp.where(size == 0, 1, size).astype(g.dtype)
    if len(rows):
        x = jax.lax.fori_loop(0, len(rows) if repeats is None else repeats, step, x)
    return sharded_like(x.T if is_tall else x, g)


@stage(Role.NORMALIZER, elementwise=False)
def orthogonalize(
    ns_coeffs: Any = MUON_COEFFICIENTS, ns_steps: int = 5, eps: Hyperparameter = 1e-8
) -> Stage:
    """Push the singular values of each matrix toward 1. Other leaves pass unchanged.

    From X = g / (‖g‖ + eps), each Newton-Schulz step is X = aX + (bA + cA²)X with A = XXᴴ.

    Args:
        ns_coeffs: (a, b, c), or a row of them for each step.
        ns_steps: The number of steps, unless `ns_coeffs` has rows.
        eps: Keeps the first divisor away from 0.
    """

    def formula(g: jax.Array, eps: Number) -> Any:
        if g.ndim != 2:
            return g
        rows = jnp.asarray(ns_coeffs, g.dtype)
        if rows.ndim == 2:
            return _newton_schulz(g, rows, eps)
        # A loop of known length can be differentiated, and needs no waiting on an accelerator.
        if isinstance(ns_steps, jax.core.Tracer):
            return _newton_schulz(g, rows[None], eps, repeats=ns_steps)
        return _newton_schulz(g, jnp.tile(rows, (ns_steps, 1)), eps)

    return per_leaf(formula, eps)


@stage(elementwise=False)
def scale_by_shape(consistent_rms: Hyperparameter | None = None) -> Stage:
    """Multiply each m×n matrix by √max(1, n / m), so that Muon's rate transfers across widths.

    With `consistent_rms` the factor is consistent_rms·√max(m, n), which gives an orthogonal
    matrix that root mean square. Other leaves pass unchanged.
    """

    def formula(g: jax.Array, *rms: Number) -> jax.Array:
        if g.ndim != 2 or not g.size:
            return g
        m, n = g.shape
        return g * (rms[0] * math.sqrt(max(m, n)) if rms else math.sqrt(max(1, n / m)))

    return per_leaf(formula, *([] if consistent_rms is None else [consistent_rms]))
