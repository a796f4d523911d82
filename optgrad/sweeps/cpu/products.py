"""Matrix products in the form that XLA runs fastest, with as few copies as that form allows."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from optgrad.jaxprs import bind


def _free(rank: int, summed: Sequence[int], batch: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in (*summed, *batch)]


def _absorbing(eqn: JaxprEqn, makers: dict[Any, JaxprEqn], reader: JaxprEqn | None) -> JaxprEqn:
    sides = []
    for atom, summed, batch in zip(eqn.invars, *eqn.params["dimension_numbers"], strict=True):
        side: tuple[Any, ...] = atom, summed, batch
        if isinstance(atom, Var) and atom in makers:
            order = makers[atom].params["permutation"]
            free = [order[axis] for axis in _free(len(order), summed, batch)]
            if free == sorted(free):
                side = makers[atom].invars[0], *(tuple(order[a] for a in x) for x in side[1:])
        sides.append(side)
    outputs, (left, summed, batch) = eqn.outvars, sides[0]
    axes, middle = tuple(range(outputs[0].aval.ndim)), left.aval.ndim - len(summed)
    swapped = axes[: len(batch)] + axes[middle:] + axes[len(batch) : middle]
    if reader and tuple(reader.params["permutation"]) == swapped:
        sides, outputs = sides[::-1], reader.outvars
    inputs, *numbers = zip(*sides, strict=True)
    params = eqn.params | {"dimension_numbers": tuple(numbers)}
    return eqn.replace(invars=list(inputs), outvars=outputs, params=params)


def absorb_transposes(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations, with the transposes before and after each product made part of it.

    A weight's gradient is a product and then a transpose, and a layer under `vmap` can have one on
    either side.
    """
    transposes = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "transpose"]
    atoms = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    reads = collections.Counter(map(id, atoms))
    readers = {id(eqn.invars[0]): eqn for eqn in transposes if reads[id(eqn.invars[0])] == 1}
    makers: dict[Any, JaxprEqn] = {}
    equations, made = [], set()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            equations.append(_absorbing(eqn, makers, readers.get(id(eqn.outvars[0]))))
            made.update(equations[-1].outvars)
        elif eqn.primitive.name != "transpose":
            equations.append(eqn)
        elif eqn.outvars[0] not in made:
            equations.append(eqn)
            makers[eqn.outvars[0]] = eqn
    return equations


def _merged(array: jax.Array, *groups: Sequence[int]) -> jax.Array:
    """`array` with one axis for each group of its axes. An empty group gets none."""
    sizes = [math.prod(array.shape[axis] for axis in group) for group in groups if group]
    return lax.reshape(array, sizes, [axis for group in groups for axis in group])


def is_of_matrices(eqn: JaxprEqn) -> bool:
    """Whether neither side of a product is a vector, and there is something to sum."""
    return all(
        math.prod(atom.aval.shape[axis] for axis in group) > 1
        for atom, summed, batch in zip(eqn.invars, *eqn.params["dimension_numbers"], strict=True)
        for group in (summed, _free(atom.aval.ndim, summed, batch))
    )


def row_major(eqn: JaxprEqn, left: jax.Array, right: jax.Array) -> jax.Array:
    """A product of matrices whose left side is summed along its rows.

    XLA's fast kernels take only that form, though the right side may lie either way. The barriers
    stop XLA from folding a transpose back in.
    """
    (left_summed, summed), (left_batch, batch) = eqn.params["dimension_numbers"]
    left = _merged(left, left_batch, _free(left.ndim, left_summed, left_batch), left_summed)
    free, is_turned = _free(right.ndim, summed, batch), right.ndim - 1 in summed
    right = _merged(right, batch, *((free, summed) if is_turned else (summed, free)))
    lead = (0,) if batch else ()
    numbers = ((len(lead) + 1,), (len(lead) + is_turned,)), (lead, lead)
    (product,) = bind(eqn, [lax.optimization_barrier(left), right], dimension_numbers=numbers)
    return lax.optimization_barrier(product).reshape(eqn.outvars[0].aval.shape)
