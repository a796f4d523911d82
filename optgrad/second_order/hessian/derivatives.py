"""Differentiate a gradient, in whichever way the loss allows.

Forward mode is the cheapest. A `jax.custom_vjp`, and so `odeint`, may allow reverse mode only. A
gradient that comes from outside JAX, through a callback, has no derivative at all.
"""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optgrad import compiler
from optgrad.second_order.hessian.factorization import epsilon

OfVector = Callable[[jax.Array], jax.Array]


class Mode(enum.Enum):
    """How a gradient is differentiated. With J its Jacobian, the product with v is as noted."""

    FORWARD = enum.auto()  # J·v
    REVERSE = enum.auto()  # Jᵀ·v
    DIFFERENCES = enum.auto()  # J·v, to about two thirds of the digits


def at_full_precision(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, compiled, with the highest precision for every product in it.

    Accelerators otherwise round the factors of a product to 10 bits or fewer. It is not enough to
    ask for this around the loss: JAX traces a custom derivative later, when it differentiates.
    """
    with jax.default_matmul_precision("highest"):
        return compiler.compiled(function, *args)


def hessian_product(loss: OfVector, point: jax.Array, mode: Mode) -> OfVector:
    """The function that multiplies a vector by the Hessian at `point`."""
    gradient = jax.grad(loss)
    if mode is Mode.FORWARD:
        return jax.linearize(gradient, point)[1]  # type: ignore[no-any-return]
    if mode is Mode.REVERSE:
        pull_back = jax.vjp(gradient, point)[1]
        return lambda vector: pull_back(vector)[0]

    def central_difference(vector: jax.Array) -> jax.Array:
        # The cube root balances the error from rounding against that from curvature.
        longest = (abs(vector) / jnp.maximum(abs(point), 1)).max()
        distance = epsilon(point) ** (1 / 3) / jnp.where(longest > 0, longest, 1)
        ahead, behind = (gradient(point + side * distance * vector) for side in (1, -1))
        return (ahead - behind) / (2 * distance)

    return central_difference


def allows(loss: OfVector, point: jax.Array, mode: Mode) -> bool:
    """Whether the loss has second derivatives in that mode."""
    try:
        traced = jax.make_jaxpr(lambda x: hessian_product(loss, x, mode)(x))(point)
    except (TypeError, ValueError, NotImplementedError):
        return False
    # Forward mode through a `custom_vjp` leaves this placeholder, which fails only when it is run.
    return all(eqn.primitive.name != "custom_lin" for eqn in compiler.equations(traced.jaxpr))


def best_mode(loss: OfVector, point: jax.Array) -> Mode:
    """The cheapest mode that the loss allows."""
    exact = (mode for mode in (Mode.FORWARD, Mode.REVERSE) if allows(loss, point, mode))
    return next(exact, Mode.DIFFERENCES)


def exact_mode(loss: OfVector, point: jax.Array) -> Mode:
    """As `best_mode`, for results that are promised to be exact."""
    mode = best_mode(loss, point)
    if mode is Mode.DIFFERENCES:
        # A loss that has no gradient, or that simply fails, raises its own error here.
        jax.eval_shape(jax.grad(loss), point)
        raise TypeError(
            "The loss has a gradient, but JAX cannot differentiate that gradient in forward or in "
            "reverse mode. If a custom derivative calls out of JAX, give that call a custom "
            "derivative too. og.minimize and og.newton work without one."
        )
    return mode
