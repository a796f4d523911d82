import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import optgrad as og
from optgrad.cli import commands
from optgrad.cli.commands import main
from optgrad.studies.scheduling import scheduled
from tests.toys import output_of, start_python

SMALL = ["sweep", "--task", "bowl", "--optimizers", "sgd", "adam", "--steps", "20", "--seeds", "1"]
MADE = og.adam()


def rate_second(b=0.9, learning_rate=0.1):
    return og.sgd(learning_rate, b)


def rate_by_keyword(*, warmup_steps=3, lr, b=0.9):
    return og.sgd(lr, b)


def rate_first(eta, b=0.9):
    return og.sgd(eta, b)


def unclear(b=0.9, eta=0.1):
    return og.sgd(eta, b)


def takes_all_kinds(learning_rate, size=1, mode="on", amount: float = 1, flag=False, other=None):
    return og.sgd(learning_rate)


@pytest.mark.slow
def test_the_default_sweep_tunes_four_optimizers_on_digits(tmp_path, capsys):
    assert main(["sweep", "--out", str(tmp_path)]) == 0
    output = capsys.readouterr()
    assert "100%" in output.err
    finals = pd.read_csv(tmp_path / "results.csv").query("step == 500")
    assert len(finals) > 300
    means = finals.groupby(["optimizer", "lr", "weight_decay"], dropna=False).mean(skipna=False)
    winners = means.sort_values("val_loss").groupby("optimizer").head(1)
    assert (winners.test_accuracy > 0.96).all()
    printed = [line.split()[0] for line in output.out.splitlines() if " 0.9" in line]
    assert printed == winners.index.get_level_values("optimizer").tolist()
    assert len(printed) == len(list(tmp_path.glob("*.png"))) == 4


def test_results_are_never_overwritten_by_another_sweep(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_task.py").write_text("import optgrad as og\ntask = og.tasks.bowl()")
    command = [*SMALL, "--task", "my_task:task", "--axis", "lr=0.001:0.1:3", "--out", "out"]
    assert main(command) == main(command) == 0
    table = (tmp_path / "out/results.csv").read_bytes()
    assert main([*command, "--seeds", "2"]) == 1
    monkeypatch.setattr("my_task.task", sys.modules["my_task"].og.tasks.bowl(condition=2))
    assert main(command) == 1
    assert capsys.readouterr().err.count("different sweep") == 2
    assert (tmp_path / "out/results.csv").read_bytes() == table
    (tmp_path / "out/results.csv").unlink()
    assert main(["report", "out"]) == 0
    assert (tmp_path / "out/results.csv").read_bytes() == table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--axis", "lr="], "is empty"),
        (["--axis", "lr"], "NAME=VALUES"),
        (["--axis", "lr=1:2"], "low:high:count"),
        (["--axis", "lr=0.1,-1"], "lr=-1"),
        (["--axis", "momentun=0.5"], "Did you mean 'momentum'"),
        (["--task", "cifar"], "no task 'cifar'"),
        (["--task", "nowhere:task"], "nowhere"),
        (["--steps", "0"], "steps=0"),
        (["--axis", "nesterov=yes,nope"], "nesterov is a flag, but got 'nope'"),
        (["--axis", "nesterov=1:2:2"], "nesterov is a flag"),
        (["--axis", "lr=0.1,on"], "lr is a number"),
        (["--axis", "lr=0.1", "--axis", "learning_rate=0.2"], "given twice"),
        (["--seed", "42"], "--seeds N"),
        (["--optimizers", "tests.cli.test_cli:unclear"], "Call that argument learning_rate"),
        (["--optimizers", "tests.cli.test_cli:MADE"], "must be a function of learning_rate"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, capsys, arguments, message):
    assert main([*SMALL, "--out", str(tmp_path / "out"), *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_the_schedule_goes_to_the_learning_rate(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "_report", lambda *arguments: None)
    names = [f"tests.cli.test_cli:rate_{where}" for where in ("second", "by_keyword", "first")]
    arguments = ["--optimizers", "sgd", *names, "--axis", "lr=0.01", "--out", str(tmp_path)]
    assert main([*SMALL, *arguments]) == 0
    losses = og.load(tmp_path).summary().set_index("optimizer").train_loss
    assert losses[names].tolist() == pytest.approx([losses["sgd"]] * 3)


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ("flag=yes,No", [True, False]),
        ("flag=off,y", [False, True]),
        ("other=on,off,none,n", [True, False, None, "n"]),
        ("mode=on,off", ["on", "off"]),
        ("width=16:64:3", [16, 32, 64]),
        ("width=1e1:1e2:3", [10, 32, 100]),
        ("width=1e2", [100]),
        ("size=1:3:5", [1, 2, 3]),
        ("size=0.25:1:3", [0.25, 0.5, 1.0]),
        ("other=8:32:3", [8, 16, 32]),
        ("amount=1:4:3", [1.0, 2.0, 4.0]),
        ("lr = 1:4:3", [1.0, 2.0, 4.0]),
    ],
)
def test_values_are_of_the_kind_that_the_argument_takes(axis, expected):
    axes = commands._axes([axis], og.tasks.moons, [scheduled("all", takes_all_kinds)])
    assert repr(axes[axis.partition("=")[0].strip()]) == repr(expected)


def test_a_version_1_store_gets_a_report(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "sweeps/records/store-v1", tmp_path / "old")
    assert main(["report", str(path)]) == 0
    assert "lr=0.5" in (path / "report.html").read_text(encoding="utf-8")


def test_a_sweep_where_everything_diverges_fails(tmp_path, capsys):
    arguments = ["--optimizers", "sgd", "--axis", "lr=1e9", "--no-progress", "--out", str(tmp_path)]
    assert main([*SMALL, *arguments]) == 1
    assert "Every run diverged" in capsys.readouterr().err


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    code = """
import sys, jax, optax
before = dict(jax.config.values)
import optgrad
assert before == jax.config.values
print(*{"flax", "matplotlib", "sklearn", "orbax", "xarray", "pandas", "chex"} & set(sys.modules))
"""
    assert output_of(start_python(code)).strip() == ""
