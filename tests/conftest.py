import gc
import os

import jax
import matplotlib
import pytest

# The tests spend their time on tracing and compiling small programs, which these make quicker.
# Sweeps and `minimize` still choose their own level of optimization.
_QUICK_TO_COMPILE = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
os.environ["XLA_FLAGS"] = f"{_QUICK_TO_COMPILE} {os.environ.get('XLA_FLAGS', '')}"
gc.set_threshold(100_000, 50, 100)

matplotlib.use("Agg")
# Parity with a reference must not inherit an accelerator's reduced precision.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles a program."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def trained(monkeypatch):
    """The (row, column of the seed, first step) of every run that is trained."""
    from optgrad.sweeps.execution.trainer import Trainer

    runs, train = [], Trainer.train

    def spy(self, chunk, report, *others):
        runs.extend((*cell, report.step) for cell in zip(report.rows, report.seeds, strict=True))
        return train(self, chunk, report, *others)

    monkeypatch.setattr(Trainer, "train", spy)
    return runs


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
