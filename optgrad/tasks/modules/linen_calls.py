"""Call a Linen model in one mode, with given streams, down to the submodules that it builds."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import jax

from optgrad.tasks.modules.calls import Call, keys_for, without_keys_if_possible
from optgrad.tasks.modules.modes import flag_value, in_mode, is_flag
from optgrad.transforms.leaves import Tree


def _is_flax_layer(module: Any) -> bool:
    return type(module).__module__.startswith("flax.")


def _switch_submodule(
    is_training: bool, method: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    """An interceptor, which gives the mode to submodules that the model's own code does not.

    It never turns training on where the code says otherwise: that is how a part is frozen.
    """
    module = context.module
    fields = {field.name: vars(module).get(field.name) for field in dataclasses.fields(module)}
    # Flax's own layers are left alone. If one still trains in evaluation then the model's mode goes
    # by an unknown name, which may govern more than that layer, and the model is refused.
    if not is_training and not _is_flax_layer(module):
        for name, value in fields.items():
            if is_flag(name, value):
                # The module is frozen, but it is this call's private copy.
                object.__setattr__(module, name, flag_value(name, is_training))
    signature = inspect.signature(context.orig_method)
    for name, parameter in signature.parameters.items():
        value = flag_value(name, is_training)
        if value is None or fields.get(name) is not None:
            continue
        is_omitted = name not in signature.bind_partial(*args, **kwargs).arguments
        has_no_default = parameter.default is parameter.empty or name in fields
        is_switched_off = not is_training and is_flag(name, parameter.default)
        if is_omitted and (has_no_default or is_switched_off):
            kwargs = kwargs | {name: value}
    return method(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class LinenCall:
    """A way to call a model.

    Attributes:
        module: The model as the user built it.
        is_training: The mode.
        streams: The random streams that it gets.
        mutable: The collections that `apply` lets it write.
    """

    module: Any
    is_training: bool
    streams: frozenset[str] = frozenset()
    mutable: frozenset[str] = frozenset()

    def init(self, key: jax.Array, x: Any) -> dict[str, Any]:
        """The variables. The parameters are drawn from `key`, as by `module.init(key, x)`."""
        from flax.core import unfreeze

        def run(module: Any, rngs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            return module.init(rngs | {"params": key}, *args, **kwargs)

        other_key = jax.random.fold_in(key, 1)
        return dict(unfreeze(self._call(run, x, self.streams - {"params"}, other_key)))

    def apply(self, variables: Tree, key: jax.Array, x: Any) -> tuple[Any, dict[str, Any]]:
        """The outputs, and the mutable collections."""
        from flax.core import unfreeze

        def run(module: Any, rngs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            return module.apply(variables, *args, rngs=rngs, mutable=sorted(self.mutable), **kwargs)

        outputs, collections = self._call(run, x, self.streams, key)
        return outputs, dict(unfreeze(collections))

    def _call(
        self, method: Callable[..., Any], x: Any, streams: Collection[str], key: jax.Array
    ) -> Any:
        import flax.linen as nn

        module = in_mode(self.module, self.is_training, bool(Call(self.module).mode_names))
        call = Call(module)
        keys = keys_for([*streams, *call.key_names], key)
        rngs = {name: keys[name] for name in streams}

        def run(gets_keys: bool) -> Any:
            given = {name: keys[name] if gets_keys else None for name in call.key_names}
            args, kwargs = call.arguments(x, self.is_training, given)
            # `nn.remat` and `nn.vmap` around the model pass the mode on only by position. `nn.jit`
            # with `static_argnames` traces it unless it comes by name.
            by_position = call.signature.bind(*args, **kwargs)
            try:
                return method(module, rngs, *by_position.args, **by_position.kwargs)
            except jax.errors.ConcretizationTypeError:
                if not call.mode_names:
                    raise
            return method(module, rngs, *args, **kwargs)

        with nn.intercept_methods(functools.partial(_switch_submodule, self.is_training)):
            if self.is_training:
                return run(True)
            return without_keys_if_possible(run, bool(call.key_names))
