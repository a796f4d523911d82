"""Optimizers that move every weight by the same amount."""

from typing import Any

from optgrad.transforms.combinators import chain, identity
from optgrad.transforms.combine import mix
from optgrad.transforms.hyperparameters import Hyperparameter, checked
from optgrad.transforms.leaves import Mask
from optgrad.transforms.moments import scale_by_momentum
from optgrad.transforms.normalization import scale_by_sign
from optgrad.transforms.rate import scale_by_learning_rate
from optgrad.transforms.regularization import add_decayed_weights
from optgrad.transforms.stage import Stage


@checked
def lion(
    learning_rate: Hyperparameter,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.99,
    mu_dtype: Any = None,
    weight_decay: Hyperparameter = 1e-3,
    mask: Mask | None = None,
) -> Stage:
    """Lion: the sign of a blend of the past momentum and the gradient.

        w = w − learning_rate·(sign(b1·m + (1 − b1)·g) + weight_decay·w)
        m = b2·m + (1 − b2)·g

    Chen et al. (2023), "Symbolic Discovery of Optimization Algorithms".

    Args:
        learning_rate: The rate, or a schedule.
        b1: The weight of m in the blend.
        b2: The decay of m.
        mu_dtype: How m is stored. By default like the parameters, but at least float32.
        weight_decay: The strength of the decay, which the rate multiplies.
        mask: Which leaves decay, such as `matrices_only`. By default all do.

    Examples:
        >>> optimizer = lion(0.1, weight_decay=0.25)
        >>> update, _ = optimizer.update(4.0, optimizer.init(2.0), 2.0)
        >>> print(f"{update:.3f}")
        -0.150
    """
    return chain(
        mix(scale_by_momentum(b2, delayed=True, dtype=mu_dtype), identity(), b1),
        scale_by_sign(),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
