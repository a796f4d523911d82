"""Sweeps as a skilled user writes them with Optax alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def training_run(task, make_optimizer, steps):
    """A function from (hyperparameter, key, data) to the final training and validation loss."""
    examples, size = task.examples, task.batch_size

    def run(value, key, data):
        train, validation = data
        init_key, order_key, loss_key = jax.random.split(key, 3)
        optimizer, model = make_optimizer(value), task.init(init_key)
        params, *state = model if task.has_state else (model,)

        def loss(params, state, batch, key):
            output = task.loss(params, *state, batch, key)
            return (output[0], list(output[1:])) if task.has_state else (output, [])

        def step(carry, inputs):
            (params, state, moments), (indices, key) = carry, inputs
            batch = jax.tree.map(lambda x: x[indices], train)
            grads, state = jax.grad(loss, has_aux=True)(params, state, batch, key)
            updates, moments = optimizer.update(grads, moments, params)
            return (optax.apply_updates(params, updates), state, moments), None

        # Drawing with replacement, and all at once, is the cheapest way to get batches.
        order = jax.random.randint(order_key, (steps, size), 0, examples)
        carry, keys = (params, state, optimizer.init(params)), jax.random.split(loss_key, steps)
        (params, state, _), _ = jax.lax.scan(step, carry, (order, keys))
        return [loss(params, state, split, None)[0] for split in (train, validation)]

    return run


def sweep(task, make_optimizer, values, seeds, steps, strategy="vmap", width=None):
    """Map a run over values and seeds, by `vmap`, `lax.map` at a width, or `shard_map`."""
    run = training_run(task, make_optimizer, steps)

    def grid(values, keys, data):
        def one_seed(key):
            if strategy == "map":
                return jax.lax.map(lambda value: run(value, key, data), values, batch_size=width)
            return jax.vmap(run, (0, None, None))(values, key, data)

        return jax.lax.map(one_seed, keys) if strategy == "map" else jax.vmap(one_seed)(keys)

    if strategy == "shard_map":
        mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), ("runs",)), jax.P
        grid = jax.shard_map(
            grid,
            mesh=mesh,
            in_specs=(spec("runs"), spec(), spec()),
            out_specs=spec(None, "runs"),
            check_vma=False,
        )
    keys = jax.random.split(jax.random.key(0), seeds)
    return jax.jit(grid)(jnp.asarray(values), keys, (task.train, task.validation))
