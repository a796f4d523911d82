"""Name the cause when runs fail for a reason that no hyperparameter can mend."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optgrad import compiler
from optgrad.sweeps.planning.group import Group
from optgrad.sweeps.planning.run import Traced
from optgrad.sweeps.records.report import HEALTHY
from optgrad.sweeps.spec.task import SPLIT_NAMES, Task, first_example, named_arrays


def _call(traced: Traced, *arguments: Any) -> Any:
    """The function's result for a group's first configuration."""
    return compiler.compiled(traced, [number.flat[0] for number in traced.numbers], *arguments)


def _is_not_finite(array: Any) -> Any:
    return ~np.isfinite(array)


def _first_with(test: Callable[[Any], Any], group: Group, model: list[Any]) -> str | None:
    """The path of the first parameter with an entry that passes the test."""
    places = group.run.trained.items()
    return next((path for path, place in places if test(model[place]).any()), None)


def check_init(group: Group) -> None:
    """Refuse an `init` whose parameters are not finite."""
    if path := _first_with(_is_not_finite, group, _call(group.run.init_model, np.int32(0))):
        raise ValueError(f"init returned NaN or infinity in {path}, so no run could start.")


def _after_one_step(group: Group, data: list[Any], first_example: int) -> Any:
    run, zero, examples = group.run, np.int32(0), max(group.data.examples, 1)
    rows = (first_example + np.arange(group.data.batch_size or examples)) % examples
    carry = _call(run.init_optimizer, _call(run.init_model, zero))
    return _call(run.step, zero, zero, carry, [array[rows] for array in data])[0]


def _spoils_the_loss(group: Group, split: str, data: list[Any], example: int) -> bool:
    model = _call(group.run.init_model, np.int32(0))
    if not np.isfinite(_call(group.run.evaluations[split], model, data)["loss"]):
        return True
    if split != "train":
        return False
    # A saturating model can give a finite loss, and still a gradient that is not.
    return (
        _first_with(_is_not_finite, group, _after_one_step(group, data, example).model) is not None
    )


def check_first_step(group: Group, task: Task) -> None:
    """Refuse a run whose first update is NaN, which no learning rate causes."""
    check_init(group)
    carry = _after_one_step(group, jax.tree.leaves(task.splits["train"]), 0)
    if carry.diverged_at == HEALTHY and (path := _first_with(np.isnan, group, carry.model)):
        raise ValueError(
            f"Every run failed, and the first update of {path} is NaN though the loss is finite. "
            "Look for a norm, root or logarithm of 0 in the loss, or a division by 0 in the "
            "optimizer."
        )


def check_infinities(group: Group, task: Task) -> None:
    """Refuse infinities in the data, unless the loss handles them, as it does an additive mask."""
    for split, data in task.splits.items():
        for where, array in named_arrays(SPLIT_NAMES[split], data).items():
            example = first_example(np.isinf, array)
            if example is not None and _spoils_the_loss(
                group, split, jax.tree.leaves(data), example
            ):
                check_init(group)
                raise ValueError(
                    f"{where} contains infinity, first in example {example}, and the loss or its "
                    "gradient is then not finite before any training. Drop or clip such values."
                )
