"""The commands `optgrad sweep`, `optgrad bench` and `optgrad report`."""

import argparse
import hashlib
import importlib
import inspect
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import optgrad as og
from optgrad.cli.axes import axis_values, kinds_of, range_of
from optgrad.studies.scheduling import OPTIMIZERS, SCHEDULES, scheduled
from optgrad.studies.suite import SUITE
from optgrad.sweeps.analysis.ranking import choose_metric

_TASKS = (
    *("digits", "digits_cnn", "mnist1d", "moons", "polynomial", "language_model", "pinn"),
    *("recurrent", "bowl", "saddle", "rosenbrock"),
)
_DEFAULT_OPTIMIZERS = ["sgd", "rmsprop", "adam", "adamw"]
_DEFAULT_AXES = {"lr": "1e-4:10:16", "weight_decay": "0.001,0.01,0.1,1"}
_OUTPUTS = ("results.csv", "curves.png", "sensitivity.png", "heatmap.png", "budget.png")
_REPORT = "report.html"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="optgrad", description="Tune and compare optimizers.")
    names = f"{', '.join(OPTIMIZERS)}, or module:attribute for a function of learning_rate"
    commands = parser.add_subparsers(required=True, dest="command")
    sweep = commands.add_parser("sweep", help="tune optimizers on a grid, and compare them")
    sweep.set_defaults(run=_sweep)
    sweep.add_argument("--out", type=Path, help="default: a folder for these options in results/")
    sweep.add_argument("--task", default="digits", help=f"{', '.join(_TASKS)}, or module:attribute")
    sweep.add_argument(
        "--optimizers",
        nargs="+",
        default=_DEFAULT_OPTIMIZERS,
        metavar="NAME",
        help=f"{names}. Default: {' '.join(_DEFAULT_OPTIMIZERS)}",
    )
    sweep.add_argument(
        "--axis",
        action="append",
        default=[],
        metavar="NAME=VALUES",
        help="a,b,c or low:high:count (logarithmic) for lr, warmup_steps, or an argument of the "
        f"task or an optimizer. Repeat it for more. Defaults: {_DEFAULT_AXES}",
    )
    sweep.add_argument("--steps", type=int, default=500)
    sweep.add_argument("--seeds", type=int, default=3)
    # Otherwise argparse would take `--seed 42` as short for `--seeds 42`.
    sweep.add_argument("--seed", help=argparse.SUPPRESS)
    sweep.add_argument("--schedule", choices=SCHEDULES, help="after a warmup; by default cosine")
    sweep.add_argument("--eval-every", type=int, help="default: a twentieth of the steps")
    bench = commands.add_parser("bench", help="compare optimizers with tuned AdamW on six tasks")
    bench.set_defaults(run=_bench)
    bench.add_argument("--optimizers", nargs="+", required=True, metavar="NAME", help=names)
    bench.add_argument(
        "--out", type=Path, default=Path("results", "bench"), help="default: %(default)s"
    )
    bench.add_argument("--quick", action="store_true", help="shorter runs, and fewer")
    bench.add_argument(
        "--range",
        action="append",
        default=[],
        metavar="NAME=VALUES",
        help="low:high (logarithmic) or a,b,c for lr or another argument. Repeat it for more",
    )
    bench.add_argument("--tasks", nargs="+", choices=SUITE, metavar="NAME", help=", ".join(SUITE))
    bench.add_argument("--budget", type=int, help="trials for each search")
    report = commands.add_parser("report", help="print a stored sweep's table, and redraw it")
    report.set_defaults(run=lambda x: _report(og.load(x.directory), x.directory, x.metric))
    report.add_argument("directory", type=Path)
    for each in (sweep, report):
        each.add_argument("--metric", help="what to rank by; by default the validation loss")
    for each in (sweep, bench):
        each.add_argument("--no-progress", action="store_true", help="hide the progress bar")
    return parser


def _resolve(kind: str, name: str, built_in: dict[str, Any]) -> Any:
    if name in built_in:
        return built_in[name]
    if ":" not in name:
        known = ", ".join(built_in)
        raise ValueError(f"There is no {kind} {name!r}. Choose from {known}, or module:attribute.")
    # The installed command, unlike `python -m`, does not look in the current directory.
    sys.path.append(str(Path.cwd()))
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def _optimizers(given: list[str]) -> dict[str, Any]:
    return {
        x: _resolve("optimizer", x, OPTIMIZERS) for x in " ".join(given).replace(",", " ").split()
    }


def _by_name(given: list[str]) -> dict[str, str]:
    """The values' text in each NAME=VALUES."""
    texts: dict[str, str] = {}
    for axis in given:
        name, equals, text = (part.strip() for part in axis.partition("="))
        if not equals:
            raise ValueError(f"An axis is written NAME=VALUES, but got {axis!r}.")
        name = "lr" if name == "learning_rate" else name
        if name in texts:
            raise ValueError(f"The axis {name} is given twice. List all its values in one --axis.")
        texts[name] = text
    return texts


def _axes(given: list[str], task: Any, optimizers: list[Callable[..., Any]]) -> dict[str, Any]:
    """The values of each axis: those given, and the defaults that some optimizer takes."""
    taken = {name for each in optimizers for name in inspect.signature(each).parameters}
    defaults = {name: text for name, text in _DEFAULT_AXES.items() if name in taken}
    functions = [*optimizers, task] if callable(task) else optimizers
    return {
        name: axis_values(name, text, kinds_of(name, functions))
        for name, text in (defaults | _by_name(given)).items()
    }


def _claim(out: Path, settings: str) -> None:
    """Refuse a directory whose table and figures came from another sweep."""
    note = out / "command.json"
    if note.exists() and note.read_text() == settings:
        return
    if note.exists() or any((out / name).exists() for name in (*_OUTPUTS, _REPORT, "sweep.json")):
        raise ValueError(f"{out} holds the results of a different sweep. Choose another --out.")


def _sweep(options: argparse.Namespace) -> None:
    if options.seed is not None:
        raise ValueError("There is no --seed. Pass --seeds N to train with the seeds 0 to N - 1.")
    task = _resolve("task", options.task, {name: getattr(og.tasks, name) for name in _TASKS})
    optimizers = {
        k: scheduled(k, x, options.schedule) for k, x in _optimizers(options.optimizers).items()
    }
    axes = _axes(options.axis, task, list(optimizers.values()))
    every = -(-options.steps // 20) if options.eval_every is None else options.eval_every
    length = {"steps": options.steps, "seeds": options.seeds, "eval_every": every}
    settings = json.dumps([options.task, list(optimizers), axes, options.schedule, length])
    out = options.out or Path("results", hashlib.sha256(settings.encode()).hexdigest()[:8])
    _claim(out, settings)
    # Bad input must leave nothing behind, so the plan is checked before the directory is claimed.
    plan = og.plan(task, optimizers, og.grid(**axes), **length)
    if choose_metric(plan.metrics, options.metric, None)[0].startswith("test_"):
        raise ValueError(f"--metric {options.metric} would choose on the test split.")
    print(repr(plan).splitlines()[0], flush=True)
    if not (out / "command.json").exists():
        out.mkdir(parents=True, exist_ok=True)
        (out / "command.json").write_text(settings)
    _report(og.run(plan, store=out, progress=not options.no_progress), out, options.metric)


def _bench(options: argparse.Namespace) -> None:
    optimizers = _optimizers(options.optimizers)
    functions = [scheduled(name, each) for name, each in optimizers.items()]
    ranges = {
        k: range_of(k, text, kinds_of(k, functions)) for k, text in _by_name(options.range).items()
    }
    if (options.out / "sweep.json").exists():
        raise ValueError(f"{options.out} holds the results of a sweep. Choose another --out.")
    verdict = og.benchmark(
        optimizers,
        ranges=ranges,
        tasks=options.tasks,
        budget=options.budget,
        quick=options.quick,
        store=options.out,
        progress=not options.no_progress,
    )
    print(verdict)
    verdict.report(options.out / _REPORT)
    print(f"Wrote {options.out / _REPORT}")


def _report(result: og.Result, out: Path, metric: str | None) -> None:
    result.to_csv(out / "results.csv")
    print(f"\n{_ranking(result, metric)}\n")
    for name, figure in result.figures(metric).items():
        figure.savefig(out / f"{name}.png", dpi=150)
    print(*result.report(out / _REPORT, metric), sep="\n")
    print(f"Wrote the table, the figures and {_REPORT} to {out}")


def _ranking(result: og.Result, metric: str | None) -> str:
    """Each optimizer's best configuration, or without that axis the best few."""
    result.best(metric)
    table = result.summary(metric, level=None)
    is_comparison = "optimizer" in result.axes
    table = table.drop_duplicates("optimizer") if is_comparison else table.head(10)
    hidden = (
        ["diverged", "test_loss", "train_accuracy"] if "test_accuracy" in table else ["diverged"]
    )
    table = table.drop(columns=hidden if is_comparison else [], errors="ignore")
    if is_comparison:
        winners = result.best_per("optimizer", metric)
        notes = {k: best.caveats if best else "no healthy run" for k, best in winners.items()}
        table["note"] = table["optimizer"].map(notes)
    text = table.to_string(index=False, float_format="{:.4g}".format, na_rep="-")
    return f"{repr(result).splitlines()[0]}\n{text}"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"optgrad: {message}", file=sys.stderr)
            options.run(options)
    except KeyboardInterrupt:
        print("optgrad: interrupted. The same command resumes.", file=sys.stderr)
        return 130
    except Exception as error:
        is_plain = isinstance(error, ValueError | TypeError | OSError | ImportError)
        parts = [] if is_plain else [f"{type(error).__name__}:"]
        parts += [str(error).strip().partition("\n")[0]]
        parts += [note for note in getattr(error, "__notes__", []) if note.startswith("In the")]
        print("optgrad:", *parts, file=sys.stderr)
        return 1
    return 0
