"""Make the transposes before and after a matrix product part of it.

A weight's gradient is a product and then a transpose, and a layer under `vmap` can have one on
either side. Each would be a copy.
"""

import collections
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from optgrad.compiler.jaxprs.parameters import has_known_parameters
from optgrad.compiler.passes.products import free_axes


class _Operand(NamedTuple):
    """One side of a product, with its summed axes and those that it shares with the other side."""

    atom: Any
    summed: tuple[int, ...]
    batch: tuple[int, ...]


def _before_its_transpose(operand: _Operand, makers: dict[Var, JaxprEqn]) -> _Operand:
    """The operand as it was before a transpose, if the product then comes out the same."""
    if not (isinstance(operand.atom, Var) and operand.atom in makers):
        return operand
    transpose = makers[operand.atom]
    order = transpose.params["permutation"]
    free = [order[axis] for axis in free_axes(len(order), operand.summed, operand.batch)]
    if free != sorted(free):
        return operand
    summed, batch = (tuple(order[a] for a in axes) for axes in (operand.summed, operand.batch))
    return _Operand(transpose.invars[0], summed, batch)


def _absorbing(eqn: JaxprEqn, makers: dict[Var, JaxprEqn], reader: JaxprEqn | None) -> JaxprEqn:
    """The product, given the transposes by their results, and the one that alone reads it."""
    given = list(map(_Operand, eqn.invars, *eqn.params["dimension_numbers"]))
    left, right = (_before_its_transpose(operand, makers) for operand in given)
    # The result has the shared axes, then the left side's own, and then the right side's.
    axes, outputs = tuple(range(eqn.outvars[0].aval.ndim)), eqn.outvars
    left_start, right_start = len(left.batch), left.atom.aval.ndim - len(left.summed)
    swapped = axes[:left_start] + axes[right_start:] + axes[left_start:right_start]
    if reader and tuple(reader.params["permutation"]) == swapped:
        left, right, outputs = right, left, reader.outvars
    elif left is given[0] and right is given[1]:
        return eqn
    numbers = (left.summed, right.summed), (left.batch, right.batch)
    params = eqn.params | {"dimension_numbers": numbers}
    return eqn.replace(invars=[left.atom, right.atom], outvars=outputs, params=params)


def _is_known(eqn: JaxprEqn, name: str) -> bool:
    return eqn.primitive.name == name and has_known_parameters(eqn)


def absorb_transposes(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations, with the transposes around each product made part of it."""
    transposes = [eqn for eqn in jaxpr.eqns if _is_known(eqn, "transpose")]
    atoms = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    reads = collections.Counter(map(id, atoms))
    readers = {id(eqn.invars[0]): eqn for eqn in transposes if reads[id(eqn.invars[0])] == 1}
    makers: dict[Var, JaxprEqn] = {}
    kept, products = [], set()
    for eqn in jaxpr.eqns:
        if _is_known(eqn, "dot_general"):
            kept.append(_absorbing(eqn, makers, readers.get(id(eqn.outvars[0]))))
            products.update(kept[-1].outvars)
        elif not _is_known(eqn, "transpose"):
            kept.append(eqn)
        elif eqn.outvars[0] not in products:
            kept.append(eqn)
            makers[eqn.outvars[0]] = eqn
    return kept
