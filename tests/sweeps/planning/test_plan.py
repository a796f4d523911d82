"""Spaces, plans, and the errors that bad input gets before any training."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optgrad as og
from optgrad.compiler import Storage, Target
from optgrad.sweeps.execution import programs
from optgrad.sweeps.planning.hardware import Hardware, Width
from tests.toys import X, Y, adam, parabola, regression, sgd, sweep


def run(task=None, optimizer=sgd, space=None, **options):
    space = og.grid(lr=[0.1]) if space is None else space
    return sweep(task or parabola(), optimizer, space, **{"steps": 5} | options)


def warmed(w):
    return og.warmup_cosine(0.1, w, 100)


def generate(key):
    return jax.random.normal(key, (4, 3)), jnp.zeros(4)


def generating(function, **changes):
    return regression(train=function, batch_size=None, **changes)


BAD = {
    "axis 'lr' is empty": lambda: og.grid(lr=[]),
    "has 0.1 twice": lambda: og.grid(lr=[0.1, 0.1]),
    "'lr' contains NaN": lambda: og.grid(lr=[np.nan]),
    "cannot be called 'seed'": lambda: og.grid(seed=[1]),
    "ends above 0": lambda: og.log_range(0, 1, 3),
    "range or choices": lambda: og.random(3, lr=(0.1, 1)),
    "Did you mean 'weight_decay'": lambda: run(None, og.adamw, og.grid(weight_decy=[0.1])),
    "Did you mean 'learning_rate'": lambda: run(None, optax.adam),
    "needs 'lr'": lambda: run(space=og.grid()),
    "b1=1.5 is out of range": lambda: run(None, og.adam, og.grid(b1=[0.9, 1.5, 0.5])),
    "learning_rate=-1.0": lambda: run(space=og.grid(lr=[0.1, -1])),
    "warmup_steps=200 .* total_steps=100": lambda: run(None, warmed, og.grid(w=[10, 200])),
    "dropout=1.0": lambda: run(og.tasks.digits, og.adam, og.grid(dropout=[0.5, 1.0])),
    r"loss must be a scalar, but has shape \(16,\)": lambda: run(
        regression(loss=lambda params, batch, key: batch[1])
    ),
    "metric 'error' must be a scalar": lambda: run(
        regression(metrics=lambda p, b: {"error": b[1]})
    ),
    r"train\[0\] has 90, train\[1\] has 89": lambda: regression(train=(X, Y[1:])),
    "batch_size=51 is larger than the 50": lambda: regression(batch_size=51),
    r"validation\[1\] contains NaN, first in example 2": lambda: regression(
        validation=(X[:3], np.array([0, 0, np.nan]))
    ),
    r"train\[1\] holds 1700000000000, .* int32": lambda: run(
        regression(train=(X[:50], np.full(50, 17 * 10**11)))
    ),
    r"test\[0\] holds 1e\+40, .* float32": lambda: run(
        regression(test=(np.full((2, 3), 1e40), Y[:2]))
    ),
    r"validation\[1\] has shape \(1,\), but one of train\[1\] has \(\)": lambda: regression(
        validation=(X, Y[:, None])
    ),
    r"test\[1\] has shape \(1,\)": lambda: run(generating(generate, test=(X, Y[:, None]))),
    r"validation\[0\] has shape \(2,\), .* \(3,\), and the task fails": lambda: run(
        regression(validation=(X[:, :2], Y))
    ),
    r"train\[1\] contains infinity, first in example 4": lambda: run(
        regression(train=(X, np.where(np.arange(90) == 4, np.inf, Y)))
    ),
    r"train\[0\] contains infinity, first in example 0": lambda: run(
        regression(train=(np.where(X[0, 0] == X, -np.inf, X), Y))
    ),
    "ignores its key": lambda: run(generating(lambda key: (np.random.rand(4, 3), np.ones(4)))),
    "other values each time": lambda: run(
        generating(lambda k: (generate(k)[0], np.random.rand(4)))
    ),
    "init ignores its key": lambda: run(
        og.Task(lambda key: np.random.rand(3), lambda w, batch, key: w.sum()), seeds=2
    ),
    "The loss computes something else": lambda: run(
        og.Task(lambda key: 1.0, lambda x, batch, key: (x - np.random.rand()) ** 2)
    ),
    "The optimizer, or a probe, computes": lambda: og.plan(
        regression(),
        lambda lr: og.per_leaf(lambda g: np.random.rand(*g.shape) - lr * g),
        og.grid(lr=[0.1, 0.2]),
        steps=1,
    ),
    "epochs=3 needs examples": lambda: run(generating(generate), steps=None, epochs=3),
    "train is an iterator": lambda: regression(train=iter([(X, Y)])),
    "uses its key in evaluation": lambda: run(
        og.Task(lambda key: 1.0, lambda x, batch, key: x * jax.random.normal(key))
    ),
    "init must be a function of a key, but is a dict": lambda: regression(init={"w": X}),
    "metrics must be a function .* but is a list": lambda: regression(metrics=["accuracy"]),
    r"probes must be a list .*\[grad_norm\]": lambda: run(probes=og.grad_norm),
    "takes 'grad'. Did you mean grads?": lambda: run(probes={"size": lambda grad: grad}),
    "takes 'opt_state'. Did you mean state?": lambda: run(
        probes={"a": lambda params, opt_state: 0}
    ),
    "'learning_rate' needs a list of values": lambda: og.grid(
        learning_rate=og.log_uniform(1e-4, 1)
    ),
    "cannot be called 'epochs'": lambda: run(None, lambda epochs: og.sgd(0.1), og.grid(epochs=[5])),
    "an axis called steps, and only one": lambda: run(
        None, lambda steps: og.sgd(0.1), og.grid(steps=[5, 9])
    ),
    "'batch_size' has 32, but the task always trains on batches of 16": lambda: run(
        regression(), lambda batch_size: og.sgd(batch_size / 1e3), og.grid(batch_size=[16, 32])
    ),
    "test is empty": lambda: regression(test=(X[:0], Y[:0])),
    "either steps or epochs": lambda: run(epochs=1),
    "steps=0 is out of range": lambda: run(steps=0),
    "seeds must be a whole number": lambda: run(seeds=1.5),
    "must return an Optax transformation": lambda: run(optimizer=lambda lr: lr),
    "space must come from og.grid": lambda: run(space={"lr": [0.1]}),
    "nothing to train": lambda: run(og.Task(lambda key: 1, lambda n, batch, key: 1.0)),
    "two things called 'step'": lambda: run(probes={"step": og.grad_norm}),
    "no metric 'accuracy'": lambda: run(prune=og.halving(metric="accuracy")),
    "tune on the test split": lambda: og.halving(metric="test_loss"),
    "would take at least .*TB": lambda: run(steps=10**9, eval_every=1, seeds=1000),
    "would take at least .*PB": lambda: run(
        None, og.adamw, og.grid(**dict.fromkeys(["b1", "b2", "eps", "eps_root"], range(3000)))
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_before_anything_is_compiled(message, monkeypatch):
    monkeypatch.setattr(programs, "compile_program", lambda *_: pytest.fail("It compiled."))
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message]()


def test_nan_from_init_is_named():
    task = regression(init=lambda key: {"w": jnp.ones((3, 5)), "v": jnp.log(-jnp.ones(5))})
    with pytest.raises(ValueError, match=r"init returned NaN or infinity in params\['v'\]"):
        run(task)


def test_a_gradient_that_starts_as_nan_is_named():
    with pytest.raises(ValueError, match="first update of params is NaN though the loss is finite"):
        run(og.Task(lambda key: jnp.zeros(2), lambda w, batch, key: jnp.linalg.norm(w)))


def test_infinities_that_the_loss_handles_and_longer_held_out_sequences_are_allowed():
    def loss(w, mask, key):
        return jax.nn.logsumexp(w + mask, axis=1).mean()

    masks = np.tile([0, -np.inf], (4, 1)), np.tile([0, 0, -np.inf], (4, 1))
    result = run(og.Task(lambda key: 0.0, loss, *masks))
    assert result.best().value == pytest.approx(np.log(2) - 0.5)


def test_a_list_or_an_array_can_be_the_value_of_an_axis():
    def task(sizes, start):
        return og.Task(lambda key: jnp.zeros(sizes) + start[0], lambda x, batch, key: x.sum())

    space = og.grid(sizes=[[1, 2], [2, 2]], start={"low": np.zeros(2), "high": np.ones(2)})
    result = run(task, og.sgd(0.1), space)
    np.testing.assert_allclose(result.params(**result.best().hyperparams), np.full((2, 2), -0.5))


def test_a_plan_runs_as_its_sweep_does():
    arguments = regression(), adam, og.grid(lr=[0.01, 0.03, 0.1])
    result = og.run(og.plan(*arguments, steps=7, seeds=2), progress=False)
    assert result.data.equals(sweep(*arguments, steps=7, seeds=2).data)
    with pytest.raises(TypeError, match="plan returns"):
        og.run(regression())


def test_axes_accept_arrays_functions_and_labels():
    space = og.grid(a=jnp.array([0.1, 0.2]), f=[jnp.sin, jnp.cos], g={"off": None}, h=3)
    labels = {name: axis.labels for name, axis in space.axes.items()}
    assert labels == {"a": (0.1, 0.2), "f": ("sin", "cos"), "g": ("off",), "h": (3,)}


@pytest.mark.parametrize("draw", [og.random, og.sobol])
def test_scattered_points_fill_their_ranges_and_keep_their_prefix(draw):
    def points(count):
        space = draw(count, lr=og.log_uniform(1e-4, 1), b1=og.uniform(0, 0.8), on=[False, True])
        return np.array([axis.numbers[space.points[name]] for name, axis in space.axes.items()])

    lr, b1, on = many = points(500)
    np.testing.assert_array_equal(points(7), many[:, :7])
    np.testing.assert_allclose(np.quantile(np.log10(lr), [0, 0.5, 1]), [-4, -2, 0], atol=0.3)
    np.testing.assert_allclose([b1.mean(), b1.max(), on.mean()], [0.4, 0.8, 0.5], atol=0.06)


def test_sobol_points_are_stratified():
    values = og.sobol(16, x=og.uniform(0, 16)).axes["x"].numbers
    assert values.astype(int).tolist() == list(range(16))


class Accelerator:
    platform = "gpu"

    def memory_stats(self):
        return {"bytes_limit": 2**33, "bytes_in_use": 2**32}


def test_an_accelerator_gets_the_widest_chunks_that_fit(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda **_: [Accelerator(), Accelerator()])
    hardware = Hardware.detect()
    (group,) = og.plan(og.tasks.digits(), adam, og.grid(lr=[0.1]), steps=1).groups
    assert group.run.storage == Storage()
    assert hardware.width(group.run, 100, 3, 1197, None) == Width(3, 50)
    vast = hardware.width(group.run, 10**6, 3, 1197, None)
    assert 2**30 < vast.runs * group.run.step.footprint < 2**32


def test_an_accelerators_programs_run_and_lower_for_cuda_and_tpu(monkeypatch):
    arguments = regression(), adam, og.grid(lr=[0.01, 0.03, 0.1])
    expected = sweep(*arguments, steps=7, seeds=2).data.val_loss
    compile_program, exported = programs.compile_program, []

    def also_export(program, static, layout, traced, arguments, *rest):
        function = jax.jit(lambda *values: program(*static, layout, traced, *values))
        exported.append(jax.export.export(function, platforms=["cuda", "tpu"])(*arguments))
        return compile_program(program, static, layout, traced, arguments, *rest)

    monkeypatch.setattr(programs, "compile_program", also_export)
    monkeypatch.setattr(Target, "is_cpu", False)
    np.testing.assert_allclose(
        sweep(*arguments, steps=7, seeds=2).data.val_loss, expected, rtol=1e-4
    )
    assert {each.platforms for each in exported} == {("cuda", "tpu")}


def test_a_plan_names_its_rewrites_and_they_change_only_the_rounding():
    arguments, options = (og.tasks.digits_cnn(4), adam, og.grid(lr=[0.01])), {"steps": 3}
    is_cpu = Target.default().is_cpu
    assert ("rewrites: windows, " in repr(og.plan(*arguments, **options))) == is_cpu
    assert "rewrites: none" in repr(og.plan(*arguments, **options, rewrites=False))
    losses = [sweep(*arguments, **options, rewrites=x).data.val_loss for x in (True, False)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    with pytest.raises(ValueError, match="list of some of windows, "):
        og.plan(*arguments, **options, rewrites="window")
