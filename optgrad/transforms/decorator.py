"""The decorator that makes a function's result a stage like the built-in ones."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from optgrad.transforms.foreign import marks_of
from optgrad.transforms.hyperparameters import Range, checked
from optgrad.transforms.order import Mark, Marks, Role, in_branches
from optgrad.transforms.stage import UNNAMED, Stage, is_stage, labels_of, with_extra_args

P = ParamSpec("P")
T = TypeVar("T")


def _copied(transform: Any, maker: str) -> Stage:
    """A new stage that does the same, since the old one may be in use under its own name."""
    if not is_stage(transform):
        raise TypeError(f"{maker} must return an Optax transformation, but returned {transform!r}.")
    kind = type(transform) if isinstance(transform, Stage) else Stage
    init, update = with_extra_args(transform)
    copy = kind.labelled(init, functools.partial(update))
    for label, value in labels_of(update).items():
        setattr(copy, label, value)
    return copy


def _arguments_to_show(signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    """Those that were given, and numeric defaults. Switches that are not used would be noise."""
    given = signature.bind(*args, **kwargs).arguments
    shown: dict[str, Any] = {}
    for name, parameter in signature.parameters.items():
        value = given.get(name, parameter.default)
        if parameter.kind is parameter.VAR_KEYWORD:
            shown |= given.get(name, {})
        elif value is not parameter.default or type(value) is float:
            shown[UNNAMED if parameter.kind is parameter.VAR_POSITIONAL else name] = value
    return shown


def _inherited_marks(inner_stages: list[Any]) -> Marks:
    """A wrapper plays the roles of the one stage in it, and a blend of optimizers is one."""
    branches = [marks_of(each) for each in inner_stages]
    are_optimizers = all(any(mark.role is Role.RATE for mark in marks) for marks in branches)
    return branches[0] if len(branches) == 1 or (branches and are_optimizers) else ()


def stage(
    role: Role | str | None = None,
    *,
    ranges: Mapping[str, tuple[float, float] | None] | None = None,
    elementwise: bool | None = None,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate a function that returns a transformation, to make that a stage like optgrad's own.

    The stage then prints as a call of the function, `chain` checks its place, its arguments are
    checked against their ranges, and `packed` can wrap it.

    Args:
        role: What it does that matters to its place in a chain. By default it plays the roles of
            the stages that it is made of, or that it is given.
        ranges: By argument, the lowest and the highest value allowed, or None for any. An argument
            whose name optgrad uses, such as `decay` or `eps`, has optgrad's range by default.
        elementwise: Whether it treats each number alike, whichever leaf that is in. By default
            `packed` finds that out from a trace.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optgrad as og
        >>> @og.stage("normalizer", ranges={"softness": (1e-6, 1)})
        ... def soft_sign(softness=0.1):
        ...     return og.per_leaf(lambda g, s: jnp.tanh(g / s), softness)
        >>> og.chain(soft_sign(), og.constant(0.01))
        chain(soft_sign(softness=0.1), constant(value=0.01))
    """
    if callable(role):
        raise TypeError("Write @og.stage(), with the parentheses.")
    own_role = None if role is None else Role(role)
    limits = {name: ends and Range.between(*ends) for name, ends in (ranges or {}).items()}

    def decorate(factory: Callable[P, Any]) -> Callable[P, Any]:
        signature, name = inspect.signature(factory), factory.__name__

        @functools.wraps(factory)
        def labelling(*args: P.args, **kwargs: P.kwargs) -> Stage:
            transform = factory(*args, **kwargs)
            result = _copied(transform, name)
            result.name, result.is_elementwise = name, elementwise
            result.arguments = _arguments_to_show(signature, args, kwargs)
            if own_role is None:
                marks = marks_of(transform) or _inherited_marks(result.inner_stages)
            elif (mask := result.arguments.get("mask")) is None:
                marks = (Mark(own_role, name),)
            else:
                marks = in_branches(mask, {True: (Mark(own_role, name),), False: ()})
            result.roles = tuple(mark._replace(name=name) for mark in marks)
            return result

        return checked(labelling, limits)

    return decorate
