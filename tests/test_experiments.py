"""Each experiment's finding, at its quick size."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import experiments

pytestmark = pytest.mark.slow


def run(name):
    return importlib.import_module(f"experiments.{name}").run(Figure(), quick=True)


def test_every_experiment_has_a_test():
    names = {path.stem for path in Path(experiments.__file__).parent.glob("[a-z]*.py")}
    assert {f"test_{name}" for name in names - {"script"}} <= set(globals())


def test_paths():
    finals, escaped = run("paths")
    assert finals["saddle"]["Newton"] == pytest.approx(-0.25)
    assert finals["saddle"]["random search"] < -0.2
    assert min(finals["saddle"][name] for name in ("gradient descent", "momentum", "Adam")) >= 0
    assert escaped == [0, 8]


def test_learning_rate():
    first, (small, right, large), onset = run("learning_rate")
    assert first == pytest.approx(np.log(10), abs=0.01)
    assert right < small / 10
    assert not large < 2 * right
    assert 1 < onset < 1.02


def test_schedules():
    winners, usable, (cold, warmed) = run("schedules")
    assert winners["cosine"].value == pytest.approx(winners["constant"].value, abs=0.02)
    assert usable["cosine"] > usable["constant"]
    assert warmed > cold


def test_bias_correction():
    ratio, winners = run("bias_correction")
    assert ratio[0] == pytest.approx(0.1 / 0.001**0.5, rel=0.01)
    assert winners["rate tuned"].value < winners["defaults"].value < winners["rate 5e-4"].value


def test_weight_decay():
    winners, (as_penalty, decoupled) = run("weight_decay")
    assert all(best.metrics["test_accuracy"] > 0.96 for best in winners.values())
    assert decoupled >= 100 * as_penalty


def test_ridge_lasso():
    findings, strength = run("ridge_lasso")
    assert all(tuned < overfitted / 2 for overfitted, tuned, _ in findings.values())
    assert findings["ridge"][2] == 0 < 5 < findings["lasso"][2]
    assert strength == 1e-3


def test_batch_size():
    shares_of_the_rule = run("batch_size")
    assert shares_of_the_rule[1] > 0.5 > shares_of_the_rule[2]


def test_depth():
    findings = run("depth")
    (faded, stuck), (kept, trained) = findings["ReLU", "Gaussian 0.01"], findings["ReLU", "He"]
    assert faded < 1e-6 < 0.05 < kept
    assert stuck < 0.2 < 0.6 < trained


def test_generalization():
    losses = run("generalization")
    assert losses["ensemble"] < 0.9 * losses["plain"]
    assert losses["dropout"] == pytest.approx(losses["plain"], rel=0.2)


def test_newton_price():
    steps, memory_power = run("newton_price")
    assert steps["Newton"] < 10 < 100 < steps["gradient descent"]
    assert memory_power == pytest.approx(2, abs=0.01)


def test_mnist1d():
    (logistic, cnn), published = run("mnist1d")
    np.testing.assert_allclose(logistic, published[0], atol=4)
    assert cnn[0] > cnn[1] + 20


def test_trainability(tmp_path, monkeypatch, capsys):
    diverged, best = run("trainability")
    assert 0.1 < diverged < 0.6
    assert best.value < 1e-2
    monkeypatch.setattr("sys.argv", ["trainability", "--quick", "--out", str(tmp_path)])
    module = importlib.import_module("experiments.trainability")
    module.main(module.run)
    assert (tmp_path / "trainability.png").stat().st_size > 10_000


def test_nanogpt():
    losses = run("nanogpt")
    assert max(losses["Muon"], losses["SOAP"]) < losses["AdamW"] < losses["recipe"]


def test_width_transfer():
    drifts = run("width_transfer")
    assert drifts["μP"] < 2.1 < 3.9 < drifts["standard"]
