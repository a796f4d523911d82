"""A plain training loop, against which the adapters are checked."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optgrad as og
from tests import plain
from tests.toys import X, Y, sweep

STEPS, SEED = 3, 1
INIT_KEY, EVALUATION_KEY = jax.random.key(SEED), jax.random.key(0)
LABELS = (Y > 0).astype(int)
# Off centre, so that batch statistics and running statistics give different outputs.
TRAIN, VALIDATION = (X[:12] + 2, LABELS[:12]), (X[12:20] + 2, LABELS[12:20])
# Unlike Adam, it does not blow the rounding in a zero gradient up into a whole step.
OPTIMIZER = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1))


def step_key(step):
    return plain.step_key(SEED, step)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def assert_close(actual, expected):
    def check(a, b):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)

    jax.tree.map(check, actual, expected)


def run(task, optimizer=OPTIMIZER, steps=STEPS):
    return sweep(
        task, optimizer, og.grid(), steps=steps, seeds=SEED + 1, probes={"batch": lambda loss: loss}
    )


def check_against_loop(task, init, train, evaluate):
    """Compare a sweep with a loop over the whole of TRAIN. Gives both trained models.

    Args:
        task: The adapter's task.
        init: From nothing to (params, state).
        train: From (params, state, x, key) to (logits, state).
        evaluate: From (params, state, x) to logits.
    """

    def loss(params, state, key):
        logits, state = train(params, state, jnp.asarray(TRAIN[0]), key)
        return cross_entropy(logits, TRAIN[1]), state

    def step(carry, number):
        params, state, optimizer_state = carry
        (value, state), grads = jax.value_and_grad(loss, has_aux=True)(
            params, state, step_key(number)
        )
        updates, optimizer_state = OPTIMIZER.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), state, optimizer_state), value

    @jax.jit(compiler_options={"xla_backend_optimization_level": 0})
    def loop():
        params, state = init()
        start = params, state, OPTIMIZER.init(params)
        (params, state, _), losses = jax.lax.scan(step, start, jnp.arange(STEPS))
        logits = evaluate(params, state, jnp.asarray(VALIDATION[0]))
        accuracy = jnp.mean(logits.argmax(-1) == VALIDATION[1])
        return (params, state), [losses, cross_entropy(logits, VALIDATION[1]), accuracy]

    model, expected = loop()
    result = run(task)
    recorded = [
        result.data[name].sel(seed=SEED).values.squeeze()
        for name in ("batch", "val_loss", "val_accuracy")
    ]
    assert_close(recorded, expected)
    return result.params(seed=SEED), model


def trace(task):
    """Trace a sweep of the task, which is when a fault in a model or its labels is refused."""
    return og.plan(task, OPTIMIZER, og.grid(), steps=1)
