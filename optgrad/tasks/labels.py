"""Find integer labels that are none of a model's classes.

JAX does not check indices: a label of -1 picks the last class, and one past the end gives NaN.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optgrad.compiler import is_concrete
from optgrad.transforms.leaves import Tree

# The label that PyTorch and Hugging Face give to padding.
PADDING = -100
# A generator is sampled until it has given this many labels or batches. More would find rarer
# strays, and slow the start of every sweep.
_SAMPLED_LABELS, _SAMPLED_BATCHES = 1024, 32


def is_labels(targets: Any) -> bool:
    """Whether the targets are one array of integers or booleans."""
    return hasattr(targets, "dtype") and not jnp.issubdtype(targets.dtype, jnp.inexact)


def count_classes(outputs: Any, targets: Any) -> int | None:
    """The number of classes, if the outputs hold a score for each and the targets are labels."""
    if not (is_labels(targets) and hasattr(outputs, "shape")):
        return None
    has_class_axis = outputs.shape[:-1] == targets.shape and outputs.shape[-1] >= 2
    return int(outputs.shape[-1]) if has_class_axis else None


class Stray(NamedTuple):
    """A label that is none of the classes, and the split that holds it."""

    label: int
    split: str
    classes: int

    def __str__(self) -> str:
        return (
            f"{self.split} has the label {self.label}, but the model scores {self.classes} "
            f"classes, which are numbered 0 to {self.classes - 1}."
        )


def _sampled(generate: Callable[[jax.Array], Tree]) -> NDArray[Any] | None:
    """Labels from a generator's batches, unless it depends on a traced axis."""
    traced = jax.make_jaxpr(lambda: generate(jax.random.key(0)))()
    if not is_concrete(traced.consts):
        return None
    batches: list[NDArray[Any]] = []
    # This is called while a sweep traces the loss, and must compute for real.
    with jax.core.eval_context():
        while len(batches) < _SAMPLED_BATCHES and sum(map(len, batches)) < _SAMPLED_LABELS:
            _, labels = generate(jax.random.key(len(batches)))
            batches.append(np.ravel(np.asarray(labels)))
    return np.concatenate(batches)


def _known_labels(data: Tree) -> NDArray[Any] | None:
    if callable(data):
        return _sampled(data)
    _, labels = data
    return np.asarray(labels) if is_concrete(labels) else None


@dataclasses.dataclass
class Labels:
    """The labels of a task's splits. They are read once, when first needed."""

    splits: Mapping[str, Tree]

    @functools.cached_property
    def _extremes(self) -> dict[str, list[int]]:
        """Each split's lowest and highest label. Padding is listed too, so that it hides none."""
        extremes = {}
        for split, data in self.splits.items():
            labels = _known_labels(data)
            if labels is not None:
                real = labels[labels != PADDING] if labels.min() < 0 else labels
                extremes[split] = [int(real.min()), int(real.max())] if real.size else []
                if real.size < labels.size:
                    extremes[split].append(PADDING)
        return extremes

    def strays(self, classes: int) -> list[Stray]:
        """The extreme labels that lie outside 0 to `classes` - 1."""
        return [
            Stray(label, split, classes)
            for split, extremes in self._extremes.items()
            for label in extremes
            if not 0 <= label < classes
        ]


def is_mishandled(
    stray: Stray, loss: Callable[[Any, Any], Any], outputs: Any, targets: Any
) -> bool:
    """Whether a user's loss indexes with a stray label, as a trial on made-up scores shows.

    It does if the label makes the loss NaN, or counts as the class that it wraps around to.
    """
    examples = 2
    # Between 0 and 1, the scores serve as logits or as probabilities.
    scores = np.random.default_rng(0).uniform(0.1, 0.9, (examples, *outputs.shape[1:]))

    def loss_with(label: int) -> float:
        # Ones are valid in every numbering. Some stay, so that a masked mean has a denominator.
        labels = np.ones(scores.shape[:-1], targets.dtype)
        labels.flat[1::2] = label
        with jax.core.eval_context():
            return float(jnp.mean(loss(jnp.asarray(scores, outputs.dtype), jnp.asarray(labels))))

    wrapped, neighbour = stray.label % stray.classes, (stray.label + 1) % stray.classes
    try:
        value = loss_with(stray.label)
        if np.isnan(value):
            return bool(np.isfinite(loss_with(wrapped)))
        return stray.label < 0 and value == loss_with(wrapped) != loss_with(neighbour)
    except (TypeError, ValueError, IndexError, jax.errors.UnexpectedTracerError):
        # The loss uses a traced axis or needs a real batch, so the trial shows nothing.
        return False
