"""What a cell of a sweep must equal: the user's functions, on plain values, in a Python loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optgrad.sweeps.spec.batches import batch_order

# These programs run a few times each, so they are not worth optimizing.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def step_key(seed, step):
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), 2**31 - 1), step)


def _is_a_pair(params):
    return isinstance(params, optax.LookaheadParams)


def loop(
    task,
    optimizer,
    seed,
    recorded,
    *,
    weights=None,
    wrap=None,
    extras=None,
    examples=None,
    each_example=False,
):
    """Each metric at the recorded steps, and the last model that was evaluated.

    Args:
        weights: From (state, params) to the weights to evaluate.
        wrap: Turns the initial parameters into what the optimizer takes.
        extras: From (value, grads, loss function) to further arguments of `update`.
        examples: How many examples to see in all, if the last batch may be short.
        each_example: Whether the optimizer takes a gradient for each example.
    """

    def loss(params, state, batch, key):
        output = task.loss(params, *state, batch, key)
        return (output[0], output[1:]) if task.has_state else (output, ())

    @jit
    def start():
        model = task.init(jax.random.key(seed))
        params, *state = model if task.has_state else (model,)
        return wrap(params) if wrap else params, tuple(state), optimizer.init(params)

    @jit
    def step(params, state, moments, batch, number):
        key, trained = step_key(seed, number), params.fast if _is_a_pair(params) else params
        (value, new_state), grads = jax.value_and_grad(loss, has_aux=True)(
            trained, state, batch, key
        )
        if each_example:
            alone, keys = jax.tree.map(lambda x: x[:, None], batch), jax.random.split(key, size)
            gradient = jax.vmap(jax.grad(loss, has_aux=True), (None, None, 0, 0))
            grads, _ = gradient(trained, state, alone, keys)
        more = extras(value, grads, lambda p: loss(p, state, batch, key)[0]) if extras else {}
        updates, moments = optimizer.update(grads, moments, params, **more)
        return optax.apply_updates(params, updates), new_state, moments

    @jit
    def evaluate(params, state, moments, splits):
        params, values = weights(moments, params) if weights else params, {}
        for split, data in splits.items():
            own = task.metrics(params, *state, data) if task.metrics else {}
            own = {"loss": loss(params, state, data, None)[0], **own}
            values |= {f"{split}_{name}": value for name, value in own.items()}
        return values, (params, *state) if task.has_state else params

    carry, history, size = start(), [], task.batch_size
    for number in range(recorded[-1] + 1):
        if number in recorded:
            values, model = evaluate(*carry, task.splits)
            history.append(values)
        if number == recorded[-1]:
            return jax.tree.map(lambda *each: np.array(each), *history), model
        batch = task.train
        if size:
            end = min((number + 1) * size, examples or np.inf)
            rows = batch_order(task.examples, 1)(seed, number * size, end)
            batch = jax.tree.map(lambda x, rows=rows: np.asarray(x)[rows], task.train)
        carry = step(*carry, batch, jnp.int32(number))
    raise ValueError("No step is recorded.")


def assert_cell_equals(cell, expected, rtol=2e-4, atol=1e-6):
    for name, values in expected.items():
        assert np.isfinite(values).all(), name
        np.testing.assert_allclose(cell[name].values.ravel(), values, rtol, atol, err_msg=name)
