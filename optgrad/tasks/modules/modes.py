"""Switch a model between training and evaluation, under the names that models use for the mode."""

import copy
import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

_TRUE_IN_TRAINING = re.compile(r"_?(is_|in_)?(train|training)(_mode)?|update_stats")
_FALSE_IN_TRAINING = re.compile(
    r"_?(is_|in_)?(deterministic|inference|eval|evaluation|evaluating|test|testing)(_mode)?"
    r"|use_running_(average|stats)"
)
_MODE_WORDS = ("train", "training", "eval", "evaluation", "test", "inference", "predict")


def flag_value(name: str, is_training: bool) -> bool | None:
    """What a flag of this name is set to, or None if the name is not one for the mode."""
    if _TRUE_IN_TRAINING.fullmatch(name):
        return is_training
    return not is_training if _FALSE_IN_TRAINING.fullmatch(name) else None


def is_flag(name: str, value: Any) -> bool:
    """Whether a field holds the mode."""
    return isinstance(value, bool | np.bool_) and flag_value(name, is_training=True) is not None


def check_mode_is_no_string(owner: Any, name: str, value: Any) -> None:
    """Refuse a mode such as `mode="train"`, since the word for the other mode is unknown."""
    if name in ("mode", "phase") and isinstance(value, str) and value in _MODE_WORDS:
        raise TypeError(
            f"{type(owner).__name__} takes its mode as the string {name}={value!r}, which cannot "
            "be switched between training and evaluation. Make it a boolean named `train`."
        )


def _is_dataclass_instance(node: Any) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def _children(node: Any) -> list[tuple[str, Any]]:
    """The named parts of a module, a config or a container. Anything else has none."""
    if _is_dataclass_instance(node):
        # Static fields count, though they are no part of a pytree. Linen's `parent` leads back up.
        names = [field.name for field in dataclasses.fields(node) if field.name != "parent"]
        return [(name, getattr(node, name)) for name in names if hasattr(node, name)]
    parts = jax.tree.leaves_with_path(node, is_leaf=lambda part: part is not node)
    return [(jax.tree_util.keystr(path, simple=True), part) for path, part in parts if path]


def _is_switch(owner: Any, name: str, value: Any) -> bool:
    """Whether a part is a flag, or a module's flag left as None that no argument supplies."""
    if value is None and callable(owner) and flag_value(name, True) is not None:
        return name not in inspect.signature(owner.__call__).parameters
    return is_flag(name, value)


def _replaced(module: Any, changes: Mapping[str, Any]) -> Any:
    """A copy of a frozen dataclass with some fields changed, made without calling `__init__`."""
    module = copy.copy(module)
    for name, value in changes.items():
        object.__setattr__(module, name, value)
    return module


def switched(node: Any, is_training: bool, only_unset: bool = False) -> Any:
    """`node` with its flags set, at any depth, or only those that are None."""
    children = _children(node)
    parts = []
    for name, part in children:
        check_mode_is_no_string(node, name, part)
        if _is_switch(node, name, part) and (part is None or not only_unset):
            parts.append(flag_value(name, is_training))
        else:
            parts.append(switched(part, is_training, only_unset))
    changes = {
        name: new for (name, old), new in zip(children, parts, strict=True) if new is not old
    }
    if not changes:
        return node
    if _is_dataclass_instance(node):
        return _replaced(node, changes)
    return jax.tree.structure(node, is_leaf=lambda part: part is not node).unflatten(parts)


def _flags(node: Any) -> Iterator[tuple[str, bool]]:
    for name, part in _children(node):
        yield from [(name, part)] if is_flag(name, part) else _flags(part)


def in_mode(model: Any, is_training: bool, takes_mode: bool) -> Any:
    """A Linen or Equinox model, set for training or evaluation.

    A part that was built in evaluation mode, in a model that is otherwise built for training or
    takes the mode as an argument, is frozen on purpose and stays as it is.
    """
    is_built_for_training = any(value == flag_value(name, True) for name, value in _flags(model))
    if is_training and (takes_mode or is_built_for_training):
        own = {name: flag_value(name, True) for name, v in _children(model) if is_flag(name, v)}
        return switched(_replaced(model, own) if own else model, is_training, only_unset=True)
    return switched(model, is_training)
