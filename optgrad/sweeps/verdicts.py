"""The part of a result that says which optimizer is better, and how surely."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.analysis import ranking
from optgrad.sweeps.analysis.figures import Figures
from optgrad.sweeps.analysis.statistics import checked_level, compared
from optgrad.sweeps.fresh_runs import MAX_FRESH_SEEDS, FreshRuns
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.spec.task import whole_number

if TYPE_CHECKING:
    import pandas as pd

# A report lists so many of the best configurations.
_LISTED = 20
_SEEDS = 10


class Verdicts(Figures):
    """The part of `Result` that trains its winners again, compares them, and writes the report."""

    _fresh: FreshRuns

    def _chosen_by(
        self, metric: str | None, maximize: bool | None, at: str
    ) -> tuple[Records, str, int]:
        records, name, sign = self._judged(metric, maximize, at)
        if name.startswith("test_"):
            raise ValueError(
                f"Winners by {name!r} would be chosen on the test split. Name the metric without "
                "its split: they are then chosen on validation, and judged on the test."
            )
        return records, name, sign

    def _winning_rows(
        self, metric: str | None, maximize: bool | None, at: str, fixed: Mapping[str, Any]
    ) -> NDArray[np.intp]:
        """Each optimizer's best row if it has one, from the best down."""
        records, name, sign = self._chosen_by(metric, maximize, at)
        scores, parts = sign * records.final(name), records.configs.by_optimizer(self._rows(fixed))
        return ranking.ranked(
            scores, np.concatenate([ranking.ranked(scores, x)[:1] for x in parts])
        )

    def _on_fresh_seeds(
        self, rows: NDArray[np.intp], seeds: int, name: str, sign: int, at: str
    ) -> Records:
        records = self._fresh.records(rows, whole_number("seeds", seeds, 2, MAX_FRESH_SEEDS))
        return records.at_best(name, sign) if at == "best" else records

    def compare(
        self,
        a: Any,
        b: Any,
        metric: str | None = None,
        *,
        seeds: int = _SEEDS,
        level: float = 0.95,
        maximize: bool | None = None,
        at: str = "last",
        **fixed: Any,
    ) -> Any:
        """Train two optimizers' winners on the same fresh seeds, and test their difference.

        A winner owes part of its score to the luck of its seeds, the more so the more trials it
        beat. Fresh seeds have none of that. They are judged on the test split if there is one, and
        are kept in the store, so a loaded result can repeat the comparison.

        Args:
            a: An optimizer's label.
            b: Another, or a list of rivals. The level then holds for all of them together.
            metric: What to choose the winners by, and on the test split to judge them by.
            seeds: How many fresh seeds.
            level: The confidence of the interval, and 1 minus the chance of a false verdict.
            maximize: Whether higher is better. By default this is read from the metric's name.
            at: "last", or "best" for each run's best evaluation on validation.
            **fixed: Values of other axes.

        Returns:
            A `Comparison`, or for a list a dict with one for each rival.
        """
        rivals, level = b if isinstance(b, list) else [b], checked_level(level)
        if not rivals or len({a, *rivals}) <= len(rivals):
            raise ValueError(f"compare needs different optimizers, but got {a!r} and {b!r}.")
        records, name, sign = self._chosen_by(metric, maximize, at)
        scores, rows = sign * records.final(name), []
        for label in (a, *rivals):
            own = self._rows(fixed | {"optimizer": label})
            if not len(order := ranking.ranked(scores, own)):
                reason = ranking.why_unranked(records, own, name)
                raise ValueError(f"{label} has no winner. {reason}")
            rows.append(order[0])
        fresh = self._on_fresh_seeds(np.array(rows), seeds, name, sign, at)
        on_test = f"test_{name.partition('_')[2]}"
        judged_by = on_test if on_test in fresh.metrics else name
        ours, *theirs = fresh.final(judged_by)
        found = {
            rival: compared({a: ours, rival: values}, judged_by, sign, level, len(rivals))
            for rival, values in zip(rivals, theirs, strict=True)
        }
        return found if isinstance(b, list) else found[b]

    def winners(
        self,
        metric: str | None = None,
        *,
        target: float | None = None,
        seeds: int | None = None,
        level: float = 0.95,
        maximize: bool | None = None,
        at: str = "last",
        **fixed: Any,
    ) -> pd.DataFrame:
        """A table of each optimizer's winner, the best first, with a t interval for each figure.

        Args:
            metric: What to choose the winners by.
            target: Adds `steps_to_target`, which is infinite if a seed never gets there.
            seeds: So many fresh seeds, as in `compare`. By default those that chose the winners.
            level: The confidence of the intervals, in the columns that end in `_low` and `_high`.
            maximize: Whether higher is better. By default this is read from the metric's name.
            at: "last", or "best" for each run's best evaluation.
            **fixed: Values of some axes.
        """
        from optgrad.sweeps.analysis import tables

        records, name, sign = self._chosen_by(metric, maximize, at)
        ranking.best_row(records, sign * records.final(name), self._rows(fixed), name)
        rows = self._winning_rows(metric, maximize, at, fixed)
        labels = [records.configs.labels(row).get("optimizer") for row in rows]
        own = [fixed | ({} if label is None else {"optimizer": label}) for label in labels]
        notes = [self.best(metric, maximize=maximize, at=at, **each).caveats for each in own]
        if seeds is not None:
            records, rows = self._on_fresh_seeds(rows, seeds, name, sign, at), np.arange(len(rows))
        if target is not None and not records.outline.eval_every:
            raise ValueError("The steps to a target need evaluations on the way. Pass eval_every=.")
        goal = None if target is None else (name, sign, target)
        table = tables.winners(records, rows, goal, checked_level(level)).assign(note=notes)
        for label in self._without_winner(metric, maximize, at, fixed):
            table.loc[len(table), ["optimizer", "note"]] = label, "no healthy run"
        return table

    def _without_winner(
        self, metric: str | None, maximize: bool | None, at: str, fixed: Mapping[str, Any]
    ) -> list[Any]:
        if "optimizer" not in self.axes:
            return []
        found = self.best_per("optimizer", metric, maximize=maximize, at=at, **fixed)
        return [label for label, best in found.items() if best is None]

    def _sentences(self, rows: NDArray[np.intp], metric: str | None, seeds: int) -> list[str]:
        """The verdict on some winners, from fresh seeds."""
        labels = [self._records.configs.labels(row).get("optimizer") for row in rows]
        if len(labels) > 1:
            return list(
                map(repr, self.compare(labels[0], labels[1:], metric, seeds=seeds).values())
            )
        name, winner = self._metric(metric)[0], self.winners(metric, seeds=seeds).iloc[0]
        mean, low, high = (winner[name + end] for end in ("", "_low", "_high"))
        return [
            f"The best setting is {winner.settings or 'the only one'}: its {name} is {mean:.4g} "
            f"(95% interval {low:.4g} to {high:.4g}), on {seeds} fresh seeds."
        ]

    def report(
        self,
        path: str | os.PathLike[str],
        metric: str | None = None,
        *,
        target: float | None = None,
    ) -> list[str]:
        """Write one HTML file with the verdict, the tables, the figures and the environment.

        The winners are judged on fresh seeds, which are trained now unless `compare` has done so.
        A loaded result that has none, or a branch, says so instead.

        Returns:
            The verdict's sentences.
        """
        from optgrad.sweeps.analysis.page import Section, write_page

        size, best = self._headline(metric)
        rows = self._winning_rows(metric, None, "last", {})
        verdicts, seeds = [best], None
        if len(rows):
            known = self._fresh.count(rows)
            try:
                count = known if known > 1 else _SEEDS
                verdicts, seeds = self._sentences(rows, metric, count), count
            except ValueError as error:
                verdicts = [f"{best} has not been confirmed on fresh seeds. {error}"]
        verdicts += [
            f"{x} has no healthy run." for x in self._without_winner(metric, None, "last", {})
        ]
        which = f"{seeds} fresh seeds" if seeds else "the seeds that chose them, which flatter them"
        winners = [self.winners(metric, target=target, seeds=seeds)] if len(rows) else []
        sections = [
            Section("Winners", f"Means and 95% intervals, over {which}.", winners),
            Section("Figures", f"{size}.", figures=self.figures(metric)),
            Section(
                "The best configurations",
                "Over the sweep's own seeds.",
                [self.summary(metric).head(_LISTED)],
            ),
        ]
        write_page(path, "A sweep", verdicts, sections, self.environment)
        return verdicts
