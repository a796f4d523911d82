"""Small random models, losses and optimizers, for comparing a sweep with a plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import optgrad as og

LENGTH, CLASSES = 4, 3


@jax.custom_jvp
def straight_through(x):
    return jnp.tanh(2 * x)


straight_through.defjvp(lambda x, t: (straight_through(*x), t[0] - t[0].mean(0)))


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.tanh(5 * g),))


def convolution(w, x, **_):
    layout, kernel = ("NHC", "HIO", "NHC"), jnp.stack([w, w.T, w * w])
    return jnp.tanh(lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=layout))


def pooling(w, x, **_):
    return lax.reduce_window(x @ w, 0.0, lax.add, (1, 2, 1), (1, 1, 1), "SAME")


def recurrence(w, x, **_):
    def cell(hidden, inputs):
        return (jnp.tanh(hidden @ w + inputs),) * 2

    return lax.scan(cell, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def attention(w, x, **_):
    scores = jnp.where(jnp.tri(LENGTH, dtype=bool), jnp.einsum("nti,nsi->nts", x @ w, x), -jnp.inf)
    return x + jax.nn.softmax(scores) @ x


def dropout(w, x, key, rate, **_):
    return x @ w if key is None else x @ w * jax.random.bernoulli(key, 1.0 - rate, x.shape)


def whitening(w, x, **_):
    return x @ jnp.linalg.inv(jnp.linalg.cholesky(w @ w.T + jnp.eye(len(w))))


LAYERS = [
    *(convolution, pooling, recurrence, attention, dropout, whitening),
    lambda w, x, **_: jax.nn.gelu(x @ w + w[0]),
    lambda w, x, **_: jax.vmap(jax.vmap(lambda row: jnp.sin(w @ row)))(x),
    lambda w, x, **_: jnp.tanh(x.reshape(-1, len(w)) @ w.T).reshape(x.shape),
    lambda w, x, **_: jax.nn.standardize(x @ w, axis=-1, epsilon=0.1),
    lambda w, x, **_: jax.nn.standardize(x @ w, axis=(0, 1), epsilon=0.1),
    lambda w, x, **_: straight_through(x @ w),
    lambda w, x, **_: clipped_gradient(x @ w),
    lambda w, x, **_: jax.checkpoint(lambda x: jax.nn.softplus(x @ w))(x),
    lambda w, x, **_: lax.cond(w[0, 0] > 0, lambda: jnp.cos(x @ w), lambda: x * w[1]),
    lambda w, x, **_: jnp.concatenate([x[:, 1:] @ w, x[:, :1]], 1).cumsum(1) / 2,
    lambda w, x, **_: jnp.fft.fft(jnp.roll(x @ w, 1, 1), axis=1).real / 2,
    lambda w, x, **_: lax.map(lambda example: jnp.tanh(example @ w), x),
    lambda w, x, **_: lax.fori_loop(0, 2, lambda i, x: jnp.sin(x @ w).at[:, i].multiply(0.5), x),
    lambda w, x, rate, **_: x @ w * jnp.array([1, 1 - rate, jnp.ceil(5 * rate) / 2, 1])[:, None],
    lambda w, x, tokens, **_: x + w[tokens],
    lambda w, x, rate, **_: jax.nn.elu(x @ w, 1 - rate) * (2 - rate) / 2,
    lambda w, x, rate, **_: x @ w * (rate if isinstance(rate, float) and rate > 0.3 else 1),
]


def entropy(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])


LOSSES = [
    lambda z, b: entropy(z, b).mean(),
    lambda z, b: (entropy(z, b) * b["mask"]).sum() / b["mask"].sum(),
    lambda z, b: jnp.average(entropy(z, b).mean(1), weights=b["weights"]),
    lambda z, b: jnp.sqrt(jnp.mean((z - jax.nn.one_hot(b["labels"], CLASSES)) ** 2)),
    lambda z, b: jax.nn.logsumexp(entropy(z, b)),
    lambda z, b: -jax.nn.log_softmax(z[:, -1])[jnp.arange(len(z)), b["labels"][:, -1]].mean(),
    lambda z, b: entropy(z, b).mean() + jnp.sqrt(z.var(axis=0) + 0.01).mean(),
]
METRICS = [
    lambda z, b: jnp.exp(entropy(z, b).mean()),
    lambda z, b: entropy(z, b).max(),
    lambda z, b: jnp.median(z[..., 0]),
    lambda z, b: 1 - ((z[:, 0, 0] - b["weights"]) ** 2).mean() / b["weights"].var(),
    lambda z, b: (z[..., 1] * b["mask"]).sum(),
]


def pick(rng, options):
    return options[rng.integers(len(options))]


def task_function(rng):
    """A function from `rate` to a random task."""
    width, sizes = pick(rng, [3, 4, 6]), rng.integers([20, 4, 4], [60, 25, 25])
    layers = [pick(rng, LAYERS) for _ in range(rng.integers(1, 4))]
    criterion, metric = pick(rng, LOSSES), pick(rng, METRICS)
    has_state, batch_size = rng.random() < 0.4, pick(rng, [None, 4, 7, 16, 19])

    def split(size):
        return {
            "x": rng.standard_normal((size, LENGTH, width)),
            "tokens": rng.integers(width, size=(size, LENGTH)),
            "labels": rng.integers(CLASSES, size=(size, LENGTH)),
            "mask": np.arange(LENGTH) <= np.sort(rng.integers(LENGTH, size=(size, 1)), axis=0),
            "weights": rng.uniform(0.2, 3, size),
        }

    splits = [split(size) for size in sizes[: rng.integers(1, 4)]]

    def init(key):
        *keys, last = jax.random.split(key, len(layers) + 1)
        params = {
            "layers": [jax.random.normal(each, (width, width)) / width**0.5 for each in keys],
            "head": jax.random.normal(last, (width, CLASSES)) / 2,
        }
        state = {"mean": jnp.zeros(width), "size": 0, "count": 0, "table": jnp.arange(width) / 9}
        return (params, state) if has_state else params

    def task(rate):
        def model(params, state, batch, key):
            x = batch["x"]
            for layer, w in zip(layers, params["layers"], strict=True):
                x = layer(w, x, key=key, rate=rate, tokens=batch["tokens"])
            if state is None:
                return x @ params["head"], None
            updated = state | {
                "mean": 0.8 * state["mean"] + 0.2 * x.mean((0, 1)),
                "size": state["size"] / 2 + jnp.tanh(x).std() / 3,
                "count": state["count"] + 1,
            }
            shift = state["mean"] + state["table"] * state["size"] + state["count"] / 50
            return (x - shift) @ params["head"], updated

        def loss(params, *rest):
            logits, state = model(params, *(rest if has_state else (None, *rest)))
            value = criterion(logits, rest[-2])
            return (value, state) if has_state else value

        def metrics(params, *rest):
            logits, _ = model(params, *(rest if has_state else (None, *rest)), None)
            return {"score": metric(logits, rest[-1])}

        return og.Task(
            init, loss, *splits, batch_size=batch_size, metrics=metrics, has_state=has_state
        )

    return task


def refreshing(lr, n):
    def update(grads, state, params):
        count, scale = state
        scale = lax.cond(count % n == 0, lambda: 1 / (1 + optax.tree.norm(grads)), lambda: scale)
        return optax.tree.scale(-lr * scale, grads), (count + 1, scale)

    return optax.GradientTransformation(lambda params: (0, 1.0), update)


def clipped(lr, n):
    clip = optax.clip(lr / 2) if isinstance(lr, float) and lr > 0.07 else optax.identity()
    return optax.chain(clip, optax.sgd(lr, momentum=(n * n + 1) % 7 / 10))


# A large eps keeps the rounding in a gradient of 0 from becoming a whole step.
EPS = 1e-2
# Each is a function of `lr` and a whole number `n`, with what a plain loop has to know about it.
OPTIMIZERS = [
    (refreshing, {}),
    (clipped, {}),
    (lambda lr, n: og.adamw(og.warmup_cosine(lr, n, 12), eps=EPS, weight_decay=lr), {}),
    (lambda lr, n: og.packed(og.rmsprop(lr / 4, 1 - 10**-n, EPS * 10)), {}),
    (lambda lr, n: og.sgd(og.step_decay(lr, n), 0.9, nesterov=True), {}),
    (lambda lr, n: optax.adamw(optax.linear_schedule(lr, 0, 3 * n), eps=EPS), {}),
    (lambda lr, n: optax.MultiSteps(optax.sgd(lr), n), {}),
    (lambda lr, n: optax.inject_hyperparams(optax.sgd)(lr, momentum=1 / (n + 1)), {}),
    (lambda lr, n: optax.chain(optax.add_noise(lr / 99, 0.5, key=n), optax.sgd(lr)), {}),
    (lambda lr, n: optax.apply_if_finite(optax.adam(lr / 3, eps=EPS), n), {}),
    (
        lambda lr, n: optax.contrib.schedule_free_sgd(lr, warmup_steps=n),
        {"weights": optax.contrib.schedule_free_eval_params},
    ),
    (
        lambda lr, n: optax.lookahead(optax.sgd(lr), n, 0.6),
        {"weights": lambda state, params: params.slow, "wrap": optax.LookaheadParams.init_synced},
    ),
    (
        lambda lr, n: optax.chain(optax.sgd(lr), optax.scale_by_backtracking_linesearch(n)),
        {"extras": lambda value, grads, loss: {"value": value, "grad": grads, "value_fn": loss}},
    ),
]
