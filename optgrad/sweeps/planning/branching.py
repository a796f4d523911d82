"""Give a group what its runs take over from their parents: their past, and their checkpoints."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from optgrad.compiler import NO_TAGS, Tags
from optgrad.sweeps.analysis.ranking import choose_metric
from optgrad.sweeps.planning import mapping
from optgrad.sweeps.planning.describing import blueprint_of
from optgrad.sweeps.planning.fitting import fitting, settings_in_state
from optgrad.sweeps.planning.group import Group, Origin
from optgrad.sweeps.planning.identity import identities, short_digest
from optgrad.sweeps.planning.run import BY_RUN
from optgrad.sweeps.planning.trunk import Trunk
from optgrad.sweeps.records.checkpoints import Cell, Checkpoints, Leaves
from optgrad.sweeps.records.report import HEALTHY, NEVER, Kind, Report
from optgrad.sweeps.spec.configs import describe


def _stopping_rule(settings: Mapping[str, Any]) -> list[Any] | None:
    return (
        [settings[x] for x in ("patience", "eval_every", "monitor")]
        if settings["patience"]
        else None
    )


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
        group = self.group
        self._identities = identities(group, group.source, group.columns, len(group.rows))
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

    def _is_measured_alike(self, metric: str) -> NDArray[np.bool_]:
        """For each run, whether its parent got a metric from the same data by the same code."""
        parts = "data", "loss" if metric.startswith("train_") else "held_out"
        seeds, theirs = len(self.rows) // len(self.group.rows), self.trunk.manifest.identities
        same = [
            np.repeat(self._identities[x], seeds) == np.array(theirs[x])[self.rows] for x in parts
        ]
        return np.asarray(same[0] & same[1])

    def _copy_curves(self, report: Report) -> None:
        records, settings, parents = self._records, self.group.settings, (self.rows, self.seeds)
        past = report.recorded[report.recorded <= report.step]
        _, ours, theirs = np.intersect1d(past, records.steps, return_indices=True)
        for name in report.metrics.keys() & records.metrics.keys():
            values = records.metrics[name][parents][:, theirs]
            report.metrics[name][:, ours] = np.where(
                self._is_measured_alike(name)[:, None], values, np.nan
            )
        report.seconds[:, ours] = records.seconds[parents][:, theirs]
        report.seconds[:, len(past)] = records.seconds[*parents, -1]
        probed = np.arange(0, report.step, settings.probe_every)
        _, ours, theirs = np.intersect1d(probed, records.updates, return_indices=True)
        for name, table in report.probes.items():
            if name in records.probes and records.probes[name].shape[3:] == table.shape[2:]:
                table[:, ours] = records.probes[name][parents][:, theirs]

    def _best_steps(self, report: Report) -> NDArray[np.int64]:
        """The step of each run's best regular evaluation so far."""
        settings = self.group.settings
        name, sign = choose_metric(report.metrics, settings.monitor, None)
        scores = np.where(settings.is_regular(report.recorded), sign * report.metrics[name], np.nan)
        scores = np.fmin(scores, np.inf)
        steps = report.recorded[scores.argmin(axis=1)]
        return np.asarray(np.where(scores.min(axis=1) < np.inf, steps, NEVER))

    def _keep_stopped(self, report: Report, best_at: NDArray[np.int64]) -> None:
        """Stop the runs whose patience ran out in the trunk, at its last step or before."""
        settings, stopped_at = self.group.settings, self._records.stopped_at[self.rows, self.seeds]
        is_alike = self._is_measured_alike(choose_metric(report.metrics, settings.monitor, None)[0])
        is_alike &= _stopping_rule(settings._asdict()) == _stopping_rule(
            self.trunk.manifest.settings
        )
        self._refuse(
            (stopped_at != NEVER) & ~is_alike,
            "was stopped for want of progress, and its optimizer's state is gone. Pass the same "
            "patience, eval_every and monitor to leave it stopped, or fresh_state=True to go on "
            "from its weights.",
        )
        since = np.maximum(best_at, self.group.start.state_since)
        is_due = is_alike & report.is_running & settings.is_out_of_patience(report.step, since)
        report.stopped_at = np.where(is_due & (stopped_at == NEVER), report.step, stopped_at)
        is_stopped = report.stopped_at != NEVER
        if is_stopped.any():
            report.checkpoints[Kind.LAST] = self._required(Kind.LAST, is_stopped)
            is_later = is_stopped[:, None] & (report.recorded > report.stopped_at[:, None])
            tables = [(x, self._records.metrics[name]) for name, x in report.metrics.items()]
            for ours, theirs in [*tables, (report.seconds, self._records.seconds)]:
                np.copyto(ours, theirs[self.rows, self.seeds, -1:], where=is_later)

    def _take_best(self, report: Report, steps: NDArray[np.int64]) -> None:
        """Take over the models of the best evaluations so far, where the trunk has them."""
        wanted = self._steps(steps != NEVER, steps)
        if found := self.trunk.kept(wanted, is_state=False):
            report.best_at = np.where([cell in found for cell in self._cells], steps, NEVER)
            report.checkpoints[Kind.BEST] = self._stacked(found, with_state=False)

    def report(self, members: NDArray[np.intp], seeds: NDArray[np.intp], dtype: Any) -> Report:
        """The runs' report at the step that they start from."""
        parents, is_fresh = (self.rows, self.seeds), self.group.settings.fresh_state
        for place in {self.trunk.manifest.blueprint_of[row] for row in self.rows}:
            self._fitting(place, not is_fresh)
        self._refuse(~self._records.finished[parents], "was pruned or is unfinished. Leave it out.")
        report = self.group.blank_report(members, seeds, dtype)
        report.diverged_at = self._records.diverged_at[parents]
        self._copy_curves(report)
        best_at = self._best_steps(report)
        self._take_best(report, best_at)
        if is_fresh:
            report.checkpoints[Kind.LAST] = self._required(Kind.LAST, report.is_running)
        else:
            self._keep_stopped(report, best_at)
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
    first, own = mapping.first_tags(run, [BY_RUN] * len(run.init_model.outputs)), []
    if not group.settings.fresh_state:
        tags = [_varies_by(leaf[report.is_running]) for leaf in report.checkpoints[Kind.STATE]]
        fresh, first, own = first, jax.tree.structure(first).unflatten(tags), settings_in_state(run)
        for place in own:
            first.optimizer[place] = fresh.optimizer[place]
    of_jax = {name: value for name, value in manifest.settings.items() if name.startswith("jax")}
    shared = [of_jax, _stopping_rule(manifest.settings)]
    digests = [short_digest([manifest.identity(row), shared]) for row in parents[group.rows]]
    run = dataclasses.replace(run, varies=mapping.carry_tags(run, first))
    return dataclasses.replace(group, run=run, origin=Origin(report, digests, own))
