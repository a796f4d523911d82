"""`og.learning_rate` is the size of the step on a gradient of 1, or else an error."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from optax import contrib, inject_hyperparams

import optgrad as og

A, B = {"a": True, "b": False}, {"a": False, "b": True}
ONES = {"a": jnp.ones(()), "b": jnp.ones(())}


def plateau():
    return contrib.reduce_on_plateau(factor=0.5, patience=1)


def factor(value):
    return og.scale_by_learning_rate(value, flip_sign=False)


def with_plateau(learning_rate, library=og):
    return optax.chain(library.sgd(learning_rate), plateau())


FALLING = og.linear_decay(1.0, 10)
KNOWN = {
    "plateau": og.chain(og.adam(0.1), plateau()),
    "before the rate": og.chain(og.scale_by_adam(), plateau(), og.constant(0.1)),
    "two factors": optax.chain(og.sgd(FALLING), factor(FALLING), plateau()),
    "two rates": optax.chain(og.sgd(0.1), FALLING, optax.scale(-1)),
    "no sign": optax.chain(factor(FALLING), optax.scale(-1)),
    "named": optax.named_chain(("z", og.sgd(0.1)), ("a", plateau())),
    "MultiSteps": og.chain(optax.MultiSteps(with_plateau(0.1), 2)),
    "apply_if_finite": og.chain(optax.apply_if_finite(plateau(), 2), og.sgd(0.1)),
    "injected": optax.chain(inject_hyperparams(optax.sgd)(FALLING), plateau()),
    "injected around ours": inject_hyperparams(with_plateau)(0.1),
    "injected around theirs": inject_hyperparams(with_plateau, "library")(0.1, optax),
    "injected and halved": inject_hyperparams(lambda learning_rate: og.sgd(learning_rate / 2))(1.0),
    "an injected scale": optax.chain(og.sgd(0.1), inject_hyperparams(optax.scale)(FALLING)),
    "another branch's factor": og.split(A, og.sgd(0.1), with_plateau(0.3)),
    "masks": optax.chain(optax.masked(og.sgd(0.1), A), optax.masked(og.sgd(0.3), B), plateau()),
    "line search": optax.chain(og.sgd(4.0), optax.scale_by_backtracking_linesearch(20)),
}


@pytest.mark.parametrize("name", KNOWN)
def test_the_rate_is_the_one_in_effect(name):
    optimizer = optax.with_extra_args_support(KNOWN[name])

    def loss(params):
        return (params["a"] ** 2 + params["b"] ** 2) / 2

    def step(state, _):
        updates, state = optimizer.update(ONES, state, ONES, value=1.0, grad=ONES, value_fn=loss)
        return state, (-updates["a"], og.learning_rate(state))

    steps, rates = jax.lax.scan(step, optimizer.init(ONES), length=4)[1]
    assert float(rates[-1]) == pytest.approx(float(steps[-1]), rel=1e-5)


UNKNOWN = [
    (optax.chain(og.adam(0.1), optax.scale_by_schedule(FALLING)), "scale_by_schedule does not"),
    (og.chain(og.adam(0.1), optax.scale(0.5)), "optax.scale does not record"),
    (og.chain(inject_hyperparams(optax.sgd)(0.1), optax.scale(0.5)), "optax.scale does not"),
    (og.chain(plateau(), og.adam(0.1)), "Move the factor after"),
    (og.chain(og.adam(0.1), optax.masked(plateau(), B)), "only some leaves"),
    (inject_hyperparams(contrib.dog)(1.0), "tunes its own"),
    (og.chain(optax.adam(0.1), plateau()), "records no learning rate"),
    (og.chain(optax.adam(0.1), factor(0.5)), "records no learning rate"),
    (contrib.sam(optax.adam(0.1), og.sgd(0.05)), "records no learning rate"),
]


@pytest.mark.parametrize(("optimizer", "message"), UNKNOWN, ids=[each for _, each in UNKNOWN])
def test_a_rate_that_cannot_be_known_is_not_guessed(optimizer, message):
    with pytest.raises(ValueError, match=message):
        og.learning_rate(optimizer.init(ONES))


def test_it_reads_the_state_that_nnx_keeps():
    optimizer = og.chain(og.sgd(0.5), factor(0.5), plateau())
    wrapped = nnx.Optimizer(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optimizer, wrt=nnx.Param)
    assert og.learning_rate(wrapped.opt_state) == 0.25
