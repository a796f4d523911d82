"""What is read from a traced function."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from optgrad.compiler import fingerprint, traffic


def test_traffic_counts_every_trip_of_a_loop():
    def of(trips):
        loop = functools.partial(lax.scan, lambda x, _: (jnp.sin(x), None), length=trips)
        return traffic(jax.make_jaxpr(loop)(jnp.ones(10)).jaxpr)

    assert of(101) - of(1) == 100 * 10 * 4


def test_fingerprints_tell_functions_apart():
    def of(function):
        return fingerprint(jax.make_jaxpr(function)(1.0, 2.0).jaxpr)

    assert of(lambda x, y: jax.nn.relu(x) - y) == of(lambda x, y: jax.nn.relu(x) - y)
    different = [
        lambda x, y: x - y,
        lambda x, y: y - x,
        lambda x, y: x**2,
        lambda x, y: x**3,
        lambda x, y: x * 0.0,
        lambda x, y: x * -0.0,
        lambda x, y: lax.cond(x > 0, lambda: y + 1, lambda: y),
        lambda x, y: lax.cond(x > 0, lambda: y + 1.0001, lambda: y),
    ]
    assert len({of(function) for function in different}) == len(different)
