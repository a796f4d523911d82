"""A run's length: as the axis `steps`, and as what a function's argument `total_steps` is told."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

from optgrad.sweeps.spec.arguments import keyword_parameters, taken_by
from optgrad.sweeps.spec.space import Space
from optgrad.sweeps.spec.task import whole_number


def check_lengths(spaces: Collection[Space], steps: int | None, epochs: int | None) -> None:
    """Refuse a sweep unless exactly one thing sets the length of each of its runs."""
    for space in spaces:
        axis = space.axes.get("steps")
        if sum(each is not None for each in (steps, epochs, axis)) != 1:
            raise ValueError("Give either steps or epochs or an axis called steps, and only one.")
        for label, value in zip(axis.labels, axis.values, strict=True) if axis else ():
            if whole_number("steps", value) != label:
                raise ValueError(f"The axis 'steps' must be plain numbers, but has {label!r}.")


def asks_for_length(factory: Callable[..., Any]) -> bool:
    """Whether a function has an argument `total_steps` with no default."""
    return any(
        x.name == "total_steps" and x.default is x.empty for x in keyword_parameters(factory)
    )


def told_length(factory: Callable[..., Any], steps: int | None) -> Callable[..., Any]:
    """The function with `total_steps` filled in: by `steps`, or if that is None from the axis."""
    if steps is not None:
        return functools.partial(factory, total_steps=steps)
    own = taken_by(factory, ["steps"])

    def on_the_axis(*, steps: int, **values: Any) -> Any:
        return factory(total_steps=steps, **dict.fromkeys(own, steps), **values)

    by_name = inspect.Parameter.KEYWORD_ONLY
    others = [
        each if each.kind is each.VAR_KEYWORD else each.replace(kind=by_name)
        for each in keyword_parameters(factory)
        if each.name not in ("steps", "total_steps")
    ]
    signature = inspect.Signature([inspect.Parameter("steps", by_name), *others])
    on_the_axis.__signature__ = signature  # type: ignore[attr-defined]
    return on_the_axis
