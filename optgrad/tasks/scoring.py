"""Score a model's outputs against targets: by default, or by the user's loss and metrics."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optgrad.tasks.broadcasting import check_pairing
from optgrad.tasks.labels import PADDING, Labels, count_classes, is_labels, is_mishandled


def _check_is_array(what: str, value: Any) -> None:
    if not hasattr(value, "shape"):
        raise TypeError(
            f"The default loss needs one array as {what}, but got a {type(value).__name__}. "
            "Pass loss=, a function of (outputs, y)."
        )


def _squared_error(outputs: Any, targets: Any) -> Any:
    if outputs.shape not in (targets.shape, (*targets.shape, 1)):
        raise ValueError(
            f"The model gives shape {outputs.shape} for float targets of shape {targets.shape}. "
            "For classification, make the labels integers. Or pass loss=."
        )
    return optax.squared_error(outputs.reshape(targets.shape), targets)


@dataclasses.dataclass
class Scoring:
    """The loss and metrics of a batch's outputs. Each is a mean of what its function returns."""

    labels: Labels
    own_loss: Callable[[Any, Any], Any] | None
    own_metrics: Callable[[Any, Any], Mapping[str, Any]] | None

    def loss(self, outputs: Any, targets: Any) -> jax.Array:
        if self.own_loss is None:
            return jnp.mean(self._default_loss(outputs, targets))
        check_pairing("loss", self.own_loss, outputs, targets)
        classes = count_classes(outputs, targets)
        for stray in self.labels.strays(classes) if classes else []:
            if is_mishandled(stray, self.own_loss, outputs, targets):
                raise ValueError(
                    f"{stray} loss= uses it as an index, which gives NaN or another class. "
                    "Renumber the labels, or replace this one inside the loss before indexing."
                )
        return jnp.mean(self.own_loss(outputs, targets))

    def metrics(self, outputs: Any, targets: Any) -> dict[str, jax.Array]:
        if self.own_metrics is None:
            return self._accuracy(outputs, targets)
        check_pairing("metrics", self.own_metrics, outputs, targets)
        values = self.own_metrics(outputs, targets)
        if not isinstance(values, Mapping):
            raise TypeError(
                "metrics= must return a dict from names to values, as in {'error': value}, but "
                f"returned a {type(values).__name__}."
            )
        return {name: jnp.mean(value) for name, value in values.items()}

    def _default_loss(self, outputs: Any, targets: Any) -> Any:
        _check_is_array("the model's output", outputs)
        _check_is_array("the targets", targets)
        if not is_labels(targets):
            return _squared_error(outputs, targets)
        classes = count_classes(outputs, targets)
        if classes is None:
            raise ValueError(
                f"Integer labels of shape {targets.shape} need a logit for each of two or more "
                f"classes, but the model gives shape {outputs.shape}. Or pass loss=."
            )
        for stray in self.labels.strays(classes):
            is_padding = stray.label == PADDING
            mend = "To skip padding, pass a loss= that masks it" if is_padding else "Renumber them"
            raise ValueError(f"{stray} {mend}.")
        targets = targets.astype(int)
        losses = optax.softmax_cross_entropy_with_integer_labels(outputs, targets)
        return self._nan_for_strays(losses, targets, classes)

    def _accuracy(self, outputs: Any, targets: Any) -> dict[str, jax.Array]:
        classes = count_classes(outputs, targets)
        if classes is None:
            return {}
        # Only the user's loss knows what labels such as -1 and +1 mean.
        if any(stray.label != PADDING for stray in self.labels.strays(classes)):
            return {}
        targets = targets.astype(int)
        is_right = self._nan_for_strays(outputs.argmax(-1) == targets, targets, classes)
        # The default loss has refused padding.
        is_scored = None if self.own_loss is None else targets != PADDING
        return {"accuracy": jnp.mean(is_right, where=is_scored)}

    def _nan_for_strays(self, values: Any, targets: Any, classes: int) -> Any:
        """Generated labels are only sampled, so one that was missed must not pass for a class."""
        if not callable(self.labels.splits["train"]):
            return values
        return jnp.where((targets >= 0) & (targets < classes), values, jnp.nan)
