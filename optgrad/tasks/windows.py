"""Next-token prediction on windows of one long array of tokens."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from optgrad.sweeps.spec.task import Generated, whole_number
from optgrad.tasks.labels import PADDING

# The training loss is the mean over fixed random windows with about this many tokens in all, which
# puts it within about 0.01 of the mean over the whole text.
_EVALUATED_TOKENS = 2**15
# JAX's indices have 32 bits.
_MAX_TOKENS = 2**31 - 1


def _loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    is_scored = targets != PADDING
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets * is_scored)
    return jnp.mean(losses, where=is_scored)


def _random_windows(tokens: NDArray[Any], context: int, batch_size: int) -> Generated:
    def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        starts = jax.random.randint(key, (batch_size,), 0, len(tokens) - context, jnp.int32)
        cut = jax.vmap(lambda start: jax.lax.dynamic_slice(tokens, [start], [context + 1]))
        batch = cut(starts).astype(jnp.int32)
        return batch[:, :-1], batch[:, 1:]

    return Generated(draw, math.ceil(_EVALUATED_TOKENS / context))


def _all_windows(tokens: NDArray[Any], context: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Windows in which every token but the first is a target exactly once."""
    starts, last = np.arange(0, len(tokens) - 1, context), len(tokens) - 1 - context
    # The last window steps back to be as long as the others, and skips the targets that it repeats.
    every = np.lib.stride_tricks.sliding_window_view(tokens, context + 1)
    chosen = every[np.minimum(starts, last)]
    inputs, targets = chosen[:, :-1].astype(np.int32), chosen[:, 1:].astype(np.int32)
    targets[-1, : starts[-1] - last] = PADDING
    return inputs, targets


def _checked_tokens(given: Any) -> NDArray[Any]:
    tokens = np.asarray(given)
    if tokens.ndim != 1 or not np.issubdtype(tokens.dtype, np.integer):
        raise TypeError(
            f"tokens must be one long array of integers, but has shape {tokens.shape} and dtype "
            f"{tokens.dtype}. For bytes, use np.frombuffer(text, np.uint8)."
        )
    whole_number("The number of tokens", len(tokens), 0, _MAX_TOKENS)
    for token in (tokens.min(initial=0), tokens.max(initial=0)):
        whole_number("Each token", int(token), 0)
    return tokens


def windows(
    tokens: Any, *, context: int, batch_size: int, validation: float = 0.1, test: float = 0.0
) -> dict[str, Any]:
    """The data and the loss for predicting each next token, as arguments of `supervised`.

    The adapters take them too: `from_linen(model, **windows(tokens, context=64, batch_size=12))`.
    The model maps tokens (batch, context) to logits (batch, context, vocabulary). It trains on
    windows at random places, which are cut as they are needed, and is evaluated on all of the
    held-out tokens.

    Args:
        tokens: One array of integers from 0, such as a memory map. At most 2³¹ − 1.
        context: The length of a window.
        batch_size: Windows per step.
        validation: The share of the tokens that follows those for training.
        test: The share at the very end.

    Examples:
        >>> data = windows(np.arange(100), context=4, batch_size=2)
        >>> data["validation"][1]
        array([[  91,   92,   93,   94],
               [  95,   96,   97,   98],
               [-100, -100, -100,   99]], dtype=int32)
    """
    tokens, context = _checked_tokens(tokens), whole_number("context", context)
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise ValueError(
            f"validation={validation} and test={test} are out of range: they are shares of the "
            "tokens, and together must be below 1."
        )
    shares = {"train": 1 - validation - test, "validation": validation, "test": test}
    ends = [int(len(tokens) * share) for share in (shares["train"], 1 - test)]
    splits = {k: part for k, part in zip(shares, np.split(tokens, ends), strict=True) if shares[k]}
    for name, part in splits.items():
        if len(part) <= context:
            raise ValueError(
                f"The text is too short for context={context}: of its {len(tokens):,} tokens, "
                f"{name} gets {len(part):,}, and needs {context + 1:,}. Use a longer text or a "
                "shorter context."
            )
    train = _random_windows(splits.pop("train"), context, whole_number("batch_size", batch_size))
    held_out = {name: _all_windows(part, context) for name, part in splits.items()}
    return {"train": train, "loss": _loss, **held_out}
