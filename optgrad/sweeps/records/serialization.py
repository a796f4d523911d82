"""Reports as NumPy `.npz` archives, for the store and for sending between hosts.

An archive holds `index`, a JSON list with an entry for each report, and report i's arrays under
names that begin `i/`. Nothing is pickled, and the archive's checksums expose damage.
"""

import json
from typing import IO, Any

import numpy as np

from optgrad.sweeps.records.memory import Report

_ARRAYS = ("rows", "seeds", "recorded", "diverged_at")


def write_reports(file: IO[bytes], reports: list[Report]) -> None:
    index = []
    arrays: dict[str, Any] = {}
    for i, report in enumerate(reports):
        names = {"metrics": list(report.metrics), "probes": list(report.probes)}
        index.append({"step": report.step, "leaves": len(report.state), **names})
        arrays |= {f"{i}/{name}": getattr(report, name) for name in _ARRAYS}
        arrays |= {f"{i}/{kind}": np.array([*getattr(report, kind).values()]) for kind in names}
        if report.stamps is not None:
            arrays[f"{i}/stamps"] = report.stamps
        for j, leaf in enumerate(report.state):
            # NumPy's format knows no bfloat16 or float8, so their bits are stored.
            is_native = leaf.dtype.type.__module__ == "numpy"
            arrays[f"{i}/state/{j}"] = leaf if is_native else leaf.view(f"u{leaf.itemsize}")
    np.savez(file, index=json.dumps(index), **arrays)


def read_reports(file: IO[bytes]) -> list[Report]:
    with np.load(file) as archive:
        return [
            Report(
                step=entry["step"],
                metrics=dict(zip(entry["metrics"], archive[f"{i}/metrics"], strict=True)),
                probes=dict(zip(entry["probes"], archive[f"{i}/probes"], strict=True)),
                state=[archive[f"{i}/state/{j}"] for j in range(entry["leaves"])],
                stamps=archive.get(f"{i}/stamps"),
                **{name: archive[f"{i}/{name}"] for name in _ARRAYS},
            )
            for i, entry in enumerate(json.loads(archive["index"].item()))
        ]
