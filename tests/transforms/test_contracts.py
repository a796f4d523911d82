"""Every public stage, schedule and optimizer, from one table: sound, and equal to its reference."""

import inspect
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optgrad as og
from optgrad.testing import assert_matches, check_transform

INVARIANT = ("scale_invariant", "permutation_equivariant")
DESCENDS = ("descends", "permutation_equivariant")

# What Optax must be told, to do what we do unasked.
OUR_DEFAULTS = {
    "rmsprop": {"eps_in_sqrt": False},
    "scale_by_rms": {"eps_in_sqrt": False},
    "muon": {"muon_weight_dimension_numbers": og.dimension_numbers},
}


class Case(NamedTuple):
    factory: Any
    hyperparams: dict
    reference: Any = None
    checks: dict | None = None


def formula(function):
    """A reference that returns function(g, w) for each leaf."""
    return optax.stateless_with_tree_map(function)


def recurrence(function, start=0.0):
    """A reference that keeps and returns s = function(s, g)."""

    def update(grads, state, params):
        return (jax.tree.map(function, state, grads),) * 2

    return optax.GradientTransformation(lambda p: optax.tree.full_like(p, start), update)


def in_optax(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name, None)


def twin(name, also=("permutation_equivariant",), **hyperparams):
    """A case whose reference is Optax's function of the same name, with the same arguments."""
    defaults = OUR_DEFAULTS.get(name, {})
    return Case(
        getattr(og, name), hyperparams, in_optax(name)(**defaults | hyperparams), {"also": also}
    )


def schedule(name, reference, *fixed, **hyperparams):
    def factory(**values):
        return getattr(og, name)(*fixed, **values)

    return Case(factory, hyperparams, optax.scale_by_learning_rate(reference), {"also": DESCENDS})


def soft_threshold(x, by):
    return jnp.sign(x) * jnp.maximum(abs(x) - by, 0)


def sampled_and_held(frequency, transform):
    def update(grads, state, params):
        step, output, inner = state
        new = transform.update(grads, inner, params)
        output, inner = optax.tree.where(step % frequency == 0, new, (output, inner))
        return output, (step + 1, output, inner)

    return optax.GradientTransformation(lambda p: (0, p, transform.init(p)), update)


def whitening(decay=0.5, matrix_eps=1e-6):
    statistics, roots = og.gram_statistics(decay), og.inverse_root(matrix_eps=matrix_eps)
    return og.precondition(og.identity(), statistics, roots)


MATRIX_METHOD = {
    **{"learning_rate": 0.05, "b1": 0.8, "b2": 0.9, "eps": 1e-7},
    **{"weight_decay": 0.1, "precondition_frequency": 2},
}
line = optax.linear_schedule
TABLE = {
    "identity": twin("identity"),
    "scale_by_momentum": Case(og.scale_by_momentum, {"decay": 0.9}, optax.ema(0.9, debias=False)),
    "mean_square": Case(
        og.mean_square, {"decay": 0.9}, recurrence(lambda v, g: 0.9 * v + 0.1 * g**2)
    ),
    "sum_of_squares": Case(
        og.sum_of_squares,
        {"initial_accumulator_value": 0.5},
        recurrence(lambda s, g: s + g**2, 0.5),
    ),
    "running_max": Case(og.running_max, {}, recurrence(jnp.maximum)),
    "scale_by_bias_correction": Case(
        og.scale_by_bias_correction,
        {"decay": 0.9},
        optax.scale_by_schedule(lambda t: 1 / (1 - 0.9 ** (t + 1.0))),
    ),
    "divide_by_root": Case(
        lambda eps: og.divide_by_root(optax.scale(2.0), og.mean_square(0.0), eps),
        {"eps": 0.1},
        formula(lambda g, w: 2 * g / (abs(g) + 0.1)),
    ),
    "mix": Case(
        lambda decay: og.mix(optax.scale(3.0), og.identity(), decay),
        {"decay": 0.25},
        optax.scale(1.5),
    ),
    "variance": Case(
        lambda: og.variance(optax.scale(0.5), og.mean_square(0.0)),
        {},
        formula(lambda g, w: 0.75 * g**2),
    ),
    "chain": Case(
        lambda decay: og.chain(optax.clip(1.0), optax.trace(decay), og.constant(0.1)),
        {"decay": 0.5},
        optax.chain(optax.clip(1.0), optax.sgd(0.1, 0.5)),
    ),
    "split": Case(
        lambda: og.split(og.matrices_only, optax.scale(2.0), og.scale_by_sign()),
        {},
        formula(lambda g, w: 2 * g if g.ndim > 1 else jnp.sign(g)),
    ),
    "combine": Case(
        lambda k: og.combine(
            lambda a, b, k: a + k * b, og.identity(), optax.scale(2.0), hyperparameters=[k]
        ),
        {"k": 3.0},
        optax.scale(7.0),
    ),
    "per_leaf": Case(lambda k: og.per_leaf(lambda g, k: k * g, k), {"k": 3.0}, optax.scale(3.0)),
    "packed": Case(
        lambda lr: og.packed(og.adamw(lr, weight_decay=0.1, mask=og.matrices_only)),
        {"lr": 0.1},
        optax.adamw(0.1, weight_decay=0.1, mask=og.matrices_only),
    ),
    "scale_by_rms": twin("scale_by_rms", INVARIANT, decay=0.8, eps=1e-7),
    "scale_by_adam": twin("scale_by_adam", INVARIANT, b1=0.8, b2=0.99, eps_root=1e-12),
    "scale_by_sign": twin("scale_by_sign", INVARIANT),
    "scale_by_trust_ratio": twin(
        "scale_by_trust_ratio", min_norm=1e-3, trust_coefficient=0.5, eps=1e-4
    ),
    "orthogonalize": Case(og.orthogonalize, {"eps": 1e-8, "ns_steps": 4}),
    "scale_by_shape": Case(
        og.scale_by_shape,
        {"consistent_rms": 0.2},
        formula(lambda g, w: g * 0.2 * max(g.shape) ** 0.5 if g.ndim == 2 else g),
    ),
    "add_decayed_weights": twin("add_decayed_weights", weight_decay=0.1),
    "add_l2_penalty": Case(og.add_l2_penalty, {"strength": 0.1}, optax.add_decayed_weights(0.2)),
    "add_l1_penalty": Case(
        og.add_l1_penalty, {"strength": 0.1}, formula(lambda g, w: g + 0.1 * w / abs(w))
    ),
    "proximal_l1": Case(
        og.proximal_l1,
        {"strength": 2.0, "learning_rate": 0.3},
        formula(lambda u, w: soft_threshold(w + u, 0.6) - w),
    ),
    "scale_by_learning_rate": twin("scale_by_learning_rate", DESCENDS, learning_rate=0.1),
    "sgd": twin("sgd", DESCENDS, learning_rate=0.1, momentum=0.9),
    "rmsprop": twin(
        "rmsprop", DESCENDS, learning_rate=0.01, decay=0.95, momentum=0.5, centered=True
    ),
    "adam": twin("adam", (*DESCENDS, *INVARIANT), learning_rate=0.01, b1=0.8, b2=0.99, eps=1e-7),
    "adamw": twin("adamw", DESCENDS, learning_rate=0.01, weight_decay=0.1),
    "nadam": twin("nadam", DESCENDS, learning_rate=0.01, b1=0.8),
    "amsgrad": twin("amsgrad", DESCENDS, learning_rate=0.01, b2=0.9),
    "adagrad": twin("adagrad", DESCENDS, learning_rate=0.1, initial_accumulator_value=0.2),
    "lion": twin("lion", DESCENDS, learning_rate=0.01, b1=0.8, b2=0.9),
    "lamb": twin("lamb", DESCENDS, learning_rate=0.01, weight_decay=0.1),
    "muon": twin("muon", DESCENDS, learning_rate=0.01, beta=0.9, weight_decay=0.1),
    "ademamix": twin(
        "ademamix", DESCENDS, learning_rate=0.01, b3=0.99, alpha=3.0, weight_decay=0.1
    ),
    "scale_by_ademamix": twin("scale_by_ademamix", INVARIANT, b3=0.9),
    "schedule_free_sgd": twin(
        "schedule_free_sgd", DESCENDS, learning_rate=0.1, warmup_steps=5, b1=0.8, weight_decay=0.1
    ),
    "schedule_free_adamw": twin(
        "schedule_free_adamw",
        DESCENDS,
        **{"learning_rate": 0.1, "b2": 0.99, "weight_decay": 0.1, "weight_lr_power": 1.0},
    ),
    "schedule_free": Case(
        lambda b1: og.schedule_free(optax.sgd(line(0.1, 0, 99)), line(0.1, 0, 99), b1),
        {"b1": 0.7},
        optax.contrib.schedule_free(optax.sgd(line(0.1, 0, 99)), line(0.1, 0, 99), 0.7),
    ),
    # `test_matrix_methods.py` has the references of these six.
    "soap": Case(og.soap, MATRIX_METHOD, None, {"also": DESCENDS}),
    "shampoo": Case(og.shampoo, MATRIX_METHOD | {"exponent": 0.6}, None, {"also": DESCENDS}),
    "in_eigenbasis": Case(
        lambda frequency: og.in_eigenbasis(og.scale_by_momentum(0.9), frequency=frequency),
        {"frequency": 3},
    ),
    "precondition": Case(
        lambda: og.precondition(og.scale_by_momentum(0.5), og.gram_statistics(), og.inverse_root()),
        {},
    ),
    "gram_statistics": Case(lambda decay: whitening(decay=decay), {"decay": 0.9}),
    "inverse_root": Case(lambda matrix_eps: whitening(matrix_eps=matrix_eps), {"matrix_eps": 0.1}),
    "refresh_every": Case(
        lambda frequency: og.refresh_every(frequency, og.scale_by_momentum(0.5)),
        {"frequency": 2},
        sampled_and_held(2, optax.ema(0.5, debias=False)),
    ),
    "as_matrices": Case(
        lambda decay: og.as_matrices(og.scale_by_momentum(decay), optax.ema(0.5, debias=False)),
        {"decay": 0.5},
        optax.ema(0.5, debias=False),
    ),
    "graft": Case(
        lambda: og.graft(og.scale_by_sign(), optax.scale(2.0)),
        {},
        formula(lambda g, w: jnp.sign(g) * 2 * jnp.sqrt(jnp.sum(g**2) / jnp.sum(g != 0).clip(1))),
    ),
    "cautious": Case(
        lambda: og.cautious(og.per_leaf(lambda g, w: w, reads_weights=True)),
        {},
        formula(lambda g, w: w * (g * w > 0) / jnp.mean(g * w > 0).clip(1e-3)),
    ),
    # On the kit's loss, the gradient grows by as much as the weights move.
    "sam": Case(
        lambda rho: og.sam(og.sgd(0.1), rho),
        {"rho": 0.2},
        optax.stateless(
            lambda g, w: optax.tree.scale(-0.1 - 0.02 / optax.tree.norm(g).clip(1e-30), g)
        ),
        {"also": DESCENDS},
    ),
    "with_ema": Case(lambda decay: og.with_ema(og.sgd(0.1), decay), {"decay": 0.9}, optax.sgd(0.1)),
    "master_weights": Case(
        lambda lr: og.master_weights(og.adam(lr)), {"lr": 0.1}, None, {"also": DESCENDS}
    ),
    "shrink_weights": Case(
        og.shrink_weights,
        {"weight_decay": 2.0, "learning_rate": 0.1},
        formula(lambda u, w: 0.8 * (w + u) - w),
    ),
    "scale_by_leaf": Case(
        lambda k: og.scale_by_leaf(lambda name, w: k**w.ndim),
        {"k": 3.0},
        formula(lambda g, w: 3**g.ndim * g),
    ),
    "join_schedules": Case(
        lambda first, second: og.join_schedules(
            [line(0, 1, 9), 0.5, line(1, 0, 99)], [first, second]
        ),
        {"first": 2, "second": 40},
        optax.sgd(optax.join_schedules([line(0, 1, 9), lambda t: 0.5, line(1, 0, 99)], [2, 40])),
    ),
    "warmup_stable_decay": schedule(
        "warmup_stable_decay",
        lambda t: jnp.interp(t, jnp.array([0, 20, 120, 150]), jnp.array([0, 0.1, 0.1, 0.01])),
        **{"peak": 0.1, "warmup_steps": 20, "total_steps": 150, "decay_steps": 30, "end": 0.01},
    ),
    # The kit's loss has an identity Hessian. A trust region has no reverse-mode derivative.
    "scale_by_newton": Case(og.scale_by_newton, {"damping": 0.25}, optax.scale(0.8)),
    "newton": Case(og.newton, {}, None, {"skip": ["differentiable"], "also": DESCENDS}),
    "random_search": Case(og.random_search, {"step_size": 0.1}, None, {"also": ["descends"]}),
    "constant": schedule("constant", optax.constant_schedule(0.1), value=0.1),
    "step_decay": schedule(
        "step_decay",
        optax.exponential_decay(0.1, 30, 0.7, staircase=True),
        init=0.1,
        every=30,
        factor=0.7,
    ),
    "milestone_decay": Case(
        lambda first, factor: og.milestone_decay(0.1, [first, 90], factor),
        {"first": 2, "factor": 0.3},
        optax.sgd(optax.piecewise_constant_schedule(0.1, {2: 0.3, 90: 0.3})),
    ),
    "exp_decay": schedule(
        "exp_decay", optax.exponential_decay(0.1, 100, np.exp(-1)), init=0.1, rate=0.01
    ),
    "inverse_time_decay": schedule(
        "inverse_time_decay", lambda t: 1 / (10 + t), init=0.1, rate=0.1
    ),
    "inverse_sqrt_decay": schedule(
        "inverse_sqrt_decay", lambda t: 0.1 * (t + 1.0) ** -0.5, init=0.1
    ),
    "linear_decay": schedule(
        "linear_decay", line(0.1, 0.01, 150), init=0.1, total_steps=150, end=0.01
    ),
    "cosine_decay": schedule(
        "cosine_decay",
        optax.cosine_decay_schedule(0.1, 150, 0.1),
        init=0.1,
        total_steps=150,
        end=0.01,
    ),
    "with_warmup": schedule(
        "with_warmup",
        optax.join_schedules([line(0.02, 0.1, 20), line(0.1, 0, 100)], [20]),
        line(0.1, 0, 100),
        warmup_steps=20,
        init=0.02,
    ),
    "warmup_cosine": schedule(
        "warmup_cosine",
        optax.warmup_cosine_decay_schedule(0.001, 0.1, 20, 150, 0.01),
        **{"peak": 0.1, "warmup_steps": 20, "total_steps": 150, "init": 0.001, "end": 0.01},
    ),
    "per_epoch": schedule(
        "per_epoch", lambda t: 0.1 / (1 + t // 2), lambda e: 0.1 / (1 + e), steps_per_epoch=2
    ),
}


def test_every_public_transformation_is_in_the_table():
    functions = {name: getattr(og, name) for name in og.__all__}
    makers = {
        name
        for name, function in functions.items()
        if inspect.isfunction(function)
        and inspect.signature(function).return_annotation in (og.Stage, og.Schedule)
    }
    assert makers == set(TABLE)


@pytest.mark.parametrize("name", TABLE)
def test_is_sound_and_matches_its_reference(name):
    factory, hyperparams, reference, checks = TABLE[name]
    transform = factory(**hyperparams)
    assert isinstance(transform, optax.GradientTransformationExtraArgs)
    check_transform(factory, **checks or {}, **hyperparams)
    if reference:
        assert_matches(transform, reference, steps=300)


@pytest.mark.parametrize(
    "name",
    [k for k, case in TABLE.items() if case.reference and k not in ("scale_by_newton", "sam")],
)
def test_matches_its_reference_eagerly(name):
    factory, hyperparams, reference, _ = TABLE[name]
    rng, runs = np.random.default_rng(0), []
    params, gradients = jnp.ones((3, 2)), list(jnp.asarray(rng.standard_normal((40, 3, 2))))
    for transform in (factory(**hyperparams), reference):
        # The eager steps of Optax's Muon each compile a loop.
        state, updates = transform.init(params), []
        for grads in gradients[: 3 if name == "muon" else None]:
            update, state = transform.update(grads, state, params)
            updates.append(update)
        runs.append(np.array(updates))
    chex.assert_trees_all_close(*runs, rtol=1e-4, atol=1e-5 * abs(runs[1]).max())


rate = optax.cosine_decay_schedule(0.1, 150, 0.1)
VARIANTS = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "nesterov": True}),
    ("rmsprop", {"eps_in_sqrt": True, "initial_scale": 1.0}),
    ("rmsprop", {"bias_correction": True, "momentum": 0.9, "nesterov": True}),
    (
        "rmsprop",
        {"bias_correction": True, "centered": True, "eps_in_sqrt": True, "initial_scale": 1e6},
    ),
    ("adamw", {"nesterov": True, "weight_decay": rate, "mask": og.matrices_only}),
    ("amsgrad", {"bias_correction_mu": False, "bias_correction_nu": False}),
    ("adagrad", {"initial_accumulator_value": 0.0}),
    ("ademamix", {"b3": line(0.9, 0.999, 100), "alpha": line(0, 5, 100)}),
    ("muon", {"nesterov": False, "consistent_rms": 0.2, "adam_learning_rate": 0.3, "adam_b1": 0.5}),
]


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_variants_match_optax(name, options):
    case = twin(name, learning_rate=rate, **options)
    assert_matches(case.factory(**case.hyperparams), case.reference)


@pytest.mark.parametrize(
    "name", [name for name in TABLE if in_optax(name) and name not in ("chain", "muon", "sam")]
)
def test_a_name_shared_with_optax_has_its_arguments_and_defaults(name):
    ours, theirs = (inspect.signature(f).parameters for f in (getattr(og, name), in_optax(name)))
    assert list(ours)[: len(theirs)] == list(theirs)
    changed = {key for key in theirs if ours[key].default != theirs[key].default}
    expected = {
        "adam": "learning_rate",
        "adamw": "learning_rate",
        "rmsprop": "eps_in_sqrt",
        "scale_by_rms": "eps_in_sqrt",
    }
    assert changed == ({expected[name]} if name in expected else set())
