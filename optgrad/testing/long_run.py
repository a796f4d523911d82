"""Thousands of updates in one compiled loop, for the faults that a few steps do not show."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.compiler import is_key
from optgrad.testing.trials import random_like, show, update
from optgrad.transforms.leaves import Tree, is_float

# An eager step costs as much as hundreds of compiled ones, so they are taken only around a few
# steps. Nearly every period that people choose divides one of these.
_ROUND_STEPS = (100, 840, 1000, 1024)
# For runs that end before those.
_EARLY_ROUND_STEPS = (10, 16, 60)
# A rule may count from 0 or from 1, and a wrong state shows in the next update.
_WINDOW = 3
_RTOL = 1e-4
# An update that has decayed to nothing is all rounding, on the scale of the largest before it.
_SHARE_OF_PEAK = 0.1


def noisy(params: Tree, steps: int) -> Tree:
    """Standard normal gradients for each step. Every call gives the same ones."""
    return random_like(params, np.random.default_rng(0), steps)


def _constant(params: Tree, steps: int) -> Tree:
    return jax.tree.map(lambda g: np.repeat(g[:1], steps, axis=0), noisy(params, steps))


def _vanishing(params: Tree, steps: int) -> Tree:
    return jax.tree.map(
        lambda g: np.concatenate([g[:1], np.zeros_like(g[1:])]), noisy(params, steps)
    )


# Averages round badly on the second kind, and underflow on the third.
GRADIENTS: dict[str, Callable[[Tree, int], Tree]] = {
    "standard normal gradients": noisy,
    "one gradient, repeated": _constant,
    "one gradient, then zeros": _vanishing,
}


class History(NamedTuple):
    """A run's gradients, its updates and the states that they left, each stacked over steps."""

    gradients: Tree
    updates: Tree
    states: Any

    @property
    def length(self) -> int:
        return len(jax.tree.leaves(self.gradients)[0])


def _on_host(leaf: Any) -> Any:
    return leaf if is_key(leaf) else np.asarray(leaf)


def _at(tree: Tree, step: int) -> Tree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf[step]), tree)


def _first_refresh(states: Any) -> list[int]:
    """The first place, if any, at which a part of the state changes after having stood still."""
    places = []
    for series in filter(is_float, jax.tree.leaves(states)):
        changes = np.any(series[1:] != series[:-1], axis=tuple(range(1, series.ndim)))
        # The change from one entry to the next is made by the update of the later one.
        places += (np.flatnonzero(changes[1:] & ~changes[:-1])[:1] + 2).tolist()
    return sorted(places)[:1]


@dataclasses.dataclass
class LongRun:
    """A transformation, compiled to take many steps at fixed parameters.

    Attributes:
        start: The state to start from. Its types must be those that `update` returns.
        first_step: The number of updates that `start` has behind it.
    """

    transform: Any
    params: Tree
    start: Any
    first_step: int

    def __post_init__(self) -> None:
        def step(state: Any, grads: Tree) -> Any:
            updates, state = update(self.transform, grads, state, self.params)
            return state, (updates, state)

        self._scan = jax.jit(lambda start, gradients: jax.lax.scan(step, start, gradients)[1])

    def history(self, gradients: Tree) -> History:
        return History(gradients, *jax.tree.map(_on_host, self._scan(self.start, gradients)))

    def first_not_finite(self, history: History, initial_state: Any) -> str | None:
        """The step and leaf at which an update or the state first is NaN or infinite."""
        # A state may begin with such a value on purpose, as the best loss so far does.
        placeholders = {
            path
            for path, leaf in jax.tree.leaves_with_path(initial_state)
            if is_float(leaf) and not np.isfinite(leaf).all()
        }
        found = []
        for part, tree in {"updates": history.updates, "state": history.states}.items():
            for path, leaf in jax.tree.leaves_with_path(tree):
                if not is_float(leaf) or (part == "state" and path in placeholders):
                    continue
                for index in np.argwhere(~np.isfinite(leaf))[:1]:
                    step, name = self.first_step + index[0], part + jax.tree_util.keystr(path)
                    found.append((step, f"at step {step}, {name} holds {leaf[tuple(index)]}"))
        return min(found, key=lambda fault: fault[0])[1] if found else None

    def differs_from_eager(self, history: History) -> str | None:
        """A step and leaf at which eager updates, from the compiled run's state, differ from it."""
        agrees_at = -1
        for differs_at in self._windows(history):
            if fault := self._compare_window(history, differs_at):
                # Bisection finds where a lasting fault begins.
                while differs_at - agrees_at > 1:
                    middle = (agrees_at + differs_at) // 2
                    if earlier := self._compare_window(history, middle):
                        differs_at, fault = middle, earlier
                    else:
                        agrees_at = middle
                return fault
            agrees_at = differs_at
        return None

    def _windows(self, history: History) -> list[int]:
        """The places in the history at which a few eager steps start."""
        is_long = self.first_step + history.length > max(_ROUND_STEPS)
        steps = _ROUND_STEPS if is_long else _EARLY_ROUND_STEPS + _ROUND_STEPS
        middles = [step - self.first_step for step in steps] + _first_refresh(history.states)
        last = history.length - _WINDOW
        return sorted({max(min(middle - 1, last), 0) for middle in [*middles, history.length]})

    def _compare_window(self, history: History, start: int) -> str | None:
        state = _at(history.states, start - 1) if start else self.start
        for place in range(start, min(start + _WINDOW, history.length)):
            eager, state = update(self.transform, _at(history.gradients, place), state, self.params)
            compiled = jax.tree.leaves_with_path(history.updates)
            for (path, series), leaf in zip(compiled, jax.tree.leaves(eager), strict=True):
                so_far, expected = series[: place + 1], np.asarray(leaf)
                peak = np.abs(so_far[np.isfinite(so_far)]).max(initial=0)
                atol = _RTOL * _SHARE_OF_PEAK * peak
                if not np.allclose(series[place], expected, _RTOL, atol, equal_nan=True):
                    return (
                        f"at step {self.first_step + place}, updates{jax.tree_util.keystr(path)} "
                        f"is {show(series[place])} against {show(expected)}"
                    )
        return None
