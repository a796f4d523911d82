"""Compare optimizers fairly: at an equal tuning budget, and by the steps to reach a target."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from optgrad.sweeps.analysis.tables import labelled
from optgrad.sweeps.records.memory import Records

_RESAMPLES = 300
# Past this many budgets, they are spaced logarithmically.
_MAX_BUDGETS = 64


def _expected_best(scores: NDArray[Any], outcomes: NDArray[Any], chances: NDArray[Any]) -> Any:
    """The expected outcome of the chosen trial. `chances[k, i]` is that rank i is chosen."""
    return chances @ outcomes[np.argsort(scores, kind="stable")]


def _capped(records: Records, metric: str, sign: int, worst: float | None) -> tuple[Any, float]:
    """Final values that are no worse than `worst`, and that value."""
    outcomes = sign * records.final(metric)
    if worst is None and records.steps[0] == 0:
        worst = float(np.nanmean(records.metrics[metric][..., 0], dtype=float))
    limit = outcomes[np.isfinite(outcomes)].max() if worst is None else sign * worst
    return sign * np.fmin(outcomes, limit), sign * limit


def budget(
    records: Records,
    selected_on: tuple[str, int],
    report: tuple[str, int],
    worst: float | None,
    level: float,
) -> xr.Dataset:
    """The expected result of tuning each optimizer with k trials. See `Result.budget`."""
    configs = records.configs
    parts = configs.by_optimizer(np.arange(configs.size))
    most = min(map(len, parts))
    trials = np.arange(1, most + 1)
    if most > _MAX_BUDGETS:
        trials = np.unique(np.geomspace(1, most, _MAX_BUDGETS).round().astype(int))
    (metric, sign), (outcomes, worst) = selected_on, _capped(records, *report, worst)
    scores = sign * records.final(metric)
    # One diverged seed fails its configuration, also in resamples that do not draw that seed.
    has_failed = np.asarray(np.isnan(scores).any(axis=1))
    scores[has_failed], outcomes[has_failed] = np.nan, worst
    rng, tail, curves = np.random.default_rng(0), (1 - level) / 2, []
    for rows in parts:
        # All k trials rank i or worse with probability (1 − i/n)^k.
        chances = -np.diff(np.linspace(1, 0, len(rows) + 1) ** trials[:, None], axis=1)
        own_scores, own_outcomes, resamples = scores[rows], outcomes[rows], []
        for _ in range(_RESAMPLES):
            drawn = rng.integers(len(rows), size=len(rows))
            weights = rng.multinomial(records.seeds, np.full(records.seeds, 1 / records.seeds))
            means = [(each @ weights / records.seeds)[drawn] for each in (own_scores, own_outcomes)]
            resamples.append(_expected_best(means[0], means[1], chances))
        expected = _expected_best(own_scores.mean(1), own_outcomes.mean(1), chances)
        low, high = np.quantile(resamples, [tail, 1 - tail], axis=0)
        curves.append([expected, low, high, has_failed[rows].mean() ** trials])
    names = "expected", "low", "high", "all_diverged"
    labels = [configs.labels(rows[0]).get("optimizer", "optimizer") for rows in parts]
    return xr.Dataset(
        {
            k: (("optimizer", "trials"), v)
            for k, v in zip(names, np.swapaxes(curves, 0, 1), strict=True)
        },
        {"optimizer": labels, "trials": trials},
        {"selected_on": metric, "reported": report[0], "worst": worst, "level": level},
    )


def steps_to(records: Records, target: float, metric: str, sign: int) -> xr.DataArray:
    """The first recorded step at which each run is at the target. See `Result.steps_to`."""
    first = records.first_steps_at(metric, sign, target)
    return labelled(records, {"steps": (("seed",), first)})["steps"]
