"""Trace the function that makes an NNX or Equinox model."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from optgrad.compiler import is_concrete
from optgrad.transforms.leaves import Tree

T = TypeVar("T")


def check_maker(make: Any, module_type: type, argument: str) -> None:
    """Refuse a model that is already made."""
    if isinstance(make, module_type) or not callable(make):
        raise TypeError(
            f"Pass a function that makes the model, as in `lambda {argument}: Model({argument})`, "
            "so that each seed gets its own initial weights."
        )


def trace_maker(make_parts: Callable[[jax.Array], tuple[T, Tree]]) -> tuple[T, Tree]:
    """A model's static part and the shapes of its arrays, with no weight computed."""
    static_parts = []

    def arrays() -> Tree:
        static, arrays = make_parts(jax.random.key(0))
        static_parts.append(static)
        return arrays

    traced, shapes = jax.make_jaxpr(arrays, return_shape=True)()
    # A module would store a traced setting, such as a dropout rate, as one more array to train.
    # Failing here makes a sweep compile that axis once per value.
    if not is_concrete(traced.consts):
        raise TypeError("A module's settings must be plain numbers, and not traced values.")
    return static_parts[0], shapes
