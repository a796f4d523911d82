"""The `Stage` type: an Optax transformation that knows its name and handles every kind of leaf."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import jax
import jax.numpy as jnp
import optax

from optgrad.transforms.hyperparameters import Count, checked, is_concrete
from optgrad.transforms.leaves import Tree, has_dtype, is_none, leafwise, restored, trainable, widen
from optgrad.transforms.order import Mark, Marks, Role, in_branches

P = ParamSpec("P")
S = TypeVar("S", bound="Stage")

_REPR_WIDTH = 88


def _is_before_lookahead(updates: Tree, params: Tree) -> bool:
    """Whether `params` is the pair that `optax.lookahead` takes, and `updates` is not yet."""
    return [isinstance(x, optax.LookaheadParams) for x in (updates, params)] == [False, True]


def with_extra_args(transform: Any) -> optax.GradientTransformationExtraArgs:
    """The transformation, made to take the extra arguments of `update`, if only to ignore them."""
    # `MultiSteps` passes them on, but Optax's helper does not know that, and would drop them.
    if isinstance(getattr(transform.update, "__self__", None), optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(transform.init, transform.update)
    return optax.with_extra_args_support(transform)


class CountState(NamedTuple):
    """The state of a stage that keeps nothing but the step count for its schedules."""

    step: Count


class Stage(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """An `optax.GradientTransformationExtraArgs` with a readable `repr`."""

    name: str = "Stage"
    arguments: Mapping[str, Any] = MappingProxyType({})
    roles: Marks = ()
    # Whether its own rule treats each number alike, whichever leaf it is in. See `packed`.
    is_elementwise: bool = False

    def __new__(cls, init: Callable[..., Any], update: Callable[..., Any]) -> Self:
        made: Self = super().__new__(cls, init, update)
        made.__dict__.update(labels_of(update))
        return made

    @classmethod
    def _labelled(cls, init: Callable[..., Any], update: Any) -> Self:
        """A stage whose attributes, present and future, can also be reached from its `update`.

        A stage is a named tuple. `jax.tree.map` and Flax rebuild one from its two functions, and
        `optax.chain` keeps only those, so whatever is to last must travel with them.
        """
        made = cls(init, update)
        update.optgrad_labels = vars(made)
        return made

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
                jax.tree.map(_carried, state, new_state),
            )

        return cls._labelled(guarded_init, guarded_update)

    @classmethod
    def _of_series(cls, series: optax.GradientTransformationExtraArgs) -> Self:
        """Like `of`, for stages in series. One may be a lookahead, which needs both its weights."""
        guarded = cls.of(*series)

        def update(updates: Tree, state: Any, params: Tree = None, **extra_args: Any) -> Any:
            chosen = series if _is_before_lookahead(updates, params) else guarded
            return chosen.update(updates, state, params, **extra_args)

        return cls._labelled(guarded.init, update)

    def __repr__(self) -> str:
        parts = [repr(stage) for stage in self.arguments.get("stages", ())]
        parts += [f"{k}={_show(v)}" for k, v in self.arguments.items() if k != "stages"]
        line = f"{self.name}({', '.join(parts)})"
        if len(line) <= _REPR_WIDTH and "\n" not in line:
            return line
        body = textwrap.indent(",\n".join(parts), "    ")
        return f"{self.name}(\n{body},\n)"


def labels_of(update: Any) -> Mapping[str, Any]:
    """The attributes of the stage of ours that an `update` function belongs to, if any."""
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
    return widen(leaf) if has_dtype(leaf, jnp.number) and has_dtype(param, jnp.inexact) else None


def _update(result: Any, gradient: Any, param: Any = None) -> Any:
    if result is not None:
        is_cast = has_dtype(gradient, jnp.inexact) and hasattr(gradient, "dtype")
        if is_cast and jnp.iscomplexobj(result) == jnp.iscomplexobj(gradient):
            return _carried(gradient, result)
        return result
    # `optax.apply_updates` adds what it is given, so a leaf that stays needs a zero.
    if has_dtype(param, jnp.number) or has_dtype(param, jnp.bool_):
        return jnp.zeros_like(param)
    return jnp.zeros(gradient.shape, bool) if hasattr(gradient, "shape") else None


def _carried(old: Any, new: Any) -> Any:
    if new is None:
        return old
    if not (hasattr(old, "dtype") and hasattr(new, "dtype")) or new.dtype == old.dtype:
        return new
    return new.astype(jax.dtypes.canonicalize_dtype(old.dtype))


def _show(value: Any) -> str:
    if isinstance(value, jax.Array) and value.ndim == 0:
        return str(value) if is_concrete(value) else "<traced>"
    return getattr(value, "__name__", None) or repr(value)


def stage(
    role: Role | None = None, *, elementwise: bool = True
) -> Callable[[Callable[P, S]], Callable[P, S]]:
    """Decorate a function that makes a stage: check its arguments and label what it returns."""

    def decorate(factory: Callable[P, S]) -> Callable[P, S]:
        parameters = inspect.signature(factory).parameters
        # Numeric defaults are worth showing. Unused switches are noise.
        defaults = {k: p.default for k, p in parameters.items() if type(p.default) is float}

        @functools.wraps(factory)
        def labelled(*args: P.args, **kwargs: P.kwargs) -> S:
            made = factory(*args, **kwargs)
            given = defaults | dict(zip(parameters, args, strict=False)) | kwargs
            made.name, made.is_elementwise = factory.__name__, elementwise
            made.arguments = {
                name: given[name]
                for name, parameter in parameters.items()
                if name in defaults or given.get(name, parameter.default) is not parameter.default
            }
            marks = (Mark(role, ""),) if role else made.roles
            if role and given.get("mask") is not None:
                marks = in_branches(given["mask"], {True: marks, False: ()})
            made.roles = tuple(mark._replace(name=made.name) for mark in marks)
            return made

        return checked(labelled)

    return decorate
