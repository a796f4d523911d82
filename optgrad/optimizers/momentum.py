"""Gradient descent, with and without momentum."""

from typing import Any

from optgrad.transforms.combinators import chain
from optgrad.transforms.hyperparameters import Hyperparameter, checked
from optgrad.transforms.moments import scale_by_momentum
from optgrad.transforms.rate import scale_by_learning_rate
from optgrad.transforms.stage import Stage


def heavy_ball(momentum: Hyperparameter | None, nesterov: bool, dtype: Any = None) -> list[Stage]:
    """The stage m = momentum·m + g, or no stage if `momentum` is None."""
    if momentum is None:
        return []
    return [scale_by_momentum(momentum, average=False, nesterov=nesterov, dtype=dtype)]


@checked
def sgd(
    learning_rate: Hyperparameter,
    momentum: Hyperparameter | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> Stage:
    """Gradient descent, with optional momentum.

        m = momentum·m + g
        w = w − learning_rate·m

    Nesterov's form steps along g + momentum·m. Sutskever et al. (2013), "On the importance of
    initialization and momentum in deep learning".

    Args:
        learning_rate: The rate, or a schedule.
        momentum: The decay of m. Without it, the step is along g.
        nesterov: Whether to use Nesterov's form.
        accumulator_dtype: How m is stored. By default like the parameters, but at least float32.

    Examples:
        >>> optimizer = sgd(0.1, momentum=0.9)
        >>> update, _ = optimizer.update(4.0, optimizer.init(2.0), 2.0)
        >>> print(f"{update:.3f}")
        -0.400
    """
    return chain(
        *heavy_ball(momentum, nesterov, accumulator_dtype),
        scale_by_learning_rate(learning_rate),
    )
