"""Windows of tokens, the language model, and the recurrent and physics-informed tasks."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import optgrad as og
from tests.toys import sweep

TEXT = "ünder the spreading chestnut tree\r\n" * 9
TINY = {"context": 7, "layers": 1, "width": 8, "heads": 2, "batch_size": 4}


def test_windows_are_cut_from_all_of_the_training_tokens_and_no_others():
    data = og.tasks.windows(np.arange(40), context=4, batch_size=500, validation=0.25, test=0.25)
    x, y = jax.jit(data["train"])(jax.random.key(0))
    np.testing.assert_array_equal(x, x[:, :1] + np.arange(4))
    np.testing.assert_array_equal(y, x + 1)
    assert set(x[:, 0].tolist()) == set(range(16))
    for split, targets in (("validation", range(21, 30)), ("test", range(31, 40))):
        x, y = data[split]
        assert y[y >= 0].tolist() == (x + 1)[y >= 0].tolist() == list(targets)


def test_a_users_model_is_scored_on_every_held_out_token_and_the_text_is_not_copied():
    tokens = np.random.default_rng(0).integers(5, size=10**6, dtype=np.uint8)
    data = og.tasks.windows(tokens, context=64, batch_size=4, validation=1e-4)
    plan = og.plan(og.tasks.from_linen(nn.Embed(5, 5), **data), og.sgd(0.1), og.grid(), steps=2)
    assert plan.groups[0].run.step.traffic < len(tokens)
    result = og.run(plan, progress=False)
    table, held_out = result.params()["params"]["embedding"], tokens[-100:]
    losses = -scipy.special.log_softmax(table, axis=1)[held_out[:-1], held_out[1:]]
    assert result.best().value == pytest.approx(losses.mean(), rel=1e-5)
    assert result.cost.examples.item() == 8


def test_a_file_a_string_and_bytes_are_one_text(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(TEXT.encode())
    tasks = [og.tasks.language_model(each, **TINY) for each in (path, TEXT, TEXT.encode())]
    assert len({task.validation[1].tobytes() for task in tasks}) == 1
    alphabet, targets = sorted(set(TEXT.encode())), tasks[0].validation[1]
    assert TEXT.encode().endswith(bytes(alphabet[i] for i in targets[targets >= 0]))


def test_the_language_model_has_nanogpts_size_and_sees_only_the_past():
    recipe = {"context": 64, "layers": 4, "width": 128, "heads": 4}
    task = og.tasks.language_model(bytes(range(65)) * 20, **recipe)
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == 804_096
    assert og.dimension_numbers(shapes)["token_embedding"] is None
    task = og.tasks.language_model(TEXT, **TINY)

    @jax.jit
    def loss_at_3(tokens):
        targets = jnp.full((1, 7), -100).at[0, 3].set(1)
        return task.loss(task.init(jax.random.key(0)), (tokens[None], targets), None)

    first, *changed = (loss_at_3(np.eye(7, dtype=int)[i] * bool(i)) for i in (0, 2, 4))
    assert changed[0] != first == changed[1]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("short text", {}, "too short for context=7: of its 10 tokens, validation gets 1"),
        (b"", {}, "too short"),
        ("a" * 500, {}, "nothing to predict"),
        (__file__, {}, "A string is the text itself"),
        (Path("no such file"), {}, "no such file"),
        (np.arange(500), {}, r"og\.tasks\.windows"),
        (TEXT, {"heads": 3}, "multiple of heads"),
        (TEXT, {"validation": 1}, "below 1"),
    ],
)
def test_mistakes_are_named(text, options, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        og.tasks.language_model(text, **TINY | options)


def test_the_recurrent_task_is_learned():
    result = sweep(
        og.tasks.recurrent(length=6), og.adam(0.02), og.grid(), steps=300, eval_every=300
    )
    before, after = result.data.val_loss.values.ravel()
    assert after < 1 / 60 < 1 / 6 < before


def test_lbfgs_finishes_what_adam_begins_on_the_pinn():
    task = og.tasks.pinn(width=8, depth=1, points=64)
    trunk = sweep(task, og.adam(0.02), og.grid(), steps=300)
    result = sweep(task, optax.lbfgs(), og.grid(), steps=600, start_from=trunk, fresh_state=True)
    assert result.best("error").value < min(0.05, trunk.best("error").value / 2)
