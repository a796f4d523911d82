"""Find the values of a traced function that can be computed for a block of examples at a time."""

import dataclasses
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from optgrad.compiler.jaxprs.axes import Axes, operand_axes, result_axis
from optgrad.compiler.jaxprs.families import ScanParts, WhileParts

# A reshape that leaves fewer rows than this to cut between is treated as a join.
FEWEST_ROWS = 4


class Cut(NamedTuple):
    """How a value can be computed in blocks: along `axis`, which is `rows` equal stretches."""

    axis: int
    rows: int


class Step(NamedTuple):
    """An equation, with the axes along which its operands and results are in blocks.

    Attributes:
        bodies: For a loop or a branch, the analysis of each jaxpr in it.
    """

    eqn: JaxprEqn
    operands: Axes
    results: Axes
    rows: int = 0
    bodies: tuple["Analysis", ...] = ()


def along(atoms: Sequence[Any], axes: Axes) -> set[tuple[Var, int]]:
    """The variables that are in blocks, each with its axis."""
    pairs = zip(atoms, axes, strict=True)
    return {(atom, axis) for atom, axis in pairs if axis is not None and isinstance(atom, Var)}


@dataclasses.dataclass
class Analysis:
    """Which values of a jaxpr are per example, and the step that makes each of them."""

    closed: ClosedJaxpr
    cuts: dict[Var, Cut]
    steps: dict[int, Step] = dataclasses.field(default_factory=dict)

    @property
    def jaxpr(self) -> Jaxpr:
        return self.closed.jaxpr

    def cut(self, atom: Any) -> Cut | None:
        return None if isinstance(atom, Literal) else self.cuts.get(atom)

    def axes(self, atoms: Sequence[Any]) -> Axes:
        return [cut and cut.axis for cut in map(self.cut, atoms)]

    def follow(self, eqn: JaxprEqn) -> bool:
        """Note the equation's results as per example, if they are that and some operand is."""
        cuts = [cut for cut in map(self.cut, eqn.invars) if cut]
        if not cuts or eqn.effects:
            return False
        rows = math.gcd(*(cut.rows for cut in cuts))
        step = _RULES.get(eqn.primitive.name, _follow_plain)(eqn, self.axes(eqn.invars), rows)
        if step is None or step.rows < min(rows, FEWEST_ROWS):
            return False
        self.steps[id(eqn)] = step
        self.cuts |= {var: Cut(axis, step.rows) for var, axis in along(eqn.outvars, step.results)}
        return True

    def route(self, wanted: set[tuple[Var, int]], ready: Container[Var], rows: int) -> list[Step]:
        """The steps that lead to blocks of the wanted values, from those that are `ready`."""
        wanted, steps = set(wanted), []
        for eqn in reversed(self.jaxpr.eqns):
            needed = [(v, a) for v in eqn.outvars for a in range(v.aval.ndim) if (v, a) in wanted]
            if id(eqn) in self.steps:
                found = [self.steps[id(eqn)]] if any(v not in ready for v, _ in needed) else []
            else:
                # A constant that is spread over the examples need never exist whole.
                is_constant = not any(map(self.cut, (*eqn.invars, *eqn.outvars)))
                axes = sorted({axis for _, axis in needed if is_constant})
                found = [step for axis in axes if (step := _constant_step(eqn, axis, rows))]
            for step in found:
                steps.append(step)
                wanted |= along(eqn.invars, step.operands)
        return steps[::-1]


def _constant_step(eqn: JaxprEqn, axis: int, rows: int) -> Step | None:
    operands = operand_axes(eqn, axis)
    if operands is None or any(v.aval.shape[a] % rows for v, a in along(eqn.invars, operands)):
        return None
    return Step(eqn, operands, [axis] * len(eqn.outvars))


def _follow_plain(eqn: JaxprEqn, sliced: Axes, rows: int) -> Step | None:
    if (axis := result_axis(eqn, sliced)) is None:
        return None
    rows = math.gcd(rows, eqn.outvars[0].aval.shape[axis])
    return Step(eqn, operand_axes(eqn, axis) or [], [axis] * len(eqn.outvars), rows)


def _follow_body(body: ClosedJaxpr, sliced: Axes, rows: int) -> Analysis | None:
    """The analysis of a body, if nothing in it joins the examples."""
    analysis = Analysis(body, {v: Cut(a, rows) for v, a in along(body.jaxpr.invars, sliced)})
    for eqn in body.jaxpr.eqns:
        if not analysis.follow(eqn) and any(map(analysis.cut, eqn.invars)):
            return None
    return analysis


def _merged(*alternatives: Axes) -> Axes | None:
    """For each value, the one axis that any alternative has it in blocks along."""
    found = [set(axes) - {None} for axes in zip(*alternatives, strict=True)]
    return None if any(len(axes) > 1 for axes in found) else [min(x, default=None) for x in found]


def _with_bodies(eqn: JaxprEqn, sliced: Axes, results: Axes, *bodies: Analysis) -> Step:
    rows = math.gcd(*(cut.rows for body in bodies for cut in body.cuts.values()))
    return Step(eqn, sliced, results, rows, bodies)


def _follow_scan(eqn: JaxprEqn, sliced: Axes, rows: int) -> Step | None:
    parts = ScanParts.of(eqn)
    if 0 in sliced[parts.xs]:
        # Along the examples, only a scan with no carry keeps them apart. That is `lax.map`.
        return _follow_plain(eqn, sliced, rows)
    inner = [*sliced[: parts.xs.start], *(axis and axis - 1 for axis in sliced[parts.xs])]
    if (body := _follow_body(eqn.params["jaxpr"], inner, rows)) is None:
        return None
    results = body.axes(body.jaxpr.outvars)
    if (carry := _merged(sliced[parts.carry], results[: parts.carry_size])) is None:
        return None
    if carry != sliced[parts.carry]:
        return _follow_scan(eqn, [*sliced[parts.consts], *carry, *sliced[parts.xs]], rows)
    ys = [None if axis is None else axis + 1 for axis in results[parts.carry_size :]]
    return _with_bodies(eqn, sliced, [*carry, *ys], body)


def _follow_while(eqn: JaxprEqn, sliced: Axes, rows: int) -> Step | None:
    parts, params = WhileParts.of(eqn), eqn.params
    first = sliced[parts.carry]
    test = _follow_body(params["cond_jaxpr"], [*sliced[parts.test_consts], *first], rows)
    body = _follow_body(params["body_jaxpr"], [*sliced[parts.body_consts], *first], rows)
    if test is None or body is None:
        return None
    # Under `vmap` each example has its own condition, which leads every array of the carry.
    (own,) = test.axes(test.jaxpr.outvars)
    if (carry := _merged(first, body.axes(body.jaxpr.outvars), [own] * len(first))) is None:
        return None
    if carry != first:
        return _follow_while(eqn, [*sliced[: parts.carry.start], *carry], rows)
    is_mapped_otherwise = own is None and test.jaxpr.outvars[0].aval.ndim > 0
    return None if is_mapped_otherwise else _with_bodies(eqn, sliced, carry, test, body)


def _follow_cond(eqn: JaxprEqn, sliced: Axes, rows: int) -> Step | None:
    found = [_follow_body(branch, sliced[1:], rows) for branch in eqn.params["branches"]]
    branches = [branch for branch in found if branch]
    results = _merged(*(branch.axes(branch.jaxpr.outvars) for branch in branches))
    if results is None or len(branches) < len(found):
        return None
    return _with_bodies(eqn, sliced, results, *branches)


_RULES = {"scan": _follow_scan, "while": _follow_while, "cond": _follow_cond}
