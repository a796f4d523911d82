"""Compare `og.hessian` with JAX on losses that are put together at random.

A case's number is its seed. OPTGRAD_CASES sets how many run, and OPTGRAD_FIRST_CASE the first:

    OPTGRAD_CASES=500 OPTGRAD_FIRST_CASE=1000 pytest -k generated_losses
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

import optgrad as og
from optgrad.compiler import Target
from optgrad.second_order.hessian import dense, matrix

FIRST_CASE = int(os.environ.get("OPTGRAD_FIRST_CASE", "0"))
CASES = range(FIRST_CASE, FIRST_CASE + int(os.environ.get("OPTGRAD_CASES", "10")))


def with_tangent(function, tangent_rule, *, calls_itself):
    """A `custom_jvp`. If its rule does not call it, the Hessian need not be symmetric."""
    custom = jax.custom_jvp(function)
    value = custom if calls_itself else function
    custom.defjvp(lambda primals, tangents: (value(*primals), tangent_rule(*primals, *tangents)))
    return custom


def with_cotangent(function, cotangent_rule, *, calls_itself):
    """A `custom_vjp`. If its rule calls it, it has second derivatives in reverse mode only."""
    custom = jax.custom_vjp(function)
    value = custom if calls_itself else function
    custom.defvjp(lambda x: (value(x), x), lambda x, cotangent: (cotangent_rule(x, cotangent),))
    return custom


# A function, and a linear map at x that stands in for its derivative. Each is its own transpose.
RULES = {
    "true": (jnp.sin, lambda x, t: jnp.cos(x) * t),
    "surrogate": (jnp.tanh, lambda x, t: t / (1 + x**2)),
    "reversal": (lambda x: x, lambda x, t: -t / 2),
    "straight through": (lambda x: jnp.round(x), lambda x, t: t),
    "centres the examples": (lambda x: x, lambda x, t: t - t.mean(0)),
    "centres the features": (lambda x: x, lambda x, t: t - t.mean(1, keepdims=True)),
    "reads other examples": (jnp.sin, lambda x, t: t * jnp.cos(x.mean(0))),
}
ACTIVATIONS = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "softplus": jax.nn.softplus,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "elu": jax.nn.elu,
    "softmax": jax.nn.softmax,
    "log cosh": lambda h: jnp.logaddexp(h, -h),
    "layer norm": lambda h: jax.nn.standardize(h, 1, epsilon=0.1),
}
# These let the examples interact, in their values or only in their derivatives.
MIXERS = {
    "batch norm": lambda h: jax.nn.standardize(h, 0, epsilon=0.1),
    "frozen batch mean": lambda h: h - lax.stop_gradient(h.mean(0)),
    "softmax over examples": lambda h: jax.nn.softmax(h, 0),
    "running sum": lambda h: jnp.cumsum(h, 0) / 2,
    "neighbours": lambda h: h * jnp.roll(h, 1, 0),
    "first example": lambda h: h - h[:1],
    "transpose": lambda h: h.T if h.shape[0] == h.shape[1] else h[::-1],
}


class Case:
    """A loss, its parameters, and the list of choices that made them."""

    def __init__(self, seed):
        self.rng, self.params, self.choices = np.random.default_rng(seed), {}, []
        # Axes are often alike in length, so that a mix-up gives wrong numbers and not an error.
        self.width = self.pick([2, 3, 4])
        self.examples = self.pick([self.width, self.width, 1, 5, 9, 21])
        self.x = self.rng.standard_normal((self.examples, self.width))
        self.stages, self.square_weights = [], []
        # Most parts rule the dense shortcut out, so half of the cases keep nearer to an MLP.
        self.plain_odds = self.pick([2, 16])
        layers = [self.dense] * 2 * self.plain_odds
        layers += [self.convolution, self.recurrence, self.attention]
        for _ in range(self.pick([1, 2, 2, 3])):
            self.stages.append(self.wrapped(self.pick(layers)()))
            self.stages.append(self.wrapped(self.between_layers()))
        self.terms, self.total, self.penalty = (
            self.make_terms(),
            self.make_total(),
            self.make_penalty(),
        )

    def loss(self, p):
        h = self.x
        for stage in self.stages:
            h = stage(p, h)
        return self.penalty(p, self.total(self.terms(h)))

    def pick(self, options):
        names = list(options)
        choice = names[self.rng.integers(len(names))]
        self.choices.append(getattr(choice, "__name__", choice))
        return options[choice] if isinstance(options, dict) else choice

    def weight(self, *shape):
        # Random names put the leaves in another order than that of their use.
        name = f"{self.rng.integers(10)}{len(self.params)}"
        self.params[name] = self.rng.standard_normal(shape) / 2
        return name

    def dense(self):
        fan_in, self.width = self.width, self.pick([self.width, self.width, 1, 2, 5])
        if fan_in != self.width:
            self.square_weights = []
        is_tied = self.square_weights and self.pick(["tied", "untied"]) == "tied"
        is_transposed = self.pick(["transposed", "upright"]) == "transposed"
        shape = (self.width, fan_in) if is_transposed else (fan_in, self.width)
        w = self.square_weights[0] if is_tied else self.weight(*shape)
        self.square_weights += [w] * (fan_in == self.width)
        b, mask = self.weight(self.width), self.rng.random((fan_in, self.width)) < 0.7
        product = self.pick(
            {
                "matmul": lambda h, w, b: h @ w + b,
                "no bias": lambda h, w, b: h @ w,
                "einsum": lambda h, w, b: jnp.einsum("io,ni->no", w, h) + b,
                "columns": lambda h, w, b: (w.T @ h.T).T * b,
                "per example": lambda h, w, b: jax.vmap(lambda row: row @ w + b)(h),
                "residual": lambda h, w, b: h @ w + h[:, :1],
                "pruned": lambda h, w, b: h @ (mask * w),
            }
        )
        return lambda p, h: product(h, p[w].T if is_transposed else p[w], p[b])

    def convolution(self):
        kernel, dilation = self.weight(2, 1, self.pick([1, 2, 3])), self.pick([1, 2])
        start, join = self.pick({"max": (-np.inf, lax.max), "sum": (0.0, lax.add)})

        def layer(p, h):
            image = lax.conv_general_dilated(h[:, None], p[kernel], (1,), "SAME", None, (dilation,))
            return lax.reduce_window(image, start, join, (1, 2, 1), (1, 1, 1), "VALID")[:, 0]

        return layer

    def recurrence(self):
        w, activation = self.weight(self.width, self.width), self.pick(ACTIVATIONS)
        is_over_examples = self.pick(["over examples", "over time"]) == "over examples"

        def layer(p, h):
            def cell(state, inputs):
                state = activation(state @ p[w] + inputs)
                return state, state

            if is_over_examples:
                return lax.scan(cell, jnp.zeros_like(h[:1]), h[:, None])[1][:, 0]
            return lax.scan(cell, h, jnp.stack([h, -h]))[0]

        return layer

    def attention(self):
        query, value = (self.weight(self.width, self.width) for _ in range(2))
        is_over_examples = self.pick(["over examples", "over features"]) == "over examples"

        def layer(p, h):
            if is_over_examples:
                scores = jnp.where(np.tri(len(h), dtype=bool), h @ p[query] @ h.T, -1e9)
                return jax.nn.softmax(scores) @ (h @ p[value])
            scores = jnp.einsum("ni,nj->nij", h @ p[query], h)
            return jnp.einsum("nij,nj->ni", jax.nn.softmax(scores), h @ p[value])

        return layer

    def between_layers(self):
        kind = self.pick(["activation"] * self.plain_odds + ["mixer", "mixer", "custom", "custom"])
        if kind == "custom":
            calls_itself = self.pick(["calls itself", "does not"]) == "calls itself"
            make = self.pick([with_tangent, with_tangent, with_cotangent])
            function = make(*self.pick(RULES), calls_itself=calls_itself)
        else:
            function = self.pick(ACTIVATIONS if kind == "activation" else MIXERS)
        return lambda p, h: function(h)

    def wrapped(self, stage):
        wrapper = self.pick(["plain"] * 3 * self.plain_odds + ["jit", "jit", "checkpoint", "cond"])
        if wrapper == "cond":
            return lambda p, h: lax.cond(h[0, 0] > 0.1, stage, lambda p, h: -stage(p, h), p, h)
        return {"plain": stage, "jit": jax.jit(stage), "checkpoint": jax.checkpoint(stage)}[wrapper]

    def make_terms(self):
        labels = self.rng.integers(self.width, size=self.examples)
        y, rows = self.rng.random((self.examples, self.width)), np.arange(self.examples)
        return self.pick(
            {
                "entropy": lambda h: optax.softmax_cross_entropy_with_integer_labels(h, labels),
                "indexed": lambda h: -jax.nn.log_softmax(h)[rows, labels],
                "binary": lambda h: optax.sigmoid_binary_cross_entropy(h, y).sum(1),
                "squares": lambda h: jnp.sum((h - y) ** 2, 1),
                "huber": lambda h: optax.huber_loss(h, y).mean(1),
            }
        )

    def make_total(self):
        weights = self.rng.random(self.examples)
        mask = weights >= np.median(weights)
        return self.pick(
            {
                "mean": jnp.mean,
                "sum": jnp.sum,
                "weighted": lambda terms: weights @ terms,
                "masked mean": lambda terms: (terms * mask).sum() / mask.sum(),
                "where": lambda terms: jnp.where(mask, terms, 0).sum(),
                "selected": lambda terms: terms[np.flatnonzero(mask)].mean(),
                "dot": lambda terms: terms @ terms,
                "root": lambda terms: jnp.sqrt(1 + terms.mean()),
                "variance": jnp.var,
            }
        )

    def make_penalty(self):
        first, last = min(self.params), max(self.params)
        return self.pick(
            {
                "no penalty": lambda p, loss: loss,
                "l2": lambda p, loss: loss + og.l2_penalty(p) / 10,
                "norm": lambda p, loss: (loss + jnp.linalg.norm(p[first])) / 2,
                "coupled": lambda p, loss: loss - jnp.sin(p[first].sum() * p[last].sum()),
                "factor": lambda p, loss: loss * jnp.mean(p[last] ** 2),
            }
        )


def expected_hessian(loss, vector):
    # Compiling takes far longer than running, and less so without optimization.
    def run(function):
        return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(vector)

    try:
        return run(jax.hessian(loss))
    except (TypeError, NotImplementedError):
        return run(jax.jacrev(jax.grad(loss)))


@pytest.mark.parametrize("seed", CASES)
def test_hessian_equals_jaxs(seed, x64, monkeypatch):
    case = Case(seed)
    vector, unravel = ravel_pytree(case.params)
    expected = expected_hessian(lambda x: case.loss(unravel(x)), vector)

    # Small budgets bring out the blocks and padding that large problems have.
    monkeypatch.setattr(Target, "is_cpu", case.pick([True, False]))
    budget, block = case.pick([1, 2**11, 2**13, 2**15]), case.pick([1, 2**6, 2**9, 2**12])
    for device in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(matrix, f"_{device}_BYTES", budget)
        monkeypatch.setattr(dense, f"_{device}_BLOCK", block)
    monkeypatch.setattr(dense, "_MIN_BAND", case.pick([1, 2, 64]))
    if case.pick(["tree", "vector"]) == "tree":
        actual = og.hessian(case.loss)(case.params)
    else:
        actual = og.hessian(lambda x: case.loss(unravel(x)))(vector)

    assert np.isfinite(expected).all(), case.choices
    tolerance = 1e-10 * max(1, abs(expected).max())
    np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=str(case.choices))
