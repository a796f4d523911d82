"""The Hessian's spectrum: all of it for small models, and its top for large ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optgrad.second_order.hessian import custom_rules
from optgrad.second_order.hessian.derivatives import (
    Mode,
    OfVector,
    allows,
    at_full_precision,
    exact_mode,
    hessian_product,
)
from optgrad.second_order.hessian.factorization import eigh, epsilon, natural_scale, scaled
from optgrad.second_order.hessian.flat import MAX_PARAMS, Flat
from optgrad.second_order.hessian.matrix import of_leaves
from optgrad.transforms.leaves import Tree


class Curvature(NamedTuple):
    """The curvature at a point.

    Attributes:
        eigenvalues: The Hessian's, in ascending order.
        condition_number: The largest of their sizes over the smallest.
        positive: How many are positive beyond rounding.
        negative: How many are negative beyond rounding.
        gradient_norm: Near 0 if the point is stationary, which `kind` takes for granted.
    """

    eigenvalues: jax.Array
    condition_number: jax.Array
    positive: jax.Array
    negative: jax.Array
    gradient_norm: jax.Array

    @property
    def kind(self) -> Any:
        """One of "minimum", "maximum", "saddle", or "flat" if the Hessian cannot tell."""
        size, up, down = (
            self.eigenvalues.shape[-1],
            np.asarray(self.positive),
            np.asarray(self.negative),
        )
        cases = [np.isnan(self.eigenvalues).any(axis=-1), up == size, down == size, up * down > 0]
        return np.select(cases, ["not finite", "minimum", "maximum", "saddle"], "flat").tolist()


def curvature(
    fn: Callable[..., Any], params: Tree, *args: Any, max_params: int = MAX_PARAMS
) -> Curvature:
    """The Hessian's eigenvalues at `params`, its condition number, and the kind of point.

    Examples:
        >>> curvature(lambda p: p[0] ** 2 - p[1] ** 2, jnp.zeros(2)).kind
        'saddle'
    """
    flat = Flat.of(params)
    flat.check_dense(max_params)
    loss = flat.function(fn, *args)

    def measure() -> Curvature:
        hessian = of_leaves(
            loss, flat, exact_mode(flat.on_vector(loss), flat.point), symmetrize=True
        )
        values = eigh(hessian)[0]
        # Scaling keeps the signs, and tells a small eigenvalue from a rounded zero.
        signs = eigh(scaled(hessian, natural_scale(hessian)))[0]
        noise = 16 * epsilon(hessian) * abs(signs).max()
        smallest = abs(values).min()
        return Curvature(
            values,
            jnp.where(smallest == 0, jnp.inf, abs(values).max() / smallest),
            jnp.sum(signs > noise),
            jnp.sum(signs < -noise),
            jnp.linalg.norm(flat.ravel(jax.grad(loss)(flat.leaves))),
        )

    return at_full_precision(measure)  # type: ignore[no-any-return]


def _lanczos(product: OfVector, start: jax.Array, iterations: int) -> jax.Array:
    """A symmetric matrix's projection on the Krylov space of `start`, from products with it.

    It is tridiagonal, and takes the memory of three vectors. If the space runs out, the remaining
    rows repeat the first diagonal entry, which lies within the spectrum.
    """

    def step(carry: Any, _: None) -> Any:
        previous, vector, coupling = carry
        image = product(vector)
        diagonal = jnp.sum(image * vector)
        rest = image - diagonal * vector - coupling * previous
        size = jnp.linalg.norm(rest)
        size = jnp.where(size <= 8 * epsilon(rest) * jnp.linalg.norm(image), 0, size)
        following = rest / jnp.where(size == 0, jnp.inf, size)
        return (vector, following, size), (diagonal, size, vector.any())

    carry = jnp.zeros_like(start), start / jnp.linalg.norm(start), jnp.zeros((), start.dtype)
    _, (diagonal, beside, is_live) = lax.scan(step, carry, length=iterations)
    diagonal = jnp.where(is_live, diagonal, diagonal[0])
    return jnp.diag(diagonal) + jnp.diag(beside[:-1], 1) + jnp.diag(beside[:-1], -1)


def _symmetric_product(loss: OfVector, point: jax.Array) -> OfVector:
    """Multiplies by the Hessian, or by its symmetric part if a custom derivative may skew it."""
    mode = exact_mode(loss, point)
    product = hessian_product(loss, point, mode)
    may_be_skewed = mode is Mode.FORWARD and not custom_rules.are_regular(
        jax.make_jaxpr(loss)(point)
    )
    if not (may_be_skewed and allows(loss, point, Mode.REVERSE)):
        return product
    transposed = hessian_product(loss, point, Mode.REVERSE)
    return lambda vector: (product(vector) + transposed(vector)) / 2


def sharpness(fn: Callable[..., Any], params: Tree, *args: Any, iterations: int = 40) -> jax.Array:
    """The largest eigenvalue of the Hessian of `fn(params, *args)`, without forming the matrix.

    It takes `iterations` Hessian-vector products, and approaches the true value from below.
    Gradient descent on a quadratic diverges at rates above 2 / sharpness.

    Examples:
        >>> round(float(sharpness(lambda p: p[0] ** 2 - 5 * p[1] ** 2, jnp.ones(2))), 4)
        2.0
    """
    flat = Flat.of(params)
    flat.check_real()
    loss = flat.on_vector(flat.function(fn, *args))

    def measure() -> jax.Array:
        product = _symmetric_product(loss, flat.point)
        start = jax.random.normal(jax.random.key(0), (flat.size,), flat.dtype)
        return jnp.linalg.eigvalsh(_lanczos(product, start, iterations))[-1]

    return at_full_precision(measure)
