"""Tell a variable that the loss ignores from one whose effect has been rounded away.

At y = 30, both 0·y and exp(−y²) have a slope and a curvature of exactly 0. The first is at a
minimum and the second on a plateau, and no nearby value can tell them apart. The formula can.
"""

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxprs_in_params

from optgrad import compiler
from optgrad.second_order.hessian.derivatives import OfVector

# Functions that come so near to 0, 1 or −1 that they round to it.
_SATURATING = {"exp", "exp2", "expm1", "logistic", "tanh", "erf", "erfc"}
# Their results are moved toward ½ by this share of the way, which even 16 bits can show.
_PULL = 2**-6


def _pulled(eqn: JaxprEqn) -> JaxprEqn:
    def unsaturated(operand: jax.Array) -> jax.Array:
        (result,) = compiler.bind(eqn, [operand])
        return result + _PULL * (0.5 - result)

    return compiler.calling(eqn, unsaturated)


def unsaturated_gradient(loss: OfVector, position: jax.Array) -> jax.Array:
    """The gradient if no function in it could reach its limit. Zeros if none has a limit."""
    traced = jax.make_jaxpr(jax.grad(loss))(position)
    equations = list(compiler.equations(traced.jaxpr))
    saturating = {id(eqn) for eqn in equations if eqn.primitive.name in _SATURATING}
    # A loop may be waiting for one of them to reach its limit, and would then never end.
    for loop in (eqn for eqn in equations if eqn.primitive.name == "while"):
        for body in jaxprs_in_params(loop.params):
            saturating -= set(map(id, compiler.equations(body)))
    if not saturating:
        return jnp.zeros_like(position)
    edited = compiler.edited(
        traced.jaxpr,
        lambda jaxpr: [_pulled(eqn) if id(eqn) in saturating else eqn for eqn in jaxpr.eqns],
    )
    return compiler.interpret(edited, [*traced.consts, position])[0]
