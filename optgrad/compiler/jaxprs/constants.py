"""The arrays that a traced function closes over, and the devices that they tie it to."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from optgrad.compiler.jaxprs.families import WRAPPERS
from optgrad.compiler.jaxprs.fingerprints import digest
from optgrad.compiler.jaxprs.interpreter import as_closed, equations, interpret
from optgrad.compiler.jaxprs.values import is_key

_ONLY_MOVE_DATA = ("sharding_constraint", "reshard", "mesh_cast", "device_put")
_NO_MESH = jax.sharding.AbstractMesh((), ())


def _constants(closed: ClosedJaxpr) -> list[Any]:
    """The function's constants, at any depth."""
    values = (value for eqn in equations(closed.jaxpr) for value in eqn.params.values())
    parts = (x for value in values for x in (value if isinstance(value, tuple) else [value]))
    bodies = [closed, *(part for part in parts if isinstance(part, ClosedJaxpr))]
    return [const for body in bodies for const in body.consts]


def closed_over_arrays(functions: Iterable[ClosedJaxpr]) -> list[tuple[Any, str]]:
    """The NumPy arrays that the functions read, which can be changed in place, with digests."""
    arrays: dict[int, Any] = {}
    for closed in functions:
        atoms = (atom for eqn in equations(closed.jaxpr) for atom in eqn.invars)
        literals = [
            x.val for x in atoms if isinstance(x, Literal) and isinstance(x.val, np.ndarray)
        ]
        arrays |= {id(x): x for x in (*_constants(closed), *literals)}
    return [(x, digest(x)) for x in arrays.values() if not isinstance(x, jax.Array)]


def _is_tied(const: Any) -> bool:
    return isinstance(const, jax.Array) and (const.committed or len(const.devices()) > 1)


def _on_host(const: Any) -> Any:
    if not _is_tied(const):
        return const
    if is_key(const):
        with jax.core.eval_context():
            words = np.asarray(jax.random.key_data(const))
        return jax.random.wrap_key_data(words, dtype=const.dtype)
    return np.asarray(const)


def _untied_parameter(value: Any) -> Any:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        body = _traced_again(as_closed(value))
        return body if isinstance(value, ClosedJaxpr) else body.jaxpr
    if isinstance(value, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in value):
        return getattr(value, "_make", tuple)(map(_untied_parameter, value))
    return None if isinstance(value, jax.sharding.NamedSharding) else value


def _run_untied(closed: ClosedJaxpr, arguments: Any) -> list[Any]:
    def rule(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        primitive = eqn.primitive
        if primitive.name in _ONLY_MOVE_DATA:
            return inputs
        if primitive.name in WRAPPERS and not eqn.params.get("differentiated"):
            return _run_untied(as_closed(eqn.params[WRAPPERS[primitive.name]]), inputs)
        params = {name: _untied_parameter(value) for name, value in eqn.params.items()}
        # Of the settings that the equation was traced under, only the mesh is to go.
        with eqn.ctx.manager, jax.sharding.use_abstract_mesh(_NO_MESH):
            outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
        return list(outputs) if primitive.multiple_results else [outputs]

    return interpret(closed.jaxpr, [*map(_on_host, closed.consts), *arguments], rule)


def _traced_again(closed: ClosedJaxpr) -> ClosedJaxpr:
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in closed.in_avals]
    return jax.make_jaxpr(lambda *arguments: _run_untied(closed, arguments))(*types)


def for_any_device(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same function, tied to no device or mesh. It can no longer be differentiated."""
    if jax.sharding.get_abstract_mesh().empty and not any(map(_is_tied, _constants(closed))):
        return closed
    with jax.set_mesh(None):
        return _traced_again(closed)
