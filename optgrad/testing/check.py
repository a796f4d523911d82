"""Check every property of a transformation, and report all that are broken."""

import inspect
import numbers
import textwrap
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from optgrad.testing.subject import Subject

# Past the round numbers at which rules switch phase, and still only milliseconds once compiled.
_DEFAULT_STEPS = 2100
# The checks that are not long take this many.
_FEWEST_STEPS = 3
# How many characters of a failure's input the message shows.
_SHOWN_INPUT = 150


class PropertyError(AssertionError):
    """A transformation has broken properties.

    Attributes:
        failures: By property, what went wrong, and then on a line of its own the whole input. The
            message cuts that input short.
    """

    def __init__(self, failures: Mapping[str, str]) -> None:
        self.failures = dict(failures)
        lines = [f"Broken: {', '.join(failures)}"]
        for name, text in failures.items():
            cause, _, given = text.partition("\n")
            lines += [f"{name}: {cause}", f"  {textwrap.shorten(given, _SHOWN_INPUT)}"]
        super().__init__("\n".join(lines))


def _run_length(steps: Any, is_shared: bool) -> int:
    if isinstance(steps, numbers.Integral) and int(steps) > 0:
        return max(int(steps), _FEWEST_STEPS)
    # A factory's own `steps` need not be a length at all.
    if steps is None or is_shared:
        return _DEFAULT_STEPS
    raise ValueError(f"steps={steps!r} is out of range: it must be a whole number above 0.")


def check_transform(
    factory: Callable[..., Any],
    /,
    *,
    also: Collection[str] = (),
    skip: Collection[str] = (),
    static: Collection[str] = (),
    steps: int | None = None,
    **hyperparams: Any,
) -> None:
    """Check that `factory(**hyperparams)` is a sound transformation.

    These are always checked: "pure", "jit", "traces_once", "vmap", "stable_state", "finite",
    "differentiable" and "trees".

    Args:
        factory: From hyperparameters to an Optax transformation.
        also: More properties: "scale_invariant", "permutation_equivariant" or "descends".
        skip: Properties to leave out.
        static: Numeric hyperparameters that are not meant to be traced, such as a loop count.
        steps: The length of the long runs of "finite" and "jit", by default 2,100. If `factory` has
            an argument of this name, it gets the value too. Steps count from 0.
        **hyperparams: Typical values. Those that are numbers are also mapped and differentiated.

    Raises:
        PropertyError: Listing every broken property, each with a small input that breaks it.

    Examples:
        >>> import optgrad as og
        >>> check_transform(og.sgd, learning_rate=0.1, momentum=0.9, also=["descends"])
    """
    from optgrad.testing.properties import ALWAYS, ON_REQUEST

    known = ALWAYS | ON_REQUEST
    also, skip, static = ([x] if isinstance(x, str) else x for x in (also, skip, static))
    for name in (*also, *skip):
        if name not in known:
            raise ValueError(f"There is no property {name!r}. Known: {', '.join(known)}.")
    is_shared = steps is not None and "steps" in inspect.signature(factory).parameters
    if is_shared:
        hyperparams["steps"] = steps
    subject, failures = Subject(factory, hyperparams, static, _run_length(steps, is_shared)), {}
    subject.make()
    for name in dict.fromkeys(name for name in (*ALWAYS, *also) if name not in skip):
        try:
            with jax.default_matmul_precision("highest"):
                known[name](subject)
        except Exception as error:
            kind = "" if type(error) is AssertionError else f"{type(error).__name__}: "
            cause = str(error).strip().partition("\n")[0]
            failures[name] = f"{kind}{cause}\nInput: {subject.trying}"
    if failures:
        raise PropertyError(failures)
