"""Named optimizers, each a short chain of stages.

They take Optax's argument names and defaults, and give Optax's numbers, except where a docstring
says otherwise. Every numeric argument may be a number, a traced value or a schedule.
"""

from typing import Any

import jax

from optgrad.transforms.adaptive import corrected, corrected_momentum, scale_by_adam, scale_by_rms
from optgrad.transforms.combinators import chain, divide_by_root, identity, mix, split
from optgrad.transforms.hyperparameters import Hyperparameter, Number, checked
from optgrad.transforms.leaves import Mask, Tree
from optgrad.transforms.moments import mean_square, running_max, scale_by_momentum, sum_of_squares
from optgrad.transforms.normalization import (
    MUON_COEFFICIENTS,
    orthogonalize,
    scale_by_shape,
    scale_by_sign,
    scale_by_trust_ratio,
)
from optgrad.transforms.rate import scale_by_learning_rate
from optgrad.transforms.regularization import add_decayed_weights
from optgrad.transforms.stage import Stage


def _heavy_ball(momentum: Hyperparameter | None, nesterov: bool, dtype: Any = None) -> list[Stage]:
    if momentum is None:
        return []
    return [scale_by_momentum(momentum, average=False, nesterov=nesterov, dtype=dtype)]


@checked
def sgd(
    learning_rate: Hyperparameter,
    momentum: Hyperparameter | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> Stage:
    """Gradient descent: plain, with heavy-ball `momentum`, or with Nesterov's."""
    return chain(
        *_heavy_ball(momentum, nesterov, accumulator_dtype),
        scale_by_learning_rate(learning_rate),
    )


@checked
def rmsprop(
    learning_rate: Hyperparameter,
    decay: Hyperparameter = 0.9,
    eps: Hyperparameter = 1e-8,
    initial_scale: Number = 0.0,
    eps_in_sqrt: bool = False,
    centered: bool = False,
    momentum: Hyperparameter | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Stage:
    """RMSProp: `scale_by_rms`, the rate, then optional momentum.

    The default is g / (√v + eps), as in PyTorch. `eps_in_sqrt=True` gives Optax's default.
    """
    return chain(
        scale_by_rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=centered),
        scale_by_learning_rate(learning_rate),
        *_heavy_ball(momentum, nesterov),
    )


def adam(
    learning_rate: Hyperparameter = 1e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> Stage:
    """Adam: `scale_by_adam`, then the rate, which has a default here."""
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


def adamw(
    learning_rate: Hyperparameter = 1e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: Any = None,
    weight_decay: Hyperparameter = 1e-4,
    mask: Mask | None = None,
    *,
    nesterov: bool = False,
) -> Stage:
    """Adam with decoupled weight decay on the leaves in `mask`. The rate has a default here."""
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


def nadam(
    learning_rate: Hyperparameter,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
) -> Stage:
    """Adam with Nesterov's look-ahead in its numerator."""
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)


@checked
def amsgrad(
    learning_rate: Hyperparameter,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> Stage:
    """Adam that divides by the largest mean square so far."""
    return chain(
        divide_by_root(
            corrected(scale_by_momentum(b1, dtype=mu_dtype), b1, bias_correction_mu),
            chain(corrected(mean_square(b2), b2, bias_correction_nu), running_max()),
            eps,
            eps_root=eps_root,
        ),
        scale_by_learning_rate(learning_rate),
    )


@checked
def adagrad(
    learning_rate: Hyperparameter,
    initial_accumulator_value: Number = 0.1,
    eps: Hyperparameter = 1e-7,
) -> Stage:
    """AdaGrad: g / √(Σ|g|² + eps), then the rate."""
    squares = sum_of_squares(initial_accumulator_value)
    return chain(
        divide_by_root(identity(), squares, 0.0, eps_root=eps),
        scale_by_learning_rate(learning_rate),
    )


@checked
def lion(
    learning_rate: Hyperparameter,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.99,
    mu_dtype: Any = None,
    weight_decay: Hyperparameter = 1e-3,
    mask: Mask | None = None,
) -> Stage:
    """Lion: the sign of a blend of the past momentum and the gradient, with decoupled decay."""
    return chain(
        mix(scale_by_momentum(b2, delayed=True, dtype=mu_dtype), identity(), b1),
        scale_by_sign(),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


def lamb(
    learning_rate: Hyperparameter,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-6,
    eps_root: Hyperparameter = 0.0,
    weight_decay: Hyperparameter = 0.0,
    mask: Mask | None = None,
) -> Stage:
    """LAMB: AdamW whose step in each leaf is as long as the rate times the leaf's norm."""
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )


def _two_axes(params: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.ndim == 2, params)


@checked
def muon(
    learning_rate: Hyperparameter,
    ns_coeffs: Any = MUON_COEFFICIENTS,
    ns_steps: int = 5,
    beta: Hyperparameter = 0.95,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    weight_decay_mask: Mask | None = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adam_b1: Hyperparameter = 0.9,
    adam_b2: Hyperparameter = 0.999,
    adam_eps_root: Hyperparameter = 0.0,
    adam_weight_decay: Hyperparameter = 0.0,
    adam_learning_rate: Hyperparameter | None = None,
    consistent_rms: Hyperparameter | None = None,
) -> Stage:
    """Muon, as in `optax.contrib`: orthogonalized momentum for matrices, and AdamW for the rest."""
    matrices = chain(
        corrected_momentum(beta, nesterov, mu_dtype),
        orthogonalize(ns_coeffs, ns_steps, eps),
        scale_by_shape(consistent_rms),
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )
    rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    others = adamw(
        rate, adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, adam_weight_decay, nesterov=nesterov
    )
    return split(_two_axes, matrices, others)
