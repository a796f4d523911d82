"""Optimizers that treat a weight matrix as a whole."""

from typing import Any

import jax

from optgrad.optimizers.adam import adamw
from optgrad.transforms.adaptive import corrected_momentum
from optgrad.transforms.combinators import chain, split
from optgrad.transforms.hyperparameters import Hyperparameter, checked
from optgrad.transforms.leaves import Mask, Tree
from optgrad.transforms.normalization import MUON_COEFFICIENTS, orthogonalize, scale_by_shape
from optgrad.transforms.rate import scale_by_learning_rate
from optgrad.transforms.regularization import add_decayed_weights
from optgrad.transforms.stage import Stage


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
    """Muon: orthogonalized momentum for leaves with two axes, and AdamW for the rest.

        m = beta·m + (1 − beta)·g
        w = w − learning_rate·(scale·orthogonalize(m) + weight_decay·w)

    The scale is that of `scale_by_shape`. It follows `optax.contrib.muon`. Jordan et al. (2024),
    "Muon: An optimizer for hidden layers in neural networks".

    Args:
        learning_rate: The rate, or a schedule.
        ns_coeffs: The coefficients of a Newton-Schulz step, or a row of them for each step.
        ns_steps: The number of those steps. It cannot be traced.
        beta: The decay of m.
        eps: Keeps divisors away from 0, here and in AdamW.
        weight_decay: The decay of the matrices, which the rate multiplies.
        weight_decay_mask: Which matrices decay. By default all do.
        mu_dtype: How m is stored. By default like the parameters, but at least float32.
        nesterov: Whether the momentum looks one step ahead, here and in AdamW.
        adam_b1: AdamW's `b1`.
        adam_b2: AdamW's `b2`.
        adam_eps_root: AdamW's `eps_root`.
        adam_weight_decay: AdamW's `weight_decay`.
        adam_learning_rate: AdamW's rate. By default `learning_rate`.
        consistent_rms: The root mean square to give each matrix's step, such as 0.2 to match
            AdamW's.

    Examples:
        >>> import jax.numpy as jnp
        >>> optimizer, w = muon(0.1), jnp.zeros((2, 2))
        >>> update, _ = optimizer.update(jnp.diag(jnp.array([3.0, 0.1])), optimizer.init(w), w)
        >>> print(f"{update[0, 0]:.2f} {update[1, 1]:.2f}")
        -0.07 -0.11
    """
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
