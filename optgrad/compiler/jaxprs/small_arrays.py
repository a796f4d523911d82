"""Small arrays whose entries are known scalars.

`jnp.array([x, y])` is a constant if x and y are plain numbers, and equations if they are tracers.
Seen entry by entry, the two are the same.
"""

import dataclasses
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
from numpy.typing import NDArray

from optgrad.compiler.jaxprs.scalars import Known, is_real, known, rounded

_MAX_ENTRIES = 32


@dataclasses.dataclass(frozen=True, eq=False)
class KnownArray:
    entries: NDArray[Any]


def _is_small(array: Any) -> bool:
    return hasattr(array, "dtype") and is_real(array.dtype) and 0 < array.size <= _MAX_ENTRIES


def entries_of(value: Any) -> NDArray[Any] | None:
    """The `Known` entries of a scalar or a small array, or None if it is neither or not known."""
    value = known(value)
    if isinstance(value, Known | KnownArray):
        return np.array(value, object) if isinstance(value, Known) else value.entries
    if not _is_small(value):
        return None
    return np.array([known(x) for x in np.asarray(value).ravel()], object).reshape(value.shape)


def assemble(eqn: JaxprEqn, inputs: list[Any]) -> list[KnownArray] | None:
    """The equation's result, or None unless it only puts known entries into a small array."""
    name, params = eqn.primitive.name, eqn.params
    kinds = ("broadcast_in_dim", "concatenate", "stack", "convert_element_type", "copy")
    if name not in kinds or not _is_small(result := eqn.outvars[0].aval) or not result.shape:
        return None
    operands = [x for x in map(entries_of, inputs) if x is not None]
    if len(operands) < len(inputs):
        return None
    if name == "broadcast_in_dim":
        new_axes = set(range(result.ndim)) - set(params["broadcast_dimensions"])
        entries = np.broadcast_to(np.expand_dims(operands[0], sorted(new_axes)), result.shape)
    elif name == "concatenate":
        entries = np.concatenate(operands, params["dimension"])
    elif name == "stack":
        entries = np.stack(operands, params["axis"])
    else:
        before = eqn.invars[0].aval.dtype
        with np.errstate(invalid="ignore"):
            cast = [rounded(x.values, before).astype(result.dtype) for x in operands[0].flat]
        entries = np.array([Known(x.astype(np.float64)) for x in cast], object).reshape(
            result.shape
        )
    return [KnownArray(entries)]
