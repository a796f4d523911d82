"""Read the roles of a stage that carries no labels, because Optax made it.

Such a stage is a pair of closures. The name of its `update` tells which Optax function made it, and
the variables that it closes over hold that function's arguments. Reading these costs microseconds,
needs no parameters, and sees through a warmup or an accumulation whose first updates are all zero.
A trial update would do none of that, and would set off whatever side effects the stage has.

What is not recognized has no role, so a change in Optax can lose a check but not break a chain.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.extend.core import jaxpr_as_fun

from optgrad.compiler import is_concrete
from optgrad.transforms.order import Mark, Marks, Role, in_branches, in_series
from optgrad.transforms.stage import is_stage, labels_of

# Their own rule steps downhill, with no rate stage after it.
_WHOLE_STEPS = (
    "dadapt_adamw",
    "momo",
    "momo_adam",
    "prodigy",
    "scale_by_cocob",
    "scale_by_madgrad",
)
# Their output has much the same size whatever the size of their input.
_NORMALIZERS = (
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_ademamix",
    "scale_by_amsgrad",
    "scale_by_belief",
    "scale_by_factored_rms",
    "scale_by_lion",
    "scale_by_muon",
    "scale_by_novograd",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rss",
    "scale_by_sign",
    "scale_by_stddev",
    "scale_by_yogi",
)
_STEP_SIZES = ("scale_by_backtracking_linesearch", "scale_by_polyak", "scale_by_zoom_linesearch")
_FIXED_ROLES = {
    **dict.fromkeys(_WHOLE_STEPS, Role.RATE),
    **dict.fromkeys(_NORMALIZERS, Role.NORMALIZER),
    **dict.fromkeys(_STEP_SIZES, Role.SCALE),
}
# These apply an inner stage to some leaves, or at some steps. Each has the argument that chooses.
_SELECTORS = {
    "masked": "mask",
    "conditionally_mask": "should_transform_fn",
    "conditionally_transform": "should_transform_fn",
}
# Where a schedule's sign is read. It may be 0 at first, and for long.
_SAMPLE_STEPS = (1, 0, 10, 100, 10_000, 1_000_000)


def maker_of(function: Any) -> str | None:
    """The name of the Optax function that made this one, or None if Optax did not."""
    is_from_optax = str(getattr(function, "__module__", "")).partition(".")[0] == "optax"
    return getattr(function, "__qualname__", "").partition(".")[0] if is_from_optax else None


def marks_of(stage: Any) -> Marks:
    """The roles that a stage plays, be it ours or Optax's. A hand-written one plays none."""
    return _marks(stage.update, stage.init)


def records_rate(stage: Any) -> bool:
    """Whether `learning_rate` finds a rate in the stage's state, be its arguments traced or not."""
    if maker_of(stage.init) == "inject_hyperparams":
        held = _closure(stage.init)
        return "learning_rate" in held.get("numeric_hps", {}) | held.get("sched_hps", {})
    return any(mark.is_ours and mark.role is Role.RATE for mark in marks_of(stage))


def _marks(update: Any, init: Any) -> Marks:
    if labels := labels_of(update):
        return labels.get("roles", ())  # type: ignore[no-any-return]
    try:
        return _read(inspect.unwrap(update), inspect.unwrap(init))
    except Exception:
        # This may be a user's schedule or factory that fails. It will again, where it is used.
        return (Mark(Role.UNKNOWN_SIGN, "a stage that cannot be read", is_ours=False),)


def _closure(function: Any) -> dict[str, Any]:
    """The variables that a function closes over."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A cell is empty if only a branch that was not taken sets it.
        with contextlib.suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def _read(update: Any, init: Any) -> Marks:
    owner = getattr(update, "__self__", None)
    if isinstance(owner, optax.MultiSteps):
        return marks_of(owner.inner_opt)
    maker = maker_of(update)
    if maker is None:
        return ()
    if maker in _FIXED_ROLES:
        return (Mark(_FIXED_ROLES[maker], f"Optax's {maker}", is_ours=False),)
    held = _closure(update)
    match maker:
        case "scale":
            return _scaling(maker, _typical(held["step_size"]))
        case "scale_by_schedule":
            return _scheduled_scaling(held["step_size_fn"])
        case "add_decayed_weights":
            # After a rate, a negative decay is the right one. Optax's `fromage` has it.
            is_penalty = _sign(_typical(held["weight_decay"])) == 1
            return (Mark(Role.PENALTY, f"Optax's {maker}", is_ours=False),) if is_penalty else ()
        case "chain":
            return in_series(map(_marks, held["update_fns"], _closure(init)["init_fns"]))
        case "named_chain":
            return in_series(marks_of(stage) for _, stage in held["transforms"])
        case "partition":
            branches = {label: marks_of(stage) for label, stage in held["transforms"].items()}
            return in_branches(held["param_labels"], branches)
        case "inject_hyperparams":
            return _injected(_closure(init))
        case "sam":
            return marks_of(held["optimizer"])
    inner = [value for value in held.values() if is_stage(value)]
    marks = marks_of(inner[0]) if len(inner) == 1 else ()
    if maker in _SELECTORS:
        return in_branches(held[_SELECTORS[maker]], {True: marks, False: ()})
    return marks


def _sign(value: Any) -> int | None:
    """−1, 0 or 1, or None if the value is traced or has entries of both signs."""
    if value is None:
        return None
    has_positive, has_negative = bool(np.any(value > 0)), bool(np.any(value < 0))
    return None if has_positive and has_negative else has_positive - has_negative


def _typical(hyperparameter: Any) -> Any:
    """A number's value, or one of a schedule's that is not 0. None if it is traced."""
    if not callable(hyperparameter):
        return np.asarray(hyperparameter) if is_concrete(hyperparameter) else None
    # Tracing it apart keeps its operations out of the caller's trace, and finds any callbacks.
    traced = jax.make_jaxpr(lambda step: hyperparameter(step))(np.int32(0))
    if traced.effects or not is_concrete(traced.consts):
        return None
    with jax.ensure_compile_time_eval():
        for step in _SAMPLE_STEPS:
            value = np.asarray(jaxpr_as_fun(traced)(np.int32(step))[0])
            if value.any():
                break
    return value


def _scaling(maker: str, factor: Any) -> Marks:
    """The mark of a stage that multiplies by `factor`, which is None if it is not known."""
    role = {None: Role.UNKNOWN_SIGN, -1: Role.RATE, 0: Role.SCALE, 1: Role.SCALE}[_sign(factor)]
    if maker == "scale" and role is Role.RATE and np.all(factor == -1):
        role = Role.NEGATION
    name = f"optax.{maker}(-rate) (which ends every Optax optimizer)"
    return (Mark(role, name, is_ours=False),)


def _scheduled_scaling(schedule: Callable[[Any], Any]) -> Marks:
    if maker_of(schedule) == "scale_by_learning_rate":
        # This is m·learning_rate(step), and a rate is positive, even one that is traced.
        return _scaling("scale_by_schedule", _closure(schedule)["m"])
    return _scaling("scale_by_schedule", _typical(schedule))


def _injected(held: dict[str, Any]) -> Marks:
    """The marks of the stage that `optax.inject_hyperparams` builds anew at every step."""
    # Optax wraps a plain function of the step in an object that counts the steps.
    schedules = {k: getattr(v, "schedule_fn", v) for k, v in held["sched_hps"].items()}
    numbers = {name: _typical(value) for name, value in (held["numeric_hps"] | schedules).items()}
    if any(value is None for value in numbers.values()):
        return _scaling("inject_hyperparams", None)
    with jax.ensure_compile_time_eval():
        return marks_of(held["inner_factory"](**held["other_hps"], **numbers))
