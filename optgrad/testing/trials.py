"""Run a transformation on given gradients."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.transforms.leaves import Tree, is_float
from optgrad.transforms.stage import with_extra_args


def update(transform: Any, grads: Tree, state: Any, params: Tree) -> tuple[Tree, Any]:
    """One update. Transformations that read the loss get a bowl that has this gradient here."""

    def value_fn(trial: Tree) -> Any:
        leaves = zip(*map(jax.tree.leaves, (grads, params, trial)), strict=True)
        terms = (jnp.sum((new - w) * (g + (new - w) / 2)) for g, w, new in leaves if is_float(w))
        return sum(terms, jnp.asarray(1.0))

    extra_args = {"value": jnp.asarray(1.0), "grad": grads, "value_fn": value_fn}
    return with_extra_args(transform).update(grads, state, params, **extra_args)  # type: ignore[no-any-return]


def stepped(transform: Any, params: Tree, gradients: list[Tree], step: Any = update) -> list[Tree]:
    """The updates for each gradient in turn, one call at a time, at fixed parameters."""
    state, updates = transform.init(params), []
    for grads in gradients:
        result, state = step(transform, grads, state, params)
        updates.append(result)
    return updates


def random_like(tree: Tree, rng: np.random.Generator, *leading: int) -> Tree:
    """Standard normal arrays with the shapes and dtypes of a tree's, after some leading axes."""
    return jax.tree.map(
        lambda x: rng.standard_normal((*leading, *np.shape(x))).astype(jnp.result_type(x)), tree
    )


def show(tree: Tree) -> str:
    """A small tree, as text that can be typed back in."""

    def plain(leaf: Any) -> Any:
        array = np.asarray(leaf)
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return "float0" if array.dtype == jax.dtypes.float0 else array.tolist()
        return np.reshape(
            [float(f"{x:.6g}") for x in array.astype(float).flat], array.shape
        ).tolist()

    return repr(jax.tree.map(plain, tree))
