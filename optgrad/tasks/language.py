"""A language model over the bytes of a text."""

import functools
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.spec.task import Task
from optgrad.tasks.supervised import supervised
from optgrad.tasks.transformer import gpt
from optgrad.tasks.windows import windows

# The made-up language has so many words, and its text is about 300,000 bytes long. Each letter and
# each word can be followed by only a few others.
_WORDS, _SUCCESSORS, _WORDS_OF_TEXT = 200, 8, 50_000
_LETTERS, _SHORTEST_WORD, _LONGEST_WORD = b"abcdefghijklmnopqrstuvwxyz", 2, 8
# No file system has longer paths.
_LONGEST_PATH = 4096


def _walk(rng: np.random.Generator, states: int, length: int) -> list[int]:
    """A random walk in which each state has a few successors. Both follow Zipf's law."""

    def zipf(count: int, shape: Any) -> Any:
        weights = 1 / np.arange(1, count + 1)
        return rng.choice(count, shape, p=weights / weights.sum()).tolist()

    successors, walk = zipf(states, (states, _SUCCESSORS)), [0]
    for choice in zipf(_SUCCESSORS, length - 1):
        walk.append(successors[walk[-1]][choice])
    return walk


@functools.cache
def _made_up_text() -> bytes:
    """Made-up words in a made-up order, so that a model can learn sounds, words and pairs."""
    rng = np.random.default_rng(0)
    ends = np.cumsum(rng.integers(_SHORTEST_WORD, _LONGEST_WORD + 1, _WORDS)).tolist()
    letters = bytes(_LETTERS[number] for number in _walk(rng, len(_LETTERS), ends[-1]))
    words = [letters[start:end] for start, end in itertools.pairwise([0, *ends])]
    return b" ".join(words[number] for number in _walk(rng, _WORDS, _WORDS_OF_TEXT))


def _as_bytes(text: object) -> bytes:
    if text is None:
        return _made_up_text()
    if isinstance(text, os.PathLike):
        return Path(text).read_bytes()
    if isinstance(text, bytes | bytearray):
        return bytes(text)
    if not isinstance(text, str):
        raise TypeError(
            f"text must be a Path, a string or bytes, but is a {type(text).__name__}. For an array "
            "of tokens, use og.tasks.windows."
        )
    if len(text) <= _LONGEST_PATH and os.path.isfile(text):  # noqa: PTH113
        raise ValueError(f"A string is the text itself. To read the file, pass Path({text!r}).")
    return text.encode()


# A sweep makes its task several times.
@functools.lru_cache(maxsize=1)
def _tokens(text: bytes) -> tuple[NDArray[np.uint8], int]:
    """Each byte's rank among the distinct ones, and how many of those there are."""
    alphabet = bytes(value for value in range(256) if value in text)
    ranks = text.translate(bytes.maketrans(alphabet, bytes(range(len(alphabet)))))
    return np.frombuffer(ranks, np.uint8), len(alphabet)


def language_model(
    text: str | bytes | os.PathLike[str] | None = None,
    *,
    context: int = 32,
    layers: int = 2,
    width: int = 48,
    heads: int = 4,
    batch_size: int = 16,
    dropout: float | None = None,
    validation: float = 0.1,
    test: float = 0.0,
) -> Task:
    """A GPT that predicts the next byte of a text. Its losses are in nats per byte.

    It is nanoGPT's model without biases. Token i is the i-th of `sorted(set(the bytes))`.

    Args:
        text: A `Path`, or the text itself. By default a made-up language, which is always the same.
        context: How many bytes the model sees.
        layers: The number of layers, each of attention and an MLP.
        width: The size of the embeddings and the residual stream.
        heads: The number of attention heads.
        batch_size: Windows per step, from random places in the training text.
        dropout: The rate on the embeddings and on each layer's two outputs.
        validation: The share of the text that is held out, after the training text.
        test: The share that is held out at the very end.
    """
    tokens, vocabulary = _tokens(_as_bytes(text))
    data = windows(tokens, context=context, batch_size=batch_size, validation=validation, test=test)
    if vocabulary < 2:
        raise ValueError("The text is one byte over and over, so there is nothing to predict.")
    return supervised(*gpt(vocabulary, context, layers, width, heads, dropout), **data)
