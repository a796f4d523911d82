"""A task from a model that maps inputs to outputs."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import optax

from optgrad.sweeps.task import Task, Tree


class Options(TypedDict, total=False):
    """What `supervised` and the adapters take besides a model and its training data."""

    validation: Tree
    test: Tree
    batch_size: int | None
    loss: Callable[[Any, Any], Any]
    metrics: Callable[[Any, Any], Mapping[str, Any]]
    penalty: Callable[[Tree], Any]


def _is_labels(targets: Any) -> bool:
    return not jnp.issubdtype(targets.dtype, jnp.inexact)


def _default_loss(outputs: Any, targets: Any) -> Any:
    if _is_labels(targets):
        if outputs.shape[:-1] != targets.shape or outputs.shape[-1] < 2:
            raise ValueError(
                f"Integer labels of shape {targets.shape} need a logit for each of two or more "
                f"classes, but the model gives shape {outputs.shape}. Or pass loss=."
            )
        return optax.softmax_cross_entropy_with_integer_labels(outputs, targets.astype(int))
    if outputs.shape not in (targets.shape, (*targets.shape, 1)):
        raise ValueError(
            f"The model gives shape {outputs.shape} for float targets of shape {targets.shape}. "
            "For classification, make the labels integers. Or pass loss=."
        )
    return optax.squared_error(outputs.reshape(targets.shape), targets)


def _accuracy(outputs: Any, targets: Any) -> dict[str, Any]:
    is_classification = _is_labels(targets) and outputs.shape[:-1] == targets.shape
    return {"accuracy": outputs.argmax(-1) == targets} if is_classification else {}


def assemble(
    init: Callable[[jax.Array], Tree],
    apply: Callable[..., Any],
    train: Tree,
    options: Options,
    has_state: bool,
    build: Callable[[Tree], Any] | None = None,
) -> Task:
    """Like `supervised`. With state, `apply` maps (params, state, x, key) to (outputs, state)."""
    for name in options.keys() - Options.__annotations__:
        raise TypeError(
            f"There is no option {name!r}. Known: {', '.join(Options.__annotations__)}."
        )
    criterion, measure = options.get("loss", _default_loss), options.get("metrics", _accuracy)

    def run(model: list[Tree], x: Any, key: Any) -> Any:
        return apply(*model, x, key) if has_state else (apply(*model, x, key), None)

    def loss(*arguments: Any) -> Any:
        *model, (x, y), key = arguments
        outputs, state = run(model, x, key)
        value = jnp.mean(criterion(outputs, y))
        if key is not None and "penalty" in options:
            value += options["penalty"](model[0])
        return (value, state) if has_state else value

    def metrics(*arguments: Any) -> dict[str, Any]:
        *model, (x, y) = arguments
        return {name: jnp.mean(v) for name, v in measure(run(model, x, None)[0], y).items()}

    splits = options.get("validation"), options.get("test")
    return Task(init, loss, train, *splits, options.get("batch_size"), metrics, has_state, build)


def supervised(
    init: Callable[[jax.Array], Tree],
    apply: Callable[[Tree, Any, Any], Any],
    train: Tree,
    **options: Unpack[Options],
) -> Task:
    """A task that fits `apply(params, x, key)` to data of the form (x, y).

    Args:
        init: From a key to the parameters.
        apply: The model. Its key is None when evaluating.
        train: (x, y), or a function from a key to a batch of them.
        **options: `validation`, `test` and `batch_size`, as for `Task`. `loss(outputs, y)` is
            cross-entropy for integer labels and squared error otherwise. `metrics(outputs, y)` is
            accuracy for integer labels. Both are averaged. `penalty(params)` is added to the loss
            in training only, so recorded losses compare across its strengths.
    """
    return assemble(init, apply, train, options, has_state=False)
