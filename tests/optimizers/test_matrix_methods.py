"""SOAP, Shampoo and their stages, against their formulas in double precision and on hard input."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import optgrad as og
from optgrad import compiler
from optgrad.sweeps.execution.blas import blas_threads_shared_out
from optgrad.transforms import spectral
from tests import plain
from tests.toys import output_of, regression, start_python, sweep

STEPS, RATE, B1, B2, DECAY, EVERY, MAX_SIDE = 14, 0.05, 0.9, 0.8, 0.1, 4, 6
# The first Gram matrices have full rank, so their eigenvectors are unique. 7 is too long an axis.
SHAPES = {"a": (4, 4), "b": (4, 4), "tensor": (3, 4, 2), "long": (7, 3), "vector": (5,)}
SETTINGS = RATE, B1, B2, 1e-8, DECAY, EVERY, MAX_SIDE


def normal(*shape, dtype=np.float32, seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def along(matrices, x):
    for axis, matrix in matrices.items():
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


def adjoints(matrices):
    return {axis: matrix.conj().T for axis, matrix in matrices.items()}


def averaged_grams(grams, g):
    axes = [axis for axis, side in enumerate(g.shape) if g.ndim > 1 and side <= MAX_SIDE]
    rows = {axis: np.moveaxis(g, axis, 0).reshape(g.shape[axis], -1) for axis in axes}
    return {a: B2 * grams.get(a, 0) + (1 - B2) * x @ x.conj().T for a, x in rows.items()}


def adam(m, v, t):
    return m / (1 - B1**t) / (np.sqrt(v / (1 - B2**t)) + 1e-8)


def power_iteration(gram, basis):
    order = np.argsort(-np.diag(basis.conj().T @ gram @ basis).real)
    return np.linalg.qr(gram @ basis[:, order])[0][:, np.argsort(order)]


def soap_formula(w, targets, is_lion=False):
    """Unlike ours, this keeps the momentum unrotated."""
    grams, m, v = averaged_grams({}, w - targets[0]), 0 * w, 0
    bases = {axis: np.linalg.eigh(gram)[1] for axis, gram in grams.items()}
    for t, target in enumerate(targets[1:], 1):
        g, rotated = w - target, functools.partial(along, adjoints(bases))
        if is_lion:
            step, m = np.sign(rotated(B1 * m + (1 - B1) * g)), B2 * m + (1 - B2) * g
            w = w - RATE * along(bases, step)
        else:
            m, v = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * abs(rotated(g)) ** 2
            w = (w - RATE * along(bases, adam(rotated(m), v, t))) * (1 - RATE * DECAY)
        grams = averaged_grams(grams, g)
        if t % EVERY == 0:
            bases = {axis: power_iteration(grams[axis], basis) for axis, basis in bases.items()}
    return w


def shampoo_formula(w, targets):
    grams, roots, m, v = {}, {}, 0, 0
    for t, target in enumerate(targets):
        g = w - target
        grams, m, v = (
            averaged_grams(grams, g),
            B1 * m + (1 - B1) * g,
            B2 * v + (1 - B2) * abs(g) ** 2,
        )
        for axis, gram in grams.items() if t % EVERY == 0 else ():
            values, vectors = np.linalg.eigh(gram)
            roots[axis] = vectors * values ** (-0.5 / len(grams)) @ vectors.conj().T
        step = adam(m, v, t + 1)
        if roots:
            step = along(roots, m) * np.linalg.norm(step) / np.linalg.norm(along(roots, m))
        w = w - RATE * (step + DECAY * w)
    return w


def trained(optimizer, start, targets):
    def step(carry, target):
        w, state = carry
        updates, state = optimizer.update(optax.tree.sub(w, target), state, w)
        return (optax.apply_updates(w, updates), state), None

    return jax.lax.scan(step, (start, optimizer.init(start)), targets)[0][0]


def around(optimizer):
    return og.in_eigenbasis(optimizer, og.gram_statistics(B2, MAX_SIDE), EVERY)


lion_formula = functools.partial(soap_formula, is_lion=True)
METHODS = {
    "soap": (og.soap(*SETTINGS), soap_formula, np.float32),
    "complex soap": (og.soap(*SETTINGS), soap_formula, np.complex64),
    "shampoo": (og.shampoo(*SETTINGS), shampoo_formula, np.float32),
    "complex shampoo": (og.shampoo(*SETTINGS), shampoo_formula, np.complex64),
    "our lion": (around(og.lion(RATE, B1, B2, weight_decay=0)), lion_formula, np.float32),
    "Optax's lion": (around(optax.lion(RATE, B1, B2, weight_decay=0)), lion_formula, np.float32),
}


@pytest.mark.parametrize("name", METHODS)
def test_equals_its_formula(name):
    optimizer, formula, dtype = METHODS[name]
    data = {
        k: normal(STEPS + 1, *s, dtype=dtype, seed=i) for i, (k, s) in enumerate(SHAPES.items())
    }
    start, targets = {k: x[0] for k, x in data.items()}, {k: x[1:] for k, x in data.items()}
    actual = plain.jit(functools.partial(trained, optimizer))(start, targets)
    for key, x in data.items():
        precise = x.astype(np.result_type(x, np.float64))
        np.testing.assert_allclose(actual[key], formula(precise[0], precise[1:]), atol=1e-4)


def test_soaps_first_update_moves_nothing_and_its_state_is_as_large_as_stated():
    w = {"w": jnp.ones((7, 3)), "b": jnp.ones(3)}
    update, _ = og.soap(0.1).update(w, og.soap(0.1).init(w), w)
    assert not any(map(np.any, update.values()))
    for make, copies in ((og.soap, 2), (og.shampoo, 3)):
        arrays = [x for x in jax.tree.leaves(make(0.1, max_precond_dim=6).init(w)) if x.ndim]
        assert sum(x.size for x in arrays) == copies * 21 + 2 * 3 + 2 * 3**2


@pytest.mark.parametrize("make", [og.soap, og.shampoo])
def test_recovers_from_gradients_of_any_size_and_rank(make):
    optimizer, w = make(0.1, b1=0.5, b2=0.1, precondition_frequency=2), jnp.zeros((40, 24))
    noise, low_rank = normal(120, 40, 24), normal(120, 40, 1) * normal(1, 24)

    @plain.jit
    def run(gradients):
        return jax.lax.scan(
            lambda s, g: optimizer.update(g, s, w)[::-1], optimizer.init(w), gradients
        )

    for gradients in (noise, low_rank):
        for scale in (0, 1e-30, 1e-19, 1e-10, 1, 3e18):
            _, updates = run(np.concatenate([scale * gradients[:5].clip(-1, 1), noise[5:]]))
            chex.assert_tree_all_finite(updates)
            assert 0.01 < np.sqrt(np.mean(updates[-1] ** 2)) < 1
            assert np.vdot(updates[-1], noise[-1]) < 0


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_derivatives_of_the_factorizations_match_differences(dtype, x64):
    x, direction, weights = normal(3, 4, 4, dtype=dtype)
    basis = np.linalg.qr(x)[0]
    tied = basis * np.sqrt([1, 1, 2, 3])

    def total(t):
        grams = [(y + t * direction) @ (y + t * direction).conj().T for y in (x, tied)]
        results = (
            abs(spectral.eigenvectors(grams[0])),
            spectral.improved_eigenvectors(grams[0], basis),
            spectral.matrix_power(grams[0], t - 0.25, 0.1 + t),
            spectral.matrix_power(grams[1], -0.5, 0),
        )
        return jnp.array([jnp.sum(weights * each).real for each in results])

    slopes = plain.jit(jax.jacrev(total))(0.0)
    np.testing.assert_allclose(slopes, (total(1e-6) - total(-1e-6)) / 2e-6, rtol=1e-5)


def test_a_frozen_leaf_may_have_no_gradient():
    w = {"a": normal(3, 2), "frozen": normal(2, 2)}
    for optimizer in (og.soap(0.1), og.shampoo(0.1), og.muon(0.1)):
        ends = []
        for params, grads in ((w, w | {"frozen": None}), ({"a": w["a"]},) * 2):
            state = optimizer.init(params)
            for _ in range(2):
                updates, state = optimizer.update(grads, state, params)
            ends.append(updates)
        chex.assert_trees_all_close(ends[0], ends[1] | {"frozen": np.zeros((2, 2))})


def test_a_sweep_equals_a_loop():
    task = regression(init=lambda key: {"w": jnp.eye(3) + 0.3, "v": jax.random.normal(key, (3,))})

    def make(lr):
        return og.soap(lr, precondition_frequency=3)

    result = sweep(task, make, og.grid(lr=[0.03, 0.1]), steps=8, seeds=2, chunk_size=4)
    plain.assert_cell_equals(
        result.data.sel(lr=0.1, seed=1), plain.loop(task, make(0.1), 1, [8])[0]
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="An accelerator uses no BLAS threads.")
def test_only_a_sweep_that_factorizes_limits_the_blas_threads_and_only_for_a_while():
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    for make, expected in ((og.soap, 1), (og.adam, 3)):
        plan = og.plan(regression(), make(0.1), og.grid(), steps=1, seeds=1000)
        with threadpool_limits(3):
            with blas_threads_shared_out(plan):
                assert threads() == {expected}
            assert threads() == {3}


def test_stacked_layers_keep_their_refreshes_periodic_and_equal_separate_ones():
    stacked = og.as_matrices(
        og.soap(*SETTINGS), dimension_numbers=optax.contrib.MuonDimensionNumbers(1, 2)
    )
    start, *targets = normal(STEPS, 2, 4, 4)
    run = functools.partial(trained, stacked)
    assert "cond" in compiler.primitives(jax.make_jaxpr(run)(start, np.array(targets)).jaxpr)
    for layer, actual in enumerate(plain.jit(run)(start, np.array(targets))):
        expected = soap_formula(np.float64(start[layer]), np.float64(targets)[:, layer])
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
def test_sharded_parameters_get_the_same_updates():
    code = """
import jax, numpy as np, optgrad as og
rng = np.random.default_rng(0)
w, *gradients = [
    {"w": rng.standard_normal((4, 4), "f"), "kernel": rng.standard_normal((2, 2, 4), "f")}
    for _ in range(4)
]
others = og.with_ema(og.master_weights(og.schedule_free(og.cautious(og.muon(0.1)), 0.1)))
for optimizer in (og.soap(0.1, precondition_frequency=1), og.shampoo(0.1), others):
    @jax.jit(compiler_options={"xla_backend_optimization_level": 0})
    def run(w, gradients):
        step = lambda state, g: optimizer.update(g, state, w)[::-1]
        stacked = jax.tree.map(lambda *each: jax.numpy.stack(each), *gradients)
        state, updates = jax.lax.scan(step, optimizer.init(w), stacked)
        return jax.tree.map(lambda x: x[-1], updates)

    expected = run(w, gradients)
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("x",), (kind,))
        sharding = jax.NamedSharding(mesh, jax.P(None, "x"))
        for name, leaf in run(*jax.device_put((w, gradients), sharding)).items():
            print(np.allclose(leaf, expected[name], atol=1e-4))
            print(leaf.sharding.is_equivalent_to(sharding, leaf.ndim))
"""
    process = start_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert output_of(process).split() == ["True"] * 24


def test_optax_can_inject_its_hyperparameters():
    w = normal(3, 3)
    ends = [
        plain.jit(functools.partial(trained, optimizer))(w, normal(3, 3, 3, seed=1))
        for optimizer in (og.soap(0.1), optax.inject_hyperparams(og.soap, "max_precond_dim")(0.1))
    ]
    np.testing.assert_allclose(*ends, atol=1e-4)
    with pytest.raises(TypeError, match="max_precond_dim decides the shapes"):
        jax.jit(lambda side: og.soap(0.1, max_precond_dim=side).init(w))(5)
