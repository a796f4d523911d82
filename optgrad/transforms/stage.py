"""The `Stage` type: an Optax transformation that knows its name and handles every kind of leaf."""

import functools
import textwrap
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from optgrad.compiler import is_concrete
from optgrad.transforms.hyperparameters import Count
from optgrad.transforms.leaves import (
    Tree,
    has_dtype,
    is_float,
    is_none,
    leafwise,
    restored,
    trainable,
    widen,
)
from optgrad.transforms.order import Marks

_REPR_WIDTH = 88
# Among a stage's arguments, the key of those that went to `*args`.
UNNAMED = "*"


def _is_before_lookahead(updates: Tree, params: Tree) -> bool:
    """Whether `params` is the pair that `optax.lookahead` takes, and `updates` is not yet."""
    return [isinstance(x, optax.LookaheadParams) for x in (updates, params)] == [False, True]


def with_extra_args(transform: Any) -> optax.GradientTransformationExtraArgs:
    """The transformation, made to take the extra arguments of `update`, if only to ignore them."""
    # `MultiSteps` passes them on, but Optax's helper does not know that, and would drop them.
    if isinstance(getattr(transform.update, "__self__", None), optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(transform.init, transform.update)
    return optax.with_extra_args_support(transform)


def without_weight_arguments(extra_args: Mapping[str, Any]) -> dict[str, Any]:
    """The extra arguments for a stage that sees the weights in another form than its caller."""
    return {name: each for name, each in extra_args.items() if name not in ("value_fn", "grad")}


class CountState(NamedTuple):
    """The state of a stage that keeps nothing but the step count for its schedules."""

    step: Count


class Stage(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """An `optax.GradientTransformationExtraArgs` with a readable `repr`.

    Make one with `Stage.of`, inside a function that `og.stage` decorates.
    """

    name: str = "Stage"
    arguments: Mapping[str, Any] = MappingProxyType({})
    roles: Marks = ()
    # Whether its own rule treats each number alike, whichever leaf it is in. None if not known.
    is_elementwise: bool | None = None

    def __new__(cls, init: Callable[..., Any], update: Callable[..., Any]) -> Self:
        stage: Self = super().__new__(cls, init, update)
        stage.__dict__.update(labels_of(update))
        return stage

    @classmethod
    def labelled(cls, init: Callable[..., Any], update: Any) -> Self:
        """A stage whose attributes, present and future, can also be reached from its `update`.

        A stage is a named tuple. `jax.tree.map` and Flax rebuild one from its two functions, and
        `optax.chain` keeps only those, so whatever is to last must travel with them.
        """
        stage = cls(init, update)
        update.optgrad_labels = vars(stage)
        return stage

    @classmethod
    def of(cls, init: Callable[..., Any], update: Callable[..., Any]) -> Self:
        """Build a stage from a rule that need only be right for ordinary float arrays.

        The rule sees arrays of at least single precision, and None for leaves that are not
        trained. Updates come back in the gradients' dtypes and the state keeps its own.
        """

        def guarded_init(params: Tree = None) -> Any:
            return init(trainable(params))

        def guarded_update(
            updates: Tree, state: Any, params: Tree = None, **extra_args: Any
        ) -> tuple[Tree, Any]:
            params = params.fast if _is_before_lookahead(updates, params) else params
            given = (updates,) if params is None else (updates, params)
            gradients = jax.tree.map(_gradient, *given, is_leaf=is_none)
            if params is not None and extra_args.get("value_fn"):
                extra_args["value_fn"] = _on_whole_tree(extra_args["value_fn"], params)
            weights = None if params is None else leafwise(lambda _, w: widen(w), gradients, params)
            result, new_state = update(gradients, state, weights, **extra_args)
            return (
                jax.tree.map(_update, result, *given, is_leaf=is_none),
                jax.tree.map(carried, state, new_state),
            )

        return cls.labelled(guarded_init, guarded_update)

    @classmethod
    def of_series(cls, series: optax.GradientTransformationExtraArgs) -> Self:
        """Like `of`, for stages in series. One may be a lookahead, which needs both its weights."""
        guarded = cls.of(*series)

        def update(updates: Tree, state: Any, params: Tree = None, **extra_args: Any) -> Any:
            chosen = series if _is_before_lookahead(updates, params) else guarded
            return chosen.update(updates, state, params, **extra_args)

        return cls.labelled(guarded.init, update)

    @property
    def inner_stages(self) -> list[Any]:
        """The stages among its arguments. Schedules, which may be hyperparameters, are left out."""
        given = (*self.arguments.get(UNNAMED, ()), *self.arguments.values())
        return [each for each in given if is_stage(each) and not callable(each)]

    def __repr__(self) -> str:
        parts: list[str] = []
        for name, value in self.arguments.items():
            parts += map(shown, value) if name == UNNAMED else [f"{name}={shown(value)}"]
        line = f"{self.name}({', '.join(parts)})"
        if len(line) <= _REPR_WIDTH and "\n" not in line:
            return line
        body = textwrap.indent(",\n".join(parts), "    ")
        return f"{self.name}(\n{body},\n)"


def labels_of(update: Any) -> Mapping[str, Any]:
    """The attributes of the `Stage` that an `update` function belongs to, if any."""
    return getattr(update, "optgrad_labels", {})


def is_stage(candidate: Any) -> bool:
    """Whether something has the two functions of an Optax transformation."""
    return hasattr(candidate, "init") and hasattr(candidate, "update")


def _on_whole_tree(value_fn: Callable[..., Any], params: Tree) -> Callable[..., Any]:
    @functools.wraps(value_fn, updated=())
    def on_trained_leaves(trained: Tree, **keywords: Any) -> Any:
        return value_fn(restored(trained, params), **keywords)

    return on_trained_leaves


def _gradient(leaf: Any, param: Any = 0.0) -> jax.Array | None:
    """A leaf of the gradient as a rule sees it."""
    return widen(leaf) if has_dtype(leaf, jnp.number) and is_float(param) else None


def _update(result: Any, gradient: Any, param: Any = None) -> Any:
    """A leaf of a rule's result as the caller gets it."""
    if result is not None:
        is_cast = is_float(gradient) and hasattr(gradient, "dtype")
        if is_cast and jnp.iscomplexobj(result) == jnp.iscomplexobj(gradient):
            return carried(gradient, result)
        return result
    # `optax.apply_updates` adds what it is given, so a leaf that stays needs a zero.
    if has_dtype(param, jnp.number) or has_dtype(param, jnp.bool_):
        return jnp.zeros_like(param)
    return jnp.zeros(gradient.shape, bool) if hasattr(gradient, "shape") else None


def carried(old: Any, new: Any) -> Any:
    """The new leaf in the old one's type, or the old one if the rule had nothing for it."""
    if new is None:
        return old
    if not (hasattr(old, "dtype") and hasattr(new, "dtype")) or new.dtype == old.dtype:
        return new
    return new.astype(jax.dtypes.canonicalize_dtype(old.dtype))


def shown(value: Any) -> str:
    """An argument as a `repr` shows it."""
    if isinstance(value, jax.Array) and value.ndim == 0:
        return str(value) if is_concrete(value) else "<traced>"
    return getattr(value, "__name__", None) or repr(value)
