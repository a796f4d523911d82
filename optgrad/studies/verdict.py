"""The benchmark's conclusions."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from optgrad.studies import speedups
from optgrad.studies.measuring import RATE_FACTOR, Outcome, Protocol
from optgrad.sweeps.analysis.statistics import interval_columns, with_interval
from optgrad.sweeps.spec.configs import describe

if TYPE_CHECKING:
    import pandas as pd

_LEVEL, _DIGITS = 0.95, 3
SCALE_WARNING = "These tasks are small, and do not settle what happens at scale."


def _exponentiated(name: str, logarithms: NDArray[np.float64]) -> dict[str, float]:
    return {k: float(np.exp(x)) for k, x in interval_columns(name, logarithms, _LEVEL).items()}


class Verdict:
    """How optimizers fare against tuned AdamW. Print it, or write its `report`.

    A speed-up is the length of run that AdamW needs to end at its own tuned loss, over the length
    that the other needs. It is measured from 1/4 to 8, and beyond counts as that end. Intervals are
    at 95%, by the jackknife over fresh seeds. They do not cover the luck of tuning or of timing.

    Attributes:
        baseline: AdamW's label.
        outcomes: By optimizer and then by task, what was measured, or the error in words.
    """

    def __init__(
        self,
        outcomes: Mapping[str, Mapping[str, Outcome | str]],
        baseline: str,
        protocol: Protocol,
        suite: str,
    ) -> None:
        self.outcomes, self.baseline, self._protocol, self._suite = (
            outcomes,
            baseline,
            protocol,
            suite,
        )

    def _pairs(self, name: str) -> dict[str, tuple[Outcome, Outcome]]:
        """The optimizer's outcome and the baseline's, for each task on which both have one."""
        return {
            task: (ours, theirs)
            for task, ours in self.outcomes[name].items()
            if isinstance(ours, Outcome)
            and isinstance(theirs := self.outcomes[self.baseline][task], Outcome)
        }

    def _logarithms(self, name: str) -> dict[str, NDArray[np.float64]]:
        """By task, pseudo-values of the logarithms of the speed-ups in steps and in seconds."""
        found = {}
        for task, (ours, theirs) in self._pairs(name).items():
            own, usual = (
                speedups.steps_needed(x.losses, theirs.targets).clip(max=speedups.LONGEST * x.steps)
                for x in (ours, theirs)
            )
            in_steps = speedups.pseudo_values(np.log(usual / own))
            of_a_step = np.log(theirs.seconds_per_step / ours.seconds_per_step)
            found[task] = np.array([in_steps, in_steps + of_a_step])
        return found

    def _caveats(self, name: str, task: str) -> list[str]:
        """What undermines an optimizer's speed-up on a task."""
        ours, theirs = self.outcomes[name][task], self.outcomes[self.baseline][task]
        if isinstance(theirs, str):
            return ["not measured, since AdamW failed"]
        if isinstance(ours, str):
            return ["failed"]
        needed, usual = (speedups.steps_needed(x.losses, theirs.targets)[0] for x in (ours, theirs))
        notes = {
            f"tuned to the edge of the range of {', '.join(ours.best.on_edge)}": ours.best.on_edge,
            "against an AdamW at the edge of its range": theirs.best.on_edge and ours is not theirs,
            "against an AdamW that does better in a shorter run": round(usual) < theirs.steps,
            f"short of the target after {speedups.LONGEST} times the steps": np.isinf(needed),
            "at the target in the shortest run": needed <= round(speedups.SHORTEST * ours.steps),
            "diverged on a fresh seed": np.isnan(np.concatenate([*ours.losses.values()])).any(),
        }
        return [note for note, holds in notes.items() if holds]

    def _line(self, name: str, task: str, logarithms: NDArray[np.float64]) -> dict[str, Any]:
        ours, _ = self._pairs(name)[task]
        losses = ours.losses[ours.steps]
        settings = {k: x for k, x in ours.best.hyperparams.items() if k != "total_steps"}
        with np.errstate(invalid="ignore", divide="ignore"):
            rise = np.log(ours.off_rate / losses).mean(axis=0)
        return {
            **_exponentiated("speedup_steps", logarithms[0]),
            **_exponentiated("speedup_seconds", logarithms[1]),
            **interval_columns("loss", losses, _LEVEL),
            **_exponentiated("sensitivity", rise),
            "settings": describe(settings),
            "note": "; ".join(self._caveats(name, task)),
        }

    @functools.cached_property
    def by_task(self) -> pd.DataFrame:
        """A row for each task and optimizer, with intervals in `…_low` and `…_high`.

        `sensitivity` is the factor by which the loss rises at 3 times or a third of the tuned rate.
        `note` has any error, and says if a winner is at the edge of its range.
        """
        import pandas as pd

        logarithms, lines = {name: self._logarithms(name) for name in self.outcomes}, []
        for task in self.outcomes[self.baseline]:
            for name, own in logarithms.items():
                error = self.outcomes[name][task]
                line = (
                    self._line(name, task, own[task])
                    if task in own
                    else {"note": f"failed: {error}"}
                )
                lines.append({"task": task, "optimizer": name, **line})
        table = pd.DataFrame(lines)
        return table[[*table.columns.drop("note"), "note"]]

    def ratios(self, unit: str = "seconds") -> pd.DataFrame:
        """By optimizer and task, the "seconds" or "steps" to the target, over the least of any.

        The share of tasks with a ratio up to τ is AlgoPerf's performance profile.
        """
        import pandas as pd

        if unit not in ("seconds", "steps"):
            raise ValueError(f"unit={unit!r} is neither 'seconds' nor 'steps'.")
        times = pd.DataFrame(np.inf, list(self.outcomes), list(self.outcomes[self.baseline]))
        for name in self.outcomes:
            for task, (ours, theirs) in self._pairs(name).items():
                steps = speedups.steps_needed(ours.losses, theirs.targets)[0]
                times.loc[name, task] = steps * (ours.seconds_per_step if unit == "seconds" else 1)
        return pd.DataFrame(
            speedups.ratios_to_fastest(times.to_numpy()), times.index, times.columns
        )

    def _standing(self, name: str) -> dict[str, Any]:
        by_task, own = self._logarithms(name), self.by_task[self.by_task.optimizer == name]
        tasks_by_note = collections.defaultdict(list)
        for task in self.outcomes[name]:
            for note in self._caveats(name, task):
                tasks_by_note[note].append(task)
        line = {"note": "; ".join(f"{k} on {', '.join(x)}" for k, x in tasks_by_note.items())}
        if not by_task:
            return {"verdict": "failed", **line}
        # A failure counts as the least speed-up that is measured.
        failure = np.full((2, self._protocol.seeds), -np.log(speedups.LONGEST))
        failures = [failure] * len(tasks_by_note.get("failed", []))
        in_steps, in_seconds = np.mean([*by_task.values(), *failures], axis=0)
        _, low, high = with_interval(in_steps, _LEVEL)
        return {
            "verdict": "faster" if low > 0 else "slower" if high < 0 else "tie",
            **_exponentiated("speedup_steps", in_steps),
            **_exponentiated("speedup_seconds", in_seconds),
            "sensitivity": own.sensitivity.median(),
            **line,
        }

    @functools.cached_property
    def overall(self) -> pd.DataFrame:
        """A row for each optimizer, the fastest in steps first.

        Speed-ups are geometric means over tasks, in which a failure counts as 1/4. `sensitivity`
        is the median. `verdict` is "faster" or "slower" if the interval in steps leaves out 1,
        and else "tie". `score` is AlgoPerf's, by seconds, and `score_steps` the same by steps.
        """
        import pandas as pd

        table = pd.DataFrame([{"optimizer": x, **self._standing(x)} for x in self.outcomes])
        for column, unit in (("score", "seconds"), ("score_steps", "steps")):
            table[column] = speedups.score(self.ratios(unit).to_numpy())
        table = table[[*table.columns.drop("note"), "note"]]
        if "speedup_steps" in table:
            table = table.sort_values("speedup_steps", ascending=False, kind="stable")
        return table.reset_index(drop=True)

    @property
    def sentences(self) -> list[str]:
        """The verdict on each optimizer but the baseline."""
        words = {"faster": "is faster than", "slower": "is slower than", "tie": "ties with"}

        def sentence(x: Any) -> str:
            if x.verdict == "failed":
                return f"{x.optimizer}: {x.note}."
            return (
                f"{x.optimizer} {words[x.verdict]} tuned AdamW in steps: a speed-up of "
                f"{x.speedup_steps:.2f} (95% interval {x.speedup_steps_low:.2f} to "
                f"{x.speedup_steps_high:.2f}), and of {x.speedup_seconds:.2f} in seconds"
                f"{f'; {x.note}' * bool(x.note)}."
            )

        return [sentence(x) for x in self.overall.itertuples() if x.optimizer != self.baseline]

    def __repr__(self) -> str:
        from optgrad.sweeps.analysis.page import readable

        columns = [
            x
            for x in self.by_task
            if not x.startswith(("sensitivity_", "loss_", "speedup_seconds_"))
        ]
        table = readable(self.by_task[columns], _DIGITS).to_string(index=False)
        return "\n".join([table, "", *self.sentences, SCALE_WARNING])

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file with the verdict, the tables, the figures and the environment."""
        from optgrad.studies import charts
        from optgrad.sweeps.analysis.page import Section, write_page

        budget, seeds = self._protocol
        measured = [
            x for own in self.outcomes.values() for x in own.values() if isinstance(x, Outcome)
        ]
        sections = [
            Section(
                "Overall",
                f"On each task, each optimizer was tuned with {budget} trials of two seeds. Its "
                f"winner was then trained on {seeds} fresh seeds at several lengths, each with a "
                "schedule of that length. A speed-up compares the lengths that end at tuned "
                "AdamW's final loss; one beyond 0.25 or 8 counts as that. Brackets hold 95% "
                f"intervals over seeds. The score is AlgoPerf's. {SCALE_WARNING}",
                [self.overall],
                {
                    "performance profiles": charts.profiles(
                        {x: self.ratios(x) for x in ("seconds", "steps")}
                    )
                },
            ),
            Section(
                "By task",
                f"Sensitivity is the factor by which the loss rises, on average, at {RATE_FACTOR} "
                f"times and at 1/{RATE_FACTOR} of the tuned rate.",
                [self.by_task],
                charts.by_task(self.outcomes, self.baseline),
            ),
        ]
        environment = {"suite": self._suite, **(measured[0].environment if measured else {})}
        sections = [each._replace(digits=_DIGITS) for each in sections]
        write_page(path, "Against tuned AdamW", self.sentences, sections, environment)
