"""Keep the arithmetic before a large reduction out of the library that XLA hands it to.

That library is quick at the reduction, and slow at the arithmetic.
"""

from collections.abc import Callable
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn

from optgrad.compiler.jaxprs.interpreter import bind

# From this many entries on, XLA uses the library.
_LIBRARY_SIZE = 4096


def behind_a_barrier(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """A reduction whose operand is computed first, in place of a large one."""
    is_reduction = eqn.primitive.name in ("reduce_sum", "reduce_max")
    if not is_reduction or eqn.invars[0].aval.size < _LIBRARY_SIZE:
        return None
    return lambda array: bind(eqn, [lax.optimization_barrier(array)])
