"""The programs that start, train and evaluate a chunk of runs, and their cache."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optgrad.jaxprs import call_edited, interpret
from optgrad.sweeps.cpu import kernels
from optgrad.sweeps.cpu.column_major import flip, interpret_reversed
from optgrad.sweeps.hardware import Width
from optgrad.sweeps.run import Carry, Traced

# Enough for the sweeps of one script. Each holds a few megabytes of machine code.
_CACHE_SIZE = 128
_cache: OrderedDict[Hashable, Future[Any]] = OrderedDict()
_cache_lock = threading.Lock()


class Layout(NamedTuple):
    """How a chunk's arrays are laid out."""

    width: Width
    is_reversed: bool

    def orient(self, tree: Any) -> Any:
        return jax.tree.map(flip, tree) if self.is_reversed else tree

    def function(self, traced: Traced, consts: list[Any]) -> Callable[..., Any]:
        """The traced function of one run, on arrays that are oriented for this layout."""
        run = interpret_reversed if self.is_reversed else interpret
        inputs, outputs = self.orient(consts), jax.tree.structure(traced.outputs)
        jaxpr = traced.closed.jaxpr
        return lambda *args: outputs.unflatten(run(jaxpr, [*inputs, *jax.tree.leaves(args)]))

    def spread(self, function: Callable[..., Any], *varies: str) -> Callable[..., Any]:
        """Map over the chunk. Each argument varies by "seed", "config", "run" or "nothing"."""
        for size, by in ((self.width.configs, "config"), (self.width.seeds, "seed")):
            if size > 1:
                axes = tuple(0 if each in (by, "run") else None for each in varies)
                function = jax.vmap(function, axes, axis_size=size)
        return function

    def lead(self, pauses: int) -> tuple[int, ...]:
        """The leading axes of a chunk's arrays, with one for the pauses if there are several."""
        return (pauses,) * (pauses > 1) + self.width.shape

    def shapes(self, tree: Any, pauses: int = 1) -> Any:
        """The shapes in a chunk of arrays whose shapes in one run are `tree`."""
        lead, order = self.lead(pauses), -1 if self.is_reversed else 1
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(lead + x.shape[::order], x.dtype), tree)


def init_model(traced: Traced, layout: Layout, consts: Any, numbers: Any, seeds: Any) -> Any:
    return layout.spread(layout.function(traced, consts), "config", "seed")(numbers, seeds)


def init_optimizer(traced: Traced, layout: Layout, consts: Any, numbers: Any, model: Any) -> Any:
    return layout.spread(layout.function(traced, consts), "config", "run")(numbers, model)


def advance(
    capacity: int,
    traced: Traced,
    layout: Layout,
    consts: Any,
    carry: Carry,
    numbers: Any,
    seeds: Any,
    data: list[Any],
    order: jax.Array | None,
    start: jax.Array,
    ends: jax.Array,
) -> Any:
    """Take up to `capacity` steps from `start`, pausing when each of `ends` have been taken.

    `order[i]` lists the examples of the i-th of these steps. It returns the carry, the probes, and
    if there are several pauses the model at each.
    """
    step = layout.function(traced, consts)
    whole = layout.orient(data) if order is None else None

    def one_run(carry: Carry, numbers: Any, seed: Any, examples: Any, t: Any) -> Any:
        batch = whole
        if examples is not None:
            picked = [
                x.at[examples].get(mode="promise_in_bounds", wrap_negative_indices=False)
                for x in data
            ]
            batch = layout.orient(picked)
        return step(numbers, seed, t, carry, batch)

    chunk = layout.spread(one_run, "run", "config", "seed", "seed", "nothing")

    def body(i: jax.Array, both: tuple[Carry, Any]) -> Any:
        examples = None
        if order is not None:
            examples = lax.dynamic_index_in_dim(
                order, i, keepdims=False, allow_negative_indices=False
            )
        carry, probed = chunk(both[0], numbers, seeds, examples, start + i)
        return carry, jax.tree.map(lambda log, x: log.at[i].set(x), both[1], probed)

    logs = jax.tree.map(
        lambda x: jnp.zeros((capacity, *layout.width.shape), x.dtype), traced.outputs[1]
    )
    if len(ends) == 1:
        return *lax.fori_loop(jnp.int32(0), ends[0], body, (carry, logs)), None

    def to_pause(both: tuple[Carry, Any], stretch: tuple[jax.Array, jax.Array]) -> Any:
        both = lax.fori_loop(*stretch, body, both)
        return both, both[0].model

    both, models = lax.scan(to_pause, (carry, logs), (jnp.pad(ends[:-1], (1, 0)), ends))
    return *both, models


def evaluate(
    at_once: int,
    pauses: int,
    traced: Traced,
    layout: Layout,
    consts: Any,
    numbers: Any,
    model: list[Any],
    data: list[Any],
) -> Any:
    """Evaluate each run's model from each pause on `data`, `at_once` at a time."""
    measure, batch = layout.function(traced, consts), layout.orient(data)
    lead, runs = layout.lead(pauses), pauses * layout.width.runs
    numbers = jax.tree.map(lambda x: jnp.broadcast_to(x, lead), numbers)
    flat = jax.tree.map(lambda x: x.reshape(runs, *x.shape[len(lead) :]), (numbers, model))
    batch_size = None if at_once == 1 else at_once
    return lax.map(lambda args: measure(*args, batch), flat, batch_size=batch_size)


@functools.partial(jax.jit, static_argnums=2)
def cut(data: list[Any], start: int, size: int) -> list[Any]:
    """A block of examples. Cutting it apart lets blocks of any split share one program."""
    return [lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False) for x in data]


def compile_program(
    program: Callable[..., Any],
    static: tuple[Any, ...],
    traced: Traced,
    layout: Layout,
    arguments: tuple[Any, ...],
    device: Any,
    seconds: float,
    pool: Executor,
) -> Future[Any]:
    """`program(*static, traced, layout, ...)`, compiled in `pool` unless the cache has it.

    `seconds` is roughly how long it will run in all. Lowering happens in the calling thread, since
    JAX's configuration is local to a thread.
    """
    sharding = jax.sharding.make_single_device_sharding(device)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    leaves, structure = jax.tree.flatten(shapes)
    options = kernels.compiler_options(seconds) if device.platform == "cpu" else {}
    settings = jax.config.jax_enable_x64, jax.config.jax_threefry_partitionable, *options.items()
    key = program, static, traced.fingerprint, layout, tuple(leaves), structure, device, settings
    with _cache_lock:
        known = _cache.pop(key, None)
        if known is None or (known.done() and (known.cancelled() or known.exception())):
            function = functools.partial(program, *static, traced, layout)
            if device.platform == "cpu":
                function = functools.partial(call_edited, function, kernels.choose_kernels)
            donated = 1 if program is advance else ()
            jitted = jax.jit(function, donate_argnums=donated, out_shardings=sharding)
            known = pool.submit(jitted.lower(*shapes).compile, options)
        _cache[key] = known
        if len(_cache) > _CACHE_SIZE:
            _cache.popitem(last=False)
        return known
