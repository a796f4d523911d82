"""The kit finds faults that begin late, and names the step and the leaf."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optgrad as og
from optgrad.testing import PropertyError, check_transform
from optgrad.testing.properties import ALWAYS


def only(name, factory, **options):
    check_transform(factory, skip=ALWAYS.keys() - {name}, **options)


def planted(on_update=lambda t, g: 1.0, on_state=lambda t, kept, g: kept):
    """Gradient descent whose update of "w" is multiplied by something, with one kept number."""

    def update(grads, state, params):
        count, kept = state["count"], state["kept"]
        updates = {"b": -grads["b"], "w": -grads["w"] * on_update(count, grads["w"]) * kept**0}
        return updates, {"count": count + 1, "kept": on_state(count, kept, grads["w"])}

    start = {"count": jnp.int32(0), "kept": jnp.float32(1)}
    return lambda: optax.GradientTransformation(lambda params: start, update)


def nan_when(holds):
    return planted(lambda t, g: jnp.where(holds(t), jnp.nan, 1))


def off_under_jit_when(holds):
    return planted(lambda t, g: jnp.where(holds(t), 1 + isinstance(g, jax.core.Tracer), 1))


def wrong_refresh():
    def update(grads, state, params):
        count, scale = state
        fresh = count + 2.0 * isinstance(count, jax.core.Tracer)
        new_scale = jnp.where(count % 37 == 36, fresh, scale)
        return optax.tree.scale(-scale, grads), (count + 1, new_scale)

    return optax.GradientTransformation(lambda params: (jnp.int32(0), jnp.float32(1)), update)


LATE = [
    ("finite", nan_when(lambda t: t >= 5), r"step 5, updates\['w'\] holds nan"),
    ("finite", nan_when(lambda t: t >= 1000), r"step 1000, updates\['w'\]"),
    ("finite", nan_when(lambda t: t % 173 == 172), r"step 172, updates\['w'\]"),
    ("finite", planted(on_state=lambda t, x, g: 2 * x), r"step 127, state\['kept'\] holds inf"),
    (
        "finite",
        planted(on_state=lambda t, x, g: jnp.where((t > 50) & (g[0, 0] == 0), jnp.nan, x)),
        r"(?s)step 51, state\['kept'\].*then zeros",
    ),
    ("jit", off_under_jit_when(lambda t: t >= 1234), r"step 1234, updates\['w'\]"),
    ("jit", off_under_jit_when(lambda t: t % 250 == 249), r"step \d*[49]9, updates\['w'\]"),
    ("jit", wrong_refresh, r"step 37, updates\['b'\]"),
]


@pytest.mark.parametrize(("name", "factory", "message"), LATE)
def test_a_late_fault_is_named(name, factory, message):
    with pytest.raises(PropertyError, match=message):
        only(name, factory)


def test_steps_sets_the_length():
    late = nan_when(lambda t: t == 4999)
    only("finite", late, steps=4999)
    with pytest.raises(PropertyError, match="step 4999"):
        only("finite", late, steps=5000)
    only("jit", late, steps=1)
    with pytest.raises(ValueError, match="steps=0"):
        only("finite", late, steps=0)


def test_a_factory_still_gets_its_own_steps():
    with pytest.raises(PropertyError, match="step 7,"):
        only("finite", lambda steps: nan_when(lambda t: t >= steps // 2)(), steps=14)


def test_a_state_may_hold_infinity_from_the_start():
    waiting = optax.contrib.reduce_on_plateau(accumulation_size=10)
    only("finite", lambda: og.chain(og.sgd(0.1), waiting))
