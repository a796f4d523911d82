"""What a sound transformation does. Each check raises if the subject does not."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from optgrad.compiler import is_key
from optgrad.testing.subject import Subject
from optgrad.testing.trials import show, stepped, update
from optgrad.transforms.leaves import Tree

# The squares of these underflow float32, and come near its top.
_TINY, _HUGE = 1e-30, 1e18
# The step of a finite difference in float64, as a share of the value.
_RELATIVE_CHANGE = 1e-6


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _assert_close(actual: list[Tree], expected: list[Tree], what: str, rtol: float = 1e-4) -> None:
    """Compare the updates of two runs, and name the first step and leaf that differ."""
    chex.assert_trees_all_equal_shapes(actual, expected)
    largest = max(np.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(expected))
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for ((step, *path), leaf), other in pairs:
        ours, theirs = np.ravel(leaf), np.ravel(other)
        is_close = np.isclose(ours, theirs, rtol, rtol * largest / 10, equal_nan=True)
        if not is_close.all():
            entry, where = is_close.argmin(), jax.tree_util.keystr(tuple(path))
            raise AssertionError(
                f"{what}: at step {step.idx}, updates{where} has {ours[entry]:.6g} against "
                f"{theirs[entry]:.6g}, an error of {abs(ours[entry] - theirs[entry]):.2g}"
            )


def pure(subject: Subject) -> None:
    """The same call gives the same result, and changes none of its arguments."""
    transform, (params, gradients) = subject.make(), subject.inputs()
    state = transform.init(params)
    for grads in gradients:
        before = jax.tree.map(_snapshot, (grads, state, params))
        first = update(transform, grads, state, params)
        remembered = jax.tree.map(_snapshot, first)
        after = jax.tree.map(_snapshot, (grads, state, params))
        _require(before == after, "update changed its arguments in place")
        second = jax.tree.map(_snapshot, update(transform, grads, state, params))
        _require(remembered == second, "the same call to update gave two results")
        state = first[1]
    used, new = (stepped(each, params, gradients) for each in (transform, subject.make()))
    _assert_close(used, new, "a used transformation differs from a new one", rtol=0)


def _snapshot(leaf: Any) -> bytes:
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf).tobytes()


def jit(subject: Subject) -> None:
    """Jitted updates equal eager ones, at first and at chosen steps of a long run."""
    inputs = subject.inputs()
    _assert_close(
        subject.jitted(*inputs), stepped(subject.make(), *inputs), "jit differs from eager"
    )
    if run := subject.long_run:
        fault = run.differs_from_eager(next(subject.histories(run)))
        _require(not fault, f"jit differs from eager: {fault}")


def traces_once(subject: Subject) -> None:
    """A jitted update is traced once, however many steps it takes."""
    subject.jitted(*subject.inputs())
    _require(
        subject.traces == 1,
        f"update was traced {subject.traces} times: the state that it returns differs in type from "
        "the one that it was given, perhaps by a Python number or a weak type",
    )


def vmap(subject: Subject) -> None:
    """Mapping over each numeric hyperparameter equals a loop over its values."""
    numbers = subject.numbers(int, float)

    def other(value: Any) -> Any:
        if isinstance(value, int):
            return value - 1 if value > 1 else value + 1
        return 0.75 * value or 0.01

    def compare(names: list[str]) -> None:
        base = {name: numbers[name] for name in names}
        rows = [base, *(base | {name: other(base[name])} for name in names)]
        columns = {name: np.array([row[name] for row in rows]) for name in names}
        inputs = subject.inputs(
            f"vmap over {show(columns)} (if it cannot be traced, list it in static=)"
        )
        mapped = jax.jit(jax.vmap(lambda values: stepped(subject.make(**values), *inputs)))(columns)
        for place, row in enumerate(rows):
            actual = jax.tree.map(lambda x, place=place: np.asarray(x)[place], mapped)
            _assert_close(actual, stepped(subject.make(**row), *inputs), "vmap differs from a loop")

    try:
        # One compilation settles the usual case. Only a failure needs each name tried alone.
        if numbers:
            compare(list(numbers))
    except Exception:
        for name in numbers:
            compare([name])
        compare(list(numbers))


def stable_state(subject: Subject) -> None:
    """The state keeps its structure, shapes and dtypes, so that `lax.scan` can carry it."""
    float32, bfloat16, float64 = jnp.float32, jnp.bfloat16, jnp.float64
    for weights, grads in [(float32,) * 2, (bfloat16,) * 2, (float64,) * 2, (bfloat16, float32)]:
        with jax.enable_x64(weights is float64):
            gradient = subject.inputs(dtype=grads)[1][0]
            params, _ = subject.inputs(f"{weights.dtype} params, {grads.dtype} grads", weights)

            def step(params: Tree, gradient: Tree) -> Any:
                transform = subject.make()
                state = jax.tree.map(jnp.asarray, transform.init(params))
                return state, *update(transform, gradient, state, params)

            before, updates, after = jax.eval_shape(step, params, gradient)
        chex.assert_trees_all_equal_shapes(updates, gradient)
        _require(
            jax.tree.structure(before) == jax.tree.structure(after), "the state's structure changes"
        )
        for (path, old), new in zip(
            jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True
        ):
            _require(
                (old.dtype, old.shape) == (new.dtype, new.shape),
                f"state{jax.tree_util.keystr(path)} changes from {old.dtype}{list(old.shape)} to "
                f"{new.dtype}{list(new.shape)}",
            )


def finite(subject: Subject) -> None:
    """Updates are finite on zero, tiny and huge gradients, and on zero parameters.

    Over a long run they stay finite, and so does the state.
    """
    cases = [(0, 1), (_TINY, 1), (_HUGE, 1), (np.array([0, 1]), 1), (1, 0), (0, 0)]
    for scale, weight_scale in cases:
        params, gradients = subject.inputs(scale=scale)
        params = jax.tree.map(lambda w, by=weight_scale: w * by, params)
        subject.note(params, gradients)
        updates = subject.jitted(params, gradients)
        for step, each in enumerate(updates):
            for path, leaf in jax.tree.leaves_with_path(each):
                where = f"at step {step}, updates{jax.tree_util.keystr(path)}"
                _require(np.isfinite(leaf).all(), f"{where} is {show(leaf)}")
    if run := subject.long_run:
        initial_state = run.transform.init(run.params)
        for history in subject.histories(run):
            fault = run.first_not_finite(history, initial_state)
            _require(not fault, f"{fault}")


def differentiable(subject: Subject) -> None:
    """Derivatives by the gradients and hyperparameters are right, and finite at zero gradients."""
    with jax.enable_x64():
        params, gradients = subject.inputs("float64", jnp.float64)

        def summed(inputs: dict[str, Any]) -> Any:
            updates = stepped(subject.make(**inputs["hyperparams"]), params, inputs["grads"])
            return sum(jnp.sum(jnp.sin(leaf + 1)) for leaf in jax.tree.leaves(updates))

        total = jax.jit(jax.value_and_grad(summed))
        point = {"grads": gradients, "hyperparams": subject.numbers(float)}
        leaves, structure = jax.tree_util.tree_flatten_with_path(jax.tree.map(np.asarray, point))
        values = [leaf for _, leaf in leaves]
        slopes = jax.tree.leaves(total(structure.unflatten(values))[1])
        for place, (path, value) in enumerate(leaves):
            change = _RELATIVE_CHANGE * value * np.linspace(1, 2, value.size).reshape(value.shape)
            up, down = (
                float(total(structure.unflatten([*values[:place], moved, *values[place + 1 :]]))[0])
                for moved in (np.asarray(value + change), np.asarray(value - change))
            )
            numeric, automatic = (up - down) / 2, float(np.sum(np.asarray(slopes[place]) * change))
            _require(
                abs(numeric - automatic) <= 1e-3 * abs(numeric) + 1e-13,
                f"a small change in {_input_name(path)} changes the updates by {numeric:.4g}, "
                f"but autodiff predicts {automatic:.4g}",
            )
        for scale in (np.array([0, 1]), 0):
            point["grads"] = subject.inputs("float64", jnp.float64, scale)[1]
            slopes = total(jax.tree.map(np.asarray, point))[1]
            for path, slope in jax.tree.leaves_with_path(slopes):
                problem = f"the derivative by {_input_name(path)} is {show(slope)}"
                _require(np.isfinite(slope).all(), problem)


def _input_name(path: tuple[Any, ...]) -> str:
    """The name of a hyperparameter, or of one step's gradient for one leaf."""
    kind, first, *rest = path
    if kind.key == "hyperparams":
        return str(first.key)
    return f"step {first.idx}'s grads{jax.tree_util.keystr(tuple(rest))}"


def trees(subject: Subject) -> None:
    """Empty and nested trees work, and leaves that are not trainable stay as they are."""
    params, (grads, *_) = subject.inputs()
    no_gradient = np.zeros((), jax.dtypes.float0)
    cases = [
        ({}, {}),
        [
            {"a": [t["b"], (t["w"], {})], "none": None, "empty": jnp.zeros(0)}
            for t in (params, grads)
        ],
        (params | {"count": jnp.int32(5)}, grads | {"count": no_gradient}),
    ]
    for tree, gradient in cases:
        subject.note(tree, [gradient])
        updates = stepped(subject.make(), tree, [gradient] * 2)[-1]
        result = optax.apply_updates(tree, updates)
        chex.assert_trees_all_equal_shapes_and_dtypes(result, tree)
    _require(result["count"] == 5, f"the integer 5 became {result['count']}")


def scale_invariant(subject: Subject) -> None:
    """Multiplying every gradient by one positive number changes no update."""
    expected = subject.jitted(*subject.inputs())
    for scale in (1e3, 0.05):
        actual = subject.jitted(*subject.inputs(f"against the gradients / {scale}", scale=scale))
        _assert_close(actual, expected, "the updates depend on the scale", rtol=1e-3)


def permutation_equivariant(subject: Subject) -> None:
    """Reordering the entries along each axis of every leaf reorders the updates in the same way."""

    def permuted(tree: Tree) -> Tree:
        return jax.tree.map(lambda x: jnp.roll(x, (1,) * x.ndim, tuple(range(x.ndim))), tree)

    inputs = subject.inputs("against these rolled by 1 along every axis")
    expected = permuted(subject.jitted(*inputs))
    _assert_close(subject.jitted(*permuted(inputs)), expected, "the order of entries matters")


def descends(subject: Subject) -> None:
    """Twenty steps lower a convex quadratic whose minimum is away from the origin."""
    transform, (params, (centre, *_)) = (
        subject.make(),
        subject.inputs("loss = Σ(w − grads[0])² / 2"),
    )

    def loss(params: Tree) -> float:
        return float(optax.tree.norm(optax.tree.sub(params, centre), squared=True)) / 2

    start, state = loss(params), transform.init(params)
    for _ in range(20):
        updates, state = update(transform, optax.tree.sub(params, centre), state, params)
        params = optax.apply_updates(params, updates)
    _require(loss(params) < start, f"the loss went from {start:.6g} to {loss(params):.6g}")


def _by_name(*checks: Callable[[Subject], None]) -> dict[str, Callable[[Subject], None]]:
    return {check.__name__: check for check in checks}


ALWAYS = _by_name(pure, jit, traces_once, vmap, stable_state, finite, differentiable, trees)
ON_REQUEST = _by_name(scale_invariant, permutation_equivariant, descends)
