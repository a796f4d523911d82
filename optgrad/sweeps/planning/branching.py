"""Give a group what its runs take over from their parents: their past, and their checkpoints."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from optgrad.compiler import NO_TAGS, Tags
from optgrad.sweeps.analysis.ranking import choose_metric
from optgrad.sweeps.planning import mapping
from optgrad.sweeps.planning.describing import blueprint_of
from optgrad.sweeps.planning.fitting import fitting
from optgrad.sweeps.planning.group import Group, Origin
from optgrad.sweeps.planning.identity import identities, short_digest
from optgrad.sweeps.planning.run import BY_RUN
from optgrad.sweeps.planning.trunk import Trunk
from optgrad.sweeps.records.checkpoints import Cell, Checkpoints, Leaves
from optgrad.sweeps.records.report import HEALTHY, NEVER, Kind, Report
from optgrad.sweeps.spec.configs import describe


@dataclasses.dataclass
class _Branching:
    """A group, and the row and the column in the trunk of each of its runs' parents."""

    group: Group
    trunk: Checkpoints
    rows: NDArray[np.intp]
    seeds: NDArray[np.intp]

    def __post_init__(self) -> None:
        self._records, self._blueprint = self.trunk.records, blueprint_of(self.group.source)
        self._cells: list[Cell] = list(zip(self.rows.tolist(), self.seeds.tolist(), strict=True))
        self._fitting = functools.cache(self._fitting_from)

    def _refuse(self, is_at_fault: NDArray[np.bool_], problem: str) -> None:
        for run in np.flatnonzero(is_at_fault)[:1]:
            seed = self._records.outline.seeds[self.seeds[run]]
            labels = self._records.configs.labels(self.rows[run]) | {"seed": seed}
            raise ValueError(f"In start_from, the run with {describe(labels)} {problem}")

    def _fitting_from(self, place: int, with_state: bool) -> Any:
        start, old = self.group.start, self.trunk.manifest.blueprints[place]
        taken = start.step - start.state_since
        return fitting(old, self._blueprint, self.group.run, taken, with_state)

    def _stacked(self, found: dict[Cell, Leaves], with_state: bool) -> Leaves:
        """The parents' checkpoints in the group's own form, with zeros for runs that need none."""
        leaves = self._blueprint.model + (self._blueprint.optimizer if with_state else ())
        stacks = [np.zeros((len(self._cells), *x.shape), x.host_dtype) for x in leaves]
        for run, cell in enumerate(self._cells):
            if cell in found:
                fit = self._fitting(self.trunk.manifest.blueprint_of[cell[0]], with_state)
                for stack, leaf in zip(stacks, fit(found[cell]), strict=True):
                    stack[run] = leaf
        return stacks

    def _steps(self, is_wanted: NDArray[np.bool_], steps: NDArray[Any]) -> dict[Cell, int]:
        return {self._cells[run]: int(steps[run]) for run in np.flatnonzero(is_wanted)}

    def _required(self, kind: Kind, is_wanted: NDArray[np.bool_]) -> Leaves:
        ends = self._steps(is_wanted, self._records.ends[self.rows, self.seeds])
        found = self.trunk.get(ends, kind)
        keep = "states" if kind is Kind.STATE else "weights"
        self._refuse(
            is_wanted & np.array([cell not in found for cell in self._cells]),
            f"is not among those whose {keep} its store has. Repeat that og.sweep call with "
            f"keep={keep!r}, or start from the result that the call returns.",
        )
        return self._stacked(found, kind is Kind.STATE)

    def _is_measured_alike(self) -> NDArray[np.bool_]:
        """For each run, whether its parent was evaluated on the same data by the same code."""
        group, theirs = self.group, self.trunk.manifest.identities
        ours = identities(group, group.source, group.columns, len(group.rows))
        seeds = len(self.rows) // len(group.rows)
        same = [
            np.repeat(ours[x], seeds) == np.array(theirs[x])[self.rows] for x in ("data", "loss")
        ]
        return np.asarray(same[0] & same[1])

    def _copy_curves(self, report: Report, is_alike: NDArray[np.bool_]) -> None:
        records, settings, parents = self._records, self.group.settings, (self.rows, self.seeds)
        past = report.recorded[report.recorded <= report.step]
        _, ours, theirs = np.intersect1d(past, records.steps, return_indices=True)
        for name in report.metrics.keys() & records.metrics.keys():
            values = records.metrics[name][parents][:, theirs]
            report.metrics[name][:, ours] = np.where(is_alike[:, None], values, np.nan)
        report.seconds[:, ours] = records.seconds[parents][:, theirs]
        report.seconds[:, len(past)] = records.seconds[*parents, -1]
        probed = np.arange(0, report.step, settings.probe_every)
        _, ours, theirs = np.intersect1d(probed, records.updates, return_indices=True)
        for name, table in report.probes.items():
            if name in records.probes and records.probes[name].shape[3:] == table.shape[2:]:
                table[:, ours] = records.probes[name][parents][:, theirs]

    def _keep_stopped(self, report: Report, is_alike: NDArray[np.bool_]) -> None:
        """Leave the runs stopped whose patience ran out in the trunk."""
        report.stopped_at = self._records.stopped_at[self.rows, self.seeds]
        is_stopped, settings = report.stopped_at != NEVER, self.group.settings
        self._refuse(
            is_stopped & ~(is_alike & (settings.patience is not None)),
            "was stopped for want of progress, and its optimizer's state is gone. Pass patience= "
            "to leave it stopped, or fresh_state=True to go on from its weights.",
        )
        if is_stopped.any():
            report.checkpoints[Kind.LAST] = self._required(Kind.LAST, is_stopped)
            is_later = is_stopped[:, None] & (report.recorded > report.stopped_at[:, None])
            tables = [(x, self._records.metrics[name]) for name, x in report.metrics.items()]
            for ours, theirs in [*tables, (report.seconds, self._records.seconds)]:
                np.copyto(ours, theirs[self.rows, self.seeds, -1:], where=is_later)

    def _take_best(self, report: Report) -> None:
        """Take over the models of the best evaluations so far, where the trunk has them."""
        name, sign = choose_metric(report.metrics, self.group.settings.monitor, None)
        scores = np.fmin(sign * report.metrics[name], np.inf)
        steps = report.recorded[scores.argmin(axis=1)]
        wanted = self._steps(scores.min(axis=1) < np.inf, steps)
        if found := self.trunk.kept(wanted, is_state=False):
            report.best_at = np.where([cell in found for cell in self._cells], steps, NEVER)
            report.checkpoints[Kind.BEST] = self._stacked(found, with_state=False)

    def report(self, members: NDArray[np.intp], seeds: NDArray[np.intp], dtype: Any) -> Report:
        """The runs' report at the step that they start from."""
        parents, is_fresh = (self.rows, self.seeds), self.group.settings.fresh_state
        for place in {self.trunk.manifest.blueprint_of[row] for row in self.rows}:
            self._fitting(place, not is_fresh)
        self._refuse(~self._records.finished[parents], "was pruned or is unfinished. Leave it out.")
        report, is_alike = self.group.blank_report(members, seeds, dtype), self._is_measured_alike()
        report.diverged_at = self._records.diverged_at[parents]
        self._copy_curves(report, is_alike)
        self._take_best(report)
        if is_fresh:
            report.checkpoints[Kind.LAST] = self._required(Kind.LAST, report.is_running)
        else:
            self._keep_stopped(report, is_alike)
            healthy = np.full(len(members), HEALTHY, np.int32)
            report.checkpoints[Kind.STATE] = [
                *self._required(Kind.STATE, report.is_running),
                healthy,
            ]
        return report


def _varies_by(runs: NDArray[Any]) -> Tags:
    """What a leaf of the first carry varies by. Only for a counter is it worth knowing better."""
    return NO_TAGS if runs.ndim == 1 and (runs == runs[:1]).all() else BY_RUN


def branched(group: Group, trunk: Trunk, parents: NDArray[np.intp], dtype: Any) -> Group:
    """The group with its origin. `parents` has the trunk's row for each of the sweep's."""
    run, columns, manifest = group.run, trunk.columns(group.settings), trunk.checkpoints.manifest
    members, seeds = np.indices((len(group.rows), len(columns))).reshape(2, -1)
    branching = _Branching(group, trunk.checkpoints, parents[group.rows[members]], columns[seeds])
    report = branching.report(members, seeds, dtype)
    if group.settings.fresh_state:
        first = mapping.first_tags(run, [BY_RUN] * len(run.init_model.outputs))
    else:
        tags = [_varies_by(leaf[report.is_running]) for leaf in report.checkpoints[Kind.STATE]]
        first = jax.tree.structure(run.init_optimizer.outputs).unflatten(tags)
    of_all = {k: v for k, v in manifest.settings.items() if k.startswith("jax") or k == "patience"}
    digests = [short_digest([manifest.identity(row), of_all]) for row in parents[group.rows]]
    run = dataclasses.replace(run, varies=mapping.carry_tags(run, first))
    return dataclasses.replace(group, run=run, origin=Origin(report, digests))
