"""Read and write a store's files. The format is in docs/stores.md."""

import contextlib
import dataclasses
import json
import os
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.records.manifest import FORMAT_VERSION, Manifest, StoreError, checksum
from optgrad.sweeps.records.report import Report
from optgrad.sweeps.records.serialization import read_reports, write_reports

# Nothing can be read without the manifest, so there are two.
MANIFESTS = ("sweep.json", "sweep.copy.json")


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


def curve_files(directory: Path) -> list[Path]:
    return [*sorted(directory.glob("results-*.npz")), *sorted(directory.glob("snapshot-*.npz"))]


def weight_files(directory: Path) -> list[Path]:
    """The latest first."""
    return sorted(directory.glob("weights-*.npz"), reverse=True)


def read_manifest(directory: Path) -> Manifest | None:
    paths = [directory / name for name in MANIFESTS if (directory / name).exists()]
    found = []
    for path in paths:
        try:
            document = json.loads(path.read_bytes())
            version = document["format_version"]
            if version <= FORMAT_VERSION:
                if document["checksum"] != checksum(document["sweep"]):
                    raise ValueError("its checksum is wrong")
                found.append(Manifest.from_json(document["sweep"], version))
        except (ValueError, KeyError, TypeError) as error:
            _warn(path, f"is damaged and was skipped: {error!r}")
            continue
        if version > FORMAT_VERSION:
            raise StoreError(
                f"{path} has format version {version}, and this optgrad reads up to "
                f"{FORMAT_VERSION}. Upgrade optgrad."
            )
    if not found and (paths or any(curve_files(directory))):
        raise StoreError(f"{directory / MANIFESTS[0]} and its copy are damaged or missing.")
    if len({manifest.name for manifest in found}) > 1:
        raise StoreError(
            f"{paths[0]} and {paths[1]} are of different stores. Remove the stray one."
        )
    # Version 1 counts no revisions, but its rows and seeds only ever grow.
    return max(found, key=lambda x: (x.revision, x.configs.size, len(x.seeds)), default=None)


def write_manifest(directory: Path, manifest: Manifest) -> None:
    manifest.revision += 1
    sweep = manifest.to_json()
    document = {"format_version": FORMAT_VERSION, "checksum": checksum(sweep), "sweep": sweep}
    text = json.dumps(document).encode()
    for name in MANIFESTS:
        with replacing(directory / name) as file:
            file.write(text)


@dataclasses.dataclass
class Files:
    """A store's archives, as a sweep sees them that has some of its rows and seeds.

    Attributes:
        rows: For each of the sweep's rows, the store's.
        seeds: For each of its columns, the seed.
    """

    directory: Path
    manifest: Manifest
    rows: NDArray[np.intp]
    seeds: Sequence[int]

    def as_stored(self, report: Report) -> Report:
        rows, seeds = self.rows[report.rows], np.asarray(self.seeds)[report.seeds]
        return dataclasses.replace(report, rows=rows, seeds=seeds)

    def as_seen(self, report: Report) -> Report:
        """The runs of a stored report that the sweep has, by its own rows and columns."""
        rows, seeds = (
            places_among(report.rows, self.rows),
            places_among(report.seeds, np.asarray(self.seeds)),
        )
        report, is_own = dataclasses.replace(report, rows=rows, seeds=seeds), (rows | seeds) >= 0
        return report if is_own.all() else report.take(is_own)

    def write(self, kind: str, reports: list[Report]) -> Path:
        """Put stored reports in a new file."""
        path = self.directory / f"{kind}-{self.manifest.revision:06}-{uuid.uuid4().hex}.npz"
        stamps = self.manifest.stamps
        with replacing(path) as file:
            write_reports(file, [dataclasses.replace(x, stamps=stamps[x.rows]) for x in reports])
        return path

    def _belongs(self, report: Report) -> NDArray[np.bool_]:
        """For each run of a stored report, whether it is one of the manifest's."""
        manifest = self.manifest
        is_known = (report.rows < manifest.configs.size) & np.isin(report.seeds, manifest.seeds)
        rows = np.where(is_known, report.rows, 0)
        if manifest.name is not None:
            is_known &= manifest.stamps[rows] == report.stamps
        has_names = {*report.metrics, *report.probes} <= {*manifest.metrics, *manifest.probes}
        has_steps = np.isin(report.recorded, manifest.steps).all()
        is_as_long = np.asarray(manifest.lengths)[rows] == report.recorded[-1]
        is_stamped_alike = (report.stamps is None) == (manifest.name is None)
        return np.asarray(is_known & is_as_long & (has_names and has_steps and is_stamped_alike))

    def read(
        self,
        paths: list[Path],
        wants_checkpoints: Callable[[Report], bool] = lambda report: False,
        sets_damage_aside: bool = False,
    ) -> Iterator[tuple[Path, Report]]:
        """The stored reports of the manifest's runs. Whatever else is there gets a warning."""
        for path in paths:
            try:
                file = path.open("rb")
            except FileNotFoundError:
                continue  # A running sweep has just replaced it.
            try:
                with file:
                    reports = read_reports(file, wants_checkpoints)
            except Exception as error:  # Damaged bytes fail in many ways, in zipfile and in NumPy.
                _warn(path, f"is damaged and was skipped: {error!r}")
                if sets_damage_aside:
                    path.rename(path.with_name(f"{path.name}.damaged"))
                continue
            own = list(map(self._belongs, reports))
            if not all(map(np.all, own)):
                _warn(path, "has runs of another store, which were left out.")
            for report, runs in zip(reports, own, strict=True):
                if runs.any():
                    yield path, report if runs.all() else report.take(runs)


def places_among(values: NDArray[np.intp], among: NDArray[np.intp]) -> NDArray[np.intp]:
    """Where each value is in an array of distinct numbers, or −1."""
    order = np.argsort(among)
    places = order[np.searchsorted(among, values, sorter=order) % len(among)]
    return np.where(among[places] == values, places, -1)
