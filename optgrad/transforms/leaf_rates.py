"""A rate of its own for each leaf, as a factor on the common one."""

from typing import Any

import jax

from optgrad.transforms.decorator import stage
from optgrad.transforms.hyperparameters import RANGES, check_range, start_count, tick, value_at
from optgrad.transforms.leaves import Tree
from optgrad.transforms.order import Role
from optgrad.transforms.paths import entries_for, is_function, name_of
from optgrad.transforms.schedule import Schedule
from optgrad.transforms.stage import CountState, Stage


@stage(Role.SCALE, elementwise=False)
def scale_by_leaf(factors: Any) -> Stage:
    """Multiply each leaf by a factor of its own, which may be a number or a schedule.

    After an optimizer it scales the whole step, weight decay included. Between the normalizer and
    the decay, it leaves the decay as it is.

    Args:
        factors: A tree of factors, or a prefix of one. Or a function from a leaf's name, such as
            "params/Dense_0/kernel", and from an array of its shape, to its factor.

    Examples:
        >>> import optgrad as og
        >>> slow_body = og.chain(og.adam(0.1), og.scale_by_leaf({"body": 0.1, "head": 1}))
        >>> by_fan_in = og.scale_by_leaf(lambda name, w: 1 / len(w) if w.ndim == 2 else 1)
    """

    def is_schedule(node: Any) -> bool:
        return isinstance(node, Schedule)

    def factors_of(tree: Tree) -> list[Any]:
        named = [(name_of(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]
        if is_function(factors) and not is_schedule(factors):
            found = [factors(name, leaf) for name, leaf in named]
        else:
            found = entries_for(tree, factors, "There is no factor", is_schedule)
        for (name, _), factor in zip(named, found, strict=True):
            check_range(f"The factor of {name!r}", factor, RANGES["learning_rate"])
        return found

    def init(params: Tree) -> CountState:
        return CountState(start_count(*factors_of(params)))

    def update(g: Tree, state: CountState, params: Tree, **_: Any) -> tuple[Tree, CountState]:
        leaves, structure = jax.tree.flatten(g)
        pairs = zip(leaves, factors_of(g), strict=True)
        scaled = [leaf * value_at(factor, state.step) for leaf, factor in pairs]
        return structure.unflatten(scaled), CountState(tick(state.step))

    return Stage.of(init, update)
