"""Optimizers that average their iterates, and so need no decay of the rate."""

from typing import Any

from optgrad.optimizers.momentum import sgd
from optgrad.transforms.adaptive import scale_by_rms
from optgrad.transforms.averaging import schedule_free
from optgrad.transforms.combinators import chain
from optgrad.transforms.hyperparameters import RANGES, Hyperparameter, Number, check_range
from optgrad.transforms.rate import scale_by_learning_rate
from optgrad.transforms.regularization import add_decayed_weights
from optgrad.transforms.schedules import constant, with_warmup
from optgrad.transforms.stage import Stage


def _warmed_up(learning_rate: Hyperparameter, warmup_steps: Number | None) -> Hyperparameter:
    check_range("learning_rate", learning_rate, RANGES["learning_rate"])
    if warmup_steps is None:
        return learning_rate
    return with_warmup(constant(1.0), warmup_steps) * learning_rate


def schedule_free_sgd(
    learning_rate: Hyperparameter = 1.0,
    warmup_steps: Number | None = None,
    b1: Hyperparameter = 0.9,
    weight_decay: Hyperparameter | None = None,
    weight_lr_power: Hyperparameter = 2.0,
    state_dtype: Any = None,
) -> Stage:
    """Gradient descent under `schedule_free`. Evaluate it at `eval_params`, as sweeps do.

        z = z − learning_rate·(g + weight_decay·y)

    Defazio et al. (2024), "The Road Less Scheduled".

    Args:
        learning_rate: The rate after the warmup.
        warmup_steps: The length of a ramp from 0.
        b1: Plays the part of momentum. It must be above 0.
        weight_decay: The strength of the decay, which the rate multiplies.
        weight_lr_power: A step's weight in the average is the largest rate so far, to this power.
        state_dtype: How z is stored. By default like the parameters, but at least float32.

    Examples:
        >>> optimizer = schedule_free_sgd(0.1)
        >>> update, _ = optimizer.update(4.0, optimizer.init(2.0), 2.0)
        >>> print(f"{update:.3f}")
        -0.400
    """
    rate = _warmed_up(learning_rate, warmup_steps)
    decay = [] if weight_decay is None else [add_decayed_weights(weight_decay)]
    return schedule_free(chain(*decay, sgd(rate)), rate, b1, weight_lr_power, state_dtype)


def schedule_free_adamw(
    learning_rate: Hyperparameter = 0.0025,
    warmup_steps: Number | None = None,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    weight_lr_power: Hyperparameter = 2.0,
    state_dtype: Any = None,
) -> Stage:
    """AdamW with `schedule_free` for momentum. Evaluate it at `eval_params`, as sweeps do.

        z = z − learning_rate·(g / (√v̂ + eps) + weight_decay·y)

    v̂ is that of `adam`. Defazio et al. (2024), "The Road Less Scheduled".

    Args:
        learning_rate: The rate after the warmup.
        warmup_steps: The length of a ramp from 0.
        b1: Plays the part of momentum. It must be above 0.
        b2: The decay of v.
        eps: Keeps the divisor away from 0.
        weight_decay: The strength of the decay, which the rate multiplies.
        weight_lr_power: A step's weight in the average is the largest rate so far, to this power.
        state_dtype: How z is stored. By default like the parameters, but at least float32.

    Examples:
        >>> optimizer = schedule_free_adamw(0.1)
        >>> update, _ = optimizer.update(4.0, optimizer.init(2.0), 2.0)
        >>> print(f"{update:.3f}")
        -0.100
    """
    check_range("b2", b2, RANGES["b2"])
    rate = _warmed_up(learning_rate, warmup_steps)
    base = chain(
        scale_by_rms(b2, eps, bias_correction=True),
        add_decayed_weights(weight_decay),
        scale_by_learning_rate(rate),
    )
    return schedule_free(base, rate, b1, weight_lr_power, state_dtype)
