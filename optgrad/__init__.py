"""Composable JAX optimizers, and fast sweeps over their hyperparameters."""

from optgrad import tasks
from optgrad.optimizers import adam, adamw, rmsprop, sgd
from optgrad.schedules import (
    Schedule,
    constant,
    cosine_decay,
    exp_decay,
    inverse_sqrt_decay,
    inverse_time_decay,
    linear_decay,
    milestone_decay,
    per_epoch,
    step_decay,
    warmup_cosine,
    with_warmup,
)
from optgrad.sweeps.halving import halving
from optgrad.sweeps.manifest import StoreError
from optgrad.sweeps.plan import Plan, plan
from optgrad.sweeps.probes import grad_norm, update_norm
from optgrad.sweeps.ranking import Best
from optgrad.sweeps.result import Result
from optgrad.sweeps.sampling import log_uniform, random, sobol, uniform
from optgrad.sweeps.space import Space, grid, log_range
from optgrad.sweeps.sweep import load, sweep
from optgrad.sweeps.task import Task
from optgrad.transforms.adaptive import scale_by_adam, scale_by_rms
from optgrad.transforms.combinators import chain, divide_by_root, mix, variance
from optgrad.transforms.moments import mean_square, scale_by_bias_correction, scale_by_momentum
from optgrad.transforms.rate import scale_by_learning_rate
from optgrad.transforms.regularization import add_decayed_weights
from optgrad.transforms.stage import Stage

__all__ = [
    "Best",
    "Plan",
    "Result",
    "Schedule",
    "Space",
    "Stage",
    "StoreError",
    "Task",
    "adam",
    "adamw",
    "add_decayed_weights",
    "chain",
    "constant",
    "cosine_decay",
    "divide_by_root",
    "exp_decay",
    "grad_norm",
    "grid",
    "halving",
    "inverse_sqrt_decay",
    "inverse_time_decay",
    "linear_decay",
    "load",
    "log_range",
    "log_uniform",
    "mean_square",
    "milestone_decay",
    "mix",
    "per_epoch",
    "plan",
    "random",
    "rmsprop",
    "scale_by_adam",
    "scale_by_bias_correction",
    "scale_by_learning_rate",
    "scale_by_momentum",
    "scale_by_rms",
    "sgd",
    "sobol",
    "step_decay",
    "sweep",
    "tasks",
    "uniform",
    "update_norm",
    "variance",
    "warmup_cosine",
    "with_warmup",
]
