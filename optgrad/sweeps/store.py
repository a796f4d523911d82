"""A sweep on disk, which survives a kill at any moment. The format is in docs/stores.md.

Files appear whole or not at all. Results are only ever added, and a snapshot is removed only
once every run in it has been saved at a later step.
"""

import contextlib
import dataclasses
import json
import os
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

import filelock
import numpy as np

from optgrad.sweeps.manifest import FORMAT_VERSION, Manifest, StoreError, checksum
from optgrad.sweeps.plan import Plan
from optgrad.sweeps.records import Records, Report
from optgrad.sweeps.serialization import read_reports, write_reports

# Nothing can be read without the manifest, so there are two.
_MANIFESTS = ("sweep.json", "sweep.copy.json")
# Finished runs are saved once they have waited 1% of the time so far, within these bounds.
_FLUSH_SECONDS = (1.0, 60.0)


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


def _report_damage(path: Path, error: Exception) -> None:
    warnings.warn(f"{path} is damaged and was skipped: {error!r}", stacklevel=2)


def _read_manifest(directory: Path) -> Manifest | None:
    paths = [directory / name for name in _MANIFESTS if (directory / name).exists()]
    found = []
    for path in paths:
        try:
            document = json.loads(path.read_bytes())
            version = document["format_version"]
            if version == FORMAT_VERSION:
                if document["checksum"] != checksum(document["sweep"]):
                    raise ValueError("its checksum is wrong")
                found.append(Manifest.from_json(document["sweep"]))
        except (ValueError, KeyError, TypeError) as error:
            _report_damage(path, error)
            continue
        if version != FORMAT_VERSION:
            raise StoreError(
                f"{path} has format version {version}, and this optgrad reads {FORMAT_VERSION}. "
                "Upgrade optgrad."
            )
    if not found and (paths or any(_report_files(directory))):
        raise StoreError(f"{directory / _MANIFESTS[0]} and its copy are damaged or missing.")
    return found[0] if found else None


def _report_files(directory: Path) -> list[Path]:
    return [*sorted(directory.glob("results-*.npz")), *sorted(directory.glob("snapshot-*.npz"))]


def _read_files(directory: Path) -> Iterator[tuple[Path, Report]]:
    for path in _report_files(directory):
        try:
            with path.open("rb") as file:
                reports = read_reports(file)
        except FileNotFoundError:
            continue  # A running sweep has just replaced this snapshot.
        except Exception as error:  # Damaged bytes fail in many ways, in zipfile and in NumPy.
            _report_damage(path, error)
            continue
        yield from ((path, report) for report in reports)


def read(directory: Path) -> tuple[Records, dict[str, str]]:
    """All that a store holds, finished or not, and the environment that it was made in."""
    manifest = _read_manifest(directory)
    if manifest is None:
        raise FileNotFoundError(f"{directory} holds no stored sweep: it has no {_MANIFESTS[0]}.")
    records = manifest.blank_records()
    for _, report in _read_files(directory):
        # A running sweep may have added cells since the manifest was read.
        known = (report.rows < manifest.configs.size) & (report.seeds < manifest.seeds)
        records.add(dataclasses.replace(report, state=[]).take(known))
    cut_at = np.array(manifest.cut_at)
    records.cut(cut_at > 0, cut_at)
    return records, manifest.environment


class Store:
    """The one writer of a store. As a context manager it saves what is pending, and unlocks."""

    def __init__(self, directory: Path, plan: Plan, records: Records) -> None:
        self._directory, self._plan, self._records = directory, plan, records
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
        """Lock the store, check that it holds this sweep, and return what it has of the plan."""
        self._directory.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise StoreError(f"Another sweep is writing to {self._directory}.") from None
        self._manifest = Manifest.of(self._plan, self._records)
        self._rows = np.arange(self._plan.configs.size)
        if stored := _read_manifest(self._directory):
            try:
                self._manifest, self._rows = stored.extended(self._manifest, self._plan)
            except StoreError as error:
                raise StoreError(
                    f"{self._directory} holds a different sweep: {error} Use another directory."
                ) from None
        for unfinished in self._directory.glob("*-*.npz.partial"):
            unfinished.unlink()
        self._write_manifest()
        self._saved = np.zeros((self._manifest.configs.size, self._manifest.seeds), np.int64)
        ours = np.full(self._manifest.configs.size, -1)
        ours[self._rows] = np.arange(len(self._rows))
        reports = []
        for path, report in _read_files(self._directory):
            self._note_saved(path, report)
            report = dataclasses.replace(report, rows=ours[report.rows])
            reports.append(report.take((report.rows >= 0) & (report.seeds < self._records.seeds)))
        return reports

    def _write_manifest(self) -> None:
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
            write_reports(file, reports)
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
            is_result = report.step in self._plan.settings.stops(length)
            report = dataclasses.replace(report, rows=self._rows[report.rows])
            if is_result:
                self._pending.append(dataclasses.replace(report, state=[]))
            else:
                self._write("snapshot", [report])
        now = time.monotonic()
        if now - self._flushed > np.clip((now - self._opened) / 100, *_FLUSH_SECONDS):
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
