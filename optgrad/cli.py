"""The `optgrad` command: a thin shell over the public API."""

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

_TASKS = ("digits", "digits_cnn", "mnist1d", "moons", "polynomial", "bowl", "saddle", "rosenbrock")
_AS_THEY_ARE = ("rmsprop", "adam", "adamw", "nadam", "amsgrad", "adagrad", "lion", "lamb", "muon")
_OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "sgd": functools.partial(og.sgd, momentum=0.9),
    "nesterov": functools.partial(og.sgd, momentum=0.9, nesterov=True),
    **{name: getattr(og, name) for name in _AS_THEY_ARE},
}
_DEFAULT_OPTIMIZERS = ["sgd", "rmsprop", "adam", "adamw"]
_DEFAULT_AXES = {"lr": "1e-4:10:16", "weight_decay": "0.001,0.01,0.1,1"}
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
        help=f"{', '.join(_OPTIMIZERS)}, or module:attribute for a function of learning_rate",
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


def _value(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def _values(text: str) -> list[Any]:
    if ":" not in text:
        return [_value(part.strip()) for part in text.split(",") if part.strip()]
    parts = [_value(part) for part in text.split(":")]
    if len(parts) != 3 or not all(type(part) in (int, float) for part in parts):
        raise ValueError(f"A range is written low:high:count, but got {text!r}.")
    return og.log_range(*parts).tolist()  # type: ignore[no-any-return]


def _scheduled(optimizer: Callable[..., Any], steps: int) -> Callable[..., Any]:
    """The optimizer as a function of its peak rate `lr`, its warmup and its own arguments."""

    def make(lr: float, warmup_steps: int = steps // 10, **others: Any) -> Any:
        return optimizer(og.warmup_cosine(lr, warmup_steps, steps), **others)

    ours = list(inspect.signature(make).parameters.values())[:2]
    theirs = list(inspect.signature(optimizer).parameters.values())[1:]
    named = [
        p if p.kind is p.VAR_KEYWORD else p.replace(kind=p.KEYWORD_ONLY) for p in ours + theirs
    ]
    make.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    return make


def _claim(out: Path, settings: str) -> None:
    """Refuse a directory whose table and figures came from another sweep."""
    note = out / "command.json"
    if note.exists() and note.read_text() == settings:
        return
    if note.exists() or any((out / name).exists() for name in (*_OUTPUTS, "sweep.json")):
        raise ValueError(f"{out} holds the results of a different sweep. Choose another --out.")


def _sweep(options: argparse.Namespace) -> None:
    task = _resolve("task", options.task, {name: getattr(og.tasks, name) for name in _TASKS})
    names = [name for given in options.optimizers for name in given.split(",")]
    optimizers = {
        n: _scheduled(_resolve("optimizer", n, _OPTIMIZERS), options.steps) for n in names
    }
    taken = {name for each in optimizers.values() for name in inspect.signature(each).parameters}
    texts = {name: text for name, text in _DEFAULT_AXES.items() if name in taken}
    for given in options.axis:
        name, equals, text = given.partition("=")
        if not equals:
            raise ValueError(f"An axis is written NAME=VALUES, but got {given!r}.")
        texts["lr" if name == "learning_rate" else name] = text
    axes = {name: _values(text) for name, text in texts.items()}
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
