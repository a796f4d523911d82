"""Composable JAX optimizers, and fast sweeps over their hyperparameters."""

from optgrad import tasks, testing
from optgrad.gradient_check import GradientCheck, check_gradient
from optgrad.minimization import Solution, minimize
from optgrad.optimizers import adagrad, adam, adamw, amsgrad, lamb, lion, muon, nadam, rmsprop, sgd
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
    scale_for_batch_size,
    step_decay,
    warmup_cosine,
    with_warmup,
)
from optgrad.second_order.curvature import Curvature, curvature, sharpness
from optgrad.second_order.hessian import hessian
from optgrad.second_order.newton import newton, scale_by_newton
from optgrad.sweeps.halving import halving
from optgrad.sweeps.manifest import StoreError
from optgrad.sweeps.plan import Plan, plan
from optgrad.sweeps.probes import grad_norm, update_norm
from optgrad.sweeps.ranking import Best
from optgrad.sweeps.result import Result
from optgrad.sweeps.sampling import log_uniform, random, sobol, uniform
from optgrad.sweeps.space import Space, grid, log_range
from optgrad.sweeps.sweep import load, run, sweep
from optgrad.sweeps.task import Task
from optgrad.transforms.adaptive import scale_by_adam, scale_by_rms
from optgrad.transforms.combinators import chain, divide_by_root, identity, mix, split, variance
from optgrad.transforms.evaluation import eval_params
from optgrad.transforms.leaves import matrices_only
from optgrad.transforms.moments import (
    mean_square,
    running_max,
    scale_by_bias_correction,
    scale_by_momentum,
    sum_of_squares,
)
from optgrad.transforms.normalization import (
    orthogonalize,
    scale_by_shape,
    scale_by_sign,
    scale_by_trust_ratio,
)
from optgrad.transforms.packing import packed
from optgrad.transforms.per_leaf import per_leaf
from optgrad.transforms.rate import learning_rate, scale_by_learning_rate
from optgrad.transforms.regularization import (
    add_decayed_weights,
    add_l1_penalty,
    add_l2_penalty,
    l1_penalty,
    l2_penalty,
    proximal_l1,
)
from optgrad.transforms.search import random_search
from optgrad.transforms.stage import Stage
from optgrad.version import __version__

__all__ = [
    "Best",
    "Curvature",
    "GradientCheck",
    "Plan",
    "Result",
    "Schedule",
    "Solution",
    "Space",
    "Stage",
    "StoreError",
    "Task",
    "__version__",
    "adagrad",
    "adam",
    "adamw",
    "add_decayed_weights",
    "add_l1_penalty",
    "add_l2_penalty",
    "amsgrad",
    "chain",
    "check_gradient",
    "constant",
    "cosine_decay",
    "curvature",
    "divide_by_root",
    "eval_params",
    "exp_decay",
    "grad_norm",
    "grid",
    "halving",
    "hessian",
    "identity",
    "inverse_sqrt_decay",
    "inverse_time_decay",
    "l1_penalty",
    "l2_penalty",
    "lamb",
    "learning_rate",
    "linear_decay",
    "lion",
    "load",
    "log_range",
    "log_uniform",
    "matrices_only",
    "mean_square",
    "milestone_decay",
    "minimize",
    "mix",
    "muon",
    "nadam",
    "newton",
    "orthogonalize",
    "packed",
    "per_epoch",
    "per_leaf",
    "plan",
    "proximal_l1",
    "random",
    "random_search",
    "rmsprop",
    "run",
    "running_max",
    "scale_by_adam",
    "scale_by_bias_correction",
    "scale_by_learning_rate",
    "scale_by_momentum",
    "scale_by_newton",
    "scale_by_rms",
    "scale_by_shape",
    "scale_by_sign",
    "scale_by_trust_ratio",
    "scale_for_batch_size",
    "sgd",
    "sharpness",
    "sobol",
    "split",
    "step_decay",
    "sum_of_squares",
    "sweep",
    "tasks",
    "testing",
    "uniform",
    "update_norm",
    "variance",
    "warmup_cosine",
    "with_warmup",
]
