"""Equinox idioms, each against the calls that its author would write."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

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


def task_of(make, **options):
    return og.tasks.from_equinox(make, TRAIN, validation=VALIDATION, **options)


def check(make, train, evaluate):
    """`train(model, state, x, key)` and `evaluate` take one example, and give (logits, state)."""
    make_with_state = eqx.nn.make_with_state(make)
    shapes, _ = eqx.filter_eval_shape(make_with_state, INIT_KEY)
    _, static = eqx.partition(shapes, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def init():
        model, state = make_with_state(INIT_KEY)
        return eqx.filter(model, eqx.is_array), state

    def batched(call, params, state, x, key):
        model = eqx.combine(params, static)
        each = jax.vmap(lambda x, key: call(model, state, x, key), 0, (0, None), "examples")
        return each(x, jax.random.split(key, len(x)))

    model, expected = check_against_loop(
        task_of(make),
        init,
        lambda *arguments: batched(train, *arguments),
        lambda *arguments: batched(evaluate, *arguments, EVALUATION_KEY)[0],
    )
    assert_close(jax.tree.leaves(eqx.filter(model, eqx.is_array)), jax.tree.leaves(expected))


class Stateful(eqx.Module):
    norm: eqx.nn.BatchNorm
    tied: eqx.nn.Shared
    out: eqx.nn.SpectralNorm
    calls: eqx.nn.StateIndex
    drop: eqx.nn.Dropout

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        # The model binds the first of these axes itself.
        self.norm = eqx.nn.BatchNorm(1, ("tokens", "examples"), momentum=0.5, mode="batch")
        pair = [eqx.nn.Linear(3, 3, use_bias=False, key=keys[0])] * 2
        self.tied = eqx.nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight)
        self.out = eqx.nn.SpectralNorm(eqx.nn.Linear(3, 2, key=keys[1]), "weight", key=keys[2])
        self.calls, self.drop = eqx.nn.StateIndex(jnp.zeros(())), eqx.nn.Dropout(0.5)

    def __call__(self, x, key, state):
        calls = state.get(self.calls)
        x, state = jax.vmap(self.norm, (0, None), (0, None), "tokens")(x[:, None], state)
        first, second = self.tied()
        x, state = self.out(second(first(self.drop(x[:, 0], key=key))), state)
        return x * (1 + calls), state.set(self.calls, calls + 1)


def test_state_dropout_and_shared_weights():
    check(
        Stateful,
        lambda model, state, x, key: model(x, key, state),
        lambda model, state, x, key: eqx.nn.inference_mode(model)(x, None, state),
    )


class Sampler(eqx.Module):
    layers: eqx.nn.Linear
    out: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.layers = eqx.filter_vmap(lambda key: eqx.nn.Linear(3, 3, key=key))(keys[1:])
        self.out = eqx.nn.Linear(3, 2, key=keys[0])

    def __call__(self, x, rng):
        x, _ = jax.lax.scan(lambda x, layer: (jnp.tanh(layer(x)), None), x, self.layers)
        return self.out(x + jax.random.uniform(rng, x.shape))


def test_a_scanned_stack_that_samples_in_evaluation_too():
    def call(model, state, x, key):
        return model(x, key), state

    check(Sampler, call, call)


class Table(eqx.Module):
    read: Callable = eqx.field(static=True)
    table: jax.Array
    weight: jax.Array

    def __call__(self, x):
        return self.read(x, self.table) @ self.weight


def with_table(read):
    # Each model holds a new lambda, so no two of their trees are equal.
    return lambda key: Table(lambda x, table: read(x, table), jnp.ones(3), jnp.ones((3, 2)))


def stopped(x, table):
    return x * jax.lax.stop_gradient(table)


def test_a_table_behind_stop_gradient_stays_one_under_adamw_and_a_penalty():
    task = task_of(with_table(stopped), penalty=og.l2_penalty)
    model = run(task, og.adamw(0.1, weight_decay=0.1), steps=100).params()
    assert (model.table == 1).all()
    assert (abs(model.weight) < 0.5).all()


@jax.custom_vjp
def scaled(x, table):
    return x * table


scaled.defvjp(lambda x, table: (x * table, table), lambda table, g: (g * table, None))


def scanned(x, table):
    return jax.lax.scan(jax.checkpoint(lambda x, entry: (stopped(x, entry), None)), x, table)[0]


@pytest.mark.parametrize(
    ("read", "options", "is_trained"),
    [
        (jax.jit(stopped), {}, False),
        (scanned, {}, False),
        (scaled, {}, False),
        (lambda x, table: jnp.where(table > 0, x, 0), {}, False),
        (lambda x, table: x, {}, False),
        (jax.jit(lambda x, table: x), {"penalty": lambda params: params.table.sum()}, True),
        (lambda x, table: stopped(x, table) + table, {}, True),
        # Its gradient is zero at the start, but not for all weights.
        (lambda x, table: x * jax.nn.relu(table - 2), {}, True),
    ],
)
def test_only_what_no_gradient_can_reach_is_a_buffer(read, options, is_trained):
    params, _ = jax.eval_shape(task_of(with_table(read), **options).init, INIT_KEY)
    assert (params.table is not None) == is_trained
    assert params.weight is not None


class StaticMode(eqx.Module):
    inference: bool = eqx.field(static=True, default=False)

    def __call__(self, x, *, key=None):
        return x * (2 - self.inference)


class Training(eqx.Module):
    training: bool

    def __call__(self, x, *, key=None):
        return x * (1 + self.training)


class OptionalKey(eqx.Module):
    def __call__(self, x, key):
        return x if key is None else 2 * x


class Switch(eqx.Module):
    def __call__(self, x, enable_dropout=False):
        return x * (1 + enable_dropout)


@pytest.mark.parametrize(
    "model",
    [
        StaticMode(),
        eqx.nn.Sequential([Training(True)]),
        Training(False),
        eqx.nn.Sequential([StaticMode(inference=True)]),
        # The first layer is frozen in inference mode, in a model that is built for training.
        eqx.nn.Sequential([StaticMode(inference=True), StaticMode()]),
        OptionalKey(),
        Switch(),
    ],
)
def test_the_mode_reaches_fields_and_arguments(model):
    batch = jnp.ones((1, 1)), jnp.zeros(1)
    task = og.tasks.from_equinox(lambda key: model, batch, loss=lambda outputs, y: outputs.sum())
    both = jax.jit(lambda: [task.loss(*task.init(INIT_KEY), batch, k)[0] for k in (INIT_KEY, None)])
    np.testing.assert_array_equal(both(), [2, 1])


class Forgetful(eqx.Module):
    calls: eqx.nn.StateIndex

    def __call__(self, x):
        return x


def test_a_stateful_model_that_takes_no_state_is_refused():
    with pytest.raises(TypeError, match=r"model\(x, state\)"):
        trace(task_of(lambda key: Forgetful(eqx.nn.StateIndex(jnp.zeros(())))))


def test_an_array_that_the_maker_hides_in_a_closure_is_refused():
    def make(key):
        projection = jax.random.normal(key, (3, 3))
        project = eqx.nn.Lambda(lambda x: x @ projection)
        return eqx.nn.Sequential([project, eqx.nn.Linear(3, 2, key=key)])

    with pytest.raises(TypeError, match="in a closure or a static field"):
        trace(task_of(make))
