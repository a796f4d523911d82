"""Penalties on the weights: as terms of a loss, and as stages.

A mask picks the leaves: a tree of flags, a prefix of one, or a function from the parameters to
either, such as `matrices_only`. By default all real and complex leaves count.
"""

import jax
import jax.numpy as jnp

from optgrad.transforms.decorator import stage
from optgrad.transforms.hyperparameters import Hyperparameter, Number
from optgrad.transforms.leaves import Mask, Tree, masked_leaves, squared_magnitude, trainable
from optgrad.transforms.order import Role
from optgrad.transforms.per_leaf import per_leaf
from optgrad.transforms.stage import Stage


def l1_penalty(params: Tree, mask: Mask | None = None) -> jax.Array:
    """Σ|w|, to add to a loss. Unlike that of `jnp.abs`, its gradient is 0 at w = 0."""
    leaves = jax.tree.leaves(masked_leaves(trainable(params), mask))
    terms = (jnp.sum((w * jax.lax.stop_gradient(jnp.sign(w)).conj()).real) for w in leaves)
    return sum(terms, jnp.asarray(0.0))


def l2_penalty(params: Tree, mask: Mask | None = None) -> jax.Array:
    """Σ|w|², to add to a loss."""
    leaves = jax.tree.leaves(masked_leaves(trainable(params), mask))
    return sum((jnp.sum(squared_magnitude(w)) for w in leaves), jnp.asarray(0.0))


@stage(Role.PENALTY, elementwise=True)
def add_decayed_weights(weight_decay: Hyperparameter = 0.0, mask: Mask | None = None) -> Stage:
    """Return g + weight_decay·w. After an adaptive scaling, this is AdamW's decoupled decay.

    Args:
        weight_decay: The strength of the decay. The learning rate multiplies it later.
        mask: Which leaves decay: a tree of flags, a prefix of one, or a function from the
            parameters to either. By default all do.
    """
    return per_leaf(lambda g, w, s: g + s * w, weight_decay, reads_weights=True, mask=mask)


@stage(Role.PENALTY, elementwise=True)
def add_l2_penalty(strength: Hyperparameter, mask: Mask | None = None) -> Stage:
    """Return g + 2·strength·w. First in a chain, it is as if the loss had strength·Σw²."""
    return per_leaf(lambda g, w, s: g + 2 * s * w, strength, reads_weights=True, mask=mask)


@stage(Role.PENALTY, elementwise=True)
def add_l1_penalty(strength: Hyperparameter, mask: Mask | None = None) -> Stage:
    """Return g + strength·sign(w). First in a chain, it is as if the loss had strength·Σ|w|.

    Weights then hover around zero. `proximal_l1` makes them exactly zero.
    """
    return per_leaf(lambda g, w, s: g + s * jnp.sign(w), strength, reads_weights=True, mask=mask)


@stage(Role.PROXIMAL, elementwise=True)
def proximal_l1(
    strength: Hyperparameter, learning_rate: Hyperparameter, mask: Mask | None = None
) -> Stage:
    """Shrink the stepped weights toward zero by learning_rate·strength, stopping at exactly zero.

    It goes last in a chain, and takes the same rate as the step. After `sgd` this is proximal
    gradient descent on the loss plus strength·Σ|w|.
    """

    def formula(update: jax.Array, w: jax.Array, strength: Number, rate: Number) -> jax.Array:
        stepped, threshold = w + update, strength * rate
        return jnp.where(abs(stepped) <= threshold, -w, update - threshold * jnp.sign(stepped))

    return per_leaf(formula, strength, learning_rate, reads_weights=True, mask=mask)


@stage(Role.PROXIMAL, elementwise=True)
def shrink_weights(
    weight_decay: Hyperparameter, learning_rate: Hyperparameter, mask: Mask | None = None
) -> Stage:
    """Multiply the stepped weights by 1 − learning_rate·weight_decay.

    It goes last in a chain, and takes the same rate as the step. It differs from
    `add_decayed_weights` only in that the step itself decays too, as in SOAP's authors' code.
    """

    def formula(update: jax.Array, w: jax.Array, decay: Number, rate: Number) -> jax.Array:
        return update - rate * decay * (w + update)

    return per_leaf(formula, weight_decay, learning_rate, reads_weights=True, mask=mask)
