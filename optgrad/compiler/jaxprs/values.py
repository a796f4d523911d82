"""What kind of thing a value is."""

from typing import Any

import jax


def is_key(value: Any) -> bool:
    """Whether a value, or the description of one, is an array of random keys."""
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_concrete(*values: Any) -> bool:
    """Whether the values are known now, and not only when a traced program runs."""
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values))
