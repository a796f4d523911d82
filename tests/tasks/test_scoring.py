"""Labels, and the losses and metrics of `supervised`, which the adapters share."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optgrad as og
from tests.tasks.loops import run, trace

# The model below passes these on as its logits, so it predicts the classes 0, 1, 2, 2.
LOGITS = np.float32([[2, 0, 0], [0, 2, 0], [0, 0, 2], [0, 1, 3]])
VALID = np.array([0, 1, 2, 1])
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def scaled(train, **options):
    return og.tasks.supervised(lambda key: 1.0, lambda w, x, key: w * x, train, **options)


def scores(task, batch=None):
    batch = jax.tree.map(jnp.asarray, batch or task.train)
    return jax.jit(lambda: task.metrics(1.0, batch) | {"loss": task.loss(1.0, batch, None)})()


MAKERS = {
    "supervised": scaled,
    "linen": lambda *args, **kw: og.tasks.from_linen(nn.Dense(3), *args, **kw),
    "nnx": lambda *args, **kw: og.tasks.from_nnx(lambda r: nnx.Linear(3, 3, rngs=r), *args, **kw),
    "equinox": lambda *args, **kw: og.tasks.from_equinox(
        lambda key: eqx.nn.Linear(3, 3, key=key), *args, **kw
    ),
}


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize(
    ("split", "labels", "stray"),
    [
        ("train", [-1, 1, 1, -1], -1),
        ("validation", [1, 2, 3, 1], 3),
        ("test", [0, -100, 1, 2], -100),
    ],
)
def test_a_label_that_is_no_class_is_refused(maker, split, labels, stray):
    splits = {"train": (LOGITS, VALID), split: (LOGITS, np.array(labels))}
    with pytest.raises(ValueError, match=f"{split} has the label {stray}, .* 0 to 2"):
        trace(MAKERS[maker](splits.pop("train"), **splits))


def test_generated_labels_are_sampled_and_one_that_is_missed_counts_as_no_class():
    def generator(lowest):
        return lambda key: (LOGITS, jax.random.randint(key, (4,), lowest, 3))

    with pytest.raises(ValueError, match="train has the label -1"):
        trace(scaled(generator(-1)))
    task = scaled(generator(0))
    assert scores(task, (LOGITS, VALID))["accuracy"] == 0.75
    assert np.isnan(list(scores(task, (LOGITS, VALID - 1)).values())).all()


def masked_mean(outputs, y):
    is_real = y != -100
    return (cross_entropy(outputs, jnp.where(is_real, y, 0)) * is_real).sum() / is_real.sum()


def test_padding_that_the_loss_masks_is_left_out_of_the_accuracy():
    task = scaled((LOGITS, np.array([0, -100, 2, 1])), loss=masked_mean)
    final = run(task, optax.sgd(0.0)).best().metrics
    assert final["train_accuracy"] == pytest.approx(2 / 3)
    real = [0, 2, 3]
    expected = np.log(np.exp(LOGITS[real]).sum(1)) - LOGITS[real, VALID[real]]
    assert final["train_loss"] == pytest.approx(expected.mean())


@pytest.mark.parametrize(
    ("outputs", "targets", "loss"),
    [
        (LOGITS[:, :2], 2 * (VALID > 0) - 1, lambda o, y: jax.nn.softplus(y * (o[:, 0] - o[:, 1]))),
        (LOGITS, VALID + 1, lambda o, y: cross_entropy(o, y - 1)),
        (LOGITS[:, :1], VALID % 2, lambda o, y: optax.sigmoid_binary_cross_entropy(o[:, 0], y)),
        ((LOGITS, LOGITS), VALID, lambda o, y: cross_entropy(o[0], y)),
        (LOGITS, (VALID, VALID > 0), lambda o, y: cross_entropy(o, y[0]) * y[1]),
    ],
)
def test_targets_that_only_the_loss_understands_get_no_accuracy(outputs, targets, loss):
    task = og.tasks.supervised(lambda key: 1.0, lambda w, x, key: x, (outputs, targets), loss=loss)
    assert scores(task) == {"loss": pytest.approx(float(loss(outputs, targets).mean()))}


@pytest.mark.parametrize("stray", [-1, 3, -100])
def test_a_loss_that_indexes_with_a_stray_label_is_refused(stray):
    with pytest.raises(ValueError, match=f"train has the label {stray}.* as an index"):
        trace(scaled((LOGITS, np.array([0, 1, stray, 2])), loss=cross_entropy))


COLUMN, TARGETS = LOGITS[:, :1], np.float32([1, 0, 2, 1])


@pytest.mark.parametrize(
    ("outputs", "targets", "options"),
    [
        (COLUMN, TARGETS, {"loss": lambda o, y: jnp.mean((o - y) ** 2)}),
        (TARGETS, COLUMN, {"loss": jax.jit(lambda o, y: jnp.mean(abs(o - y)))}),
        (LOGITS, TARGETS, {"loss": lambda o, y: (o[:, :1] - y) ** 2 * jnp.exp(o[:, 1:2])}),
        (COLUMN, TARGETS, {"metrics": lambda o, y: {"right": (o > 0) == y}}),
    ],
)
def test_pairing_every_output_with_every_target_by_accident_is_refused(outputs, targets, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}= broadcasts outputs of shape"):
        trace(scaled((outputs, targets), **options))


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, y: jax.nn.relu(1 - (o - o[:, 0])) * (y[:, None] > y),
        lambda o, y: abs(o - y[None, :]),
        lambda o, y: (o * jnp.ones(4) - y[:, None]) ** 2,
    ],
)
def test_a_deliberate_loss_over_all_pairs_is_left_alone(loss):
    expected = float(loss(COLUMN, TARGETS).mean())
    assert scores(scaled((COLUMN, TARGETS), loss=loss))["loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        ({"x": LOGITS, "y": VALID}, {}, r"train must be a pair \(x, y\), but is a dict"),
        (lambda key: (LOGITS, VALID, jax.random.normal(key)), {}, "A batch must be a pair"),
        ((LOGITS, VALID), {"loss": "mse"}, "loss must be a function"),
        ((LOGITS, VALID), {"metrics": lambda o, y: o.sum()}, "metrics= must return a dict"),
        ((LOGITS, (VALID, VALID)), {}, "one array as the targets"),
    ],
)
def test_misshapen_arguments_are_named(train, options, message):
    with pytest.raises(TypeError, match=message):
        trace(scaled(train, **options))
