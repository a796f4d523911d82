"""The sweep that `start_from` names, and which of its runs each new run carries on from."""

import collections
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.records.checkpoints import Checkpoints
from optgrad.sweeps.spec.configs import Configs, describe
from optgrad.sweeps.spec.settings import Settings, Start

# `steps` is a branch's own length, so the trunk's axis of that name goes by this one.
_TRUNK_LENGTH = "start_step"


@dataclasses.dataclass(frozen=True)
class Trunk:
    """A finished sweep. A new run's parent is the run with its seed and its values."""

    checkpoints: Checkpoints

    def __post_init__(self) -> None:
        if not self.checkpoints.manifest.blueprints:
            raise ValueError("start_from is a store of format version 1, which has no weights.")

    def _labels(self) -> list[dict[str, Any]]:
        """Each row's labels, as far as a branch chooses by them."""
        configs = self.checkpoints.records.configs
        rows = [configs.labels(row) for row in range(configs.size)]
        # The only optimizer of a trunk is the parent of any other.
        is_alone = len({labels.get("optimizer") for labels in rows}) == 1
        for labels in rows:
            if "steps" in labels:
                # A trunk that is itself a branch may have the name already.
                name = _TRUNK_LENGTH
                label = labels.pop("steps")
                while name in labels:
                    labels[name], label, name = label, labels[name], f"earlier_{name}"
                labels[name] = label
            if is_alone:
                labels.pop("optimizer", None)
        return rows

    def axes(self, optimizers: Iterable[Any]) -> dict[Any, set[str]]:
        """For each of the new sweep's optimizers, the axes that tell its parents apart."""
        axes = collections.defaultdict[Any, set[str]](set)
        for labels in self._labels():
            axes[labels.get("optimizer")].update(labels)
        return {each: axes.get(each) or set().union(*axes.values()) for each in optimizers}

    def parents(self, configs: Configs) -> NDArray[np.intp]:
        """For each new row, the trunk's row that has the same values on the axes of both."""
        rows = self._labels()
        by_axes = collections.defaultdict(list)
        for row, labels in enumerate(rows):
            by_axes[tuple(labels)].append(row)

        @functools.cache
        def index(axes: tuple[str, ...], shared: tuple[str, ...]) -> dict[Any, list[int]]:
            found = collections.defaultdict(list)
            for row in by_axes[axes]:
                found[tuple(rows[row][name] for name in shared)].append(row)
            return found

        def parent(own: dict[str, Any]) -> int:
            found = []
            for axes in by_axes:
                shared = tuple(name for name in axes if name in own)
                found += index(axes, shared).get(tuple(own[name] for name in shared), [])
            if len(found) != 1:
                raise ValueError(_why_no_parent(own, rows, found))
            return found[0]

        return np.array([parent(configs.labels(row)) for row in range(configs.size)])

    def columns(self, settings: Settings) -> NDArray[np.intp]:
        """For each of the new sweep's seeds, the trunk's column."""
        seeds = list(self.checkpoints.records.outline.seeds)
        for seed in (seed for seed in settings.seeds if seed not in seeds):
            raise ValueError(f"start_from has no seed {seed}. Pass seeds= from among {seeds}.")
        return np.array(list(map(seeds.index, settings.seeds)))

    def starts(self, parents: NDArray[np.intp], settings: Settings) -> dict[Start, Any]:
        """The new rows that begin at each point."""
        manifest, rows = self.checkpoints.manifest, collections.defaultdict(list)
        for row, parent in enumerate(parents.tolist()):
            since = manifest.lengths if settings.fresh_state else manifest.state_since
            past = tuple((step, seen) for step, seen in manifest.examples[parent])
            rows[Start(past, since[parent])].append(row)
        return {start: np.array(own) for start, own in rows.items()}


def _why_no_parent(own: dict[str, Any], rows: list[dict[str, Any]], found: list[int]) -> str:
    if not found:
        shared = {name: label for name, label in own.items() if any(name in x for x in rows)}
        return (
            f"start_from has no run with {describe(shared)}. An axis of both sweeps chooses the "
            "run to start from, so rename one that is to change, or leave out its other values."
        )
    first, second = rows[found[0]], rows[found[1]]
    name = next(x for x in (*first, *second) if x not in own and first.get(x) != second.get(x))
    mend = (
        "Pass a dict of optimizers with the keys of those to start from"
        if name == "optimizer"
        else f"Add the axis {name!r} to the space, with the values to start from"
    )
    return f"{len(found)} runs of start_from fit {describe(own) or 'the run'}. {mend}."
