"""A task from a model that maps inputs to outputs."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack

import jax

from optgrad.sweeps.spec.task import Task
from optgrad.tasks.labels import Labels
from optgrad.tasks.scoring import Scoring
from optgrad.transforms.leaves import Tree


class Options(TypedDict, total=False):
    """What `supervised` and the adapters take besides a model and its training data."""

    validation: Tree
    test: Tree
    batch_size: int | None
    loss: Callable[[Any, Any], Any] | None
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None
    penalty: Callable[[Tree], Any] | None


def as_pair(what: str, data: Tree) -> tuple[Tree, Tree]:
    """The inputs and targets of a split or batch."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        length = f" of length {len(data)}" if hasattr(data, "__len__") else ""
        raise TypeError(
            f"{what} must be a pair (x, y), but is a {type(data).__name__}{length}. Group several "
            "inputs or targets, as in ((tokens, mask), y)."
        )
    return data[0], data[1]


class Objective:
    """What the options say about a task: its data, and how outputs and weights are scored."""

    def __init__(self, train: Tree, options: Options) -> None:
        for name, value in options.items():
            if name not in Options.__annotations__:
                known = ", ".join(Options.__annotations__)
                raise TypeError(f"There is no option {name!r}. Known: {known}.")
            if name in ("loss", "metrics", "penalty") and not (value is None or callable(value)):
                raise TypeError(f"{name} must be a function, but is {value!r}.")
        held_out = {"validation": options.get("validation"), "test": options.get("test")}
        splits = {"train": train} | {k: data for k, data in held_out.items() if data is not None}
        for name, data in splits.items():
            if not callable(data):
                as_pair(name, data)
        self.data: dict[str, Any] = splits | {"batch_size": options.get("batch_size")}
        self.scoring = Scoring(Labels(splits), options.get("loss"), options.get("metrics"))
        self.penalty = options.get("penalty")

    def penalized(self, loss: jax.Array, params: Tree, key: Any) -> jax.Array:
        """The loss, plus the penalty in training."""
        return loss if key is None or self.penalty is None else loss + self.penalty(params)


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
            cross-entropy for integer labels, which count from 0, and squared error otherwise.
            `metrics(outputs, y)` is accuracy where the labels are the model's classes. Both are
            averaged. `penalty(params)` is added to the loss in training only, so recorded losses
            compare across its strengths.
    """
    objective = Objective(train, options)

    def loss(params: Tree, batch: Tree, key: Any) -> jax.Array:
        x, y = as_pair("A batch", batch)
        return objective.penalized(objective.scoring.loss(apply(params, x, key), y), params, key)

    def metrics(params: Tree, batch: Tree) -> dict[str, jax.Array]:
        x, y = as_pair("A batch", batch)
        return objective.scoring.metrics(apply(params, x, None), y)

    return Task(init, loss, metrics=metrics, **objective.data)
