"""Optimizers by name, and any optimizer as a function of its peak rate under a schedule."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import optax

from optgrad.optimizers.adam import adam, adamw, ademamix, amsgrad, lamb, nadam
from optgrad.optimizers.adaptive import adagrad, rmsprop
from optgrad.optimizers.matrix import muon, shampoo, soap
from optgrad.optimizers.momentum import sgd
from optgrad.optimizers.schedule_free import schedule_free_adamw, schedule_free_sgd
from optgrad.optimizers.sign import lion
from optgrad.transforms import schedules
from optgrad.transforms.rate import scale_by_learning_rate

_DIAGONAL = (rmsprop, adam, adamw, nadam, amsgrad, ademamix, adagrad, lion, lamb)
_OTHERS = (muon, soap, shampoo, schedule_free_sgd, schedule_free_adamw)
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "sgd": functools.partial(sgd, momentum=0.9),
    "nesterov": functools.partial(sgd, momentum=0.9, nesterov=True),
    **{each.__name__: each for each in (*_DIAGONAL, *_OTHERS)},
}
# Each is a function of the peak rate, the steps of warmup, and all steps.
SCHEDULES: dict[str, Callable[..., Any]] = {
    "cosine": schedules.warmup_cosine,
    "linear": lambda lr, warmup, total: schedules.warmup_stable_decay(
        lr, warmup, total, total - warmup
    ),
    "wsd": lambda lr, warmup, total: schedules.warmup_stable_decay(lr, warmup, total, total // 5),
    "constant": lambda lr, warmup, total: schedules.with_warmup(schedules.constant(lr), warmup),
    "none": lambda lr, warmup, total: lr,
}
# The names by which an optimizer takes its learning rate, in order of preference.
_RATE_NAMES = ("learning_rate", "lr", "step_size", "stepsize", "rate", "schedule")


def rate_parameter(name: str, optimizer: Any) -> inspect.Parameter:
    """The argument by which an optimizer's function takes its learning rate."""
    if not callable(optimizer) or hasattr(optimizer, "update"):
        raise TypeError(
            f"The optimizer {name} must be a function of learning_rate, but is of type "
            f"{type(optimizer).__name__}. Name the function that makes it."
        )
    parameters = inspect.signature(optimizer).parameters
    for known in _RATE_NAMES:
        if known in parameters:
            return parameters[known]
    named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    # Under another name, the rate is the only argument, or the first and has no default.
    is_open = len(named) < len(parameters)
    if named and (named[0].default is named[0].empty or (len(named) == 1 and not is_open)):
        return named[0]
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return inspect.Parameter("learning_rate", inspect.Parameter.KEYWORD_ONLY)
    if is_open and not named:
        return inspect.Parameter("learning_rate", inspect.Parameter.POSITIONAL_ONLY)
    raise TypeError(
        f"The optimizer {name} takes ({', '.join(parameters)}), and it is not clear which is the "
        "learning rate. Call that argument learning_rate."
    )


def scheduled(
    name: str, optimizer: Callable[..., Any], schedule: str | None = None
) -> Callable[..., Any]:
    """The optimizer as a function of its peak rate `lr`, its warmup and its own arguments.

    The warmup is a tenth of the run. The schedule is by default a cosine, but a function with
    `schedule_free` in its name gets a constant, and one that needs `total_steps` makes its own.
    """
    rate, parameters = rate_parameter(name, optimizer), inspect.signature(optimizer).parameters
    needed = [
        x
        for x in ("warmup_steps", "total_steps")
        if x in parameters and parameters[x].default is rate.empty
    ]
    is_free = "schedule_free" in getattr(getattr(optimizer, "func", optimizer), "__name__", "")
    usual = "constant" if is_free else "none" if "total_steps" in needed else "cosine"
    make_schedule = SCHEDULES[schedule or usual]

    def make(lr: float, total_steps: int, warmup_steps: int | None = None, **others: Any) -> Any:
        warmup_steps = total_steps // 10 if warmup_steps is None else warmup_steps
        lengths = {"warmup_steps": warmup_steps, "total_steps": total_steps}
        others |= {each: lengths[each] for each in needed}

        def with_rate(value: Any) -> Any:
            if rate.kind is rate.POSITIONAL_ONLY:
                return optimizer(value, **others)
            return optimizer(**{rate.name: value}, **others)

        try:
            return with_rate(make_schedule(lr, warmup_steps, total_steps))
        except TypeError:
            # Code such as `optax.scale(-lr)` needs a number, so the schedule scales its steps.
            shape = make_schedule(1.0, warmup_steps, total_steps)
            return optax.chain(with_rate(lr), scale_by_learning_rate(shape, flip_sign=False))

    ours = list(inspect.signature(make).parameters.values())[:-1]
    theirs = [
        p
        for p in parameters.values()
        if p.name not in (rate.name, *(x.name for x in ours)) and p.kind is not p.VAR_POSITIONAL
    ]
    named = [
        p if p.kind is p.VAR_KEYWORD else p.replace(kind=p.KEYWORD_ONLY) for p in ours + theirs
    ]
    make.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    return make
