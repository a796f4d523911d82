"""Eigenvectors and powers of Gram matrices, with derivatives that stay finite at low rank."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optgrad.compiler import Target, is_concrete, one_at_a_time
from optgrad.transforms.hyperparameters import Number
from optgrad.transforms.leaves import Tree

# Stacking matrices saves compiling, and copies them. Beyond this side, the copy matters more.
_MAX_STACKED_SIDE = 1024
# An eigenvalue, or a gap between two, is noise below this many roundings of the largest.
_NOISE = 16

product = functools.partial(jnp.matmul, precision="highest")


def _mapped(function: Callable[..., jax.Array], stacks: list[jax.Array]) -> Any:
    # In a loop each matrix stays in a CPU's cache. Outside `jit`, it would compile at every call.
    if Target.default().is_cpu and not is_concrete(stacks):
        return lax.map(lambda arguments: function(*arguments), stacks)
    return jax.vmap(function)(*stacks)


def for_each_matrix(function: Callable[..., jax.Array], *trees: Tree) -> Tree:
    """`jax.tree.map` over square matrices, which compiles `function` once for each small size."""
    leaves, structure = jax.tree.flatten(trees[0])
    arguments = list(zip(leaves, *map(structure.flatten_up_to, trees[1:]), strict=True))
    groups = collections.defaultdict(list)
    for place, matrix in enumerate(leaves):
        is_small = len(matrix) <= _MAX_STACKED_SIDE
        groups[(matrix.shape, matrix.dtype) if is_small else place].append(place)
    results = {}
    for places in groups.values():
        if len(places) == 1:
            results[places[0]] = function(*arguments[places[0]])
        else:
            stacks = list(map(jnp.stack, zip(*(arguments[place] for place in places), strict=True)))
            results.update(zip(places, _mapped(function, stacks), strict=True))
    return structure.unflatten(results[place] for place in range(len(leaves)))


def _adjoint(matrix: jax.Array) -> jax.Array:
    return matrix.T.conj()


def _noise(values: jax.Array) -> jax.Array:
    return _NOISE * jnp.finfo(values.dtype).eps * abs(values).max()


def _normalized(gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The matrix over its largest entry, and that entry. Zeros count as the identity."""
    largest = lax.stop_gradient(jnp.diagonal(gram).real.max())
    is_zero = largest < jnp.finfo(largest.dtype).tiny
    scale = jnp.where(is_zero, 1, largest)
    return jnp.where(is_zero, jnp.eye(len(gram), dtype=gram.dtype), gram / scale), scale


@one_at_a_time
def _eigh(matrix: jax.Array) -> Any:
    return tuple(jnp.linalg.eigh(matrix))


@one_at_a_time
def _qr(matrix: jax.Array) -> Any:
    """The QR factors whose R has no negative diagonal entry, so that Q moves continuously."""
    q, r = jnp.linalg.qr(matrix)
    signs = jnp.where(jnp.diagonal(r).real < 0, -1, 1).astype(q.dtype)
    return q * signs, signs[:, None] * r


def _in_basis(vectors: jax.Array, matrix: jax.Array) -> jax.Array:
    return product(product(_adjoint(vectors), (matrix + _adjoint(matrix)) / 2), vectors)


def _gaps(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """λⱼ − λᵢ at [i, j], with 1 where the two are equal to rounding; and where that is."""
    gaps = values - values[:, None]
    is_tied = abs(gaps) <= _noise(values)
    return jnp.where(is_tied, 1, gaps), is_tied


@jax.custom_jvp  # type: ignore[untyped-decorator]
def _decomposed(matrix: jax.Array) -> Any:
    """Eigenvalues in rising order, and eigenvectors. Those of a repeated value do not mix."""
    return _eigh(matrix)


@_decomposed.defjvp  # type: ignore[untyped-decorator]
def _decomposed_jvp(primals: Any, tangents: Any) -> Any:
    values, vectors = _decomposed(*primals)
    change, (gaps, is_tied) = _in_basis(vectors, *tangents), _gaps(values)
    turn = jnp.where(is_tied, 0, change / gaps)
    return (values, vectors), (jnp.diagonal(change).real, product(vectors, turn))


@jax.custom_jvp  # type: ignore[untyped-decorator]
def _orthonormalized(matrix: jax.Array) -> Any:
    """The Q of a QR factorization. Columns that depend on earlier ones do not turn."""
    return _qr(matrix)[0]


@_orthonormalized.defjvp  # type: ignore[untyped-decorator]
def _orthonormalized_jvp(primals: Any, tangents: Any) -> Any:
    q, r = _qr(*primals)
    is_dependent = abs(jnp.diagonal(r)) <= _noise(r)
    r = jnp.where(jnp.diag(is_dependent), 1, r)
    change = lax.linalg.triangular_solve(r, product(_adjoint(q), *tangents))
    change = jnp.where(is_dependent, 0, change)
    below = jnp.tril(change, -1)
    phases = jnp.diag(jnp.diagonal(change) - jnp.diagonal(change).real)
    return q, product(q, below - _adjoint(below) + phases)


@jax.jit  # type: ignore[untyped-decorator]
def eigenvectors(gram: jax.Array) -> Any:
    """The basis of eigenvectors: the matrix that takes a vector to its coordinates in them."""
    return _adjoint(_decomposed(_normalized(gram)[0])[1])


@jax.jit  # type: ignore[untyped-decorator]
def improved_eigenvectors(gram: jax.Array, basis: jax.Array) -> Any:
    """The basis after a round of power iteration. Each row stays in its place."""
    # Whole rows are quick to move, and are the columns that LAPACK wants.
    image = product(basis, _normalized(gram)[0])
    # QR keeps the first vector and corrects the rest, so the best determined must come first.
    order = jnp.argsort(-jnp.sum(basis.conj() * image, axis=1).real)
    return _orthonormalized(image[order].T).T[jnp.argsort(order)]


def _least(values: jax.Array, floor: Number) -> jax.Array:
    return jnp.maximum(floor, jnp.finfo(values.dtype).eps) * values[-1]


def _powers(values: jax.Array, power: Number, floor: Number) -> jax.Array:
    return jnp.maximum(values, _least(values, floor)) ** power


@jax.custom_jvp  # type: ignore[untyped-decorator]
def _floored_power(matrix: jax.Array, power: Number, floor: Number) -> jax.Array:
    values, vectors = _eigh(matrix)
    return product(vectors * _powers(values, power, floor), _adjoint(vectors))


@_floored_power.defjvp  # type: ignore[untyped-decorator]
def _floored_power_jvp(primals: Any, tangents: Any) -> Any:
    """Daleckii and Krein's formula, which holds at repeated eigenvalues too."""
    (values, vectors), (_, power, floor) = _decomposed(primals[0]), primals
    change, (gaps, is_tied) = _in_basis(vectors, tangents[0]), _gaps(values)
    of_values = (jnp.diagonal(change).real, *tangents[1:])
    powers, on_diagonal = jax.jvp(_powers, (values, power, floor), of_values)
    slopes = power * powers / jnp.where(values > _least(values, floor), values, jnp.inf)
    quotients = jnp.where(is_tied, slopes, (powers - powers[:, None]) / gaps)
    inner = jnp.where(jnp.eye(len(values), dtype=bool), on_diagonal, quotients * change)
    return (
        product(vectors * powers, _adjoint(vectors)),
        product(product(vectors, inner), _adjoint(vectors)),
    )


@jax.jit  # type: ignore[untyped-decorator]
def matrix_power(gram: jax.Array, power: Number, floor: Number) -> Any:
    """gramᵖᵒʷᵉʳ, with no eigenvalue counted as less than `floor` times the largest."""
    matrix, scale = _normalized(gram)
    power, floor = (jnp.asarray(each, scale.dtype) for each in (power, floor))
    return _floored_power(matrix, power, floor) * scale**power
