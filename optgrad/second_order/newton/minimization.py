"""Run one optimizer until it stops, and say truthfully where it ended."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optgrad.second_order.hessian.derivatives import at_full_precision, best_mode, hessian_product
from optgrad.second_order.hessian.flat import Flat
from optgrad.second_order.hessian.matrix import OfLeaves, of_leaves
from optgrad.second_order.newton.solution import Solution, Status
from optgrad.second_order.newton.stages import newton
from optgrad.second_order.newton.verdict.local_model import Hessian
from optgrad.second_order.newton.verdict.neighbours import Point
from optgrad.second_order.newton.verdict.optimality import History, Verdict, judge, precision_for
from optgrad.transforms import driving
from optgrad.transforms.hyperparameters import checked
from optgrad.transforms.leaves import Tree, float_leaves
from optgrad.transforms.promotion import StateTypes
from optgrad.transforms.stage import is_stage

# Up to this size the test for a minimum forms the Hessian, whatever the optimizer.
_DENSE = 1024
# An optimizer whose state still changes gets this many steps to move the parameters again.
_PATIENCE = 200
# Each deferral of a verdict costs one more Hessian.
_MAX_DEFERRALS = 2


class _Progress(NamedTuple):
    """The state of a run.

    Attributes:
        travel: The farthest that each real variable has been from its start.
        idle: The number of steps since the parameters last moved.
        has_settled: Whether the last step was small enough for the point to be worth testing.
    """

    leaves: list[jax.Array]
    value: jax.Array
    grads: list[jax.Array]
    state: Any
    path: Any
    travel: jax.Array
    steps: jax.Array
    idle: jax.Array
    has_settled: jax.Array
    is_finite: jax.Array


class _Round(NamedTuple):
    """A run after a test for a minimum.

    Attributes:
        next_test: The first step at which to test again.
        next_point: Where to test at once, if the verdict is deferred.
        deferrals: How many verdicts in a row had been deferred before this one.
    """

    progress: _Progress
    verdict: jax.Array
    next_test: jax.Array
    next_point: Point
    deferrals: jax.Array


def _as_real(leaves: list[jax.Array]) -> Flat:
    return Flat.of([(x.real, x.imag) if jnp.iscomplexobj(x) else x for x in leaves])


def _as_given(parts: list[Any]) -> list[jax.Array]:
    return [lax.complex(*x) if isinstance(x, tuple) else x for x in parts]


def _vector(leaves: list[jax.Array]) -> jax.Array:
    return _as_real(leaves).point


def _is_same(old: Tree, new: Tree) -> jax.Array:
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    return jnp.asarray([jnp.all(a == b) for a, b in pairs], bool).all()


def _can_go_on(progress: _Progress, max_steps: int) -> jax.Array:
    return progress.is_finite & (progress.steps < max_steps) & (progress.idle < _PATIENCE)


def _point(progress: _Progress, flat: Flat) -> Point:
    # The loss sees each leaf in the type that it was given in, which may have only 16 bits.
    given = jax.tree.leaves(float_leaves(flat.params))
    epsilons = [float(jnp.finfo(jnp.result_type(leaf)).eps) for leaf in given]
    spacing = _vector([eps * leaf for eps, leaf in zip(epsilons, progress.leaves, strict=True)])
    position = _vector(progress.leaves)
    value = progress.value.astype(position.dtype)
    return Point(position, value, _vector(progress.grads), abs(spacing))


def _hessian(loss: OfLeaves, real: Flat, is_dense: bool) -> Hessian:
    of_vector, position = real.on_vector(loss), real.point
    mode = best_mode(of_vector, position)
    if is_dense:
        matrix = of_leaves(loss, real, mode, symmetrize=True)
        return Hessian.from_matrix(matrix, lambda point: hessian_product(of_vector, point, mode))
    return Hessian.from_products(hessian_product(of_vector, position, mode), position)


def _status(end: _Progress, verdict: jax.Array, is_gradient_small: jax.Array) -> jax.Array:
    """The first status that applies."""
    statuses = [
        (~end.is_finite, Status.NOT_FINITE),
        ((verdict == Verdict.MINIMUM) & is_gradient_small, Status.SMALL_GRADIENT),
        (verdict == Verdict.MINIMUM, Status.NO_CHANGE),
        (verdict == Verdict.LEVEL, Status.LEVEL),
        (verdict == Verdict.UNRESOLVED, Status.UNRESOLVED),
        (end.idle < _PATIENCE, Status.STEP_LIMIT),
        (verdict == Verdict.SADDLE, Status.SADDLE),
    ]
    holds, numbers = zip(*statuses, strict=True)
    return jnp.select(holds, list(map(int, numbers)), int(Status.STALLED))


def _run(
    loss: OfLeaves, flat: Flat, optimizer: Any, max_steps: int, tolerance: Any, return_path: bool
) -> Solution:
    real, tree = _as_real(flat.leaves), flat.structure.unflatten
    origin = real.point
    eps, precision = float(jnp.finfo(flat.dtype).eps), precision_for(tolerance, origin)
    is_dense = flat.size <= _DENSE or getattr(optimizer, "name", None) == "newton"
    types = StateTypes("The optimizer's state")

    def evaluate(leaves: list[jax.Array]) -> tuple[jax.Array, list[jax.Array], jax.Array]:
        value, grads = jax.value_and_grad(loss)(leaves)
        is_finite = jnp.isfinite(value) & jnp.isfinite(_vector(leaves)).all()
        return value, driving.descent_gradient(grads), is_finite

    def of_params(params: Tree) -> jax.Array:
        return loss(jax.tree.leaves(params))

    def real_loss(parts: list[jax.Array]) -> jax.Array:
        return loss(_as_given(real.tree(parts)))

    def is_small(grads: list[jax.Array]) -> jax.Array:
        return (abs(_vector(grads)) <= tolerance).all()

    def step(last: _Progress) -> _Progress:
        updates, state = driving.update(
            optimizer, tree(last.grads), last.state, tree(last.leaves), last.value, of_params
        )
        state = types.structure.unflatten(types.following(state))
        leaves = optax.apply_updates(last.leaves, jax.tree.leaves(updates))
        value, grads, is_finite = evaluate(leaves)
        kept = last.leaves, last.value, last.grads
        leaves, value, grads = optax.tree.where(is_finite, (leaves, value, grads), kept)
        position, steps = _vector(leaves), last.steps + is_finite
        moves = abs(position - _vector(last.leaves))
        has_settled = abs(value - last.value) <= jnp.maximum(tolerance, 4 * eps) * abs(value)
        has_settled |= (moves <= precision * last.travel).all() | is_small(grads)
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
            jnp.maximum(last.travel, abs(position - origin)),
            steps,
            jnp.where(moves.any(), 0, idle),
            has_settled,
            is_finite & jnp.isfinite(_vector(grads)).all(),
        )

    def run_then_judge(last: _Round) -> _Round:
        is_deferred = last.verdict == Verdict.DEFERRED

        def goes_on(progress: _Progress) -> jax.Array:
            is_due = progress.has_settled & (progress.steps >= last.next_test)
            return _can_go_on(progress, max_steps) & ~is_due & ~is_deferred

        progress = lax.while_loop(goes_on, step, last.progress)
        point = optax.tree.where(is_deferred, last.next_point, _point(progress, flat))
        deferrals = jnp.where(is_deferred, last.deferrals + 1, 0)
        fall = jnp.maximum(first_value - progress.value, 0).astype(real.dtype)
        verdict, next_point = judge(
            real.on_vector(real_loss),
            point,
            _hessian(real_loss, real._replace(leaves=real.unravel(point.position)), is_dense),
            History(progress.travel, fall, is_over=~_can_go_on(progress, max_steps)),
            tolerance,
            may_defer=deferrals < _MAX_DEFERRALS,
        )
        # The test costs a Hessian, so after a failure it waits longer each time.
        next_test = progress.steps + 1 + progress.steps // 8
        return _Round(progress, verdict, next_test, next_point, deferrals)

    def needs_round(last: _Round) -> jax.Array:
        is_undecided = (last.next_test == 0) | (last.verdict == Verdict.DEFERRED)
        is_minimum = last.verdict == Verdict.MINIMUM
        return is_undecided | (~is_minimum & _can_go_on(last.progress, max_steps))

    first_value, grads, is_finite = evaluate(flat.leaves)
    path = (
        [jnp.repeat(x[None], max_steps + 1, axis=0) for x in flat.leaves] if return_path else None
    )
    first_state = types.first(driving.start(optimizer, tree(flat.leaves)))
    zero, state = jnp.int32(0), types.structure.unflatten(first_state)
    start = _Progress(
        flat.leaves,
        first_value,
        grads,
        state,
        path,
        travel=jnp.zeros_like(origin),
        steps=zero,
        idle=zero,
        has_settled=is_small(grads),
        is_finite=is_finite,
    )
    untested = _Round(start, zero, zero, _point(start, flat), zero)
    end, verdict, *_ = lax.while_loop(needs_round, run_then_judge, untested)
    converged = (verdict == Verdict.MINIMUM) & end.is_finite
    status = _status(end, verdict, is_small(end.grads))
    if return_path:
        held = jnp.minimum(jnp.arange(max_steps + 1), end.steps)
        path = jax.vmap(flat.tree)([rows[held] for rows in end.path])
    return Solution(flat.tree(end.leaves), end.value, end.steps, converged, status, path)


def _check_optimizer(optimizer: Any) -> None:
    """Refuse anything that is not an optimizer, with a guess at what was meant."""
    if is_stage(optimizer) and not isinstance(optimizer, type):
        return
    if callable(optimizer):
        function = optimizer.func if isinstance(optimizer, functools.partial) else optimizer
        name = getattr(function, "__name__", type(function).__name__)
        raise TypeError(
            f"optimizer is the function {name}, and not an optimizer. If it makes one, call it: "
            f"minimize(fn, params, {name}(...)), with a learning rate if it takes one. If it is a "
            "schedule, give it to an optimizer as the learning rate."
        )
    raise TypeError(
        "optimizer must be an Optax transformation, such as og.adam(0.01), but has the type "
        f"{type(optimizer).__name__}. Further arguments of the loss go in args=(...)."
    )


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
    minimum. If it is not one, as at a saddle or on a plateau, the optimizer carries on. Where the
    test cannot tell, `converged` is false and `reason` says so.

    Args:
        fn: Returns a real scalar.
        params: Where to start. Integer leaves are left alone.
        optimizer: Any Optax transformation. By default `newton()`.
        max_steps: The most updates to make.
        tolerance: The largest gradient entry, or relative change in the loss, that counts as
            small. It is also the relative error that the test allows, in the loss or else in the
            parameters. By default, it goes as far as rounding allows.
        return_path: Whether to keep every point on the way.

    Examples:
        >>> solution = minimize(lambda x: x - jnp.log(x), 10.0)
        >>> round(float(solution.params), 4), bool(solution.converged)
        (1.0, True)
    """
    flat, optimizer = Flat.of(params), newton() if optimizer is None else optimizer
    _check_optimizer(optimizer)
    if not flat.size:
        raise ValueError("params has no floating-point values to change. Write 1.0 for 1.")
    loss, tolerance = flat.function(fn, *args), 0.0 if tolerance is None else tolerance
    solution: Solution = at_full_precision(
        lambda: _run(loss, flat, optimizer, max_steps, tolerance, return_path)
    )
    return solution
