"""A physics-informed network, whose loss holds its own second derivatives."""

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.sweeps.spec.task import Task, whole_number
from optgrad.tasks import networks
from optgrad.transforms.leaves import Tree

# The solution has so many half waves along x and along y.
_WAVES = np.array([1, 2])
# Its Laplacian is minus this times itself.
_EIGENVALUE = float(np.sum((np.pi * _WAVES) ** 2))
_HELD_OUT_POINTS = 512


def _solution(points: jax.Array) -> jax.Array:
    return jnp.prod(jnp.sin(np.pi * _WAVES * points), axis=-1)


def pinn(width: int = 16, depth: int = 2, points: int = 256, batch_size: int | None = None) -> Task:
    """Poisson's equation on the unit square, whose solution is u = sin(πx)·sin(2πy).

    The model is 16·x(1 − x)·y(1 − y) times a tanh network, so it is 0 on the boundary, as u is. The
    loss is the mean square of the equation's residual, over 5π². The metric `error` is the relative
    L2 distance from u.

    Args:
        width: The size of each hidden layer.
        depth: How many of those there are.
        points: The number of random points to train on. Validation and test have 512 each.
        batch_size: Points per step. By default all.
    """
    sizes = [2, *[width] * whole_number("depth", depth), 1]
    initializer = jax.nn.initializers.variance_scaling(1.0, "fan_in", "normal")
    network, points = networks.mlp(sizes, jnp.tanh, initializer), whole_number("points", points)

    def model(params: Tree, xy: jax.Array) -> jax.Array:
        centred = 2 * xy - 1
        envelope = (1 - centred[:, 0] ** 2) * (1 - centred[:, 1] ** 2)
        return envelope * network.apply(params, centred, None)[:, 0]

    def second_derivative(params: Tree, xy: jax.Array, axis: int) -> jax.Array:
        along = jnp.zeros_like(xy).at[:, axis].set(1)

        def slope(at: jax.Array) -> jax.Array:
            return jax.jvp(lambda each: model(params, each), (at,), (along,))[1]

        return jax.jvp(slope, (xy,), (along,))[1]

    def loss(params: Tree, xy: jax.Array, key: jax.Array | None) -> jax.Array:
        laplacian = second_derivative(params, xy, 0) + second_derivative(params, xy, 1)
        return jnp.mean((laplacian / _EIGENVALUE + _solution(xy)) ** 2)

    def metrics(params: Tree, xy: jax.Array) -> dict[str, jax.Array]:
        exact = _solution(xy)
        return {"error": jnp.sqrt(jnp.mean((model(params, xy) - exact) ** 2) / jnp.mean(exact**2))}

    drawn = np.random.default_rng(0).uniform(size=(2 * _HELD_OUT_POINTS + points, 2))
    validation, test, train = np.split(drawn, [_HELD_OUT_POINTS, 2 * _HELD_OUT_POINTS])
    return Task(network.init, loss, train, validation, test, batch_size, metrics)
