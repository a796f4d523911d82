"""Built-in learning problems. Each has validation and test splits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optgrad.sweeps.spec.task import Task, whole_number
from optgrad.tasks import datasets, networks
from optgrad.tasks.networks import HE, Initializer, Network, dense
from optgrad.tasks.supervised import supervised
from optgrad.transforms.leaves import Tree


def _task(network: Network, splits: datasets.Splits, batch_size: int | None) -> Task:
    train, validation, test = splits
    return supervised(*network, train, validation=validation, test=test, batch_size=batch_size)


def digits(
    width: int = 64,
    depth: int = 1,
    activation: Callable[..., Any] = jax.nn.relu,
    initializer: Initializer = HE,
    dropout: float | None = None,
    batch_size: int | None = 64,
    standardize: bool = True,
) -> Task:
    """An MLP with `depth` hidden layers on scikit-learn's 8×8 digits.

    The splits have 1,197, 300 and 300 examples, standardized by the training split's statistics.
    """
    sizes = [64, *[width] * whole_number("depth", depth, 0), 10]
    network = networks.mlp(sizes, activation, initializer, dropout)
    return _task(network, datasets.digits(bool(standardize)), batch_size)


def digits_cnn(
    channels: int = 16, dropout: float | None = None, batch_size: int | None = 64
) -> Task:
    """Two 3×3 convolutions and a dense layer, on the same digits."""
    network = networks.cnn((8, 8), (3, 3), channels, dropout=dropout)
    return _task(network, datasets.digits(True), batch_size)


def mnist1d(model: str = "mlp", shuffled: bool = False, batch_size: int | None = 100) -> Task:
    """MNIST-1D with one of the models of its paper. It needs the `mnist1d` extra.

    Args:
        model: "logistic"; "mlp", which is 40-100-100-10 with a residual second layer; or "cnn",
            three convolutions of 25 channels and a dense layer.
        shuffled: Whether the 40 features are put in a fixed random order.
        batch_size: Examples per step.
    """
    # PyTorch's default for weights, which the paper's models use.
    initializer = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")

    def residual(params: Tree, x: jax.Array, key: Any) -> jax.Array:
        hidden = jax.nn.relu(dense(params[0], x))
        return dense(params[2], hidden + jax.nn.relu(dense(params[1], hidden)))

    models = {
        "logistic": networks.mlp([40, 10], initializer=initializer),
        "mlp": networks.mlp([40, 100, 100, 10], initializer=initializer)._replace(apply=residual),
        "cnn": networks.cnn((40,), (5, 3, 3), 25, initializer),
    }
    if model not in models:
        raise ValueError(f"model={model!r} is not one of {', '.join(models)}.")
    return _task(models[model], datasets.mnist1d(bool(shuffled)), batch_size)


def moons(
    width: int = 20,
    activation: Callable[..., Any] = jnp.tanh,
    examples: int = 200,
    noise: float = 0.25,
    batch_size: int | None = None,
) -> Task:
    """Two-dimensional classification of two noisy half circles, by one hidden layer."""
    splits = datasets.moons(whole_number("examples", examples), float(noise))
    return _task(networks.mlp([2, width, 2], activation), splits, batch_size)


def polynomial(
    degree: int = 15, examples: int = 25, noise: float = 0.2, batch_size: int | None = None
) -> Task:
    """Least squares of a polynomial, in the Legendre basis and from zero, on a noisy cubic."""
    degree, examples = whole_number("degree", degree), whole_number("examples", examples)
    network = networks.mlp([degree, 1], initializer=jax.nn.initializers.zeros)
    return _task(network, datasets.cubic(examples, float(noise), degree), batch_size)


def recurrent(width: int = 16, length: int = 20, batch_size: int | None = 32) -> Task:
    """A GRU on the adding problem of Hochreiter and Schmidhuber (1997).

    It reads `length` numbers from 0 to 1, of which one in each half is marked, and gives the sum of
    those two. The loss is the squared error, which is 1/6 for a model that remembers nothing.
    """
    splits = datasets.adding(whole_number("length", length, 2))
    return _task(networks.gru(2, width), splits, batch_size)
