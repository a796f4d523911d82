"""See the layers in a flat vector of parameters.

A loss often takes one vector and cuts it into weights, as the inverse of `ravel_pytree` does. Taken
as leaves in their own right, those pieces have the same Hessian, and its shortcuts apply to them.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from optgrad import compiler

# A loss that makes more cuts than this is reading single numbers, and not layers.
_MAX_PIECES = 200


class _View(NamedTuple):
    """A value that is a stretch of the raveled parameters, in some shape."""

    start: int
    stop: int
    shape: tuple[int, ...]


def _views(jaxpr: Jaxpr) -> dict[Any, _View]:
    views: dict[Any, _View] = {}

    def lay_out(variables: list[Any], start: int) -> None:
        for var in variables:
            views[var] = _View(start, start + var.aval.size, var.aval.shape)
            start += var.aval.size

    lay_out(jaxpr.invars, 0)
    for eqn in jaxpr.eqns:
        source = views.get(eqn.invars[0]) if eqn.invars and isinstance(eqn.invars[0], Var) else None
        name, params = eqn.primitive.name, eqn.params
        if source is None:
            continue
        if (name == "reshape" and params["dimensions"] is None) or (
            len(source.shape) == 1 and name == "split"
        ):
            lay_out(eqn.outvars, source.start)
        elif len(source.shape) == 1 and name == "slice" and params["strides"] in (None, (1,)):
            lay_out(eqn.outvars, source.start + params["start_indices"][0])
    return views


def in_pieces(
    traced: ClosedJaxpr, leaves: list[jax.Array]
) -> tuple[Callable[[list[jax.Array]], jax.Array], list[jax.Array]] | None:
    """The loss as a function of the pieces, and their values, if a product has one as a factor."""
    jaxpr, views = traced.jaxpr, _views(traced.jaxpr)
    cuts = sorted({end for view in views.values() for end in view[:2]})
    shapes: dict[tuple[int, int], tuple[int, ...]]
    shapes = {span: (span[1] - span[0],) for span in itertools.pairwise(cuts)}
    factors = {
        views[atom][:2]: views[atom].shape
        for eqn in jaxpr.eqns
        if eqn.primitive.name in ("dot_general", "transpose")
        for atom in eqn.invars
        if isinstance(atom, Var) and atom in views and atom not in jaxpr.invars
    }
    is_uniform = len({leaf.dtype for leaf in leaves}) == 1
    if not (is_uniform and factors.keys() & shapes.keys() and len(shapes) <= _MAX_PIECES):
        return None
    shapes = {span: factors.get(span, shape) for span, shape in shapes.items()}

    def loss(pieces: list[jax.Array]) -> jax.Array:
        def read(value: Any) -> Any:
            if not isinstance(value, _View):
                return value
            spans = zip(shapes, pieces, strict=True)
            held = [x for (start, stop), x in spans if value.start <= start and stop <= value.stop]
            if len(held) != 1:
                held = [jnp.concatenate([jnp.zeros(0, leaves[0].dtype), *map(jnp.ravel, held)])]
            return held[0].reshape(value.shape)

        def rule(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
            if eqn.outvars and eqn.outvars[0] in views:
                return [views[var] for var in eqn.outvars]
            return compiler.bind(eqn, [read(value) for value in inputs])

        inputs = [*traced.consts, *(views[var] for var in jaxpr.invars)]
        return read(compiler.interpret(jaxpr, inputs, rule)[0])

    vector = jnp.concatenate([leaf.ravel() for leaf in leaves])
    return loss, [vector[start:stop].reshape(shape) for (start, stop), shape in shapes.items()]
