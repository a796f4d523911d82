"""Tasks from Flax Linen, Flax NNX and Equinox models.

Dropout is on in training and off in evaluation. BatchNorm updates its running statistics in
training and uses them in evaluation. The options are those of `supervised`.
"""

import inspect
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from optgrad.sweeps.run import is_key
from optgrad.sweeps.task import Task, Tree
from optgrad.tasks.supervised import Options, assemble

_TRUE_IN_TRAINING = ("train", "training", "is_training")
_FALSE_IN_TRAINING = ("deterministic", "use_running_average", "inference", "eval")


def _accepted(model: Any, **offered: Any) -> dict[str, Any]:
    parameters = inspect.signature(model.__call__).parameters
    return {name: value for name, value in offered.items() if name in parameters}


def _mode(model: Any, key: Any) -> dict[str, Any]:
    """The arguments that tell a model whether it is training, under the names that it uses."""
    flags = dict.fromkeys(_TRUE_IN_TRAINING, key is not None)
    return _accepted(model, **flags, **dict.fromkeys(_FALSE_IN_TRAINING, key is None))


def _check_maker(make: Any, kind: type, argument: str) -> None:
    if isinstance(make, kind):
        raise TypeError(
            f"Pass a function that makes the model, as in `lambda {argument}: Model({argument})`, "
            "so that each seed gets its own initial weights."
        )


def _check_settings_are_numbers(init: Callable[[jax.Array], Tree]) -> None:
    # A module would store a traced setting, such as a dropout rate, as one more array to train.
    # Failing here makes a sweep compile that axis once per value.
    traced = jax.make_jaxpr(lambda: init(jax.random.key(0)))()
    if any(isinstance(const, jax.core.Tracer) for const in traced.consts):
        raise TypeError("A module's settings must be plain numbers, and not traced values.")


def from_linen(module: Any, train: Tree, **options: Unpack[Options]) -> Task:
    """A task from a Linen module. `Result.params` gives the variables for `module.apply`.

    If `__call__` has an argument such as `train` or `deterministic`, it is set for each mode.
    """

    def init(key: jax.Array) -> Tree:
        inputs = train(key)[0] if callable(train) else train[0]
        example = jax.tree.map(lambda x: jnp.asarray(x[:1]), inputs)
        state = dict(module.init(key, example, **_mode(module, None)))
        return state.pop("params"), state

    def apply(params: Tree, state: Tree, x: Any, key: Any) -> Any:
        # Linen derives each stream that it is not given, dropout's included, from "params".
        rngs = {"params": jax.random.key(0) if key is None else key}
        outputs, new_state = module.apply(
            {"params": params, **state}, x, rngs=rngs, mutable=list(state), **_mode(module, key)
        )
        return outputs, dict(new_state)

    return assemble(
        init, apply, train, options, True, lambda model: {"params": model[0], **model[1]}
    )


def from_nnx(make: Callable[[Any], Any], train: Tree, **options: Unpack[Options]) -> Task:
    """A task from a function of `nnx.Rngs` to a module. `Result.params` gives a module."""
    from flax import nnx

    _check_maker(make, nnx.Module, "rngs")
    parts: dict[str, Any] = {}

    def init(key: jax.Array) -> Tree:
        graph, params, *rest = nnx.split(make(nnx.Rngs(key)), nnx.Param, nnx.RngState, ...)
        parts["graph"], parts["streams"] = graph, jax.eval_shape(lambda: rest[0])
        return params, rest[1]

    def build(model: Tree, key: Any = None) -> Any:
        # Streams are seeded afresh from each step's key, so all runs of a seed share their masks.
        shapes, structure = jax.tree.flatten(parts["streams"])
        source = jax.random.key(0) if key is None else key
        streams = [
            jax.random.split(jax.random.fold_in(source, number), like.shape)
            if is_key(like)
            else jnp.zeros(like.shape, like.dtype)
            for number, like in enumerate(shapes)
        ]
        module = nnx.merge(parts["graph"], *model, structure.unflatten(streams), copy=True)
        module.eval() if key is None else module.train()
        return module

    def apply(params: Tree, state: Tree, x: Any, key: Any) -> Any:
        module = build((params, state), key)
        rngs = _accepted(module, rngs=lambda: nnx.Rngs(0 if key is None else key))
        outputs = module(x, **_mode(module, key), **{k: make() for k, make in rngs.items()})
        return outputs, nnx.state(
            module, nnx.Not(nnx.Any(nnx.Param, nnx.RngState, nnx.Intermediate))
        )

    _check_settings_are_numbers(init)
    return assemble(init, apply, train, options, True, build)


def from_equinox(make: Callable[[jax.Array], Any], train: Tree, **options: Unpack[Options]) -> Task:
    """A task from a function of a key to a module, which takes one example at a time.

    The module is called as `model(x, key=key)`, or as `model(x, state, key=key)` if it has
    stateful layers. `Result.params` gives the module in inference mode, paired with any state.
    """
    import equinox as eqx

    _check_maker(make, eqx.Module, "key")
    parts: dict[str, Any] = {}

    def init(key: jax.Array) -> Tree:
        model, state = eqx.nn.make_with_state(make)(key)
        params, parts["static"] = eqx.partition(model, eqx.is_array)
        return params, state

    def build(model: Tree) -> Any:
        module = eqx.nn.inference_mode(eqx.combine(model[0], parts["static"]))
        return (module, model[1]) if jax.tree.leaves(model[1]) else module

    def apply(params: Tree, state: Tree, x: Any, key: Any) -> Any:
        module = eqx.nn.inference_mode(eqx.combine(params, parts["static"]), key is None)

        def one(x: Any, key: Any) -> Any:
            keywords = _mode(module, key) | _accepted(module, key=key)
            if jax.tree.leaves(state):
                return module(x, state, **keywords)
            return module(x, **keywords), state

        layers = jax.tree.leaves(module, is_leaf=lambda x: isinstance(x, eqx.nn.BatchNorm))
        names = [layer.axis_name for layer in layers if isinstance(layer, eqx.nn.BatchNorm)]
        keys = None if key is None else jax.random.split(key, len(jax.tree.leaves(x)[0]))
        return jax.vmap(one, out_axes=(0, None), axis_name=next(iter(names), "batch"))(x, keys)

    _check_settings_are_numbers(init)
    return assemble(init, apply, train, options, True, build)
