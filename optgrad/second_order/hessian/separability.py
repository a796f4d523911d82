"""Find the dense layers of a loss whose examples never interact.

Take a leaf W that enters the loss through one product Z = X·W. If each row of Z reaches the loss
on its own, and the rows meet only in a final linear stage such as a mean, then the Hessian by Z is
block diagonal over the rows, and `dense.py` can exploit it. This module proves that by following
the traced loss. Whatever it does not recognize counts against the leaf, so it errs only toward
the general method. It follows a custom derivative's function and not its rule, so the rules must
have passed `custom_rules.are_regular`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from optgrad.compiler import CALLS, interpret, result_axis
from optgrad.transforms.leaves import is_float

_ADDITIVE = {"add", "add_any", "sub"}
# Linear in all their real operands together.
_LINEAR = _ADDITIVE | {
    *("neg", "convert_element_type", "copy", "select_n", "reduce_sum", "broadcast_in_dim"),
    *("reshape", "squeeze", "transpose", "slice", "gather", "concatenate", "pad", "split", "rev"),
}


class Layer(NamedTuple):
    """A product X·W of a matrix of examples and a leaf that is a matrix or a vector.

    Attributes:
        leaf: The leaf's position among the parameters.
        eqn: The product.
        side: Which operand is the leaf.
        is_transposed: Whether the leaf's summed axis is its last, as in `x @ w.T`.
    """

    leaf: int
    eqn: JaxprEqn
    side: int
    is_transposed: bool

    @property
    def example_axis(self) -> int:
        """The axis of the product's result that the examples lie along."""
        return 0 if self.side else int(self.eqn.outvars[0].aval.ndim) - 1

    @property
    def examples(self) -> int:
        return int(self.eqn.outvars[0].aval.shape[self.example_axis])


class _Flow(NamedTuple):
    """How a value depends on the candidate leaves.

    Attributes:
        through: The leaves that it depends on through their products.
        axis: The axis whose n-th slice depends on row n of those products alone. None if the
            value is instead a linear function of such values.
        direct: The leaves that it depends on in any other way, as a penalty does.
    """

    through: frozenset[int] = frozenset()
    axis: int | None = None
    direct: frozenset[int] = frozenset()


def _candidates(jaxpr: Jaxpr) -> dict[int, Layer]:
    """The first product of each leaf with a matrix, in the order of evaluation."""
    sources = {var: (leaf, False) for leaf, var in enumerate(jaxpr.invars)}
    layers: dict[int, Layer] = {}
    for eqn in jaxpr.eqns:
        found = [None if isinstance(atom, Literal) else sources.get(atom) for atom in eqn.invars]
        if eqn.primitive.name == "transpose" and found[0] and eqn.params["permutation"] == (1, 0):
            sources[eqn.outvars[0]] = found[0][0], not found[0][1]
        if eqn.primitive.name != "dot_general" or sum(map(bool, found)) != 1:
            continue
        side, (summed, batch) = int(bool(found[1])), eqn.params["dimension_numbers"]
        weight, inputs = eqn.invars[side].aval, eqn.invars[1 - side].aval
        is_plain = not batch[0] and len(summed[0]) == 1 and inputs.ndim == 2 and weight.ndim <= 2
        if (
            is_plain
            and weight.size
            and inputs.size
            and inputs.dtype == weight.dtype == eqn.outvars[0].aval.dtype
        ):
            leaf, is_flipped = found[side] or (0, False)
            layers.setdefault(leaf, Layer(leaf, eqn, side, bool(summed[side][0]) != is_flipped))
    return layers


def _moved_axis(eqn: JaxprEqn, position: int, axis: int) -> int | None:
    """The axis of the result whose slices each read only that slice of an operand's axis."""
    sliced = [axis if place == position else None for place in range(len(eqn.invars))]
    moved = result_axis(eqn, sliced)
    before, after = eqn.invars[position].aval.shape, eqn.outvars[0].aval.shape
    return moved if moved is not None and after[moved] == before[axis] else None


def _is_linear(eqn: JaxprEqn, flows: Sequence[_Flow], live: list[int]) -> bool:
    """Whether the result is linear in functions of single rows."""
    name = eqn.primitive.name
    if name == "dot_general" and len(live) == 2:
        # Summing the product of two rows over the examples, as in `r @ r`.
        pairs = zip(*eqn.params["dimension_numbers"][0], strict=True)
        return (flows[0].axis, flows[1].axis) in pairs
    is_scaling = len(live) == 1 and (
        name in ("mul", "dot_general") or (name == "div" and live == [0])
    )
    return is_scaling or name in _LINEAR


def _offenders(jaxpr: Jaxpr, layers: dict[int, Layer]) -> set[int]:
    """The leaves for which the proof fails."""
    products, failed = {id(layer.eqn): layer for layer in layers.values()}, set[int]()

    def rule(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        name, count = eqn.primitive.name, len(eqn.outvars)
        flows = [each if isinstance(each, _Flow) else _Flow() for each in inputs]
        if name in ("jit", "custom_jvp_call"):
            body = eqn.params[CALLS[name]]
            outputs = interpret(body.jaxpr, [*(_Flow() for _ in body.consts), *flows], rule)
            if name != "jit":
                # A custom derivative may see inputs that its function hides, or curve where its
                # function is linear.
                reached = frozenset().union(*(flow.through | flow.direct for flow in flows))
                for output in outputs:
                    flow = output if isinstance(output, _Flow) else _Flow()
                    failed.update(
                        reached - flow.direct - (set() if flow.axis is None else flow.through)
                    )
            return outputs
        layer = products.get(id(eqn))
        if layer:
            flows[layer.side] = _Flow()
        has_derivative = any(is_float(var.aval) for var in eqn.outvars)
        if name == "stop_gradient" or not has_derivative:
            return [_Flow()] * count
        live = [place for place, flow in enumerate(flows) if flow.through]
        through = frozenset().union(
            *(flow.through for flow in flows), [layer.leaf] if layer else []
        )
        direct = frozenset().union(*(flow.direct for flow in flows))
        axes = {None if (a := flows[p].axis) is None else _moved_axis(eqn, p, a) for p in live}
        axes |= {layer.example_axis} if layer else set()
        if through and direct:
            # A penalty may only be added to the loss, which may then only be scaled and summed.
            is_apart = all(flow.through for flow in flows if flow.direct)
            if layer or not (name in _ADDITIVE or (is_apart and len(live) == 1)):
                failed.update(direct)
            axes = {None}
        axis = axes.pop() if len(axes) == 1 else None
        if through and axis is None and (layer or not _is_linear(eqn, flows, live)):
            failed.update(direct or through - {layer and layer.leaf})
            # What has failed must not count against the layers after it.
            return [
                _Flow(frozenset([layer.leaf]), layer.example_axis) if layer else _Flow()
            ] * count
        return [_Flow(through, axis, direct)] * count

    leaves = [_Flow(direct=frozenset({leaf} & layers.keys())) for leaf in range(len(jaxpr.invars))]
    interpret(jaxpr, [*(_Flow() for _ in jaxpr.constvars), *leaves], rule)
    return failed


def separable_layers(jaxpr: Jaxpr) -> list[Layer]:
    """The separable layers of a loss of leaves, in the order of evaluation."""
    layers = _candidates(jaxpr)
    counts = [layer.examples for layer in layers.values()]
    layers = {k: v for k, v in layers.items() if v.examples == max(counts, key=counts.count)}
    while failed := _offenders(jaxpr, layers):
        layers = {leaf: layer for leaf, layer in layers.items() if leaf not in failed}
    return list(layers.values())
