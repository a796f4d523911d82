"""A sweep on disk, which survives a kill at any moment. The format is in docs/stores.md.

Files appear whole or not at all. Results are only ever added, and a snapshot is removed only
once every run in it has been saved at a later step.
"""

import contextlib
import dataclasses
import io
import json
import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Self

import filelock
import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.records.manifest import FORMAT_VERSION, Manifest, StoreError, checksum
from optgrad.sweeps.records.memory import Records, Report
from optgrad.sweeps.records.serialization import read_reports, write_reports
from optgrad.sweeps.spec.settings import Settings

# Nothing can be read without the manifest, so there are two.
_MANIFESTS = ("sweep.json", "sweep.copy.json")
# Finished runs are saved once they have waited this share of the time so far, within these bounds.
_FLUSH_SHARE, _FLUSH_SECONDS = 0.01, (1.0, 60.0)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is written in full."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _warn(path: Path, problem: str) -> None:
    warnings.warn(f"{path} {problem}", stacklevel=2)


def _read_manifest(directory: Path) -> Manifest | None:
    paths = [directory / name for name in _MANIFESTS if (directory / name).exists()]
    found = []
    for path in paths:
        try:
            document = json.loads(path.read_bytes())
            version = document["format_version"]
            if version <= FORMAT_VERSION:
                if document["checksum"] != checksum(document["sweep"]):
                    raise ValueError("its checksum is wrong")
                found.append(Manifest.from_json(document["sweep"]))
        except (ValueError, KeyError, TypeError) as error:
            _warn(path, f"is damaged and was skipped: {error!r}")
            continue
        if version > FORMAT_VERSION:
            raise StoreError(
                f"{path} has format version {version}, and this optgrad reads up to "
                f"{FORMAT_VERSION}. Upgrade optgrad."
            )
    if not found and (paths or any(_report_files(directory))):
        raise StoreError(f"{directory / _MANIFESTS[0]} and its copy are damaged or missing.")
    if len({manifest.name for manifest in found}) > 1:
        raise StoreError(
            f"{paths[0]} and {paths[1]} are of different stores. Remove the stray one."
        )
    # Version 1 counts no revisions, but its rows and seeds only ever grow.
    return max(found, key=lambda each: (each.revision, each.configs.size, each.seeds), default=None)


def _report_files(directory: Path) -> list[Path]:
    return [*sorted(directory.glob("results-*.npz")), *sorted(directory.glob("snapshot-*.npz"))]


def _belongs(report: Report, manifest: Manifest) -> NDArray[np.bool_]:
    """For each run of a report, whether it is one of the manifest's."""
    is_known = (report.rows < manifest.configs.size) & (report.seeds < manifest.seeds)
    rows = np.where(is_known, report.rows, 0)
    if manifest.name is not None:
        is_known &= manifest.stamps[rows] == report.stamps
    has_names = {*report.metrics, *report.probes} <= {*manifest.metrics, *manifest.probes}
    has_steps = np.isin(report.recorded, manifest.steps).all()
    is_as_long = np.asarray(manifest.lengths)[rows] == report.recorded[-1]
    is_stamped_alike = (report.stamps is None) == (manifest.name is None)
    return is_known & is_as_long & (has_names and has_steps and is_stamped_alike)  # type: ignore[no-any-return]


def _read_files(
    paths: list[Path], manifest: Manifest, sets_damage_aside: bool = False
) -> Iterator[tuple[Path, Report]]:
    """The reports of the manifest's runs. Whatever else the files hold is named in a warning."""
    for path in paths:
        try:
            contents = path.read_bytes()
        except FileNotFoundError:
            continue  # A running sweep has just replaced this snapshot.
        try:
            reports = read_reports(io.BytesIO(contents))
        except Exception as error:  # Damaged bytes fail in many ways, in zipfile and in NumPy.
            _warn(path, f"is damaged and was skipped: {error!r}")
            if sets_damage_aside:
                path.rename(path.with_name(f"{path.name}.damaged"))
            continue
        own = [_belongs(report, manifest) for report in reports]
        if not all(map(np.all, own)):
            _warn(path, "has runs of another store, which were left out.")
        yield from (
            (path, x.take(runs)) for x, runs in zip(reports, own, strict=True) if runs.any()
        )


def read(directory: Path) -> tuple[Records, dict[str, str]]:
    """All that a store holds, finished or not, and the environment that it was made in."""
    # A running sweep writes its manifest before its results, so it is read after they are listed.
    paths, manifest = _report_files(directory), _read_manifest(directory)
    if manifest is None:
        raise FileNotFoundError(f"{directory} holds no stored sweep: it has no {_MANIFESTS[0]}.")
    records = manifest.blank_records()
    for _, report in _read_files(paths, manifest):
        records.add(dataclasses.replace(report, state=[]))
    cut_at = np.array(manifest.cut_at)
    records.cut(cut_at > 0, cut_at)
    return records, manifest.environment


class Store:
    """The one writer of a store. As a context manager it saves what is pending, and unlocks.

    Args:
        admit: From the stored manifest, if there is one, to the manifest with this sweep in it and
            the rows that the sweep has there. It raises a `StoreError` to refuse.
    """

    def __init__(
        self,
        directory: Path,
        records: Records,
        settings: Settings,
        admit: Callable[[Manifest | None], tuple[Manifest, NDArray[np.intp]]],
    ) -> None:
        self._directory, self._records = directory, records
        self._settings, self._admit = settings, admit
        self._lock = filelock.FileLock(directory / "sweep.lock", blocking=False)
        self._pending: list[Report] = []
        self._snapshots: dict[Path, Report] = {}
        self._opened = self._flushed = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._flush()
        finally:
            self._lock.release()

    def open(self) -> list[Report]:
        """Lock the store, check that it holds this sweep, and return what it has of it."""
        self._directory.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise StoreError(f"Another sweep is writing to {self._directory}.") from None
        stored = _read_manifest(self._directory)
        try:
            self._manifest, self._rows = self._admit(stored)
        except StoreError as error:
            raise StoreError(
                f"{self._directory} holds a different sweep: {error} Use another directory."
            ) from None
        for unfinished in self._directory.glob("*-*.npz.partial"):
            unfinished.unlink()
        self._write_manifest()
        # How far each run is saved. Unlike the records, it covers other calls' rows and seeds too.
        self._saved = np.zeros((self._manifest.configs.size, self._manifest.seeds), np.int64)
        ours = np.full(self._manifest.configs.size, -1)
        ours[self._rows] = np.arange(len(self._rows))
        reports = []
        # The damaged files' runs are about to be computed again, so they need be named only once.
        files = _read_files(_report_files(self._directory), self._manifest, sets_damage_aside=True)
        for path, report in files:
            steps = self._records.steps[self._records.steps <= report.recorded[-1]]
            # A shorter group that is new adds a step to evaluate at, which older runs have passed.
            if not np.isin(steps, report.recorded).all():
                continue
            self._note_saved(path, report)
            report = dataclasses.replace(report, rows=ours[report.rows])
            report = report.take((report.rows >= 0) & (report.seeds < self._records.seeds))
            reports.append(report.at_steps(steps))
        return reports

    def _write_manifest(self) -> None:
        self._manifest.revision += 1
        sweep = self._manifest.to_json()
        document = {"format_version": FORMAT_VERSION, "checksum": checksum(sweep), "sweep": sweep}
        text = json.dumps(document).encode()
        for name in _MANIFESTS:
            with replacing(self._directory / name) as file:
                file.write(text)

    def _note_saved(self, path: Path, report: Report) -> None:
        np.maximum.at(self._saved, (report.rows, report.seeds), report.step)
        if report.state:
            self._snapshots[path] = dataclasses.replace(report, metrics={}, probes={}, state=[])

    def _write(self, kind: str, reports: list[Report]) -> None:
        path = self._directory / f"{kind}-{uuid.uuid4().hex}.npz"
        with replacing(path) as file:
            stamps = self._manifest.stamps
            write_reports(file, [dataclasses.replace(x, stamps=stamps[x.rows]) for x in reports])
        for report in reports:
            self._note_saved(path, report)
        for old, snapshot in list(self._snapshots.items()):
            if (self._saved[snapshot.rows, snapshot.seeds] > snapshot.step).all():
                old.unlink(missing_ok=True)
                del self._snapshots[old]

    def _flush(self) -> None:
        pending, self._flushed = self._pending, time.monotonic()
        if pending:
            self._write("results", _joined(pending))
            self._pending = []

    def add(self, reports: list[Report]) -> None:
        """Save snapshots now, and finished runs soon."""
        for report in reports:
            length = int(self._records.lengths[report.rows[0]])
            is_result = report.step in self._settings.stops(length)
            report = dataclasses.replace(report, rows=self._rows[report.rows])
            if is_result:
                self._pending.append(dataclasses.replace(report, state=[]))
            else:
                self._write("snapshot", [report])
        now = time.monotonic()
        if now - self._flushed > np.clip(_FLUSH_SHARE * (now - self._opened), *_FLUSH_SECONDS):
            self._flush()

    def save_cuts(self) -> None:
        cut_at = np.array(self._manifest.cut_at)
        cut_at[self._rows] = self._records.cut_at
        self._manifest.cut_at = cut_at.tolist()
        self._write_manifest()


def _joined(reports: list[Report]) -> list[Report]:
    """Fewer and larger reports, since each array in an archive has a cost of its own."""
    alike: dict[tuple[object, ...], list[Report]] = {}
    for each in reports:
        key = each.step, each.recorded.tobytes(), *each.metrics, *each.probes
        alike.setdefault(key, []).append(each)
    return [Report.joined(parts) for parts in alike.values()]
