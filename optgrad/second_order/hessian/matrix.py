"""The exact Hessian of a function of any pytree, in bounded working memory.

Only one triangle of blocks is computed. The leaves are put in the order in which the function
uses them, so that a leaf's tangent is pushed only through what follows it, and pulled back no
further than itself. Dense layers whose examples do not interact take the shorter way of
`dense.py`. A loss with custom derivatives that could make any of this unsound gets every row in
full.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from optgrad import compiler
from optgrad.compiler import Phase, Rewriter, Target
from optgrad.second_order.hessian import custom_rules, dense
from optgrad.second_order.hessian.derivatives import (
    Mode,
    OfVector,
    at_full_precision,
    exact_mode,
    hessian_product,
)
from optgrad.second_order.hessian.flat import MAX_PARAMS, Flat
from optgrad.second_order.hessian.pieces import in_pieces
from optgrad.second_order.hessian.separability import separable_layers
from optgrad.transforms.leaves import Tree

# Rows are computed together while their footprint is below this: on a CPU, so that their live
# values stay in the cache.
_CPU_BYTES, _ACCELERATOR_BYTES = 2**23, 2**30
# A Hessian whose rows all fit in one part in so many of the budget is left to `jax.hessian`.
_SMALL_SHARE = 8
# Each group of leaves is a loop of its own to compile.
_MAX_GROUPS = 6

OfLeaves = Callable[[list[jax.Array]], jax.Array]


def _replaced(leaves: list[Any], positions: list[int], values: list[Any]) -> list[Any]:
    changes = dict(zip(positions, values, strict=True))
    return [changes.get(position, leaf) for position, leaf in enumerate(leaves)]


def _groups(jaxpr: Jaxpr, positions: list[int], size: int) -> list[list[int]]:
    """The leaves in order of first use, with small neighbours joined."""
    uses = (atom for eqn in jaxpr.eqns for atom in eqn.invars if not isinstance(atom, Literal))
    rank = {var: number for number, var in enumerate(dict.fromkeys([*uses, *jaxpr.invars]))}
    groups: list[list[int]] = []
    filled = math.inf
    for position in sorted(positions, key=lambda position: rank[jaxpr.invars[position]]):
        if filled >= size / _MAX_GROUPS:
            groups, filled = [*groups, []], 0
        groups[-1].append(position)
        filled += jaxpr.invars[position].aval.size
    return groups


def _rounds(product: Callable[..., Any], point: jax.Array, budget: int) -> tuple[int, int]:
    """How many rounds of how many rows cover a row for each entry of `point`, within budget."""
    footprint = compiler.footprint(jax.make_jaxpr(product)(point).jaxpr)
    count = math.ceil(point.size / max(1, budget // max(footprint, 1)))
    return count, math.ceil(point.size / count)


def _in_full(loss: OfVector, point: jax.Array, mode: Mode, budget: int) -> jax.Array:
    """The Jacobian of the gradient, with nothing assumed about it."""
    product = hessian_product(loss, point, mode)
    steps = compiler.equations(jax.make_jaxpr(product)(point).jaxpr)
    # A call out of JAX need not support `vmap`.
    can_batch = not any(step.primitive.name.endswith(("callback", "ffi_call")) for step in steps)
    count, width = _rounds(product, point, budget if can_batch else 0)
    products = lax.map(
        lambda number: product(jax.nn.one_hot(number, point.size, dtype=point.dtype)),
        jnp.arange(count * width),
        batch_size=width if can_batch else None,
    )[: point.size]
    return products if mode is Mode.REVERSE else products.T


def _add_rows(
    hessian: jax.Array, loss: OfLeaves, flat: Flat, own: list[int], others: list[int], budget: int
) -> jax.Array:
    """Add the rows of the leaves `own`, in their own columns and those of `others`."""
    starts, wanted, part = _starts(flat), own + others, Flat.of([flat.leaves[p] for p in own])

    def gradient(vector: jax.Array) -> Any:
        leaves = _replaced(flat.leaves, own, part.unravel(vector))
        return jax.grad(lambda xs: loss(_replaced(leaves, wanted, xs)))([leaves[p] for p in wanted])

    point = part.point
    _, derivative = jax.linearize(gradient, point)
    count, width = _rounds(derivative, point, budget)
    places = [jnp.arange(starts[p], starts[p + 1]) for p in own]
    # Padding points past the last row, where it is dropped.
    rows = jnp.concatenate([*places, jnp.full(count * width - part.size, flat.size)])

    def add(k: Any, hessian: jax.Array) -> jax.Array:
        numbers = k * width + jnp.arange(width)
        blocks = jax.vmap(derivative)(jax.nn.one_hot(numbers, part.size, dtype=point.dtype))
        for p, block in zip(wanted, blocks, strict=True):
            values = block.reshape(width, -1).astype(hessian.dtype)
            hessian = hessian.at[rows[numbers], starts[p] : starts[p + 1]].add(values, mode="drop")
        return hessian

    return lax.fori_loop(0, count, add, hessian)


def _starts(flat: Flat) -> list[int]:
    return [0, *itertools.accumulate(leaf.size for leaf in flat.leaves)]


def _mirrored(hessian: jax.Array, flat: Flat, groups: list[list[int]]) -> jax.Array:
    """Copy each group's blocks with later groups across the diagonal."""
    spans = [slice(*ends) for ends in itertools.pairwise(_starts(flat))]
    blocks = [
        (spans[q], spans[p], hessian[spans[p], spans[q]].T)
        for earlier, later in itertools.combinations(groups, 2)
        for p, q in itertools.product(earlier, later)
    ]
    for rows, columns, block in blocks:
        hessian = lax.dynamic_update_slice(hessian, block, (rows.start, columns.start))
    return hessian


def _trace(loss: OfLeaves, flat: Flat) -> ClosedJaxpr:
    """The loss as one flat list of operations, which is what the analyses can read."""
    change = functools.partial(Rewriter(Target.default()).rewrite, phase=Phase.FORWARD)

    def opened(leaves: list[jax.Array]) -> jax.Array:
        return compiler.replayed(lambda: loss(leaves), change=change, rule=compiler.opening_jits)

    return jax.make_jaxpr(opened)(flat.leaves)


def _replay(traced: ClosedJaxpr, leaves: list[jax.Array]) -> jax.Array:
    return compiler.interpret(traced.jaxpr, [*traced.consts, *leaves])[0]


def of_leaves(loss: OfLeaves, flat: Flat, mode: Mode, *, symmetrize: bool = False) -> jax.Array:
    """The Hessian of a function of `flat`'s leaves.

    Args:
        mode: How the loss lets its gradient be differentiated.
        symmetrize: Whether to return the symmetric part, where the matrix may have another.
    """
    budget = _CPU_BYTES if Target.default().is_cpu else _ACCELERATOR_BYTES
    traced = _trace(loss, flat)
    is_small = flat.size * compiler.footprint(traced.jaxpr) <= budget // _SMALL_SHARE
    if mode is Mode.FORWARD and is_small:
        matrix = jax.hessian(flat.on_vector(loss))(flat.point)
    elif mode is Mode.FORWARD and custom_rules.are_regular(traced):
        return _by_blocks(traced, flat, budget)
    else:
        matrix = _in_full(flat.on_vector(loss), flat.point, mode, budget)
    return matrix / 2 + matrix.T / 2 if symmetrize else matrix


def _by_blocks(traced: ClosedJaxpr, flat: Flat, budget: int) -> jax.Array:
    """The Hessian from one triangle of its blocks, for a loss whose derivatives are regular."""
    if found := in_pieces(traced, flat.leaves):
        loss_of_pieces, pieces = found
        flat = Flat.of(pieces)
        traced = _trace(loss_of_pieces, flat)
    loss, layers = functools.partial(_replay, traced), separable_layers(traced.jaxpr)
    weights = [layer.leaf for layer in layers]
    rest = [p for p, leaf in enumerate(flat.leaves) if leaf.size and p not in weights]
    groups = _groups(traced.jaxpr, rest, flat.size)
    hessian = jnp.zeros((flat.size, flat.size), flat.dtype)
    offset_loss = dense.with_offsets(traced, layers, flat.leaves)
    for first in range(len(layers)):
        hessian = dense.add_blocks(hessian, offset_loss, layers, flat.leaves, _starts(flat), first)

    def penalty(leaves: list[jax.Array]) -> Any:
        return offset_loss([None] * len(layers), leaves)[0]

    for place, weight in enumerate(weights):
        if _is_used(penalty, flat, weight):
            hessian = _add_rows(hessian, penalty, flat, [weight], weights[place + 1 :], budget)
    for place, group in enumerate(groups):
        later = [*itertools.chain(*groups[place + 1 :]), *weights]
        hessian = _add_rows(hessian, loss, flat, group, later, budget)
    return _mirrored(hessian, flat, [*groups, *([weight] for weight in weights)])


def _is_used(loss: OfLeaves, flat: Flat, position: int) -> bool:
    jaxpr = jax.make_jaxpr(lambda x: loss(_replaced(flat.leaves, [position], [x])))(
        flat.leaves[position]
    ).jaxpr
    return compiler.depends(jaxpr, jaxpr.invars)


def hessian(fn: Callable[..., Any], *, max_params: int = MAX_PARAMS) -> Callable[..., jax.Array]:
    """A function from (params, *args) to the P×P Hessian of `fn(params, *args)` by the parameters.

    Rows and columns are in the order of `ravel_pytree`, without any integer leaves. It equals
    `jax.hessian` to rounding, uses full precision on accelerators too, and works under `jit` and
    `vmap`. A loss that has only reverse-mode derivatives gets `jax.jacrev(jax.grad(fn))`. Wrap it
    in `jax.jit` to call it more than once.

    Args:
        fn: Returns a real scalar.
        max_params: A larger P is refused before anything is allocated.

    Examples:
        >>> hessian(lambda p: p["x"] ** 2 * p["y"])({"x": 3.0, "y": 1.0}).tolist()
        [[2.0, 6.0], [6.0, 0.0]]
    """

    def at(params: Tree, *args: Any) -> jax.Array:
        flat = Flat.of(params)
        flat.check_dense(max_params)
        loss = flat.function(fn, *args)

        def matrix(leaves: list[jax.Array]) -> jax.Array:
            here = flat._replace(leaves=leaves)
            return of_leaves(loss, here, exact_mode(here.on_vector(loss), here.point))

        return at_full_precision(matrix, flat.leaves)

    return at
