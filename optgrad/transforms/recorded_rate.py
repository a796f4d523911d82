"""What optimizer states record of the learning rate, and the rate in effect that follows."""

import collections
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optgrad.transforms.hyperparameters import Count
from optgrad.transforms.moments import MomentState, MomentumState


class RateState(NamedTuple):
    """The rate that the last update used, or that the first will use."""

    step: Count
    rate: jax.Array


class FactorState(NamedTuple):
    """The same for a stage that keeps the sign, and so may be a factor on another's rate."""

    step: Count
    rate: jax.Array


class UnrecordedScaleState(NamedTuple):
    """Stands for the empty state of an `optax.scale` that follows a rate, to tell that it does."""


class _Rate(NamedTuple):
    value: Any


class _Factor(NamedTuple):
    """A factor on the rate. If it `may_be_the_rate`, it is that in a chain that has no other."""

    value: Any
    may_be_the_rate: bool = False


class _Unknown(NamedTuple):
    """A factor on the rate whose value the state does not hold."""

    reason: str


class _Other(NamedTuple):
    """A stage that has no part in the rate."""

    state: Any


# One for each stage that an update passes through.
_Entry = _Rate | _Factor | _Unknown | _Other

_INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)
_LINE_SEARCHES = (optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState)
# These hand every leaf to one inner stage, whose state is in the named field.
_WRAPPERS = {
    optax.ApplyIfFiniteState: "inner_state",
    optax.MultiStepsState: "inner_opt_state",
    optax.contrib.SAMState: "opt_state",
    optax.contrib.SplitRealAndImaginaryState: "inner_state",
}
# These scale the step by an estimate of their own, and do not keep the one that they used.
_SELF_TUNING = (
    optax.ScaleByRpropState,
    optax.contrib.COCOBState,
    optax.contrib.DAdaptAdamWState,
    optax.contrib.DoGState,
    optax.contrib.DoWGState,
    optax.contrib.MechanicState,
    optax.contrib.MomoAdamState,
    optax.contrib.MomoState,
    optax.contrib.ProdigyState,
)
# A factor that comes before these still scales the step. One before Adam's division does not.
_KEEP_THE_SCALE = (
    MomentState,
    MomentumState,
    optax.EmaState,
    optax.EmptyState,
    optax.TraceState,
    optax.ZeroNansState,
)
_RECORD_IT = "Write that stage as og.scale_by_learning_rate(factor, flip_sign=False)"


def rate_in_effect(state: Any) -> jax.Array:
    """The product of the rate and of every factor on it, or an error that says what is missing."""
    entries = _entries(state)
    position = _position_of_rate(entries)
    if position is None:
        raise ValueError(
            "This state records no learning rate. Use one of optgrad's optimizers or schedules, or "
            "wrap Optax's in optax.inject_hyperparams."
        )
    for entry in [*entries, *_cancelled(entries[:position])]:
        if isinstance(entry, _Unknown):
            raise ValueError(f"The learning rate in effect cannot be known: {entry.reason}.")
    values = [jnp.asarray(each.value) for each in entries if isinstance(each, _Rate | _Factor)]
    return functools.reduce(operator.mul, values)


def _is_stateless(entry: _Entry) -> bool:
    return isinstance(entry, _Other) and isinstance(entry.state, optax.EmptyState)


def _has_rate(entries: list[_Entry]) -> bool:
    return any(isinstance(entry, _Rate) for entry in entries)


def _position_of_rate(entries: list[_Entry]) -> int | None:
    if _has_rate(entries):
        return [isinstance(entry, _Rate) for entry in entries].index(True)
    for position, entry in enumerate(entries):
        if isinstance(entry, _Factor) and entry.may_be_the_rate:
            return position
    return None


def _cancelled(before_the_rate: list[_Entry]) -> list[_Unknown]:
    """An entry for each stage that may undo a factor before it."""
    has_factor, found = False, []
    for entry in before_the_rate:
        has_factor = has_factor or isinstance(entry, _Factor)
        if has_factor and isinstance(entry, _Other) and type(entry.state) not in _KEEP_THE_SCALE:
            reason = (
                f"a factor comes before the stage with {type(entry.state).__name__}, which may "
                "cancel it. Move the factor after the learning rate"
            )
            found.append(_Unknown(reason))
    return found


def _entries(state: Any) -> list[_Entry]:
    """What the stages behind a state do to the rate, in their order."""
    if isinstance(state, RateState):
        return [_Rate(state.rate)]
    if isinstance(state, FactorState):
        return [_Factor(state.rate, may_be_the_rate=True)]
    if isinstance(state, optax.contrib.ReduceLROnPlateauState):
        return [_Factor(state.scale)]
    if isinstance(state, _LINE_SEARCHES):
        return [_Factor(state.learning_rate)]
    if isinstance(state, optax.ScaleByScheduleState):
        return [_Unknown(f"optax.scale_by_schedule does not record its factor. {_RECORD_IT}")]
    if isinstance(state, UnrecordedScaleState):
        return [_Unknown(f"optax.scale does not record its factor. {_RECORD_IT}")]
    if isinstance(state, _SELF_TUNING):
        reason = f"the stage with {type(state).__name__} tunes its own. Measure the update's norm"
        return [_Factor(1, may_be_the_rate=True), _Unknown(reason)]
    if isinstance(state, _INJECTED):
        return _injected(state)
    if type(state) in _WRAPPERS:
        return _entries(getattr(state, _WRAPPERS[type(state)]))
    if type(state) in (tuple, collections.OrderedDict):
        return _in_series(_children(state))
    return _side_by_side(state)


def _children(state: Any) -> list[Any]:
    children = jax.tree.leaves(state, is_leaf=lambda node: node is not state)
    return [child for child in children if child is not state]


def _in_series(states: list[Any]) -> list[_Entry]:
    entries: list[_Entry] = []
    for state in states:
        inner = _entries(state)
        # A second whole optimizer is there for other leaves, or for another model.
        if _has_rate(entries) and _has_rate(inner) and not _is_one_stage(state):
            continue
        # An Optax optimizer ends in a stateless stage, and a factor after that is not its rate.
        if entries and _is_stateless(entries[-1]) and isinstance(state, FactorState):
            inner = [_Factor(state.rate)]
        entries += inner
    return entries


def _is_one_stage(state: Any) -> bool:
    is_injected = isinstance(state, _INJECTED)
    inner = state.inner_state if is_injected else state
    return isinstance(inner, RateState | optax.EmptyState)


def _side_by_side(state: Any) -> list[_Entry]:
    """The first branch that has a rate stands for all."""
    branches = [_entries(child) for child in _children(state)]
    for entries in branches:
        if _has_rate(entries):
            return entries
    if all(isinstance(entry, _Other) for entries in branches for entry in entries):
        return [_Other(state)]
    reason = (
        f"a factor inside {type(state).__name__} may act on only some leaves or steps. Put it "
        "in one chain with the rate that it scales"
    )
    return [_Unknown(reason)]


def _injected(state: Any) -> list[_Entry]:
    entries, injected = _entries(state.inner_state), state.hyperparams
    is_one_stage = isinstance(state.inner_state, optax.EmptyState)
    if is_one_stage and injected.keys() == {"step_size"}:
        # This is `optax.scale`, whose factor includes the sign.
        return [_Factor(jnp.abs(jnp.asarray(injected["step_size"])), may_be_the_rate=True)]
    # Our stages record the value that they were given, so it must not count again.
    is_recorded = _has_rate(entries) or isinstance(state.inner_state, FactorState)
    if is_recorded or "learning_rate" not in injected:
        return entries
    # Optax applies the rate in a stage with no state, which is nearly always the last such.
    position = max((i for i, entry in enumerate(entries) if _is_stateless(entry)), default=0)
    return [*entries[:position], _Rate(injected["learning_rate"]), *entries[position:]]
