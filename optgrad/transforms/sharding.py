"""Matrix arithmetic on leaves whose sharding is explicit, and not the compiler's to choose."""

import jax


def gathered(x: jax.Array) -> jax.Array:
    """`x` whole on each device if its sharding is explicit, since a product could be ambiguous."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def sharded_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """`x` with the explicit sharding of `like`, if that has one."""
    sharding = jax.typeof(like).sharding
    return jax.sharding.reshard(x, sharding) if any(sharding.spec) else x
