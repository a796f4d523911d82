"""Tasks from Equinox models."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Unpack

import jax

from optgrad.sweeps.spec.task import Task, count_examples
from optgrad.tasks.modules.adapter import module_task
from optgrad.tasks.modules.calls import Call, evaluation_key, keys_for, without_keys_if_possible
from optgrad.tasks.modules.makers import check_maker, trace_maker
from optgrad.tasks.modules.modes import in_mode
from optgrad.tasks.supervised import Objective, Options
from optgrad.transforms.leaves import Tree

_USUAL_AXIS_NAME = "batch"


def _axis_names(model: Any) -> list[Hashable]:
    """The names under which layers such as BatchNorm may expect the axis of the examples."""

    def is_named_layer(node: Any) -> bool:
        return node is not model and getattr(node, "axis_name", None) is not None

    own = getattr(model, "axis_name", None)
    names = [] if own is None else list(own) if isinstance(own, tuple | list) else [own]
    for layer in filter(is_named_layer, jax.tree.leaves(model, is_leaf=is_named_layer)):
        names += _axis_names(layer)
    return list(dict.fromkeys(names))


def _state_argument(call: Call, model: Any, state: Tree) -> str | None:
    """The argument that takes the state, if the model has any or insists on an empty one."""
    parameter = call.parameters.get("state")
    if not jax.tree.leaves(state):
        return "state" if parameter and parameter.default is parameter.empty else None
    others = [n for n in list(call.parameters)[1:] if n not in call.key_names + call.mode_names]
    if not others:
        raise TypeError(
            f"{type(model).__name__} has stateful layers, so it must be called as "
            "`model(x, state)` and return (outputs, state)."
        )
    return "state" if parameter else others[0]


@dataclasses.dataclass
class _Equinox:
    make: Callable[[jax.Array], Any]

    def _make_parts(self, key: jax.Array) -> tuple[Any, tuple[Tree, Tree]]:
        import equinox as eqx

        made = self.make(key)
        has_state = isinstance(made, tuple) and isinstance(made[-1], eqx.nn.State)
        model, state = made if has_state else eqx.nn.make_with_state(lambda: made)()
        params, static = eqx.partition(model, eqx.is_array)
        return static, (params, state)

    @functools.cached_property
    def _skeleton(self) -> tuple[Any, Any]:
        """The model without its arrays, and the tree that those form."""
        static, (params, _) = trace_maker(self._make_parts)
        return static, jax.tree.structure(params)

    def _model(self, params: Tree, is_training: bool) -> Any:
        import equinox as eqx

        static, structure = self._skeleton
        # Trees from two calls of `make` do not match if a static field holds a new lambda.
        model = eqx.combine(structure.unflatten(jax.tree.leaves(params)), static)
        return in_mode(model, is_training, takes_mode=bool(Call(model).mode_names))

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        _, structure = self._skeleton
        _, (params, state) = self._make_parts(key)
        return structure.unflatten(jax.tree.leaves(params)), state

    def apply(self, params: Tree, state: Tree, x: Any, key: Any) -> tuple[Any, Tree]:
        is_training = key is not None
        key = key if is_training else evaluation_key()
        model = self._model(params, is_training)
        call = Call(model)
        state_name = _state_argument(call, model, state)

        def one_example(x: Any, state: Tree, key: Any) -> Any:
            given = keys_for(call.key_names, key) | ({state_name: state} if state_name else {})
            args, kwargs = call.arguments(x, is_training, given)
            result = model(*args, **kwargs)
            return result if state_name else (result, state)

        def whole_batch(gets_keys: bool) -> Any:
            keys = jax.random.split(key, count_examples(x)) if gets_keys else None

            def mapped(axis_name: Hashable) -> Any:
                over_examples = jax.vmap(one_example, (0, None, 0), (0, None), axis_name)
                return over_examples(x, state, keys)

            # The model may bind some names itself, as for an axis of tokens. Ours is the one left.
            *others, last = _axis_names(model) or [_USUAL_AXIS_NAME]
            for axis_name in others:
                try:
                    return mapped(axis_name)
                except NameError:
                    continue
            return mapped(last)

        outputs, new_state = (
            whole_batch(True)
            if is_training
            else without_keys_if_possible(whole_batch, bool(call.key_names))
        )
        return outputs, new_state

    def build(self, params: Tree, state: Tree) -> Any:
        model = self._model(params, is_training=False)
        return (model, state) if _state_argument(Call(model), model, state) else model


def from_equinox(make: Callable[[jax.Array], Any], train: Tree, **options: Unpack[Options]) -> Task:
    """A task from a function of a key to a module, which takes one example at a time.

    The module is called as `model(x, key=key)`, or as `model(x, state, key=key)` if it has
    stateful layers, and is in inference mode for evaluation. Arrays that no gradient can reach
    are not optimized. `Result.params` gives the module in inference mode, paired with any state.
    The options are those of `supervised`.
    """
    import equinox as eqx

    check_maker(make, eqx.Module, "key")
    return module_task(_Equinox(make), Objective(train, options), traces_maker=True)
