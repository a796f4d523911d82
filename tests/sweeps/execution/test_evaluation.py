"""A recorded value is the user's function on the whole split, at the weights to evaluate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics as reference

import optgrad as og
from optgrad.sweeps.execution import keeping
from optgrad.sweeps.planning import hardware
from tests import plain, toys
from tests.toys import regression, sweep

entropy = optax.softmax_cross_entropy_with_integer_labels


@pytest.fixture(params=["whole", "in blocks"])
def _either_way(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(hardware, "_CPU_BLOCK_BYTES", 2**12)
        monkeypatch.setattr(hardware, "_ACCELERATOR_BLOCK_BYTES", 2**12)


@pytest.mark.usefixtures("_either_way")
def test_a_padded_token_loss_is_taken_over_all_tokens():
    rng = np.random.default_rng(0)
    tokens = rng.integers(6, size=(250, 9))
    # Sorted by length, and the last quarter has no labels at all.
    mask = np.arange(8) < np.maximum(np.linspace(8, -3, 250), 0)[:, None]

    def loss(table, batch, key):
        tokens, mask = batch
        return (entropy(table[tokens[:, :-1]], tokens[:, 1:]) * mask).sum() / mask.sum()

    task = og.Task(
        lambda key: 3 * jax.random.normal(key, (6, 6)),
        loss,
        (tokens, mask),
        (tokens[::5], mask[::5]),
        batch_size=32,
        metrics=lambda table, batch: {"perplexity": jnp.exp(loss(table, batch, None))},
    )
    result = sweep(task, og.sgd, og.grid(learning_rate=[0.1, 1]), steps=4, seeds=2)
    expected, _ = plain.loop(task, optax.sgd(1), 1, [4])
    plain.assert_cell_equals(result.data.sel(learning_rate=1, seed=1), expected)


@pytest.mark.usefixtures("_either_way")
def test_metrics_that_are_no_means_equal_scikit_learns():
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1], 400)
    x = np.float32(rng.standard_normal((800, 3)) + y[:, None])

    def metrics(w, batch):
        scores, y = batch[0] @ w, batch[1]
        ranks, positives = jnp.argsort(jnp.argsort(scores)) + 1, y.sum()
        wins = (ranks * y).sum() - positives * (positives + 1) / 2
        return {
            "auc": wins / (positives * (len(y) - positives)),
            "f1": 2 * ((scores > 0) * y).sum() / ((scores > 0).sum() + positives),
            "r2": 1 - jnp.mean((scores - y) ** 2) / y.var(),
            "worst": abs(scores - y).max(),
        }

    def loss(w, batch, key):
        weights = 1 + 4 * batch[1]
        return jnp.average((batch[0] @ w - batch[1]) ** 2, weights=weights)

    task = og.Task(lambda key: jnp.zeros(3), loss, (x, y), (x[::4], y[::4]), None, 16, metrics)
    result = sweep(task, og.sgd(0.05), og.grid(), steps=5)
    scores, found = x @ np.asarray(result.params()), result.best().metrics
    expected = {
        "train_auc": reference.roc_auc_score(y, scores),
        "train_f1": reference.f1_score(y, scores > 0),
        "train_r2": reference.r2_score(y, scores),
        "train_worst": reference.max_error(y, scores),
        "train_loss": reference.mean_squared_error(y, scores, sample_weight=1 + 4 * y),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_generated_batches_are_evaluated_on_enough_of_them():
    task = og.Task(
        lambda key: 0.0,
        lambda w, x, key: jnp.mean((w - x) ** 2),
        lambda key: jax.random.normal(key, (8,)),
    )
    assert sweep(task, og.sgd(0.0), og.grid(), steps=1).best().value == pytest.approx(1, abs=0.05)


def language_task(vocabulary, pick):
    tokens = np.zeros((4000, 251), np.int32)

    def loss(params, tokens, key):
        scores = jax.nn.log_softmax(jnp.tanh(params[0][tokens[:, :-1]]) @ params[1])
        mask = tokens[:, 1:] > 0
        return -(pick(scores, tokens[:, 1:]) * mask).sum() / mask.sum()

    shapes = (vocabulary, 16), (16, vocabulary)
    return og.Task(lambda key: [jnp.ones(shape) for shape in shapes], loss, tokens, batch_size=2)


def test_a_million_tokens_of_a_large_vocabulary_are_planned_in_little_memory():
    def pick(scores, labels):
        return jnp.take_along_axis(scores, labels[..., None], -1)[..., 0]

    plan = og.plan(language_task(50_000, pick), og.adam, og.grid(learning_rate=[1, 2]), steps=1)
    assert plan.groups[0].source.evaluations["train"].peak > 2e11
    assert plan.groups[0].run.evaluations["train"].peak < 2**30


def test_an_evaluation_that_cannot_be_cut_or_held_is_refused_with_the_mend():
    def pick(scores, labels):
        return jnp.sort(scores, axis=0)[..., 0]

    with pytest.raises(ValueError, match=r"Evaluating train would take .*TB.*Reduce each example"):
        og.plan(language_task(500_000, pick), og.adam(), og.grid(), steps=1)


@pytest.mark.slow
def test_large_splits_are_evaluated_in_bounded_memory():
    code = """
import jax, jax.numpy as jnp, numpy as np, optax, optgrad as og
from tests.toys import peak_memory, sweep
entropy, rng = optax.softmax_cross_entropy_with_integer_labels, np.random.default_rng(0)

def pictures(params, x, key):
    hidden = jax.lax.conv(x[:, None], params[0], (2, 2), "SAME")
    return jax.nn.relu(hidden).mean((2, 3)) @ params[1]

images = rng.random((60_000, 28, 28), np.float32), rng.integers(10, size=60_000)
tokens = tuple(rng.integers(400, size=(2, 4000, 250)))
tasks = {
    10: (lambda key: (jnp.ones((32, 1, 3, 3)), jnp.zeros((32, 10))), pictures, images),
    400: (lambda key: jnp.zeros((400, 400)), lambda w, x, key: w[x], tokens),
}
for classes, parts in tasks.items():
    result = sweep(og.tasks.supervised(*parts, batch_size=8), og.sgd(0.0), og.grid(), steps=1)
    np.testing.assert_allclose(result.best().value, np.log(classes), rtol=1e-4)
print(peak_memory())
"""
    # Whole, the hidden layer or the logits alone would take 1.5 GB.
    assert int(toys.output_of(toys.start_python(code, JAX_PLATFORMS="cpu"))) < 1.4e9


class Average(NamedTuple):
    weights: dict

    def eval_params(self, params):
        return self.weights


def averaging():
    def update(updates, state, params):
        return updates, Average(optax.incremental_update(params, state.weights, 0.3))

    return optax.GradientTransformation(Average, update)


def schedule_free(rate):
    return optax.contrib.schedule_free_adamw(rate, warmup_steps=2)


def only_w(state, params):
    inner = state.inner_states["free"].inner_state
    average = optax.contrib.schedule_free_eval_params(inner._replace(z=inner.z["w"]), params["w"])
    return params | {"w": average}


def sam(rate, is_opaque):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.2))
    return optax.contrib.sam(optax.sgd(rate), ascent, opaque_mode=is_opaque)


average = optax.contrib.schedule_free_eval_params
# Each optimizer, with what a plain loop has to know about it.
CONVENTIONS = {
    "schedule-free": (schedule_free, {"weights": average}),
    "schedule-free in a chain": (
        lambda rate: optax.MultiSteps(optax.chain(optax.clip(1.0), schedule_free(rate)), 2),
        {"weights": lambda state, params: average(state.inner_opt_state[1], params)},
    ),
    "schedule-free for one leaf": (
        lambda rate: optax.partition(
            {"free": schedule_free(rate), "plain": optax.sgd(rate)}, {"w": "free", "v": "plain"}
        ),
        {"weights": only_w},
    ),
    "lookahead": (
        lambda rate: optax.lookahead(optax.adam(rate), 3, 0.5),
        {"weights": lambda state, params: params.slow, "wrap": optax.LookaheadParams.init_synced},
    ),
    "lookahead in our chain": (
        lambda rate: og.chain(og.add_l2_penalty(0.1), optax.lookahead(og.adam(rate), 3, 0.5)),
        {"weights": lambda state, params: params.slow, "wrap": optax.LookaheadParams.init_synced},
    ),
    "a user's average": (
        lambda rate: optax.chain(optax.sgd(rate), averaging()),
        {"weights": lambda state, params: state[1].weights},
    ),
    "sam": (
        lambda rate: sam(rate, False),
        {"weights": lambda state, p: optax.tree.where(state.steps_since_sync, state.cache, p)},
    ),
    "opaque sam": (
        lambda rate: sam(rate, True),
        {"extras": lambda value, grads, loss: {"grad_fn": lambda p, _: jax.grad(loss)(p)}},
    ),
    "sophia": (optax.contrib.sophia, {"extras": lambda value, grads, loss: {"obj_fn": loss}}),
    "accumulated plateau": (
        lambda rate: optax.MultiSteps(
            optax.chain(optax.sgd(rate), optax.contrib.reduce_on_plateau(0.5, patience=1)), 2
        ),
        {"extras": lambda value, grads, loss: {"value": value}},
    ),
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_optimizers_with_conventions_of_their_own_equal_a_plain_loop(name, caplog):
    (make, conventions), task = CONVENTIONS[name], regression()
    result = sweep(
        task, lambda lr: make(lr), og.grid(lr=[0.03, 0.1]), steps=7, seeds=2, eval_every=2
    )
    assert "lookahead" not in caplog.text
    expected, params = plain.loop(task, make(0.1), 1, [0, 2, 4, 6, 7], **conventions)
    plain.assert_cell_equals(result.data.sel(lr=0.1, seed=1), expected)
    np.testing.assert_allclose(result.params(lr=0.1, seed=1)["w"], params["w"], atol=1e-4)


def test_pruning_and_training_again_use_the_weights_to_evaluate(monkeypatch):
    monkeypatch.setattr(keeping, "_KEPT_BYTES", 0)
    task, space = regression(), og.grid(rate=[0.01, 0.03, 0.1, 0.3])
    result = sweep(task, schedule_free, space, steps=8, prune=og.halving(2, 1))
    loops = [
        plain.loop(task, schedule_free(x), 0, [4, 8], weights=average)
        for x in space.axes["rate"].values
    ]
    early = np.array([metrics["val_loss"][0] for metrics, _ in loops])
    np.testing.assert_array_equal(result.data.pruned[:, 0], early > np.median(early))
    best = space.axes["rate"].values.index(result.best().hyperparams["rate"])
    np.testing.assert_allclose(result.params()["w"], loops[best][1]["w"], atol=1e-4)


@pytest.mark.parametrize("wrap", [optax.flatten, lambda inner: og.split(True, inner, og.sgd(0.1))])
def test_eval_params_sees_through_wrappers_that_reshape_the_state(wrap):
    def after_two_steps(optimizer):
        params = {"a": jnp.ones(2), "b": jnp.full((2, 1), 3.0)}
        state = optimizer.init(params)
        for _ in range(3):
            updates, state = optimizer.update(params, state, params)
            params = optax.apply_updates(params, updates)
        return state, params

    inner = optax.contrib.schedule_free_sgd(0.3)
    expected = average(*after_two_steps(inner))
    jax.tree.map(
        np.testing.assert_allclose, og.eval_params(*after_two_steps(wrap(inner))), expected
    )


@pytest.mark.parametrize("score", [jnp.nan, 1.0])
def test_nothing_is_pruned_when_there_is_nothing_to_rank_by(score):
    task = regression(metrics=lambda params, batch: {"accuracy": score})
    space, prune = og.grid(lr=[0.01, 0.03, 0.1, 1e30]), og.halving(metric="accuracy")
    data = sweep(task, toys.sgd, space, steps=32, prune=prune).data
    assert not data.pruned.any()
    assert np.isfinite(data.val_loss[:, 0, -1]).values.tolist() == [True, True, True, False]


def test_runs_of_different_lengths_have_a_value_at_every_recorded_step(tmp_path):
    def run(*sizes, store=None):
        task, space = (
            lambda batch_size: regression(batch_size=batch_size),
            og.grid(batch_size=sizes),
        )
        return sweep(task, og.adam(0.01), space, epochs=2, eval_every=3, store=store)

    whole = run(10, 25)
    assert whole.data.val_loss.notnull().all()
    run(10, store=tmp_path)
    np.testing.assert_allclose(run(10, 25, store=tmp_path).data.val_loss, whole.data.val_loss, 1e-5)
    assert run(10, store=tmp_path).data.val_loss.notnull().all()
    run(25, 20, store=tmp_path)
    assert og.load(tmp_path).to_dataframe().val_loss.notna().all()


@pytest.mark.parametrize(
    ("dtype", "size"), [("float16", 600), ("float16", 2e-4), ("float32", 1e25)]
)
def test_norms_neither_overflow_nor_vanish(dtype, size):
    tree = {"w": jnp.full(4, size / 2, dtype), "none": None, "empty": jnp.zeros(0)}
    assert og.grad_norm(tree) == og.update_norm(tree) == pytest.approx(size, rel=1e-3)
