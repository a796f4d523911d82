"""Say which rule each leaf gets, and as what."""

from typing import Any, NamedTuple

import jax

from optgrad.transforms.foreign import marks_of
from optgrad.transforms.leaves import Tree, float_leaves, masked_leaves
from optgrad.transforms.order import Role
from optgrad.transforms.paths import name_of
from optgrad.transforms.views import View, views_of

_ROUTERS = ("split", "as_matrices")


class _Route(NamedTuple):
    """What a leaf meets: the stages that set its update's size, and the view that they have."""

    rules: tuple[str, ...] = ()
    view: View | None = None


def _has_router(stage: Any) -> bool:
    inner_stages = getattr(stage, "inner_stages", ())
    return getattr(stage, "name", None) in _ROUTERS or any(map(_has_router, inner_stages))


def _only(params: Tree, flags: list[Any]) -> Tree:
    return masked_leaves(params, jax.tree.structure(params).unflatten(map(bool, flags)))


def _routes(stage: Any, params: Tree) -> dict[str, _Route]:
    names = [name_of(path) for path, _ in jax.tree.leaves_with_path(params)]
    if not _has_router(stage):
        marks = marks_of(stage) if stage else ()
        rules = tuple(mark.name for mark in marks if mark.role is Role.NORMALIZER)
        return dict.fromkeys(names, _Route(rules))
    given = stage.arguments
    if stage.name == "split":
        inside = _routes(given["inside"], masked_leaves(params, given["mask"]))
        return inside | _routes(given["outside"], _only(params, [n not in inside for n in names]))
    if stage.name == "as_matrices":
        views = views_of(params, given.get("dimension_numbers"), given.get("exclude"))
        inside = _routes(given["stage"], _only(params, views))
        routes = _routes(given.get("others"), _only(params, [not view for view in views]))
        pairs = zip(names, views, strict=True)
        return routes | {name: inside[name]._replace(view=view) for name, view in pairs if view}
    inner = [_routes(each, params) for each in stage.inner_stages]
    return {
        name: _Route(
            tuple(rule for routes in inner for rule in routes[name].rules),
            next(filter(None, (routes[name].view for routes in inner)), None),
        )
        for name in names
    }


def _shown(view: View | None) -> str:
    if view is None:
        return "as it is"
    matrix = "{} in × {} out".format(*view.matrix)
    return matrix if view.count == 1 else f"{view.count} of {matrix}"


def print_rules(optimizer: Any, params: Tree) -> None:
    """Print each leaf's name and shape, the view that the optimizer takes of it, and its rule.

    The rule is named by the stages that set the size of the leaf's update. It follows `split` and
    `as_matrices`, through `chain` and our other wrappers.

    Examples:
        >>> import numpy as np
        >>> import optgrad as og
        >>> print_rules(og.muon(0.02), {"bias": np.ones(8), "kernel": np.ones((3, 4, 8))})
          leaf     shape          view          rule
          bias      (8,)      as it is scale_by_adam
        kernel (3, 4, 8) 12 in × 8 out orthogonalize
    """
    import pandas as pd

    params = jax.eval_shape(lambda leaves: leaves, float_leaves(params))
    routes = _routes(optimizer, params)
    shapes = {name_of(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(params)}
    rows = [
        (name, shape, _shown(routes[name].view), ", ".join(routes[name].rules) or "none")
        for name, shape in shapes.items()
    ]
    print(pd.DataFrame(rows, columns=["leaf", "shape", "view", "rule"]).to_string(index=False))
