"""Find the streams and mutable collections that a Linen model needs, by watching traces of it.

A Linen model declares none of them. Offering too many is as wrong as too few, since a model may
read its mode from `has_rng` or `is_mutable_collection`.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from optgrad.tasks.modules.linen_calls import LinenCall

_trial_numbers = itertools.count()


def _still_training(module: Any, what: str) -> ValueError:
    where = "/".join(module.path) or type(module).__name__
    return ValueError(
        f"{where} {what} in evaluation, and no known argument or field switches it. Give the "
        "model an argument or field named `train` or `deterministic`, and pass it on to this layer."
    )


@dataclasses.dataclass
class _Watcher:
    """An interceptor, which notes what each module asks of Flax and changes no answer."""

    checks_evaluation: bool
    asked_for: set[str] = dataclasses.field(default_factory=set)
    drawn: set[str] = dataclasses.field(default_factory=set)
    sown: set[tuple[str, ...]] = dataclasses.field(default_factory=set)

    def __call__(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        import flax.linen as nn

        module = context.module
        self._watch(module)
        is_batch_norm = isinstance(module, nn.BatchNorm) and context.method_name == "__call__"
        if self.checks_evaluation and is_batch_norm:
            given = inspect.signature(context.orig_method).bind_partial(*args, **kwargs).arguments
            if given.get("use_running_average") is False or module.use_running_average is False:
                raise _still_training(module, "normalizes by the batch's statistics")
        return method(*args, **kwargs)

    def _watch(self, module: Any) -> None:
        import flax.linen as nn

        kind = type(module)

        def has_rng(name: str) -> Any:
            self.asked_for.add(name)
            return kind.has_rng(module, name)

        def make_rng(name: str = "params") -> Any:
            if self.checks_evaluation and (name == "dropout" or isinstance(module, nn.Dropout)):
                error = _still_training(module, "draws dropout masks")
                error.add_note("Noise that is meant for evaluation needs a stream of its own.")
                raise error
            self.drawn.add(name)
            return kind.make_rng(module, name)

        def sow(col: str, name: str, *args: Any, **kwargs: Any) -> Any:
            self.sown.add((col, *module.path, name))
            return kind.sow(module, col, name, *args, **kwargs)

        # Flax does not intercept these three methods. The module is this trace's private copy.
        for watched in (has_rng, make_rng, sow):
            object.__setattr__(module, watched.__name__, watched)


class Trial(NamedTuple):
    """A call that gives the model what it needs, its trace, and the paths that it sows to."""

    call: LinenCall
    jaxpr: Any
    shapes: Any
    sown: set[tuple[str, ...]]


def _with_needs(
    call: LinenCall, watcher: _Watcher, error: Exception | None, collections: frozenset[str]
) -> LinenCall:
    """`call`, with whatever its trace showed to be missing."""
    from flax import errors

    # In evaluation a stream that is only asked about stays absent. So does "params" in training,
    # since models ask about that to learn whether they are being initialized.
    optional = watcher.asked_for - {"params"} if call.is_training else set()
    streams = call.streams | watcher.drawn | optional
    if isinstance(error, errors.InvalidRngError) and streams == call.streams:
        # A lifted transform has filtered the stream out, and Flax then falls back on this one.
        streams |= {"params"}
    mutable = call.mutable
    if isinstance(error, errors.ModifyScopeVariableError):
        mutable |= {name for name in collections if f'collection "{name}"' in str(error)}
    return dataclasses.replace(call, streams=streams, mutable=mutable)


def find_needs(
    call: LinenCall,
    run: Callable[..., Any],
    *arguments: Any,
    collections: frozenset[str] = frozenset(),
    checks_evaluation: bool = False,
) -> Trial:
    """Trace `run(call, *arguments)`, adding to `call` until the model lacks nothing.

    Args:
        call: The least that the model gets.
        run: Initializes or applies the model.
        *arguments: Arrays or their shapes.
        collections: Those that may be made mutable, if the model insists on writing to them.
        checks_evaluation: Whether to refuse dropout and batch statistics.
    """
    import flax.linen as nn
    from flax import errors

    given_streams, used_streams = call.streams, set[str]()
    if call.is_training:
        # Nearly every model with a stream has this one, so offering it saves a trace.
        call = dataclasses.replace(call, streams=call.streams | {"dropout"})
    while True:
        watcher, error = _Watcher(checks_evaluation), None
        # A new tag defeats the cache of `nn.jit`, which would skip the code to be watched.
        tag = set_xla_metadata(optgrad_trial=str(next(_trial_numbers)))
        trace = jax.make_jaxpr(lambda *args, call=call: run(call, *args), return_shape=True)
        try:
            with tag, nn.intercept_methods(watcher):
                traced, shapes = trace(*arguments)
        except (errors.InvalidRngError, errors.ModifyScopeVariableError) as missing:
            error = missing
        used_streams |= watcher.drawn | watcher.asked_for
        fuller = _with_needs(call, watcher, error, collections)
        if (fuller.streams, fuller.mutable) == (call.streams, call.mutable):
            break
        call = fuller
    if error:
        raise error
    if "dropout" not in used_streams | given_streams:
        call = dataclasses.replace(call, streams=call.streams - {"dropout"})
    return Trial(call, traced.jaxpr, shapes, watcher.sown)
