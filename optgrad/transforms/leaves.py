"""Which leaves of a tree are trained, and in what precision."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.transforms.paths import entries_for, is_function

Tree: TypeAlias = Any
Mask: TypeAlias = Tree | Callable[[Tree], Tree]


def is_none(leaf: Any) -> bool:
    return leaf is None


def has_dtype(leaf: Any, kind: Any) -> bool:
    """Whether `leaf` is an array or a Python number whose type falls under `kind`."""
    if isinstance(leaf, bool | int | float | complex):
        return _falls_under(np.dtype(type(leaf)), kind)
    return hasattr(leaf, "dtype") and _falls_under(leaf.dtype, kind)


# Every stage asks this of every leaf, so it shows in the time to trace.
@functools.cache
def _falls_under(dtype: Any, kind: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, kind))


def widen(leaf: Any) -> jax.Array:
    """`leaf` as an array of at least single precision."""
    array = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
    is_wide = is_float(array) and array.dtype.itemsize >= 4
    return array if is_wide else array.astype(jnp.float32)


def is_float(leaf: Any) -> bool:
    """Whether a leaf is real or complex, and so can be trained."""
    return has_dtype(leaf, jnp.inexact)


def float_leaves(params: Tree) -> Tree:
    """The parameters as an optimizer sees them, with None for each leaf that cannot be trained."""
    return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, params)


def trainable(params: Tree) -> Tree:
    """The same leaves, in at least single precision."""
    return jax.tree.map(widen, float_leaves(params))


def leafwise(formula: Callable[..., Any], *trees: Tree) -> Tree:
    """Apply `formula` leaf by leaf, giving None wherever one of the trees has None."""
    return jax.tree.map(
        lambda *leaves: None if any(map(is_none, leaves)) else formula(*leaves),
        *trees,
        is_leaf=is_none,
    )


def required_weights(params: Tree, g: Tree) -> Tree:
    """`params`, for a stage that reads the weights, or an error if `update` was not given them."""
    if params is None and jax.tree.leaves(g):
        raise ValueError("This stage reads the weights: call update(grads, state, params).")
    return g if params is None else params


def filled_like(params: Tree, value: Any = 0, *, dtype: Any = None, real: bool = False) -> Tree:
    """Per-parameter state that holds `value`, and is sharded as the parameters are.

    Args:
        params: The tree to match.
        value: What every entry starts as.
        dtype: The type to store. By default each parameter's own.
        real: Whether the state of a complex parameter is real.
    """

    def fill(leaf: jax.Array) -> jax.Array:
        like = leaf.real if real else leaf
        like = like.astype(dtype or like.dtype)
        # Under jit a plain constant would land on one device. This one depends on the leaf.
        return jnp.where(True, jnp.asarray(value, like.dtype), like)

    return jax.tree.map(fill, params)


def squared_magnitude(x: jax.Array) -> jax.Array:
    """|x|², which is real for complex x too."""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


@jax.custom_jvp  # type: ignore[untyped-decorator]
def safe_sqrt(x: jax.Array) -> jax.Array:
    """√x, with a slope of 0 at 0, where the true slope would turn every gradient into NaN."""
    return jnp.sqrt(x)


@safe_sqrt.defjvp  # type: ignore[untyped-decorator]
def _safe_sqrt_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    y = safe_sqrt(*primals)
    return y, tangents[0] * jnp.where(y == 0, 0, 0.5 / jnp.where(y == 0, 1, y))


@jax.jit(inline=True)  # type: ignore[untyped-decorator]
def safe_norm(x: jax.Array) -> jax.Array:
    """The Euclidean norm of all of x, with a slope of 0 at 0."""
    return safe_sqrt(jnp.sum(squared_magnitude(x)))


def global_norm(tree: Tree) -> jax.Array:
    """The norm of all leaves together, in at least float32, scaled so that no square overflows."""
    leaves = jax.tree.leaves(trainable(tree))
    largest = functools.reduce(jnp.maximum, (abs(x).max(initial=0) for x in leaves), 0.0)
    # Compilers divide by multiplying with the reciprocal, which must not underflow either.
    unit = jax.lax.stop_gradient(jnp.clip(largest, 1e-36, 1e36))
    return unit * safe_sqrt(sum((squared_magnitude(x / unit).sum() for x in leaves), 0 * unit))


def restored(trained: Tree, params: Tree) -> Tree:
    """The inverse of `trainable`: `params`, with the leaves that `trained` has put in."""
    return jax.tree.map(
        lambda old, new: old if new is None else new.astype(jnp.result_type(old)), params, trained
    )


def matrices_only(params: Tree) -> Tree:
    """A mask for the leaves with two or more axes: weights, but not biases or norm scales."""
    return jax.tree.map(lambda leaf: getattr(leaf, "ndim", 0) >= 2, params)


def masked_leaves(params: Tree, mask: Mask | None) -> Tree:
    """`params` with None in place of the leaves that `mask` leaves out.

    A mask is a tree of flags, a prefix of one, or a function from the parameters to either.
    """
    if mask is None:
        return params
    table = mask(params) if is_function(mask) else mask
    flags = entries_for(params, table, "The mask has no flag")
    leaves, structure = jax.tree.flatten(params)
    return structure.unflatten([x if flag else None for x, flag in zip(leaves, flags, strict=True)])
