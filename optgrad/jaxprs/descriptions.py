"""An equation's parameters as text that is the same in every process, callbacks included."""

import dataclasses
import functools
import re
import sysconfig
import types
from typing import Any

import jax
import numpy as np

from optgrad.jaxprs.fingerprints import digest

# How far to follow the functions and objects that a callback refers to.
_CALLBACK_DEPTH = 6
_EMPTY_CELL = types.CellType()
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def _function_parts(function: types.FunctionType) -> list[Any]:
    """A function's code, and the values that it reads. A library's code goes by its name."""

    def parts(code: types.CodeType) -> list[Any]:
        constants = [parts(x) if isinstance(x, types.CodeType) else x for x in code.co_consts]
        names = [function.__globals__.get(name, name) for name in code.co_names]
        return [code.co_code, constants, names]

    code = function.__code__
    is_installed = code.co_filename.startswith(_LIBRARY_FOLDERS)
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != _EMPTY_CELL]
    defaults = function.__defaults__, function.__kwdefaults__
    return [function.__qualname__ if is_installed else parts(code), cells, defaults]


def _object_parts(value: Any) -> Any:
    """What decides the behaviour of an object whose `repr` would not show it, or else None."""
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        attributes = {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
    elif repr(value) == object.__repr__(value):
        attributes = getattr(value, "__dict__", {})
    else:
        return None
    return [attributes, vars(type(value)).get("__call__")]


def described(value: Any, depth: int = _CALLBACK_DEPTH) -> str:
    """A parameter as text. For a callback that covers its code and the values that it reads."""
    if isinstance(value, jax.Array | np.ndarray) and value.dtype != object:
        return digest(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(described(each, depth) for each in value)})"
    if isinstance(value, set | frozenset):
        return str(sorted(described(each, depth) for each in value))
    if isinstance(value, dict):
        return described(list(value.items()), depth)
    if isinstance(value, types.ModuleType):
        return value.__name__
    if depth and (parts := _object_parts(value)):
        return described(parts, depth - 1)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
