import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optgrad as og
from tests.toys import X, Y, adam, sweep

DATA = X + 5, (Y > 0).astype(int)


class LinenNet(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.5)(x)
        return nn.Dense(2)(nn.Dropout(self.rate, deterministic=not train)(x))


class NnxNet(nnx.Module):
    def __init__(self, rate, rngs):
        self.norm, self.drop = (
            nnx.BatchNorm(3, momentum=0.5, rngs=rngs),
            nnx.Dropout(rate, rngs=rngs),
        )
        self.out = nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, x):
        return self.out(self.drop(self.norm(x)))


def equinox_net(rate, key):
    norm = eqx.nn.BatchNorm(3, "examples", momentum=0.5, mode="batch")
    return eqx.nn.Sequential([norm, eqx.nn.Dropout(rate), eqx.nn.Linear(3, 2, key=key)])


# For each library: the task, a trained model's logits, and its running mean.
LIBRARIES = {
    "linen": (
        lambda rate: og.tasks.from_linen(LinenNet(rate), DATA),
        lambda variables: LinenNet(0.0).apply(variables, DATA[0], train=False),
        lambda variables: variables["batch_stats"]["BatchNorm_0"]["mean"],
    ),
    "nnx": (
        lambda rate: og.tasks.from_nnx(lambda rngs: NnxNet(rate, rngs), DATA),
        lambda module: module(DATA[0]),
        lambda module: module.norm.mean[...],
    ),
    "equinox": (
        lambda rate: og.tasks.from_equinox(lambda key: equinox_net(rate, key), DATA),
        lambda pair: jax.vmap(lambda x: pair[0](x, pair[1])[0])(DATA[0]),
        lambda pair: pair[1].get(pair[0][0].batch_state_index)[0],
    ),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_dropout_and_batch_norm_are_right_in_each_mode(library):
    task, logits, running_mean = LIBRARIES[library]
    result = sweep(
        task,
        lambda lr: og.adamw(lr, weight_decay=0.5),
        og.grid(rate=[0.0, 0.5], lr=[0, 0.1]),
        steps=30,
        seeds=2,
        probes={"batch": lambda loss: loss, "size": lambda grads: optax.tree.size(grads)},
    )
    frozen = result.data.batch.sel(lr=0)
    assert (frozen.sel(rate=0).std("update") < 1e-6).all()
    assert (frozen.sel(rate=0.5).std("update") > 1e-3).all()
    assert frozen[0, 0, 0] != frozen[0, 1, 0]
    # Only the scales, biases and weights are optimized: no statistic, and no dropout rate.
    assert (result.data["size"] == 3 + 3 + 6 + 2).all()
    model = result.params(rate=0.5, lr=0.1, seed=1)
    np.testing.assert_allclose(running_mean(model), DATA[0].mean(0), rtol=1e-4)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits(model), DATA[1]).mean()
    assert result.data.train_loss.sel(rate=0.5, lr=0.1, seed=1) == pytest.approx(
        float(loss), rel=1e-4
    )
    assert result.best().metrics["train_accuracy"] > 0.9


def test_a_module_that_is_already_made_is_refused():
    with pytest.raises(TypeError, match="each seed gets its own"):
        og.tasks.from_nnx(NnxNet(0.1, nnx.Rngs(0)), DATA)


def test_a_penalty_is_traced_and_left_out_of_the_recorded_loss():
    def task(strength):
        data = np.ones((4, 1)), np.ones(4)
        return og.tasks.supervised(
            lambda key: 0.0, lambda w, x, key: w * x, data, penalty=lambda w: strength * w**2
        )

    arguments = task, og.sgd(0.1), og.grid(strength=[1, 3])
    assert len(og.plan(*arguments, steps=1).groups) == 1
    loss = sweep(*arguments, steps=100).data.train_loss
    np.testing.assert_allclose(loss[:, 0, 0], [(1 / 2) ** 2, (3 / 4) ** 2], rtol=1e-5)


def test_float_labels_for_a_classifier_are_refused():
    task = og.tasks.supervised(lambda key: jnp.ones((3, 2)), lambda w, x, key: x @ w, (X, Y))
    with pytest.raises(ValueError, match="make the labels integers"):
        og.plan(task, og.adam(), og.grid(), steps=1)


def test_digits_is_standardized_on_its_training_split_alone():
    task = og.tasks.digits()
    x = task.train[0]
    assert [len(y) for _, y in task.splits.values()] == [1197, 300, 300]
    np.testing.assert_allclose(x.mean(0), 0, atol=1e-6)
    assert set(x.std(0).round(5)) == {0, 1}
    assert abs(task.validation[0].mean(0)).max() > 0.01


@pytest.mark.parametrize(
    ("name", "metric", "bound"),
    [
        ("digits_cnn", "test_loss", 0.3),
        ("moons", "test_loss", 0.3),
        ("polynomial", "test_loss", 0.2),
        ("bowl", "train_loss", 0.01),
        ("rosenbrock", "train_loss", 4),
    ],
)
def test_built_in_tasks_can_be_learned(name, metric, bound):
    result = sweep(getattr(og.tasks, name), adam, og.grid(lr=[0.01, 0.1]), steps=100)
    assert result.best().metrics[metric] < bound
