"""Adaptive scalings. Each is a composition, with no arithmetic of its own."""

import math
from typing import Any

from optgrad.transforms.combinators import chain, identity
from optgrad.transforms.combine import combine, divide_by_root, mix, variance
from optgrad.transforms.decorator import stage
from optgrad.transforms.hyperparameters import Hyperparameter, Number
from optgrad.transforms.moments import mean_square, scale_by_bias_correction, scale_by_momentum
from optgrad.transforms.stage import Stage


def corrected(average: Stage, decay: Hyperparameter, enabled: bool = True) -> Stage:
    """A running average, followed by its bias correction if that is enabled."""
    return chain(average, scale_by_bias_correction(decay)) if enabled else average


def corrected_momentum(decay: Hyperparameter, nesterov: bool, dtype: Any) -> Stage:
    """Adam's numerator: the bias-corrected mean of the gradients, or Dozat's look-ahead form."""
    momentum = scale_by_momentum(decay, dtype=dtype)
    if not nesterov:
        return corrected(momentum, decay)
    ahead = chain(momentum, scale_by_bias_correction(decay, ahead=True))
    return mix(ahead, scale_by_bias_correction(decay), decay)


@stage(elementwise=True)
def scale_by_rms(
    decay: Hyperparameter = 0.9,
    eps: Hyperparameter = 1e-8,
    initial_scale: Number = 0.0,
    eps_in_sqrt: bool = False,
    bias_correction: bool = False,
    *,
    centered: bool = False,
) -> Stage:
    """Return g / (√v + eps), where v is the running mean of |g|².

    Args:
        decay: The decay of the running mean.
        eps: Keeps the divisor away from 0.
        initial_scale: The value of v before the first update.
        eps_in_sqrt: Return g / √(v + eps), which is Optax's default.
        bias_correction: Correct v for its start at 0.
        centered: Use the running variance of g for v.
    """
    v = corrected(mean_square(decay, initial_scale=initial_scale), decay, bias_correction)
    if centered:
        v = variance(corrected(scale_by_momentum(decay), decay, bias_correction), v)
    if eps_in_sqrt:
        return divide_by_root(identity(), v, 0.0, eps_root=eps)
    return divide_by_root(identity(), v, eps)


@stage(elementwise=True)
def scale_by_adam(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> Stage:
    """Return m / (√(v + eps_root) + eps), for the bias-corrected running means of g and |g|².

    Args:
        b1: The decay of m.
        b2: The decay of v.
        eps: Keeps the divisor away from 0.
        eps_root: The same, inside the root.
        mu_dtype: How m is stored. By default like the parameters, but at least float32.
        nesterov: Use the look-ahead numerator of NAdam.
    """
    return divide_by_root(
        corrected_momentum(b1, nesterov, mu_dtype),
        corrected(mean_square(b2), b2),
        eps,
        eps_root=eps_root,
    )


@stage(ranges={"alpha": (0, math.inf)}, elementwise=True)
def scale_by_ademamix(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    b3: Hyperparameter = 0.9999,
    alpha: Hyperparameter = 6.0,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: Any = None,
) -> Stage:
    """Return (m + alpha·s) / (√(v + eps_root) + eps): Adam's, with a second, slow momentum s.

    s has the decay `b3`, and no bias correction. The other arguments are those of `scale_by_adam`.
    """
    fast, slow = corrected_momentum(b1, False, mu_dtype), scale_by_momentum(b3, dtype=mu_dtype)
    both = combine(lambda m, s, alpha: m + alpha * s, fast, slow, hyperparameters=[alpha])
    return divide_by_root(both, corrected(mean_square(b2), b2), eps, eps_root=eps_root)
