"""A training problem: a model's initializer, its loss and its data."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Tree: TypeAlias = Any


def whole_number(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    """`value` as an int, or an error that names the argument."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, but is {value!r}.") from None
    if not least <= number <= most:
        raise ValueError(f"{name}={number} is out of range: it must be from {least} to {most:,}.")
    return number


def count_examples(data: Tree) -> int:
    """The length of the first axis, which every array in `data` shares."""
    return len(jax.tree.leaves(data)[0])


def _checked_data(name: str, data: Tree) -> Tree:
    lengths = {}

    def check(path: Any, leaf: Any) -> Any:
        where = name + jax.tree_util.keystr(path)
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if array.ndim == 0 or array.dtype.kind in "OSUM":
            raise TypeError(
                f"{where} must be a numeric array with the examples along its first axis, but has "
                f"shape {array.shape} and dtype {array.dtype}. Convert it with np.asarray."
            )
        lengths[where] = len(array)
        if not isinstance(array, jax.core.Tracer) and jnp.issubdtype(array.dtype, jnp.inexact):
            missing = np.isnan(array)
            if missing.any():
                first = np.unravel_index(missing.argmax(), array.shape)[0]
                raise ValueError(f"{where} contains NaN, first in example {first}.")
        return array

    data = jax.tree.map_with_path(check, data)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{where} has {length}" for where, length in lengths.items())
        raise ValueError(f"The arrays of {name} must be of equal length, but {found}.")
    if not any(lengths.values()):
        raise ValueError(f"{name} is empty: it has no examples.")
    return data


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Task:
    """What a sweep trains.

    Args:
        init: From a key to the initial parameters. Seed s gets `jax.random.key(s)`.
        loss: From (params, batch, key) to a scalar, the mean over the batch's examples. The key
            is new at every step, and None when evaluating.
        train: Any pytree of arrays with the examples first, or None for a closed-form loss, or
            a function that generates a batch from a key.
        validation: Data for choosing among configurations.
        test: Data for reporting. It never affects a choice.
        batch_size: Examples per step. None is the full batch.
        metrics: From (params, batch) to a dict of scalars, each a mean over the examples.
        has_state: For running statistics, which are kept per run and never optimized. `init`
            then returns (params, state), `loss` maps (params, state, batch, key) to
            (scalar, new state), and `metrics` takes (params, state, batch).
        build: Turns what `init` returns into what `Result.params` returns, such as a module.
    """

    init: Callable[[jax.Array], Tree]
    loss: Callable[..., Any]
    train: Tree = None
    validation: Tree = None
    test: Tree = None
    batch_size: int | None = None
    metrics: Callable[..., Mapping[str, Any]] | None = None
    has_state: bool = False
    build: Callable[[Tree], Any] | None = None

    def __post_init__(self) -> None:
        for name in ("train", "validation", "test"):
            if getattr(self, name) is not None and not (name == "train" and callable(self.train)):
                object.__setattr__(self, name, _checked_data(name, getattr(self, name)))
        if self.batch_size is None:
            return
        object.__setattr__(self, "batch_size", whole_number("batch_size", self.batch_size))
        if not self.examples:
            raise ValueError(f"batch_size={self.batch_size} needs arrays in train to draw from.")
        if self.batch_size > self.examples:
            raise ValueError(
                f"batch_size={self.batch_size} is larger than the {self.examples} examples in "
                "train. Lower it, or pass None for the full batch."
            )

    @property
    def examples(self) -> int:
        """The number of training examples, which is 0 if they are generated or there are none."""
        return 0 if self.splits["train"] is None else count_examples(self.train)

    @property
    def splits(self) -> dict[str, Tree]:
        """The data to evaluate on, by the prefix that its metrics get."""
        held_out = {"val": self.validation, "test": self.test}
        train = None if callable(self.train) else self.train
        return {"train": train} | {k: v for k, v in held_out.items() if v is not None}

    def __repr__(self) -> str:
        sizes = [f"{k}: {count_examples(v):,}" for k, v in self.splits.items() if v is not None]
        return f"Task({', '.join([*sizes, f'batch_size: {self.batch_size}'])})"
