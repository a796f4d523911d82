"""Give a stored sweep and a new one the same axes, where one has an axis that the other lacks.

Rows without the axis were trained at some value of it. Their digests show which, or else the
function's default does.
"""

import collections
import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.planning.describing import number_in
from optgrad.sweeps.planning.plan import Plan
from optgrad.sweeps.records.manifest import Manifest
from optgrad.sweeps.spec.arguments import keyword_parameters, taken_by
from optgrad.sweeps.spec.axis import Axis, joined_axis, make_axis
from optgrad.sweeps.spec.configs import UNUSED

# Stands for the rows of every optimizer.
ALL = object()
# A label, and the number that it stands for if it does.
_Value = tuple[Any, float | None]


def current_rows(manifest: Manifest, optimizer: Any = ALL) -> NDArray[np.intp]:
    """The rows that no edit has replaced, of one optimizer or of all."""
    is_wanted, configs = np.equal(manifest.replaced_by, 0), manifest.configs
    if optimizer is not ALL:
        is_its_label = np.array([label == optimizer for label in configs.axes["optimizer"].labels])
        is_wanted &= is_its_label[configs.codes["optimizer"]]
    return np.flatnonzero(is_wanted)


def _has(manifest: Manifest, optimizer: Any, name: str) -> bool:
    codes = manifest.configs.codes
    return name in codes and bool((codes[name][current_rows(manifest, optimizer)] != UNUSED).any())


def _matching_values(name: str, optimizer: Any, lacking: Manifest, having: Manifest) -> set[_Value]:
    """The values at which `having` repeats every row of `lacking` that it repeats at all."""
    twins = collections.defaultdict(list)
    for row in current_rows(having, optimizer):
        twins[having.identity(row)].append((having.configs.labels(row), having.numbers[name][row]))
    found = []
    for row in current_rows(lacking, optimizer):
        own = lacking.configs.labels(row)
        values = {
            (labels[name], number)
            for labels, number in twins.get(lacking.identity(row), ())
            if name in labels and all(own[each] == labels[each] for each in own.keys() & labels)
        }
        found += [values] if values else []
    return set.intersection(*found) if found else set()


def default_of(name: str, optimizer: Any, plan: Plan) -> Axis | None:
    """The default of the task's or an optimizer's argument, as an axis of one value."""
    optimizers = plan.optimizers
    functions = [optimizers[optimizer]] if optimizer in optimizers else optimizers.values()
    for function in (plan.tasks.make_task, *functions):
        for each in keyword_parameters(function):
            if each.name == name and each.default is not each.empty:
                return make_axis(name, [each.default])
    return None


def _filled(manifest: Manifest, name: str, values: dict[int, _Value], like: Manifest) -> Manifest:
    """The manifest with these values on an axis, by row."""
    configs, own = manifest.configs, tuple(dict.fromkeys(label for label, _ in values.values()))
    old = configs.axes.get(name, Axis((), ()))
    axis = joined_axis(name, [old, Axis(own, own)])
    codes = np.append(axis.places_of(old), UNUSED)[configs.codes.get(name, [UNUSED] * configs.size)]
    numbers = list(manifest.numbers.get(name, [None] * configs.size))
    for row, (label, number) in values.items():
        codes[row], numbers[row] = axis.labels.index(label), number
    is_crossed = name in like.configs.crossed or like.configs.is_grid
    crossed = (
        tuple({*configs.crossed, name}) if is_crossed and not configs.is_grid else configs.crossed
    )
    return dataclasses.replace(
        manifest,
        configs=dataclasses.replace(configs.with_axis(name, axis, codes), crossed=crossed),
        numbers=manifest.numbers | {name: numbers},
    )


def _with_axis(
    name: str, optimizer: Any, lacking: Manifest, having: Manifest, plan: Plan
) -> Manifest | None:
    """`lacking` with the value that an optimizer's rows had on the axis, if that can be told."""
    # The task's axes are those of replaced rows too.
    is_for_all = optimizer is ALL
    rows = range(lacking.configs.size) if is_for_all else current_rows(lacking, optimizer).tolist()
    if name == "steps":
        lengths = {row: (lacking.lengths[row], lacking.lengths[row]) for row in rows}
        return _filled(lacking, name, dict(lengths), having)
    values = _matching_values(name, optimizer, lacking, having)
    if len(values) != 1 and (axis := default_of(name, optimizer, plan)):
        default = axis.labels[0], number_in(axis.values[0])
        values = {default} & values if values else {default}
    if len(values) != 1:
        return None
    return _filled(lacking, name, dict.fromkeys(rows, *values), having)


def aligned(
    stored: Manifest, new: Manifest, plan: Plan
) -> tuple[Manifest, Manifest, dict[Any, str]]:
    """Both with the same axes; and by optimizer, or under `ALL`, why that could not be done."""
    pair, failures = [stored, new], {}
    for name in dict.fromkeys(["optimizer", *stored.configs.axes, *new.configs.axes]):
        is_for_all = name in ("optimizer", "steps") or taken_by(plan.tasks.make_task, [name])
        has_optimizers = all("optimizer" in each.configs.axes for each in pair)
        optimizers = pair[1].configs.axes["optimizer"].labels if has_optimizers else [ALL]
        for optimizer in [ALL] if is_for_all else optimizers:
            has = [_has(each, optimizer, name) for each in pair]
            if has[0] == has[1] or not len(current_rows(pair[0], optimizer)):
                continue
            lacking = has.index(False)
            if filled := _with_axis(name, optimizer, pair[lacking], pair[1 - lacking], plan):
                pair[lacking] = filled
            else:
                failures[optimizer] = (
                    f"the axis {name!r} is {('new', 'gone')[lacking]}, and no one value of it "
                    "gives the runs without it"
                )
    return pair[0], pair[1], failures
