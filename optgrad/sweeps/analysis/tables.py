"""A sweep's records as labelled arrays and tables."""

import math
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from optgrad.sweeps.analysis.ranking import ranked
from optgrad.sweeps.analysis.statistics import interval_columns
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.records.report import NEVER
from optgrad.sweeps.spec.configs import UNUSED, Configs, describe
from optgrad.sweeps.spec.probes import probe_dims

# A spreadsheet runs a cell that begins with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# An array over all axes gives way to a list of configurations if it is both this large and has this
# many cells for each configuration. Below either, the handier layout is worth its memory.
_LARGE_BYTES = 2**27
_CELLS_PER_CONFIGURATION = 10
# `diverged`, `diverged_at`, `pruned` and `finished`, and a cell's place in `_placement`.
_MARK_BYTES = 19


def _index(labels: NDArray[Any]) -> pd.Index:
    """The labels as they are. Left to itself, pandas makes NaN of a None among words."""
    has_none = labels.dtype == object and any(label is None for label in labels)
    return pd.Index(labels, dtype=object if has_none else None)


def _series(labels: NDArray[Any], codes: NDArray[np.intp]) -> pd.Series:
    index = _index(labels)
    return pd.Series(index[codes], dtype=index.dtype)


def _column(configs: Configs, name: str, rows: NDArray[np.intp]) -> pd.Series:
    """The rows' labels on an axis, and NaN where a row does not take it."""
    axis, codes = configs.axes[name], configs.codes[name][rows]
    if (codes != UNUSED).all():
        return _series(axis.coordinate, codes)
    labels = np.array([*axis.labels, np.nan], float if axis.is_ordered else object)
    return _series(labels, codes)


def _columns(configs: Configs, rows: NDArray[np.intp]) -> dict[str, Any]:
    return {name: _column(configs, name, rows) for name in configs.axes}


def _trial_numbers(configs: Configs, rows: NDArray[np.intp], sampled: list[str]) -> Any:
    """For each of one optimizer's rows, the number of its sampled point, in order of appearance."""
    numbers: dict[tuple[int, ...], int] = {}
    points = np.array([configs.codes[name][rows] for name in sampled]).reshape(-1, len(rows))
    return np.array([numbers.setdefault(tuple(point), len(numbers)) for point in points.T.tolist()])


def _placement(configs: Configs) -> tuple[NDArray[np.intp], tuple[str, ...], dict[str, Any]]:
    """The row behind each cell of the labelled array (−1 for none), its dimensions and labels."""
    dims = tuple(x for x in configs.axes if configs.is_grid or x in ("optimizer", *configs.crossed))
    sampled = [name for name in configs.axes if name not in dims]
    coords: dict[str, Any] = {name: configs.axes[name].coordinate for name in dims}
    coords |= {name: _index(labels) for name, labels in coords.items() if labels.dtype == object}
    parts = configs.by_optimizer(np.arange(configs.size))
    indices = [[configs.codes[name][rows] for name in dims] for rows in parts]
    if not configs.is_grid:
        for rows, index in zip(parts, indices, strict=True):
            index.append(_trial_numbers(configs, rows, sampled))
        dims, coords["trial"] = (*dims, "trial"), np.arange(max(x[-1].max() for x in indices) + 1)
    cells = np.full([*map(len, coords.values())], -1)
    for rows, index in zip(parts, indices, strict=True):
        used = [place for place, codes in enumerate(index) if codes[0] != UNUSED]
        # A row is repeated along the axes that its optimizer does not take.
        view = np.moveaxis(cells, used, range(len(used)))
        view[tuple(index[place] for place in used)] = (
            rows.reshape(-1, *[1] * (cells.ndim - len(used))) if used else rows[0]
        )
    # A trial has the same sampled values all along the crossed axes.
    trials = cells.max(tuple(place for place, name in enumerate(dims) if name in configs.crossed))
    for name in sampled:
        labels = _column(configs, name, np.arange(configs.size))
        spread = labels.reindex(trials.ravel()).to_numpy().reshape(trials.shape)
        own_dims = [each for each in dims if each not in configs.crossed]
        # The fast path leaves the labels as they are, and so a None among words.
        coords[name] = xr.Variable(own_dims, spread, fastpath=True)
    return cells, dims, coords


def _is_too_sparse(records: Records) -> bool:
    """Whether an array over all axes would be out of proportion to the runs.

    It goes by all that was recorded, so that every array from one result has the same layout.
    """
    configs = records.configs
    cells = math.prod(len(axis.labels) for axis in configs.axes.values())
    series = [*records.metrics.values(), *records.probes.values()]
    cell_bytes = sum(values[0].nbytes for values in series) + _MARK_BYTES * records.seeds
    is_sparse = cells > _CELLS_PER_CONFIGURATION * configs.size
    return configs.is_grid and is_sparse and cells * cell_bytes > _LARGE_BYTES


def _listing(configs: Configs) -> tuple[NDArray[np.intp], tuple[str, ...], Any]:
    """Like `_placement`, for one dimension that lists the configurations."""
    # pandas, too, has the code −1 for a missing label.
    index = pd.MultiIndex(
        levels=[_index(axis.coordinate) for axis in configs.axes.values()],
        codes=[configs.codes[name] for name in configs.axes],
        names=list(configs.axes),
    )
    # The user may have an axis of this name.
    dimension = "trial" if "configuration" in configs.axes else "configuration"
    coords = xr.Coordinates.from_pandas_multiindex(index, dimension)
    return np.arange(configs.size), (dimension,), coords


def labelled(records: Records, variables: dict[str, tuple[tuple[str, ...], Any]]) -> xr.Dataset:
    """Spread arrays with a row for each configuration over the sweep's axes."""
    cells, dims, coords = (_listing if _is_too_sparse(records) else _placement)(records.configs)
    is_in_order = np.array_equal(cells.ravel(), np.arange(records.configs.size))

    def spread(values: NDArray[Any]) -> NDArray[Any]:
        if is_in_order:
            return values.reshape(cells.shape + values.shape[1:]).copy()
        dense = values[cells]
        dense[cells < 0] = False if values.dtype == bool else np.nan
        return np.asarray(dense)

    inner = {"seed": np.array(records.outline.seeds), "step": records.steps}
    if any("update" in each for each, _ in variables.values()):
        inner["update"] = records.updates
    data = {name: ((*dims, *each), spread(values)) for name, (each, values) in variables.items()}
    return xr.Dataset(data, coords).assign_coords(inner)


def _marks(records: Records) -> dict[str, NDArray[Any]]:
    stopped_at = np.where(records.stopped_at == NEVER, np.nan, records.stopped_at)
    return {
        "diverged": records.diverged,
        "diverged_at": np.where(records.diverged, records.diverged_at, np.nan),
        "pruned": np.broadcast_to(records.pruned[:, None], records.reached.shape),
        "finished": records.finished,
    } | ({"stopped_at": stopped_at} if records.outline.patience else {})


def dataset(records: Records) -> xr.Dataset:
    """Every metric, probe and mark."""
    variables: dict[str, Any] = {k: (("seed", "step"), v) for k, v in records.metrics.items()}
    for name, values in records.probes.items():
        variables[name] = ("seed", "update", *probe_dims(name, values.shape[3:])), values
    return labelled(records, variables | {k: (("seed",), v) for k, v in _marks(records).items()})


def cost(records: Records) -> xr.Dataset:
    """Each run's seconds and examples, and each configuration's bytes of state."""
    rows = range(records.configs.size)
    steps = np.minimum(records.steps, records.ends[..., None])
    state_bytes = records.outline.state_bytes or [np.nan] * len(rows)
    # A run that has diverged takes no more time.
    seconds = np.where(
        records.diverged[..., None], np.fmax.accumulate(records.seconds, 2), records.seconds
    )
    variables = {
        "seconds": (("seed", "step"), seconds),
        "examples": (("seed", "step"), np.array(list(map(records.examples, rows, steps)))),
        "state_bytes": ((), np.array(state_bytes, float)),
    }
    return labelled(records, variables)


def tidy(records: Records) -> pd.DataFrame:
    """A row for each configuration, seed and recorded step."""
    within = records.steps <= records.ends[..., None]
    # A healthy run with no value at a step that it passed was stored before that step was added.
    has_passed = (records.steps <= records.reached[..., None]) & ~records.diverged[..., None]
    within = within & ~(has_passed & np.isnan(records.metrics["train_loss"]))
    rows, seeds, slots = np.nonzero(within)
    columns = _columns(records.configs, rows)
    columns |= {"seed": np.array(records.outline.seeds)[seeds], "step": records.steps[slots]}
    columns |= {name: values[within] for name, values in records.metrics.items()}
    return pd.DataFrame(columns | {k: v[rows, seeds] for k, v in _marks(records).items()})


def summary(records: Records, metric: str, sign: int, level: float | None = None) -> pd.DataFrame:
    """A row for each configuration, the best first, with its final means over seeds."""
    every = np.arange(records.configs.size)
    order = ranked(sign * records.final(metric), every)
    rows = np.concatenate([order, np.setdiff1d(every, order)])
    columns = _columns(records.configs, rows)
    with np.errstate(invalid="ignore", over="ignore"):
        for name in records.metrics:
            columns[name] = records.final(name)[rows].mean(axis=1)
            if name == metric and records.seeds > 1:
                columns[f"{name}_spread"] = records.final(name)[rows].std(axis=1, ddof=1)
    if level and records.seeds > 1:
        for name in records.metrics:
            columns |= interval_columns(name, records.final(name)[rows], level)
    columns["diverged"] = records.diverged[rows].sum(axis=1)
    if records.pruned.any():
        columns["pruned"] = records.pruned[rows]
    return pd.DataFrame(columns)


def winners(
    records: Records, rows: NDArray[np.intp], goal: tuple[str, int, float] | None, level: float
) -> pd.DataFrame:
    """A line for each of some rows, with intervals. `goal` is a metric, its sign and a target."""
    labels = [records.configs.labels(row) for row in rows]
    columns: dict[str, Any] = {
        "optimizer": [each.pop("optimizer", np.nan) for each in labels],
        "settings": list(map(describe, labels)),
    }
    figures = {name: records.final(name) for name in records.metrics}
    figures |= {"steps_to_target": records.first_steps_at(*goal)} if goal else {}
    for name, values in (figures | {"seconds": records.seconds[..., -1]}).items():
        columns |= interval_columns(name, values[rows], level)
    state_bytes = records.outline.state_bytes
    columns["state_bytes"] = [state_bytes[row] if state_bytes else np.nan for row in rows]
    return pd.DataFrame(columns | {"diverged": records.diverged[rows].sum(axis=1)})


def as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with an apostrophe before any text that a spreadsheet would take for a formula."""

    def quoted(value: Any) -> Any:
        # An empty cell means that the optimizer does not take the axis.
        if value is None:
            return "None"
        is_risky = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
        return f"'{value}" if is_risky else value

    texts = frame.select_dtypes(exclude=["number", "bool"])
    return frame.assign(**{name: texts[name].map(quoted) for name in texts}).rename(columns=quoted)
