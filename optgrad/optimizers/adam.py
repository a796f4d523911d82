"""Adam and its variants."""

from typing import Any

from optgrad.transforms.adaptive import corrected, scale_by_adam, scale_by_ademamix
from optgrad.transforms.combinators import chain
from optgrad.transforms.combine import divide_by_root
from optgrad.transforms.hyperparameters import Hyperparameter, checked
from optgrad.transforms.leaves import Mask
from optgrad.transforms.moments import mean_square, running_max, scale_by_momentum
from optgrad.transforms.normalization import scale_by_trust_ratio
from optgrad.transforms.rate import scale_by_learning_rate
from optgrad.transforms.regularization import add_decayed_weights
from optgrad.transforms.stage import Stage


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
    """Adam: the running mean of the gradient, over its running root mean square.

        m = b1·m + (1 − b1)·g
        v = b2·v + (1 − b2)·g²
        w = w − learning_rate·m̂ / (√(v̂ + eps_root) + eps)

    At step t, m̂ = m / (1 − b1ᵗ) and v̂ = v / (1 − b2ᵗ). Unlike in Optax, the rate has a default.
    Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization".

    Args:
        learning_rate: The rate, or a schedule.
        b1: The decay of m.
        b2: The decay of v.
        eps: Keeps the divisor away from 0.
        eps_root: The same, inside the root.
        mu_dtype: How m is stored. By default like the parameters, but at least float32.
        nesterov: Whether m looks one step ahead, as in `nadam`.

    Examples:
        >>> optimizer = adam(0.1)
        >>> update, _ = optimizer.update(4.0, optimizer.init(2.0), 2.0)
        >>> print(f"{update:.3f}")
        -0.100
    """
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
    """AdamW: Adam, with weight decay that does not pass through its division.

        w = w − learning_rate·(m̂ / (√(v̂ + eps_root) + eps) + weight_decay·w)

    m̂ and v̂ are those of `adam`. Unlike in Optax, the rate has a default. Loshchilov and Hutter
    (2019), "Decoupled Weight Decay Regularization".

    Args:
        learning_rate: The rate, or a schedule.
        b1: The decay of m.
        b2: The decay of v.
        eps: Keeps the divisor away from 0.
        eps_root: The same, inside the root.
        mu_dtype: How m is stored. By default like the parameters, but at least float32.
        weight_decay: The strength of the decay, which the rate multiplies.
        mask: Which leaves decay, such as `matrices_only`. By default all do.
        nesterov: Whether m looks one step ahead, as in `nadam`.

    Examples:
        >>> optimizer = adamw(0.1, weight_decay=0.25)
        >>> update, _ = optimizer.update(4.0, optimizer.init(2.0), 2.0)
        >>> print(f"{update:.3f}")
        -0.150
    """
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
    """NAdam: Adam, with Nesterov's look-ahead in its numerator.

        n = b1·m / (1 − b1ᵗ⁺¹) + (1 − b1)·g / (1 − b1ᵗ)
        w = w − learning_rate·n / (√(v̂ + eps_root) + eps)

    m and v̂ are those of `adam`. Dozat (2016), "Incorporating Nesterov Momentum into Adam".

    Args:
        learning_rate: The rate, or a schedule.
        b1: The decay of m.
        b2: The decay of v.
        eps: Keeps the divisor away from 0.
        eps_root: The same, inside the root.
        mu_dtype: How m is stored. By default like the parameters, but at least float32.
        nesterov: Without it, this is `adam`.

    Examples:
        >>> optimizer = nadam(0.1)
        >>> update, _ = optimizer.update(4.0, optimizer.init(2.0), 2.0)
        >>> print(f"{update:.3f}")
        -0.147
    """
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
    """AMSGrad: Adam, dividing by the largest mean square so far.

        u = max(u, v̂)
        w = w − learning_rate·m̂ / (√(u + eps_root) + eps)

    m̂ and v̂ are those of `adam`. Reddi et al. (2018), "On the Convergence of Adam and Beyond".

    Args:
        learning_rate: The rate, or a schedule.
        b1: The decay of m.
        b2: The decay of v.
        eps: Keeps the divisor away from 0.
        eps_root: The same, inside the root.
        mu_dtype: How m is stored. By default like the parameters, but at least float32.
        bias_correction_mu: Whether to correct m for its start at 0.
        bias_correction_nu: The same for v.

    Examples:
        >>> optimizer = amsgrad(0.1)
        >>> update, _ = optimizer.update(4.0, optimizer.init(2.0), 2.0)
        >>> print(f"{update:.3f}")
        -0.100
    """
    return chain(
        divide_by_root(
            corrected(scale_by_momentum(b1, dtype=mu_dtype), b1, bias_correction_mu),
            chain(corrected(mean_square(b2), b2, bias_correction_nu), running_max()),
            eps,
            eps_root=eps_root,
        ),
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
    """LAMB: AdamW, with each leaf's step as long as the rate times the leaf's norm.

        u = m̂ / (√(v̂ + eps_root) + eps) + weight_decay·w
        w = w − learning_rate·u·‖w‖ / ‖u‖

    m̂ and v̂ are those of `adam`. Where a norm is 0, the ratio is 1. You et al. (2020), "Large
    Batch Optimization for Deep Learning: Training BERT in 76 minutes".

    Args:
        learning_rate: The rate, or a schedule.
        b1: The decay of m.
        b2: The decay of v.
        eps: Keeps the divisor away from 0.
        eps_root: The same, inside the root.
        weight_decay: The strength of the decay, which the rate multiplies.
        mask: Which leaves decay, such as `matrices_only`. By default all do.

    Examples:
        >>> optimizer = lamb(0.1)
        >>> update, _ = optimizer.update(4.0, optimizer.init(2.0), 2.0)
        >>> print(f"{update:.3f}")
        -0.200
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )


def ademamix(
    learning_rate: Hyperparameter,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    b3: Hyperparameter = 0.9999,
    alpha: Hyperparameter = 5.0,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: Any = None,
    weight_decay: Hyperparameter = 0.0,
    mask: Mask | None = None,
) -> Stage:
    """AdEMAMix: AdamW, with a second momentum that remembers thousands of steps.

        s = b3·s + (1 − b3)·g
        w = w − learning_rate·((m̂ + alpha·s) / (√(v̂ + eps_root) + eps) + weight_decay·w)

    m̂ and v̂ are those of `adam`. The authors raise `b3` and `alpha` over the run, which a schedule
    does. Pagliardini et al. (2024), "The AdEMAMix Optimizer: Better, Faster, Older".

    Args:
        learning_rate: The rate, or a schedule.
        b1: The decay of m.
        b2: The decay of v.
        b3: The decay of s.
        alpha: The weight of s.
        eps: Keeps the divisor away from 0.
        eps_root: The same, inside the root.
        mu_dtype: How m and s are stored. By default like the parameters, but at least float32.
        weight_decay: The strength of the decay, which the rate multiplies.
        mask: Which leaves decay, such as `matrices_only`. By default all do.

    Examples:
        >>> optimizer = ademamix(0.1, b3=0.9)
        >>> update, _ = optimizer.update(4.0, optimizer.init(2.0), 2.0)
        >>> print(f"{update:.3f}")
        -0.150
    """
    return chain(
        scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
