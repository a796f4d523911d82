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


def soap(rate, b1=0.95, b2=0.95, eps=1e-8, decay=0.01, every=10):
    """SOAP for matrices and vectors, as the paper's algorithm reads."""

    def init_leaf(w):
        squares = [jnp.zeros((side, side)) for side in w.shape] if w.ndim == 2 else []
        return {"m": 0 * w, "v": 0 * w, "grams": squares, "bases": squares}

    def improved(gram, basis):
        image = gram @ basis
        order = jnp.argsort(-(basis * image).sum(0))
        return jnp.linalg.qr(image[:, order])[0][:, jnp.argsort(order)]

    def step_leaf(t, g, w, state):
        bases, is_on = state["bases"], t > 0

        def rotated(x):
            return bases[0].T @ x @ bases[1] if bases else x

        m = b1 * state["m"] + (1 - b1) * g * is_on
        v = b2 * state["v"] + (1 - b2) * rotated(g) ** 2 * is_on
        count = jnp.maximum(t, 1)
        step = rotated(m) / (1 - b1**count) / (jnp.sqrt(v / (1 - b2**count)) + eps)
        step = bases[0] @ step @ bases[1].T if bases else step
        news = [g @ g.T, g.T @ g] if bases else []
        grams = [b2 * old + (1 - b2) * new for old, new in zip(state["grams"], news, strict=True)]
        return -rate * is_on * (step + decay * w), state | {"m": m, "v": v, "grams": grams}

    def update(grads, state, params):
        (t, states), (leaves, structure) = state, jax.tree.flatten(grads)
        steps, states = zip(
            *map(step_leaf, [t] * len(leaves), leaves, jax.tree.leaves(params), states), strict=True
        )
        grams, bases = ([each[name] for each in states] for name in ("grams", "bases"))
        choices = [
            lambda: bases,
            lambda: jax.tree.map(improved, grams, bases),
            lambda: jax.tree.map(lambda gram: jnp.linalg.eigh(gram)[1][:, ::-1], grams),
        ]
        new = jax.lax.switch(jnp.where(t == 0, 2, t % every == 0), choices)
        states = [each | {"bases": own} for each, own in zip(states, new, strict=True)]
        return structure.unflatten(steps), (t + 1, states)

    return optax.GradientTransformation(
        lambda params: (0, list(map(init_leaf, jax.tree.leaves(params)))), update
    )
