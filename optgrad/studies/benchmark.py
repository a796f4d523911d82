"""Whether an optimizer beats a well-tuned AdamW, on a fixed suite of small tasks."""

import contextlib
import copy
import functools
import os
import urllib.parse
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import filelock
from tqdm import tqdm

from optgrad.studies.measuring import Contender, Outcome, Protocol, measure
from optgrad.studies.scheduling import OPTIMIZERS, rate_parameter, scheduled
from optgrad.studies.suite import SUITE, VERSION, Problem
from optgrad.studies.tuning import checked_ranges
from optgrad.studies.verdict import Verdict
from optgrad.sweeps.records.manifest import StoreError
from optgrad.sweeps.spec.arguments import keyword_parameters, suggest, taken_by
from optgrad.sweeps.spec.sampling import log_uniform
from optgrad.sweeps.spec.task import Task, whole_number

_FULL, _QUICK = Protocol(budget=16, seeds=6), Protocol(budget=10, seeds=4)
# A quick benchmark's runs are so many times shorter.
_QUICK_DIVISOR = 4
_RATES = log_uniform(1e-5, 10)
_BASELINE = "adamw"


def _known(kind: str, name: str, table: Mapping[str, Any]) -> Any:
    if name not in table:
        raise ValueError(f"There is no {kind} {name!r}. {suggest(str(name), table)}")
    return table[name]


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _contender(name: str, optimizer: Callable[..., Any], given: Any) -> Contender:
    make, rate = scheduled(name, optimizer), rate_parameter(name, optimizer).name
    own = {"lr" if k in (rate, "learning_rate") else k: x for k, x in checked_ranges(given).items()}
    parameters = [x for x in keyword_parameters(make) if x.name != "total_steps"]
    for unknown in own.keys() - taken_by(make, own.keys() - {"total_steps"}):
        known = [each.name for each in parameters]
        raise ValueError(
            f"The optimizer {name} does not take {unknown!r}. {suggest(unknown, known)}"
        )
    if "warmup_steps" in own:
        raise ValueError(
            "Runs differ in length, so warmup_steps cannot be tuned. Take total_steps and a share "
            "of it, and make the schedule yourself."
        )
    ranges = {"lr": _RATES} | own
    for each in parameters:
        if (
            each.default is each.empty
            and each.kind is not each.VAR_KEYWORD
            and each.name not in ranges
        ):
            raise ValueError(f"The optimizer {name} needs {each.name!r}. Give it in ranges=.")
    return Contender(make, ranges)


def _contenders(optimizers: Any, baselines: Iterable[str], ranges: Any) -> dict[str, Contender]:
    """AdamW first, then any other baselines, and then the optimizers that were given."""
    if not isinstance(optimizers, Mapping):
        optimizers = {getattr(optimizers, "__name__", "optimizer"): optimizers}
    given = {str(name): each for name, each in optimizers.items()}
    functions = {
        f"{name} (baseline)" if name in given else name: _known("baseline", name, OPTIMIZERS)
        for name in (_BASELINE, *_listed(baselines))
    } | given
    if not (isinstance(ranges, Mapping) and ranges.keys() & functions.keys()):
        ranges = dict.fromkeys(given, ranges)
    for name in ranges:
        _known("optimizer", name, functions)
    return {name: _contender(name, each, ranges.get(name, {})) for name, each in functions.items()}


def _problems(tasks: Iterable[str] | None, own_tasks: Mapping[str, Any]) -> dict[str, Problem]:
    problems = {
        name: _known("task", name, SUITE) for name in _listed(SUITE if tasks is None else tasks)
    }
    for name, pair in own_tasks.items():
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], Task)):
            raise TypeError(
                f"own_tasks[{name!r}] must be a pair of a Task and its number of steps."
            )
        if name in problems:
            raise ValueError(f"The suite has a task called {name!r} already. Rename yours.")
        problems[str(name)] = Problem(
            functools.partial(copy.copy, pair[0]), whole_number("steps", pair[1])
        )
    if not problems:
        raise ValueError("There are no tasks to run.")
    return problems


def _as_folder(name: str, suffix: object) -> str:
    return f"{urllib.parse.quote(name, safe='')}-{suffix}"


def _measured(
    measure_in: Callable[[Path | None], Outcome], folder: Path | None, name: str, edition: int = 1
) -> Outcome | str:
    """An outcome, or an error in words. An edited optimizer or task gets a store of its own."""
    store = folder and folder / _as_folder(name, edition)
    is_new = not (store and store.exists())
    try:
        return measure_in(store)
    except StoreError:
        if is_new:
            raise
        return _measured(measure_in, folder, name, edition + 1)
    except OSError:
        # A full disk is no fault of the optimizer's.
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]


def benchmark(
    optimizers: Mapping[str, Callable[..., Any]] | Callable[..., Any],
    *,
    ranges: Mapping[str, Any] | None = None,
    baselines: Iterable[str] = (),
    tasks: Iterable[str] | None = None,
    own_tasks: Mapping[str, tuple[Task, int]] | None = None,
    budget: int | None = None,
    quick: bool = False,
    store: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Verdict:
    """Tune optimizers and AdamW at an equal budget on a suite of tasks, and compare their speed.

    An optimizer that fails on a task is reported there, and the rest go on.

    Args:
        optimizers: By name, functions from a learning rate to any Optax transformation. The rate
            is a schedule: a warmup over a tenth of the run, and a cosine. A function that needs
            `total_steps` gets that and a number instead, and makes its own.
        ranges: What to tune, as for `tune`: one dict for all of `optimizers`, or by name a dict for
            each of some optimizers or baselines. The rate's range is by default 1e-5 to 10.
        baselines: The names of further optimizers of ours, such as "muon".
        tasks: Some of the suite: mlp, cnn, language_model, autoencoder, recurrent and pinn.
        own_tasks: By name, further tasks, each with the number of steps to tune it at.
        budget: The updates for each search, in whole trials of two seeds. By default 16.
        quick: Runs a quarter as long, a budget of 10, and 4 fresh seeds in place of 6.
        store: A directory. A later call with it trains only what is new.
        progress: Whether to show a progress bar.
    """
    protocol, suite = _QUICK if quick else _FULL, f"version-{VERSION}{'-quick' * bool(quick)}"
    if budget is not None:
        protocol = protocol._replace(budget=whole_number("budget", budget))
    contenders, problems = (
        _contenders(optimizers, baselines, ranges or {}),
        _problems(tasks, own_tasks or {}),
    )
    baseline, outcomes = next(iter(contenders)), {name: dict[str, Any]() for name in contenders}
    with contextlib.ExitStack() as stack:
        if store is not None:
            Path(store).mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(
                    filelock.FileLock(Path(store, "benchmark.lock"), blocking=False)
                )
            except filelock.Timeout:
                raise StoreError(f"Another benchmark is writing to {store}.") from None
        bar = stack.enter_context(tqdm(total=len(contenders) * len(problems), disable=not progress))
        for task_name, (make_task, steps) in problems.items():
            task, steps = make_task(), max(1, steps // _QUICK_DIVISOR) if quick else steps
            folder = None if store is None else Path(store, suite, _as_folder(task_name, steps))
            for name, contender in contenders.items():
                bar.set_description(f"{name} on {task_name}")
                usual = outcomes[baseline].get(task_name)
                measure_in = functools.partial(measure, task, steps, contender, protocol, usual)
                outcomes[name][task_name] = (
                    "AdamW failed, so there is no target"
                    if isinstance(usual, str)
                    else _measured(measure_in, folder, name)
                )
                bar.update()
    return Verdict(outcomes, baseline, protocol, suite)
