"""Find the weights of finished runs: in memory, in a store, or by training them again."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.records.files import MANIFESTS, Files, curve_files, read_manifest, weight_files
from optgrad.sweeps.records.manifest import Manifest
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.records.report import Kind, Report
from optgrad.sweeps.spec.axis import make_axis

# A run's row and column in the records.
Cell: TypeAlias = tuple[int, int]
Leaves: TypeAlias = list[NDArray[Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoints:
    """The records of a sweep, and the places where its runs' checkpoints may be.

    Attributes:
        describe: Gives the manifest of just this sweep, which takes some work.
        train_again: Gives the final reports of some runs, with some kinds of checkpoint in them.
    """

    records: Records
    describe: Callable[[], Manifest]
    files: Files | None = None
    train_again: Callable[[Iterable[Cell], Iterable[Kind]], Iterable[Report]] | None = None

    @functools.cached_property
    def manifest(self) -> Manifest:
        return self.describe()

    def kept(self, steps: dict[Cell, int], is_state: bool) -> dict[Cell, Leaves]:
        """The model or the carry of each run at its step, as far as memory or the store has it."""
        found = {}
        for cell, step in steps.items():
            report, place = self.records.held(*cell)
            if report and (leaves := report.checkpoint(place, step, is_state)):
                found[cell] = leaves
        missing = {cell: step for cell, step in steps.items() if cell not in found}
        if not (files := self.files) or not missing:
            return found

        def has_any(report: Report) -> bool:
            return not missing.keys().isdisjoint(cells_of(files.as_seen(report)))

        for _, stored in files.read(weight_files(files.directory), has_any):
            report = files.as_seen(stored)
            for place, cell in enumerate(cells_of(report)):
                if cell in missing and (
                    leaves := report.checkpoint(place, missing[cell], is_state)
                ):
                    # A copy lets go of the file's other runs.
                    found[cell] = [leaf.copy() for leaf in leaves]
                    del missing[cell]
        return found

    def get(self, steps: dict[Cell, int], kind: Kind) -> dict[Cell, Leaves]:
        """The same, with those trained again that can be."""
        found = self.kept(steps, kind is Kind.STATE)
        missing = steps.keys() - found.keys()
        kinds = [Kind.LAST, kind] if kind is Kind.BEST else [kind]
        for report in self.train_again(missing, kinds) if missing and self.train_again else []:
            for place, cell in enumerate(cells_of(report)):
                leaves = report.checkpoint(place, steps[cell], kind is Kind.STATE)
                # Rounding may move the best evaluation to another step, that was all but as good.
                if not leaves and kind is Kind.BEST and report.best_at[place] >= 0:
                    leaves = report.checkpoint(place, report.best_at[place], is_state=False)
                found |= {cell: leaves} if leaves else {}
        return found


class HasCheckpoints:
    """The part of `Result` that another sweep starts from."""

    _checkpoints: Checkpoints


def cells_of(report: Report) -> list[Cell]:
    return list(zip(report.rows.tolist(), report.seeds.tolist(), strict=True))


def _with_edits_named(manifest: Manifest) -> Manifest:
    """The manifest, with a label of its own for each earlier form of an optimizer."""
    configs = manifest.configs
    if not any(manifest.replaced_by):
        return manifest
    own = (configs.axes["optimizer"].labels[code] for code in configs.codes["optimizer"])
    labels = [
        f"{label} (before edit {edit})" if edit else label
        for label, edit in zip(own, manifest.replaced_by, strict=True)
    ]
    axis = make_axis("optimizer", list(dict.fromkeys(labels)))
    codes = np.array(list(map(axis.labels.index, labels)))
    return dataclasses.replace(manifest, configs=configs.with_axis("optimizer", axis, codes))


def read(directory: Path, with_replaced: bool = False) -> Checkpoints:
    """What a store holds, finished or not."""
    # A running sweep writes its manifest before its results, so it is read after they are listed.
    paths, whole = curve_files(directory), read_manifest(directory)
    if whole is None:
        raise FileNotFoundError(f"{directory} holds no stored sweep: it has no {MANIFESTS[0]}.")
    rows = np.flatnonzero(np.equal(whole.replaced_by, 0) | with_replaced)
    manifest = _with_edits_named(whole).take(rows)
    records, files = (
        Records(manifest.outline),
        Files(directory.absolute(), whole, rows, whole.seeds),
    )
    for _, report in files.read(paths):
        records.add(files.as_seen(report))
    cut_at = np.array(manifest.cut_at)
    records.cut(cut_at > 0, cut_at)
    return Checkpoints(records, lambda: manifest, files)


def checkpoints_of(source: Any) -> Checkpoints:
    """Those of a result, or of a store's directory."""
    if isinstance(source, HasCheckpoints):
        return source._checkpoints
    if isinstance(source, str | os.PathLike):
        return read(Path(source))
    raise TypeError(f"start_from must be a sweep's result or its store, but is {source!r}.")
