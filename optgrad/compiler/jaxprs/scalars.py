"""Work out a traced function's arithmetic on known scalars, as Python would have.

Given a plain number, code such as `1 - b2` or `n * n % 7` runs in Python, in double precision and
without overflow. Given a tracer, it becomes equations in 32 bits. Doing those equations on the host
restores Python's results, for a whole column of values at once.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from numpy.typing import NDArray

from optgrad.compiler.jaxprs.interpreter import call

_LARGEST_EXACT_INTEGER = 2**53
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rem": np.fmod,
    "pow": np.power,
    "square": np.square,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "sqrt": np.sqrt,
    "copy": np.asarray,
    "floor": np.floor,
    "ceil": np.ceil,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "convert_element_type": np.asarray,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}
# What Python's operators and `round` become on a tracer. Anything else is a call of JAX's, which
# would have rounded a plain number to 32 bits too.
_OPERATORS = frozenset({
    "abs", "add", "convert_element_type", "div", "eq", "ge", "gt", "integer_pow", "le", "lt", "mul",
    "ne", "neg", "pow", "sub",
})  # fmt: skip
_JITTED_OPERATORS = frozenset({"floor_divide", "remainder", "round"})
_LOGIC: dict[str, Callable[..., Any]] = {
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """A scalar of any real type, held in float64: one value, or a column of alternatives."""

    values: NDArray[np.float64]


class _CannotFoldError(Exception):
    """An equation is not arithmetic that the host can do exactly."""


def is_real(dtype: Any) -> bool:
    return any(
        jax.dtypes.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)
    )


def _is_real_scalar(aval: Any) -> bool:
    return aval.shape == () and is_real(aval.dtype)


def known(value: Any) -> Any:
    """A literal or constant as a `Known` if it is a real scalar. Anything else stays as it is."""
    if isinstance(value, bool | int | float):
        return Known(np.asarray(value, np.float64))
    if not (hasattr(value, "dtype") and _is_real_scalar(value)):
        return value
    # JAX has rounded some literals to float32. Their shortest digits are what the code said.
    is_rounded = value.dtype == np.float32
    return Known(np.asarray(str(np.float32(value)) if is_rounded else value).astype(np.float64))


def rounded(values: NDArray[np.float64], dtype: Any) -> NDArray[np.float64]:
    """The values as a type holds them, with NaN for whole numbers that it has no room for."""
    with np.errstate(all="ignore"):
        if jnp.issubdtype(dtype, jnp.integer):
            limits = jnp.iinfo(dtype)
            return np.where((values >= limits.min) & (values <= limits.max), values, np.nan)
        return values.astype(dtype).astype(np.float64)


def _operation(eqn: JaxprEqn) -> Callable[..., Any] | None:
    name, params = eqn.primitive.name, eqn.params
    if name == "integer_pow":
        return lambda x: np.power(x, params["y"])
    if name == "round":
        is_to_even = params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
        return np.rint if is_to_even else lambda x: np.trunc(x + np.copysign(0.5, x))
    is_logic = name in _LOGIC and eqn.outvars[0].aval.dtype == bool
    return _LOGIC[name] if is_logic else _ARITHMETIC.get(name)


def _fold(eqn: JaxprEqn, inputs: list[Any], as_python: bool) -> list[Known]:
    inputs = list(map(known, inputs))
    if not all(isinstance(x, Known) for x in inputs):
        raise _CannotFoldError
    if not all(_is_real_scalar(var.aval) for var in eqn.outvars):
        raise _CannotFoldError
    if eqn.primitive.name == "jit":
        rule = functools.partial(_fold, as_python=as_python)
        return list(map(known, call(eqn.params["jaxpr"], inputs, rule)))
    if (operation := _operation(eqn)) is None:
        raise _CannotFoldError
    output = eqn.outvars[0].aval
    # Only weakly typed values stand for Python's numbers. The others are rounded in any case.
    operands = [
        x.values if as_python and atom.aval.weak_type else rounded(x.values, atom.aval.dtype)
        for x, atom in zip(inputs, eqn.invars, strict=True)
    ]
    with np.errstate(all="ignore"):
        result = np.asarray(operation(*operands), np.float64)
    if jnp.issubdtype(output.dtype, jnp.integer):
        result = np.trunc(result)
        held = result if output.weak_type else rounded(result, output.dtype)
        if as_python and not (abs(held) < _LARGEST_EXACT_INTEGER).all():
            raise _CannotFoldError
    is_exact = as_python and output.weak_type and output.dtype != bool
    return [Known(result if is_exact else rounded(result, output.dtype))]


def fold(eqn: JaxprEqn, inputs: list[Any], as_python: bool = True) -> list[Known] | None:
    """The equation's results, or None unless it is arithmetic on known scalars.

    Without `as_python`, every result is rounded to its type, as on a device.
    """
    is_operator = eqn.primitive.name in _OPERATORS or eqn.params.get("name") in _JITTED_OPERATORS
    try:
        return _fold(eqn, inputs, as_python and is_operator) if inputs and not eqn.effects else None
    except _CannotFoldError:
        return None


def hoisted(
    closed: ClosedJaxpr, columns: Sequence[NDArray[Any]]
) -> tuple[ClosedJaxpr, list[NDArray[Any]]]:
    """Move the arithmetic on a function's leading scalar arguments to the host.

    Args:
        columns: The alternative values of each of those arguments.

    Returns:
        A function that takes the results of the arithmetic in their place, and a column of each.
    """
    jaxpr, count = closed.jaxpr, len(columns)
    values = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    derived = {
        var: Known(column.astype(np.float64))
        for var, column in zip(jaxpr.invars, columns, strict=False)
    }
    values |= derived
    remaining = []
    for eqn in jaxpr.eqns:
        inputs = [
            atom.val if isinstance(atom, Literal) else values.get(atom) for atom in eqn.invars
        ]
        results = fold(eqn, inputs) or []
        # NaN may stand for an integer that overflows, which only the device does as JAX would.
        results = [] if any(np.isnan(x.values).any() for x in results) else results
        values |= zip(eqn.outvars, results, strict=False)
        if any(result.values.ndim for result in results):
            derived |= zip(eqn.outvars, results, strict=True)
        else:
            remaining.append(eqn)
    read = {id(atom) for eqn in remaining for atom in eqn.invars} | set(map(id, jaxpr.outvars))
    used = [var for var in derived if id(var) in read]
    shorter = jaxpr.replace(invars=[*used, *jaxpr.invars[count:]], eqns=remaining)
    arrays = [rounded(derived[var].values, var.aval.dtype).astype(var.aval.dtype) for var in used]
    return ClosedJaxpr(shorter, closed.consts), arrays
