"""Fill in the arguments of a model's `__call__`: its inputs, its mode and its random keys."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import jax

from optgrad.tasks.modules.modes import check_mode_is_no_string, flag_value, is_flag

T = TypeVar("T")

_KEY_ARGUMENT = re.compile(r"key|(\w+_)?p?rng(_key)?|(dropout|noise|sample)_key")
# As fields these could be settings. As arguments, with no other for the mode, they are the mode.
_DROPOUT_SWITCHES = ("enable_dropout", "use_dropout", "apply_dropout", "stochastic")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def evaluation_key() -> jax.Array:
    """The key for a model that samples in evaluation. It is fixed, so that scores compare."""
    return jax.random.key(0)


def keys_for(names: Collection[str], key: jax.Array | None) -> dict[str, Any]:
    """A key for each name: `key` itself for a single one, else its splits, alphabetically."""
    if key is None or len(names) <= 1:
        return dict.fromkeys(names, key)
    return dict(zip(sorted(names), jax.random.split(key, len(names)), strict=True))


def without_keys_if_possible(run: Callable[[bool], T], takes_keys: bool) -> T:
    """Evaluate by `run(False)`, which passes None for keys, or else by `run(True)`.

    No key turns optional noise off. A model that always samples cannot do without one.
    """
    try:
        return run(False)
    except Exception:
        # None can fail in any way in code that expects a key. Another fault fails again below.
        if not takes_keys:
            raise
    return run(True)


class Call:
    """The signature of a model's `__call__`.

    Attributes:
        parameters: Its named parameters.
        key_names: Those that take a random key.
        mode_names: Those that take the mode.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.signature = inspect.signature(model.__call__)
        parameters = self.signature.parameters
        self.parameters = {name: p for name, p in parameters.items() if p.kind not in _VARIADIC}
        after_input = [name for name in list(parameters)[1:] if name in self.parameters]
        for name in after_input:
            check_mode_is_no_string(model, name, parameters[name].default)
        self.key_names = [name for name in after_input if _KEY_ARGUMENT.fullmatch(name)]
        if "key" in self.key_names and "value" in parameters:
            self.key_names.remove("key")  # It is attention's key, and not a random one.
        self.mode_names = [name for name in after_input if flag_value(name, True) is not None]
        self.mode_names = self.mode_names or [n for n in after_input if n in _DROPOUT_SWITCHES]

    def _modes(self, is_training: bool) -> dict[str, Any]:
        modes = {}
        for name in self.mode_names:
            has_field = is_flag(name, getattr(self._model, name, None))
            # The field has been set, and Linen's `merge_param` refuses a mode that comes twice.
            if not (has_field and self.parameters[name].default is None):
                value = flag_value(name, is_training)
                modes[name] = is_training if name in _DROPOUT_SWITCHES else value
        return modes

    def arguments(
        self, x: Any, is_training: bool, given: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Positional and keyword arguments. `x` is one, unless the model takes its parts."""
        keywords = self._modes(is_training) | dict(given)
        required = {
            name
            for name, parameter in self.parameters.items()
            if parameter.default is parameter.empty and name not in keywords
        }
        inputs: tuple[Any, ...] = (x,)
        if isinstance(x, Mapping) and len(x) > 1 and required <= x.keys() <= self.parameters.keys():
            inputs, keywords = (), keywords | dict(x)
        elif isinstance(x, tuple | list) and 1 < len(required) <= len(x):
            inputs = tuple(x)
        try:
            self.signature.bind(*inputs, **keywords)
        except TypeError as error:
            raise TypeError(
                f"{type(self._model).__name__}.__call__ cannot be called: {error}. Name the mode "
                "`train` or `deterministic` and a random key `key`, pass several inputs as a tuple "
                "or as a dict by argument name, and give every other argument a default."
            ) from None
        return inputs, keywords
