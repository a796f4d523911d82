"""Check a gradient against central differences."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr

from optgrad import compiler
from optgrad.second_order.hessian.derivatives import at_full_precision
from optgrad.second_order.hessian.flat import Flat
from optgrad.transforms.leaves import Tree, float_leaves, leafwise, trainable

# A leaf's entries are checked one by one up to this many. Random directions cover the rest.
_ENTRIES, _DIRECTIONS = 256, 8
# A difference is a mistake once it is this many times the uncertainty of the numeric slope.
_MARGIN = 4
_MAX_LENGTHS = 40
# A solver that loops until it meets a tolerance, as `odeint` does, has a gradient that is only
# about as accurate. This share of the steepest slope covers the usual tolerances.
_SOLVER_ERROR = 1e-5


class GradientCheck(NamedTuple):
    """The comparison that came nearest to failing, or that failed worst.

    Attributes:
        where: The leaf's path, and the entry in it.
        uncertainty: How far rounding and curvature let `numeric` be off. A smaller mistake in the
            gradient goes unseen.
    """

    where: str
    analytic: float
    numeric: float
    uncertainty: float


def _slopes(up: Any, down: Any, value: Any, steps: Any, eps: float) -> tuple[Any, Any]:
    """For each row of losses over ever shorter steps: the best slope, and its uncertainty."""
    with np.errstate(invalid="ignore"):
        central = (up - down) / (2 * steps)
        # The gap between the one-sided slopes covers a kink, as of a ReLU, within the step.
        error_bound = (abs(up + down - 2 * value) / 2 + 2 * eps * abs(value)) / steps
        # A step that changes nothing, after longer ones that did, is lost in rounding.
        is_unchanged = (up == value) & (down == value)
        change = np.where(is_unchanged, np.inf, np.maximum(abs(up - value), abs(down - value)))
        resolution = np.fmin.reduce(change, axis=1, keepdims=True)
        error_bound += np.where(is_unchanged & np.isfinite(resolution), resolution / steps, 0)
        # Long steps can skip an oscillation, so a slope must agree with those of all shorter ones.
        disagreement = abs(central[:, :, None] - central[:, None]) - error_bound[:, None]
        unexplained = np.fmax.reduce(np.triu(disagreement), axis=2, initial=0)[:, :-1]
        error_bound = (
            np.maximum(error_bound[:, :-1], error_bound[:, 1:] / 2)
            + abs(np.diff(central))
            + unexplained
        )
    best = np.arange(len(up)), np.nan_to_num(error_bound, nan=np.inf).argmin(axis=1)
    slope, uncertainty = central[best], error_bound[best]
    # Many small kinks can cancel in the gap, so the next shorter steps are consulted too.
    for shorter in (1, 2):
        near = best[0], np.minimum(best[1] + shorter, central.shape[1] - 1)
        uncertainty = np.fmax(
            uncertainty, np.where(is_unchanged[near], 0, abs(central[near] - slope))
        )
    return slope, uncertainty


def _compare(
    loss: Callable[[jax.Array], jax.Array], leaf: jax.Array, slope: Any, eps: float
) -> list[GradientCheck]:
    """The comparisons for one leaf, given the loss as a function of that leaf."""
    rng, sizes = np.random.default_rng(0), abs(np.asarray(leaf, float)).ravel()
    entries = np.sort(rng.permutation(leaf.size)[:_ENTRIES])
    signs = np.sign(
        rng.standard_normal((_DIRECTIONS * (leaf.size > _ENTRIES), leaf.size), np.float32)
    )
    lengths = np.concatenate([sizes[entries], np.full(len(signs), sizes.max())])
    # Steps run from 1, or more for large entries, down to the last digit. They are powers of 2,
    # which are added to the parameters with little or no rounding.
    longest = 2 ** np.ceil(np.log2(np.maximum(lengths, 1)))
    shortest = eps * np.where(lengths > 0, np.maximum(lengths, 1e-3 * sizes.mean()), 1e-3)
    count = min(int(np.log(longest / shortest).max() / np.log(4)), _MAX_LENGTHS)
    steps = longest[:, None] * 0.25 ** np.arange(2, max(count, 4))

    def losses(direction: jax.Array, distances: jax.Array) -> jax.Array:
        offset = direction.reshape(leaf.shape).astype(leaf.dtype)
        return lax.map(lambda distance: loss(leaf + distance * offset), distances)

    def all_losses(distances: jax.Array) -> jax.Array:
        singly, jointly = jnp.split(distances.astype(leaf.dtype), [len(entries)])
        by_entry = lax.map(lambda x: losses(jnp.arange(leaf.size) == x[0], x[1]), (entries, singly))
        return jnp.concatenate([by_entry, lax.map(lambda x: losses(*x), (signs, jointly))])

    # The loss at the point comes from the same program, so that it rounds in the same way.
    values = at_full_precision(all_losses, np.hstack([0 * steps[:, :1], steps, -steps]))
    value, up, down = np.split(np.asarray(values, float), [1, 1 + steps.shape[1]], axis=1)
    slope = np.asarray(slope, float).ravel()
    names = [
        str(list(map(int, np.unravel_index(entry, leaf.shape)))) * bool(leaf.ndim)
        for entry in entries
    ]
    names += [" along a random direction"] * len(signs)
    columns = np.concatenate([slope[entries], signs @ slope]), *_slopes(up, down, value, steps, eps)
    return [
        GradientCheck(name, *map(float, row)) for name, *row in zip(names, *columns, strict=True)
    ]


def _severity(check: GradientCheck, eps: float) -> float:
    """The mismatch as a multiple of what is allowed."""
    allowed = _MARGIN * check.uncertainty + eps**0.5 * abs(check.numeric) + sys.float_info.min
    if not math.isfinite(check.analytic):
        return math.inf
    return abs(check.analytic - check.numeric) / allowed if math.isfinite(allowed) else 0


def _allowing_for_solvers(checks: list[GradientCheck], traced: Jaxpr) -> list[GradientCheck]:
    if all(eqn.primitive.name != "while" for eqn in compiler.equations(traced)):
        return checks
    steepest = max((abs(c.numeric) for c in checks if math.isfinite(c.numeric)), default=0)
    return [c._replace(uncertainty=c.uncertainty + _SOLVER_ERROR * steepest) for c in checks]


def check_gradient(fn: Callable[[Tree], Any], params: Tree, gradient: Any = None) -> GradientCheck:
    """Compare a gradient of `fn` at `params` with central differences.

    Each slope is taken at the step length that rounding and curvature spoil least, and a mismatch
    must clearly exceed what they explain. So float32 raises no false alarm, and float64 sees
    smaller mistakes.

    Args:
        fn: Returns a real scalar. It must be traceable by JAX.
        params: Where to check. Integer leaves are skipped.
        gradient: The gradient there, or a function that computes it. By default `jax.grad(fn)`.

    Raises:
        AssertionError: If they differ. It names the worst leaf.

    Examples:
        >>> check_gradient(lambda p: p["w"] ** 3, {"w": 2.0}, lambda p: {"w": 2 * p["w"] ** 2})
        Traceback (most recent call last):
        AssertionError: The gradient is wrong at params['w']: it is 8, and central differences ...
    """
    flat = Flat.of(params)
    flat.check_real()
    loss = flat.function(fn)
    value = float(loss(flat.leaves))
    if not flat.size or not np.isfinite(value):
        raise ValueError(f"There are {flat.size} parameters to check, and the loss is {value}.")
    if gradient is None:
        claimed = at_full_precision(jax.grad(loss), flat.leaves)
    else:
        is_function = callable(gradient) and all(map(callable, jax.tree.leaves(gradient)))
        with jax.default_matmul_precision("highest"):
            given = gradient(params) if is_function else gradient
        claimed = jax.tree.leaves(leafwise(lambda _, g: np.asarray(g), trainable(params), given))
    originals = jax.tree.leaves_with_path(float_leaves(params))
    eps = max(float(jnp.finfo(jnp.result_type(leaf)).eps) for _, leaf in originals)
    checks = []
    for place, ((path, _), leaf, slope) in enumerate(
        zip(originals, flat.leaves, claimed, strict=True)
    ):
        name = f"params{jax.tree_util.keystr(path)}"
        if np.shape(slope) != leaf.shape:
            raise ValueError(f"{name} has shape {leaf.shape}, but its gradient {np.shape(slope)}.")

        def of_leaf(x: jax.Array, place: int = place) -> jax.Array:
            return loss([*flat.leaves[:place], x, *flat.leaves[place + 1 :]])

        found = _compare(of_leaf, leaf, slope, eps) if leaf.size else []
        checks += [check._replace(where=name + check.where) for check in found]
    checks = _allowing_for_solvers(checks, jax.make_jaxpr(loss)(flat.leaves).jaxpr)
    worst = max(checks, key=lambda check: _severity(check, eps))
    if _severity(worst, eps) > 1:
        raise AssertionError(
            f"The gradient is wrong at {worst.where}: it is {worst.analytic:.6g}, and central "
            f"differences give {worst.numeric:.6g} ± {worst.uncertainty:.1g}."
        )
    return worst
