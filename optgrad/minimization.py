"""Run one optimizer until it stops, and say truthfully where it ended."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optgrad import jaxprs
from optgrad.second_order.flat import Flat
from optgrad.second_order.newton import newton
from optgrad.second_order.optimality import Verdict, judge
from optgrad.transforms.hyperparameters import checked
from optgrad.transforms.leaves import Tree

REASONS = (
    "converged: the gradient is small",
    "converged: the loss or the parameters have stopped changing",
    "not converged: reached the step limit",
    "not converged: stalled at a saddle, maximum or inflection",
    "not converged: stalled away from a minimum; the loss may be unbounded or not smooth",
    "not converged: the loss or its gradient is not finite",
)
_GRADIENT, _LOSS, _STEP_LIMIT, _SADDLE, _STALLED, _NOT_FINITE = range(len(REASONS))
# Up to this size the test for a minimum forms the Hessian, whatever the optimizer.
_DENSE = 1024
# An optimizer whose state still changes gets this many steps to move the parameters again.
_PATIENCE = 200


class Solution(NamedTuple):
    """Where `minimize` ended.

    Attributes:
        params: The last point at which the loss was finite.
        value: The loss there.
        steps: The number of updates made.
        converged: Whether that point passed the test for a local minimum.
        status: A number for `reason`, which can be used under `jit`.
        path: If asked for, the parameters after 0, 1, …, `max_steps` updates, stacked. The rows
            after `steps` repeat the last.
    """

    params: Tree
    value: jax.Array
    steps: jax.Array
    converged: jax.Array
    status: jax.Array
    path: Tree = None

    @property
    def reason(self) -> Any:
        """Why it stopped, in words. Under `vmap`, a list."""
        return np.array(REASONS)[np.asarray(self.status)].tolist()


class _Progress(NamedTuple):
    leaves: list[jax.Array]
    value: jax.Array
    grads: list[jax.Array]
    state: Any
    path: Any
    peak: jax.Array
    steps: jax.Array
    idle: jax.Array
    has_settled: jax.Array
    is_finite: jax.Array


def _as_real(leaves: list[jax.Array]) -> Flat:
    return Flat.of([(x.real, x.imag) if jnp.iscomplexobj(x) else x for x in leaves])


def _as_given(parts: list[Any]) -> list[jax.Array]:
    return [lax.complex(*x) if isinstance(x, tuple) else x for x in parts]


def _vector(leaves: list[jax.Array]) -> jax.Array:
    flat = _as_real(leaves)
    return flat.ravel(flat.leaves)


def _is_same(old: Tree, new: Tree) -> jax.Array:
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    return jnp.asarray([jnp.all(a == b) for a, b in pairs], bool).all()


def _sizes(progress: _Progress) -> jax.Array:
    """Each variable's size. One that heads for 0 is measured by where it has been, up to 1."""
    return abs(_vector(progress.leaves)) + jnp.minimum(progress.peak, 1)


def _run(
    loss: Callable[[list[jax.Array]], jax.Array],
    flat: Flat,
    optimizer: Any,
    max_steps: int,
    tolerance: Any,
    return_path: bool,
) -> Solution:
    eps = float(jnp.finfo(flat.dtype).eps)
    precision = eps ** (2 / 3) if tolerance is None else tolerance
    tolerance = 0 if tolerance is None else tolerance
    is_dense = flat.size <= _DENSE or getattr(optimizer, "name", None) == "newton"
    optimizer, tree = optax.with_extra_args_support(optimizer), flat.structure.unflatten

    def evaluate(leaves: list[jax.Array]) -> tuple[jax.Array, list[jax.Array], jax.Array]:
        value, grads = jax.value_and_grad(loss)(leaves)
        is_finite = jnp.isfinite(value) & jnp.isfinite(_vector(leaves)).all()
        # For complex parameters JAX's gradient is the conjugate of the direction of ascent.
        return value, [jnp.conj(each) for each in grads], is_finite

    def step(last: _Progress) -> _Progress:
        updates, state = optimizer.update(
            tree(last.grads),
            last.state,
            tree(last.leaves),
            value=last.value,
            grad=tree(last.grads),
            value_fn=lambda params: loss(jax.tree.leaves(params)),
        )
        leaves = optax.apply_updates(last.leaves, jax.tree.leaves(updates))
        value, grads, is_finite = evaluate(leaves)
        leaves, value, grads = optax.tree.where(is_finite, (leaves, value, grads), last[:3])
        moves, steps = abs(_vector(leaves) - _vector(last.leaves)), last.steps + is_finite
        has_settled = abs(value - last.value) <= jnp.maximum(tolerance, 4 * eps) * abs(value)
        has_settled |= (moves <= precision * _sizes(last)).all() | is_level(grads)
        # Newton's last step takes the gradient straight down to its rounding.
        has_settled |= abs(_vector(grads)).max() <= eps**0.5 * abs(_vector(last.grads)).max()
        idle = jnp.where(_is_same(last.state, state), _PATIENCE, last.idle + 1)
        return _Progress(
            leaves,
            value,
            grads,
            state,
            last.path
            and [rows.at[steps].set(x) for rows, x in zip(last.path, leaves, strict=True)],
            jnp.maximum(last.peak, abs(_vector(leaves))),
            steps,
            jnp.where(moves.any(), 0, idle),
            has_settled,
            is_finite & jnp.isfinite(_vector(grads)).all(),
        )

    def is_level(grads: list[jax.Array]) -> jax.Array:
        return (abs(_vector(grads)) <= tolerance).all()

    def can_go_on(progress: _Progress) -> jax.Array:
        return progress.is_finite & (progress.steps < max_steps) & (progress.idle < _PATIENCE)

    def run_then_judge(carry: tuple[_Progress, Verdict, jax.Array]) -> Any:
        progress, _, due = carry
        progress = lax.while_loop(
            lambda p: can_go_on(p) & ~(p.has_settled & (p.steps >= due)), step, progress
        )
        real = _as_real(progress.leaves)
        gain = tolerance * jnp.clip(first_value - progress.value, 0, abs(progress.value))
        verdict = judge(
            lambda leaves: loss(_as_given(real.tree(leaves))),
            real,
            _sizes(progress),
            gain,
            precision,
            is_dense,
        )
        # The test costs a Hessian, so after a failure it waits longer each time.
        return progress, verdict, progress.steps + 1 + progress.steps // 8

    first_value, grads, is_finite = evaluate(flat.leaves)
    path = (
        [jnp.repeat(x[None], max_steps + 1, axis=0) for x in flat.leaves] if return_path else None
    )
    zero, no = jnp.int32(0), jnp.asarray(False)
    state, peak = optimizer.init(tree(flat.leaves)), abs(_vector(flat.leaves))
    start = _Progress(
        flat.leaves, first_value, grads, state, path, peak, zero, zero, is_level(grads), is_finite
    )
    end, verdict, _ = lax.while_loop(
        lambda carry: ~carry[1].is_minimum & (can_go_on(carry[0]) | (carry[2] == 0)),
        run_then_judge,
        (start, Verdict(no, no), zero),
    )
    converged = verdict.is_minimum & end.is_finite
    status = jnp.select(
        [
            ~end.is_finite,
            converged & is_level(end.grads),
            converged,
            end.idle < _PATIENCE,
            verdict.is_saddle,
        ],
        [_NOT_FINITE, _GRADIENT, _LOSS, _STEP_LIMIT, _SADDLE],
        _STALLED,
    )
    if return_path:
        held = jnp.minimum(jnp.arange(max_steps + 1), end.steps)
        path = jax.vmap(flat.tree)([rows[held] for rows in end.path])
    return Solution(flat.tree(end.leaves), end.value, end.steps, converged, status, path)


@checked
def minimize(
    fn: Callable[..., Any],
    params: Tree,
    optimizer: optax.GradientTransformation | None = None,
    *,
    max_steps: int = 1000,
    tolerance: float | None = None,
    args: tuple[Any, ...] = (),
    return_path: bool = False,
) -> Solution:
    """Minimize `fn(params, *args)`. It works under `jit` and `vmap`.

    When the gradient or the change in the loss gets small, the point is tested for being a
    minimum. If it is not one, as at a saddle or on a plateau, the optimizer carries on.

    Args:
        fn: Returns a real scalar.
        params: Where to start. Integer leaves are left alone.
        optimizer: Any Optax transformation. By default `newton()`.
        max_steps: The most updates to make.
        tolerance: The largest gradient entry, or relative change in the loss, that counts as
            small. It is also the relative error that the test allows, in the loss or else in the
            parameters. By default, it goes as far as rounding allows.
        return_path: Whether to keep every point on the way.

    >>> solution = minimize(lambda x: x - jnp.log(x), 10.0)
    >>> round(float(solution.params), 4), bool(solution.converged)
    (1.0, True)
    """
    flat, optimizer = Flat.of(params), newton() if optimizer is None else optimizer
    if not flat.size:
        raise ValueError("params has no floating-point values to change. Write 1.0 for 1.")
    loss = flat.function(fn, *args)
    return jaxprs.compiled(lambda: _run(loss, flat, optimizer, max_steps, tolerance, return_path))  # type: ignore[no-any-return]
