"""NNX idioms, each against the calls that its author would write."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import optgrad as og
from tests.tasks.loops import (
    EVALUATION_KEY,
    INIT_KEY,
    TRAIN,
    VALIDATION,
    assert_close,
    check_against_loop,
    run,
    trace,
)

# The default, a truncated normal, takes most of the time to compile a model this small.
Linear = functools.partial(nnx.Linear, kernel_init=nnx.initializers.uniform(0.5))
GROUPS = nnx.Param, nnx.RngState, ...


class Count(nnx.Variable):
    pass


class Record(nnx.Variable):
    pass


def task_of(make):
    return og.tasks.from_nnx(make, TRAIN, validation=VALIDATION)


def check(make, train, evaluate):
    """`train(model, x, key)` and `evaluate(model, x)` each set the mode and give logits."""
    graph, params, streams, state = nnx.split(make(nnx.Rngs(INIT_KEY)), *GROUPS)

    def merge(params, state):
        return nnx.merge(graph, params, streams, state, copy=True)

    def step(params, state, x, key):
        model = merge(params, state)
        logits = train(model, x, key)
        nnx.pop(model, nnx.Intermediate, Record)
        return logits, nnx.split(model, *GROUPS)[3]

    model, trained = check_against_loop(
        task_of(make), lambda: (params, state), step, lambda p, s, x: evaluate(merge(p, s), x)
    )
    _, actual_params, _, actual_state = nnx.split(model, *GROUPS)
    assert_close(jax.tree.leaves([actual_params, actual_state]), jax.tree.leaves(trained))
    return model


def train_reseeded(model, x, key):
    model.train()
    nnx.reseed(model, default=key, policy="match_shape")
    return model(x)


def evaluate_reseeded(model, x):
    model.eval()
    nnx.reseed(model, default=EVALUATION_KEY, policy="match_shape")
    return model(x)


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.position, self.order = jnp.sin(jnp.arange(3.0)), np.array([2, 0, 1])
        self.projection = rngs.uniform((3, 3))
        self.calls, self.norm = Count(jnp.zeros(())), nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.first, self.tied, self.out = (Linear(3, n, rngs=rngs) for n in (3, 3, 2))
        self.tied.kernel = self.first.kernel

    def __call__(self, x):
        self.calls[...] += 1
        x = self.norm(x[:, self.order] @ self.projection) + self.position
        self.sow(nnx.Intermediate, "hidden", x)
        self.sow(Record, "size", x.sum())
        return self.out(self.tied(self.first(self.perturb("nudge", x)))) / self.calls[...]


@pytest.mark.filterwarnings(r"ignore:\s*Using 'Module.(sow|perturb)")
def test_arrays_and_variables_are_carried_records_are_dropped_and_weights_stay_tied():
    model = check(Stateful, train_reseeded, evaluate_reseeded)
    assert model.calls[...] == 3
    assert model.tied.kernel is model.first.kernel
    assert_close(model.position, np.sin([0, 1, 2]))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.drop = Linear(3, 3, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        self.position = jnp.sin(jnp.arange(3.0))

    def __call__(self, x):
        return self.drop(self.linear(x + self.position))


class Stack(nnx.Module):
    def __init__(self, rngs):
        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def layers(rngs):
            return Block(rngs)

        self.layers, self.out, self.rngs = layers(rngs), Linear(3, 2, rngs=rngs), rngs

    def __call__(self, x):
        through = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
        return self.out(through(x, self.layers) + self.rngs.uniform(x.shape))


def test_held_streams_are_reseeded_in_a_scanned_stack_and_for_sampling_in_evaluation():
    check(Stack, train_reseeded, evaluate_reseeded)


class TakesStreams(nnx.Module):
    def __init__(self, rngs):
        self.drop, self.out = nnx.Dropout(0.5), Linear(3, 2, rngs=rngs)

    def __call__(self, x, rngs=None):
        if rngs is not None:
            x += rngs.noise.uniform(x.shape)
        return self.out(self.drop(x, rngs=rngs))


def test_optional_streams_are_passed_in_training_only():
    def evaluate(model, x):
        model.eval()
        return model(x)

    check(TakesStreams, lambda model, x, key: model(x, nnx.Rngs(key)), evaluate)


def model_with(call, **attributes):
    """A function that makes a module with this `__call__` and these attributes."""

    def make(rngs):
        model = type("Model", (nnx.Module,), {"__call__": call})()
        for name, value in attributes.items():
            setattr(model, name, value(rngs) if callable(value) else value)
        return model

    return make


def losses(make):
    """The sum of the outputs, in training and in evaluation, for an input of one."""
    batch = jnp.ones((1, 1)), jnp.zeros(1)
    task = og.tasks.from_nnx(make, batch, loss=lambda outputs, y: outputs.sum())
    both = jax.jit(lambda: [task.loss(*task.init(INIT_KEY), batch, k)[0] for k in (INIT_KEY, None)])
    return [float(value) for value in both()]


class Viewed(nnx.Module):
    def set_view(self, train=None):
        self.factor = 2 if train else 1

    def __call__(self, x):
        return x * self.factor


class HoldsItsMode(nnx.Module):
    def __init__(self, rngs):
        self.deterministic = False

    def train(self):
        self.deterministic = True

    def __call__(self, x):
        return x * (1 + self.deterministic)


def nested(make):
    return lambda rngs: nnx.Sequential(make(rngs))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (model_with(lambda self, x: x * (1 + self.train), train=False), [2, 1]),
        (nested(model_with(lambda self, x: x * (1 + self.training), training=True)), [2, 1]),
        (model_with(lambda self, x, *, inference: x * (2 - inference)), [2, 1]),
        (nested(lambda rngs: Viewed()), [2, 1]),
        (HoldsItsMode, [2, 2]),
    ],
)
def test_the_mode_reaches_attributes_arguments_and_views(make, expected):
    assert losses(make) == expected


def test_streams_that_evaluation_needs_come_from_a_fixed_key():
    expected = [float(nnx.Rngs(key).uniform()) for key in (INIT_KEY, EVALUATION_KEY)]
    assert losses(model_with(lambda self, x, rngs: x * rngs.uniform())) == expected


def test_a_parameter_behind_stop_gradient_does_not_decay():
    make = model_with(
        lambda self, x: self.out(x * jax.lax.stop_gradient(self.table[...])),
        table=lambda rngs: nnx.Param(jnp.ones(3)),
        out=lambda rngs: Linear(3, 2, rngs=rngs),
    )
    model = run(task_of(make), og.adamw(0.1, weight_decay=1.0)).params()
    assert (model.table[...] == 1).all()
    assert (model.out.bias[...] != 0).all()


def counts_in_python(self, x):
    self.calls += 1
    return x


def fills_late(self, x):
    self.mean.set_value(x.mean(0))
    return x


def builds_late(self, x):
    self.scale = nnx.Param(jnp.ones(()))
    return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (model_with(counts_in_python, calls=0), "attribute calls.*nnx.Variable"),
        (model_with(fills_late, mean=lambda rngs: Count(None)), "shapes in mean.*final shape"),
        (model_with(builds_late), "variable scale.*__init__"),
        (model_with(lambda self, x: x, mode="train"), "mode='train'"),
    ],
)
def test_what_cannot_be_carried_or_switched_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(task_of(make))
