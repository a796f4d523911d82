"""Named optimizers, each a short chain of stages.

They take Optax's argument names and defaults, and give Optax's numbers, except where a docstring
says otherwise. Every numeric argument may be a number, a traced value or a schedule.
"""

from typing import Any

from optgrad.transforms.adaptive import scale_by_adam, scale_by_rms
from optgrad.transforms.combinators import chain
from optgrad.transforms.hyperparameters import Hyperparameter, Number, checked
from optgrad.transforms.leaves import Mask
from optgrad.transforms.moments import scale_by_momentum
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
