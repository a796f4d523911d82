"""A chunk of runs, and the passage of its arrays between the host and a device."""

from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from optgrad.compiler import Tags, is_key
from optgrad.sweeps.execution.layout import Layout
from optgrad.sweeps.planning.run import BY_RUN, from_host


class Chunk(NamedTuple):
    """Runs that train side by side: each of some seeds with each of some members of a group."""

    seeds: NDArray[np.intp]
    members: NDArray[np.intp]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.seeds), len(self.members)


def padded(values: NDArray[Any], size: int) -> NDArray[Any]:
    """`values` filled up to a chunk's width by repetition, or a scalar for a width of one."""
    return np.resize(values, size if size > 1 else ())


def per_run(layout: Layout, chunk: Chunk, array: Any, tags: Tags) -> NDArray[Any]:
    """A copy on the host of a chunk's array, with a row for each run and no padding."""
    own = array.shape[len(layout.lead(tags)) :]
    grid = np.asarray(array).reshape(*layout.grid(tags), *own)
    real = np.broadcast_to(grid, (*layout.width, *own))[: len(chunk.seeds), : len(chunk.members)]
    return np.array(real).reshape(len(chunk.seeds) * len(chunk.members), *own)


def _converted(layout: Layout, runs: NDArray[Any], rank: int, lead: int = 1) -> NDArray[Any]:
    """Between the stored order of axes and the usual one, for stacks of arrays of some rank."""
    own = (lead + axis for axis in layout.storage.axes(rank))
    # A key's data has one more axis, which stays last.
    return runs.transpose(*range(lead), *own, *range(lead + rank, runs.ndim))


def key_data_of(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def exported(layout: Layout, chunk: Chunk, leaf: Any, tags: Tags, rank: int) -> NDArray[Any]:
    """A leaf of a carry, in a form that does not depend on the chunk or the device."""
    return _converted(layout, per_run(layout, chunk, key_data_of(leaf), tags), rank)


def series(layout: Layout, chunk: Chunk, values: Any, length: int, rank: int = 0) -> NDArray[Any]:
    """The first so many values of a series, whose axis leads, with a row for each run."""
    own = values.shape[values.ndim - rank :]
    first = np.asarray(values).reshape(-1, layout.width.runs, *own)[:length]
    by_run = first.swapaxes(0, 1).reshape(*layout.lead(), length, *own)
    return _converted(layout, per_run(layout, chunk, by_run, BY_RUN), rank, lead=2)


def restored(
    layout: Layout, is_healthy: NDArray[np.bool_], runs: NDArray[Any], like: Any, tags: Tags
) -> Any:
    """The inverse of `exported`. `is_healthy` has a row for each seed of the chunk."""
    # Where runs share a value, a healthy one supplies it: any other may have ended early.
    places = np.arange(is_healthy.size).reshape(is_healthy.shape)
    sources = np.where(is_healthy, places + is_healthy.size, places)
    for axis, size in enumerate(layout.grid(tags)):
        wrapped = np.arange(size) % sources.shape[axis]
        sources = sources.take(wrapped, axis) if size > 1 else sources.max(axis, keepdims=True)
    chosen = (sources % is_healthy.size).reshape(layout.lead(tags))
    return from_host(_converted(layout, runs, like.ndim)[chosen], like)
