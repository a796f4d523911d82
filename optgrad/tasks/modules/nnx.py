"""Tasks from Flax NNX models."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp

from optgrad.compiler import is_concrete, is_key
from optgrad.sweeps.spec.task import Task
from optgrad.tasks.modules.adapter import module_task
from optgrad.tasks.modules.calls import Call, evaluation_key, keys_for, without_keys_if_possible
from optgrad.tasks.modules.makers import check_maker, trace_maker
from optgrad.tasks.modules.modes import check_mode_is_no_string, flag_value, is_flag, switched
from optgrad.tasks.supervised import Objective, Options
from optgrad.transforms.leaves import Tree

# Stands for the streams that a model holds, beside the arguments that take keys.
_HELD_STREAMS = "held"


def _modules(model: Any) -> list[tuple[tuple[Any, ...], Any]]:
    from flax import nnx

    return [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]


def _split(model: Any) -> Any:
    """The graph, the parameters, the random streams, and all other variables and arrays."""
    from flax import nnx

    return nnx.split(model, nnx.Param, nnx.RngState, ...)


def _traced_attributes(model: Any) -> list[tuple[Any, str]]:
    """The plain array attributes that were computed under a trace, each with its holder."""
    from flax import nnx

    holders = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Pytree)]
    return [
        (holder, name)
        for holder in holders
        for name, value in vars(holder).items()
        if not is_concrete(jax.tree.leaves(value, is_leaf=nnx.is_data))
    ]


def _made(make: Callable[[Any], Any], key: jax.Array) -> Any:
    """The model, with its plain arrays filed as data, as they are when it is made untraced."""
    from flax import nnx

    model = make(nnx.Rngs(key))
    if not isinstance(model, nnx.Module):
        raise TypeError(f"make must return an nnx.Module, but returned {type(model).__name__}.")
    # Flax files a traced array as static, and `nnx.vmap` then leaves it out of a stack of layers.
    # Computing constants on the spot avoids that, but is too slow to do for every model.
    if _traced_attributes(model):
        with jax.ensure_compile_time_eval():
            model = make(nnx.Rngs(key))
    for holder, name in _traced_attributes(model):
        setattr(holder, name, nnx.data(getattr(holder, name)))
    return model


def _set_mode(model: Any, is_training: bool) -> None:
    from flax import nnx

    for _, module in _modules(model):
        for name, value in list(vars(module).items()):
            check_mode_is_no_string(module, name, value)
            if is_flag(name, value):
                setattr(module, name, flag_value(name, is_training))
            elif dataclasses.is_dataclass(value) and not isinstance(value, nnx.Pytree):
                config = switched(value, is_training)
                if config is not value:
                    setattr(module, name, config)
        if isinstance(module, nnx.MultiHeadAttention) and module.decode is None:
            module.decode = False  # Flax has no default, and a sweep never decodes.
        if hasattr(module, "set_view"):
            names = inspect.signature(module.set_view).parameters
            flags = {name: flag_value(name, is_training) for name in names}
            module.set_view(**{name: flag for name, flag in flags.items() if flag is not None})
    # These come last, so that a model which overrides them has the final word. They are looked up
    # on the class, since an attribute named `train` would hide the method.
    method = getattr(type(model), "train" if is_training else "eval")
    if callable(method):
        method(model)


def _seeded(streams: Tree, key: jax.Array) -> Tree:
    """Streams of these shapes, as `nnx.reseed(model, default=key, policy="match_shape")` sets."""
    numbers = itertools.count()

    def seed(like: Any) -> jax.Array:
        if not is_key(like):
            return jnp.zeros(like.shape, like.dtype)
        stream_key = jax.random.fold_in(key, next(numbers))
        return jax.random.split(stream_key, like.shape) if like.shape else stream_key

    return jax.tree.map(seed, streams)


def _python_numbers(model: Any) -> dict[tuple[Any, ...], Any]:
    return {
        (*path, name): value
        for path, module in _modules(model)
        for name, value in vars(module).items()
        if isinstance(value, int | float)
    }


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _check_numbers_stay(before: dict[tuple[Any, ...], Any], model: Any) -> None:
    for path, value in _python_numbers(model).items():
        if path in before and value is not before[path] and value != before[path]:
            raise ValueError(
                f"The model changes its Python attribute {_dotted(path)} when called, which a "
                "compiled loop cannot carry to the next step. Keep it in an nnx.Variable."
            )


def _new_state(model: Any, params: Tree, state: Tree) -> Tree:
    """The variables of `state` after a call. What the call only recorded, as by `sow`, is left."""
    from flax import nnx

    _, new_params, _, others = _split(model)
    old, new = dict(nnx.to_flat_state(state)), dict(nnx.to_flat_state(others))
    known = old.keys() | dict(nnx.to_flat_state(params)).keys()
    for path, variable in [*nnx.to_flat_state(new_params), *new.items()]:
        if path not in known and isinstance(variable, nnx.Param | nnx.BatchStat):
            raise ValueError(
                f"The model creates the variable {_dotted(path)} when called, so every step "
                "would start it afresh. Create it in __init__."
            )

    def carried(path: tuple[Any, ...]) -> Any:
        before, after = old[path], new.get(path, old[path])
        shapes = [[jnp.shape(leaf) for leaf in jax.tree.leaves(each)] for each in (before, after)]
        if shapes[0] == shapes[1]:
            return after
        is_sown = isinstance(after, nnx.Variable) and isinstance(after.get_value(), tuple)
        if is_sown or isinstance(before, nnx.Intermediate):
            return before
        raise ValueError(
            f"A call changes the shapes in {_dotted(path)} from {shapes[0]} to {shapes[1]}, which "
            "a compiled loop cannot carry. Create it in its final shape, or as an "
            "nnx.Intermediate if it only records a value."
        )

    return nnx.from_flat_state({path: carried(path) for path in old})


class _Skeleton(NamedTuple):
    """A model's graph, the shapes of its streams, and its arguments that take keys."""

    graph: Any
    streams: Tree
    key_arguments: list[str]


@dataclasses.dataclass
class _Nnx:
    make: Callable[[Any], Any]

    def _make_parts(self, key: jax.Array) -> tuple[tuple[Any, list[str]], list[Tree]]:
        model = _made(self.make, key)
        graph, params, streams, state = _split(model)
        call = Call(model)
        key_arguments = call.key_names + (["rngs"] if "rngs" in call.parameters else [])
        return (graph, key_arguments), [params, streams, state]

    @functools.cached_property
    def _skeleton(self) -> _Skeleton:
        (graph, key_arguments), (_, streams, _) = trace_maker(self._make_parts)
        return _Skeleton(graph, streams, key_arguments)

    def _model(self, params: Tree, state: Tree, key: jax.Array, is_training: bool) -> Any:
        from flax import nnx

        graph, streams, _ = self._skeleton
        # Streams are seeded afresh from each step's key, so all runs of a seed share their masks.
        model = nnx.merge(graph, params, state, _seeded(streams, key), copy=True)
        _set_mode(model, is_training)
        return model

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        _, (params, _, state) = self._make_parts(key)
        return params, state

    def apply(self, params: Tree, state: Tree, x: Any, key: Any) -> tuple[Any, Tree]:
        from flax import nnx

        is_training = key is not None
        key = key if is_training else evaluation_key()
        _, streams, arguments = self._skeleton
        keys = keys_for([*arguments, _HELD_STREAMS] if jax.tree.leaves(streams) else arguments, key)

        def run(gets_keys: bool) -> tuple[Any, Tree]:
            model = self._model(params, state, keys.get(_HELD_STREAMS, key), is_training)
            given = {name: keys[name] if gets_keys else None for name in arguments}
            if given.get("rngs") is not None:
                given["rngs"] = nnx.Rngs(given["rngs"])
            args, kwargs = Call(model).arguments(x, is_training, given)
            numbers = _python_numbers(model)
            outputs = model(*args, **kwargs)
            _check_numbers_stay(numbers, model)
            return outputs, _new_state(model, params, state)

        return run(True) if is_training else without_keys_if_possible(run, bool(arguments))

    def build(self, params: Tree, state: Tree) -> Any:
        return self._model(params, state, evaluation_key(), is_training=False)


def from_nnx(make: Callable[[Any], Any], train: Tree, **options: Unpack[Options]) -> Task:
    """A task from a function of `nnx.Rngs` to a module. `Result.params` gives a module.

    The module is switched between training and evaluation, and its streams are seeded anew at
    every step. Each `nnx.Param` that a gradient can reach is optimized, and all other variables
    and arrays are carried from step to step. The options are those of `supervised`.
    """
    from flax import nnx

    check_maker(make, nnx.Module, "rngs")
    return module_task(_Nnx(make), Objective(train, options), traces_maker=True)
