"""A sweep on disk, which survives a kill at any moment.

Files appear whole or not at all. Results are only ever added, and a snapshot is removed only once
every run in it has been saved at a later step. A run's weights are saved before its results.
"""

import collections
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import filelock
import jax
import numpy as np
from numpy.typing import NDArray

from optgrad.compiler import size_of
from optgrad.sweeps.records.files import (
    Files,
    curve_files,
    read_manifest,
    write_manifest,
)
from optgrad.sweeps.records.manifest import Manifest, StoreError
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.records.report import Report

# Finished runs are saved once they have waited this share of the time so far, within these bounds.
_FLUSH_SHARE, _FLUSH_SECONDS = 0.01, (1.0, 60.0)
# They are saved sooner if their weights take this much memory.
_PENDING_BYTES = 2**28


class Store:
    """The one writer of a store. As a context manager it saves what is pending, and unlocks.

    Args:
        admit: From the stored manifest, if there is one, to the manifest with this sweep in it and
            the rows that the sweep has there. It raises a `StoreError` to refuse.
        worth_keeping: Says, as the records stand, for which rows checkpoints are to be kept.
    """

    def __init__(
        self,
        directory: Path,
        records: Records,
        admit: Callable[[Manifest | None], tuple[Manifest, NDArray[np.intp]]],
        worth_keeping: Callable[[], NDArray[np.bool_]],
    ) -> None:
        self._directory, self._records = directory.absolute(), records
        self._admit, self._worth_keeping = admit, worth_keeping
        self._lock = filelock.FileLock(directory / "sweep.lock", blocking=False)
        self._pending: list[Report] = []
        self._pending_weights: list[Report] = []
        self._pending_bytes = 0
        self._snapshots: dict[Path, Report] = {}
        # The files of weights that this call has written, with their rows. No others are removed.
        self._weights: dict[Path, NDArray[np.intp]] = {}
        self._opened = self._flushed = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.flush()
        finally:
            self._lock.release()

    def open(self) -> list[Report]:
        """Lock the store, check that it holds this sweep, and return what it has of it."""
        self._directory.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise StoreError(f"Another sweep is writing to {self._directory}.") from None
        stored = read_manifest(self._directory)
        try:
            manifest, rows = self._admit(stored)
        except StoreError as error:
            raise StoreError(
                f"{self._directory} holds a different sweep: {error} Use another directory."
            ) from None
        for unfinished in self._directory.glob("*-*.npz.partial"):
            unfinished.unlink()
        write_manifest(self._directory, manifest)
        self.files = Files(self._directory, manifest, rows, self._records.outline.seeds)
        # How far each run is saved. Unlike the records, it covers other calls' rows and seeds too.
        self._saved = np.zeros((manifest.configs.size, len(manifest.seeds)), np.int64)
        reports = []
        # The damaged files' runs are about to be computed again, so they need be named only once.
        paths = curve_files(self._directory)
        for path, report in self.files.read(paths, lambda _: True, sets_damage_aside=True):
            steps = self._records.steps[self._records.steps <= report.recorded[-1]]
            # A shorter group that is new adds a step to evaluate at, which older runs have passed.
            if np.isin(steps, report.recorded).all():
                self._note_saved(path, report)
                reports.append(self.files.as_seen(report).at_steps(steps))
        return reports

    def _cells(self, report: Report) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        return report.rows, np.searchsorted(self.files.manifest.seeds, report.seeds)

    def _note_saved(self, path: Path, report: Report) -> None:
        np.maximum.at(self._saved, self._cells(report), report.step)
        if report.is_snapshot:
            self._snapshots[path] = report.with_only(()).without_curves()

    def _write(self, kind: str, reports: list[Report]) -> None:
        reports = list(map(self.files.as_stored, reports))
        path = self.files.write(kind, reports)
        for report in reports:
            self._note_saved(path, report)
        for old, snapshot in list(self._snapshots.items()):
            if (self._saved[self._cells(snapshot)] > snapshot.step).all():
                old.unlink(missing_ok=True)
                del self._snapshots[old]

    def _write_weights(self, reports: list[Report], is_kept: NDArray[np.bool_]) -> None:
        kept = [x if is_kept[x.rows].all() else x.take(is_kept[x.rows]) for x in reports]
        if kept := [each for each in kept if len(each.rows)]:
            path = self.files.write("weights", list(map(self.files.as_stored, kept)))
            self._weights[path] = np.concatenate([each.rows for each in kept])

    def flush(self) -> None:
        """Save the finished runs, and remove the weights that they have beaten."""
        self._flushed = time.monotonic()
        if not (self._pending or self._pending_weights):
            return
        is_kept = self._worth_keeping()
        self._write_weights(self._pending_weights, is_kept)
        self._pending_weights, self._pending_bytes = [], 0
        if self._pending:
            self._write("results", _joined(self._pending))
            self._pending = []
        for path in [path for path, rows in self._weights.items() if not is_kept[rows].any()]:
            self._remove_weights(path)

    def _remove_weights(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        del self._weights[path]

    def add(self, reports: list[Report]) -> None:
        """Save snapshots now, and finished runs soon. The records must have the reports already."""
        for report in reports:
            if report.is_snapshot:
                self._write("snapshot", [report])
            else:
                self._pending.append(report.with_only(()))
                self._add_weights(report)
        now = time.monotonic()
        longest_wait = np.clip(_FLUSH_SHARE * (now - self._opened), *_FLUSH_SECONDS)
        if now - self._flushed > longest_wait or self._pending_bytes > _PENDING_BYTES:
            self.flush()

    def _add_weights(self, report: Report) -> None:
        if report.checkpoints and report.step == report.recorded[-1]:
            self._pending_weights.append(report.without_curves())
            self._pending_bytes += size_of(jax.tree.leaves(report.checkpoints))

    def trim_weights(self) -> None:
        """Write the winners again without the beaten runs that share their files."""
        self.flush()
        is_kept = self._worth_keeping()
        for path in [path for path, rows in self._weights.items() if not is_kept[rows].all()]:
            reports = [self.files.as_seen(x) for _, x in self.files.read([path], lambda _: True)]
            self._write_weights(reports, is_kept)
            self._remove_weights(path)

    def save_cuts(self) -> None:
        manifest = self.files.manifest
        cut_at = np.array(manifest.cut_at)
        cut_at[self.files.rows] = self._records.cut_at
        manifest.cut_at = cut_at.tolist()
        write_manifest(self._directory, manifest)


def _joined(reports: list[Report]) -> list[Report]:
    """Fewer and larger reports, since each array in an archive has a cost of its own."""
    alike = collections.defaultdict(list)
    for each in reports:
        alike[each.form].append(each)
    return [first.joined(*others) for first, *others in alike.values()]
