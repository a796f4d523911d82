"""A run's length as an axis, and functions that are told it."""

import numpy as np
import pytest

import optgrad as og
from tests import plain
from tests.toys import parabola, regression, sweep


def decaying(lr, total_steps):
    return og.sgd(og.linear_decay(lr, total_steps))


def loss_on_the_parabola(lr, steps):
    return np.prod(1 - lr * (1 - np.arange(steps) / steps)) ** 2 / 2


def test_each_length_is_a_run_of_its_own_and_a_store_takes_more(tmp_path):
    for lengths in ([4], [2, 4, 7]):
        result = sweep(parabola(), decaying, og.grid(lr=[0.1, 0.3], steps=lengths), store=tmp_path)
    expected = [[loss_on_the_parabola(lr, n) for n in lengths] for lr in (0.1, 0.3)]
    for each in (result, og.load(tmp_path)):
        np.testing.assert_allclose(each.data.train_loss.isel(step=-1).squeeze(), expected, 1e-5)
        assert each.best().hyperparams == {"lr": 0.3, "steps": 7}
    assert result.params(lr=0.1, steps=2) == pytest.approx(0.9 * 0.95)


def test_batch_sizes_at_a_fixed_number_of_examples():
    def task(batch_size):
        return regression(batch_size=batch_size)

    space = og.grid(lr=0.1, batch_size=[10, 25], steps=[4, 10])
    by_axis = sweep(
        task, decaying, space.where(lambda batch_size, steps: batch_size * steps == 100)
    )
    by_epochs = sweep(task, decaying, og.grid(lr=0.1, batch_size=[10, 25]), epochs=2)
    expected, _ = plain.loop(task(25), decaying(0.1, 4), 0, [4])
    plain.assert_cell_equals(by_axis.data.sel(batch_size=25, steps=4, step=4), expected)
    plain.assert_cell_equals(by_epochs.data.sel(batch_size=25, step=4), expected)


def test_a_task_is_told_too_but_a_default_or_an_axis_stands():
    def task(total_steps, scale=1.0):
        return og.Task(lambda key: scale * total_steps, lambda x, batch, key: x)

    def values(task, space, **options):
        result = sweep(task, og.sgd(0.0), space, **options)
        return result.data.train_loss.isel(step=-1).values.ravel().tolist()

    assert values(task, og.grid(), steps=3) == [3]
    assert values(task, og.grid(steps=[3, 5], scale=[1.0, 2.0])) == [3, 6, 5, 10]
    assert values(task, og.grid(total_steps=[9]), steps=3) == [9]
    assert values(lambda total_steps=8: task(total_steps), og.grid(steps=[3])) == [8]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([0], "steps=0 is out of range"), ([2.5], "whole number"), ({"short": 3}, "plain numbers")],
)
def test_a_length_that_is_no_count_is_refused(lengths, message):
    with pytest.raises((ValueError, TypeError), match=message):
        og.plan(parabola(), og.sgd(0.1), og.grid(steps=lengths))
