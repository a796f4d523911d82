"""Set aside one model for each run of a chunk, such as its best so far, while training goes on."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.execution import chunks
from optgrad.sweeps.execution.chunks import Chunk
from optgrad.sweeps.execution.compiled_group import CompiledGroup
from optgrad.sweeps.planning.run import BY_RUN

# In place of a pause, for a run whose kept model stays as it is.
NONE = -1


def _picked(numpy: Any, grids: Any, pauses: Any, models: list[Any], kept: list[Any] | None) -> Any:
    """Each leaf by seed and configuration: from the pause that is named there, or else as kept."""
    seeds, configs = numpy.indices(pauses.shape)
    picked = []
    for place, (leaf, (grid, lead)) in enumerate(zip(models, grids, strict=True)):
        own = leaf.shape[lead:]
        new = leaf.reshape(*grid, *own)[pauses, seeds % grid[1], configs % grid[2]]
        is_new = (pauses != NONE).reshape(*pauses.shape, *[1] * len(own))
        picked.append(numpy.where(is_new, new, kept[place]) if kept else new)
    return picked


_picked_on_device = jax.jit(functools.partial(_picked, jnp), static_argnums=0)


class Keeper:
    """The models stay on the device until they are exported.

    Args:
        earlier: What was kept before this chunk began, with a row for each run.
    """

    def __init__(
        self, compiled: CompiledGroup, chunk: Chunk, earlier: list[NDArray[Any]] | None
    ) -> None:
        self._compiled, self._chunk, self._earlier = compiled, chunk, earlier
        self._kept: list[Any] | None = None
        self._is_new = np.zeros(chunk.shape, bool)

    def keep(self, models: list[jax.Array], pauses: NDArray[np.intp]) -> None:
        """Keep each run's model from one of the last call's pauses, or from `NONE`."""
        is_new = (pauses != NONE).reshape(self._chunk.shape)
        if not is_new.any():
            return
        layout, count = self._compiled.layout, self._compiled.pace.pauses
        padded = np.full(layout.width, NONE, np.int32)
        padded[: len(is_new), : is_new.shape[1]] = pauses.reshape(is_new.shape)
        grids = tuple(
            ((count, *layout.grid(tags)), len(layout.lead(tags, count)))
            for tags in layout.varies.model
        )
        leaves, kept = list(map(chunks.key_data_of, models)), None if is_new.all() else self._kept
        # As in `are_finite`, a CPU's arrays are read where they are.
        if self._compiled.hardware.is_cpu:
            self._kept = _picked(np, grids, padded, list(map(np.asarray, leaves)), kept)
        else:
            self._kept = _picked_on_device(grids, padded, leaves, kept)
        self._is_new |= is_new

    def exported(self) -> list[NDArray[Any]] | None:
        """The leaves, with a row for each run. That of a run with no model holds anything."""
        if self._kept is None:
            return self._earlier
        layout, shapes = self._compiled.layout, self._compiled.group.run.init_model.outputs
        leaves = [
            chunks.exported(
                layout, self._chunk, x.reshape((*layout.lead(), *x.shape[2:])), BY_RUN, like.ndim
            )
            for x, like in zip(self._kept, shapes, strict=True)
        ]
        return overlaid(leaves, self._earlier, ~self._is_new.ravel()) if self._earlier else leaves


def overlaid(
    leaves: list[NDArray[Any]], others: list[NDArray[Any]], runs: NDArray[np.bool_]
) -> list[NDArray[Any]]:
    """The leaves, with some runs' rows taken from others, whose types a file may have changed."""
    return [
        np.where(runs.reshape(-1, *[1] * (leaf.ndim - 1)), other.view(leaf.dtype), leaf)
        for leaf, other in zip(leaves, others, strict=True)
    ]
