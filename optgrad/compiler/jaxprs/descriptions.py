"""What a Python function refers to: its code, and the values, objects and modules that it reads.

The code of installed libraries is not followed. It goes by its name.
"""

import dataclasses
import dis
import enum
import functools
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from optgrad.compiler.jaxprs.fingerprints import digest

_EMPTY_CELL = types.CellType()
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_FUNCTIONS = types.FunctionType, types.MethodType, functools.partial
# With none of these names, and no `try`, code cannot tell a tracer from a number.
_TESTS_OF_TYPE = frozenset(
    {"Tracer", "__class__", "hasattr", "is_array", "isinstance", "isscalar", "suppress", "type"}
)


def _is_library(module_name: str | None) -> bool:
    """Whether a module is this package, or one that is installed or built in."""
    name = module_name or ""
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    is_named = name.partition(".")[0] in {__name__.partition(".")[0], *sys.stdlib_module_names}
    return is_named or path.startswith(_LIBRARY_FOLDERS)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of the functions inside it."""
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, types.CodeType) else ()


def _function_parts(function: types.FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != _EMPTY_CELL]
    if _is_library(function.__globals__.get("__name__")):
        # It may wrap a user's function. The rest of its closure is its own business.
        return [function.__qualname__, [x for x in cells if isinstance(x, _FUNCTIONS)]]
    codes = list(_codes(function.__code__))
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    read = [*cells, *(function.__globals__.get(name) for name in names)]
    modules = [x for x in read if isinstance(x, types.ModuleType) and not _is_library(x.__name__)]
    attributes = [vars(module).get(name) for module in modules for name in names]
    return [codes, read, attributes, function.__defaults__, function.__kwdefaults__]


def _class_parts(kind: type) -> list[Any]:
    own = [vars(base) for base in kind.__mro__ if not _is_library(base.__module__)]
    members = [item for each in own for item in each.items()]
    kept = [(k, v) for k, v in members if not k.startswith(("__", "_abc")) or callable(v)]
    return [kind.__qualname__, kept]


def _parts(value: Any) -> list[Any] | None:
    """What a value refers to, or None if it is all that there is to it."""
    match value:
        case jax.Array() | np.ndarray() | enum.Enum():
            return None
        case tuple() | list():
            return list(value)
        case dict():
            return list(value.items())
        case types.CodeType():
            constants = [x for x in value.co_consts if not isinstance(x, types.CodeType)]
            return [value.co_code, value.co_names, constants]
        case types.FunctionType():
            return _function_parts(value)
        case types.MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case type():
            return _class_parts(value)
        case types.ModuleType():
            return [value.__name__]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if dataclasses.is_dataclass(value):
        return [type(value), [getattr(value, x.name, None) for x in dataclasses.fields(value)]]
    # Other objects of the standard library, such as loggers and files, decide no result.
    is_data = isinstance(value, types.SimpleNamespace) or type(value).__name__ == "Namespace"
    package = type(value).__module__.partition(".")[0]
    if hasattr(value, "__dict__") and (is_data or package not in {"jax", *sys.stdlib_module_names}):
        return [type(value), vars(value)]
    return None


def _reached(root: Any) -> Iterator[Any]:
    """The value and all that it refers to, depth first."""
    # Holding each value keeps its id from being used again.
    waiting, opened = [root], dict[int, Any]()
    while waiting:
        value = waiting.pop()
        yield value
        # Equal tuples are one object in some processes and not in others, and hold no cycle alone.
        if isinstance(value, tuple) or id(value) not in opened:
            opened[id(value)] = value
            waiting += (_parts(value) or [])[::-1]


def _text(value: Any) -> str:
    if isinstance(value, jax.Array | np.ndarray) and value.dtype != object:
        return digest(value)
    if isinstance(value, set | frozenset):
        return str(sorted(map(described, value)))
    if (parts := _parts(value)) is not None:
        return f"[{len(parts)}"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def described(value: Any) -> str:
    """A value as text that is the same in every process, and covers all that it refers to."""
    return " ".join(map(_text, _reached(value)))


def _catches_errors(code: types.CodeType) -> bool:
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    # A `with` statement has a handler too.
    return names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START")


def may_test_types(function: Any) -> bool:
    """Whether any of the user's code that a function refers to could ask what type a value has."""
    codes = (value for value in _reached(function) if isinstance(value, types.CodeType))
    return any(_catches_errors(code) or _TESTS_OF_TYPE & {*code.co_names} for code in codes)
