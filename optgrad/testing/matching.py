"""Compare a transformation with a reference over long runs."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax

from optgrad.testing.trials import random_like, update
from optgrad.transforms.leaves import Tree

_SHAPES = (
    {"w": (4, 3), "b": (3,)},
    {"layers": [{"w": (2, 5)}, {"kernel": (2, 3, 2)}], "scale": ()},
)
# The rounding in a running sum scales with the largest terms so far, not with the present one.
_SHARE_OF_PEAK = 0.1


def _gradients(params: Tree, steps: int, rng: np.random.Generator) -> Iterator[tuple[str, Tree]]:
    kinds = {
        "normal": lambda g: g,
        "drifting": lambda g: g + rng.standard_normal(g.shape[1:]),
        "sparse": lambda g: g * (rng.random(g.shape) < 0.3),
        "small": lambda g: g * 1e-6,
        "unevenly scaled": lambda g: g * 10 ** rng.uniform(-3, 3, g.shape[1:]),
        "shrinking": lambda g: (g.T * np.geomspace(1, 1e-3, steps)).T,
    }
    for kind, shape in kinds.items():
        noise = random_like(params, rng, steps)
        yield kind, jax.tree.map(lambda g, shape=shape: np.asarray(shape(g), g.dtype), noise)


def _first_mismatch(actual: Tree, expected: Tree, rtol: float, atol: float) -> str | None:
    found = []
    pairs = zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(actual), strict=True)
    for (path, theirs), ours in pairs:
        ours, theirs = (
            np.asarray(x).reshape(len(x), x.size // len(x)) * np.float64(1) for x in (ours, theirs)
        )
        sizes = np.where(np.isfinite(theirs), abs(theirs), 0)
        peak = np.maximum.accumulate(sizes.max(axis=1, keepdims=True, initial=0))
        with np.errstate(invalid="ignore"):
            is_close = abs(ours - theirs) <= atol + rtol * (sizes + _SHARE_OF_PEAK * peak)
        for step, entry in np.argwhere(~is_close)[:1]:
            text = f"step {step}, leaf {jax.tree_util.keystr(path)}, entry {entry}: "
            found.append((step, f"{text}{ours[step, entry]:.7g} against {theirs[step, entry]:.7g}"))
    return min(found)[1] if found else None


def assert_matches(
    transform: optax.GradientTransformation,
    reference: optax.GradientTransformation,
    *,
    steps: int = 200,
    rtol: float = 2e-4,
    atol: float = 0.0,
    params: Sequence[Tree] | None = None,
    seed: int = 0,
) -> None:
    """Assert that two transformations give the same updates, or name the first step and leaf.

    Both see the same parameters and gradients at every step. The gradients are in turn normal,
    drifting, sparse, small, unevenly scaled and shrinking.

    Args:
        transform: The transformation under test.
        reference: The one that is trusted.
        steps: The length of each run. Steps count from 0.
        rtol: The error allowed, relative to the entry plus a tenth of its leaf's peak so far.
        atol: The absolute error allowed on top of that.
        params: Parameter trees to use instead of the generated ones, for instance to suit a mask.
        seed: Seeds the parameters and gradients.

    Examples:
        >>> import optgrad as og
        >>> assert_matches(og.adam(1e-3), optax.adam(1e-3))
    """
    import chex

    rng, both = np.random.default_rng(seed), (transform, reference)
    if params is None:
        zeros = jax.tree.map(np.zeros, list(_SHAPES), is_leaf=lambda x: isinstance(x, tuple))
        params = [random_like(tree, rng) for tree in zeros]

    def both_runs(start: Tree, gradients: Tree, wander: Tree) -> Any:
        def step(states: Any, inputs: Any) -> Any:
            grads, offsets = inputs
            weights = jax.tree.map(lambda w, offset: w + offset / 10, start, offsets)
            results = [update(t, grads, s, weights) for t, s in zip(both, states, strict=True)]
            return [state for _, state in results], [updates for updates, _ in results]

        states = [each.init(start) for each in both]
        return jax.lax.scan(step, states, (gradients, wander), steps)[1]

    run = jax.jit(both_runs)
    for tree in params:
        for kind, gradients in _gradients(tree, steps, rng):
            with jax.default_matmul_precision("highest"):
                actual, expected = run(tree, gradients, random_like(tree, rng, steps))
            chex.assert_trees_all_equal_shapes(actual, expected)
            if mismatch := _first_mismatch(actual, expected, rtol, atol):
                raise AssertionError(f"The updates differ at {mismatch} ({kind} gradients).")
