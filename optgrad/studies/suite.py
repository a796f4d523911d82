"""The benchmark's tasks. Any change to what they compute needs a new `VERSION`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optgrad import tasks
from optgrad.sweeps.spec.task import Task
from optgrad.tasks import networks

VERSION = 1
# There are so many examples that a run of the usual length sees each only a few times.
_TRAINING_EXAMPLES, _HELD_OUT_EXAMPLES = 2**15, 2**11
_EXAMPLES, _CLASSES = _TRAINING_EXAMPLES + _HELD_OUT_EXAMPLES, 10


class Problem(NamedTuple):
    """A function that makes a task, and the length of the runs that are tuned on it."""

    make_task: Callable[[], Task]
    steps: int


def _task(network: networks.Network, x: NDArray[Any], y: NDArray[Any], batch_size: int) -> Task:
    train, validation = zip(*(np.split(each, [_TRAINING_EXAMPLES]) for each in (x, y)), strict=True)
    return tasks.supervised(*network, train, validation=validation, batch_size=batch_size)


def _mlp() -> Task:
    """Imitate a random tanh network, from correlated inputs whose scales span a factor of 10."""
    rng, inputs, hidden = np.random.default_rng(0), 16, 16
    factors = rng.standard_normal((_EXAMPLES, inputs))
    first, second = rng.standard_normal((inputs, hidden)), rng.standard_normal((hidden, _CLASSES))
    labels = (np.tanh(factors @ first / np.sqrt(inputs)) @ second).argmax(axis=1)
    rotation = np.linalg.qr(rng.standard_normal((inputs, inputs)))[0]
    x = (factors * np.geomspace(0.2, 2, inputs)) @ rotation
    return _task(
        networks.mlp([inputs, 64, 64, _CLASSES]), x.astype(np.float32).round(4), labels, 32
    )


def _cnn() -> Task:
    """Tell which of ten 4×4 patterns lies somewhere in an 8×8 image of noise."""
    rng, side, patch = np.random.default_rng(0), 8, 4
    patterns, labels = (
        rng.choice([-1, 1], (_CLASSES, patch, patch)),
        rng.integers(_CLASSES, size=_EXAMPLES),
    )
    images = 0.4 * rng.standard_normal((_EXAMPLES, side, side), np.float32)
    top, left = rng.integers(side - patch + 1, size=(2, _EXAMPLES, 1, 1))
    rows, columns = np.indices((patch, patch))
    images[np.arange(_EXAMPLES)[:, None, None], top + rows, left + columns] += patterns[labels]
    return _task(networks.cnn((side, side), (3, 3), 16), images, labels, 32)


def _autoencoder() -> Task:
    """Pass curves of two bumps through four numbers, which is what they have."""
    rng, points = np.random.default_rng(0), np.linspace(0, 1, 32)
    centres, heights = rng.uniform(
        [[[[0.1]]], [[[0.5]]]], [[[[0.9]]], [[[1.5]]]], (2, _EXAMPLES, 2, 1)
    )
    curves = (
        (heights * np.exp(-(((points - centres) / 0.1) ** 2)))
        .sum(axis=1)
        .astype(np.float32)
        .round(4)
    )
    initializer = jax.nn.initializers.variance_scaling(1.0, "fan_in", "normal")
    return _task(networks.mlp([32, 32, 4, 32, 32], jnp.tanh, initializer), curves, curves, 32)


def _language_model() -> Task:
    sizes: dict[str, Any] = {"context": 16, "layers": 1, "width": 32, "heads": 4, "batch_size": 8}
    return tasks.language_model(**sizes, validation=0.03)


SUITE = {
    "mlp": Problem(_mlp, 3000),
    "cnn": Problem(_cnn, 2000),
    "language_model": Problem(_language_model, 1200),
    "autoencoder": Problem(_autoencoder, 4000),
    "recurrent": Problem(lambda: tasks.recurrent(12, 20, 32), 1200),
    "pinn": Problem(lambda: tasks.pinn(points=1024, batch_size=32), 3000),
}
