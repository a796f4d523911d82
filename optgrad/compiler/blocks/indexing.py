"""Recognize `scores[arange(n), labels]`, in which each row picks from itself alone."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from optgrad.compiler.jaxprs.dependence import depends
from optgrad.compiler.jaxprs.editing import calling, without_dead_code
from optgrad.compiler.jaxprs.interpreter import bind, interpret


def _counted_axis(closed: ClosedJaxpr, index: Var, length: int) -> int | None:
    """The axis along which a constant index counts from 0 to `length`, if it does nothing else."""
    part = closed.jaxpr.replace(outvars=[index])
    if depends(part, part.invars):
        return None
    part = part.replace(invars=[], eqns=without_dead_code(part))
    (values,) = jax.jit(lambda consts: interpret(part, consts))(closed.consts)
    for axis, size in enumerate(values.shape[:-1]):
        if size == length and (np.moveaxis(np.asarray(values), axis, -1) == np.arange(size)).all():
            return axis
    return None


def _batched(closed: ClosedJaxpr, eqn: JaxprEqn, columns: list[Var]) -> JaxprEqn:
    """The gather, with each index that only counts turned into an axis that it is mapped over."""
    numbers, shape = eqn.params["dimension_numbers"], eqn.invars[0].aval.shape
    pairs: dict[int, int] = {}
    for column, axis in zip(columns, numbers.start_index_map, strict=True):
        is_single = axis in numbers.collapsed_slice_dims and isinstance(column, Var)
        counted = _counted_axis(closed, column, shape[axis]) if is_single else None
        if counted is not None and counted not in pairs.values():
            pairs[axis] = counted
    kept = [place for place, axis in enumerate(numbers.start_index_map) if axis not in pairs]
    if not pairs or not kept or numbers.operand_batching_dims:
        return eqn
    batched = lax.GatherDimensionNumbers(
        numbers.offset_dims,
        tuple(axis for axis in numbers.collapsed_slice_dims if axis not in pairs),
        tuple(numbers.start_index_map[place] for place in kept),
        tuple(sorted(pairs)),
        tuple(pairs[axis] for axis in sorted(pairs)),
    )
    changes = {"dimension_numbers": batched, "unique_indices": False, "indices_are_sorted": False}

    def gather(operand: jax.Array, indices: jax.Array) -> list[jax.Array]:
        remaining = jnp.concatenate([indices[..., place : place + 1] for place in kept], axis=-1)
        return bind(eqn, [operand, remaining], **changes)

    return calling(eqn, gather)


def with_batched_gathers(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same function, which has no calls in it, with such picks written as `vmap` would."""
    makers = {var: eqn for eqn in closed.jaxpr.eqns for var in eqn.outvars}

    def rewritten(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name != "gather" or not isinstance(indices := eqn.invars[1], Var):
            return eqn
        maker = makers.get(indices)
        if maker is None or maker.primitive.name != "concatenate":
            return eqn
        is_of_columns = all(x.aval.shape == (*indices.aval.shape[:-1], 1) for x in maker.invars)
        return _batched(closed, eqn, maker.invars) if is_of_columns else eqn

    eqns = list(map(rewritten, closed.jaxpr.eqns))
    is_changed = any(new is not old for new, old in zip(eqns, closed.jaxpr.eqns, strict=True))
    return ClosedJaxpr(closed.jaxpr.replace(eqns=eqns), closed.consts) if is_changed else closed
