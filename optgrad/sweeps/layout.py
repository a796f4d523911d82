"""How the arrays of a chunk of runs are laid out."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from optgrad.jaxprs import Tags, interpret
from optgrad.sweeps.cpu.column_major import flip, interpret_reversed
from optgrad.sweeps.hardware import Width
from optgrad.sweeps.run import BY_CONFIG, BY_RUN, BY_SEED, Carry, Traced


@dataclasses.dataclass(frozen=True)
class Layout:
    """An array has leading axes for the seeds and the configurations, if it varies by them.

    An axis of one is left out, since no `vmap` is faster than any.

    Attributes:
        varies: What each leaf of the carry varies by.
    """

    width: Width
    is_reversed: bool
    varies: Carry

    @property
    def key(self) -> Hashable:
        return self.width, self.is_reversed, tuple(jax.tree.leaves(self.varies))

    def grid(self, tags: Tags) -> tuple[int, int]:
        """How many seeds and configurations an array has values for."""
        return (
            self.width.seeds if tags >= BY_SEED else 1,
            self.width.configs if tags >= BY_CONFIG else 1,
        )

    def lead(self, tags: Tags = BY_RUN, pauses: int = 1) -> tuple[int, ...]:
        """An array's leading axes, with one for the pauses if there are several."""
        return tuple(size for size in (pauses, *self.grid(tags)) if size > 1)

    def shapes(self, tree: Any, tags: Any, pauses: int = 1) -> Any:
        """The shapes in a chunk of arrays whose shapes in one run are `tree`."""

        def shape(one: Any, tags: Tags) -> jax.ShapeDtypeStruct:
            own = one.shape[:: -1 if self.is_reversed else 1]
            return jax.ShapeDtypeStruct(self.lead(tags, pauses) + own, one.dtype)

        return jax.tree.map(shape, tree, tags)

    def for_each_run(self, array: jax.Array, tags: Tags, pauses: int) -> jax.Array:
        """The array with one leading axis, which has an entry for each pause of each run."""
        own = array.shape[len(self.lead(tags, pauses)) :]
        spread = jnp.broadcast_to(
            array.reshape((pauses, *self.grid(tags), *own)), (pauses, *self.width, *own)
        )
        return spread.reshape((pauses * self.width.runs, *own))

    def orient(self, tree: Any) -> Any:
        return jax.tree.map(flip, tree) if self.is_reversed else tree

    def function(self, traced: Traced, consts: list[Any]) -> Callable[..., Any]:
        """The traced function of one run, on arrays that are oriented for this layout."""
        run = interpret_reversed if self.is_reversed else interpret
        inputs, outputs = self.orient(consts), jax.tree.structure(traced.outputs)
        jaxpr = traced.closed.jaxpr
        return lambda *args: outputs.unflatten(run(jaxpr, [*inputs, *jax.tree.leaves(args)]))

    def spread(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """Map over the chunk, given the tags of the arguments and results, or of their prefixes."""
        for size, by in ((self.width.configs, BY_CONFIG), (self.width.seeds, BY_SEED)):
            if size > 1:
                axes = jax.tree.map(functools.partial(_axis, by), (inputs, outputs))
                function = jax.vmap(function, *axes, axis_size=size)
        return function


def _axis(by: Tags, tags: Tags) -> int | None:
    return 0 if tags >= by else None
