import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import optgrad as og
from optgrad import compiler
from optgrad.second_order.hessian import dense, matrix
from optgrad.second_order.hessian.separability import separable_layers

# Six of everything, so that mixing up examples and features cannot fail on a shape.
_rng = np.random.default_rng(0)
X, LABELS, ROWS = _rng.standard_normal((6, 6)), np.array([0, 3, 1, 1, 5, 2]), np.arange(6)
PARAMS = {name: _rng.standard_normal((6, 6)) / 2 for name in "uv"} | {"b": _rng.standard_normal(6)}


def hidden(p):
    return jnp.tanh(X @ p["v"] + p["b"])


def entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defjvp(lambda x, t: (spike(*x), t[0]))

# Each loss, with the leaves that may take the shortcut for dense layers.
LOSSES = {
    "mlp": (lambda p: entropy(hidden(p) @ p["u"]), "vu"),
    "transposed": (lambda p: entropy(jax.nn.relu(X @ p["v"].T) @ p["u"].T + p["b"]), "vu"),
    "per example": (lambda p: entropy(jax.vmap(lambda x: p["u"] @ jnp.sin(p["v"] @ x))(X)), "vu"),
    "penalty": (lambda p: (entropy(hidden(p) @ p["u"]) + og.l2_penalty(p) ** 2) / 3, "vu"),
    "vector": (lambda p: jax.nn.softplus(jnp.sin(X @ p["u"]) @ p["b"]).sum(), "ub"),
    "indexing": (lambda p: -jax.nn.log_softmax(hidden(p) @ p["u"])[ROWS, LABELS].mean(), "vu"),
    "residuals": (lambda p: (lambda r: r @ r)((hidden(p) @ p["u"])[:, 0] - 1), "vu"),
    "layer norm": (lambda p: entropy(jax.nn.standardize(hidden(p), 1) @ p["u"]), "vu"),
    "learned scale": (lambda p: entropy(hidden(p) @ p["u"]) * jnp.exp(p["b"][0]), "vu"),
    "batch norm": (lambda p: entropy(jax.nn.standardize(hidden(p), 0) @ p["u"]), "u"),
    "mixed rows": (lambda p: entropy(jnp.sin(X @ hidden(p)) @ p["u"]), "u"),
    "flipped rows": (lambda p: entropy((hidden(p) * hidden(p)[::-1]) @ p["u"]), None),
    "reshaped": (lambda p: jnp.sin((X @ p["v"]).reshape(3, 12).sum(1)).sum(), ""),
    "examples as features": (lambda p: entropy(hidden(p).T @ p["u"]), "u"),
    "square": (lambda p: (lambda z: jnp.sin(z * z.T).sum())(X @ p["v"]), ""),
    "root of the mean": (lambda p: jnp.sqrt(entropy(hidden(p) @ p["u"])), ""),
    "tied": (lambda p: entropy(hidden(p) @ p["v"].T @ p["u"]), "u"),
    "penalty as a factor": (lambda p: entropy(hidden(p) @ p["u"]) * jnp.sum(p["u"] ** 2), "v"),
    "scan": (
        lambda p: jax.lax.scan(lambda c, z: (jnp.sin(c + z), 0), p["b"], X @ p["v"])[0].sum(),
        "",
    ),
    "surrogate": (lambda p: jnp.sum(spike(X @ p["v"]).mean(0) ** 2), ""),
}


@pytest.mark.parametrize("name", LOSSES)
def test_equals_jax_hessian(name, x64, monkeypatch):
    # Small budgets bring out the blocks and padding that large problems have.
    monkeypatch.setattr(matrix, "_CPU_BYTES", 2**14)
    loss, shortcuts = LOSSES[name]
    vector, unravel = ravel_pytree(PARAMS)
    expected = jax.jit(jax.hessian(lambda x: loss(unravel(x))))(vector)
    np.testing.assert_allclose(og.hessian(loss)(PARAMS), expected, atol=1e-11)
    traced = jax.make_jaxpr(lambda p: compiler.replayed(loss, p, rule=compiler.opening_jits))(
        PARAMS
    )
    if shortcuts is not None:
        assert "".join("buv"[layer.leaf] for layer in separable_layers(traced.jaxpr)) == shortcuts


def with_closure(p):
    scale = jnp.abs(X).mean()
    scaled = jax.custom_jvp(lambda z: z)
    scaled.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))
    return entropy(scaled(hidden(p) @ p["u"]))


def convolutional(p):
    image = jax.lax.conv(X.reshape(2, 3, 6), p["v"].reshape(6, 3, 2), (1,), "SAME")
    pooled = jax.lax.reduce_window(image, -np.inf, jax.lax.max, (1, 1, 2), (1, 1, 2), "VALID")
    return entropy(jnp.tanh(pooled.reshape(6, 6) + p["b"]) @ p["u"])


@pytest.mark.parametrize("loss", [with_closure, convolutional])
def test_losses_that_are_rewritten_or_cannot_be(loss, x64, monkeypatch):
    monkeypatch.setattr(matrix, "_CPU_BYTES", 2**14)
    vector, unravel = ravel_pytree(PARAMS)
    expected = jax.jit(jax.hessian(lambda x: loss(unravel(x))))(vector)
    np.testing.assert_allclose(og.hessian(loss)(PARAMS), expected, atol=1e-11)


def sliced(x):
    return {"v": x[2:38].reshape(6, 6), "b": x[38:44], "u": x[44:80].reshape(6, 6)}


# Losses of one vector, with the number of layers that take the shortcut.
ON_A_VECTOR = {
    "unraveled": (lambda x: LOSSES["mlp"][0](ravel_pytree(PARAMS)[1](x[:78])), 2),
    "sliced, with a penalty": (lambda x: LOSSES["transposed"][0](sliced(x)) + jnp.sum(x**4), 2),
    "overlapping": (lambda x: LOSSES["mlp"][0](sliced(x)) * jnp.sin(x[30:41]).sum(), 1),
    "strided": (lambda x: entropy(jnp.sin(X @ x[:72:2].reshape(6, 6)) @ sliced(x)["u"]), 0),
    "regression": (lambda x: jnp.exp(X @ x[:6] + x[-1] + x[6:6].sum()).sum(), 1),
}


@pytest.mark.parametrize("name", ON_A_VECTOR)
def test_finds_the_layers_in_a_vector(name, x64, monkeypatch):
    (loss, layers), found, add_blocks = ON_A_VECTOR[name], [], dense.add_blocks
    monkeypatch.setattr(matrix, "_CPU_BYTES", 2**14)
    monkeypatch.setattr(dense, "add_blocks", lambda *args: found.append(1) or add_blocks(*args))
    vector = np.random.default_rng(1).standard_normal(83) / 2
    expected = jax.jit(jax.hessian(loss))(vector)
    np.testing.assert_allclose(og.hessian(loss)(vector), expected, atol=1e-10)
    assert len(found) == layers


def test_under_vmap_with_arguments_and_many_examples(monkeypatch):
    monkeypatch.setattr(dense, "_CPU_BLOCK", 1)
    monkeypatch.setattr(dense, "_MIN_BAND", 7)
    x, w = _rng.standard_normal((2, 301, 30)), _rng.standard_normal((2, 30, 3)) / 5

    def loss(params, x):
        return jax.nn.logsumexp(params["n"] * x @ params["w"], 1).mean()

    ours = jax.vmap(lambda w, x: og.hessian(loss)({"n": 2, "w": w}, x))(w, x)
    theirs = jax.jit(jax.vmap(jax.hessian(lambda w, x: loss({"n": 2, "w": w}, x))))(w, x)
    np.testing.assert_allclose(ours, theirs.reshape(2, 90, 90), atol=1e-5)


def test_working_memory_is_a_tenth_of_jaxs():
    task = og.tasks.digits(width=12)
    vector, unravel = ravel_pytree(task.init(jax.random.key(0)))

    def loss(params, batch):
        return task.loss(params, batch, None)

    ours, theirs = (
        jax.jit(function).lower(vector, task.train).compile().memory_analysis().temp_size_in_bytes
        for function in (
            lambda x, batch: og.hessian(loss)(unravel(x), batch),
            jax.hessian(lambda x, batch: loss(unravel(x), batch)),
        )
    )
    assert ours < theirs / 10


def test_newton_lowers_for_cuda_and_tpu_at_full_precision(monkeypatch):
    x, params = jax.tree.map(np.float32, (X, PARAMS))

    def loss(p):
        return entropy(jnp.tanh(x @ p["v"] + p["b"]) @ p["u"]) + og.l2_penalty(p) ** 2

    monkeypatch.setattr(matrix, "_CPU_BYTES", 2**14)
    with jax.default_matmul_precision("bfloat16"):
        function = jax.jit(lambda p: og.minimize(loss, p).params)
        module = jax.export.export(function, platforms=["cuda", "tpu"])(params).mlir_module()
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: og.hessian(jnp.sum)(np.zeros(10**6)), "3,725.29 GiB.*optax.lbfgs"),
        (lambda: og.newton(max_params=2).init(np.zeros(3)), "max_params=2"),
        (lambda: og.hessian(jnp.sin)(np.zeros(2)), r"real scalar, but is float32\[2\]"),
        (lambda: og.minimize(jnp.abs, 1j), "some are complex"),
        (lambda: og.minimize(jnp.square, 1), "Write 1.0"),
        (lambda: og.newton().update(1.0, og.newton().init(1.0), 1.0), "value_fn=loss"),
    ],
)
def test_clear_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_curvature_names_the_kind_of_point():
    matrices = {
        "minimum": [[1e-12, 0], [0, 1e6]],
        "maximum": [[-1, 0], [0, -4]],
        "saddle": [[0, 1], [1, 0]],
        "flat": [[0.1, 0.3], [0.3, 0.9]],
    }
    found = jax.vmap(lambda a: og.curvature(lambda x: x @ a @ x / 2, jnp.zeros(2)))(
        jnp.array(list(matrices.values()))
    )
    assert found.kind == list(matrices)
    np.testing.assert_allclose(found.eigenvalues[1], [-4, -1])
    np.testing.assert_allclose(found.condition_number[:3], [1e18, 4, 1], rtol=1e-5)


def test_sharpness_is_the_top_eigenvalue_and_serves_as_a_metric():
    loss = LOSSES["mlp"][0]
    # Newer JAX can remember a NumPy array's conversion, so `PARAMS` keeps to one precision.
    with jax.enable_x64():
        top = np.linalg.eigvalsh(og.hessian(loss)(PARAMS))[-1]
        np.testing.assert_allclose(og.sharpness(loss, PARAMS), top, rtol=1e-4)
    task = og.Task(
        lambda key: 1.0,
        lambda x, batch, key: x**2,
        metrics=lambda x, batch: {"sharpness": og.sharpness(lambda x: -(x**4), x)},
    )
    result = og.sweep(task, og.sgd, og.grid(learning_rate=[0, 0.25]), steps=1, progress=False)
    np.testing.assert_allclose(result.data.train_sharpness[:, 0, 0], [-12, -3], rtol=1e-5)
