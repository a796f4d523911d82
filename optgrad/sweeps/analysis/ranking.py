"""Which configuration is best, and how far that can be trusted."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.spec.arguments import suggest
from optgrad.sweeps.spec.configs import UNUSED, describe

_LOWER_IS_BETTER = {"loss", "error", "err", "mse", "rmse", "mae", "nll", "perplexity", "distance"}
_HIGHER_IS_BETTER = {"accuracy", "acc", "auc", "f1", "precision", "recall", "r2", "reward"}


@dataclasses.dataclass(frozen=True, repr=False)
class Best:
    """The winning configuration.

    Attributes:
        hyperparams: Its value on each axis that it takes.
        metric: What was ranked by.
        value: The metric's mean over seeds, after the last update or at each run's best.
        spread: The metric's standard deviation over seeds. NaN with one seed.
        metrics: The mean of every metric, the test split's included.
        on_edge: The axes on which it has the lowest or highest value of those it was chosen from,
            so that a better one may lie outside. A lowest value of 0 does not count, nor does an
            infinite one. After `tune`, also those on which it is within a twentieth of an end.
        next_to_divergence: The axes on which its neighbour among those values diverged.
    """

    hyperparams: Mapping[str, Any]
    metric: str
    value: float
    spread: float
    metrics: Mapping[str, float]
    on_edge: tuple[str, ...]
    next_to_divergence: tuple[str, ...]

    @property
    def caveats(self) -> str:
        """`on_edge` and `next_to_divergence` in words."""
        kinds = {"on the grid's edge": self.on_edge, "next to divergence": self.next_to_divergence}
        return "; ".join(f"{kind} in {', '.join(axes)}" for kind, axes in kinds.items() if axes)

    def __repr__(self) -> str:
        spread = "" if math.isnan(self.spread) else f" ± {self.spread:.2g}"
        parts = describe(self.hyperparams), f"{self.metric} {self.value:.4g}{spread}", self.caveats
        return f"Best({'; '.join(filter(None, parts))})"


def metric_name(known: Collection[str], metric: str | None) -> str:
    """The metric's full name. Without a split, it is validation's, or else training's."""
    metric = metric or "loss"
    for name in (metric, f"val_{metric}", f"train_{metric}"):
        if name in known:
            return name
    raise ValueError(f"There is no metric {metric!r}. {suggest(metric, known)}")


def direction(metric: str) -> int | None:
    """1 if the metric's name says that lower is better, −1 if higher, and None if it does not."""
    words = set(re.split(r"[^a-z0-9]+", metric.lower()))
    return 1 if words & _LOWER_IS_BETTER else -1 if words & _HIGHER_IS_BETTER else None


def choose_metric(
    known: Collection[str], metric: str | None, maximize: bool | None
) -> tuple[str, int]:
    """The metric's full name, and the sign that makes lower better."""
    name = metric_name(known, metric)
    sign = direction(name) if maximize is None else -1 if maximize else 1
    if sign is None:
        raise ValueError(f"Is a higher {name!r} better? Pass maximize=True or maximize=False.")
    return name, sign


def mean_over_seeds(values: NDArray[Any]) -> NDArray[np.float64]:
    """The means along the last axis, which may be of huge or infinite values."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(values.mean(axis=-1))


def ranked(scores: NDArray[np.float64], rows: NDArray[np.intp]) -> NDArray[np.intp]:
    """The rows from the lowest mean score up, without those where any seed's score is NaN."""
    means = mean_over_seeds(scores[rows])
    order = np.argsort(means, kind="stable")[: np.count_nonzero(~np.isnan(means))]
    return np.asarray(rows[order])


def winners(
    records: Records, scores: NDArray[np.float64], rows: NDArray[np.intp], name: str
) -> dict[Any, int | None]:
    """The best of the rows for each value that they have on an axis, or None if none is ranked."""
    configs = records.configs
    configs.check_axis(name)
    order, codes = ranked(scores, rows), configs.codes[name]
    found, first = np.unique(codes[order], return_index=True)
    best = dict(zip(found.tolist(), order[first].tolist(), strict=True))
    present = np.setdiff1d(codes[rows], [UNUSED]).tolist()
    return {configs.axes[name].labels[code]: best.get(code) for code in present}


def best_row(
    records: Records,
    scores: NDArray[np.float64],
    rows: NDArray[np.intp],
    metric: str = "the metric",
) -> int:
    """The row with the lowest mean score, or an error that says why there is none."""
    order = ranked(scores, rows)
    if not len(rows):
        raise ValueError("No configuration of the sweep has these values together.")
    if not len(order):
        raise ValueError(why_unranked(records, rows, metric))
    return int(order[0])


def why_unranked(records: Records, rows: NDArray[np.intp], metric: str) -> str:
    """Why none of the rows has a final mean, and what to do about it."""
    diverged = records.diverged[rows]
    # Each row is put down to the first of these that holds for it.
    causes = [
        (
            (records.diverged_at[rows] == 0).any(axis=1),
            "diverged at step 0, before any update",
            "The first loss or weights are not finite: check init, the data and the loss.",
        ),
        (
            diverged.any(axis=1),
            "diverged" if diverged.all() else "had a seed that diverged",
            "Try lower learning rates.",
        ),
        (
            records.pruned[rows],
            "ended early through pruning",
            "Choose among more configurations, or sweep these without prune.",
        ),
        (
            ~records.finished[rows].all(axis=1),
            "stopped before the last step",
            "Call the sweep again with its store to finish it.",
        ),
        (
            np.ones(len(rows), bool),
            f"ended with a mean of NaN for {metric}, without diverging",
            "Check how that metric is computed, or rank by another.",
        ),
    ]
    unexplained, found = np.ones(len(rows), bool), []
    for holds, what, mend in causes:
        if count := np.count_nonzero(holds & unexplained):
            found.append((count, what, mend))
        unexplained &= ~holds
    mends = " ".join(mend for _, _, mend in found)
    if len(found) == 1:
        subject = "run" if found[0][1] == "diverged" else "configuration"
        return f"Every {subject} {found[0][1]}, so there is no best. {mends}"
    counts = "; ".join(f"{count:,} {what}" for count, what, _ in found)
    return f"There is no best. Of {len(rows):,} configurations, {counts}. {mends}"


def _surroundings(
    records: Records, row: int, rivals: NDArray[np.intp]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The axes on which the row is outermost among its rivals, and where a neighbour diverged."""
    configs, on_edge, next_to_divergence = records.configs, [], []
    labels = configs.labels(row)
    # Neighbours share every other value, except those that were sampled.
    shared = [x for x in labels if configs.is_grid or x in ("optimizer", *configs.crossed)]
    for name in (name for name in labels if configs.axes[name].is_ordered and name != "optimizer"):
        line = rivals[configs.codes[name][rivals] != UNUSED]
        for other in (other for other in shared if other != name):
            line = line[configs.codes[other][line] == configs.codes[other][row]]
        values = configs.axes[name].coordinate[configs.codes[name][line]]
        line, values = line[np.argsort(values)], np.sort(values)
        value = labels[name]
        is_at_an_end = value == values[-1] or value == values[0] != 0
        if interval := configs.searched_interval(row, name):
            is_at_an_end = (
                interval.is_near_an_end(value)
                or value == values[-1]
                or (is_at_an_end and interval.low != 0)
            )
        if values[0] < values[-1] and is_at_an_end and not math.isinf(value):
            on_edge.append(name)
        place = int(np.flatnonzero(line == row)[0])
        if configs.is_grid and records.diverged[line[max(place - 1, 0) : place + 2]].any():
            next_to_divergence.append(name)
    return tuple(on_edge), tuple(next_to_divergence)


def describe_best(records: Records, row: int, metric: str, rivals: NDArray[np.intp]) -> Best:
    """What there is to say about a row that won among `rivals`, which include it."""
    finals = {name: records.final(name)[row] for name in records.metrics}
    with np.errstate(invalid="ignore", over="ignore"):
        means = {name: float(values.mean()) for name, values in finals.items()}
        spread = float(finals[metric].std(ddof=1)) if records.seeds > 1 else math.nan
    hyperparams = records.configs.values(row)
    surroundings = _surroundings(records, row, rivals)
    return Best(hyperparams, metric, means[metric], spread, means, *surroundings)
