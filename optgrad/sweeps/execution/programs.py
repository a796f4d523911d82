"""The programs that start, train and evaluate a chunk of runs, and their cache."""

import dataclasses
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optgrad.compiler import NO_TAGS, Phase, Rewriter, compile_with, compiler_options, size_of
from optgrad.sweeps.execution.layout import Layout
from optgrad.sweeps.execution.pacing import Pace
from optgrad.sweeps.planning.mapping import number_tags
from optgrad.sweeps.planning.run import BY_RUN, BY_SEED, Carry, Traced

# Enough for the sweeps of one script. Each holds a few megabytes of machine code.
_CACHE_SIZE = 128
_cache: OrderedDict[Hashable, Future[Any]] = OrderedDict()
_cache_lock = threading.Lock()

# Among the arguments that `advance` is compiled with: constants, numbers, carry.
_CARRY_POSITION = 2

# Each program takes a layout and its traced functions, then the constants and numbers of each.
Functions = Sequence[Traced]


def start(layout: Layout, traced: Functions, consts: Any, numbers: Any, seeds: Any) -> Any:
    """The first carry. `traced` is `init_model` and `init_optimizer`."""
    init_model, init_optimizer = map(layout.function, traced, consts)

    def one_run(numbers: Any, seed: Any) -> Any:
        of_model, of_optimizer = numbers
        return init_optimizer(of_optimizer, init_model(of_model, seed))

    return layout.spread(one_run, (number_tags(numbers), BY_SEED), layout.varies)(numbers, seeds)


def start_optimizer(
    layout: Layout, traced: Functions, consts: Any, numbers: Any, model: Any
) -> Any:
    """A carry with a new state for a given model. `traced` is `init_optimizer`."""
    inputs = number_tags(numbers[0]), layout.varies.model
    return layout.spread(layout.function(traced[0], consts[0]), inputs, layout.varies)(
        *numbers, model
    )


def _loop(stride: int, start: Any, end: Any, body: Callable[[Any, Any], Any], first: Any) -> Any:
    """`lax.fori_loop`, between multiples of `stride`, in stretches whose length XLA knows."""
    if stride == 1:
        return lax.fori_loop(start, end, body, first)

    def stretch(number: jax.Array, value: Any) -> Any:
        steps = number * stride + jnp.arange(stride, dtype=jnp.int32)
        return lax.scan(lambda value, i: (body(i, value), None), value, steps)[0]

    return lax.fori_loop(start // stride, end // stride, stretch, first)


def advance(
    pace: Pace,
    layout: Layout,
    traced: Functions,
    consts: Any,
    numbers: Any,
    carry: Carry,
    seeds: Any,
    data: list[Any],
    order: jax.Array | None,
    start: jax.Array,
    ends: jax.Array,
) -> Any:
    """Take up to `pace.steps` steps from `start`, pausing when each of `ends` have been taken.

    `traced` is the step, and then `eval_model` if the run has one. `order[i]` lists the examples of
    the i-th of these steps. It returns the carry, the probes, and the model to evaluate at each
    pause, or None if that is just the carry's.
    """
    step, *eval_model = map(layout.function, traced, consts)
    whole, every = layout.storage.converted(data) if order is None else None, pace.probe_every

    def one_run(numbers: Any, carry: Carry, seed: Any, examples: Any, t: Any) -> Any:
        batch = whole
        if examples is not None:
            picked = [
                x.at[examples].get(mode="promise_in_bounds", wrap_negative_indices=False)
                for x in data
            ]
            batch = layout.storage.converted(picked)
        return step(numbers[0], seed, t, carry, batch)

    inputs = number_tags(numbers), layout.varies, BY_SEED, BY_SEED, NO_TAGS
    chunk = layout.spread(one_run, inputs, (layout.varies, BY_RUN))

    def body(i: jax.Array, loop_state: tuple[Carry, Any]) -> Any:
        examples = None
        if order is not None:
            examples = lax.dynamic_index_in_dim(
                order, i, keepdims=False, allow_negative_indices=False
            )
        carry, logs = loop_state
        carry, probed = chunk(numbers, carry, seeds, examples, start + i)
        # A step between probes writes where the next probe will.
        slot = i if every == 1 else (start + i - 1) // every - (start - 1) // every
        return carry, jax.tree.map(lambda log, x: log.at[slot].set(x), logs, probed)

    def model_to_evaluate(carry: Carry) -> Any:
        if not eval_model:
            return carry.model
        return layout.spread(eval_model[0], (layout.varies,), layout.varies.model)(carry)

    _, probes = traced[0].outputs
    probes = layout.shapes(probes, dict.fromkeys(probes, BY_RUN))
    logs = jax.tree.map(lambda x: jnp.zeros((pace.steps // every + 1, *x.shape), x.dtype), probes)
    if pace.pauses == 1:
        carry, logs = _loop(pace.stride, jnp.int32(0), ends[0], body, (carry, logs))
        return carry, logs, model_to_evaluate(carry) if eval_model else None

    def to_pause(loop_state: tuple[Carry, Any], stretch: tuple[jax.Array, jax.Array]) -> Any:
        carry, logs = _loop(pace.stride, *stretch, body, loop_state)
        return (carry, logs), model_to_evaluate(carry)

    beginnings = jnp.pad(ends[:-1], (1, 0))
    (carry, logs), models = lax.scan(to_pause, (carry, logs), (beginnings, ends))
    return carry, logs, models


def evaluate(
    at_once: int,
    pauses: int,
    layout: Layout,
    traced: Functions,
    consts: Any,
    numbers: Any,
    model: list[Any],
    data: list[Any],
) -> Any:
    """Evaluate each run's model from each pause on `data`, `at_once` at a time."""
    numbers = [jnp.broadcast_to(x, (pauses, *layout.width)).ravel() for x in numbers[0]]
    tagged = zip(model, layout.varies.model, strict=True)
    model = [layout.for_each_run(leaf, tags, pauses) for leaf, tags in tagged]
    storage = layout.storage.for_reading(size_of(data))
    measure = dataclasses.replace(layout, storage=storage).function(traced[0], consts[0])
    batch = storage.converted(data)

    def one_run(inputs: Any) -> Any:
        if storage != layout.storage:
            inputs = storage.converted(layout.storage.converted(inputs))
        return measure(inputs, batch)

    return lax.map(one_run, (numbers, model), batch_size=None if at_once == 1 else at_once)


def compile_program(
    program: Callable[..., Any],
    static: tuple[Any, ...],
    layout: Layout,
    traced: Functions,
    arguments: tuple[Any, ...],
    device: Any,
    rewriter: Rewriter,
    seconds: float,
    pool: Executor,
) -> Future[Any]:
    """`program(*static, layout, traced, ...)`, compiled in `pool` unless the cache has it.

    `seconds` is roughly how long it will run in all. Lowering happens in the calling thread, since
    JAX's configuration is local to a thread.
    """
    sharding = jax.sharding.make_single_device_sharding(device)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    leaves, structure = jax.tree.flatten(shapes)
    options = compiler_options(rewriter.target, seconds)
    rewriter = rewriter.for_evaluation(seconds) if program is evaluate else rewriter
    code = program, rewriter, static, layout.key, *(each.fingerprint for each in traced)
    key = code, tuple(leaves), structure, device, jax.config.jax_enable_x64, *options.items()
    with _cache_lock:
        known = _cache.pop(key, None)
        if known is None or (known.done() and (known.cancelled() or known.exception())):
            function = functools.partial(program, *static, layout, traced)
            function = functools.partial(rewriter.call, Phase.PROGRAM, function)
            # A call of `advance` may write its results over the carry that it was given.
            donated = _CARRY_POSITION if program is advance else ()
            jitted = jax.jit(function, donate_argnums=donated, out_shardings=sharding)
            known = pool.submit(compile_with, jitted.lower(*shapes), options)
        _cache[key] = known
        if len(_cache) > _CACHE_SIZE:
            _cache.popitem(last=False)
        return known
