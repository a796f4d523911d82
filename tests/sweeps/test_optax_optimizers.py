"""Every optimizer of Optax's runs in a sweep, and equals a plain loop."""

import inspect
import re

import jax
import numpy as np
import optax
import pytest
from optax import contrib

import optgrad as og
from tests import plain
from tests.toys import X, regression, sweep

# These take the rate first, and need nothing else.
PLAIN = """acprop adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan ademamix adopt
amsgrad dadapt_adamw dog dowg fromage lamb lars lion madgrad muon nadam nadamw novograd
optimistic_adam optimistic_adam_v2 optimistic_gradient_descent prodigy radam rmsprop rprop sgd
sign_sgd signum simplified_ademamix sm3 yogi"""
VALUE = {"extras": lambda value, grads, loss: {"value": value}}
AVERAGE = {"weights": contrib.schedule_free_eval_params}
QUICK_TO_COMPILE = og.Task(
    lambda key: {"w": X[:4]}, lambda params, batch, key: ((params["w"] - X[4:8]) ** 4).mean()
)


def in_optax(name):
    return getattr(optax, name, None) or getattr(contrib, name)


# Each as a function of a rate, with what a plain loop has to know about it.
OPTIMIZERS = {
    **{name: (in_optax(name), {}) for name in PLAIN.split()},
    "cocob": (lambda rate: contrib.cocob(10 * rate), {}),
    "galore": (lambda rate: contrib.galore(rate, rank=2, update_proj_gap=2), {}),
    "noisy_sgd": (lambda rate: optax.noisy_sgd(rate, key=0), {}),
    "mechanize": (lambda rate: contrib.mechanize(optax.adam(rate), s_init=0.1), {}),
    "polyak_sgd": (optax.polyak_sgd, VALUE),
    "momo": (contrib.momo, VALUE),
    "momo_adam": (contrib.momo_adam, VALUE),
    "lbfgs": (
        optax.lbfgs,
        {"extras": lambda value, grads, loss: {"value": value, "grad": grads, "value_fn": loss}},
    ),
    "sophia": (contrib.sophia, {"extras": lambda value, grads, loss: {"obj_fn": loss}}),
    "schedule_free": (lambda rate: contrib.schedule_free(optax.rmsprop(rate), rate), AVERAGE),
    "schedule_free_adamw": (contrib.schedule_free_adamw, AVERAGE),
    "schedule_free_sgd": (contrib.schedule_free_sgd, AVERAGE),
    "sam": (lambda rate: contrib.sam(optax.adam(rate), optax.sgd(0.1)), {}),
    "lookahead": (
        lambda rate: optax.lookahead(optax.adam(rate), 3, 0.5),
        {"weights": lambda state, params: params.slow, "wrap": optax.LookaheadParams.init_synced},
    ),
    "dpsgd": (lambda rate: contrib.dpsgd(rate, 0.5, 0.1, key=0), {"each_example": True}),
}
# The rest of Optax's transformations are parts of an optimizer, or ways to join parts.
PARTS = re.compile(
    r"scale.*|.*clip.*|add_.*|apply_.*|.*chain|conditionally_.*|stateless.*|.*_and_imaginary|"
    r"centralize|differentially_private_aggregate|ema|flatten|freeze|hutchinson.*|identity|"
    r"keep_params_nonnegative|masked|multi_transform|normalize.*|partition|reduce_on_plateau|"
    r"selective_transform|set_to_zero|snapshot|trace|with_extra_args_support|zero_nans|monitor|"
    r"measure_with_ema|inject_.*"
)


def test_the_list_is_whole():
    makers = {
        name
        for module in (optax, contrib)
        for name, value in vars(module).items()
        if inspect.isfunction(value) and not name.startswith("_")
        if "GradientTransformation" in str(inspect.signature(value).return_annotation)
    }
    assert {name for name in makers if not PARTS.fullmatch(name)} <= set(OPTIMIZERS)


@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_sweep_equals_a_plain_loop(name):
    (make, conventions), steps = OPTIMIZERS[name], 6
    task = regression() if "each_example" in conventions else QUICK_TO_COMPILE
    result = sweep(task, lambda lr: make(lr), og.grid(lr=[0.03, 0.1]), steps=steps)
    expected, params = plain.loop(task, make(0.1), 0, [steps], **conventions)
    plain.assert_cell_equals(result.data.sel(lr=0.1), expected)
    np.testing.assert_allclose(result.params(lr=0.1)["w"], params["w"], rtol=1e-4, atol=1e-5)
    assert not np.array_equal(params["w"], task.init(jax.random.key(0))["w"])
