"""The kit can fail: a planted bug for each property is caught, and named."""

import itertools

import jax
import jax.numpy as jnp
import optax
import pytest

import optgrad as og
from optgrad.testing import PropertyError, assert_matches, check_transform
from optgrad.testing.properties import ALWAYS, ON_REQUEST


def counts_calls(k):
    calls = itertools.count(1)
    return og.per_leaf(lambda g: -k * g * next(calls))


def with_state(init, advance):
    def factory(k):
        inner = og.per_leaf(lambda g: -k * g)
        return optax.GradientTransformation(
            init, lambda g, state, w: (inner.update(g, inner.init(w), w)[0], advance(state, g))
        )

    return factory


def mutate(state, grads):
    state["count"] += 1
    return state


def rule(function):
    return lambda k: og.per_leaf(lambda g: function(g, k))


def is_traced(x):
    return isinstance(x, jax.core.Tracer)


PLANTED = [
    ("pure", counts_calls),
    ("pure", with_state(lambda p: {"count": jnp.zeros(())}, mutate)),
    ("jit", rule(lambda g, k: -k * g if g.sum() > 0 else -g)),
    ("jit", rule(lambda g, k: -k * g * (1 + is_traced(g)))),
    ("traces_once", with_state(lambda p: 0.0, lambda s, g: s + jnp.ones((), jnp.float32))),
    ("vmap", rule(lambda g, k: -float(k) * g)),
    ("vmap", rule(lambda g, k: -(k if isinstance(k, float) else 0.1) * g)),
    (
        "stable_state",
        with_state(optax.tree.zeros_like, lambda s, g: optax.tree.cast(s, jnp.float32)),
    ),
    ("stable_state", with_state(lambda p: jnp.zeros(0), lambda s, g: jnp.append(s, 1))),
    ("finite", rule(lambda g, k: -k * g / abs(g))),
    ("finite", rule(lambda g, k: -k * g**3)),
    ("finite", rule(lambda g, k: -k * jnp.where(g == 0, 0, g / (g * g) ** 0.3))),
    ("differentiable", rule(lambda g, k: -k * g / (jnp.sqrt(g * g) + 1))),
    ("differentiable", rule(lambda g, k: -jax.lax.stop_gradient(k) * g)),
    ("trees", lambda k: optax.stateless_with_tree_map(lambda g, w: -k * w)),
    ("trees", rule(lambda g, k: -k * g / (1 + abs(g).max()))),
    ("scale_invariant", og.sgd),
    ("permutation_equivariant", rule(lambda g, k: -k * g.cumsum(0))),
    ("descends", rule(lambda g, k: k * g)),
]


@pytest.mark.parametrize(("name", "factory"), PLANTED, ids=[name for name, _ in PLANTED])
def test_a_planted_bug_is_caught(name, factory):
    with pytest.raises(PropertyError, match=r"Input: .*params=") as caught:
        check_transform(lambda k: factory(k), k=0.1, also=[name], skip=ALWAYS.keys() - {name})
    assert list(caught.value.failures) == [name]


def test_every_property_has_a_planted_bug():
    assert {name for name, _ in PLANTED} == set(ALWAYS | ON_REQUEST)


def test_every_broken_property_is_reported():
    with pytest.raises(PropertyError) as caught:
        check_transform(optax.adam, learning_rate=0.1, b2=0.99)
    assert set(caught.value.failures) == {"stable_state", "differentiable", "trees"}


def test_a_misspelt_property_is_refused():
    with pytest.raises(ValueError, match="no property 'descend'"):
        check_transform(og.adam, also=["descend"])


def test_a_mismatch_names_the_first_step_and_leaf():
    late = og.milestone_decay(0.1, [37], 0.99)
    with pytest.raises(AssertionError, match=r"step 37, leaf \['w'\]"):
        assert_matches(og.split(og.matrices_only, late, og.sgd(0.1)), optax.sgd(0.1))


def test_a_misplaced_eps_and_nan_are_mismatches():
    with pytest.raises(AssertionError, match="differ"):
        assert_matches(og.rmsprop(0.1), optax.rmsprop(0.1))
    with pytest.raises(AssertionError, match="nan"):
        assert_matches(optax.scale(jnp.nan), optax.scale(jnp.nan))
