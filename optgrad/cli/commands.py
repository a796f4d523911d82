"""The commands `optgrad sweep` and `optgrad report`."""

import argparse
import functools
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
from optgrad.cli.axes import axis_values, kinds_of

_TASKS = (
    *("digits", "digits_cnn", "mnist1d", "moons", "polynomial", "language_model", "pinn"),
    *("recurrent", "bowl", "saddle", "rosenbrock"),
)
_AS_THEY_ARE = (
    *("rmsprop", "adam", "adamw", "nadam", "amsgrad", "ademamix", "adagrad", "lion", "lamb"),
    *("muon", "soap", "shampoo"),
)
_OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "sgd": functools.partial(og.sgd, momentum=0.9),
    "nesterov": functools.partial(og.sgd, momentum=0.9, nesterov=True),
    **{name: getattr(og, name) for name in _AS_THEY_ARE},
}
_DEFAULT_OPTIMIZERS = ["sgd", "rmsprop", "adam", "adamw"]
_DEFAULT_AXES = {"lr": "1e-4:10:16", "weight_decay": "0.001,0.01,0.1,1"}
# The names by which an optimizer takes its learning rate, in order of preference.
_RATE_NAMES = ("learning_rate", "lr", "step_size", "stepsize", "rate", "schedule")
_OUTPUTS = ("results.csv", "curves.png", "sensitivity.png", "heatmap.png", "budget.png")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="optgrad", description="Tune and compare optimizers.")
    commands = parser.add_subparsers(required=True, dest="command")
    sweep = commands.add_parser("sweep", help="compare optimizers under a warmup-cosine schedule")
    sweep.set_defaults(run=_sweep)
    sweep.add_argument("--out", type=Path, help="default: a folder for these options in results/")
    sweep.add_argument("--task", default="digits", help=f"{', '.join(_TASKS)}, or module:attribute")
    sweep.add_argument(
        "--optimizers",
        nargs="+",
        default=_DEFAULT_OPTIMIZERS,
        metavar="NAME",
        help=f"{', '.join(_OPTIMIZERS)}, or module:attribute for a function of learning_rate. "
        f"Default: {' '.join(_DEFAULT_OPTIMIZERS)}",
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
    sweep.add_argument("--no-progress", action="store_true", help="hide the progress bar")
    report = commands.add_parser("report", help="print a stored sweep's table, and redraw it")
    report.set_defaults(run=lambda options: _report(og.load(options.directory), options.directory))
    report.add_argument("directory", type=Path)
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


def _rate_parameter(name: str, optimizer: Any) -> inspect.Parameter:
    """The argument by which an optimizer's function takes its learning rate."""
    if not callable(optimizer) or hasattr(optimizer, "update"):
        raise TypeError(
            f"The optimizer {name} must be a function of learning_rate, but is of type "
            f"{type(optimizer).__name__}. Name the function that makes it."
        )
    parameters = inspect.signature(optimizer).parameters
    for known in _RATE_NAMES:
        if known in parameters:
            return parameters[known]
    named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    # Under another name, the rate is the only argument, or the first and has no default.
    is_open = len(named) < len(parameters)
    if named and (named[0].default is named[0].empty or (len(named) == 1 and not is_open)):
        return named[0]
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return inspect.Parameter("learning_rate", inspect.Parameter.KEYWORD_ONLY)
    if is_open and not named:
        return inspect.Parameter("learning_rate", inspect.Parameter.POSITIONAL_ONLY)
    raise TypeError(
        f"The optimizer {name} takes ({', '.join(parameters)}), and it is not clear which is the "
        "learning rate. Call that argument learning_rate."
    )


def _scheduled(name: str, optimizer: Callable[..., Any], steps: int) -> Callable[..., Any]:
    """The optimizer as a function of its peak rate `lr`, its warmup and its own arguments."""
    rate, parameters = _rate_parameter(name, optimizer), inspect.signature(optimizer).parameters
    own_warmup = parameters.get("warmup_steps")
    needs_warmup = own_warmup is not None and own_warmup.default is own_warmup.empty

    def make(lr: float, warmup_steps: int = steps // 10, **others: Any) -> Any:
        schedule = og.warmup_cosine(lr, warmup_steps, steps)
        if needs_warmup:
            others["warmup_steps"] = warmup_steps
        if rate.kind is rate.POSITIONAL_ONLY:
            return optimizer(schedule, **others)
        return optimizer(**{rate.name: schedule}, **others)

    ours = list(inspect.signature(make).parameters.values())[:2]
    theirs = [
        p
        for p in parameters.values()
        if p.name not in (rate.name, "lr", "warmup_steps") and p.kind is not p.VAR_POSITIONAL
    ]
    named = [
        p if p.kind is p.VAR_KEYWORD else p.replace(kind=p.KEYWORD_ONLY) for p in ours + theirs
    ]
    make.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    return make


def _axes(given: list[str], task: Any, optimizers: list[Callable[..., Any]]) -> dict[str, Any]:
    """The values of each axis: those given, and the defaults that some optimizer takes."""
    texts: dict[str, str] = {}
    for axis in given:
        name, equals, text = (part.strip() for part in axis.partition("="))
        if not equals:
            raise ValueError(f"An axis is written NAME=VALUES, but got {axis!r}.")
        name = "lr" if name == "learning_rate" else name
        if name in texts:
            raise ValueError(f"The axis {name} is given twice. List all its values in one --axis.")
        texts[name] = text
    taken = {name for each in optimizers for name in inspect.signature(each).parameters}
    defaults = {name: text for name, text in _DEFAULT_AXES.items() if name in taken}
    functions = [*optimizers, task] if callable(task) else optimizers
    return {
        name: axis_values(name, text, kinds_of(name, functions))
        for name, text in (defaults | texts).items()
    }


def _claim(out: Path, settings: str) -> None:
    """Refuse a directory whose table and figures came from another sweep."""
    note = out / "command.json"
    if note.exists() and note.read_text() == settings:
        return
    if note.exists() or any((out / name).exists() for name in (*_OUTPUTS, "sweep.json")):
        raise ValueError(f"{out} holds the results of a different sweep. Choose another --out.")


def _sweep(options: argparse.Namespace) -> None:
    if options.seed is not None:
        raise ValueError("There is no --seed. Pass --seeds N to train with the seeds 0 to N - 1.")
    task = _resolve("task", options.task, {name: getattr(og.tasks, name) for name in _TASKS})
    names = " ".join(options.optimizers).replace(",", " ").split()
    optimizers = {
        name: _scheduled(name, _resolve("optimizer", name, _OPTIMIZERS), options.steps)
        for name in names
    }
    axes = _axes(options.axis, task, list(optimizers.values()))
    settings = json.dumps([options.task, names, axes, options.steps, options.seeds])
    out = options.out or Path("results", hashlib.sha256(settings.encode()).hexdigest()[:8])
    _claim(out, settings)
    length = {"steps": options.steps, "seeds": options.seeds, "eval_every": -(-options.steps // 20)}
    # Bad input must leave nothing behind, so the plan is checked before the directory is claimed.
    plan = og.plan(task, optimizers, og.grid(**axes), **length)
    print(repr(plan).splitlines()[0], flush=True)
    if not (out / "command.json").exists():
        out.mkdir(parents=True, exist_ok=True)
        (out / "command.json").write_text(settings)
    _report(og.run(plan, store=out, progress=not options.no_progress), out)


def _report(result: og.Result, out: Path) -> None:
    result.to_csv(out / "results.csv")
    print(f"\n{_ranking(result)}\n")
    from matplotlib.figure import Figure

    for name, draw in _figures(result).items():
        figure = Figure(figsize=(6.4, 4), layout="constrained")
        draw(ax=figure.subplots())
        figure.savefig(out / f"{name}.png", dpi=150)
    print(f"Wrote the table and figures to {out}")


def _ranking(result: og.Result) -> str:
    """Each optimizer's best configuration, or without that axis the best few."""
    result.best()
    table = result.summary()
    is_comparison = "optimizer" in result.axes
    table = table.drop_duplicates("optimizer") if is_comparison else table.head(10)
    hidden = (
        ["diverged", "test_loss", "train_accuracy"] if "test_accuracy" in table else ["diverged"]
    )
    table = table.drop(columns=hidden if is_comparison else [], errors="ignore")
    if is_comparison:
        winners = result.best_per("optimizer")
        notes = {k: best.caveats if best else "no healthy run" for k, best in winners.items()}
        table["note"] = table["optimizer"].map(notes)
    text = table.to_string(index=False, float_format="{:.4g}".format, na_rep="-")
    return f"{repr(result).splitlines()[0]}\n{text}"


def _figures(result: og.Result) -> dict[str, Callable[..., Any]]:
    figures: dict[str, Callable[..., Any]] = {"curves": result.plot_curves}
    varied = [name for name, labels in result.axes.items() if len(labels) > 1]
    axes = [name for name in varied if name != "optimizer"]
    if axes:
        figures["sensitivity"] = functools.partial(result.plot_sensitivity, axes[0])
        others = [name for name in varied if name != axes[0]]
        table = result.summary()
        for other in (name for name in others if table[[axes[0], name]].notna().all(axis=1).any()):
            figures["heatmap"] = functools.partial(result.plot_heatmap, axes[0], other)
            if other != "optimizer":
                break
        if "optimizer" in varied and result.is_complete:
            figures["budget"] = result.plot_budget
    return figures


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
