"""Pick each example's class by comparison, and not by address.

The gather in a cross-entropy, and the scatter in its gradient, take half a dozen scalar kernels. A
mask fuses with the softmax beside it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

# A mask reads every class, and a gather only one.
_MAX_CLASSES = 127


def _is_pick(eqn: JaxprEqn) -> bool:
    """Whether it is `take_along_axis` of one entry on the last axis, or the gradient of that."""
    if eqn.primitive.name not in ("gather", "scatter-add"):
        return False
    scores, labels = (atom.aval for atom in eqn.invars[:2])
    *rows, last = range(max(scores.ndim, 1))
    # Gathers and scatters list the same five things, under different names.
    return (
        tuple(eqn.params["dimension_numbers"]) == ((), (last,), (last,), tuple(rows), tuple(rows))
        and labels.shape == (*scores.shape[:-1], 1, 1)
        and eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        and jnp.issubdtype(scores.dtype, jnp.floating)
        and 0 < scores.shape[-1] <= _MAX_CLASSES
    )


def _masked(values: jax.Array, labels: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    classes = lax.broadcasted_iota(labels.dtype, shape, len(shape) - 1)
    return jnp.where(classes == labels.squeeze(-1), values, 0)


def _gather(fill: float, scores: jax.Array, labels: jax.Array) -> jax.Array:
    picked = _masked(scores, labels, scores.shape).sum(-1, keepdims=True)
    return jnp.where(((labels >= 0) & (labels < scores.shape[-1])).squeeze(-1), picked, fill)


def _scatter(scores: jax.Array, labels: jax.Array, updates: jax.Array) -> jax.Array:
    return scores + _masked(updates, labels, scores.shape)


def by_mask(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """A mask in place of a pick of one class from a few."""
    if not _is_pick(eqn):
        return None
    is_gather = eqn.primitive.name == "gather"
    return functools.partial(_gather, eqn.params["fill_value"]) if is_gather else _scatter
