"""Turn the command's `--axis NAME=VALUES` into values of the kind that the argument takes."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

import optgrad as og

_CONSTANTS = {"true": True, "false": False, "none": None}
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
# These are too short to mean true or false for any argument but a flag.
_INITIALS = {"y": True, "t": True, "n": False, "f": False}
# An interval of whole numbers becomes at most so many choices.
_WHOLE_CHOICES = 8
_KINDS = {"bool": bool, "int": int, "float": float, "str": str}


def kinds_of(name: str, functions: Iterable[Callable[..., Any]]) -> set[type]:
    """Which of bool, int, float and str the functions take for an argument, as far as they say."""
    kinds: set[type] = set()
    for function in functions:
        parameter = inspect.signature(function).parameters.get(name)
        if parameter is None:
            continue
        # An annotation may be a type, a union or a string. The text of each names its members.
        words = re.findall(r"\w+", str(parameter.annotation))
        annotated = {_KINDS[word] for word in words if word in _KINDS}
        of_default = {type(parameter.default)} & set(_KINDS.values())
        is_flag = of_default == {bool} and str not in annotated
        kinds |= of_default if is_flag or not annotated else annotated
    return kinds


def axis_values(name: str, text: str, kinds: set[type]) -> list[Any]:
    """The values of a list `a,b,c` or of a logarithmic range `low:high:count`."""
    if ":" in text:
        return _range(name, text, kinds)
    return [_value(name, word.strip(), kinds) for word in text.split(",") if word.strip()]


def range_of(name: str, text: str, kinds: set[type]) -> Any:
    """The logarithmic interval `low:high`, or else the `axis_values` to choose among."""
    ends = [_number(part) for part in text.split(":")]
    if len(ends) == 2 and ends[0] is not None and ends[1] is not None:
        if kinds == {int}:
            return _range(name, f"{text}:{_WHOLE_CHOICES}", kinds)
        return og.log_uniform(ends[0], ends[1])
    return axis_values(name, text, kinds)


def _number(word: str) -> int | float | None:
    for kind in (int, float):
        try:
            return kind(word)
        except ValueError:
            pass
    return None


def _value(name: str, word: str, kinds: set[type]) -> Any:
    number, lowered = _number(word), word.lower()
    if kinds == {bool}:
        meanings = _CONSTANTS | _SWITCHES | _INITIALS
        if number not in (0, 1) and lowered not in meanings:
            raise ValueError(f"{name} is a flag, but got {word!r}. Write true or false.")
        return meanings.get(lowered, number)
    if number is not None:
        # A size may be written 1e3.
        return int(number) if kinds == {int} and float(number).is_integer() else number
    value = (_CONSTANTS if str in kinds else _CONSTANTS | _SWITCHES).get(lowered, word)
    if isinstance(value, bool) and kinds and kinds <= {int, float}:
        raise ValueError(f"{name} is a number, but got {word!r}, which would count as {value:d}.")
    return value


def _range(name: str, text: str, kinds: set[type]) -> list[Any]:
    if kinds == {bool}:
        raise ValueError(f"{name} is a flag, but got the range {text!r}. Write true,false.")
    parts: list[Any] = [_number(part) for part in text.split(":")]
    if len(parts) != 3 or None in parts:
        raise ValueError(f"A range is written low:high:count, but got {name}={text}.")
    low, high, count = parts
    spaced: list[float] = og.log_range(low, high, count).tolist()
    if kinds == {int}:
        # A default of 0 or 1 often stands for a real number, so the ends have a say too.
        is_whole = float(low).is_integer() and float(high).is_integer()
    else:
        is_whole = float not in kinds and isinstance(low, int) and isinstance(high, int)
    # Rounding can make neighbours equal.
    return list(dict.fromkeys(map(round, spaced))) if is_whole else spaced
