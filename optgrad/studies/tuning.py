"""Tune optimizers at an equal budget."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from optgrad.studies.samplers import OptunaSampler, Ranges, ThompsonSampler
from optgrad.studies.search import Search, pilot_space, round_size
from optgrad.sweeps.analysis.ranking import choose_metric, mean_over_seeds
from optgrad.sweeps.planning import planner
from optgrad.sweeps.planning.plan import Plan, blank_records
from optgrad.sweeps.planning.replanning import replanned, sized_for
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.result import Result
from optgrad.sweeps.spec.arguments import taken_by
from optgrad.sweeps.spec.pruning import Cutoff
from optgrad.sweeps.spec.sampling import checked_range
from optgrad.sweeps.spec.settings import Keep
from optgrad.sweeps.spec.task import Task, whole_number
from optgrad.sweeps.sweep import carry_out, progress_bar

# Thirds of a run must add up to whole ones.
_BUDGET_DIGITS = 9


class OneBar(tqdm):  # type: ignore[misc]
    """A progress bar for many sweeps, none of which can start it again."""

    def reset(self, total: float | None = None) -> None:
        pass

    def set_description(self, desc: str | None = None, refresh: bool = True) -> None:
        pass


def checked_ranges(given: Any) -> Ranges:
    if not isinstance(given, Mapping):
        raise TypeError(
            f"ranges must be a dict such as {{'lr': og.log_uniform(1e-4, 1)}}, but is {given!r}."
        )
    return {name: checked_range(name, each) for name, each in given.items()}


def _by_optimizer(records: Records) -> list[NDArray[np.intp]]:
    return records.configs.by_optimizer(np.arange(records.configs.size))


def _rows_of(earlier: Records, records: Records) -> NDArray[np.intp]:
    """Where an earlier round's rows are now. Each optimizer's new ones follow its old."""
    pairs = zip(_by_optimizer(earlier), _by_optimizer(records), strict=True)
    return np.concatenate([new[: len(old)] for old, new in pairs])


def search(
    pilot: Plan,
    searches: Mapping[Any, Search],
    bar: Any,
    store: str | os.PathLike[str] | None = None,
    keep: Keep = Keep.NOTHING,
    metric: str | None = None,
    maximize: bool | None = None,
) -> Result:
    """Run each optimizer's search to its end. Every round is a sweep of all points so far."""
    name, sign = choose_metric(pilot.metrics, metric, maximize)
    intervals = tuple(x for label, each in searches.items() for x in each.intervals(label))
    result, earlier = None, None
    # Every search must be asked, so this is a list and not a generator.
    while any([each.ask() for each in searches.values()]):  # noqa: C419
        limits = np.concatenate([list(each.limits.values()) for each in searches.values()])
        rule = Cutoff(metric, maximize, list(pilot.settings.seeds), limits)
        plan = replanned(pilot, {label: each.space for label, each in searches.items()}, prune=rule)
        configs = dataclasses.replace(plan.configs, searched=intervals)
        plan = dataclasses.replace(plan, configs=configs)
        records = blank_records(plan)
        if earlier:
            records.take_over(earlier, _rows_of(earlier, records))
        result, earlier = carry_out(plan, records, store, keep, bar), records
        (rung,) = rule.rungs(int(records.steps[-1]))
        early = mean_over_seeds(sign * records.at(name, np.full(configs.size, rung)))
        final = mean_over_seeds(sign * records.final(name))
        spent = records.reached.mean(axis=1) / records.lengths
        for each, rows in zip(searches.values(), _by_optimizer(records), strict=True):
            each.tell(early[rows], final[rows], round(spent[rows].sum(), _BUDGET_DIGITS))
    assert result, "Any budget pays for one round."
    return result


def tune(
    task: Task | Callable[..., Task],
    optimizer: Any,
    ranges: Mapping[Any, Any],
    *,
    steps: int,
    budget: int,
    seed: int = 0,
    seeds: int = 1,
    metric: str | None = None,
    maximize: bool | None = None,
    sampler: Any = None,
    eval_every: int | None = None,
    store: str | os.PathLike[str] | None = None,
    keep: str = "winners",
    progress: bool = True,
) -> Result:
    """Search for the best hyperparameters, in rounds that each learn from those before.

    The first round spreads over the ranges. Later ones go where a Gaussian process expects good
    results, and away from divergence. After a third of its steps, a run is dropped if it is worse
    than every run was then that ended well.

    Args:
        task: A `Task`, or a function from hyperparameters to one.
        optimizer: A function from hyperparameters to an optimizer, or a dict of them.
        ranges: By name, `uniform`, `log_uniform`, a list of choices, or one fixed value. Or a dict
            of such dicts, with one for each optimizer.
        steps: The length of a run.
        budget: Each optimizer spends as many updates as so many whole runs take.
        seed: Fixes the search, and is the seed of all its runs.
        seeds: The runs of each trial, with the seeds from `seed` up. More of them keep a rate that
            is on the edge of divergence from winning by luck, and leave fewer trials.
        metric: What to tune by. By default the validation loss, or else the training loss.
        maximize: Whether higher is better. By default this is read from the metric's name.
        sampler: One of Optuna's, to propose the points. Give it a seed of its own.
        eval_every: As for `sweep`.
        store: A directory to save to. The same call resumes from it.
        keep: As for `sweep`.
        progress: Whether to show a progress bar.

    Examples:
        >>> import optgrad as og
        >>> ranges = {"learning_rate": og.log_uniform(1e-4, 100)}
        >>> parabola = og.Task(lambda key: 1.0, lambda x, batch, key: x**2 / 2)
        >>> best = tune(parabola, og.sgd, ranges, steps=3, budget=32, progress=False).best()
        >>> round(best.hyperparams["learning_rate"])
        1
    """
    seed, seeds = whole_number("seed", seed, 0), whole_number("seeds", seeds)
    trials = whole_number("budget", budget, seeds) // seeds
    optimizers = optimizer if isinstance(optimizer, Mapping) else {None: optimizer}
    is_each = isinstance(ranges, Mapping) and ranges.keys() == optimizers.keys()
    given = {key: checked_ranges(ranges[key] if is_each else ranges) for key in optimizers}
    if "steps" in {name for each in given.values() for name in each}:
        raise ValueError("The budget counts runs of one length, so steps cannot be tuned.")
    spaces = {key: pilot_space(each) for key, each in given.items()}
    # Optimizers that share a space need not each take all of it.
    space = spaces if is_each else next(iter(spaces.values()))
    pilot = planner.plan(
        task, optimizer, space, steps=steps, seeds=range(seed, seed + seeds), eval_every=eval_every
    )
    name, _ = choose_metric(pilot.metrics, metric, maximize)
    if name.startswith("test_"):
        raise ValueError(f"Tuning by {name!r} would tune on the test split.")
    searches = {}
    for (label, function), own in zip(pilot.optimizers.items(), given.values(), strict=True):
        taken = {*taken_by(function, own), *taken_by(pilot.tasks.make_task, own)}
        own = {name: each for name, each in own.items() if name in taken}
        proposer = ThompsonSampler(own, seed) if sampler is None else OptunaSampler(own, sampler)
        searches[label] = Search(own, proposer, trials)
    with progress_bar(progress, OneBar, total=budget * steps * len(searches)) as bar:
        pilot = sized_for(pilot, round_size(trials), budget)
        return search(pilot, searches, bar, store, Keep(keep), metric, maximize)
