"""Bound a traced function's memory without changing what it computes.

The part that treats each example on its own runs in a loop over blocks of examples. Whatever joins
the examples, such as a mean, a ratio or a sort, then runs once on the whole of that part's results.
If more per-example work follows a join, it makes another pass over the examples.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from optgrad.jaxprs.axes import REDUCTIONS, Axes, operand_axes, resized, result_axis
from optgrad.jaxprs.editing import edited, without_dead_code
from optgrad.jaxprs.indexing import with_batched_gathers
from optgrad.jaxprs.interpreter import WRAPPERS, ScanParts, bind, call
from optgrad.jaxprs.sizes import footprint, size_of

# A reshape that leaves fewer rows than this to cut between is treated as a join.
_FEWEST_ROWS = 4


class _Cut(NamedTuple):
    """How a value can be computed in blocks: along `axis`, which is `rows` equal stretches."""

    axis: int
    rows: int


class _Block(NamedTuple):
    """`size` of the `rows`, from `start` on."""

    start: Any
    size: int
    rows: int

    def length(self, whole: int) -> int:
        return whole // self.rows * self.size

    def of(self, array: Any, axis: int) -> Any:
        stretch = array.shape[axis] // self.rows
        return lax.dynamic_slice_in_dim(array, self.start * stretch, self.size * stretch, axis)


class _Step(NamedTuple):
    """An equation, with the axes along which its operands and results are in blocks."""

    eqn: JaxprEqn
    operands: Axes
    results: Axes
    rows: int = 0
    body: "_Analysis | None" = None


def _flattened(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same function with no calls in it, which is all that is left to do with its values."""

    def opening(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name == "scan":
            return bind(eqn, inputs, jaxpr=_flattened(eqn.params["jaxpr"]))
        is_call = name in WRAPPERS
        return call(eqn.params[WRAPPERS[name]], inputs, opening) if is_call else bind(eqn, inputs)

    return _traced(lambda *arguments: call(closed, arguments, opening), closed)


def _traced(function: Any, like: ClosedJaxpr) -> ClosedJaxpr:
    return edited(jax.make_jaxpr(function)(*like.in_avals), without_dead_code)


@dataclasses.dataclass
class _Analysis:
    """Which values of a jaxpr are per example, and the step that makes each of them."""

    jaxpr: Jaxpr
    cuts: dict[Var, _Cut]
    steps: dict[int, _Step] = dataclasses.field(default_factory=dict)

    def cut(self, atom: Any) -> _Cut | None:
        return None if isinstance(atom, Literal) else self.cuts.get(atom)

    def follow(self, eqn: JaxprEqn) -> bool:
        """Note the equation's results as per example, if they are that and some operand is."""
        cuts = list(map(self.cut, eqn.invars))
        if not any(cuts) or eqn.effects:
            return False
        sliced, rows = [cut and cut.axis for cut in cuts], math.gcd(*(c.rows for c in cuts if c))
        if eqn.primitive.name == "scan":
            step = _follow_scan(eqn, sliced, rows)
        elif (axis := result_axis(eqn, sliced)) is not None:
            left = math.gcd(rows, eqn.outvars[0].aval.shape[axis])
            step = _Step(eqn, operand_axes(eqn, axis) or [], [axis] * len(eqn.outvars), left)
        else:
            step = None
        if step is None or step.rows < min(rows, _FEWEST_ROWS):
            return False
        self.steps[id(eqn)] = step
        for var, axis in zip(eqn.outvars, step.results, strict=True):
            if axis is not None:
                self.cuts[var] = _Cut(axis, step.rows)
        return True

    def route(self, wanted: set[tuple[Var, int]], ready: Any, rows: int) -> list[_Step]:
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
                wanted |= _in_blocks(eqn.invars, step.operands)
        return steps[::-1]


def _in_blocks(atoms: Sequence[Any], axes: Axes) -> set[tuple[Var, int]]:
    pairs = zip(atoms, axes, strict=True)
    return {(atom, axis) for atom, axis in pairs if axis is not None and isinstance(atom, Var)}


def _constant_step(eqn: JaxprEqn, axis: int, rows: int) -> _Step | None:
    operands = operand_axes(eqn, axis)
    if operands is None or any(v.aval.shape[a] % rows for v, a in _in_blocks(eqn.invars, operands)):
        return None
    return _Step(eqn, operands, [axis] * len(eqn.outvars))


def _follow_scan(eqn: JaxprEqn, sliced: Axes, rows: int) -> _Step | None:
    """A scan is per example if it does not run along the examples, and its whole body is."""
    parts, body = ScanParts.of(eqn), eqn.params["jaxpr"].jaxpr
    if 0 in sliced[parts.xs]:
        return None
    inner = [*sliced[: parts.xs.start], *(axis and axis - 1 for axis in sliced[parts.xs])]
    analysis = _Analysis(body, {var: _Cut(a, rows) for var, a in _in_blocks(body.invars, inner)})
    for each in body.eqns:
        if not analysis.follow(each) and any(map(analysis.cut, each.invars)):
            return None
    results = [cut and cut.axis for cut in map(analysis.cut, body.outvars)]
    pairs = list(zip(sliced[parts.carry], results, strict=False))
    if any(None not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    carry = [after if before is None else before for before, after in pairs]
    if carry != sliced[parts.carry]:
        return _follow_scan(eqn, [*sliced[parts.consts], *carry, *sliced[parts.xs]], rows)
    ys = [None if axis is None else axis + 1 for axis in results[parts.carry_size :]]
    rows = math.gcd(*(cut.rows for cut in analysis.cuts.values()))
    return _Step(eqn, sliced, [*carry, *ys], rows, analysis)


@dataclasses.dataclass
class _Values:
    """The values of a jaxpr: those that exist whole, and one block of the others."""

    whole: dict[Var, Any]
    block: _Block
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

    def run(self, steps: list[_Step]) -> None:
        for step in steps:
            eqn, inputs = step.eqn, self.read(step.eqn.invars, step.operands)
            if step.body:
                results = self.scan(step, step.body, inputs)
            else:
                axis = step.results[0] or 0
                length = self.block.length(eqn.outvars[0].aval.shape[axis])
                results = bind(eqn, inputs, **resized(eqn, axis, length))
            self.write(eqn.outvars, step.results, results)

    def run_whole(self, eqn: JaxprEqn, inputs: list[Any] | None = None) -> None:
        inputs = inputs or self.read(eqn.invars, [None] * len(eqn.invars))
        self.whole.update(zip(eqn.outvars, bind(eqn, inputs), strict=True))

    def scan(self, step: _Step, analysis: _Analysis, inputs: list[Any]) -> list[Any]:
        params, parts, jaxpr = step.eqn.params, ScanParts.of(step.eqn), analysis.jaxpr
        in_axes = [cut and cut.axis for cut in map(analysis.cut, jaxpr.invars)]
        ys = [axis and axis - 1 for axis in step.results[parts.carry_size :]]
        out_axes = [*step.results[: parts.carry_size], *ys]
        route = analysis.route(_in_blocks(jaxpr.outvars, out_axes), (), self.block.rows)

        def body(carry: list[Any], xs: list[Any]) -> Any:
            consts = dict(zip(jaxpr.constvars, params["jaxpr"].consts, strict=True))
            values = _Values(consts, self.block)
            values.write(jaxpr.invars, in_axes, [*inputs[parts.consts], *carry, *xs])
            for eqn in jaxpr.eqns:
                if id(eqn) not in analysis.steps:
                    values.run_whole(eqn)
            values.run(route)
            results = values.read(jaxpr.outvars, out_axes)
            return results[: parts.carry_size], results[parts.carry_size :]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(body, inputs[parts.carry], inputs[parts.xs], **options)
        return [*carry, *stacked]


class _Collected(NamedTuple):
    """A per-example value to keep from every block, or its rows as `reduction` leaves them."""

    var: Var
    reduction: JaxprEqn | None = None

    def shrunk(self, value: Any, axis: int, rows: int) -> Any:
        """One block, with everything reduced that lies within a row. It keeps its rank."""
        if self.reduction is None:
            return value
        value = value.reshape(*value.shape[:axis], rows, -1, *value.shape[axis + 1 :])
        axes = self.reduction.params["axes"]
        within_a_row = tuple(sorted(each + (each >= axis) for each in axes))
        (reduced,) = bind(self.reduction, [value], axes=within_a_row)
        return jnp.expand_dims(reduced, [each for each in axes if each != axis])


class _Schedule:
    """The order of work: the joins that precede each pass over the examples, and what it keeps."""

    def __init__(self, jaxpr: Jaxpr, data: Sequence[Var], budget: int) -> None:
        self.analysis = _Analysis(jaxpr, {var: _Cut(0, var.aval.shape[0]) for var in data})
        self.budget, self.examples = budget, data[0].aval.shape[0]
        self.joins: dict[int, list[JaxprEqn]] = collections.defaultdict(list)
        self.collected: dict[int, dict[Any, _Collected]] = collections.defaultdict(dict)
        # The pass in which, or for a whole value before which, each value can be computed.
        self._passes: dict[int, int] = {}
        self._in_loops: set[int] = set()
        self._from_data = set(map(id, data))
        self._read = {id(atom) for eqn in jaxpr.eqns for atom in eqn.invars}
        self._read |= set(map(id, jaxpr.outvars))
        for eqn in jaxpr.eqns:
            self._add(eqn)
        for atom in jaxpr.outvars:
            self._collect(atom)

    def _is_large(self, atom: Any) -> bool:
        return size_of([atom.aval]) > self.budget

    def _collect(self, atom: Any, reduction: JaxprEqn | None = None) -> None:
        if id(atom) in self._in_loops:
            key = id(reduction or atom)
            self.collected[self._passes[id(atom)]][key] = _Collected(atom, reduction)

    def _is_per_example(self, eqn: JaxprEqn) -> bool:
        if not self.analysis.follow(eqn):
            return False
        # A scan can also return what all examples share, and only a whole run of it gives that.
        if any(id(var) in self._read and var not in self.analysis.cuts for var in eqn.outvars):
            del self.analysis.steps[id(eqn)]
            for var in eqn.outvars:
                self.analysis.cuts.pop(var, None)
            return False
        return True

    def _add(self, eqn: JaxprEqn) -> None:
        passes = [self._passes.get(id(atom), 0) for atom in eqn.invars]
        is_from_data = not self._from_data.isdisjoint(map(id, eqn.invars))
        self._from_data.update(map(id, eqn.outvars if is_from_data else ()))
        if self._is_per_example(eqn):
            number = max(passes)
            self._in_loops.update(map(id, eqn.outvars))
            # A large value from an earlier pass is computed again, and a small one is kept.
            for atom, earlier in zip(eqn.invars, passes, strict=True):
                if earlier < number and not self._is_large(atom):
                    self._collect(atom)
        else:
            waits = [id(atom) in self._in_loops for atom in eqn.invars]
            number = max(map(sum, zip(passes, waits, strict=True)), default=0)
            self.joins[number].append(eqn)
            is_reduction = eqn.primitive.name in REDUCTIONS and self._is_large(eqn.invars[0])
            for atom in eqn.invars:
                cut = self.analysis.cut(atom)
                self._collect(
                    atom, eqn if is_reduction and cut and cut.axis in eqn.params["axes"] else None
                )
            for var in eqn.outvars if is_from_data else ():
                self._cut_again(var)
        self._passes |= dict.fromkeys(map(id, eqn.outvars), number)

    def _cut_again(self, var: Var) -> None:
        """Let blocks be cut from a join's result if it is as long as the data, as `x[1:]` is."""
        shape = var.aval.shape
        if shape and max(shape) >= max(self.examples // 2, _FEWEST_ROWS):
            axis = shape.index(self.examples) if self.examples in shape else 0
            if shape[axis] >= _FEWEST_ROWS:
                self.analysis.cuts[var] = _Cut(axis, shape[axis])


def _loop(
    analysis: _Analysis, whole: dict[Var, Any], wanted: list[_Collected], budget: int
) -> list[Any]:
    """The wanted values, which have the same number of rows, put together from blocks."""
    variables = [each.var for each in wanted]
    axes, rows = [analysis.cuts[var].axis for var in variables], analysis.cuts[variables[0]].rows
    route = analysis.route(set(zip(variables, axes, strict=True)), whole, rows)
    needed = footprint(analysis.jaxpr.replace(eqns=[step.eqn for step in route]))
    count = min(rows, math.ceil(max(needed, 1) / budget))
    size = math.ceil(rows / count)

    def block(start: Any) -> list[Any]:
        values = _Values(dict(whole), _Block(start, size, rows))
        values.run(route)
        parts = zip(wanted, values.read(variables, list(axes)), axes, strict=True)
        return [each.shrunk(value, axis, size) for each, value, axis in parts]

    def add_block(number: jax.Array, totals: list[Any]) -> list[Any]:
        # The last block steps back to be as long as the others, and repeats a few rows.
        start = jnp.minimum(number * size, rows - size)
        return [
            lax.dynamic_update_slice_in_dim(total, part, start * (part.shape[axis] // size), axis)
            for total, part, axis in zip(totals, block(start), axes, strict=True)
        ]

    def blank(each: _Collected, axis: int) -> jax.Array:
        like = jax.eval_shape(lambda x: each.shrunk(x, axis, rows), each.var.aval)
        return jnp.zeros(like.shape, like.dtype)

    return lax.fori_loop(0, math.ceil(rows / size), add_block, list(map(blank, wanted, axes)))  # type: ignore[no-any-return]


def in_blocks(closed: ClosedJaxpr, data_count: int, budget: int) -> ClosedJaxpr:
    """The same function, with each block of examples computing about `budget` bytes.

    Its last `data_count` arguments have the examples along their first axis.
    """
    flat = _flattened(closed)
    if (batched := with_batched_gathers(flat)) is not flat:
        flat = _flattened(batched)
    jaxpr = flat.jaxpr
    schedule = _Schedule(jaxpr, jaxpr.invars[-data_count:], budget)

    def function(*arguments: Any) -> list[Any]:
        inputs = zip([*jaxpr.constvars, *jaxpr.invars], [*flat.consts, *arguments], strict=True)
        values, reduced = _Values(dict(inputs), _Block(0, 1, 1)), dict[int, list[Any]]()
        for number in range(max([0, *schedule.joins, *schedule.collected]) + 1):
            for eqn in schedule.joins[number]:
                values.run_whole(eqn, reduced.get(id(eqn)))
            by_rows = collections.defaultdict(list)
            for each in schedule.collected[number].values():
                by_rows[schedule.analysis.cuts[each.var].rows].append(each)
            for wanted in by_rows.values():
                results = _loop(schedule.analysis, values.whole, wanted, budget)
                for each, result in zip(wanted, results, strict=True):
                    if each.reduction:
                        reduced[id(each.reduction)] = [result]
                    else:
                        values.whole[each.var] = result
        return values.read(jaxpr.outvars, [None] * len(jaxpr.outvars))

    return _traced(function, closed)
