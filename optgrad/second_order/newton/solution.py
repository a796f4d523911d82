"""What `minimize` returns."""

import enum
from typing import Any, NamedTuple

import jax
import numpy as np

from optgrad.transforms.leaves import Tree


class Status(enum.IntEnum):
    """Why `minimize` stopped. Only the first two count as converged.

    Attributes:
        SMALL_GRADIENT: At a minimum, with a gradient within the tolerance.
        NO_CHANGE: At a minimum, where the loss or the parameters have stopped changing.
        STEP_LIMIT: It took `max_steps` steps.
        SADDLE: It stalled at a saddle, a maximum or an inflection.
        STALLED: It stalled on a slope.
        NOT_FINITE: The loss or its gradient is not finite.
        LEVEL: The loss is level, so the test cannot tell a minimum from a plateau.
        UNRESOLVED: The Hessian is not finite, or is too badly conditioned for the test to tell.
    """

    SMALL_GRADIENT = 0
    NO_CHANGE = 1
    STEP_LIMIT = 2
    SADDLE = 3
    STALLED = 4
    NOT_FINITE = 5
    LEVEL = 6
    UNRESOLVED = 7


# In the order of `Status`.
_REASONS = (
    "converged: the gradient is small",
    "converged: the loss or the parameters have stopped changing",
    "not converged: reached the step limit",
    "not converged: stalled at a saddle, maximum or inflection",
    "not converged: stalled away from a minimum; the loss may be unbounded or not smooth",
    "not converged: the loss or its gradient is not finite",
    "not converged: cannot tell, since the loss is level here; it may be a plateau, or have no "
    "finite minimum",
    "not converged: cannot tell, since the Hessian is not finite or is too badly conditioned",
)


class Solution(NamedTuple):
    """Where `minimize` ended.

    Attributes:
        params: The last point at which the loss was finite.
        value: The loss there.
        steps: The number of updates made.
        converged: Whether that point passed the test for a local minimum.
        status: The number of a `Status`, which unlike `reason` can be used under `jit`.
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
        return np.array(_REASONS)[np.asarray(self.status)].tolist()
