"""What the benchmark does with one optimizer on one task."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from optgrad.compiler import Target
from optgrad.studies import speedups
from optgrad.studies.samplers import Ranges, ThompsonSampler
from optgrad.studies.search import Search, pilot_space, round_size
from optgrad.studies.tuning import search
from optgrad.sweeps.analysis.ranking import Best, metric_name
from optgrad.sweeps.planning import planner
from optgrad.sweeps.planning.plan import Plan, blank_records
from optgrad.sweeps.planning.replanning import replanned, sized_for
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.spec.axis import make_axis
from optgrad.sweeps.spec.settings import Keep
from optgrad.sweeps.spec.space import grid
from optgrad.sweeps.spec.task import Task
from optgrad.sweeps.sweep import carry_out

# Sensitivity is measured at the tuned rate times and over this.
RATE_FACTOR = 3
# The programs are optimized for about so many times the runs of the tuning budget.
_RUNS_PER_BUDGET = 4
# On one seed alone, a rate at the edge of divergence too often wins by luck.
_TUNING_SEEDS = 2


class Protocol(NamedTuple):
    """The tuning budget in whole runs, and the number of fresh seeds."""

    budget: int
    seeds: int


class Contender(NamedTuple):
    """An optimizer as `scheduled` gives it, and what is to be tuned."""

    make: Callable[..., Any]
    ranges: Ranges


@dataclasses.dataclass(frozen=True)
class Outcome:
    """An optimizer's winner on a task, and its runs on fresh seeds.

    Attributes:
        trials: The rate and the final loss of each run of the search.
        steps: The length of those runs.
        losses: Those of the winner, for as many lengths as it took to bracket the target.
        off_rate: Its losses at a rate that is `RATE_FACTOR` times too low, and too high.
    """

    best: Best
    trials: NDArray[np.float64]
    steps: int
    losses: speedups.Losses
    off_rate: NDArray[np.float64]
    seconds_per_step: float
    environment: dict[str, str]

    @property
    def targets(self) -> NDArray[np.float64]:
        """What others must reach if this is the baseline."""
        return speedups.mean_losses(self.losses[self.steps])


def _pilot(task: Task, steps: int, contender: Contender, protocol: Protocol) -> Plan:
    """A plan in which the length is traced, so that its programs serve every run to come."""
    lengths = sorted({max(1, round(steps * x)) for x in (speedups.SHORTEST, 1, speedups.LONGEST)})
    space = pilot_space({**contender.ranges, "total_steps": make_axis("total_steps", lengths)})
    # Alone, a run has one program among configurations and among seeds, and its time is its own.
    width = 1 if Target.default().is_cpu else None
    pilot = planner.plan(
        task, contender.make, space, steps=steps, seeds=_TUNING_SEEDS, chunk_size=width
    )
    return sized_for(pilot, round_size(protocol.budget), _RUNS_PER_BUDGET * protocol.budget)


def measure(
    task: Task,
    steps: int,
    contender: Contender,
    protocol: Protocol,
    baseline: Outcome | None,
    store: Path | None,
) -> Outcome:
    """Tune an optimizer, and find the length at which it reaches the baseline's final loss."""
    pilot, silent = _pilot(task, steps, contender, protocol), tqdm(disable=True)
    ranges = {**contender.ranges, "total_steps": make_axis("total_steps", steps)}
    tuner = Search(ranges, ThompsonSampler(ranges, seed=0), protocol.budget)
    tuned = search(pilot, {None: tuner}, silent, store and store / "tuning")
    best, metric = tuned.best(), metric_name(pilot.metrics, None)

    def trained(length: int, rates: list[float], name: str) -> Records:
        values = {k: [x] for k, x in best.hyperparams.items()} | {
            "lr": rates,
            "total_steps": [length],
        }
        seeds = range(_TUNING_SEEDS, _TUNING_SEEDS + protocol.seeds)
        plan = replanned(pilot, {None: grid(**values)}, steps=length, seeds=seeds)
        records = blank_records(plan)
        carry_out(plan, records, store and store / name, Keep.NOTHING, silent)
        return records

    rate = best.hyperparams["lr"]
    whole = trained(steps, [rate], f"steps-{steps}")
    losses = {steps: whole.final(metric)[0]}
    if not baseline and np.isnan(losses[steps]).any():
        raise ValueError(f"The tuned baseline diverged on a fresh seed: {best}.")
    targets = baseline.targets if baseline else speedups.mean_losses(losses[steps])
    for factor, limit, is_open in (
        (1 / 2, speedups.SHORTEST, np.less_equal),
        (2, speedups.LONGEST, np.greater),
    ):
        length, scale = steps, 1.0
        while scale != limit and is_open(speedups.mean_losses(losses[length]), targets).any():
            scale *= factor
            length = max(1, round(steps * scale))
            losses[length] = trained(length, [rate], f"steps-{length}").final(metric)[0]
    if not baseline and speedups.steps_needed(losses, targets)[0] <= round(
        speedups.SHORTEST * steps
    ):
        raise ValueError("AdamW ends as well in an eighth of the steps. Give the task fewer.")
    off_rate = trained(steps, [rate / RATE_FACTOR, rate * RATE_FACTOR], "rates").final(metric)
    return Outcome(
        best,
        tuned.summary(level=None)[["lr", metric]].to_numpy(float),
        steps,
        losses,
        np.fmin(off_rate, np.inf),
        float(np.fmin.reduce(whole.seconds[0, :, -1])) / steps,
        pilot.environment,
    )
