"""Change what another stage returns: its size, its entries, or the gradient that it is given."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optgrad.transforms.combinators import chain, checked_stage, identity
from optgrad.transforms.combine import combine
from optgrad.transforms.decorator import stage
from optgrad.transforms.driving import descent_gradient
from optgrad.transforms.foreign import marks_of
from optgrad.transforms.hyperparameters import Hyperparameter, start_count, tick, value_at
from optgrad.transforms.leaves import Tree, global_norm, safe_norm
from optgrad.transforms.order import Role
from optgrad.transforms.search import loss_function
from optgrad.transforms.stage import CountState, Stage

# Where `cautious` keeps almost nothing, it scales up by no more than the inverse of this.
_LEAST_SHARE_KEPT = 1e-3


@stage(elementwise=False)
def graft(direction: optax.GradientTransformation, size: optax.GradientTransformation) -> Stage:
    """Feed g to both stages, and return each leaf of the first with the norm of the second's.

    A new method can so take over the tuned rate of an old one. Agarwal et al. (2020),
    "Disentangling Adaptive Gradient Methods from Learning Rates".
    """

    def formula(d: jax.Array, s: jax.Array) -> jax.Array:
        norm = safe_norm(d)
        return d / jnp.where(norm == 0, 1, norm) * safe_norm(s)

    grafted = combine(formula, direction, size)
    grafted.roles = marks_of(direction)
    return grafted


def _sign_of_output(stage: optax.GradientTransformation) -> int:
    """1 for a stage that gives a direction uphill, as the gradient is, and −1 for an optimizer."""
    marks = marks_of(stage)
    flips = [mark for mark in marks if mark.role in (Role.RATE, Role.NEGATION)]
    if any(mark.role is Role.UNKNOWN_SIGN for mark in marks) or any(mark.branch for mark in flips):
        raise ValueError(
            "cautious cannot tell whether this stage flips the gradient's sign. Wrap only the "
            "stages before the learning rate."
        )
    return -1 if len(flips) % 2 else 1


@stage(elementwise=False)
def cautious(stage: optax.GradientTransformation) -> Stage:
    """Keep the entries of a stage's output that agree in sign with g, over the share that is kept.

    The share is each leaf's own. Of a whole optimizer, whose steps go against g, it keeps the
    entries that do. Liang et al. (2024), "Cautious Optimizers: Improving Training with One Line of
    Code".

    Examples:
        >>> import optgrad as og
        >>> optimizer = og.chain(og.cautious(og.scale_by_adam()), og.scale_by_learning_rate(0.1))
    """
    sign = _sign_of_output(checked_stage(stage))

    def formula(output: jax.Array, g: jax.Array) -> jax.Array:
        # The product of two tiny entries could round to 0.
        agrees = sign * (jnp.sign(output) * jnp.sign(g).conj()).real > 0
        share = agrees.sum(dtype=output.real.dtype) / max(agrees.size, 1)
        return output * agrees / jnp.maximum(share, _LEAST_SHARE_KEPT)

    return combine(formula, stage, identity())


@stage(elementwise=False)
def _gradient_uphill(rho: Hyperparameter) -> Stage:
    def update(g: Tree, state: CountState, params: Tree, **extra_args: Any) -> Any:
        loss = loss_function(params, extra_args)
        norm = global_norm(g)
        scale = value_at(rho, state.step) / jnp.where(norm == 0, 1, norm)
        worst_point = optax.tree.add_scale(params, scale, g)
        return descent_gradient(jax.grad(loss)(worst_point)), CountState(tick(state.step))

    return Stage.of(lambda params: CountState(start_count(rho)), update)


@stage(elementwise=False)
def sam(optimizer: optax.GradientTransformation, rho: Hyperparameter = 0.05) -> Stage:
    """Sharpness-aware minimization: give the optimizer the gradient at the nearby worst point.

        g = ∇loss(w + rho·g / ‖g‖)

    The norm is that of all leaves together. `update` takes `value_fn=`, the loss on this batch as
    a function of the parameters, which sweeps and `minimize` pass. Clipping belongs inside
    `optimizer`, where it sees the new gradient. Foret et al. (2021), "Sharpness-Aware Minimization
    for Efficiently Improving Generalization".

    Args:
        optimizer: Takes the step.
        rho: The distance to the worst point.

    Examples:
        >>> import optgrad as og
        >>> optimizer = og.sam(og.sgd(0.1), rho=0.5)
        >>> update, _ = optimizer.update(4.0, optimizer.init(2.0), 2.0, value_fn=lambda w: w**2)
        >>> print(f"{update:.3f}")
        -0.500
    """
    return chain(_gradient_uphill(rho), optimizer)
