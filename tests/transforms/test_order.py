"""`og.chain` refuses the orders that climb, whoever made the stages, and no others."""

import copy

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax import contrib

import optgrad as og
from tests.toys import parabola, sweep

DECAY = og.cosine_decay(1.0, 10)
WARMUP = optax.linear_schedule(0.0, 0.1, 5)
A, B = {"a": True, "b": False}, {"a": False, "b": True}
LABELS = {"a": "first", "b": "second"}


def moved(transform, steps=6):
    """How far each weight goes under a gradient of 1. Downhill is negative."""
    transform = optax.with_extra_args_support(transform)
    grads = start = {"a": jnp.ones(2), "b": jnp.ones(2)}

    def step(carry, _):
        params, state = carry
        updates, state = transform.update(grads, state, params, value=1.0)
        return (optax.apply_updates(params, updates), state), None

    (params, _), _ = jax.lax.scan(step, (start, transform.init(start)), length=steps)
    return np.concatenate([params["a"], params["b"]]) - 1


CLIMBS = {
    "theirs, ours": (optax.adam(0.1), DECAY),
    "a rate of 1": (optax.sgd(1.0), DECAY),
    "ours, theirs": (og.sgd(0.1), optax.adamw(0.1)),
    "a negative scale": (og.adam(0.1), optax.scale(-0.1)),
    "Optax's idiom": (og.scale_by_adam(), DECAY, optax.scale(-1)),
    "two of theirs": (optax.sgd(0.1), optax.clip(1.0), optax.sgd(0.1)),
    "from a warmup": (optax.adam(WARMUP), DECAY),
    "a negative schedule": (optax.scale_by_schedule(lambda t: -WARMUP(t)), DECAY),
    "nested": (optax.chain(optax.clip(1.0), optax.chain(og.adam(0.1), DECAY)),),
    "named": (optax.named_chain(("adam", optax.adam(0.1))), DECAY),
    "MultiSteps": (optax.MultiSteps(optax.adam(0.1), 3), DECAY),
    "apply_if_finite": (optax.apply_if_finite(og.adam(0.1), 3), DECAY),
    "injected": (optax.inject_hyperparams(optax.adam)(WARMUP), DECAY),
    "injected into ours": (optax.inject_hyperparams(og.adam)(DECAY), optax.sgd(0.1)),
    "partition": (
        optax.partition({"first": optax.sgd(0.1), "second": optax.set_to_zero()}, LABELS),
        DECAY,
    ),
    "masked": (optax.masked(optax.sgd(0.1), A), DECAY),
    "one mask twice": (optax.masked(optax.sgd(0.1), A), optax.masked(og.sgd(0.1), A)),
    "split": (og.split(A, optax.sgd(0.1), optax.adam(0.1)), DECAY),
    "mix": (og.mix(optax.sgd(0.1), og.adam(0.1), 0.5), DECAY),
    "no rate stage": (contrib.prodigy(), DECAY),
    "schedule-free": (contrib.schedule_free_sgd(0.1), DECAY),
}
DESCENDS = {
    "a factor": (og.adam(0.1), optax.scale_by_schedule(WARMUP), optax.scale(0.5)),
    "our schedule as a factor": (optax.adam(0.1), optax.scale_by_schedule(DECAY)),
    "plateau": (optax.adam(0.1), contrib.reduce_on_plateau()),
    "plumbing": (og.adam(0.1), optax.clip(1), optax.ema(0.9), optax.apply_every(2)),
    "zero_nans": (optax.sgd(0.1), optax.zero_nans()),
    "no rate in theirs": (optax.adadelta(), DECAY),
    "flipped back": (optax.adam(0.1), optax.scale(-1), DECAY),
    "sized later": (optax.sgd(1.0, 0.9), og.scale_by_sign(), optax.scale(0.1)),
    "two masks": (optax.masked(optax.sgd(0.1), A), optax.masked(og.adamw(0.1), B)),
    "a masked decay": (
        optax.masked(optax.sgd(0.1), A),
        og.add_decayed_weights(0.1, B),
        optax.masked(optax.sgd(0.1), B),
    ),
    "in turn": (
        optax.conditionally_transform(optax.sgd(0.1), lambda t: t < 3),
        optax.conditionally_transform(optax.adam(0.1), lambda t: t >= 3),
    ),
    "a negative decay": (optax.fromage(optax.constant_schedule(0.1)),),
}


@pytest.mark.parametrize("name", CLIMBS)
def test_a_chain_that_climbs_is_refused(name):
    assert moved(optax.chain(*CLIMBS[name])).max() > 0
    with pytest.raises(ValueError, match="would climb"):
        og.chain(*CLIMBS[name])


@pytest.mark.parametrize("name", DESCENDS)
def test_a_chain_that_descends_is_not(name):
    assert moved(og.chain(*DESCENDS[name])).max() < 0


def test_ascent_on_purpose_is_allowed():
    assert moved(og.chain(optax.scale(-1), og.adamw(0.1))).min() > 0


def test_every_optimizer_of_optax_counts_as_one_rate():
    core = """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage
        lamb lars lbfgs lion novograd polyak_sgd radam rmsprop rprop sgd sign_sgd sm3 yogi"""
    others = """acprop ademamix adopt cocob dadapt_adamw dog dowg galore madgrad momo momo_adam muon
        prodigy schedule_free_adamw sophia"""
    optimizers = [getattr(optax, name)(0.1) for name in core.split()]
    optimizers += [getattr(contrib, name)(0.1) for name in others.split()]
    sgd = optax.sgd(0.1)
    optimizers += [contrib.sam(sgd, sgd), contrib.mechanize(sgd), optax.lookahead(sgd, 2, 0.5)]
    for optimizer in optimizers:
        og.chain(optax.clip(1.0), optimizer)
        with pytest.raises(ValueError, match="would climb"):
            og.chain(optimizer, DECAY)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ((optax.adam(0.1), og.add_decayed_weights(0.1)), "grow the weights"),
        ((og.adam(0.1), optax.add_decayed_weights(0.1, A)), "grow the weights"),
        ((og.muon(0.1), og.add_decayed_weights(0.1, A)), "grow the weights"),
        ((og.sgd(0.1), optax.scale_by_adam()), "cancel the rate"),
        ((og.proximal_l1(0.1, 0.1), optax.sgd(0.1)), "Move it to the end"),
    ],
)
def test_other_misplaced_stages_are_refused_beside_those_of_optax(stages, message):
    with pytest.raises(ValueError, match=message):
        og.chain(*stages)


def test_a_sweep_refuses_a_traced_rate_that_climbs():
    with pytest.raises(ValueError, match="would climb"):
        sweep(parabola(), lambda lr: og.chain(optax.adam(lr), DECAY), og.grid(lr=[1, 2]), steps=1)


def test_building_runs_no_stage_and_leaves_no_trace(compilations, capsys):
    calls = []
    own = optax.GradientTransformation(calls.append, lambda *arguments: calls.append(arguments))
    noisy = optax.scale_by_schedule(lambda t: jax.debug.print("step") or 1.0)
    og.chain(own, optax.clip(1.0), optax.adam(WARMUP), noisy)
    assert (calls, compilations, capsys.readouterr().out) == ([], [], "")

    def build(factor):
        schedules = WARMUP, lambda t: factor * t
        og.chain(og.adam(), *map(optax.scale_by_schedule, schedules), optax.scale(factor))

    assert not jax.make_jaxpr(jax.vmap(build))(np.ones(2)).eqns


class Holder(eqx.Module):
    stage: og.Stage


class LinenHolder(nn.Module):
    stage: og.Stage

    def __call__(self):
        return self.stage


class NnxHolder(nnx.Module):
    def __init__(self, stage):
        self.stage = stage


REBUILT = {
    "map": lambda stage: jax.tree.map(lambda leaf: leaf, {"rate": stage})["rate"],
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "equinox": lambda stage: eqx.combine(*eqx.partition(Holder(stage), eqx.is_array)).stage,
    "linen": lambda stage: LinenHolder(stage).apply({}),
    "nnx": lambda stage: nnx.clone(NnxHolder(stage)).stage,
}


@pytest.mark.parametrize("rebuild", REBUILT.values(), ids=REBUILT)
def test_a_stage_that_is_taken_apart_and_rebuilt_is_the_same(rebuild):
    schedule = rebuild(rebuild(og.linear_decay(2.0, 4)))
    assert float(schedule(1)) == 1.5
    assert repr(schedule) == "linear_decay(init=2.0, total_steps=4, end=0.0)"
    with pytest.raises(ValueError, match="b1's init=2"):
        og.adam(b1=schedule)
    optimizer = rebuild(og.sgd(schedule))
    assert repr(og.packed(optimizer)) == repr(og.packed(og.sgd(og.linear_decay(2.0, 4))))
    assert optimizer.update(1.0, optimizer.init(1.0))[0] == -2
    with pytest.raises(ValueError, match="would climb"):
        og.chain(optimizer, schedule)
