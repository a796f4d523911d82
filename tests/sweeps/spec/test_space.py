"""Filters, unions and products of spaces, and how results lay them out."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optgrad as og
from tests.toys import parabola, regression, sweep


def listed(space):
    positions = space.positions(sorted(space.axes))
    columns = ([space.axes[name].values[i] for i in at] for name, at in positions.items())
    return sorted(zip(*columns, strict=True))


values = st.lists(st.integers(0, 5), min_size=1, max_size=3, unique=True)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(values, values, values, values, values)
def test_spaces_combine_as_sets_do(a, b, other_a, other_b, c):
    union = og.grid(a=a, b=b) + og.grid(b=other_b, a=other_a)
    space = (og.grid(c=c) * union).where(lambda a, c, least=c[0] + a[0]: a + c >= least)
    pairs = {*itertools.product(a, b), *itertools.product(other_a, other_b)}
    expected = sorted((*x, z) for x in pairs for z in c if x[0] + z >= c[0] + a[0])
    assert listed(space) == expected
    assert len(space) == len(expected)
    assert set(space.axes["a"].labels) == {x[0] for x in expected}


def scaled_sgd(lr, scale):
    return og.sgd(lr * scale)


def test_a_filtered_grid_keeps_its_axes_and_has_gaps():
    space = og.grid(lr=[0.1, 0.3], scale=[1, 2]).where(lambda lr, scale: lr * scale < 0.5)
    result = sweep(parabola(), scaled_sgd, space, steps=1)
    expected = np.square([[0.9, 0.8], [0.7, np.nan]]) / 2
    np.testing.assert_allclose(result.data.train_loss.squeeze(), expected, rtol=1e-6)
    assert result.best().hyperparams == {"lr": 0.3, "scale": 1}
    result.plot_heatmap("lr", "scale")


def test_a_grid_times_sampled_points_keeps_its_dimension_through_a_store(tmp_path):
    optimizers = {"scaled": scaled_sgd, "plain": lambda lr: og.sgd(lr)}
    for count in (2, 4):
        space = og.sobol(count, lr=og.uniform(0.1, 0.3)) * og.grid(scale=[1, 2])
        result = sweep(parabola(), optimizers, space, steps=1, store=tmp_path)
    for data in (result.data, og.load(tmp_path).data):
        losses = data.train_loss.squeeze()
        assert losses.sizes == {"optimizer": 2, "scale": 2, "trial": 4}
        assert data.lr.dims == ("optimizer", "trial")
        rates = data.lr * data.scale.where(data.optimizer == "scaled", 1)
        assert abs(losses - (1 - rates) ** 2 / 2).max(skipna=False) < 1e-6


NONSENSE = {
    "only one has 'b'": lambda: og.grid(a=1, b=1) + og.grid(a=2),
    "Both sides of . have the axis 'a'": lambda: og.grid(a=1) * og.grid(a=2),
    "Did you mean 'width'": lambda: og.grid(width=1).where(lambda wdth: True),
    "leaves nothing": lambda: og.grid(a=[1, 2]).where(lambda a: a > 2),
    "stands for two values": lambda: og.grid(a={"x": 1}) + og.grid(a={"x": 2}),
    "the limit is 16,777,216": lambda: og.grid(a=range(5000), b=range(5000)).where(lambda a: a),
}


@pytest.mark.parametrize("message", NONSENSE)
def test_nonsense_is_refused(message):
    with pytest.raises(ValueError, match=message):
        NONSENSE[message]()


def test_a_probe_can_ask_for_the_step_and_the_batch():
    task = regression(batch_size=25)
    probes = {"number": lambda step: step, "total": lambda batch: jnp.sum(batch[1])}
    data = sweep(task, og.sgd(0.1), og.grid(), steps=4, probes=probes).data.squeeze()
    assert data.number.values.tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(
        data.total.values.reshape(2, 2).sum(1), task.train[1].sum(), atol=1e-4
    )
