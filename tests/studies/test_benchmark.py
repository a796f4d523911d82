"""The benchmark's verdicts are the ones that anyone would expect."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optgrad as og
from optgrad.cli.commands import main
from optgrad.studies import speedups
from optgrad.studies.suite import SUITE, VERSION

SCALES = np.geomspace(1e-3, 1, 8, dtype=np.float32)
BOWL = og.Task(
    lambda key: 1 + 0.1 * jax.random.normal(key, (8,)),
    lambda w, batch, key: SCALES @ (w - (0 if key is None else jax.random.normal(key, (8,)))) ** 2,
)
OPTIONS = {"tasks": [], "own_tasks": {"bowl": (BOWL, 160)}, "quick": True, "progress": False}


def only_on_vectors(learning_rate):
    return og.chain(og.per_leaf(lambda g: jnp.dot(g, SCALES) * 0 + g), og.adamw(learning_rate))


def test_adamw_ties_with_itself_and_a_crippled_range_is_flagged(tmp_path, trained):
    first = og.benchmark({"adamw": og.adamw}, store=tmp_path, **OPTIONS)
    assert first.overall.verdict.tolist() == ["tie", "tie"]
    assert first.overall.speedup_steps.tolist() == first.overall.score_steps.tolist() == [1, 1]
    runs, ranges = len(trained), {"slow": {"learning_rate": og.log_uniform(1e-6, 1e-4)}}
    trained.clear()
    optimizers = {"adamw": og.adamw, "slow": og.adamw}
    second = og.benchmark(optimizers, ranges=ranges, store=tmp_path, **OPTIONS)
    assert 0.3 * runs < len(trained) < 0.7 * runs
    (_, sentence), slow = second.sentences, second.overall.iloc[-1]
    assert (slow.verdict, slow.speedup_steps, slow.score) == ("slower", pytest.approx(0.25), 0)
    assert "slow is slower than tuned AdamW" in sentence
    assert "edge of the range of lr on bowl; short of the target" in sentence
    edited = og.benchmark({"adamw": lambda lr: og.sgd(0 * lr)}, store=tmp_path, **OPTIONS)
    assert edited.overall.verdict.tolist() == ["tie", "slower"]


def test_a_crash_on_one_task_is_reported_there_and_the_rest_go_on(tmp_path):
    other = og.Task(lambda key: jnp.ones(3), lambda w, batch, key: w @ w)
    own_tasks = {"<other>": (other, 40)} | OPTIONS["own_tasks"]
    verdict = og.benchmark(only_on_vectors, **OPTIONS | {"own_tasks": own_tasks})
    failed, fine = verdict.by_task.query("optimizer == 'only_on_vectors'").itertuples()
    assert failed.note.startswith("failed: TypeError")
    assert fine.speedup_steps == pytest.approx(1, abs=0.01)
    assert verdict.overall.set_index("optimizer").score_steps["only_on_vectors"] == pytest.approx(
        0.5, abs=0.01
    )
    assert verdict.overall.speedup_steps.min() == pytest.approx(0.5, abs=0.01)
    verdict.report(tmp_path / "report.html")
    assert "failed on &lt;other&gt;" in (tmp_path / "report.html").read_text(encoding="utf-8")


def plain_sgd(learning_rate):
    return optax.scale(-learning_rate)


@pytest.mark.slow
def test_plain_sgd_loses_on_the_language_model(tmp_path, capsys):
    arguments = ["--optimizers", f"{__name__}:plain_sgd", "--tasks", "language_model"]
    assert main(["bench", *arguments, "--quick", "--budget", "8", "--out", str(tmp_path)]) == 0
    assert "plain_sgd is slower than tuned AdamW" in capsys.readouterr().out
    assert "data:image/png" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_speedup_follows_a_power_law_and_the_score_is_the_profiles_area():
    losses = {n: np.array([1.0, 3.0]) / np.sqrt(n) for n in (100, 200, 400)}
    needed = speedups.steps_needed(losses, np.array([2, 3, 0.1]) / np.sqrt(300))
    assert needed.tolist() == [pytest.approx(300), pytest.approx(300), np.inf]
    values = np.array([1.0, 2, 6])
    np.testing.assert_allclose(speedups.pseudo_values(speedups.mean_losses(values)), values)
    ratios = speedups.ratios_to_fastest(np.array([[1, 10, np.inf], [2.5, 5, np.nan]]))
    np.testing.assert_allclose(speedups.score(ratios), [(1 + 2 / 3) / 3, (0.5 + 1) / 3])


def test_the_suite_is_that_of_its_version():
    found = {}
    for name, (make_task, steps) in SUITE.items():
        task = make_task()
        size = sum(x.size for x in jax.tree.leaves(jax.eval_shape(task.init, jax.random.key(0))))
        total = sum(np.sum(x, dtype=float) for x in jax.tree.leaves(task.validation))
        found[name] = steps, size, round(total)
    assert VERSION == 1
    assert found == {
        "mlp": (3000, 5898, 8851),
        "cnn": (2000, 3130, 12716),
        "language_model": (1200, 13728, 142297),
        "autoencoder": (4000, 2404, 44880),
        "recurrent": (1200, 589, 6501),
        "pinn": (3000, 337, 527),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizers": og.adam(0.1)}, "must be a function of learning_rate"),
        ({"optimizers": lambda lr, b: og.adam(lr, b)}, "needs 'b'"),
        ({"ranges": {"b3": [0.5]}}, "does not take 'b3'"),
        ({"ranges": {"lion": {}, "loin": {}}}, "no optimizer 'loin'"),
        ({"ranges": {"warmup_steps": [5]}}, "warmup_steps cannot be tuned"),
        ({"baselines": ["moun"]}, "Did you mean 'muon'"),
        ({"tasks": ["cifar"]}, "no task 'cifar'"),
        ({"own_tasks": {"mine": BOWL}}, "a pair of a Task and"),
        ({"own_tasks": {}}, "no tasks"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        og.benchmark(**{"optimizers": og.lion} | OPTIONS | options)
