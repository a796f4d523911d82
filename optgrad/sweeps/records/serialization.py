"""Reports as NumPy `.npz` archives, for the store and for sending between hosts.

An archive holds `index`, a JSON list with an entry for each report, and report i's arrays under
names that begin `i/`. Nothing is pickled, and the archive's checksums expose damage.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from optgrad.sweeps.records.report import NEVER, Kind, Report

_ARRAYS = ("rows", "seeds", "recorded", "seconds", "diverged_at", "stopped_at", "best_at", "stamps")


def write_reports(file: IO[bytes], reports: list[Report]) -> None:
    index = []
    arrays: dict[str, Any] = {}
    for i, report in enumerate(reports):
        index.append(
            {
                "step": report.step,
                "is_snapshot": report.is_snapshot,
                "metrics": list(report.metrics),
                "probes": list(report.probes),
                "checkpoints": {kind: len(leaves) for kind, leaves in report.checkpoints.items()},
            }
        )
        arrays |= {f"{i}/{name}": getattr(report, name) for name in _ARRAYS}
        arrays[f"{i}/metrics"] = np.array([*report.metrics.values()])
        for folder, leaves in [("probes", [*report.probes.values()]), *report.checkpoints.items()]:
            for j, leaf in enumerate(leaves):
                # NumPy's format knows no bfloat16 or float8, so their bits are stored.
                is_native = leaf.dtype.type.__module__ == "numpy"
                arrays[f"{i}/{folder}/{j}"] = leaf if is_native else leaf.view(f"u{leaf.itemsize}")
    np.savez(file, index=json.dumps(index), **{k: x for k, x in arrays.items() if x is not None})


def _from_version_1(archive: Any, i: int, entry: dict[str, Any]) -> dict[str, Any]:
    """The fields that version 1 lacks, or holds in another form."""
    never = np.full(len(archive[f"{i}/rows"]), NEVER)
    return {
        "probes": dict(zip(entry["probes"], archive[f"{i}/probes"], strict=True)),
        "seconds": np.full((len(never), len(archive[f"{i}/recorded"])), np.nan, np.float32),
        "stopped_at": never,
        "best_at": never,
    }


def read_reports(
    file: IO[bytes], wants_checkpoints: Callable[[Report], bool] = lambda report: True
) -> list[Report]:
    """The reports in an archive. Checkpoints that are not wanted are listed, but left empty."""

    def leaves(i: int, folder: str, count: int) -> list[Any]:
        return [archive[f"{i}/{folder}/{j}"] for j in range(count)]

    def read(i: int, entry: dict[str, Any]) -> Report:
        fields = {name: archive.get(f"{i}/{name}") for name in _ARRAYS}
        if "checkpoints" in entry:
            probes = leaves(i, "probes", len(entry["probes"]))
            fields["probes"] = dict(zip(entry["probes"], probes, strict=True))
            fields["is_snapshot"] = entry["is_snapshot"]
        else:
            fields |= _from_version_1(archive, i, entry)
        metrics = dict(zip(entry["metrics"], archive[f"{i}/metrics"], strict=True))
        report = Report(step=entry["step"], metrics=metrics, checkpoints={}, **fields)
        is_wanted, counts = wants_checkpoints(report), entry.get("checkpoints", {})
        checkpoints = {Kind(x): leaves(i, x, n) if is_wanted else [] for x, n in counts.items()}
        return dataclasses.replace(report, checkpoints=checkpoints)

    with np.load(file) as archive:
        return [read(i, entry) for i, entry in enumerate(json.loads(archive["index"].item()))]
