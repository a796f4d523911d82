"""Which axes a function takes, by the names of its arguments."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any


def suggest(name: str, known: Collection[str]) -> str:
    """A sentence that offers the nearest of the known names, and lists them."""
    if not known:
        return "There is nothing to choose from."
    initials = [each for each in known if name == "".join(w[:1] for w in each.split("_"))]
    nearest = initials or difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    return "".join(f"Did you mean {x!r}? " for x in nearest[:1]) + f"Known: {', '.join(known)}."


def keyword_parameters(factory: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters that can be given by name."""
    unnamed = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY)
    return [p for p in inspect.signature(factory).parameters.values() if p.kind not in unnamed]


def given(factory: Callable[..., Any], values: Mapping[str, Any]) -> Callable[..., Any]:
    """`factory`, with those of the values that it takes as its defaults."""
    return functools.partial(factory, **{name: values[name] for name in taken_by(factory, values)})


def taken_by(factory: Callable[..., Any], names: Collection[str]) -> list[str]:
    """Those of the names that `factory` accepts as keyword arguments."""
    parameters = keyword_parameters(factory)
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    accepted = {p.name for p in parameters}
    return [name for name in names if name != "optimizer" and (takes_all or name in accepted)]
