"""A sweep's records as labelled arrays and tables."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from optgrad.sweeps.configs import UNUSED, Configs
from optgrad.sweeps.ranking import ranked
from optgrad.sweeps.records import Records

# A spreadsheet runs a cell that begins with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _column(configs: Configs, name: str, rows: NDArray[np.intp]) -> NDArray[Any]:
    """The rows' labels on an axis, and NaN where a row does not take it."""
    axis, codes = configs.axes[name], configs.codes[name][rows]
    if (codes != UNUSED).all():
        return axis.coordinate[codes]
    labels = np.array([*axis.labels, np.nan], float if axis.is_ordered else object)
    return labels[codes]


def _placement(configs: Configs) -> tuple[NDArray[np.intp], tuple[str, ...], dict[str, Any]]:
    """The row behind each cell of the labelled array (−1 for none), its dimensions and labels."""
    dims = tuple(configs.axes) if configs.is_grid else tuple(configs.axes.keys() & {"optimizer"})
    coords: dict[str, Any] = {name: configs.axes[name].coordinate for name in dims}
    parts = configs.by_optimizer(np.arange(configs.size))
    trials = [] if configs.is_grid else [max(map(len, parts))]
    cells = np.full([*map(len, coords.values()), *trials], -1)
    for rows in parts:
        index = [configs.codes[name][rows] for name in dims] + [np.arange(len(rows))] * len(trials)
        used = [place for place, codes in enumerate(index) if codes[0] != UNUSED]
        # A row is repeated along the axes that its optimizer does not take.
        view = np.moveaxis(cells, used, range(len(used)))
        view[tuple(index[place] for place in used)] = (
            rows.reshape(-1, *[1] * (cells.ndim - len(used))) if used else rows[0]
        )
    if not configs.is_grid:
        dims, coords["trial"] = (*dims, "trial"), np.arange(trials[0])
        for name in (name for name in configs.axes if name != "optimizer"):
            labels = pd.Series(_column(configs, name, np.arange(configs.size)))
            coords[name] = dims, labels.reindex(cells.ravel()).to_numpy().reshape(cells.shape)
    return cells, dims, coords


def labelled(records: Records, variables: dict[str, tuple[tuple[str, ...], Any]]) -> xr.Dataset:
    """Spread arrays with a row for each configuration over the sweep's axes."""
    cells, dims, coords = _placement(records.configs)
    is_in_order = np.array_equal(cells.ravel(), np.arange(records.configs.size))

    def spread(values: NDArray[Any]) -> NDArray[Any]:
        if is_in_order:
            return values.reshape(*cells.shape, *values.shape[1:]).copy()
        dense = values[cells]
        dense[cells < 0] = False if values.dtype == bool else np.nan
        return dense

    inner = {"seed": np.arange(records.seeds), "step": records.steps}
    if any("update" in each for each, _ in variables.values()):
        inner["update"] = np.arange(records.steps[-1])
    data = {name: ((*dims, *each), spread(values)) for name, (each, values) in variables.items()}
    return xr.Dataset(data, coords | inner)


def _marks(records: Records) -> dict[str, NDArray[Any]]:
    return {
        "diverged": records.diverged,
        "diverged_at": np.where(records.diverged, records.diverged_at, np.nan),
        "pruned": np.broadcast_to(records.pruned[:, None], records.reached.shape),
        "finished": records.finished,
    }


def dataset(records: Records) -> xr.Dataset:
    """Every metric, probe and mark."""
    kinds = {
        ("seed", "step"): records.metrics,
        ("seed", "update"): records.probes,
        ("seed",): _marks(records),
    }
    return labelled(records, {k: (d, v) for d, named in kinds.items() for k, v in named.items()})


def tidy(records: Records) -> pd.DataFrame:
    """A row for each configuration, seed and recorded step."""
    shape = records.configs.size, records.seeds, len(records.steps)
    within = np.broadcast_to((records.steps <= records.lengths[:, None])[:, None], shape)
    rows, seeds, slots = np.nonzero(within)
    columns = {name: _column(records.configs, name, rows) for name in records.configs.axes}
    columns |= {"seed": seeds, "step": records.steps[slots]}
    columns |= {name: values[within] for name, values in records.metrics.items()}
    return pd.DataFrame(columns | {k: v[rows, seeds] for k, v in _marks(records).items()})


def summary(records: Records, metric: str, sign: int) -> pd.DataFrame:
    """A row for each configuration, the best first, with its final means over seeds."""
    every = np.arange(records.configs.size)
    order = ranked(sign * records.final(metric), every)
    rows = np.concatenate([order, np.setdiff1d(every, order)])
    columns = {name: _column(records.configs, name, rows) for name in records.configs.axes}
    with np.errstate(invalid="ignore"):
        for name in records.metrics:
            columns[name] = records.final(name)[rows].mean(axis=1)
            if name == metric and records.seeds > 1:
                columns[f"{name}_spread"] = records.final(name)[rows].std(axis=1, ddof=1)
    columns["diverged"] = records.diverged[rows].sum(axis=1)
    if records.pruned.any():
        columns["pruned"] = records.pruned[rows]
    return pd.DataFrame(columns)


def as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with an apostrophe before any text that a spreadsheet would take for a formula."""

    def quoted(value: Any) -> Any:
        is_risky = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
        return f"'{value}" if is_risky else value

    texts = frame.select_dtypes(exclude=["number", "bool"])
    return frame.assign(**{name: texts[name].map(quoted) for name in texts}).rename(columns=quoted)
