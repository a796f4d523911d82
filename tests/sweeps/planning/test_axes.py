"""A traced axis gives what its plain values do."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optgrad as og
from tests.toys import parabola, sweep

LONG = np.linspace(0.1, 0.9, 33).tolist()


def caught(x):
    try:
        return 0.5 if x > 0.6 else x
    except jax.errors.TracerBoolConversionError:
        return x


# From an axis's value to a rate: the values, and how many programs they need.
RATES = {
    "a test of the type": (lambda x: x if isinstance(x, float) else 0.5, [0.1, 0.2, 0.3], 3),
    "a guarded band": (lambda x: 0 if isinstance(x, float) and 0.3 < 2 * x < 0.4 else x, LONG, 6),
    "one guarded value": (lambda x: 0 if np.isscalar(x) and x == LONG[7] else x, LONG, 2),
    "a test in C": (
        lambda x: 1 if type(x) is float and math.isclose(x, 0.2) else x,
        [0.1, 0.2, 0.3],
        3,
    ),
    "a caught error": (caught, [0.1, 0.2, 0.3, 0.4, 0.5, 0.7], 2),
    "ints among floats": (lambda x: 0.5 if isinstance(x, int) else x, [0.1, 0, 0.3], 2),
    "a large square": (lambda n: (n * n + 1) % 7 / 10, [70001, 3, 4, 5, 6, 99999], 1),
    "a square beyond float64": (lambda n: (n**3 + 1) % 7 / 10, [1234567, 3], 2),
    "a negative power": (lambda k: 10**k, [-2, -1], 1),
    "a complement": (lambda b: 1e7 * (1 - b), [1 - 1e-8, 1 - 3e-8, 1 - 7e-8], 1),
    "a floor": (lambda x: x // 0.1 / 10, [0.1, 0.3, 0.5, 0.6, 0.7, 0.9], 1),
    "a ceiling in JAX": (lambda x: jnp.ceil(100 * x) / 20, [0.01, 0.03, 0.07, 0.1, 0.14], 1),
    "an overflow in JAX": (lambda n: (jnp.asarray(n) * n + 1) % 7 / 10, [3, 4, 5, 70001, 70002], 3),
    "an array": (lambda x: jnp.interp(0.5, jnp.arange(2.0), jnp.array([0, x])), LONG, 1),
    "a set": (lambda x: 1 if isinstance(x, float) and x in {LONG[3]} else x, LONG[:6], 6),
    "rounding": (lambda x: round(10 * x) / 10, [0.25, 0.35, 0.45], 1),
}


@pytest.mark.parametrize("name", RATES)
def test_each_value_gets_the_rate_that_python_gives_it(name):
    rate, values, programs = RATES[name]
    plan = og.plan(parabola(), lambda x: optax.sgd(rate(x)), og.grid(x=values), steps=1)
    assert len(plan.groups) <= programs
    losses = og.run(plan, progress=False).data.train_loss.values.ravel()
    np.testing.assert_allclose(losses, [(1 - rate(x)) ** 2 / 2 for x in values], 1e-5, 1e-9)


def test_clipping_that_only_a_plain_value_turns_on():
    def optimizer(c):
        return optax.chain(optax.clip(c) if isinstance(c, float) else optax.identity(), og.sgd(0.5))

    plan = og.plan(parabola(), optimizer, og.grid(c=[1e-3, 0.1, 1.0]), steps=1)
    assert "c could not be traced: the code computes something else from a plain" in repr(plan)
    losses = og.run(plan, progress=False).data.train_loss
    np.testing.assert_allclose(losses[:, 0, 0], (1 - losses.c / 2) ** 2 / 2, rtol=1e-6)


@pytest.mark.parametrize("part", ["init", "loss", "metrics", "train"])
def test_any_part_of_a_task_may_tell_a_tracer_from_a_number(part):
    def task(scale):
        seen = dict.fromkeys(["init", "loss", "metrics", "train"], 1.0)
        seen[part] = scale if isinstance(scale, float) else 1.0
        return og.Task(
            lambda key: seen["init"],
            lambda w, x, key: seen["loss"] * w * x.mean(),
            np.full(2, seen["train"]),
            metrics=lambda w, x: {"error": seen["metrics"] * seen["loss"] * w * x.mean()},
        )

    result = sweep(task, og.sgd(0.0), og.grid(scale=[1.0, 2.0, 3.0]), steps=1)
    assert result.data.train_error.values.ravel().tolist() == [1, 2, 3]


def test_arithmetic_inside_a_branch_is_checked_for_every_value():
    def optimizer(b):
        def update(g, state, params):
            return lax.cond(g > 0, lambda: -(1 - b) * 1e6 * g, lambda: g), state

        return optax.GradientTransformation(optax.init_empty_state, update)

    values = np.array([1 - 2**-20, 1 - 7e-7, 1 - 3e-7, 1 - 2e-7, 1 - 2**-23])
    losses = sweep(parabola(), optimizer, og.grid(b=values), steps=1).data.train_loss
    np.testing.assert_allclose(losses[:, 0, 0], (1 - (1 - values) * 1e6) ** 2 / 2, rtol=1e-3)


@pytest.mark.parametrize("rates", [[0, 0.5], [0, 1]])
def test_a_whole_number_may_stand_where_only_a_float_works(rates):
    def task(rate):
        def loss(x, batch, key):
            return x if key is None else x * jax.random.bernoulli(key, 1 - rate)

        return og.Task(lambda key: 0.0, loss)

    losses = sweep(task, og.sgd(1.0), og.grid(rate=rates), steps=400).data.train_loss
    np.testing.assert_allclose(losses[:, 0, 0] / -400, 1 - np.array(rates), atol=0.08)


def test_the_plan_says_why_an_axis_is_not_traced():
    def task(size):
        return og.Task(lambda key: jnp.ones(size), lambda x, batch, key: x.sum())

    plan = og.plan(task, og.sgd, og.grid(size=[1, 2], learning_rate=[0.1, 0.2]), steps=1)
    assert "size could not be traced: TypeError: Shapes must be" in repr(plan)
    assert "learning_rate could not" not in repr(plan)


@pytest.mark.parametrize("name", ["sgd", "adamw", "adagrad", "lion", "lamb", "muon"])
def test_our_own_optimizers_and_tasks_need_one_program(name):
    def optimizer(lr, warmup, decay):
        rate = og.warmup_cosine(lr, warmup, 100)
        return og.chain(og.add_decayed_weights(decay), getattr(og, name)(rate))

    space = og.grid(lr=[0.1, 1], warmup=[0, 10], decay=[0, 0.1], dropout=[0, 0.5])
    assert len(og.plan(og.tasks.digits, optimizer, space, steps=100).groups) == 1


@pytest.mark.parametrize("make", [og.soap, og.shampoo])
def test_a_frequency_and_a_schedules_lengths_need_one_program(make):
    def optimizer(lr, b2, every, decay):
        rate = og.warmup_stable_decay(lr, 5, 100, decay)
        return make(rate, b2=b2, precondition_frequency=every)

    space = og.grid(lr=[0.1, 0.01], b2=[0.9, 0.99], every=[2, 5], decay=[10, 20])
    assert len(og.plan(og.tasks.moons(), optimizer, space, steps=100).groups) == 1
