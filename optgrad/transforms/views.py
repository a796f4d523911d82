"""Show a stage every weight as a matrix, with its inputs down and its outputs across."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

from optgrad.transforms import layers
from optgrad.transforms.combinators import checked_stage, identity
from optgrad.transforms.decorator import stage
from optgrad.transforms.evaluation import is_left_out, refuse_kept_weights
from optgrad.transforms.foreign import marks_of
from optgrad.transforms.leaves import Mask, Tree, has_dtype
from optgrad.transforms.order import in_branches
from optgrad.transforms.paths import entries_for, is_function, name_of
from optgrad.transforms.sharding import gathered, sharded_like
from optgrad.transforms.stage import Stage, without_weight_arguments


@dataclasses.dataclass(frozen=True)
class View:
    """A leaf of some shape as a matrix, or as a stack of them."""

    shape: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], numbers: Any) -> Self:
        """The view that dimension numbers describe, or an error if they do not fit the leaf."""
        if not isinstance(numbers, MuonDimensionNumbers):
            raise TypeError(
                f"The dimension numbers of {name!r} must be an optax.contrib.MuonDimensionNumbers "
                f"or None, but are {numbers!r}."
            )
        rank, sides = len(shape), [np.atleast_1d(side).tolist() for side in numbers]
        axes = [axis % rank for side in sides for axis in side if -rank <= axis < rank]
        if not all(sides) or len(set(axes)) < sum(map(len, sides)):
            raise ValueError(
                f"{numbers} does not fit {name!r}, whose shape is {shape}. Each side needs axes of "
                "its own. Give None for a leaf that is not a matrix."
            )
        return cls(shape, tuple(axes[: len(sides[0])]), tuple(axes[len(sides[0]) :]))

    @property
    def _order(self) -> tuple[int, ...]:
        sides = self.inputs + self.outputs
        return (*(axis for axis in range(len(self.shape)) if axis not in sides), *sides)

    def _size(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    @property
    def count(self) -> int:
        """How many matrices the leaf holds."""
        return self._size(self._order[: -len(self.inputs + self.outputs)])

    @property
    def matrix(self) -> tuple[int, int]:
        return self._size(self.inputs), self._size(self.outputs)

    def to_matrices(self, leaf: jax.Array) -> jax.Array:
        ordered = jnp.transpose(leaf, self._order)
        if leaf.ndim == 2:
            return ordered
        stack = () if self.count == 1 else (self.count,)
        return gathered(ordered).reshape(*stack, *self.matrix)

    def from_matrices(self, matrices: jax.Array, like: jax.Array) -> jax.Array:
        ordered = matrices.reshape([self.shape[axis] for axis in self._order])
        return sharded_like(jnp.transpose(ordered, np.argsort(self._order).tolist()), like)


def _excluded(params: Tree, exclude: Any) -> list[bool]:
    """For each leaf, whether it is left out: by a mask, or by a part of its name."""
    if exclude is None:
        return [False] * len(jax.tree.leaves(params))
    parts = [exclude] if isinstance(exclude, str) else exclude
    if not (isinstance(parts, list | tuple) and all(isinstance(part, str) for part in parts)):
        table = exclude(params) if is_function(exclude) else exclude
        return list(map(bool, entries_for(params, table, "exclude has no flag")))
    names = [name_of(path) for path, _ in jax.tree.leaves_with_path(params)]
    frozen_too = [
        name_of(path) for path, _ in jax.tree.leaves_with_path(params, is_leaf=is_left_out)
    ]
    for part in parts:
        if not any(f"/{part}/" in f"/{name}/" for name in frozen_too):
            raise ValueError(
                f"exclude names {part!r}, which is not in the path of any leaf. The last few are "
                f"{', '.join(names[-4:])}. og.print_rules lists them all."
            )
    return [any(f"/{part}/" in f"/{name}/" for part in parts) for name in names]


def views_of(params: Tree, dimension_numbers: Any = None, exclude: Any = None) -> list[View | None]:
    """The view of each leaf, or None if it is not taken for a matrix."""
    table = layers.dimension_numbers if dimension_numbers is None else dimension_numbers
    entries = entries_for(
        params,
        table(params) if is_function(table) else table,
        "There are no dimension numbers",
        lambda node: isinstance(node, MuonDimensionNumbers),
    )
    rows = zip(jax.tree.leaves_with_path(params), entries, _excluded(params, exclude), strict=True)
    return [
        None if numbers is None or is_out else View.of(name_of(path), leaf.shape, numbers)
        for (path, leaf), numbers, is_out in rows
    ]


class MatricesState(NamedTuple):
    """The states for the single matrices, the other leaves, and the stacks of each height."""

    single: optax.OptState
    others: optax.OptState
    stacks: dict[str, optax.OptState]


def _part(tree: Tree, views: list[View | None], count: int | None) -> Tree:
    """The leaves that hold so many matrices, as matrices. For None, those that have no view."""
    if tree is None:
        return None

    def shown(leaf: jax.Array, view: View | None) -> jax.Array | None:
        if view is None:
            return leaf if count is None else None
        return view.to_matrices(leaf) if view.count == count else None

    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(map(shown, leaves, views))


def _over_a_stack(inner: optax.GradientTransformationExtraArgs, count: int) -> tuple[Any, Any]:
    """`init` and `update` for stacks. Counters are shared, so that periodic work stays periodic."""

    def init(params: Tree) -> Any:
        state = jax.vmap(inner.init)(params)
        return jax.tree.map(
            lambda x: x[0] if x.ndim == 1 and has_dtype(x, jnp.integer) else x, state
        )

    def update(g: Tree, state: Any, params: Tree, **extra_args: Any) -> Any:
        axes = jax.tree.map(lambda leaf: 0 if leaf.ndim else None, state)

        def one(*arguments: Any) -> Any:
            return inner.update(*arguments, **extra_args)

        return jax.vmap(one, (0, axes, 0), (0, axes), axis_size=count)(g, state, params)

    return init, update


@stage(elementwise=False)
def as_matrices(
    stage: optax.GradientTransformation,
    others: optax.GradientTransformation | None = None,
    *,
    dimension_numbers: Any = None,
    exclude: str | Sequence[str] | Mask | None = None,
) -> Stage:
    """Give a stage each weight as an inputs × outputs matrix, whatever its own shape is.

    Each matrix of a stack of layers is treated on its own. `print_rules` shows every view.

    Args:
        stage: Gets the matrices.
        others: Gets the other leaves, as they are. By default they pass unchanged.
        dimension_numbers: A tree of `optax.contrib.MuonDimensionNumbers`, with None for what is not
            a matrix; a prefix of one; or a function from the parameters to either. By default
            `og.dimension_numbers`, which knows the stock layers.
        exclude: Leaves to give to `others` all the same, such as the output head. A part of their
            path, as in "head" or "layers/3"; a list of such parts; or a mask.
    """
    inner, rest = checked_stage(stage), checked_stage(identity() if others is None else others)

    def init(params: Tree) -> MatricesState:
        views = views_of(params, dimension_numbers, exclude)
        single = inner.init(_part(params, views, 1))
        refuse_kept_weights("as_matrices", single)
        stacks = {
            str(count): _over_a_stack(inner, count)[0](_part(params, views, count))
            for count in {view.count for view in views if view} - {1}
        }
        return MatricesState(single, rest.init(_part(params, views, None)), stacks)

    def update(
        g: Tree, state: MatricesState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, MatricesState]:
        views, (leaves, structure) = views_of(g, dimension_numbers, exclude), jax.tree.flatten(g)
        for_matrices, outputs = without_weight_arguments(extra_args), {}

        def apply(update: Any, count: int | None, own: Any, extra_args: Any) -> Any:
            grads, weights = _part(g, views, count), _part(params, views, count)
            result, own = update(grads, own, weights, **extra_args)
            outputs[count] = structure.flatten_up_to(result)
            return own

        new_state = MatricesState(
            apply(inner.update, 1, state.single, for_matrices),
            apply(rest.update, None, state.others, extra_args),
            {
                key: apply(_over_a_stack(inner, int(key))[1], int(key), own, for_matrices)
                for key, own in state.stacks.items()
            },
        )
        updates = [
            view.from_matrices(outputs[view.count][i], leaf) if view else outputs[None][i]
            for i, (leaf, view) in enumerate(zip(leaves, views, strict=True))
        ]
        return structure.unflatten(updates), new_state

    viewing = Stage.of(init, update)
    viewing.roles = in_branches(viewing, {True: marks_of(stage), False: marks_of(rest)})
    return viewing
