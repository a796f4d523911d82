"""The devices at hand, and how many runs to train side by side on each."""

import dataclasses
import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import psutil

from optgrad.compiler import LAPACK, UNMAPPABLE, Rewriter, Target
from optgrad.sweeps.planning.run import Run, Traced

# A CPU chunk is sized so that its live values stay in a core's cache. The footprint counts values
# that fusion never stores, so this is several times the cache. Narrower chunks pay more for
# launching kernels, and for the work that their runs could have shared.
_CPU_CHUNK_BYTES = 2**24
# Chunks are never wider than this on a CPU: past it, nothing more is saved.
_CPU_MAX_WIDTH = 1024
# Runs that use these are not mapped on a CPU. A mapped convolution becomes a very slow grouped one,
# and LAPACK takes one matrix at a time in any case.
_CPU_UNMAPPED = LAPACK | {"conv_general_dilated"}
# The share of an accelerator's free memory that a chunk's footprint may take.
_MEMORY_SHARE = 0.7
# An evaluation whose footprint is above this works on blocks of examples.
_CPU_BLOCK_BYTES, _ACCELERATOR_BLOCK_BYTES = 2**26, 2**30
# The states of a CPU's chunk take no more than this, which counts what a step never touches too.
_CPU_STATE_BYTES = 2**27
# On an accelerator they take no more than this share of the chunk's memory.
_STATE_SHARE = 0.25
# Roughly how many bytes of intermediate values a worker computes in a second.
_CPU_TRAFFIC, _ACCELERATOR_TRAFFIC = 2e10, 2e12
# The fixed cost of a step, as a share of the cost of the widest chunk's runs.
_CPU_STEP_COST, _ACCELERATOR_STEP_COST = 0.1, 1.0
# An allocator that does not report its limit is taken to have what any accelerator has.
_LEAST_DEVICE_BYTES = 2**32
# The most example numbers that the host holds at once, in shuffled epochs.
_MAX_SHUFFLED = 2**26
# How many sizes are tried along each of a chunk's two axes.
_SIZES_TRIED = 64
# Where a container's limit on memory stands, under each version of Linux's control groups.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> int:
    """The bytes of memory that this machine has, or that its container allows."""
    texts = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())])


class Width(NamedTuple):
    """The shape of a chunk of runs: each of some seeds, with each of some configurations."""

    seeds: int
    configs: int

    @property
    def runs(self) -> int:
        return self.seeds * self.configs

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes of a chunk's arrays. An axis of one is left out: no `vmap` is faster."""
        return tuple(size for size in self if size > 1)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """Where a sweep trains.

    Attributes:
        devices: This process's devices.
        rewriter: Rewrites programs for them, and knows what kind they are.
        workers: How many chunks train at once: one for each core, or for each accelerator.
        chunk_bytes: The footprint that a chunk may have.
        memory: The bytes that the host has, or for accelerators that each has free.
    """

    devices: tuple[Any, ...]
    rewriter: Rewriter
    workers: int
    chunk_bytes: int
    memory: int

    @classmethod
    def detect(cls, rewrites: bool | Collection[str] = True) -> Self:
        """Every local device, or only the one that `jax.default_device` names."""
        chosen = jax.config.jax_default_device
        is_device = isinstance(chosen, jax.Device)
        devices = (chosen,) if is_device else tuple(jax.local_devices(backend=chosen))
        rewriter = Rewriter.of(Target(devices[0].platform), rewrites)
        if rewriter.target.is_cpu:
            has_affinity = hasattr(os, "sched_getaffinity")
            cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
            return cls(devices, rewriter, max(cores, len(devices)), _CPU_CHUNK_BYTES, host_memory())
        stats = [
            {"bytes_limit": _LEAST_DEVICE_BYTES} | (device.memory_stats() or {})
            for device in devices
        ]
        free = min(s["bytes_limit"] - s.get("bytes_in_use", 0) for s in stats)
        return cls(devices, rewriter, len(devices), int(free * _MEMORY_SHARE), free)

    @property
    def is_cpu(self) -> bool:
        return self.rewriter.target.is_cpu

    @property
    def block_bytes(self) -> int:
        """The footprint above which one run's evaluation works on blocks of examples."""
        return _CPU_BLOCK_BYTES if self.is_cpu else min(_ACCELERATOR_BLOCK_BYTES, self.chunk_bytes)

    def runs_that_fit(self, traced: Traced) -> int:
        """How many runs of this function a chunk has room for."""
        fitting = max(1, self.chunk_bytes / max(traced.footprint, 1))
        if traced.primitives & UNMAPPABLE or (self.is_cpu and traced.primitives & _CPU_UNMAPPED):
            return 1
        return min(round(fitting), _CPU_MAX_WIDTH) if self.is_cpu else int(fitting)

    def seconds(self, traced: Traced, calls: float) -> float:
        """Roughly how long one worker takes for so many calls of a function."""
        return calls * traced.traffic / (_CPU_TRAFFIC if self.is_cpu else _ACCELERATOR_TRAFFIC)

    def width(self, run: Run, configs: int, seeds: int, examples: int, limit: int | None) -> Width:
        """The shape of chunk that should finish first, within `limit` runs if one is given."""
        room = _CPU_STATE_BYTES if self.is_cpu else int(_STATE_SHARE * self.chunk_bytes)
        fitting = min(room // run.state_bytes, self.memory // 2 // max(run.step.peak, 1))
        most = min(limit or self.runs_that_fit(run.unprobed or run.step), max(1, fitting))
        if any(each.primitives & UNMAPPABLE for each in run.parts["init"] + run.parts["step"]):
            most = 1
        # Each seed in a chunk holds a shuffled epoch on the host.
        most_seeds = min(most, seeds, max(1, _MAX_SHUFFLED // (self.workers * max(examples, 1))))

        def cost(width: Width) -> tuple[bool, float]:
            chunks = math.ceil(seeds / width.seeds) * math.ceil(configs / width.configs)
            # Idle workers and padding cost what real runs do. A step has a fixed cost too, and
            # one for each seed, since only runs of one seed share their batch and dropout masks.
            overhead = (_CPU_STEP_COST if self.is_cpu else _ACCELERATOR_STEP_COST) * most
            rounds = math.ceil(chunks / self.workers)
            # Above all, every worker gets a chunk if there are runs enough.
            return chunks < self.workers, rounds * (width.runs + width.seeds + overhead)

        return min(
            (
                Width(s, c)
                for s in _even_parts(seeds, most_seeds)
                for c in _even_parts(configs, most // s)
            ),
            key=cost,
        )


def _even_parts(total: int, most: int) -> list[int]:
    """The largest few sizes, up to `most`, that cut `total` into parts with the least padding."""
    sizes = [math.ceil(total / math.ceil(total / most))]
    while sizes[-1] > 1 and len(sizes) < _SIZES_TRIED:
        sizes.append(math.ceil(total / math.ceil(total / (sizes[-1] - 1))))
    return [*sizes, 1]
