"""Families of primitives, and where the operands of loops and routines lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

# Calls that only wrap a body, by the parameter that holds it.
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# A checkpoint is one too, but it must stay in a program whose memory it is there to save.
WRAPPERS = CALLS | {"remat2": "jaxpr", "closed_call": "call_jaxpr"}
ELEMENTWISE = frozenset({
    "abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh",
    "cbrt", "ceil", "clamp", "complex", "conj", "convert_element_type", "copy", "cos", "cosh",
    "digamma", "div", "eq", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt",
    "imag", "integer_pow", "is_finite", "le", "lgamma", "log", "log1p", "logistic", "lt", "max",
    "min", "mul", "name", "ne", "neg", "not", "one_minus_square", "or", "polynomial", "pow",
    "real", "reduce_precision", "rem", "round", "rsqrt", "select_n", "shift_left",
    "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sqrt", "square",
    "stop_gradient", "sub", "tan", "tanh", "xor",
})  # fmt: skip
LAPACK = frozenset({
    "cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "ormqr",
    "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve",
})  # fmt: skip
# Under `vmap`, runs would share a mutable array, or a call that has effects on the host.
UNMAPPABLE = frozenset({"new_ref", "empty_ref", "io_callback"})


class ScanParts(NamedTuple):
    """Where the three kinds of a scan's operands lie. Its outputs begin with the carry."""

    consts: slice
    carry: slice
    xs: slice
    carry_size: int

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "ScanParts":
        # The parameters that say this differ between versions of JAX. The ranks do not.
        def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

        body = eqn.params["jaxpr"].jaxpr
        carry_size = count_unstacked(eqn.outvars, body.outvars)
        first_x = count_unstacked(eqn.invars, body.invars)
        first_carry = first_x - carry_size
        return cls(
            slice(first_carry), slice(first_carry, first_x), slice(first_x, None), carry_size
        )


class WhileParts(NamedTuple):
    """Where the three kinds of a while loop's operands lie."""

    test_consts: slice
    body_consts: slice
    carry: slice

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "WhileParts":
        middle = eqn.params["cond_nconsts"]
        end = middle + eqn.params["body_nconsts"]
        return cls(slice(middle), slice(middle, end), slice(end, None))


def stack_shape(eqn: JaxprEqn) -> tuple[int, ...]:
    """The leading axes that all of a routine's operands share."""
    return tuple(max((atom.aval.shape for atom in eqn.invars), key=len)[:-2])
