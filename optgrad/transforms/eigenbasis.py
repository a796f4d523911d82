"""Run a stage in the eigenbasis of the gradient's Gram matrices, as SOAP runs Adam."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optgrad.transforms.combinators import checked_stage
from optgrad.transforms.decorator import stage
from optgrad.transforms.evaluation import is_left_out, refuse_kept_weights
from optgrad.transforms.foreign import marks_of
from optgrad.transforms.gram import along_axes, gram_statistics, per_axis_zeros
from optgrad.transforms.hyperparameters import Hyperparameter
from optgrad.transforms.leaves import Tree, widen
from optgrad.transforms.moments import MomentumState
from optgrad.transforms.periodic import Timer, choose
from optgrad.transforms.spectral import eigenvectors, for_each_matrix, improved_eigenvectors
from optgrad.transforms.stage import Stage, without_weight_arguments

# The fields in which Optax's states keep an average of gradients.
_MOMENTUM_FIELDS = ("mu", "trace", "ema", "m", "m1", "m2", "exp_avg")


class EigenbasisState(NamedTuple):
    """The stage's state in rotated coordinates, that of the statistics, and the bases."""

    timer: Timer
    inner: optax.OptState
    statistics: optax.OptState
    bases: Tree


def _rotated(tree: Tree, bases: Tree, back: bool = False) -> Tree:
    def rotate(leaf: Any, basis: Any) -> Any:
        if is_left_out(leaf):
            return leaf
        return along_axes(widen(leaf), basis, adjoint=back).astype(leaf.dtype)

    return jax.tree.map(rotate, tree, bases, is_leaf=is_left_out)


def _map_momenta(function: Callable[[Tree], Tree], state: Any) -> Any:
    """The state, with the function applied to each average of gradients in it."""

    def fields(node: Any) -> list[str]:
        if isinstance(node, MomentumState):
            return ["moment"]
        return [name for name in getattr(node, "_fields", ()) if name in _MOMENTUM_FIELDS]

    def change(node: Any) -> Any:
        if not fields(node):
            return node
        return type(node)(
            *(
                function(value) if name in fields(node) else _map_momenta(function, value)
                for name, value in node._asdict().items()
            )
        )

    return jax.tree.map(change, state, is_leaf=lambda node: bool(fields(node)))


def _momenta(state: Any) -> list[Tree]:
    found: list[Tree] = []
    _map_momenta(found.append, state)
    return found


def _check_can_be_rotated(state: Any, params: Tree) -> None:
    refuse_kept_weights("in_eigenbasis", state)
    shapes = {path: leaf.shape for path, leaf in jax.tree.leaves_with_path(params)}
    for momentum in _momenta(state):
        if any(shapes.get(path) != x.shape for path, x in jax.tree.leaves_with_path(momentum)):
            raise ValueError(
                "in_eigenbasis must rotate its stage's momentum, which does not have the shapes of "
                "the parameters. Put as_matrices around in_eigenbasis, and leave out packed."
            )


@stage(elementwise=False)
def in_eigenbasis(
    stage: optax.GradientTransformation,
    statistics: optax.GradientTransformation | None = None,
    frequency: Hyperparameter = 10,
) -> Stage:
    """Rotate the gradient into the eigenbasis of its Gram matrices, run a stage, and rotate back.

    The first update only finds the bases, and returns zeros. After that, each basis gets a round of
    power iteration every `frequency` steps, and the stage's momentum is carried into the new one.
    Momentum is the state of `scale_by_momentum`, and any field of a state that is named as Optax
    names it: `mu`, `trace`, `ema`, `m`, `m1`, `m2` or `exp_avg`. All other state, such as a mean
    square, stays with its eigenvector.

    Args:
        stage: Ours or Optax's. It sees rotated gradients and weights.
        statistics: Gives a matrix for each axis. By default `gram_statistics()`.
        frequency: The number of steps from one refresh of the bases to the next.
    """
    inner = checked_stage(stage)
    measure = checked_stage(gram_statistics() if statistics is None else statistics)

    def init(params: Tree) -> EigenbasisState:
        inner_state, measured = inner.init(params), measure.init(params)
        _check_can_be_rotated(inner_state, params)
        bases = per_axis_zeros(measure, measured, params)
        return EigenbasisState(Timer.start(), inner_state, measured, bases)

    def update(
        g: Tree, state: EigenbasisState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, EigenbasisState]:
        old_bases, is_first = state.bases, state.timer.step == 0
        direction, inner_state = inner.update(
            _rotated(g, old_bases),
            state.inner,
            _rotated(params, old_bases),
            **without_weight_arguments(extra_args),
        )
        direction = jax.tree.map(lambda x: jnp.where(is_first, 0, x), direction)
        inner_state = jax.tree.map(
            lambda *both: jnp.where(is_first, *both), state.inner, inner_state
        )
        grams, measured = measure.update(g, state.statistics, params, **extra_args)
        # Once nothing more needs the old bases and momenta, XLA can write the new ones over them.
        output, old_bases, momenta = jax.lax.optimization_barrier(
            (_rotated(direction, old_bases, back=True), old_bases, _momenta(inner_state))
        )

        def new_basis(gram: jax.Array, old: jax.Array) -> Any:
            return choose(
                is_first, lambda: eigenvectors(gram), lambda: improved_eigenvectors(gram, old)
            )

        def refreshed() -> Any:
            bases = for_each_matrix(new_basis, grams, old_bases)
            return bases, [_rotated(_rotated(m, old_bases, back=True), bases) for m in momenta]

        is_due, timer = state.timer.advanced(frequency)
        bases, new_momenta = choose(is_due, refreshed, lambda: (old_bases, momenta))
        in_order = iter(new_momenta)
        inner_state = _map_momenta(lambda _: next(in_order), inner_state)
        new_state = EigenbasisState(timer, inner_state, measured, bases)
        return output, new_state

    rotating = Stage.of(init, update)
    rotating.roles = marks_of(stage)
    return rotating
