"""The order in which a seed visits the training examples."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

# Small data sets shuffle several epochs at once, since seeding a generator costs more than that.
_BLOCK = 2**11
# How many shuffled positions are remembered for the other configurations of a seed.
_REMEMBERED = 2**24


def batch_order(examples: int, seeds_at_once: int) -> Callable[[int, int, int], NDArray[np.int32]]:
    """A function from (seed, start, stop) to that stretch of the seed's stream of examples.

    The stream is one shuffled epoch after another, and batches are cut from it in turn. So every
    batch is full, and every epoch visits each example once. Shuffling on the host keeps a sort
    out of the training program, which would cost more to compile than to run.
    """
    epochs = max(1, _BLOCK // examples)
    length = epochs * examples

    @functools.lru_cache(maxsize=max(2 * seeds_at_once, _REMEMBERED // length))
    def block(seed: int, number: int) -> NDArray[np.int32]:
        ordered = np.tile(np.arange(examples, dtype=np.int32), (epochs, 1))
        return np.random.default_rng([seed, number]).permuted(ordered, axis=1).ravel()

    def stretch(seed: int, start: int, stop: int) -> NDArray[np.int32]:
        numbers = range(start // length, -(-stop // length))
        return np.concatenate(
            [block(seed, n)[max(start - n * length, 0) : stop - n * length] for n in numbers]
        )

    return stretch
