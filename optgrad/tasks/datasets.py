"""The data of the built-in problems, each as training, validation and test splits of (x, y)."""

import functools
import random
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Splits: TypeAlias = tuple[tuple[NDArray[Any], NDArray[Any]], ...]


def _splits(x: NDArray[Any], y: NDArray[Any], *ends: int) -> Splits:
    # The arrays are cached and shared, so nobody may write to them.
    x.flags.writeable = y.flags.writeable = False
    return tuple(zip(np.split(x, ends), np.split(y, ends), strict=True))


@functools.cache
def digits(standardize: bool) -> Splits:
    """The 8×8 digits of Alpaydin and Kaynak (UCI), as bundled with scikit-learn: 1,197/300/300."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y, train = x[order], y[order], 1197
    if standardize:
        spread = x[:train].std(axis=0)
        x = (x - x[:train].mean(axis=0)) / np.where(spread > 0, spread, 1)
    return _splits(x, y, train, train + 300)


@functools.cache
def mnist1d(shuffled: bool) -> Splits:
    """MNIST-1D (Greydanus and Kobak): its 4,000/1,000 split, and 1,000 more for validation."""
    try:
        from mnist1d.data import get_dataset_args, make_dataset
    except ImportError as error:
        raise ImportError("MNIST-1D needs the mnist1d package: pip install mnist1d") from error

    # The generator seeds the global random states, which belong to the user.
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        arguments = get_dataset_args()
        published = make_dataset(arguments)
        arguments.seed, arguments.num_samples = arguments.seed + 1, 1250
        extra = make_dataset(arguments)
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    x, y = (np.concatenate([published[k], extra[k], published[f"{k}_test"]]) for k in "xy")
    if shuffled:
        x = x[:, np.random.default_rng(0).permutation(x.shape[1])]
    return _splits(x, y, 4000, 5000)


@functools.cache
def moons(examples: int, noise: float) -> Splits:
    """Two interleaved half circles, with 1,000 examples each for validation and test."""
    from sklearn.datasets import make_moons

    x, y = make_moons(examples + 2000, noise=noise, random_state=0)
    return _splits(x - [0.5, 0.25], y, examples, examples + 1000)


@functools.cache
def cubic(examples: int, noise: float, degree: int) -> Splits:
    """Noisy values of P₁ − P₃, with the Legendre polynomials P₁ to P_degree of x as features."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, examples + 2000)
    y = np.polynomial.legendre.legval(x, [0, 1, 0, -1]) + noise * rng.standard_normal(len(x))
    features = np.polynomial.legendre.legvander(x, degree)[:, 1:]
    return _splits(features, y, examples, examples + 1000)


@functools.cache
def adding(length: int) -> Splits:
    """Pairs of a value and a mark, and the sum of the two marked values: 4,000/500/500."""
    rng, examples = np.random.default_rng(0), 5000
    values, marks = rng.uniform(size=(examples, length)), np.zeros((examples, length))
    for half in np.array_split(np.arange(length), 2):
        marks[np.arange(examples), rng.choice(half, examples)] = 1
    return _splits(np.stack([values, marks], axis=-1), (values * marks).sum(axis=1), 4000, 4500)
