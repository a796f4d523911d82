"""Training side by side changes no type, random number, periodic work or rare kernel."""

import dataclasses
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optgrad as og
from optgrad.compiler import NO_TAGS, Storage, options
from optgrad.sweeps.execution import chunks
from optgrad.sweeps.execution.layout import Layout
from optgrad.sweeps.planning.hardware import Width
from optgrad.sweeps.planning.run import BY_CONFIG, BY_SEED
from tests import plain, toys
from tests.toys import output_of, parabola, regression, sgd, start_python, sweep


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Flagged:
    value: float
    is_first: bool = dataclasses.field(metadata={"static": True})


def assert_equals_plain_loops(task, optimizer=optax.sgd, seeds=2, **options):
    rates = [0.01, 0.03]
    result = sweep(
        task, lambda lr: optimizer(lr), og.grid(lr=rates), steps=3, seeds=seeds, **options
    )
    expected, _ = plain.loop(task, optimizer(rates[-1]), seeds - 1, [3])
    plain.assert_cell_equals(result.data.isel(lr=-1, seed=-1), expected)


def test_state_that_starts_as_a_python_number_is_promoted():
    def loss(params, state, batch, key):
        error = jnp.mean(toys.errors(params, batch, key) ** 2)
        # The second leaf becomes a float only once the first has.
        return error * (1 + state[1]), (0.5 * state[0] + error / 7, state[0])

    def normalized(lr):
        def update(grads, size, params):
            size = 0.9 * size + 0.1 * optax.tree.norm(grads)
            return optax.tree.scale(-lr / size, grads), size

        return optax.GradientTransformation(lambda params: 0, update)

    task = regression(
        init=lambda key: (toys.init(key), (0, 0)), loss=loss, has_state=True, metrics=None
    )
    assert_equals_plain_loops(task, normalized)


def test_state_that_changes_shape_is_refused_by_name():
    def update(grads, state, params):
        return grads, {"sum": state["sum"] + grads["v"]}

    optimizer = optax.GradientTransformation(lambda params: {"sum": 0}, update)
    with pytest.raises(TypeError, match=r"changes shape at .*\['sum'\], from \(\) to \(5,\)"):
        og.plan(regression(), optimizer, og.grid(), steps=1)


@pytest.mark.parametrize(
    ("first", "following"),
    [
        (OrderedDict(m=0.0, v=1.0), OrderedDict(v=1.0, m=0.0)),
        (Flagged(0.0, True), Flagged(0.0, False)),
    ],
)
def test_state_that_changes_its_order_or_a_static_field_is_refused(first, following):
    optimizer = optax.GradientTransformation(lambda params: first, lambda g, *_: (g, following))
    with pytest.raises(TypeError, match="changes its structure"):
        og.plan(parabola(), optimizer, og.grid(), steps=1)


def test_keys_may_be_data_and_jit_may_be_disabled():
    def loss(w, keys, key):
        return jnp.mean((w - jax.vmap(jax.random.normal)(keys)) ** 2)

    keys = jax.random.split(jax.random.key(0), 4)
    with jax.disable_jit():
        result = sweep(og.Task(lambda key: 0.0, loss, keys), og.sgd(0.5), og.grid(), steps=1)
    np.testing.assert_allclose(result.params(), jax.vmap(jax.random.normal)(keys).mean(), 1e-5)


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg"])
def test_other_generators_give_each_seed_its_own_numbers(kind):
    with jax.default_prng_impl(kind):
        assert_equals_plain_loops(regression(), seeds=4, chunk_size=8)


def test_a_setting_made_inside_the_task_is_kept():
    def init(key):
        with jax.threefry_partitionable(False):
            return toys.init(key)

    sweep(regression(), sgd, og.grid(lr=[0.01, 0.03]), steps=3, seeds=2)
    assert_equals_plain_loops(regression(init=init))


def through_a_ref(hidden):
    ref = jax.new_ref(jnp.zeros(hidden.shape))
    ref[1:, :2] += lax.stop_gradient(hidden[1:, :2])
    return hidden + ref[...]


def through_experts(hidden):
    experts = jnp.stack([hidden[:5], hidden[1:6]]) / 3
    return lax.ragged_dot(hidden, experts, jnp.array([3, len(hidden) - 3]))


def through_a_callback(hidden):
    return hidden * jax.pure_callback(np.cos, hidden, lax.stop_gradient(hidden))


@pytest.mark.parametrize("layer", [through_a_ref, through_experts, through_a_callback])
def test_operations_that_vmap_lacks(layer):
    def loss(params, batch, key):
        return jnp.mean((layer(jnp.tanh(batch[0] @ params["w"])) @ params["v"] - batch[1]) ** 2)

    assert_equals_plain_loops(regression(loss=loss, metrics=None), chunk_size=4)


def periodic(lr, refreshed):
    def refresh(grads):
        jax.debug.callback(lambda: refreshed.append(1))
        return 1 / (1 + optax.tree.norm(grads))

    def update(grads, state, params):
        count, scale = state
        scale = lax.cond(count % 10 == 0, refresh, lambda _: scale, grads)
        return optax.tree.scale(-lr * scale, grads), (count + 1, scale)

    return optax.GradientTransformation(lambda params: (0, 1.0), jax.jit(update))


def test_periodic_work_stays_periodic():
    refreshed, space = [], og.grid(lr=[0.01, 0.02, 0.03, 0.04])
    plan = og.plan(regression(), lambda lr: periodic(lr, refreshed), space, steps=30, seeds=8)
    runs = plan.groups[0].width.runs
    assert runs > 1
    og.run(plan, progress=False)
    assert len(refreshed) == 3 * 32 // runs


def test_a_run_that_diverged_early_lends_no_counter_to_the_others():
    # A chunk stops once all of its runs have diverged, so their counters fall behind.
    counters, is_healthy = np.int32([2, 2, 9, 2, 2, 2]), np.array([[0, 0, 1], [0, 0, 0]], bool)
    like, layout = jax.ShapeDtypeStruct((), jnp.int32), Layout(Width(2, 4), Storage(), None)
    assert chunks.restored(layout, is_healthy, counters, like, NO_TAGS) == 9
    assert chunks.restored(layout, is_healthy, counters, like, BY_SEED).tolist() == [9, 2]
    assert chunks.restored(layout, is_healthy, counters, like, BY_CONFIG).tolist() == [2, 2, 9, 2]


def test_a_frozen_table_is_counted_and_narrows_the_chunk():
    def loss(w, table, batch, key):
        return (w - table[0]) ** 2, table

    task = og.Task(lambda key: (0.0, jnp.ones(15_000_000)), loss, has_state=True)
    plan = og.plan(task, sgd, og.grid(lr=og.log_range(1e-3, 1, 1000)), steps=1)
    runs = plan.groups[0].width.runs
    assert 6e7 * runs < plan.working_bytes < plan.hardware.memory
    assert runs <= 2 or not plan.hardware.is_cpu


def test_chunk_size_is_held_to_what_memory_allows():
    task = og.Task(lambda key: 1.0, lambda w, batch, key: jnp.sin(w * jnp.arange(1e8)).sum())
    plan = og.plan(task, sgd, og.grid(lr=og.log_range(1e-3, 1, 9999)), steps=1, chunk_size=9999)
    assert plan.working_bytes * plan.hardware.workers < plan.hardware.memory


def test_a_containers_memory_limits_the_workers(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("100000000\n")
    monkeypatch.setattr(
        "optgrad.sweeps.planning.hardware._CONTAINER_LIMITS", [tmp_path / "memory.max"]
    )
    task = og.Task(lambda key: jnp.ones(3_000_000), lambda w, batch, key: w.sum())
    with jax.default_device("cpu"):
        assert og.plan(task, og.adam(), og.grid(), steps=1).hardware.workers == 1


@pytest.mark.slow
def test_only_one_groups_data_is_held_at_a_time():
    code = """
import jax.numpy as jnp, numpy as np, optgrad as og
from tests.toys import peak_memory, sweep
x = np.ones((60_000, 784), np.float32)

def task(width):
    loss = lambda w, x, key: jnp.mean(x[:, :width] @ w)
    return og.Task(lambda key: jnp.ones(width), loss, x[width:] * width, batch_size=8)

before, result = peak_memory(), sweep(task, og.sgd(0.0), og.grid(width=range(1, 7)), steps=1)
np.testing.assert_allclose(result.data.train_loss.values.ravel(), np.arange(1, 7) ** 2, rtol=1e-4)
print((peak_memory() - before) / x.nbytes)
"""
    # The task's copy, the device's, and the compiler's own memory. Holding all would take twelve.
    assert float(output_of(start_python(code, JAX_PLATFORMS="cpu"))) < 4.5


@pytest.mark.slow
def test_stacks_of_factorizations_do_not_deadlock():
    code = """
import jax, jax.numpy as jnp, numpy as np, optax, optgrad as og
from tests.toys import sweep

def preconditioned(factor):
    def make(lr):
        def update(g, state, params):
            gram = g @ g.mT + jnp.eye(g.shape[-1])
            return -lr * (factor(gram) + factor(2 * gram)) @ g, state
        return optax.GradientTransformation(optax.init_empty_state, update)
    return make

def by_eigenvalues(gram):
    values, vectors = jnp.linalg.eigh(gram)
    return vectors / values[..., None, :] @ vectors.mT

def log_determinants(w, batch, key):
    return jnp.log(jnp.linalg.cholesky(w @ w.mT + jnp.eye(w.shape[-1])).diagonal(0, -2, -1)).sum()

cases = [
    ((16, 128, 128), preconditioned(jnp.linalg.cholesky), None),
    ((16, 128, 128), preconditioned(by_eigenvalues), None),
    ((64, 32, 32), preconditioned(jnp.linalg.inv), None),
    ((128, 128), preconditioned(jnp.linalg.cholesky), 8),
]
for shape, optimizer, width in cases:
    task = og.Task(lambda key: jax.random.normal(key, shape) / 20, log_determinants)
    space = og.grid(lr=og.log_range(1e-3, 1e-2, 2 * (width or 1)))
    losses = sweep(task, optimizer, space, steps=4, chunk_size=width).data.train_loss.values.ravel()
    assert (np.diff(losses) < 0).all()
"""
    output_of(start_python(code, JAX_PLATFORMS="cpu"))


@pytest.mark.slow
def test_two_devices_with_a_mesh_and_committed_constants():
    code = """
import jax, jax.numpy as jnp, numpy as np, optgrad as og
from tests.toys import X, Y, adam, errors, regression, sweep

def losses(scale, **changes):
    helper = jax.jit(lambda e: jax.lax.cond(e[0] > 0, lambda: scale, lambda: 2 * scale)[0] * e**2)
    loss = lambda params, batch, key: jnp.mean(helper(errors(params, batch, key))) * scale[1]
    result = sweep(regression(loss=loss, **changes), adam, og.grid(lr=[0.01, 0.1]), steps=3)
    return [*result.data.val_loss.values.ravel(), *result.params()["v"]]

expected = losses(np.ones(2))
np.testing.assert_allclose(losses(jax.device_put(np.ones(2), jax.devices()[1])), expected, 1e-5)
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,))):
        train = jax.device_put((X[:50], Y[:50]), jax.P("data"))
        np.testing.assert_allclose(losses(jnp.ones(2), train=train), expected, 1e-5)
        is_auto = kind == jax.sharding.AxisType.Auto
        place = jax.lax.with_sharding_constraint if is_auto else jax.sharding.reshard
        sharded = lambda params, batch: {"error": errors(params, place(batch, jax.P("data"))).sum()}
        np.testing.assert_allclose(losses(np.ones(2), metrics=sharded), expected, 1e-5)
"""
    output_of(start_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2"))


def test_a_compiler_option_that_xla_lacks_is_dropped(monkeypatch):
    unknown = {"xla_cpu_no_such_option": True}
    monkeypatch.setattr(options, "QUICK_CPU_OPTIONS", unknown)
    assert sweep(parabola(), sgd, og.grid(lr=[0.5]), steps=1).best().value == 0.125
    assert og.hessian(lambda x: 1.234 * x**2)(1.0) == pytest.approx(2.468)
    assert options.known_options(unknown | {"xla_backend_optimization_level": 0}) == {
        "xla_backend_optimization_level": 0
    }
