"""What a hyperparameter may be, which values make sense, and its value at a step."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optgrad.compiler import is_concrete

Number: TypeAlias = float | jax.Array
Hyperparameter: TypeAlias = Number | Callable[[Any], Any]
Count: TypeAlias = jax.Array | None

P = ParamSpec("P")
T = TypeVar("T")

MAX_STEPS = 2**31 - 1


class Range(NamedTuple):
    """The values that an argument may take."""

    text: str
    holds: Callable[[Any], Any]
    schedulable: bool = True

    @classmethod
    def between(cls, low: float, high: float) -> "Range":
        """From `low` to `high`, both included."""
        return cls(f"in [{low}, {high}]", lambda x: (x >= low) & (x <= high))


_DECAY = Range("in [0, 1)", lambda x: (x >= 0) & (x < 1))
_SIZE = Range("finite and at least 0", lambda x: (x >= 0) & (x < math.inf))
_LEVEL = _SIZE._replace(schedulable=False)
_POSITIVE = Range("finite and above 0", lambda x: (x > 0) & (x < math.inf), False)
_STEPS = Range(
    f"from 0 to {MAX_STEPS:,}, the limit of the step counter",
    lambda x: (x >= 0) & (x <= MAX_STEPS),
    False,
)
_PERIOD = Range(
    f"above 0 and at most {MAX_STEPS:,}, the limit of the step counter",
    lambda x: (x > 0) & (x <= MAX_STEPS),
    False,
)
_FREQUENCY = Range(
    f"a number of steps from 1 to {MAX_STEPS:,}", lambda x: (x >= 1) & (x <= MAX_STEPS)
)

_LEVELS = ("value", "init", "end", "peak")

# An argument's name means the same thing throughout the library, and so has one range.
RANGES: dict[str, Range] = {
    **dict.fromkeys(("decay", "momentum", "b1", "b2", "b3", "beta", "adam_b1", "adam_b2"), _DECAY),
    "shampoo_beta": _DECAY,
    **dict.fromkeys(
        ("learning_rate", "weight_decay", "eps", "eps_root", "strength", "damping"), _SIZE
    ),
    **dict.fromkeys(("adam_learning_rate", "adam_weight_decay", "adam_eps_root"), _SIZE),
    **dict.fromkeys(("trust_coefficient", "min_norm", "consistent_rms", "step_size"), _SIZE),
    **dict.fromkeys(
        ("rate", "tolerance", "initial_scale", "initial_accumulator_value", *_LEVELS), _LEVEL
    ),
    **dict.fromkeys(("rho", "exponent", "matrix_eps", "weight_lr_power"), _SIZE),
    **dict.fromkeys(("frequency", "precondition_frequency"), _FREQUENCY),
    **dict.fromkeys(("decay_steps", "boundaries"), _STEPS),
    "max_precond_dim": _LEVEL,
    **dict.fromkeys(("factor", "batch_size", "base_batch_size"), _POSITIVE),
    **dict.fromkeys(("every", "steps_per_epoch"), _PERIOD),
    **dict.fromkeys(("total_steps", "warmup_steps", "milestones", "ns_steps", "max_steps"), _STEPS),
}


def check_range(name: str, value: Any, allowed: Range) -> None:
    """Refuse a value, or a schedule's level, that is out of range. A traced one passes."""
    if callable(value) and allowed.schedulable:
        # Our schedules move between their levels, so the levels must be in range too.
        for key, level in getattr(value, "arguments", {}).items():
            if key in _LEVELS or key == "schedule":
                check_range(f"{name}'s {key}", level, allowed)
            elif key == "schedules":
                for part in level:
                    check_range(f"{name}'s part", part, allowed)
    elif callable(value) or is_concrete(value):
        values = np.asarray(None if callable(value) else value)
        if not jnp.issubdtype(values.dtype, jnp.number) and not isinstance(value, int):
            kinds = "a number or a schedule" if allowed.schedulable else "a number"
            raise TypeError(f"{name} must be {kinds}, but is {value!r}.")
        wrong = values[~np.asarray(allowed.holds(values.astype(float)))]
        if wrong.size:
            raise ValueError(f"{name}={wrong[0]} is out of range: it must be {allowed.text}.")


def checked(
    factory: Callable[P, T], ranges: Mapping[str, Range | None] | None = None
) -> Callable[P, T]:
    """Make `factory` refuse arguments that are outside their `ranges`, or else their `RANGES`.

    Traced values pass unchecked. A sweep checks its grid beforehand, with the real values.
    """
    parameters, own = inspect.signature(factory).parameters, ranges or {}
    if unknown := own.keys() - parameters.keys():
        raise TypeError(f"ranges names {min(unknown)!r}, which {factory.__name__} does not take.")
    allowed = {name: own.get(name, RANGES.get(name)) for name in parameters}
    is_ours = factory.__module__.startswith("optgrad.")

    @functools.wraps(factory)
    def checking(*args: P.args, **kwargs: P.kwargs) -> T:
        for name, value in (*zip(parameters, args, strict=False), *kwargs.items()):
            if (limits := allowed.get(name)) is None or value is parameters[name].default:
                continue
            try:
                check_range(name, value, limits)
            except (TypeError, ValueError) as error:
                if not is_ours and name not in own:
                    error.add_note(
                        f"That is the range of {name} in optgrad's own stages. If it means "
                        f"something else here, give og.stage ranges={{{name!r}: None}}."
                    )
                raise
        return factory(*args, **kwargs)

    return checking


def start_count(*hyperparameters: Hyperparameter) -> Count:
    """A step counter if one of the hyperparameters is a schedule, and otherwise no state.

    Keep it in a stage's state, read each hyperparameter with `value_at`, and `tick` it.
    """
    return jnp.zeros((), jnp.int32) if any(map(callable, hyperparameters)) else None


def tick(count: Count) -> Count:
    """The counter after one more update."""
    return None if count is None else optax.safe_increment(count)


def value_at(hyperparameter: Hyperparameter, count: Count) -> Number:
    """The value for the update numbered `count`, from 0, in at least single precision."""
    value = hyperparameter(count) if callable(hyperparameter) else hyperparameter
    if not isinstance(value, jax.Array) and np.ndim(value) == 0:
        return float(value)
    value = jnp.asarray(value)
    if value.weak_type and jnp.issubdtype(value.dtype, jnp.integer):
        # It stands for a Python int, which would have become a Python float.
        return value * 1.0
    is_precise = jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize >= 4
    return value if is_precise else value.astype(jnp.float32)


def complement(decay: Number) -> Number:
    """1 − decay, kept above 0 where rounding has turned a decay just below 1 into 1."""
    if isinstance(decay, jax.Array):
        return jnp.maximum(1 - decay, float(jnp.finfo(decay.dtype).epsneg) / 2)
    return 1 - decay
