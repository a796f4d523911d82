"""Compute one block of a traced function's per-example values."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from optgrad.compiler.blocks.per_example import Analysis, Step, along
from optgrad.compiler.jaxprs.axes import Axes, resized
from optgrad.compiler.jaxprs.families import ScanParts, WhileParts
from optgrad.compiler.jaxprs.interpreter import bind


class Block(NamedTuple):
    """`size` of the `rows`, from `start` on."""

    start: Any
    size: int
    rows: int

    def length(self, whole: int) -> int:
        return whole // self.rows * self.size

    def of(self, array: Any, axis: int) -> Any:
        stretch = array.shape[axis] // self.rows
        return lax.dynamic_slice_in_dim(array, self.start * stretch, self.size * stretch, axis)


@dataclasses.dataclass
class Values:
    """The values of a jaxpr: those that exist whole, and one block of the others."""

    whole: dict[Var, Any]
    block: Block
    parts: dict[tuple[Var, int], Any] = dataclasses.field(default_factory=dict)

    def read(self, atoms: Sequence[Any], axes: Axes) -> list[Any]:
        def one(atom: Any, axis: int | None) -> Any:
            if axis is not None and isinstance(atom, Var) and (atom, axis) in self.parts:
                return self.parts[atom, axis]
            value = atom.val if isinstance(atom, Literal) else self.whole[atom]
            return value if axis is None else self.block.of(value, axis)

        return list(map(one, atoms, axes))

    def write(self, variables: Sequence[Var], axes: Axes, values: Sequence[Any]) -> None:
        for var, axis, value in zip(variables, axes, values, strict=True):
            if axis is None:
                self.whole[var] = value
            else:
                self.parts[var, axis] = value

    def run(self, steps: list[Step]) -> None:
        for step in steps:
            eqn, inputs = step.eqn, self.read(step.eqn.invars, step.operands)
            if step.bodies:
                results = _CONTROL_FLOW[eqn.primitive.name](self.block, step, inputs)
            else:
                axis = step.results[0] or 0
                length = self.block.length(eqn.outvars[0].aval.shape[axis])
                results = bind(eqn, inputs, **resized(eqn, axis, length))
            self.write(eqn.outvars, step.results, results)

    def run_whole(self, eqn: JaxprEqn, inputs: list[Any] | None = None) -> None:
        inputs = inputs or self.read(eqn.invars, [None] * len(eqn.invars))
        self.whole.update(zip(eqn.outvars, bind(eqn, inputs), strict=True))


def _call(block: Block, body: Analysis, result_axes: Axes, inputs: Sequence[Any]) -> list[Any]:
    jaxpr = body.jaxpr
    values = Values(dict(zip(jaxpr.constvars, body.closed.consts, strict=True)), block)
    values.write(jaxpr.invars, body.axes(jaxpr.invars), inputs)
    for eqn in jaxpr.eqns:
        if id(eqn) not in body.steps:
            values.run_whole(eqn)
    values.run(body.route(along(jaxpr.outvars, result_axes), (), block.rows))
    return values.read(jaxpr.outvars, result_axes)


def _scan(block: Block, step: Step, inputs: list[Any]) -> list[Any]:
    parts = ScanParts.of(step.eqn)
    count = parts.carry_size
    axes = [*step.results[:count], *(axis and axis - 1 for axis in step.results[count:])]

    def body(carry: list[Any], xs: list[Any]) -> Any:
        results = _call(block, step.bodies[0], axes, [*inputs[parts.consts], *carry, *xs])
        return results[:count], results[count:]

    options = {name: step.eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(body, inputs[parts.carry], inputs[parts.xs], **options)
    return [*carry, *stacked]


def _while(block: Block, step: Step, inputs: list[Any]) -> list[Any]:
    parts, (test, body) = WhileParts.of(step.eqn), step.bodies

    def goes_on(carry: list[Any]) -> Any:
        axes = test.axes(test.jaxpr.outvars)
        return _call(block, test, axes, [*inputs[parts.test_consts], *carry])[0]

    def advance(carry: list[Any]) -> list[Any]:
        # An example whose own condition has failed keeps its values.
        active = jnp.asarray(goes_on(carry))
        following = _call(block, body, step.results, [*inputs[parts.body_consts], *carry])
        return [
            jnp.where(jnp.expand_dims(active, range(active.ndim, jnp.ndim(new))), new, old)
            for new, old in zip(following, carry, strict=True)
        ]

    return lax.while_loop(lambda carry: jnp.any(goes_on(carry)), advance, inputs[parts.carry])  # type: ignore[no-any-return]


def _cond(block: Block, step: Step, inputs: list[Any]) -> list[Any]:
    branches = [functools.partial(_call, block, body, step.results) for body in step.bodies]
    return lax.switch(inputs[0], branches, inputs[1:])  # type: ignore[no-any-return]


_CONTROL_FLOW = {"scan": _scan, "while": _while, "cond": _cond}
