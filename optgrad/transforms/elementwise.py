"""Prove that a transformation gives joined leaves what it gives them apart.

It is traced on both trees. Each value gets a number that stands for the formula behind it, whatever
its shape, and the leaf that it is computed from. Each leaf must come out with its pack's formulas.
"""

import collections
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from optgrad import compiler
from optgrad.compiler import is_concrete
from optgrad.transforms.leaves import Tree


class _Value(NamedTuple):
    """A formula's number, and the position of the one leaf that it reads, if it reads any."""

    formula: int
    leaf: int | None = None


class _MixesEntriesError(Exception):
    """An operation reads several leaves, or several entries of one."""


class _Formulas:
    """Numbers the formulas of any number of traces, with equal numbers for equal formulas."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def named(self, name: Hashable, leaf: int | None = None) -> _Value:
        return _Value(self._numbers.setdefault(name, len(self._numbers)), leaf)

    def read(self, value: Any) -> _Value:
        """A value of the trace, a literal, or a constant, which may be a traced hyperparameter."""
        if isinstance(value, _Value):
            return value
        return self.named(compiler.digest(np.asarray(value)) if is_concrete(value) else id(value))

    def rule(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        name, values = eqn.primitive.name, list(map(self.read, inputs))
        if name in compiler.CALLS:
            return compiler.call(eqn.params[compiler.CALLS[name]], values, self.rule)
        if name == "broadcast_in_dim" and not eqn.invars[0].aval.shape:
            return values
        leaves = {value.leaf for value in values} - {None}
        if len(leaves) > 1 or (leaves and name not in compiler.ELEMENTWISE):
            raise _MixesEntriesError
        formula = name, str(eqn.params), *(value.formula for value in values)
        leaf = leaves.pop() if leaves else None
        return [self.named((formula, place), leaf) for place in range(len(eqn.outvars))]


def _owners(tree: Tree, params: Tree) -> list[tuple[int, int | None]]:
    """For each leaf of a tree: which of its parts it is in, and which parameter it belongs to."""
    structure = jax.tree.structure(params)

    def mirrors_params(node: Any) -> bool:
        return bool(jax.tree.structure(node) == structure)

    parts = jax.tree.leaves(tree, is_leaf=mirrors_params)
    return [
        (number, leaf)
        for number, part in enumerate(parts)
        for leaf in (range(structure.num_leaves) if mirrors_params(part) else [None])
    ]


def _formulas_by_leaf(transform: Any, params: Tree, formulas: _Formulas) -> dict[Any, list[int]]:
    """The formulas of each parameter's state and update, and under None of the state they share."""

    def everything(grads: Tree, state: Any, params: Tree) -> Any:
        return transform.init(params), transform.update(grads, state, params)

    params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)
    inputs = params, jax.eval_shape(transform.init, params), params
    traced, outputs = jax.make_jaxpr(everything, return_shape=True)(*inputs)
    arguments = [formulas.named(("input", part), leaf) for part, leaf in _owners(inputs, params)]
    results = map(formulas.read, compiler.call(traced, arguments, formulas.rule))
    by_leaf = collections.defaultdict(list)
    for (_, leaf), result in zip(_owners(outputs, params), results, strict=True):
        if result.leaf not in (leaf, None):
            raise _MixesEntriesError
        by_leaf[leaf].append(result.formula)
    return by_leaf


def treats_alike(transform: Any, params: Tree, joined: list[Any], packs: list[list[int]]) -> bool:
    """Whether each array in `joined` is treated just as the leaves at its pack's positions are."""
    formulas = _Formulas()
    # A lone array cannot be told from the leaves of the state, and has no name to be treated by.
    params = [params] if isinstance(params, jax.Array) else params
    try:
        apart, together = (_formulas_by_leaf(transform, x, formulas) for x in (params, joined))
    except _MixesEntriesError:
        return False
    # An empty leaf has nothing to get wrong, and JAX skips some operations on it.
    sizes = [leaf.size for leaf in jax.tree.leaves(params)]
    pairs = [(leaf, number) for number, pack in enumerate(packs) for leaf in pack if sizes[leaf]]
    return all(apart[leaf] == together[pack] for leaf, pack in [*pairs, (None, None)])
