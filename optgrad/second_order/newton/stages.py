"""Newton's method as a stage, and as an optimizer."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optgrad.second_order.hessian.derivatives import at_full_precision, best_mode
from optgrad.second_order.hessian.factorization import add_diagonal, natural_scale, scaled
from optgrad.second_order.hessian.flat import MAX_PARAMS, Flat
from optgrad.second_order.hessian.matrix import of_leaves
from optgrad.second_order.newton.trust_region import Region, newton_step
from optgrad.transforms.decorator import stage
from optgrad.transforms.hyperparameters import Hyperparameter, start_count, tick, value_at
from optgrad.transforms.leaves import Tree
from optgrad.transforms.order import Role
from optgrad.transforms.search import loss_function
from optgrad.transforms.stage import CountState, Stage


def _with_hessian(
    rule: Callable[..., tuple[jax.Array, Any]],
    g: Tree,
    params: Tree,
    extra_args: Mapping[str, Any],
    max_params: int,
) -> tuple[Tree, Any]:
    """Call rule(loss, point, gradient, hessian) on vectors, and give its update the tree's form."""
    value_fn, flat = loss_function(params, extra_args), Flat.of(params)
    flat.check_dense(max_params)
    loss = flat.function(value_fn)

    def on_vectors() -> tuple[Tree, Any]:
        of_vector, point = flat.on_vector(loss), flat.point
        hessian = of_leaves(loss, flat, best_mode(of_vector, point), symmetrize=True)
        update, extra = rule(of_vector, point, flat.ravel(jax.tree.leaves(g)), hessian)
        return flat.structure.unflatten(flat.unravel(update)), extra

    return at_full_precision(on_vectors)  # type: ignore[no-any-return]


@stage(elementwise=False)
def scale_by_newton(damping: Hyperparameter = 0.0, *, max_params: int = MAX_PARAMS) -> Stage:
    """Return (H + damping·I)⁻¹g, the textbook Newton direction. Follow it with a rate of 1.

    `update` takes `value_fn=`, the loss as a function of the parameters. The step has no
    safeguard: it heads for the nearest stationary point, be that a maximum. See `newton`.

    Args:
        damping: Added to the Hessian's diagonal.
        max_params: More parameters than this are refused.
    """

    def init(params: Tree) -> CountState:
        Flat.of(params).check_dense(max_params)
        return CountState(start_count(damping))

    def update(
        g: Tree, state: CountState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, CountState]:
        def rule(loss: Any, point: Any, gradient: jax.Array, hessian: jax.Array) -> Any:
            damped = add_diagonal(hessian, value_at(damping, state.step))
            # A parameter that the loss ignores would otherwise make every entry NaN.
            damped = add_diagonal(damped, ~damped.any(axis=1) & (gradient == 0))
            scale = natural_scale(damped)
            return jnp.linalg.solve(scaled(damped, scale), gradient / scale) / scale, None

        return _with_hessian(rule, g, params, extra_args, max_params)[0], CountState(
            tick(state.step)
        )

    return Stage.of(init, update)


@stage(Role.RATE, elementwise=False)
def newton(*, max_params: int = MAX_PARAMS) -> Stage:
    """Newton's method in a trust region, with the exact Hessian. It has nothing to tune.

    It never moves uphill or to a point where the loss is not finite, leaves saddles and maxima,
    and converges quadratically near a minimum. `update` takes `value_fn=`, the loss as a function
    of the parameters; `minimize` and `sweep` supply it. Its updates are whole steps, so no learning
    rate follows it.

    Args:
        max_params: More parameters than this are refused.
    """

    def init(params: Tree) -> Region:
        flat = Flat.of(params)
        flat.check_dense(max_params)
        return Region(jnp.zeros(flat.size, flat.dtype), jnp.zeros((), flat.dtype))

    def update(g: Tree, state: Region, params: Tree, **extra_args: Any) -> tuple[Tree, Region]:
        def rule(loss: Any, point: jax.Array, gradient: jax.Array, hessian: jax.Array) -> Any:
            if not point.size:
                return point, state
            # A leaf whose gradient is None is missing from the point, so `state.scale`, which
            # `init` sized for every leaf, may be longer than needed.
            region = state._replace(scale=state.scale[: point.size])
            move, region = newton_step(loss, point, gradient, hessian, region)
            return move, region._replace(scale=state.scale.at[: point.size].set(region.scale))

        return _with_hessian(rule, g, params, extra_args, max_params)

    return Stage.of(init, update)
