"""Bound a traced function's memory without changing what it computes.

The part that treats each example on its own runs in a loop over blocks of examples. Whatever joins
the examples, such as a mean, a ratio or a sort, then runs once on the whole of that part's results.
If more per-example work follows a join, it makes another pass over the examples.
"""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from optgrad.compiler.blocks.block_values import Block, Values
from optgrad.compiler.blocks.indexing import with_batched_gathers
from optgrad.compiler.blocks.per_example import FEWEST_ROWS, Analysis, Cut
from optgrad.compiler.jaxprs.axes import REDUCTIONS
from optgrad.compiler.jaxprs.editing import edited, without_dead_code
from optgrad.compiler.jaxprs.families import WRAPPERS
from optgrad.compiler.jaxprs.interpreter import bind, call
from optgrad.compiler.jaxprs.sizes import footprint, size_of


def _opening(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    match name:
        case "scan":
            return bind(eqn, inputs, jaxpr=_flattened(params["jaxpr"]))
        case "while":
            return bind(
                eqn, inputs, **{k: _flattened(params[k]) for k in ("cond_jaxpr", "body_jaxpr")}
            )
        case "cond":
            return bind(eqn, inputs, branches=tuple(map(_flattened, params["branches"])))
        case "optimization_barrier":
            return inputs
        case "custom_linear_solve":
            # Its operands are the constants of four functions, and then the right-hand side.
            ends = list(itertools.accumulate(params["const_lengths"]))
            operands = [*inputs[ends[1] : ends[2]], *inputs[ends[3] :]]
            return call(params["jaxprs"].solve, operands, _opening)
    return call(params[WRAPPERS[name]], inputs, _opening) if name in WRAPPERS else bind(eqn, inputs)


def _flattened(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same function with its calls opened. It can no longer be differentiated."""
    return _traced(lambda *arguments: call(closed, arguments, _opening), closed)


def _traced(function: Any, like: ClosedJaxpr) -> ClosedJaxpr:
    return edited(jax.make_jaxpr(function)(*like.in_avals), without_dead_code)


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

    def __init__(self, closed: ClosedJaxpr, data: Sequence[Var], budget: int) -> None:
        jaxpr = closed.jaxpr
        self.analysis = Analysis(closed, {var: Cut(0, var.aval.shape[0]) for var in data})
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
        # A loop can also return what all examples share, and only a whole run of it gives that.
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
        if shape and max(shape) >= max(self.examples // 2, FEWEST_ROWS):
            axis = shape.index(self.examples) if self.examples in shape else 0
            if shape[axis] >= FEWEST_ROWS:
                self.analysis.cuts[var] = Cut(axis, shape[axis])


def _loop(
    analysis: Analysis, whole: dict[Var, Any], wanted: list[_Collected], budget: int
) -> list[Any]:
    """The wanted values, which have the same number of rows, put together from blocks."""
    variables = [each.var for each in wanted]
    axes, rows = [analysis.cuts[var].axis for var in variables], analysis.cuts[variables[0]].rows
    route = analysis.route(set(zip(variables, axes, strict=True)), whole, rows)
    needed = footprint(analysis.jaxpr.replace(eqns=[step.eqn for step in route]))
    count = min(rows, math.ceil(max(needed, 1) / budget))
    size = math.ceil(rows / count)

    def block(start: Any) -> list[Any]:
        values = Values(dict(whole), Block(start, size, rows))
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
    schedule = _Schedule(flat, jaxpr.invars[-data_count:], budget)

    def function(*arguments: Any) -> list[Any]:
        inputs = zip([*jaxpr.constvars, *jaxpr.invars], [*flat.consts, *arguments], strict=True)
        values, reduced = Values(dict(inputs), Block(0, 1, 1)), dict[int, list[Any]]()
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
