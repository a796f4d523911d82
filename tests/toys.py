"""Small tasks that many tests share, so that their programs are compiled once."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import optgrad as og

_rng = np.random.default_rng(0)
X = _rng.standard_normal((90, 3), np.float32)
Y = np.tanh(X @ np.float32([1, -2, 0.5]))


def init(key):
    first, second = jax.random.split(key)
    return {"w": jax.random.normal(first, (3, 5)), "v": jax.random.normal(second, (5,)) / 3}


def errors(params, batch, key=None):
    hidden = jnp.tanh(batch[0] @ params["w"])
    if key is not None:
        hidden *= jax.random.bernoulli(key, 0.8, hidden.shape) / 0.8
    return hidden @ params["v"] - batch[1]


def regression(**changes):
    """A one-layer network with dropout, on 50 training examples in batches of 16."""
    fields = {
        "init": init,
        "loss": lambda params, batch, key: jnp.mean(errors(params, batch, key) ** 2),
        "train": (X[:50], Y[:50]),
        "validation": (X[50:70], Y[50:70]),
        "test": (X[70:], Y[70:]),
        "batch_size": 16,
        "metrics": lambda params, batch: {"accuracy": jnp.mean(abs(errors(params, batch)) < 0.3)},
    }
    return og.Task(**fields | changes)


def parabola():
    """x² / 2 from 1. Gradient descent gives x = (1 − lr)ᵗ, and diverges past lr = 2."""
    return og.Task(lambda key: jnp.ones(()), lambda x, batch, key: x**2 / 2)


def sgd(lr):
    return og.sgd(lr)


def adam(lr):
    return og.adam(lr)


def sweep(*arguments, **options):
    return og.sweep(*arguments, progress=False, **options)


def start_python(code, *arguments, **environment):
    """A new Python process that can import the tests' modules."""
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=Path(__file__).parent.parent,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        output, errors = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def peak_memory():
    """The most bytes that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    status = Path("/proc/self/status")
    # Linux's `ru_maxrss` starts from that of the parent.
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * unit
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
