"""Work that is done only every so many steps."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from optgrad.compiler import is_concrete
from optgrad.transforms.combinators import checked_stage
from optgrad.transforms.decorator import stage
from optgrad.transforms.hyperparameters import Hyperparameter, tick, value_at
from optgrad.transforms.leaves import Tree, filled_like, leafwise
from optgrad.transforms.stage import Stage, carried


class Timer(NamedTuple):
    """The number of the next step, and that of the last at which the work was done."""

    step: Any
    last_done: jax.Array

    @classmethod
    def start(cls) -> Self:
        return cls(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def advanced(self, frequency: Hyperparameter) -> tuple[jax.Array, "Timer"]:
        """Whether the work is due at this step, as it is at the first; and the next timer."""
        has_waited = self.step - self.last_done >= value_at(frequency, self.step)
        is_due = (self.step == 0) | has_waited
        return is_due, Timer(tick(self.step), jnp.where(is_due, self.step, self.last_done))


def choose(condition: jax.Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`lax.cond`, but a plain `if` outside `jit`, where that would compile at every call."""
    if is_concrete(condition):
        return if_true() if condition else if_false()
    return jax.lax.cond(condition, if_true, if_false)


class RefreshState(NamedTuple):
    """A timer, and the output and the state that a stage gave when it last ran."""

    timer: Timer
    output: Tree
    inner: optax.OptState


@stage(elementwise=True)
def refresh_every(frequency: Hyperparameter, stage: optax.GradientTransformation) -> Stage:
    """Run a stage at step 0 and then every `frequency` steps. In between, repeat its output.

    The steps in between skip its work, except under a `vmap` over `frequency`.
    """
    inner = checked_stage(stage)

    def init(params: Tree) -> RefreshState:
        return RefreshState(Timer.start(), filled_like(params), inner.init(params))

    def update(
        g: Tree, state: RefreshState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, RefreshState]:
        (is_due, timer), old = state.timer.advanced(frequency), (state.output, state.inner)

        def refreshed() -> Any:
            return jax.tree.map(carried, old, inner.update(g, state.inner, params, **extra_args))

        output, inner_state = choose(is_due, refreshed, lambda: old)
        return leafwise(lambda _, x: x, g, output), RefreshState(timer, output, inner_state)

    return Stage.of(init, update)
