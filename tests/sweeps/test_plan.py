"""Spaces, plans, and the errors that bad input gets before any training."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optgrad as og
from optgrad.sweeps import programs
from optgrad.sweeps.hardware import Hardware, Width
from tests.toys import X, Y, adam, parabola, regression, sgd, sweep


def run(task=None, optimizer=sgd, space=None, **options):
    space = og.grid(lr=[0.1]) if space is None else space
    return sweep(task or parabola(), optimizer, space, **{"steps": 5} | options)


def warmed(w):
    return og.warmup_cosine(0.1, w, 100)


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
    assert not group.run.is_reversed
    assert hardware.width(group.run, 100, 3, 1197, None) == Width(3, 50)
    vast = hardware.width(group.run, 10**6, 3, 1197, None)
    assert 2**30 < vast.runs * group.run.step.footprint < 2**32


def test_an_accelerators_programs_run_and_lower_for_cuda_and_tpu(monkeypatch):
    arguments = regression(), adam, og.grid(lr=[0.01, 0.03, 0.1])
    expected = sweep(*arguments, steps=7, seeds=2).data.val_loss
    compile_program, exported = programs.compile_program, []

    def also_export(program, static, traced, layout, arguments, *rest):
        function = jax.jit(lambda *values: program(*static, traced, layout, *values))
        exported.append(jax.export.export(function, platforms=["cuda", "tpu"])(*arguments))
        return compile_program(program, static, traced, layout, arguments, *rest)

    monkeypatch.setattr(programs, "compile_program", also_export)
    monkeypatch.setattr(Hardware, "is_cpu", False)
    np.testing.assert_allclose(
        sweep(*arguments, steps=7, seeds=2).data.val_loss, expected, rtol=1e-4
    )
    assert {each.platforms for each in exported} == {("cuda", "tpu")}
