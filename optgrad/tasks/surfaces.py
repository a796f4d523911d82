"""Classic two-dimensional surfaces, as tasks with no data."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optgrad.sweeps.spec.task import Task


def surface(
    function: Callable[[jax.Array], Any], start: Sequence[float], noise: float | None = None
) -> Task:
    """Minimize `function` of a vector from `start`.

    In training, Gaussian noise of standard deviation `noise` is added to the gradient, as a
    minibatch would add it.
    """

    def loss(point: jax.Array, batch: None = None, key: Any = None) -> Any:
        if key is None or noise is None:
            return function(point)
        offset = point - jax.lax.stop_gradient(point)
        return function(point) + noise * jax.random.normal(key, point.shape) @ offset

    return Task(lambda key: jnp.asarray(start, float), loss)


def bowl(condition: float = 25.0, noise: float | None = None) -> Task:
    """(x² + condition·y²) / 2 from (−2, 1). The minimum is 0, at the origin."""
    return surface(lambda p: (p[0] ** 2 + condition * p[1] ** 2) / 2, (-2, 1), noise)


def saddle(offset: float = 0.0, noise: float | None = None) -> Task:
    """x² − y² + y⁴ from (1, offset). The origin is a saddle, and the minima are −1/4."""
    return surface(lambda p: p[0] ** 2 - p[1] ** 2 + p[1] ** 4, (1, offset), noise)


def rosenbrock(noise: float | None = None) -> Task:
    """(1 − x)² + 100(y − x²)² from (−1.2, 1). The minimum is 0, at (1, 1)."""
    return surface(lambda p: (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2, (-1.2, 1), noise)
