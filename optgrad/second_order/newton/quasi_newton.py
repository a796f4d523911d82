"""Get more out of a factored Hessian before forming the next.

A Hessian costs about as much as P/4 gradients. So a whole Newton step is followed by a few
quasi-Newton steps that start from its factor, for as long as each lowers the loss.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# One extra step is allowed for each so many parameters, which leaves small problems to pure Newton.
_PARAMS_PER_STEP, _MAX_STEPS = 10, 8


class _Iterate(NamedTuple):
    """A point, given by the whole move so far.

    Attributes:
        last_step: The s of BFGS.
        gradient_change: Its y: the change in the gradient over that step.
        solved_before: The preconditioned gradient at the start of that step.
    """

    move: jax.Array
    value: jax.Array
    gradient: jax.Array
    last_step: jax.Array
    gradient_change: jax.Array
    solved_before: jax.Array
    steps_left: jax.Array


def with_quasi_newton_steps(
    loss: Callable[[jax.Array], jax.Array],
    point: jax.Array,
    move: jax.Array,
    gradient: jax.Array,
    precondition: Callable[[jax.Array], jax.Array],
    is_wanted: jax.Array,
) -> jax.Array:
    """A move from `point` that ends no higher than `move` does.

    Args:
        gradient: The gradient at `point`.
        precondition: Multiplies by the inverse of the Hessian at `point`.
    """
    steps = min(point.size // _PARAMS_PER_STEP, _MAX_STEPS)
    if not steps:
        return move

    def advance(last: _Iterate, last_step: jax.Array, solved: jax.Array) -> _Iterate:
        move = last.move + last_step
        value, gradient = jax.value_and_grad(loss)(point + move)
        new = _Iterate(
            move,
            value.astype(point.dtype),
            gradient,
            last_step,
            gradient - last.gradient,
            solved,
            last.steps_left - 1,
        )
        is_lower = jnp.isfinite(value) & (value <= last.value)
        stopped = last._replace(steps_left=jnp.int32(0))
        return jax.tree.map(lambda a, b: jnp.where(is_lower, a, b), new, stopped)  # type: ignore[no-any-return]

    def step(last: _Iterate) -> _Iterate:
        # One BFGS update of the inverse, resized to the curvature along the last last_step.
        s, y = last.last_step, last.gradient_change
        share = (s @ last.gradient) / (s @ y)
        of_gradient = precondition(last.gradient)
        of_change = of_gradient - last.solved_before
        direction = (of_gradient - share * of_change) * (s @ y) / (y @ of_change)
        return advance(last, -direction - (share - (y @ direction) / (s @ y)) * s, of_gradient)

    zero, count = jnp.zeros_like(point), jnp.where(is_wanted, jnp.int32(steps + 1), 0)
    origin = _Iterate(zero, jnp.asarray(jnp.inf, point.dtype), gradient, zero, zero, zero, count)
    start = advance(origin, move, precondition(gradient))
    end = lax.while_loop(
        lambda last: (last.steps_left > 0) & (last.last_step @ last.gradient_change > 0),
        step,
        start,
    )
    return jnp.where(is_wanted, end.move, move)
