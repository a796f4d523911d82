"""A sweep's winners, trained again on seeds that had no part in choosing them."""

import dataclasses
import functools

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.execution.retraining import trained_again
from optgrad.sweeps.planning.plan import Plan
from optgrad.sweeps.planning.replanning import with_seeds
from optgrad.sweeps.records.checkpoints import Checkpoints
from optgrad.sweeps.records.files import Files, places_among
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.records.report import Report

MAX_FRESH_SEEDS = 1000
# Fresh seeds count up from here, past any that the sweep has.
_FIRST_SEED = 10**9


@dataclasses.dataclass
class FreshRuns:
    """Each run is trained once, and saved if the sweep has a store."""

    checkpoints: Checkpoints
    plan: Plan | None

    @functools.cached_property
    def _seeds(self) -> list[int]:
        used = set(self.checkpoints.records.outline.seeds)
        candidates = range(_FIRST_SEED, _FIRST_SEED + MAX_FRESH_SEEDS + len(used))
        return [seed for seed in candidates if seed not in used][:MAX_FRESH_SEEDS]

    @functools.cached_property
    def _files(self) -> Files | None:
        if not (files := self.checkpoints.files):
            return None
        manifest = dataclasses.replace(files.manifest, seeds=self._seeds)
        return dataclasses.replace(files, manifest=manifest, seeds=self._seeds)

    @functools.cached_property
    def _reports(self) -> list[Report]:
        if not (files := self._files):
            return []
        return [
            files.as_seen(x) for _, x in files.read(sorted(files.directory.glob("fresh-*.npz")))
        ]

    def _so_far(self, rows: NDArray[np.intp], count: int) -> Records:
        """The records of some rows on so many fresh seeds, as far as they have been trained."""
        records = Records(self.checkpoints.records.outline.take(rows, self._seeds[:count]))
        for report in self._reports:
            own = dataclasses.replace(report, rows=places_among(report.rows, rows))
            own = own.take((own.rows >= 0) & (own.seeds < count))
            records.add(own.at_steps(np.intersect1d(own.recorded, records.steps)))
        return records

    def count(self, rows: NDArray[np.intp]) -> int:
        """On how many fresh seeds all of some rows have been trained."""
        most = max((int(report.seeds.max(initial=0)) + 1 for report in self._reports), default=0)
        return int(np.cumprod(self._so_far(rows, most).finished.all(axis=0)).sum())

    def records(self, rows: NDArray[np.intp], count: int) -> Records:
        """The records of some rows on so many fresh seeds."""
        missing = np.argwhere(~self._so_far(rows, count).finished).tolist()
        if not missing:
            return self._so_far(rows, count)
        if not self.plan:
            raise ValueError(
                f"The store has {self.count(rows)} fresh seeds for this, and a loaded result has "
                "no code to train more. Repeat the sweep's call, and ask its result."
            )
        if self.plan.groups[0].origin:
            raise ValueError(
                "A branch has only its trunk's seeds. Sweep its winners as whole runs."
            )
        plan, cells = with_seeds(self.plan, self._seeds[:count]), [(rows[x], y) for x, y in missing]
        reports = [dataclasses.replace(x, probes={}) for x in trained_again(plan, cells, ())]
        self._reports.extend(reports)
        if self._files:
            self._files.write("fresh", list(map(self._files.as_stored, reports)))
        return self._so_far(rows, count)
