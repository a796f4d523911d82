"""The Hessian's blocks between dense layers, as matrix products over the examples.

For Z = X·W, the gradient is Xᵀ·G, where G is the gradient by Z. Adding 1 to W[i, j] moves row n
of Z by X[n, i] in column j. Since rows do not interact, the effect on row n of any later X' and G'
is X[n, i] times the tangent (δX', δG') that an offset of 1 in all of column j gives. So one
directional derivative for each output unit j gives the rows of every input unit i at once:

    H[(i, j), (a, b)] = Σₙ X[n, i] · (X'[n, a]·δG'[n, b] + δX'[n, a]·G'[n, b])
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from optgrad import compiler
from optgrad.compiler import Target
from optgrad.second_order.hessian.separability import Layer

# The bracket above is formed for this many numbers at a time. That keeps it in a CPU's cache, and
# gives an accelerator products that are large enough to fill it.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**18, 2**26
# More bands skip more of a symmetric product, but thin ones multiply slowly.
_MAX_BANDS, _MIN_BAND = 6, 64


def with_offsets(
    traced: ClosedJaxpr, layers: list[Layer], held: list[jax.Array]
) -> Callable[..., Any]:
    """A function from (offsets, leaves) to the loss and each layer's X, with the examples last.

    Each layer's product uses its `held` leaf, so that derivatives by `leaves` see only other uses,
    and its result has the offset added, if that is not None.
    """
    places = {id(layer.eqn): place for place, layer in enumerate(layers)}

    def loss(offsets: list[Any], leaves: list[jax.Array]) -> Any:
        layer_inputs: list[Any] = [None] * len(layers)

        def rule(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
            if id(eqn) not in places:
                return compiler.bind(eqn, inputs)
            place = places[id(eqn)]
            layer, summed = layers[place], eqn.params["dimension_numbers"][0]
            x, w = inputs[1 - layer.side], held[layer.leaf]
            layer_inputs[place] = x.T if summed[1 - layer.side][0] else x
            w = w if layer.is_transposed else w.T
            z = jnp.matmul(w, layer_inputs[place], precision="highest")
            z = z if offsets[place] is None else z + offsets[place].reshape(z.shape)
            return [z if layer.example_axis else z.T]

        return compiler.interpret(traced.jaxpr, [*traced.consts, *leaves], rule)[0], layer_inputs

    return loss


def _block_size() -> int:
    return _CPU_BLOCK if Target.default().is_cpu else _ACCELERATOR_BLOCK


def _contract(
    x: jax.Array, pairs: list[tuple[jax.Array, jax.Array]], is_symmetric: bool
) -> jax.Array:
    """Σₙ x[i, n]·Σ u[a, n]·v[b, n] over the pairs (u, v), with axes (i, a, b).

    If it is symmetric in i and a, only the bands of i on and above the diagonal are computed.
    """
    (fan_in, examples), (height, width) = x.shape, map(len, pairs[0])
    # Fewer examples than rows would spend more on adding up the results than on making them.
    count = math.ceil(examples / max(_block_size() // (height * width), 2 * fan_in))
    # Outside a loop, XLA works out u and v again for every entry of their outer product.
    count = max(count, 2 if examples >= 2 * fan_in else 1)
    size = math.ceil(examples / count)
    x, pairs = jax.tree.map(
        lambda y: jnp.pad(y, ((0, 0), (0, count * size - examples))), (x, pairs)
    )
    band = max(_MIN_BAND, math.ceil(fan_in / _MAX_BANDS)) if is_symmetric else fan_in
    tops = range(0, fan_in, band)

    def product(x: jax.Array, parts: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
        if width == len(parts) == 1:
            # With one output, weighting the narrower side is less work.
            x, parts = x * parts[0][1], [(parts[0][0], jnp.ones_like(parts[0][1]))]
        outer: Any = sum(u[:, None] * v[None] for u, v in parts)
        # Left with three axes, it would be transposed first.
        flat = jnp.einsum("in,kn->ik", x, outer.reshape(-1, x.shape[1]), precision="highest")
        return flat.reshape(len(x), *outer.shape[:2])

    def block(k: Any) -> list[jax.Array]:
        xs, parts = jax.tree.map(
            lambda y: lax.dynamic_slice_in_dim(y, k * size, size, 1), (x, pairs)
        )
        return [product(xs[top : top + band], [(u[top:], v) for u, v in parts]) for top in tops]

    def add_block(k: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        return [total + part for total, part in zip(totals, block(k), strict=True)]

    zeros = [jnp.zeros(each.shape, each.dtype) for each in jax.eval_shape(lambda: block(0))]
    bands = lax.fori_loop(0, count, add_block, zeros)
    rows = [
        [
            *(bands[k][:, top - tops[k] :][:, :band].swapaxes(0, 1) for k in range(number)),
            bands[number],
        ]
        for number, top in enumerate(tops)
    ]
    return jnp.concatenate([jnp.concatenate(row, axis=1) for row in rows])


def add_blocks(
    hessian: jax.Array,
    loss: Callable[..., Any],
    layers: list[Layer],
    leaves: list[jax.Array],
    starts: list[int],
    first: int,
) -> jax.Array:
    """Write the blocks between the layer numbered `first` and each layer from it on."""
    own, later = layers[first], layers[first:]
    zeros = [
        jnp.zeros(
            (layer.eqn.outvars[0].aval.size // layer.examples, own.examples),
            leaves[layer.leaf].dtype,
        )
        for layer in later
    ]

    def inputs_and_gradients(offset: jax.Array) -> Any:
        def of_later(offsets: list[jax.Array]) -> Any:
            return loss([None] * first + offsets, leaves)

        gs, xs = jax.grad(of_later, has_aux=True)([offset, *zeros[1:]])
        return xs[first:], gs

    (xs, gs), derivative = jax.linearize(inputs_and_gradients, zeros[0])
    fan_in, fan_out = len(xs[0]), len(gs[0])

    def blocks_of_unit(j: jax.Array) -> list[jax.Array]:
        unit = jnp.broadcast_to((jnp.arange(fan_out) == j)[:, None], zeros[0].shape)
        dxs, dgs = derivative(unit.astype(zeros[0].dtype))
        blocks = []
        for layer, x, g, dx, dg in zip(later, xs, gs, dxs, dgs, strict=True):
            # A layer's own input does not depend on its output.
            pairs = [(x, dg)] if layer is own else [(x, dg), (dx, g)]
            block = _contract(xs[0], pairs, is_symmetric=layer is own)
            blocks.append(block.swapaxes(1, 2) if layer.is_transposed else block)
        return blocks

    # One unit is too little work for an accelerator, so it takes as many as a block has room for.
    bracket_size = own.examples * sum(leaves[layer.leaf].size for layer in later)
    fitting = 1 if Target.default().is_cpu else max(1, _block_size() // bracket_size)
    rounds = math.ceil(fan_out / fitting)
    at_once = math.ceil(fan_out / rounds)

    def write_units(k: jax.Array, hessian: jax.Array) -> jax.Array:
        # The last round steps back, so that it is as wide as the others.
        first_unit = jnp.minimum(k * at_once, fan_out - at_once)
        units, inputs = first_unit + np.arange(at_once)[:, None], np.arange(fan_in)
        blocks = jax.vmap(blocks_of_unit)(units[:, 0]) if at_once > 1 else blocks_of_unit(k)
        places = units * fan_in + inputs if own.is_transposed else inputs * fan_out + units
        rows = starts[own.leaf] + places.ravel()
        for layer, block in zip(later, blocks, strict=True):
            columns = slice(starts[layer.leaf], starts[layer.leaf + 1])
            hessian = hessian.at[rows, columns].set(
                block.reshape(len(rows), -1).astype(hessian.dtype),
                unique_indices=True,
                mode="promise_in_bounds",
            )
        return hessian

    return lax.fori_loop(0, rounds, write_units, hessian)
