"""A store keeps the winners' weights, and follows a study as its code and its axes change."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from flax import nnx

import optgrad as og
from optgrad.sweeps.records import store
from tests.toys import X, Y, adam, parabola, regression, sgd, sweep

SPACE = og.grid(lr=[0.01, 0.03, 0.1])


def run(path, optimizer, space=SPACE, task=None, **options):
    return sweep(task or parabola(), optimizer, space, store=path, **{"steps": 3} | options)


def archives(path):
    return {file.name: file.read_bytes() for file in path.glob("*.npz")}


def stored_runs(path):
    files = [np.load(file) for file in path.glob("weights-*")]
    rows = [row for file in files for name in file if name.endswith("rows") for row in file[name]]
    for file in files:
        file.close()
    return sorted(rows)


def test_by_default_a_store_keeps_each_optimizers_winner_and_no_more(
    tmp_path, monkeypatch, trained
):
    monkeypatch.setattr(store, "_PENDING_BYTES", 0)
    options = {"steps": 12, "seeds": 2, "task": regression()}
    result, loaded = run(tmp_path, {"adam": adam, "sgd": sgd}, **options), og.load(tmp_path)
    winners = np.repeat(
        result.data.val_loss.mean("seed").argmin("lr").values.ravel() + np.array([0, 3]), 2
    )
    assert stored_runs(tmp_path) == winners.tolist()
    trained.clear()
    resumed = run(tmp_path, {"adam": adam, "sgd": sgd}, **options)
    for which in ({}, {"optimizer": "sgd", "seed": 1}):
        chex.assert_trees_all_equal(*(x.params(**which) for x in (result, loaded, resumed)))
    assert not trained
    with pytest.raises(ValueError, match=r"only each optimizer's winner.*keep='weights'"):
        loaded.params(lr=0.01)
    run(tmp_path, {"adam": adam, "sgd": sgd}, keep="weights", **options)
    assert len(trained) == 8
    chex.assert_trees_all_close(loaded.params(lr=0.01), result.params(lr=0.01), rtol=1e-4)


@pytest.mark.parametrize("seeds", [2, [1]])
def test_a_configuration_that_more_seeds_make_the_winner_gets_all_of_its_weights(tmp_path, seeds):
    def init(key):
        return jnp.where(key == jax.random.key(0), 1.0, 3.0)

    arguments = (
        sgd,
        og.grid(lr=[1.0, 2.0]),
        og.Task(init, lambda x, batch, key: jnp.maximum(x, -x / 2)),
    )
    assert run(tmp_path, *arguments, steps=1).best().hyperparams == {"lr": 1}
    assert run(tmp_path, *arguments, steps=1, seeds=seeds).best().hyperparams == {"lr": 2}
    loaded = og.load(tmp_path)
    assert (loaded.params(), loaded.params(seed=1), loaded.params(lr=1.0)) == (-1, 1, 0)


def test_a_linen_models_stored_weights_are_its_variables(tmp_path):
    module = nn.Sequential([nn.Dense(2), nn.BatchNorm(True), nn.Dense(1)])
    result = run(tmp_path, og.sgd(0.1), og.grid(), og.tasks.from_linen(module, (X, Y)))
    chex.assert_trees_all_equal(og.load(tmp_path).params(), result.params())


def test_an_nnx_models_stored_weights_update_it(tmp_path):
    def make(rngs):
        return nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.relu, nnx.Linear(2, 1, rngs=rngs))

    result, model = (
        run(tmp_path, og.sgd(0.1), og.grid(), og.tasks.from_nnx(make, (X, Y))),
        make(nnx.Rngs(5)),
    )
    nnx.update(model, og.load(tmp_path).params())
    np.testing.assert_array_equal(model(X), result.params()(X))


def test_an_edit_is_seen_at_new_compiled_in_values_and_at_a_new_axis(tmp_path):
    def study(mine, **axes):
        run(
            tmp_path, {"adam": adam, "mine": mine}, {"adam": SPACE, "mine": SPACE * og.grid(**axes)}
        )
        return og.load(tmp_path, replaced=True).axes["optimizer"][1:]

    study(lambda lr: og.sgd(lr, 0.5))
    assert study(lambda lr, on=False: og.sgd(lr, 0.5, on), on=True) == ("mine",)
    assert len(study(lambda lr, on=False: og.sgd(lr, 0.9, on), on=None)) == 2
    assert len(study(lambda lr, on=None, kind="a": og.sgd(lr, 0.7, on), on=None, kind="b")) == 3


def test_another_length_alone_can_be_added(tmp_path):
    for steps in (3, 5):
        run(tmp_path, lambda total_steps: og.sgd(1 / total_steps), og.grid(steps=steps), steps=None)
    assert og.load(tmp_path).data.finished.all()


def test_an_edited_optimizer_alone_is_trained_again_and_its_old_runs_stay(tmp_path, trained):
    def doubled(lr):
        return og.sgd(2 * lr)

    first, some = run(tmp_path, {"adam": adam, "mine": sgd}), og.grid(lr=[0.01, 0.2])
    before = archives(tmp_path)
    with pytest.raises(og.StoreError, match="beside a stored rival"):
        run(tmp_path, {"mine": doubled})
    trained.clear()
    edited = run(tmp_path, {"adam": adam, "mine": doubled}, {"adam": SPACE, "mine": some})
    assert sorted(trained) == [(3, 0, 0), (4, 0, 0)]
    assert before.items() <= archives(tmp_path).items()
    xr.testing.assert_identical(og.load(tmp_path).data, edited.data)
    assert og.load(tmp_path).params() == edited.params() == pytest.approx(0.6**3)
    old = og.load(tmp_path, replaced=True)
    assert old.params(optimizer="mine (before edit 1)") == first.params(optimizer="mine")
    trained.clear()
    xr.testing.assert_identical(run(tmp_path, {"adam": adam, "mine": sgd}).data, first.data)
    xr.testing.assert_identical(og.load(tmp_path).data, first.data)
    assert not trained
    # An edit is seen even at values that the store does not have.
    run(tmp_path, {"adam": adam, "mine": doubled}, og.grid(lr=[0.3]))
    assert og.load(tmp_path).data.finished.sel(optimizer="mine").sum() == 1


def with_default(lr, b1=0.9):
    return og.adam(lr, b1)


def scaled(scale=1.0):
    return og.Task(lambda key: scale * 1.0, lambda x, batch, key: x**2 / 2)


# The arguments of the second call, the value that the old cells have, and how many are new.
NEW_AXES = {
    "default": ({"optimizer": with_default}, {"b1": [0.5, 0.9]}, 0.9, 3),
    "no default": ({"optimizer": lambda lr, b1: og.adam(lr, b1)}, {"b1": [0.5, 0.9]}, 0.9, 3),
    "named values": ({"optimizer": with_default}, {"b1": {"a": 0.5, "b": 0.9}}, "b", 3),
    "default left out": ({"optimizer": with_default}, {"b1": [0.5]}, 0.9, 3),
    "of the task": ({"task": scaled}, {"scale": [1.0, 2.0]}, 1.0, 3),
    "length": ({"steps": None}, {"steps": [3, 5]}, 3, 3),
    "optimizer": ({"optimizer": {"sgd": sgd, "adam": adam}}, {}, "adam", 3),
}


@pytest.mark.parametrize("case", NEW_AXES)
def test_a_new_axis_keeps_the_old_cells(tmp_path, trained, case):
    changes, axis, value, count = NEW_AXES[case]
    first = run(tmp_path, with_default, task=scaled)
    arguments = {"optimizer": with_default, "space": SPACE * og.grid(**axis), "task": scaled}
    trained.clear()
    result = run(tmp_path, **arguments | changes)
    xr.testing.assert_identical(run(tmp_path, with_default, task=scaled).data, first.data)
    assert len(trained) == count
    xr.testing.assert_allclose(result.data, run(None, **arguments | changes).data)
    old = og.load(tmp_path).data.train_loss.sel({next(iter(axis), "optimizer"): value})
    np.testing.assert_array_equal(old.sel(step=[3]), first.data.train_loss)


def test_a_new_axis_that_cannot_be_placed_is_refused(tmp_path):
    run(tmp_path, adam)
    with pytest.raises(og.StoreError, match="the axis 'b1' is new"):
        run(tmp_path, lambda lr, b1: og.adam(lr, b1), SPACE * og.grid(b1=[0.5]))
    with pytest.raises(og.StoreError, match="the optimizer has changed"):
        run(tmp_path, lambda lr, b1=0.5: og.adam(lr, b1), SPACE * og.grid(b1=[0.7]))


def test_named_seeds_are_those_of_a_count(tmp_path, trained):
    options = {"steps": 12, "task": regression()}
    named = run(tmp_path, adam, seeds=[3, 1], **options)
    trained.clear()
    whole = run(tmp_path, adam, seeds=4, **options)
    assert {seed for _, seed, _ in trained} == {0, 2}
    xr.testing.assert_identical(whole.data.sel(seed=[3, 1]), named.data)
    xr.testing.assert_allclose(whole.data, run(None, adam, seeds=4, **options).data, rtol=1e-4)
    xr.testing.assert_identical(og.load(tmp_path).data, whole.data)
    assert named.to_dataframe().seed.tolist() == [3, 1] * 3
    chex.assert_trees_all_close(named.params(lr=0.1, seed=3), whole.params(lr=0.1, seed=3))
    with pytest.raises(ValueError, match=r"seed=0 .* has \[3, 1\]"):
        named.params(seed=0)
