"""A matrix for each axis of a leaf: the Gram matrices of its gradients, and their inverse roots."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optgrad.compiler import is_concrete
from optgrad.transforms.combinators import checked_stage
from optgrad.transforms.decorator import stage
from optgrad.transforms.foreign import marks_of
from optgrad.transforms.hyperparameters import (
    Hyperparameter,
    Number,
    complement,
    start_count,
    tick,
    value_at,
)
from optgrad.transforms.leaves import Tree, filled_like, is_none, leafwise, trainable
from optgrad.transforms.moments import MomentState
from optgrad.transforms.order import Mark, Role
from optgrad.transforms.sharding import gathered, sharded_like
from optgrad.transforms.spectral import for_each_matrix, matrix_power
from optgrad.transforms.stage import CountState, Stage, carried


class PerAxis(NamedTuple):
    """A square matrix for each axis of a leaf, or None for an axis that is left out."""

    matrices: tuple[jax.Array | None, ...]


@jax.jit(static_argnames="adjoint", inline=True)  # type: ignore[untyped-decorator]
def along_axes(leaf: jax.Array, factors: PerAxis, adjoint: bool = False) -> jax.Array:
    """Multiply along each axis by that axis's matrix, or by its adjoint: L·leaf·Rᵀ, for two."""
    result, summed = gathered(leaf), 0 if adjoint else 1
    for axis, matrix in enumerate(factors.matrices):
        if matrix is None:
            continue
        matrix = matrix.conj() if adjoint else matrix
        # The new axis comes out first or last. For a matrix, that is already its place.
        if axis == 0:
            result = jnp.tensordot(matrix, result, (summed, 0), precision="highest")
        else:
            result = jnp.tensordot(result, matrix, (axis, summed), precision="highest")
            result = jnp.moveaxis(result, -1, axis)
    return sharded_like(result, leaf)


def _axes_to_use(leaf: jax.Array, max_precond_dim: Any) -> tuple[bool, ...]:
    if not is_concrete(max_precond_dim):
        raise TypeError("max_precond_dim decides the shapes of the state, so it cannot be traced.")
    is_matrix = leaf.ndim > 1 and leaf.size > 0
    return tuple(is_matrix and side <= float(max_precond_dim) for side in leaf.shape)


@jax.jit(static_argnames="used", inline=True)  # type: ignore[untyped-decorator]
def _gram_matrices(g: jax.Array, used: tuple[bool, ...]) -> PerAxis:
    g = gathered(g) if any(used) else g

    def gram(axis: int) -> jax.Array:
        others = [each for each in range(g.ndim) if each != axis]
        return jnp.tensordot(g, g.conj(), (others, others), precision="highest")

    return PerAxis(tuple(gram(axis) if is_used else None for axis, is_used in enumerate(used)))


@jax.jit(inline=True)  # type: ignore[untyped-decorator]
def _saturating_average(old: jax.Array, new: jax.Array, decay: Number) -> jax.Array:
    # One overflow would spoil the average for good, so it counts as a large number.
    large = float(jnp.finfo(new.dtype).max) / 8
    return jnp.nan_to_num(decay * old + complement(decay) * new, posinf=large, neginf=-large)


@stage(elementwise=False)
def gram_statistics(decay: Hyperparameter = 0.95, max_precond_dim: int = 10_000) -> Stage:
    """Return the running averages of each leaf's Gram matrices: of g·gᵀ and gᵀ·g, for a matrix.

    In place of each leaf it returns a matrix for each axis, so it is not a link of a chain. Give it
    to `in_eigenbasis` or `precondition`. Vectors get no matrices.

    Args:
        decay: How much of the past is kept at each step.
        max_precond_dim: A longer axis gets no matrix. One of length n takes n² numbers here, and as
            many in the stage that uses it. This decides shapes, so it cannot be traced.
    """

    def init(params: Tree) -> MomentState:
        grams = leafwise(
            lambda w: _gram_matrices(w, _axes_to_use(w, max_precond_dim)), trainable(params)
        )
        return MomentState(start_count(decay), filled_like(grams))

    def update(g: Tree, state: MomentState, params: Tree = None, **_: Any) -> Any:
        b = value_at(decay, state.step)

        def average(old: jax.Array, new: jax.Array) -> Any:
            return carried(old, _saturating_average(old, new, b))

        def of_leaf(x: jax.Array | None, old: PerAxis | None) -> Any:
            if x is None or old is None:
                return old
            used = tuple(matrix is not None for matrix in old.matrices)
            return jax.tree.map(average, old, _gram_matrices(x, used))

        averages = jax.tree.map(of_leaf, trainable(g), state.moment, is_leaf=is_none)
        return averages, MomentState(tick(state.step), averages)

    return Stage.labelled(init, update)


def per_axis_zeros(statistics: Any, state: Any, params: Tree) -> Tree:
    """Zeros like the output of a stage of statistics, or an error if it is not such a stage."""
    matrices = statistics.update(params, state, params)[0]
    nodes = jax.tree.leaves(matrices, is_leaf=lambda node: isinstance(node, PerAxis))
    if not all(isinstance(node, PerAxis) for node in nodes):
        raise TypeError(
            "statistics must give a matrix for each axis, as og.gram_statistics() does."
        )
    return filled_like(matrices)


def _shared_out(total: Any, tree: Tree) -> Tree:
    """An equal part of `total` in place of each leaf."""
    count = len(jax.tree.leaves(tree))
    return jax.tree.map(lambda _: total / count, tree)


@stage(elementwise=False)
def inverse_root(exponent: Hyperparameter = 0.5, matrix_eps: Hyperparameter = 1e-6) -> Stage:
    """Raise each of a leaf's k Gram matrices to the power −exponent / k, for `precondition`.

    Leaves that do not come from `gram_statistics` pass unchanged.

    Args:
        exponent: 0.5 gives Shampoo's fourth roots for a matrix, and 1 its square roots.
        matrix_eps: No eigenvalue counts as less than this share of the largest.
    """

    def update(g: Tree, state: CountState, params: Tree, **_: Any) -> tuple[Tree, CountState]:
        total, floor = value_at(exponent, state.step), value_at(matrix_eps, state.step)
        nodes, structure = jax.tree.flatten(g, is_leaf=lambda node: isinstance(node, PerAxis))
        grams = [node if isinstance(node, PerAxis) else None for node in nodes]
        powers = [_shared_out(-total, each) for each in grams]
        roots = for_each_matrix(lambda gram, power: matrix_power(gram, power, floor), grams, powers)
        results = [node if root is None else root for node, root in zip(nodes, roots, strict=True)]
        return structure.unflatten(results), CountState(tick(state.step))

    return Stage.of(lambda params: CountState(start_count(exponent, matrix_eps)), update)


class PreconditionState(NamedTuple):
    """The states of the three stages that `precondition` is given."""

    inner: optax.OptState
    statistics: optax.OptState
    factors: optax.OptState


@stage(elementwise=False)
def precondition(
    stage: optax.GradientTransformation,
    statistics: optax.GradientTransformation,
    factors: optax.GradientTransformation,
) -> Stage:
    """Multiply a stage's output along each axis by a matrix made from the gradient's statistics.

    Args:
        stage: Gives the direction, such as the momentum.
        statistics: Gives a matrix for each axis, as `gram_statistics` does.
        factors: Turns those into the matrices to multiply by, as `inverse_root` does.
    """
    inner, measure, invert = map(checked_stage, (stage, statistics, factors))

    def init(params: Tree) -> PreconditionState:
        measured = measure.init(params)
        zeros = per_axis_zeros(measure, measured, params)
        return PreconditionState(inner.init(params), measured, invert.init(zeros))

    def update(
        g: Tree, state: PreconditionState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, PreconditionState]:
        direction, inner_state = inner.update(g, state.inner, params, **extra_args)
        grams, measured = measure.update(g, state.statistics, params, **extra_args)
        matrices, inverted = invert.update(grams, state.factors)
        new_state = PreconditionState(inner_state, measured, inverted)
        return leafwise(along_axes, direction, matrices), new_state

    preconditioned = Stage.of(init, update)
    preconditioned.roles = (Mark(Role.NORMALIZER, "precondition"), *marks_of(stage))
    return preconditioned
