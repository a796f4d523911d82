"""Ctrl-C ends a sweep cleanly, wherever it lands."""

import gc
import signal
import time

import jax.numpy as jnp
import pytest

import optgrad as og
from optgrad.sweeps.records import files
from tests.toys import parabola, sgd, start_python, sweep

ENDLESS = """
import signal, jax, optgrad as og
from optgrad.sweeps.execution import engine
signal.signal(signal.SIGINT, signal.default_int_handler)
engine._GRACE_SECONDS = {grace}

def loss(x, batch, key):
    jax.debug.callback(lambda: print("training", flush=True))
    return x + jax.lax.while_loop(lambda y: y < 2, jax.numpy.cos, jax.lax.stop_gradient(x))

og.sweep(og.Task(lambda key: 1.0, loss), og.sgd(0.1), og.grid(), steps=1, progress=False)
"""


@pytest.mark.parametrize(("presses", "grace"), [(1, 0.1), (2, 1000)])
def test_a_step_that_never_ends_is_left_behind(presses, grace):
    code = ENDLESS.format(grace=grace)
    process = start_python(code, JAX_PLATFORMS="cpu")
    try:
        assert process.stdout.readline() == "training\n"
        for _ in range(presses):
            process.send_signal(signal.SIGINT)
            time.sleep(0.5)
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 130
    assert errors.rstrip().endswith("KeyboardInterrupt")


@pytest.fixture
def press():
    """Presses Ctrl-C, under the handler that a terminal's Python has."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_press_that_a_garbage_collection_swallows_still_counts(press):
    class Garbage:
        def __del__(self):
            press()

    def loss(x, batch, key):
        Garbage()
        return jnp.square(x)

    with pytest.raises(KeyboardInterrupt):
        sweep(og.Task(lambda key: 1.0, loss), sgd, og.grid(lr=[0.1]), steps=1)


def test_presses_during_a_save_lose_nothing(press, tmp_path, monkeypatch):
    write = files.write_reports
    monkeypatch.setattr(files, "write_reports", lambda *both: [press(), press(), write(*both)])
    with pytest.raises(KeyboardInterrupt):
        sweep(parabola(), sgd, og.grid(lr=[0.1]), steps=1, store=tmp_path)
    assert og.load(tmp_path).is_complete


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_cycle_collector_is_left_as_it_was_found(is_enabled):
    def failing(learning_rate):
        raise KeyboardInterrupt

    space = og.grid(learning_rate=[0.01, 0.02])
    (gc.enable if is_enabled else gc.disable)()
    try:
        sweep(og.tasks.bowl(), og.sgd, space, steps=2)
        with pytest.raises(KeyboardInterrupt):
            sweep(og.tasks.bowl(), failing, space, steps=2)
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
