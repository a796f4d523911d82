"""Keep parameters that no gradient can reach away from the optimizer, which would decay them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from optgrad.compiler import are_among, computed_from
from optgrad.transforms.leaves import Tree, is_float


class _StateWithBuffers(NamedTuple):
    state: Tree
    buffers: list[Any]


class Buffers(NamedTuple):
    """Which leaves of a model's parameters are buffers. They travel with its state."""

    structure: Any
    is_buffer: list[bool]

    def set_aside(self, params: Tree, state: Tree) -> tuple[Tree, Tree]:
        """The parameters with None for each buffer, and the state with the buffers added."""
        if not any(self.is_buffer):
            return params, state
        pairs = list(zip(jax.tree.leaves(params), self.is_buffer, strict=True))
        trained = self.structure.unflatten([None if held else leaf for leaf, held in pairs])
        return trained, _StateWithBuffers(state, [leaf for leaf, held in pairs if held])

    def put_back(self, params: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Undo `set_aside`."""
        if not any(self.is_buffer):
            return params, state
        trained, buffers = iter(jax.tree.leaves(params)), iter(state.buffers)
        leaves = [next(buffers if held else trained) for held in self.is_buffer]
        return self.structure.unflatten(leaves), state.state


def find_buffers(
    loss: Callable[[Tree, Tree, jax.Array], tuple[Any, Tree]],
    params: Tree,
    state: Tree,
    has_penalty: bool,
) -> Buffers:
    """Find the floating-point parameters whose gradient is zero whatever the weights and data.

    Args:
        loss: From (params, state, key) to the training loss, without any penalty, and new state.
        params: The shapes of the parameters.
        state: The shapes of the state.
        has_penalty: Whether a penalty may train parameters that `loss` does not read at all.
    """
    shapes, structure = jax.tree.flatten(params)
    floats = [i for i, leaf in enumerate(shapes) if is_float(leaf)]

    def backward(cotangent: jax.Array, leaves: list[Any], state: Tree) -> Any:
        def forward(weights: dict[int, Any]) -> Any:
            whole = [weights.get(i, leaf) for i, leaf in enumerate(leaves)]
            return loss(structure.unflatten(whole), state, jax.random.key(0))

        value, pullback, new_state = jax.vjp(forward, {i: leaves[i] for i in floats}, has_aux=True)
        return pullback(cotangent.astype(value.dtype)), value, new_state

    jaxpr = jax.make_jaxpr(backward)(jax.ShapeDtypeStruct((), jnp.float32), shapes, state).jaxpr
    cotangent, gradients = jaxpr.invars[0], jaxpr.outvars[: len(floats)]
    # A gradient is linear in the loss's cotangent, so one that is not computed from it is zero.
    is_reached = are_among(gradients, computed_from(jaxpr, [cotangent]))
    buffers = {i for i, reached in zip(floats, is_reached, strict=True) if not reached}
    if buffers and has_penalty:
        is_forward_output = [i >= len(floats) for i in range(len(jaxpr.outvars))]
        _, (_, *is_read) = dce_jaxpr(jaxpr, is_forward_output)
        buffers = {i for i in buffers if is_read[i]}
    return Buffers(structure, [i in buffers for i in range(len(shapes))])
