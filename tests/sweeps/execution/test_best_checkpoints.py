"""Each run's best evaluation, its weights, and stopping for want of progress."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import optgrad as og
from optgrad.compiler import Target
from optgrad.sweeps.execution import engine, keeping, pacing, trainer
from tests.toys import sgd, sweep

RATES = np.array([0.03125, 0.125, 0.25, 0.4375])
SPACE, OPTIONS = og.grid(lr=RATES), {"steps": 24, "eval_every": 2, "seeds": 2}


def overfitting():
    """w grows by lr at each step. Validation wants 1 and the test 2, and past 8 the loss is NaN."""

    def loss(model, state, target, key):
        w = model["w"][0, 1]
        value = -w if key is not None else abs(w - target[0]) + 0 * jnp.log(8.1 - w)
        return value, state

    def init(key):
        return {"w": jnp.zeros((2, 3))}, {"key": key, "half": jnp.bfloat16(0.5)}

    def metrics(model, state, target):
        return {"accuracy": -abs(model["w"][0, 1] - 0.5)}

    splits = np.array([[3.0], [1.0], [2.0]])
    return og.Task(init, loss, *splits, metrics=metrics, has_state=True)


def weight(result, **options):
    (model, state), seed = result.params(seed=1, **options), jax.random.key(1)
    assert (state["key"], state["half"].dtype, state["half"]) == (seed, jnp.bfloat16, 0.5)
    return model["w"][0, 1]


@pytest.mark.parametrize("how", ["kept", "trained again", "stored", "on an accelerator"])
def test_runs_are_ranked_by_their_best_evaluation_and_give_its_weights(how, monkeypatch, tmp_path):
    if how == "trained again":
        monkeypatch.setattr(keeping, "_KEPT_BYTES", 0)
    if how == "on an accelerator":
        monkeypatch.setattr(Target, "is_cpu", False)
    store = {"store": tmp_path, "keep": "weights"} if how == "stored" else {}
    result = sweep(overfitting(), sgd, SPACE, **OPTIONS, **store)
    result = og.load(tmp_path) if store else result
    assert result.best().hyperparams == {"lr": 0.03125}
    best = result.best(at="best")
    assert (best.hyperparams, best.value, best.metrics["test_loss"]) == ({"lr": 0.125}, 0, 1)
    assert result.summary(at="best").val_loss.tolist() == [0, 0, 0.125, 0.25]
    assert (weight(result), weight(result, at="best")) == (0.75, 1)
    assert [weight(result, at="best", lr=lr) for lr in RATES] == [0.75, 1, 1, 0.875]
    with pytest.raises(ValueError, match="diverged"):
        result.params(lr=RATES[-1])
    with pytest.raises(ValueError, match="would choose on the test split"):
        result.best("test_loss", at="best")


def test_evaluations_that_other_runs_call_for_are_never_a_runs_best():
    result = sweep(overfitting(), sgd, og.grid(lr=[0.25], steps=[4, 12]), eval_every=6, seeds=2)
    assert result.best(at="best", steps=12).value == 0.5
    assert weight(result, at="best", steps=12) == 1.5


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_patience_stops_each_run_on_its_own(chunk_size):
    seen = []

    def step(step):
        if chunk_size:
            jax.debug.callback(seen.append, step)
        return step

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pacing, "_GATHERED_SECONDS", 0 if chunk_size else 1)
        options = OPTIONS | {"patience": 2, "probes": {"t": step}, "chunk_size": chunk_size}
        result = sweep(overfitting(), sgd, SPACE, **options)
    ends, data = np.array([24, 12, 8, 6]), result.data.sel(seed=1)
    np.testing.assert_array_equal(data.stopped_at, [np.nan, *ends[1:]])
    np.testing.assert_array_equal(
        data.val_loss, abs(RATES[:, None] * np.minimum(data.step.values, ends[:, None]) - 1)
    )
    assert data.t.count("update").values.tolist() == ends.tolist()
    assert not data.diverged.any()
    assert [weight(result, lr=lr) for lr in RATES] == (RATES * ends).tolist()
    assert weight(result, lr=0.25, at="best") == 1
    assert len(result.to_dataframe()) == 2 * sum(ends // 2 + 1)
    assert "6 stopped early" in repr(result)
    assert len(seen) == (2 * sum(ends) if chunk_size else 0)


def test_a_cut_off_sweep_resumes_with_its_best_and_stopped_models(tmp_path, monkeypatch, trained):
    options, train = OPTIONS | {"patience": 2, "monitor": "accuracy"}, trainer.Trainer.train
    expected = sweep(overfitting(), sgd, SPACE, **options)

    def briefly(self, chunk, report, *others):
        for progress in train(self, chunk, report, *others):
            if report.step > 12:
                raise InterruptedError
            yield progress

    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "train", briefly)
        patch.setattr(engine, "_SNAPSHOT_SECONDS", -1e3)
        patch.setattr(pacing, "_GATHERED_SECONDS", 0)
        with pytest.raises(InterruptedError):
            sweep(overfitting(), sgd, SPACE, **options, store=tmp_path, keep="weights")
    resumed = sweep(overfitting(), sgd, SPACE, **options, store=tmp_path, keep="weights")
    assert any(step == 12 for *_, step in trained)
    for result in (resumed, og.load(tmp_path)):
        xr.testing.assert_identical(result.data, expected.data)
        assert result.best(at="best").metric == "val_accuracy"
        assert [weight(result, lr=lr) for lr in RATES] == [0.625, 1, 1.5, 2.625]
        assert [weight(result, lr=lr, at="best") for lr in RATES] == [0.5, 0.5, 0.5, 0.875]
        assert (result.cost.seconds.diff("step") >= 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2, "eval_every": None}, "needs eval_every"),
        ({"patience": 0}, "patience=0 is out of range"),
        ({"monitor": "test_loss"}, "test split"),
        ({"monitor": "acuracy"}, "Did you mean 'val_accuracy'"),
        ({"keep": "all"}, "keep='all' is not one of 'nothing', 'winners'"),
        ({"seeds": [1, 1]}, "none twice"),
        ({"seeds": [-1]}, "out of range"),
        ({"probe_every": 0}, "probe_every=0 is out of range"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sweep(overfitting(), sgd, SPACE, **OPTIONS | options)
