"""Optimizers that divide each gradient by the size of its past values."""

from optgrad.optimizers.momentum import heavy_ball
from optgrad.transforms.adaptive import scale_by_rms
from optgrad.transforms.combinators import chain, identity
from optgrad.transforms.combine import divide_by_root
from optgrad.transforms.hyperparameters import Hyperparameter, Number, checked
from optgrad.transforms.moments import sum_of_squares
from optgrad.transforms.rate import scale_by_learning_rate
from optgrad.transforms.stage import Stage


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
    """RMSProp: divide the gradient by its running root mean square.

        v = decay·v + (1 − decay)·g²
        w = w − learning_rate·g / (√v + eps)

    As in PyTorch and unlike in Optax, eps is outside the root by default. Tieleman and Hinton
    (2012), lecture 6.5 of "Neural Networks for Machine Learning".

    Args:
        learning_rate: The rate, or a schedule.
        decay: The decay of v.
        eps: Keeps the divisor away from 0.
        initial_scale: The value of v before the first step.
        eps_in_sqrt: Whether to divide by √(v + eps), as Optax does by default.
        centered: Whether to subtract the squared running mean of g from v.
        momentum: The decay of a momentum on the finished steps.
        nesterov: Whether that momentum is Nesterov's.
        bias_correction: Whether to correct v for its start at 0.

    Examples:
        >>> optimizer = rmsprop(0.1)
        >>> update, _ = optimizer.update(4.0, optimizer.init(2.0), 2.0)
        >>> print(f"{update:.3f}")
        -0.316
    """
    return chain(
        scale_by_rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=centered),
        scale_by_learning_rate(learning_rate),
        *heavy_ball(momentum, nesterov),
    )


@checked
def adagrad(
    learning_rate: Hyperparameter,
    initial_accumulator_value: Number = 0.1,
    eps: Hyperparameter = 1e-7,
) -> Stage:
    """AdaGrad: divide the gradient by the root of the sum of all its squares so far.

        s = s + g²
        w = w − learning_rate·g / √(s + eps)

    Duchi et al. (2011), "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization".

    Args:
        learning_rate: The rate, or a schedule.
        initial_accumulator_value: The value of s before the first step.
        eps: Keeps the divisor away from 0.

    Examples:
        >>> optimizer = adagrad(0.1, initial_accumulator_value=9.0)
        >>> update, _ = optimizer.update(4.0, optimizer.init(2.0), 2.0)
        >>> print(f"{update:.3f}")
        -0.080
    """
    squares = sum_of_squares(initial_accumulator_value)
    return chain(
        divide_by_root(identity(), squares, 0.0, eps_root=eps),
        scale_by_learning_rate(learning_rate),
    )
