"""Name the cause when runs fail for a reason that no hyperparameter can mend."""

from typing import Any

import jax
import numpy as np

from optgrad import jaxprs
from optgrad.sweeps.group import Group
from optgrad.sweeps.run import Traced
from optgrad.sweeps.task import SPLIT_NAMES, Task, first_example, named_arrays


def _call(traced: Traced, *arguments: Any) -> Any:
    """The function's result for a group's first configuration."""
    return jaxprs.compiled(traced, [number.flat[0] for number in traced.numbers], *arguments)


def _first_not_finite(group: Group, model: list[Any]) -> str | None:
    """The path of the first parameter with an entry that is not finite."""
    places = group.run.trained.items()
    return next((path for path, place in places if not np.isfinite(model[place]).all()), None)


def check_init(group: Group) -> None:
    """Refuse an `init` whose parameters are not finite."""
    if path := _first_not_finite(group, _call(group.run.init_model, np.int32(0))):
        raise ValueError(f"init returned NaN or infinity in {path}, so no run could start.")


def _spoils_the_loss(group: Group, split: str, data: list[Any], example: int) -> bool:
    run, zero = group.run, np.int32(0)
    model = _call(run.init_model, zero)
    if not np.isfinite(_call(run.evaluations[split], model, data)["loss"]):
        return True
    if split != "train":
        return False
    # A saturating model can give a finite loss, and still a gradient that is not.
    size = group.data.batch_size or group.data.examples
    rows = (example + np.arange(size)) % group.data.examples
    carry = _call(run.init_optimizer, model)
    carry, _ = _call(run.step, zero, zero, carry, [array[rows] for array in data])
    return _first_not_finite(group, carry.model) is not None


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
