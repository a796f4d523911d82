"""Run a traced function with every array stored transposed.

Models put the examples first and the features last. A CPU fills its vector lanes from the last
axis, so 10 classes or 8 channels waste most of them. With the axes reversed the examples fill the
lanes, and under `vmap` a first layer whose input all runs share becomes one wide matrix product
with nothing to rearrange.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from optgrad.jaxprs import CALLS, ELEMENTWISE, bind, equations, interpret

_LANES = 16
# Operations that need only their parameters renumbered: those that name axes, and those that
# have an entry for each axis.
_NAMES_AXES = {
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"), "axes"),
    **dict.fromkeys(("squeeze", "rev"), "dimensions"),
    "concatenate": "dimension",
    "split": "axis",
}
_PER_AXIS = {
    "slice": ("start_indices", "limit_indices", "strides"),
    "pad": ("padding_config",),
}


def flip(array: Any) -> Any:
    """`array` with its axes reversed."""
    return jnp.transpose(array) if getattr(array, "ndim", 0) > 1 else array


def pays_off(jaxpr: Jaxpr, examples: int, largest_weight: int) -> bool:
    """Whether reversal is faster: it is for plain matrix products, on enough examples.

    Enough is a vector of them, and no fewer than a quarter of the widest layer.
    Batched products, as in attention, and sliding windows want their leading axes to stay put.
    """
    return examples >= max(_LANES, math.sqrt(largest_weight) / 4) and not any(
        eqn.primitive.name.startswith(("conv_general", "reduce_window")) or _is_batched(eqn)
        for eqn in equations(jaxpr)
    )


def _is_batched(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "dot_general" and bool(eqn.params["dimension_numbers"][1][0])


def _mirror(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(rank - 1 - axis for axis in reversed(axes))


def _scan(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """A loop whose body is reversed. The axis that it runs along has to stay in front."""
    body = eqn.params["jaxpr"]
    shapes = [aval.update(shape=aval.shape[::-1]) for aval in body.in_avals]
    turned = jax.make_jaxpr(
        lambda *args: interpret_reversed(body.jaxpr, [*map(flip, body.consts), *args])
    )(*shapes)

    def moved(arrays: list[Any], slices: list[Any], *axes: int) -> list[Any]:
        pairs = zip(arrays, slices, strict=True)
        return [jnp.moveaxis(x, *axes) if jnp.ndim(x) > one.ndim else x for x, one in pairs]

    return moved(bind(eqn, moved(inputs, shapes, -1, 0), jaxpr=turned), body.out_avals, 0, -1)


def _reversed(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    rank = getattr(eqn.invars[0].aval, "ndim", 0) if inputs else 0
    if name in ELEMENTWISE:
        return bind(eqn, inputs)
    if name in CALLS:
        body = params[CALLS[name]]
        outputs = interpret_reversed(body.jaxpr, [*map(flip, body.consts), *inputs])
        # Left to fuse, a dropout mask would be finished and transposed again for every run.
        is_random = any(inner.primitive.name == "random_bits" for inner in equations(body.jaxpr))
        return lax.optimization_barrier(outputs) if is_random else outputs
    if name == "dot_general" and not _is_batched(eqn):
        summed = zip(params["dimension_numbers"][0], map(jnp.ndim, inputs), strict=True)
        left, right = (_mirror(*side) for side in summed)
        return bind(eqn, inputs[::-1], dimension_numbers=((right, left), ((), ())))
    if name == "scan":
        return _scan(eqn, inputs)
    if name in _NAMES_AXES:
        key = _NAMES_AXES[name]
        axes = params[key]
        mirrored = _mirror(axes, rank) if isinstance(axes, tuple) else rank - 1 - axes
        return bind(eqn, inputs, **{key: mirrored})
    if name in _PER_AXIS:
        return bind(eqn, inputs, **{k: params[k] and params[k][::-1] for k in _PER_AXIS[name]})
    if name in ("dynamic_slice", "dynamic_update_slice"):
        arrays, starts = inputs[: len(inputs) - rank], inputs[len(inputs) - rank :]
        sizes = {key: params[key][::-1] for key in params.keys() & {"slice_sizes"}}
        return bind(eqn, [*arrays, *starts[::-1]], **sizes)
    if name == "transpose":
        return [lax.transpose(inputs[0], _mirror(params["permutation"], rank))]
    if name == "broadcast_in_dim":
        kept = _mirror(params["broadcast_dimensions"], len(params["shape"]))
        return [lax.broadcast_in_dim(inputs[0], params["shape"][::-1], kept)]
    # Anything else sees its arrays the usual way round, which is always right.
    return [flip(output) for output in bind(eqn, [flip(each) for each in inputs])]


def interpret_reversed(jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
    """Like `interpret`, but the inputs and outputs have their axes reversed."""

    def rule(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        inputs = [
            flip(value) if isinstance(atom, Literal) else value
            for atom, value in zip(eqn.invars, inputs, strict=True)
        ]
        return _reversed(eqn, inputs)

    return interpret(jaxpr, inputs, rule)
