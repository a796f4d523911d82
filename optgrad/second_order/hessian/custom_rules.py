"""Tell whether the custom derivatives in a loss leave the Hessian's shortcuts sound.

The shortcuts rest on two things: the Hessian is symmetric, and derivatives flow only where values
do. A custom derivative can break both, since its rule need have nothing to do with its function.
So the rules themselves are read here. A rule that is not understood rules the shortcuts out.
"""

from collections.abc import Callable, Collection, Hashable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from optgrad import compiler
from optgrad.transforms.leaves import is_float

# The folders of JAX's mathematical functions, whose rules are their true derivatives. Rules that
# JAX defines elsewhere, as for `defjvps` or `custom_root`, only wrap a user's code.
_LIBRARIES = {"lax", "nn", "numpy", "ops", "scipy"}
# Calls that hold their derivative as a Python function, which there is no equation to read for.
_OPAQUE = {"custom_vjp_call", "call_hi_primitive", "linear_call", "custom_transpose_call"}


def _dependents(jaxpr: Jaxpr, sources: Collection[Any]) -> Iterator[tuple[JaxprEqn, list[int]]]:
    """The equations that depend on the sources, each with the positions of the operands that do."""
    reached = compiler.computed_from(jaxpr, sources)
    for eqn in jaxpr.eqns:
        is_live = compiler.are_among(eqn.invars, reached)
        if any(is_live):
            yield eqn, [position for position, live in enumerate(is_live) if live]


def _is_jaxs_own(eqn: JaxprEqn) -> bool:
    source = Path(eqn.params["jvp_jaxpr_fun"].debug_info.func_filename or "")
    return source.is_relative_to(Path(jax.__file__).parent) and source.parent.name in _LIBRARIES


def _opening_calls(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """A rule for `interpret` that replaces each call by its body."""
    if eqn.primitive.name not in compiler.CALLS:
        return compiler.bind(eqn, inputs)
    body = eqn.params[compiler.CALLS[eqn.primitive.name]]
    return compiler.interpret(body.jaxpr, [*body.consts, *inputs], _opening_calls)


def _traced_values(function: Callable[..., Any], avals: list[Any]) -> Jaxpr:
    """The equations that the results of `function` need, with every call opened."""

    def opened(*inputs: Any) -> Any:
        return compiler.replayed(lambda: function(*inputs), rule=_opening_calls)

    jaxpr = jax.make_jaxpr(opened)(*avals).jaxpr
    return jaxpr.replace(eqns=compiler.without_dead_code(jaxpr))


def _is_elementwise_rule(eqn: JaxprEqn, position: int) -> bool:
    """Whether the call acts like some elementwise function of that operand, to second order."""

    def call(x: jax.Array, operands: tuple[Any, ...]) -> list[jax.Array]:
        return compiler.bind(eqn, [*operands[:position], x, *operands[position + 1 :]])

    def rule(x: jax.Array, tangent: jax.Array, operands: tuple[Any, ...]) -> Any:
        return jax.jvp(lambda x: call(x, operands), [x], [tangent])

    def slope(x: jax.Array, tangent: jax.Array, *operands: Any) -> Any:
        return rule(x, tangent, operands)[1]

    def rule_derivative(x: jax.Array, tangent: jax.Array, *operands: Any) -> Any:
        return jax.jvp(lambda x: rule(x, tangent, operands), [x], [tangent])[1]

    avals = [atom.aval for atom in (eqn.invars[position], eqn.invars[position], *eqn.invars)]
    first = _traced_values(slope, avals)
    # The rule also returns the function's value, and second derivatives go through that value.
    # Unless it has the rule's own slope, as when the rule calls the function, symmetry is lost.
    through_value = _traced_values(lambda *xs: rule_derivative(*xs)[0], avals)
    second = _traced_values(lambda *xs: rule_derivative(*xs)[1], avals)
    is_consistent = _identity(first) == _identity(through_value)
    return is_consistent and _is_elementwise(first) and _is_elementwise(second)


def _is_elementwise(jaxpr: Jaxpr) -> bool:
    """Whether each entry of the results reads only that entry of the first two arguments."""
    sources = jaxpr.invars[:2]
    unmoved = tuple(range(sources[0].aval.ndim))
    # Under `vmap` a rule may move its axes about, and then back.
    axis_orders = dict.fromkeys(map(id, sources), unmoved)
    for eqn, live in _dependents(jaxpr, sources):
        order, *others = {axis_orders[id(eqn.invars[position])] for position in live}
        if eqn.primitive.name == "transpose":
            order = tuple(order[axis] for axis in eqn.params["permutation"])
        elif others or eqn.primitive.name not in compiler.ELEMENTWISE:
            return False
        axis_orders[id(eqn.outvars[0])] = order
    return all(axis_orders.get(id(result), unmoved) == unmoved for result in jaxpr.outvars)


def _identity(jaxpr: Jaxpr) -> Hashable:
    # Fingerprints leave out the values of constants, so a jaxpr that has some equals no other.
    return object() if jaxpr.constvars else compiler.fingerprint(jaxpr)


def _has_safe_rules(jaxpr: Jaxpr) -> bool:
    for eqn, live in _dependents(jaxpr, jaxpr.invars):
        if eqn.primitive.name in _OPAQUE:
            return False
        if eqn.primitive.name != "custom_jvp_call":
            if not all(map(_has_safe_rules, jaxprs_in_params(eqn.params))):
                return False
        elif not _is_jaxs_own(eqn):
            real = [k for k in live if is_float(eqn.invars[k].aval)]
            if len(real) > 1 or not all(_is_elementwise_rule(eqn, k) for k in real):
                return False
    return True


def are_regular(traced: ClosedJaxpr) -> bool:
    """Whether every custom derivative that the arguments reach is of one of two safe kinds.

    These are JAX's own true derivatives, and elementwise rules of one real operand, as for ReLU.
    """
    return compiler.is_replayable(traced) and _has_safe_rules(traced.jaxpr)
