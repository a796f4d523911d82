"""Optimizers that treat a weight matrix as a whole."""

from collections.abc import Sequence
from typing import Any

from optgrad.optimizers.adam import adamw
from optgrad.transforms.adaptive import corrected_momentum, scale_by_adam
from optgrad.transforms.combinators import chain, split
from optgrad.transforms.eigenbasis import in_eigenbasis
from optgrad.transforms.gram import gram_statistics, inverse_root, precondition
from optgrad.transforms.hyperparameters import Hyperparameter, checked
from optgrad.transforms.leaves import Mask, matrices_only
from optgrad.transforms.modifiers import graft
from optgrad.transforms.moments import scale_by_momentum
from optgrad.transforms.normalization import MUON_COEFFICIENTS, orthogonalize, scale_by_shape
from optgrad.transforms.periodic import refresh_every
from optgrad.transforms.rate import scale_by_learning_rate
from optgrad.transforms.regularization import add_decayed_weights, shrink_weights
from optgrad.transforms.schedules import join_schedules
from optgrad.transforms.stage import Stage
from optgrad.transforms.views import as_matrices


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
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Hyperparameter | None = None,
    exclude: str | Sequence[str] | Mask | None = None,
) -> Stage:
    """Muon: orthogonalized momentum for the weight matrices, and AdamW for the rest.

        m = beta·m + (1 − beta)·g
        w = w − learning_rate·(scale·orthogonalize(m) + weight_decay·w)

    The scale is that of `scale_by_shape`. Attention and convolution kernels count as matrices, and
    embeddings do not: `print_rules` shows what each leaf gets. Jordan et al. (2024), "Muon: An
    optimizer for hidden layers in neural networks".

    Args:
        learning_rate: The rate, or a schedule.
        ns_coeffs: The coefficients of a Newton-Schulz step, or a row of them for each step.
        ns_steps: The number of those steps.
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
        muon_weight_dimension_numbers: Which leaves are matrices, and which way round, as in Optax.
            By default `dimension_numbers`, which knows the stock layers.
        consistent_rms: The root mean square to give each matrix's step, such as 0.2 to match
            AdamW's.
        exclude: Matrices to leave to AdamW, as the authors do the output head. A part of their
            path, as in "head" or "layers/3"; a list of such parts; or a mask.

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
    numbers = muon_weight_dimension_numbers
    return as_matrices(matrices, others, dimension_numbers=numbers, exclude=exclude)


@checked
def soap(
    learning_rate: Hyperparameter,
    b1: Hyperparameter = 0.95,
    b2: Hyperparameter = 0.95,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.01,
    precondition_frequency: Hyperparameter = 10,
    max_precond_dim: int = 10_000,
    *,
    shampoo_beta: Hyperparameter | None = None,
    mask: Mask | None = None,
) -> Stage:
    """SOAP: Adam, in the eigenbasis of Shampoo's statistics. For a matrix,

        w = w − learning_rate·Q·adam(Qᵀ·g·P)·Pᵀ
        w = w − learning_rate·weight_decay·w

    where Q and P hold the eigenvectors of the running averages of g·gᵀ and gᵀ·g. Vectors are not
    rotated. As in the authors' code, the first update only finds the bases, and moves nothing. The
    state has 2 numbers for each parameter, and 2n² for each axis of length n. Vyas et al. (2024),
    "SOAP: Improving and Stabilizing Shampoo using Adam".

    Args:
        learning_rate: The rate, or a schedule.
        b1: The decay of Adam's momentum.
        b2: The decay of its mean square.
        eps: Keeps its divisor away from 0.
        weight_decay: The strength of the decay, which the rate multiplies.
        precondition_frequency: The number of steps from one refresh of the bases to the next.
        max_precond_dim: A longer axis, such as a vocabulary, is not rotated. This decides shapes,
            so it cannot be traced.
        shampoo_beta: The decay of the statistics. By default `b2`.
        mask: Which leaves decay, such as `matrices_only`. By default all do.

    Examples:
        >>> import jax.numpy as jnp
        >>> optimizer, w = soap(0.1), jnp.zeros((2, 2))
        >>> g = jnp.array([[2.0, 1.0], [1.0, 2.0]])
        >>> _, state = optimizer.update(g, optimizer.init(w), w)
        >>> print(f"{jnp.trace(optimizer.update(g, state, w)[0]):.2f}")
        -0.20
    """
    statistics = gram_statistics(b2 if shampoo_beta is None else shampoo_beta, max_precond_dim)
    after_the_first_step = join_schedules([0.0, 1.0], boundaries=[1])
    return chain(
        in_eigenbasis(scale_by_adam(b1, b2, eps), statistics, precondition_frequency),
        scale_by_learning_rate(learning_rate),
        shrink_weights(after_the_first_step * weight_decay, learning_rate, mask),
    )


@checked
def shampoo(
    learning_rate: Hyperparameter,
    b1: Hyperparameter = 0.95,
    b2: Hyperparameter = 0.95,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.01,
    precondition_frequency: Hyperparameter = 10,
    max_precond_dim: int = 10_000,
    *,
    shampoo_beta: Hyperparameter | None = None,
    exponent: Hyperparameter = 0.5,
    matrix_eps: Hyperparameter = 1e-6,
    mask: Mask | None = None,
) -> Stage:
    """Shampoo: momentum, preconditioned along each axis, as long as Adam's step. For a matrix,

        d = L^(−1/4)·m·R^(−1/4)
        w = w − learning_rate·(d·‖adam(g)‖ / ‖d‖ + weight_decay·w)

    where m, L and R are the running averages of g, g·gᵀ and gᵀ·g. Vectors get Adam. The state has 3
    numbers for each parameter, and 2n² for each axis of length n. Gupta et al. (2018), "Shampoo:
    Preconditioned Stochastic Tensor Optimization", with the averages and grafting of Shi et al.
    (2023), "A Distributed Data-Parallel PyTorch Implementation of the Distributed Shampoo
    Optimizer".

    Args:
        learning_rate: The rate, or a schedule.
        b1: The decay of m, and of Adam's momentum.
        b2: The decay of Adam's mean square.
        eps: Keeps Adam's divisor away from 0.
        weight_decay: The strength of the decay, which the rate multiplies.
        precondition_frequency: The number of steps from one refresh of the roots to the next.
        max_precond_dim: A longer axis, such as a vocabulary, is left out. This decides shapes, so
            it cannot be traced.
        shampoo_beta: The decay of L and R. By default `b2`.
        exponent: Each of a leaf's k roots has the power −exponent / k.
        matrix_eps: No eigenvalue of L or R counts as less than this share of the largest.
        mask: Which leaves decay, such as `matrices_only`. By default all do.

    Examples:
        >>> import jax.numpy as jnp
        >>> optimizer, w = shampoo(0.1), jnp.zeros((2, 2))
        >>> update, _ = optimizer.update(jnp.diag(jnp.array([3.0, 0.1])), optimizer.init(w), w)
        >>> print(f"{update[0, 0]:.2f} {update[1, 1]:.2f}")
        -0.10 -0.10
    """
    statistics = gram_statistics(b2 if shampoo_beta is None else shampoo_beta, max_precond_dim)
    roots = refresh_every(precondition_frequency, inverse_root(exponent, matrix_eps))
    adam = scale_by_adam(b1, b2, eps)
    direction = precondition(scale_by_momentum(b1), statistics, roots)
    return chain(
        split(matrices_only, graft(direction, size=adam), adam),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
