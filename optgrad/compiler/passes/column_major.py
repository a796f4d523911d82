"""Run a traced function with every array stored transposed.

Models put the examples first and the features last. A CPU fills its vector lanes from the last
axis, so 10 classes or 8 channels waste most of them. With the axes reversed the examples fill the
lanes, and under `vmap` a first layer whose input all runs share becomes one wide matrix product
with nothing to rearrange.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from optgrad.compiler.jaxprs.families import CALLS, ELEMENTWISE
from optgrad.compiler.jaxprs.interpreter import bind, equations, interpret
from optgrad.compiler.jaxprs.parameters import has_known_parameters

# How many float32 numbers the widest vector holds.
_LANES = 16
# To be read with its axes reversed, data is copied by each worker. More than this is left as it is.
_MAX_COPIED_BYTES = 2**26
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


def _flip(array: Any) -> Any:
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
    if eqn.primitive.name != "dot_general":
        return False
    _, (shared_axes, _) = eqn.params["dimension_numbers"]
    return bool(shared_axes)


def _mirror(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(rank - 1 - axis for axis in reversed(axes))


def _scan(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """A loop whose body is reversed. The axis that it runs along has to stay in front."""
    body = eqn.params["jaxpr"]
    shapes = [aval.update(shape=aval.shape[::-1]) for aval in body.in_avals]
    turned = jax.make_jaxpr(
        lambda *args: _interpret_reversed(body.jaxpr, [*map(_flip, body.consts), *args])
    )(*shapes)

    def moved(arrays: list[Any], slices: list[Any], *axes: int) -> list[Any]:
        pairs = zip(arrays, slices, strict=True)
        return [jnp.moveaxis(x, *axes) if jnp.ndim(x) > one.ndim else x for x, one in pairs]

    return moved(bind(eqn, moved(inputs, shapes, -1, 0), jaxpr=turned), body.out_avals, 0, -1)


def _the_usual_way(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """Let the equation see its arrays the usual way round, which is always right."""
    return [_flip(output) for output in bind(eqn, [_flip(each) for each in inputs])]


def _reversed(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    rank = getattr(eqn.invars[0].aval, "ndim", 0) if inputs else 0
    if name not in CALLS and not has_known_parameters(eqn):
        return _the_usual_way(eqn, inputs)
    if name in ELEMENTWISE:
        return bind(eqn, inputs)
    if name in CALLS:
        body = params[CALLS[name]]
        outputs = _interpret_reversed(body.jaxpr, [*map(_flip, body.consts), *inputs])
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
    return _the_usual_way(eqn, inputs)


def _interpret_reversed(jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
    """Like `interpret`, but the inputs and outputs have their axes reversed."""

    def rule(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        inputs = [
            _flip(value) if isinstance(atom, Literal) else value
            for atom, value in zip(eqn.invars, inputs, strict=True)
        ]
        return _reversed(eqn, inputs)

    return interpret(jaxpr, inputs, rule)


@dataclasses.dataclass(frozen=True)
class Storage:
    """How a program keeps its arrays between steps. Its users need not know which way that is."""

    is_column_major: bool = False

    def axes(self, rank: int) -> range:
        """The stored order of an array's axes. Applied twice, it gives the usual order back."""
        return range(rank)[::-1] if self.is_column_major else range(rank)

    def converted(self, tree: Any) -> Any:
        """Usual arrays as they are stored, or stored ones as usual."""
        return jax.tree.map(_flip, tree) if self.is_column_major else tree

    def interpret(self, jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
        """Evaluate a jaxpr from stored arrays to stored arrays."""
        return (_interpret_reversed if self.is_column_major else interpret)(jaxpr, inputs)

    def for_reading(self, data_bytes: int) -> "Storage":
        """The storage for a program that reads so much data whole."""
        return self if data_bytes <= _MAX_COPIED_BYTES else Storage()
