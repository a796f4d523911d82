"""A user's stage is named, checked and packed as ours are, and ours use only public tools."""

import ast
from pathlib import Path
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optgrad as og
from optgrad.testing import assert_matches, check_transform

PARAMS = {"w": jnp.ones((2, 3)), "v": jnp.ones((3, 1)), "bias": jnp.ones(3), "gain": jnp.ones(())}


class Average(NamedTuple):
    step: jax.Array | None
    size: optax.Params


@og.stage("normalizer", ranges={"softness": (0, 1)})
def scale_by_mean_size(decay=0.9, softness=0.1):
    def init(params):
        return Average(og.start_count(decay), og.filled_like(params, real=True))

    def update(g, state, params, **_):
        b = og.value_at(decay, state.step)
        size = og.leafwise(lambda x, s: b * s + og.complement(b) * abs(x), g, state.size)
        scaled = og.leafwise(lambda x, s: x / (s + softness), g, size)
        return scaled, Average(og.tick(state.step), size)

    return og.Stage.of(init, update)


def optimizer(lr, decay=0.9):
    return og.chain(scale_by_mean_size(decay), og.scale_by_learning_rate(lr))


def test_it_is_named_also_after_a_tree_map_and_leaves_what_it_returns_alone():
    assert repr(scale_by_mean_size(0.5)) == "scale_by_mean_size(decay=0.5, softness=0.1)"
    assert repr(jax.tree.map(lambda x: x, scale_by_mean_size())) == repr(scale_by_mean_size())

    @og.stage()
    def renamed(inner, *more, **options):
        return inner

    sign = og.scale_by_sign()
    assert repr(renamed(sign, 1, k=2)) == "renamed(inner=scale_by_sign(), 1, k=2)"
    assert repr(sign) == "scale_by_sign()"


def test_its_order_is_checked_by_its_own_role_or_those_of_its_parts():
    @og.stage()
    def made_of_optaxs(lr):
        return optax.adam(lr)

    @og.stage()
    def wrapper(inner):
        return optax.GradientTransformation(inner.init, lambda *args: inner.update(*args))

    with pytest.raises(ValueError, match="scale_by_mean_size comes after"):
        og.chain(og.constant(0.1), scale_by_mean_size())
    for whole in (made_of_optaxs(0.1), wrapper(og.sgd(0.1))):
        with pytest.raises(ValueError, match=f"learning-rate stage {whole.name}"):
            og.chain(whole, og.constant(0.1))
    chain = og.chain(wrapper(og.scale_by_adam()), og.constant(0.1))
    assert_matches(chain, og.adam(0.1))


def test_its_ranges_are_checked():
    with pytest.raises(ValueError, match=r"softness=2 is out of range: .* \[0, 1\]"):
        scale_by_mean_size(softness=2)
    with pytest.raises(ValueError, match=r"(?s)decay=1\.5 .*ranges=\{'decay': None\}"):
        scale_by_mean_size(1.5)
    free = og.stage(ranges={"beta": None})(lambda beta: og.identity())
    assert free(7).arguments == {"beta": 7}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: og.stage(lambda: og.identity()), "with the parentheses"),
        (lambda: og.stage("normaliser"), "not a valid Role"),
        (lambda: og.stage(ranges={"b": None})(lambda a: og.identity()), "ranges names 'b'"),
        (lambda: og.stage()(lambda: None)(), "must return an Optax transformation"),
        (lambda: og.combine(og.identity(), og.identity()), "takes a formula"),
        (lambda: -0.5 * og.constant(1.0), "factor=-0.5 is out of range"),
        (lambda: og.constant(1.0) / 0, "divisor=0 is out of range"),
        (lambda: og.constant(1.0) + "1", "must be a number"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_packed_it_is_sound_and_gives_the_same_numbers():
    check_transform(lambda lr, decay: og.packed(optimizer(lr, decay)), lr=0.1, decay=0.9, steps=9)
    scheduled = optimizer(0.1, og.linear_decay(0.9, 5, 0.5))
    assert_matches(og.packed(scheduled), scheduled)


@pytest.mark.parametrize(
    "formula",
    [
        lambda g: jax.tree.map(lambda x: x / og.safe_norm(x), g),
        lambda g: jax.tree.map(lambda x: x / x.size, g),
        lambda g: jax.tree.map(lambda x: x * 2 if x.ndim == 1 else x, g),
        lambda g: jax.tree.map(lambda x: x + jax.random.normal(jax.random.key(0), x.shape), g),
        lambda g: jax.tree.map(lambda x: x / len(jax.tree.leaves(g)), g),
        lambda g: jax.tree.map_with_path(lambda path, x: x * ("bias" in str(path)), g),
        lambda g: optax.clip_by_global_norm(1.0).update(g, ())[0],
    ],
)
def test_packing_is_refused_where_it_would_change_the_numbers(formula):
    @og.stage()
    def mine():
        return og.Stage.of(lambda params: (), lambda g, state, params, **_: (formula(g), state))

    with pytest.raises(ValueError, match="packed could change the results of mine"):
        og.packed(og.chain(mine(), og.constant(0.1))).init(PARAMS)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_combine_feeds_the_gradient_to_any_number_of_stages(count):
    parts = [og.scale_by_momentum(0.5), optax.scale(2.0), og.mean_square(0.5)][:count]
    combined = og.combine(
        lambda *xs: sum(xs[:-1]) * xs[-1], *parts, hyperparameters=[og.linear_decay(4.0, 4)]
    )
    g, state, outputs = jnp.float32(2), combined.init(1.0), []
    for _ in range(2):
        update, state = combined.update(g, state, 1.0)
        outputs.append(update)
    of_parts = np.array([[1, 4, 2], [1.5, 4, 3]])
    np.testing.assert_allclose(outputs, of_parts[:, :count].sum(axis=1) * [4, 3])


def test_arithmetic_on_schedules_gives_schedules():
    a, b, steps = og.linear_decay(1.0, 4), og.exp_decay(2.0, 0.1), jnp.arange(6)
    formulas = [
        lambda a, b: 0.5 * a + 1,
        lambda a, b: np.float32(0.5) * a * b,
        lambda a, b: jnp.float32(3) - a / 2,
        lambda a, b: 2 + a - 1 / b,
    ]
    for formula in formulas:
        chex.assert_trees_all_close(formula(a, b)(steps), formula(a(steps), b(steps)))
    assert_matches(og.chain(a * optax.constant_schedule(0.5)), og.sgd(og.linear_decay(0.5, 4)))
    assert jax.vmap(lambda x: (x * a)(2))(jnp.array([1.0, 4.0])).tolist() == [0.5, 2]
    assert repr(2 * og.constant(1.0) + 1) == "((2 * constant(value=1.0)) + 1)"
    with pytest.raises(ValueError, match="each flips the sign"):
        og.chain(og.sgd(0.1), 0.5 * a)


def test_our_own_stages_use_only_what_users_have():
    folder = Path(og.__file__).parent / "transforms"
    types = {"BranchesState", "Count", "Hyperparameter", "Mask", "Number", "Tree"}
    for name in ("adaptive", "moments", "normalization", "regularization", "search"):
        nodes = ast.parse((folder / f"{name}.py").read_text(encoding="utf-8")).body
        ours = [x for x in nodes if isinstance(x, ast.ImportFrom) and "optgrad" in x.module]
        assert {alias.name for node in ours for alias in node.names} <= {*og.__all__, *types}
