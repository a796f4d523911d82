"""A sweep trains what a plain loop would."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import optgrad as og
from optgrad.sweeps.execution import pacing
from optgrad.sweeps.spec.batches import batch_order
from tests import plain, toys
from tests.toys import adam, parabola, regression, sgd, sweep

RATES = [1e-3, 3e-3, 1e-2, 3e-2, 0.1]


def test_a_cell_equals_a_plain_optax_loop():
    task = regression()
    result = sweep(task, adam, og.grid(lr=RATES), steps=20, seeds=3, eval_every=8)
    expected, params = plain.loop(task, optax.adam(0.03), seed=2, recorded=[0, 8, 16, 20])
    plain.assert_cell_equals(result.data.sel(lr=0.03, seed=2), expected)
    np.testing.assert_allclose(result.params(lr=0.03, seed=2)["w"], params["w"], atol=1e-4)


@pytest.mark.parametrize("chunk_size", [1, 2, 4])
def test_chunk_width_changes_nothing(chunk_size):
    arguments, options = (regression(), adam, og.grid(lr=RATES)), {"steps": 20, "seeds": 3}
    chunked = sweep(*arguments, chunk_size=chunk_size, **options)
    assert chunked.data.finished.all()
    xr.testing.assert_allclose(chunked.data, sweep(*arguments, **options).data, rtol=1e-4)


def test_a_cell_does_not_depend_on_the_others():
    whole = sweep(regression(), adam, og.grid(lr=RATES), steps=20, seeds=3, eval_every=3)
    alone = sweep(regression(), adam, og.grid(lr=[0.01]), steps=20, seeds=9)
    expected = whole.data.val_loss.sel(lr=0.01, step=20)
    np.testing.assert_allclose(alone.data.val_loss[0, :3, -1], expected, rtol=1e-4)
    assert len(np.unique(alone.data.val_loss)) == 9


@pytest.mark.parametrize(("batch_size", "epochs", "steps"), [(4, 1, 3), (4, 2, 5), (None, 3, 3)])
def test_an_epoch_visits_every_example_once(batch_size, epochs, steps):
    visits = og.Task(
        lambda key: jnp.zeros(10),
        lambda n, i, key: -n[i].sum(),
        np.arange(10),
        None,
        None,
        batch_size,
    )
    result = sweep(visits, og.sgd(1.0), og.grid(), epochs=epochs)
    assert result.params().tolist() == [epochs] * 10
    assert result.data.step.values.tolist() == [steps]


@pytest.mark.parametrize("examples", [7, 3000])
def test_epochs_are_shuffled_by_seed_however_they_are_cut(examples):
    stream = batch_order(examples, 1)
    epochs = stream(0, 0, 700 * examples).reshape(700, examples)
    assert (np.sort(epochs) == np.arange(examples)).all()
    assert (epochs[0] != epochs[1]).any()
    assert (epochs[0] != stream(1, 0, examples)).any()
    np.testing.assert_array_equal(stream(0, 2000, 4500), epochs.ravel()[2000:4500])


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_custom_derivative_may_close_over_the_batch_beside_a_convolution(mode):
    def loss(w, x, key):
        scale = x.mean()
        forward, reverse = jax.custom_jvp(lambda y: y), jax.custom_vjp(lambda y: y)
        forward.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))
        reverse.defvjp(lambda y: (y, None), lambda _, g: (scale * g,))
        return (forward if mode == "forward" else reverse)(jax.lax.conv(x, w, (1,), "VALID")).mean()

    task = og.Task(lambda key: jnp.ones((1, 1, 3)), loss, np.full((4, 1, 5), 2, np.float32))
    # The scale doubles a gradient of 2, which takes each weight from 1 to 0.6.
    np.testing.assert_allclose(sweep(task, og.sgd(0.1), og.grid(), steps=1).best().value, 3.6, 1e-6)


@pytest.mark.parametrize("every", [1, 4])
def test_gathered_evaluations_equal_single_ones(monkeypatch, every):
    task = regression(batch_size=7)
    arguments = task, sgd, og.grid(lr=[0.01, 0.1, 30, 1e4])
    options = {"epochs": 5, "seeds": 2, "eval_every": every, "probes": {"seen": lambda loss: loss}}
    made = og.plan(*arguments, **options)
    (group,) = made.groups
    assert group.last_batch != 7
    assert pacing.pace(group, group.width, made.hardware).pauses > 2
    gathered = sweep(*arguments, **options).data
    assert gathered.diverged.values.any(axis=1).tolist() == [False, False, True, True]
    monkeypatch.setattr(pacing, "_GATHERED_SECONDS", 0)
    xr.testing.assert_allclose(gathered, sweep(*arguments, **options).data, rtol=1e-3)


def test_a_diverged_run_is_marked_and_disturbs_no_other():
    data = sweep(parabola(), sgd, og.grid(lr=[0.1, 1025]), steps=12, eval_every=3).data
    assert data.diverged.values.tolist() == [[False], [True]]
    # The loss is 2^(20t − 1), which passes 2^128 at step 7.
    np.testing.assert_array_equal(data.diverged_at, [[np.nan], [7]])
    assert np.isnan(data.train_loss[1, 0]).values.tolist() == [False] * 3 + [True] * 2
    np.testing.assert_allclose(data.train_loss[0, 0], 0.81**data.step / 2, rtol=1e-5)


def test_divergence_is_seen_in_the_last_update_and_in_parameters_that_the_loss_hides():
    assert sweep(parabola(), sgd, og.grid(lr=[0.1, 1e30]), steps=1).data.diverged_at[1] == 1
    task = og.Task(lambda key: 0.0, lambda x, batch, key: 1e3 * jnp.tanh(x))
    assert sweep(task, sgd, og.grid(lr=[1e38]), steps=3).data.diverged.all()


def test_new_values_do_not_recompile(compilations):
    sweep(regression(), adam, og.grid(lr=RATES), steps=20, seeds=3)
    compilations.clear()
    sweep(regression(), lambda lr: og.adam(lr), og.grid(lr=np.multiply(RATES, 2)), steps=9, seeds=3)
    assert not compilations


SCALE = 1.0


@pytest.mark.parametrize("kind", ["global", "closure", "array", "nested array", "callback"])
def test_a_changed_closure_or_global_is_never_stale(monkeypatch, kind):
    box = {}

    def loss(x, batch, key):
        value, array = box["value"], np.full(500, box["value"], np.float32)
        like = jax.ShapeDtypeStruct((), jnp.float32)
        scales = {
            "global": lambda: SCALE,
            "closure": lambda: value,
            "array": lambda: jnp.mean(array),
            "nested array": jax.jit(lambda: jnp.mean(array)),
            "callback": lambda: jax.pure_callback(lambda: np.float32(value), like),
        }
        return scales[kind]() * x**2

    task = og.Task(lambda key: 1.0, loss)
    for value in (1.0, 3.0):
        box["value"] = value
        monkeypatch.setitem(globals(), "SCALE", value)
        final = sweep(task, sgd, og.grid(lr=[0.1]), steps=1).best().value
        assert final == pytest.approx(value * (1 - 0.2 * value) ** 2, rel=1e-5)


def test_whole_numbers_keep_their_python_meaning_when_traced():
    result = sweep(parabola(), lambda k: og.sgd(10**k), og.grid(k=[-2, -1]), steps=1)
    np.testing.assert_allclose(result.data.train_loss[:, 0, 0], [0.99**2 / 2, 0.81 / 2], rtol=1e-6)


def test_untraceable_axes_are_grouped_by_themselves():
    def task(size, scale):
        return og.Task(lambda key: jnp.ones(size), lambda x, batch, key: scale * (x**2).sum() / 2)

    def optimizer(lr, hold):
        return optax.sgd(optax.linear_schedule(lr, lr, hold))

    arguments = task, optimizer, og.grid(size=[1, 3], scale=[1, 2], lr=[0.1, 0.2], hold=[5, 6])
    plan = og.plan(*arguments, steps=2)
    assert [dict(g.static) for g in plan.groups] == [
        {"size": size, "hold": hold} for size in (1, 3) for hold in (5, 6)
    ]
    assert "compiled for size=1, hold=5: traces scale, lr" in repr(plan)
    loss = sweep(*arguments, steps=2).data.train_loss
    expected = loss["size"] * loss.scale / 2 * (1 - loss.lr * loss.scale) ** 4
    assert abs(loss - expected).max() < 1e-6


def test_an_axis_that_changes_the_data_is_not_shared():
    def task(shift):
        return og.Task(lambda key: 0.0, lambda w, x, key: w + x.mean(), jnp.zeros(4) + shift)

    result = sweep(task, og.sgd(0.0), og.grid(shift=[1.0, 2.0]), steps=1)
    assert result.data.train_loss.values.ravel().tolist() == [1, 2]


def test_runs_of_different_lengths_all_end_in_the_last_step():
    result = sweep(
        lambda batch_size: regression(batch_size=batch_size),
        og.adam(0.01),
        og.grid(batch_size=[10, 25]),
        epochs=2,
    )
    assert result.data.step.values.tolist() == [4, 10]
    short = result.data.val_loss.sel(batch_size=25, seed=0)
    assert short[0] == short[1]
    assert result.to_dataframe().query("batch_size == 25").step.tolist() == [4]


def test_complex_integer_and_low_precision_leaves():
    def init(key):
        return {
            "key": key,
            "z": jnp.complex64(1 + 2j),
            "n": jnp.int32(5),
            "h": jnp.ones(2, jnp.bfloat16),
        }

    task = og.Task(init, lambda p, batch, key: abs(p["z"]) ** 2 + p["n"] * (p["h"] ** 2).sum())
    result = sweep(task, optax.adamw, og.grid(learning_rate=[0.1, 0.2], b1=[0.5]), steps=60)
    params = result.params()
    assert abs(params["z"]) < 0.3
    assert params["n"] == 5
    assert params["h"].dtype == jnp.bfloat16


def test_float64(x64):
    result = sweep(parabola(), sgd, og.grid(lr=[0.1, 0.3]), steps=5)
    np.testing.assert_allclose(result.data.train_loss[0], 0.9**10 / 2, rtol=1e-14)


def test_generated_batches_are_new_at_every_step_and_paired():
    task = og.Task(
        lambda key: 0.0, lambda w, x, key: (w - x) ** 2 / 2, lambda key: jax.random.normal(key)
    )
    probes = {"x": lambda params, grads: params - grads}
    x = sweep(task, sgd, og.grid(lr=[0.1, 0.5]), steps=6, seeds=2, probes=probes).data.x
    np.testing.assert_allclose(x[0], x[1], atol=1e-6)
    assert len(np.unique(x[0])) == 12


def test_probes_see_every_update():
    probes = [og.grad_norm, og.update_norm, jnp.square]
    data = sweep(parabola(), sgd, og.grid(lr=[0.1, 1025]), steps=9, probes=probes).data
    x = 0.9 ** np.arange(9)
    np.testing.assert_allclose(data.grad_norm[0, 0], x, rtol=1e-5)
    np.testing.assert_allclose(data.update_norm[0, 0], 0.1 * x, rtol=1e-5)
    np.testing.assert_allclose(data.square[0, 0], x**2, rtol=1e-5)
    assert np.isnan(data.grad_norm[1, 0, 7:]).all()


def test_the_rate_can_be_both_an_axis_and_a_probe():
    def optimizer(learning_rate):
        return og.linear_decay(learning_rate, 2)

    space = og.grid(learning_rate=[0.5, 1])
    data = sweep(parabola(), optimizer, space, steps=2, probes=[og.learning_rate]).data
    assert data.probe_learning_rate[:, 0].values.tolist() == [[0.5, 0.25], [1, 0.5]]


STOCK = """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb
lars lbfgs lion nadam nadamw noisy_sgd novograd optimistic_adam_v2 optimistic_gradient_descent
polyak_sgd radam rmsprop rprop sgd sign_sgd sm3 yogi"""


@pytest.mark.parametrize("name", STOCK.split())
def test_every_stock_optax_optimizer_sweeps(name):
    def make(lr):
        return getattr(optax, name)(lr, **({"key": 0} if name == "noisy_sgd" else {}))

    def loss(x, batch=None, key=None):
        return jnp.sum(x**2 * jnp.array([1.0, 3.0]))

    optimizer, x = optax.with_extra_args_support(make(0.1)), jnp.ones(2)

    def step(carry, _):
        value, grad = jax.value_and_grad(loss)(carry[0])
        updates, state = optimizer.update(
            grad, carry[1], carry[0], value=value, grad=grad, value_fn=loss
        )
        return (carry[0] + updates, state), None

    expected = loss(jax.lax.scan(step, (x, optimizer.init(x)), length=3)[0][0])
    result = sweep(og.Task(lambda key: x, loss), make, og.grid(lr=[0.01, 0.1]), steps=3)
    np.testing.assert_allclose(result.data.train_loss[1], [[expected]], rtol=1e-4, atol=1e-8)


def test_65536_runs_fit_in_2_gib():
    code = """
import optgrad as og
from tests.toys import peak_memory, regression
space = og.grid(learning_rate=og.log_range(1e-4, 1, 256), weight_decay=og.log_range(1e-4, 1, 256))
result = og.sweep(regression(), og.adamw, space, steps=10)
assert result.data.finished.sum() == 65536
print(peak_memory())
"""
    assert int(toys.output_of(toys.start_python(code, JAX_PLATFORMS="cpu"))) < 2**31
