"""What a traced function computes, in a form that does not depend on which numbers were traced.

Calls are opened, arithmetic on known scalars is worked out, and the scalars that remain are listed
apart from the structure. So a function traced with a plain 0.1 has the same form as one traced with
a tracer that is then said to be 0.1. The form is also the same in every process.
"""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from numpy.typing import NDArray

from optgrad.compiler.jaxprs.descriptions import described
from optgrad.compiler.jaxprs.families import WRAPPERS, ScanParts, WhileParts
from optgrad.compiler.jaxprs.fingerprints import digest
from optgrad.compiler.jaxprs.interpreter import as_closed, call
from optgrad.compiler.jaxprs.scalars import Known, fold, rounded
from optgrad.compiler.jaxprs.small_arrays import assemble, entries_of

# These parameters say where or how fast, and never what.
_IGNORED = {"sharding", "out_sharding", "unroll", "batched", "in_tree", "out_tree"}


class NormalForm(NamedTuple):
    """A digest of the equations and arrays, and the scalars in them in order.

    Each scalar is one value, or a column with one for each row of the given columns.
    """

    structure: str
    scalars: list[NDArray[np.float64]]


class _Name(str):
    """Stands for a value that is not known."""

    __slots__ = ()


class Arithmetic(enum.Enum):
    """Where the operators on known scalars are worked out, which decides their precision."""

    PYTHON = enum.auto()
    DEVICE = enum.auto()
    # In Python where `hoisted` moves them to the host, and otherwise on the device.
    HOISTED = enum.auto()


@dataclasses.dataclass
class _Writer:
    arithmetic: Arithmetic
    lines: list[str] = dataclasses.field(default_factory=list)
    scalars: list[NDArray[np.float64]] = dataclasses.field(default_factory=list)
    digests: dict[int, str] = dataclasses.field(default_factory=dict)

    def write(self, text: str, results: Sequence[Any] = ()) -> list[_Name]:
        """Add a line, and name the variables that it defines."""
        self.lines.append(f"{text} -> {[(str(v.aval.dtype), v.aval.shape) for v in results]}")
        return [_Name(f"{len(self.lines)}.{place}") for place in range(len(results))]

    def read(self, values: Sequence[Any], atoms: Sequence[Any]) -> list[str]:
        texts = []
        for value, atom in zip(values, atoms, strict=True):
            if not isinstance(value, _Name) and (entries := entries_of(value)) is not None:
                self.scalars += [rounded(x.values, atom.aval.dtype) for x in entries.flat]
                value = f"{atom.aval.dtype}{entries.shape}"
            elif not isinstance(value, _Name):
                if id(value) not in self.digests:
                    self.digests[id(value)] = digest(
                        np.asarray(value) if np.isscalar(value) else value
                    )
                value = self.digests[id(value)]
            texts.append(value)
        return texts

    def body(self, jaxpr: Any, outer: Mapping[int, Any], as_python: bool) -> None:
        """Write a jaxpr, some of whose arguments, by position, are values from outside it."""
        closed = as_closed(jaxpr)
        arguments = [
            outer[place] if place in outer else self.write("argument", [var])[0]
            for place, var in enumerate(closed.jaxpr.invars)
        ]
        results = call(closed, arguments, functools.partial(self.equation, as_python=as_python))
        self.write(f"return {self.read(results, closed.jaxpr.outvars)}")

    def equation(self, eqn: JaxprEqn, inputs: list[Any], as_python: bool) -> list[Any]:
        name, params = eqn.primitive.name, eqn.params
        # What only prints or logs decides nothing.
        if name.startswith("debug_") or (name.endswith("_callback") and not eqn.outvars):
            return []
        if results := fold(eqn, inputs, as_python) or assemble(eqn, inputs):
            return results
        inside = self.arithmetic is Arithmetic.PYTHON
        if name in WRAPPERS:
            rule = functools.partial(self.equation, as_python=inside)
            return call(params[WRAPPERS[name]], inputs, rule)
        # What a body closes over is an operand if it was traced, and a literal if it was not.
        if name == "cond":
            for branch in params["branches"]:
                self.body(branch, dict(enumerate(inputs[1:])), inside)
            operands, settings = slice(1), [params.get("branches_platforms")]
        elif name == "scan":
            parts = ScanParts.of(eqn)
            self.body(params["jaxpr"], dict(enumerate(inputs[parts.consts])), inside)
            operands, settings = (
                slice(parts.carry.start, None),
                [params["length"], params["reverse"]],
            )
        elif name == "while":
            loop = WhileParts.of(eqn)
            self.body(params["cond_jaxpr"], dict(enumerate(inputs[loop.test_consts])), inside)
            self.body(params["body_jaxpr"], dict(enumerate(inputs[loop.body_consts])), inside)
            operands, settings = loop.carry, []
        else:
            operands, settings = slice(None), self.settings(eqn)
        texts = self.read(inputs[operands], eqn.invars[operands])
        return self.write(f"{name} {settings} {texts}", eqn.outvars)

    def settings(self, eqn: JaxprEqn) -> list[Any]:
        settings: list[Any] = []
        for name, value in sorted(eqn.params.items()):
            parts = value if isinstance(value, tuple) else [value]
            if bodies := [part for part in parts if isinstance(part, Jaxpr | ClosedJaxpr)]:
                for body in bodies:
                    self.body(body, {}, self.arithmetic is Arithmetic.PYTHON)
            elif name not in _IGNORED and (name, eqn.primitive.name) != (
                "rule",
                "custom_vmap_call",
            ):
                settings.append((name, described(value)))
        if eqn.primitive.name.startswith("random_"):
            with eqn.ctx.manager:
                settings.append(jax.config.jax_threefry_partitionable)
        return settings


def normal_form(
    closed: ClosedJaxpr,
    columns: Sequence[NDArray[Any]] = (),
    arithmetic: Arithmetic = Arithmetic.PYTHON,
) -> NormalForm:
    """The form of a function whose leading scalar arguments take the values in `columns`."""
    writer = _Writer(arithmetic)
    values = {place: Known(column.astype(np.float64)) for place, column in enumerate(columns)}
    writer.body(closed, values, as_python=arithmetic is not Arithmetic.DEVICE)
    structure = hashlib.sha256("\n".join(writer.lines).encode()).hexdigest()
    return NormalForm(structure, writer.scalars)
