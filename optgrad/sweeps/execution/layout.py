"""How the arrays of a chunk of runs are laid out."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from optgrad.compiler import Storage, Tags
from optgrad.sweeps.planning.hardware import Width
from optgrad.sweeps.planning.run import BY_CONFIG, BY_RUN, BY_SEED, Carry, Traced


@dataclasses.dataclass(frozen=True)
class Layout:
    """An array has leading axes for the seeds and the configurations, if it varies by them.

    An axis of one is left out, since no `vmap` is faster than any.

    Attributes:
        storage: How each run's own axes are kept.
        varies: What each leaf of the carry varies by.
    """

    width: Width
    storage: Storage
    varies: Carry

    @property
    def key(self) -> Hashable:
        return self.width, self.storage, tuple(map(self.grid, jax.tree.leaves(self.varies)))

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
            own = tuple(one.shape[axis] for axis in self.storage.axes(len(one.shape)))
            return jax.ShapeDtypeStruct(self.lead(tags, pauses) + own, one.dtype)

        return jax.tree.map(shape, tree, tags)

    def for_each_run(self, array: jax.Array, tags: Tags, pauses: int) -> jax.Array:
        """The array with one leading axis, which has an entry for each pause of each run."""
        own = array.shape[len(self.lead(tags, pauses)) :]
        spread = jnp.broadcast_to(
            array.reshape((pauses, *self.grid(tags), *own)), (pauses, *self.width, *own)
        )
        return spread.reshape((pauses * self.width.runs, *own))

    def function(self, traced: Traced, consts: list[Any]) -> Callable[..., Any]:
        """The traced function of one run, from stored arrays to stored arrays."""
        stored, outputs = self.storage.converted(consts), jax.tree.structure(traced.outputs)

        def call(*args: Any) -> Any:
            inputs = [*stored, *jax.tree.leaves(args)]
            return outputs.unflatten(self.storage.interpret(traced.closed.jaxpr, inputs))

        return call

    def spread(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """Map over the chunk, given the tags of the arguments and results, or of their prefixes."""
        for size, by in ((self.width.configs, BY_CONFIG), (self.width.seeds, BY_SEED)):
            if size > 1:
                axes = jax.tree.map(functools.partial(_axis, by), (inputs, outputs))
                function = jax.vmap(function, *axes, axis_size=size)
        return function


def _axis(by: Tags, tags: Tags) -> int | None:
    return 0 if tags >= by else None
