"""Catch a loss or metric that pairs every output with every target by accident.

`outputs - targets` with shapes (n, 1) and (n,) is an n×n matrix, whose mean looks like a loss.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr

from optgrad.compiler import are_among, computed_from


def _has_outer_pairing(jaxpr: Jaxpr, outputs: list[Any], targets: list[Any], examples: int) -> bool:
    """Whether a step spreads the model's outputs and the targets over two axes of examples."""
    from_outputs = computed_from(jaxpr, outputs)
    from_targets = computed_from(jaxpr, targets) - from_outputs
    for eqn in jaxpr.eqns:
        is_output = are_among(eqn.invars, from_outputs)
        is_target = are_among(eqn.invars, from_targets)
        if not (any(is_output) and any(is_target)):
            continue
        largest_operand = max(math.prod(atom.aval.shape) for atom in eqn.invars)
        for result in eqn.outvars:
            shape = result.aval.shape
            if shape.count(examples) > 1 and math.prod(shape) > largest_operand:
                return True
        if eqn.primitive.name == "jit":
            body = eqn.params["jaxpr"].jaxpr
            inner_outputs = [var for var, flag in zip(body.invars, is_output, strict=True) if flag]
            inner_targets = [var for var, flag in zip(body.invars, is_target, strict=True) if flag]
            if _has_outer_pairing(body, inner_outputs, inner_targets, examples):
                return True
    return False


def _promotes_ranks(function: Callable[[Any, Any], Any], outputs: Any, targets: Any) -> bool:
    try:
        with jax.numpy_rank_promotion("raise"):
            jax.make_jaxpr(lambda: function(outputs, targets))()
    except ValueError:
        return True
    return False


def check_pairing(
    option: str, function: Callable[[Any, Any], Any], outputs: Any, targets: Any
) -> None:
    """Refuse `function` if it broadcasts the outputs against the targets across examples."""
    output_leaves, target_leaves = jax.tree.leaves(outputs), jax.tree.leaves(targets)
    if not target_leaves or not all(isinstance(leaf, jax.Array) for leaf in output_leaves):
        return
    # A deliberate all-pairs loss writes out both axes or takes a matrix product. An accident needs
    # NumPy's silent padding of the lower rank.
    if not _promotes_ranks(function, outputs, targets):
        return
    jaxpr = jax.make_jaxpr(lambda *arguments: function(*arguments))(outputs, targets).jaxpr
    output_vars, target_vars = (
        jaxpr.invars[: len(output_leaves)],
        jaxpr.invars[len(output_leaves) :],
    )
    if _has_outer_pairing(jaxpr, output_vars, target_vars, len(target_leaves[0])):
        output_shapes, target_shapes = (
            ", ".join(str(leaf.shape) for leaf in leaves)
            for leaves in (output_leaves, target_leaves)
        )
        raise ValueError(
            f"{option}= broadcasts outputs of shape {output_shapes} against targets of shape "
            f"{target_shapes}, which pairs every example's output with every example's target. "
            "Give them the same shape, as with outputs[:, 0]. If all pairs are meant, write out "
            "both axes, as in a[:, None] - b[None, :]."
        )
