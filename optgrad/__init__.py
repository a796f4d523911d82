"""Composable JAX optimizers, and fast sweeps over their hyperparameters."""

from optgrad import tasks, testing
from optgrad.optimizers.adam import adam, adamw, ademamix, amsgrad, lamb, nadam
from optgrad.optimizers.adaptive import adagrad, rmsprop
from optgrad.optimizers.matrix import muon, shampoo, soap
from optgrad.optimizers.momentum import sgd
from optgrad.optimizers.schedule_free import schedule_free_adamw, schedule_free_sgd
from optgrad.optimizers.sign import lion
from optgrad.second_order.hessian.curvature import Curvature, curvature, sharpness
from optgrad.second_order.hessian.gradient_check import GradientCheck, check_gradient
from optgrad.second_order.hessian.matrix import hessian
from optgrad.second_order.newton.minimization import minimize
from optgrad.second_order.newton.solution import Solution, Status
from optgrad.second_order.newton.stages import newton, scale_by_newton
from optgrad.studies.benchmark import benchmark
from optgrad.studies.tuning import tune
from optgrad.studies.verdict import Verdict
from optgrad.sweeps.analysis.ranking import Best
from optgrad.sweeps.analysis.statistics import Comparison
from optgrad.sweeps.planning.plan import Plan
from optgrad.sweeps.planning.planner import plan
from optgrad.sweeps.records.manifest import StoreError
from optgrad.sweeps.result import Result
from optgrad.sweeps.spec.probes import grad_norm, update_norm
from optgrad.sweeps.spec.pruning import halving
from optgrad.sweeps.spec.sampling import log_uniform, random, sobol, uniform
from optgrad.sweeps.spec.space import Space, grid, log_range
from optgrad.sweeps.spec.task import Task
from optgrad.sweeps.sweep import load, run, sweep
from optgrad.transforms.adaptive import scale_by_adam, scale_by_ademamix, scale_by_rms
from optgrad.transforms.averaging import master_weights, schedule_free, with_ema
from optgrad.transforms.combinators import chain, identity, split
from optgrad.transforms.combine import combine, divide_by_root, mix, variance
from optgrad.transforms.decorator import stage
from optgrad.transforms.eigenbasis import in_eigenbasis
from optgrad.transforms.evaluation import eval_params
from optgrad.transforms.gram import gram_statistics, inverse_root, precondition
from optgrad.transforms.hyperparameters import complement, start_count, tick, value_at
from optgrad.transforms.layers import dimension_numbers
from optgrad.transforms.leaf_rates import scale_by_leaf
from optgrad.transforms.leaves import (
    filled_like,
    leafwise,
    masked_leaves,
    matrices_only,
    safe_norm,
    safe_sqrt,
    squared_magnitude,
    trainable,
)
from optgrad.transforms.modifiers import cautious, graft, sam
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
from optgrad.transforms.order import Role
from optgrad.transforms.packing import packed
from optgrad.transforms.per_leaf import per_leaf
from optgrad.transforms.periodic import refresh_every
from optgrad.transforms.rate import learning_rate, scale_by_learning_rate
from optgrad.transforms.regularization import (
    add_decayed_weights,
    add_l1_penalty,
    add_l2_penalty,
    l1_penalty,
    l2_penalty,
    proximal_l1,
    shrink_weights,
)
from optgrad.transforms.rules import print_rules
from optgrad.transforms.schedule import Schedule
from optgrad.transforms.schedules import (
    constant,
    cosine_decay,
    exp_decay,
    inverse_sqrt_decay,
    inverse_time_decay,
    join_schedules,
    linear_decay,
    milestone_decay,
    per_epoch,
    scale_for_batch_size,
    step_decay,
    warmup_cosine,
    warmup_stable_decay,
    with_warmup,
)
from optgrad.transforms.search import loss_function, random_search
from optgrad.transforms.sharding import gathered, sharded_like
from optgrad.transforms.stage import Stage
from optgrad.transforms.views import as_matrices
from optgrad.version import __version__

__all__ = [
    "Best",
    "Comparison",
    "Curvature",
    "GradientCheck",
    "Plan",
    "Result",
    "Role",
    "Schedule",
    "Solution",
    "Space",
    "Stage",
    "Status",
    "StoreError",
    "Task",
    "Verdict",
    "__version__",
    "adagrad",
    "adam",
    "adamw",
    "add_decayed_weights",
    "add_l1_penalty",
    "add_l2_penalty",
    "ademamix",
    "amsgrad",
    "as_matrices",
    "benchmark",
    "cautious",
    "chain",
    "check_gradient",
    "combine",
    "complement",
    "constant",
    "cosine_decay",
    "curvature",
    "dimension_numbers",
    "divide_by_root",
    "eval_params",
    "exp_decay",
    "filled_like",
    "gathered",
    "grad_norm",
    "graft",
    "gram_statistics",
    "grid",
    "halving",
    "hessian",
    "identity",
    "in_eigenbasis",
    "inverse_root",
    "inverse_sqrt_decay",
    "inverse_time_decay",
    "join_schedules",
    "l1_penalty",
    "l2_penalty",
    "lamb",
    "leafwise",
    "learning_rate",
    "linear_decay",
    "lion",
    "load",
    "log_range",
    "log_uniform",
    "loss_function",
    "masked_leaves",
    "master_weights",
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
    "precondition",
    "print_rules",
    "proximal_l1",
    "random",
    "random_search",
    "refresh_every",
    "rmsprop",
    "run",
    "running_max",
    "safe_norm",
    "safe_sqrt",
    "sam",
    "scale_by_adam",
    "scale_by_ademamix",
    "scale_by_bias_correction",
    "scale_by_leaf",
    "scale_by_learning_rate",
    "scale_by_momentum",
    "scale_by_newton",
    "scale_by_rms",
    "scale_by_shape",
    "scale_by_sign",
    "scale_by_trust_ratio",
    "scale_for_batch_size",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_sgd",
    "sgd",
    "shampoo",
    "sharded_like",
    "sharpness",
    "shrink_weights",
    "soap",
    "sobol",
    "split",
    "squared_magnitude",
    "stage",
    "start_count",
    "step_decay",
    "sum_of_squares",
    "sweep",
    "tasks",
    "testing",
    "tick",
    "trainable",
    "tune",
    "uniform",
    "update_norm",
    "value_at",
    "variance",
    "warmup_cosine",
    "warmup_stable_decay",
    "with_ema",
    "with_warmup",
]
