"""Which checkpoints a sweep keeps, in memory and in its store."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.analysis.ranking import choose_metric, ranked
from optgrad.sweeps.execution.retraining import trained_again
from optgrad.sweeps.planning.group import Group
from optgrad.sweeps.planning.plan import Plan, blank_records, by_row, in_units
from optgrad.sweeps.planning.replanning import with_seeds
from optgrad.sweeps.records.checkpoints import Cell, cells_of
from optgrad.sweeps.records.files import Files, curve_files, weight_files
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.records.report import NEVER, Kind, Report
from optgrad.sweeps.records.store import Store
from optgrad.sweeps.spec.settings import Keep

# Checkpoints are kept in memory up to this total. Past it, a run is trained again when needed.
_KEPT_BYTES = 2**28
# By default a store takes no more than this for the winners of one call.
_WINNERS_BYTES = 2**32
_ASKED_FOR = {Keep.WEIGHTS: frozenset({Kind.LAST, Kind.BEST}), Keep.STATES: frozenset(Kind)}


def _size(kind: Kind, group: Group) -> int:
    if kind is Kind.BEST and not group.settings.eval_every:
        return 0
    return group.run.state_bytes if kind is Kind.STATE else group.run.model_bytes


@dataclasses.dataclass
class Keeping:
    """Passes reports on to the records and to the store, each with the checkpoints that it keeps.

    Attributes:
        store: In the process that writes it, once it is open.
    """

    plan: Plan
    records: Records
    keep: Keep
    has_store: bool
    store: Store | None = None

    def __post_init__(self) -> None:
        self._stored = self._kinds_to_store() if self.has_store else frozenset()
        self._in_memory: frozenset[Kind] = frozenset()
        self._has_trained = False

    def _fitting(self, limit: int, total: Callable[[NDArray[np.int64]], Any]) -> frozenset[Kind]:
        """The first kinds that fit together. `total` is of one seed, given each row's size."""
        sizes = (np.array(by_row(self.plan, functools.partial(_size, kind))) for kind in Kind)
        needed = itertools.accumulate(total(each) * self.records.seeds for each in sizes)
        return frozenset(kind for kind, size in zip(Kind, needed, strict=True) if size <= limit)

    def _by_optimizer(self) -> list[NDArray[np.intp]]:
        return self.plan.configs.by_optimizer(np.arange(self.plan.configs.size))

    def _kinds_to_store(self) -> frozenset[Kind]:
        if self.keep is not Keep.WINNERS:
            return _ASKED_FOR.get(self.keep, frozenset())
        # An optimizer may have one winner by its last evaluation and another by its best.
        parts, winners = self._by_optimizer(), 2 if self.plan.settings.eval_every else 1
        kinds = self._fitting(
            _WINNERS_BYTES, lambda x: winners * sum(x[rows].max() for rows in parts)
        )
        if not kinds:
            warnings.warn(
                f"The winners' weights could take over {in_units(_WINNERS_BYTES)}, so the store "
                "will have none. Pass keep='weights' to store every run's, or keep='nothing'.",
                stacklevel=2,
            )
        return kinds

    def begin_round(self, alive: NDArray[np.bool_], is_last: bool) -> frozenset[Kind]:
        """The checkpoints that the reports of a round of these rows are to carry."""
        fitting = self._fitting(_KEPT_BYTES, lambda sizes: sizes[alive].sum())
        if not is_last:
            # Only a run that has its state goes on from where it is.
            self._in_memory = fitting if Kind.STATE in fitting else frozenset()
            return self._in_memory
        asked = frozenset() if self.has_store else _ASKED_FOR.get(self.keep, frozenset())
        self._in_memory = fitting | asked
        return self._in_memory | self._stored

    def take_in(self, reports: list[Report]) -> None:
        self._has_trained |= bool(reports)
        for report in reports:
            self.records.add(report if report.is_snapshot else report.with_only(self._in_memory))
        if self.store:
            self.store.add([x if x.is_snapshot else x.with_only(self._stored) for x in reports])

    def worth_keeping(self, records: Records | None = None) -> NDArray[np.bool_]:
        """The rows whose checkpoints the store wants: all, or those that win or still may."""
        if self.keep is not Keep.WINNERS:
            return np.ones(self.plan.configs.size, bool)
        is_kept = ~self.records.finished.all(axis=1) & (self.records.cut_at == 0)
        records = records or self.records
        usual, usual_sign = choose_metric(records.metrics, *self.records.outline.tuned_by)
        monitor, sign = choose_metric(records.metrics, records.outline.monitor, None)
        at_best = sign * records.at_best(monitor, sign).final(monitor)
        for scores in (usual_sign * records.final(usual), at_best):
            for rows in self._by_optimizer():
                # Of rows that tie, `og.load` picks the one that the store has had longest.
                as_stored = rows[np.argsort(self.store.files.rows[rows])] if self.store else rows
                is_kept[ranked(scores, as_stored)[:1]] = True
        return np.asarray(is_kept)

    def complete_store(self, had_results: bool) -> None:
        """Leave the store with the checkpoints that it should have, and no others of this call.

        More seeds can make a winner of a configuration whose earlier runs were not kept.
        """
        if not (store := self.store) or not self._stored:
            return
        store.trim_weights()
        plan, records, files = self.plan, self.records, store.files
        seeds = files.manifest.seeds
        is_whole = records.reached.size == files.manifest.replaced_by.count(0) * len(seeds)
        # A call that only reads a part of the store has a winner of no interest to the store.
        if self.keep is Keep.WINNERS and not (self._has_trained or is_whole):
            return
        if len(seeds) > records.seeds and not plan.groups[0].origin:
            # The store's winner is that over all of its seeds.
            plan, files = with_seeds(plan, seeds), dataclasses.replace(files, seeds=seeds)
            records = blank_records(plan)
            for _, report in files.read(curve_files(files.directory)):
                steps = np.intersect1d(report.recorded, records.steps)
                records.add(files.as_seen(report).at_steps(steps))
        elif not had_results:
            return
        is_wanted = self.worth_keeping(records)[:, None] & records.finished & ~records.diverged
        if cells := _lacking(plan, records, files, is_wanted, self._stored):
            for report in trained_again(plan, cells, self._stored):
                files.write("weights", [files.as_stored(report.without_curves())])


def _lacking(
    plan: Plan, records: Records, files: Files, is_wanted: NDArray[np.bool_], kinds: frozenset[Kind]
) -> list[Cell]:
    """The wanted runs for which the store lacks one of these kinds of checkpoint."""
    monitor = choose_metric(records.metrics, records.outline.monitor, None)
    steps = {
        Kind.LAST: records.ends,
        Kind.BEST: records.steps[records.best_slots(*monitor)],
        Kind.STATE: np.broadcast_to(records.lengths[:, None], is_wanted.shape),
    }
    # A branch cannot go back to before its start.
    starts = np.array(by_row(plan, lambda group: group.start.step or NEVER))[:, None]
    lacks = {kind: is_wanted & (steps[kind] > starts) for kind in kinds}
    for _, stored in files.read(weight_files(files.directory), sets_damage_aside=True):
        report = files.as_seen(stored)
        for place, cell in enumerate(cells_of(report)):
            for kind, is_lacking in lacks.items():
                is_lacking[cell] &= (
                    report.checkpoint(place, steps[kind][cell], kind is Kind.STATE) is None
                )
    return [(row, seed) for row, seed in np.argwhere(sum(lacks.values())).tolist()]
