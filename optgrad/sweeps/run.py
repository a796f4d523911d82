"""One training run as traced functions, whose model and optimizer state are flat lists."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from numpy.typing import NDArray

from optgrad import jaxprs
from optgrad.jaxprs import fingerprint

HEALTHY = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A traced function, and the shapes of what it takes and returns."""

    closed: ClosedJaxpr
    inputs: tuple[Any, ...]
    outputs: Any

    @functools.cached_property
    def fingerprint(self) -> Hashable:
        trees = jax.tree.structure((self.inputs, self.outputs))
        return fingerprint(self.closed.jaxpr), trees

    @functools.cached_property
    def footprint(self) -> int:
        return jaxprs.footprint(self.closed.jaxpr)

    @functools.cached_property
    def traffic(self) -> int:
        return jaxprs.traffic(self.closed.jaxpr)


def is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def from_host(array: NDArray[Any], like: Any) -> Any:
    """Give back the type that a host array cannot hold, or that a file did not: keys, bfloat16."""
    if is_key(like):
        return jax.random.wrap_key_data(array, dtype=like.dtype)
    return np.asarray(array).view(like.dtype)


class Carry(NamedTuple):
    """Everything that a run carries from one step to the next."""

    model: list[Any]
    optimizer: list[Any]
    diverged_at: Any


class Block(NamedTuple):
    """Equal stretches of a split that one function evaluates, and the share of each in the mean."""

    split: str
    starts: range
    share: float
    evaluate: Traced


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """The traced parts of a run.

    Attributes:
        init_model: (task's numbers, seed) → model.
        init_optimizer: (optimizer's numbers, model) → carry.
        steps: By batch size: (both kinds of numbers, seed, step, carry, batch) → (carry, probes).
        blocks: Each has (task's numbers, model, batch) → metrics, and whether the model is finite.
        structure: The tree that the model's arrays belong in: what the task's `init` returns.
        is_reversed: Whether arrays are kept with their axes reversed. See `column_major`.
    """

    init_model: Traced
    init_optimizer: Traced
    steps: Mapping[int | None, Traced]
    blocks: tuple[Block, ...]
    structure: Any
    is_reversed: bool

    @property
    def step(self) -> Traced:
        """The step on a batch of the usual size."""
        return next(iter(self.steps.values()))

    @property
    def metrics(self) -> list[str]:
        """The names of everything that an evaluation records."""
        names = (
            f"{block.split}_{name}"
            for block in self.blocks
            for name in ("loss", *block.evaluate.outputs[0])
        )
        return list(dict.fromkeys(names))

    @property
    def probes(self) -> list[str]:
        """The names of everything that each step records."""
        return list(self.step.outputs[1])

    @property
    def state_bytes(self) -> int:
        return jaxprs.size_of(jax.tree.leaves(self.init_optimizer.outputs))
