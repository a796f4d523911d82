"""What a sweep returns."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optgrad.sweeps.analysis import ranking
from optgrad.sweeps.analysis.figures import Figures
from optgrad.sweeps.records.memory import Records
from optgrad.sweeps.spec.task import whole_number
from optgrad.transforms.leaves import Tree


class Result(Figures):
    """The metrics of every run of a sweep, and the conclusions and figures drawn from them.

    In the methods, `metric` defaults to the validation loss, or else the training loss. A name
    without a split, such as "accuracy", is resolved the same way. `maximize` is read from the
    name unless it is given. Keyword arguments such as `optimizer="adam"` fix an axis, and
    a list of values narrows it.

    Attributes:
        environment: The library versions, device and precision that the sweep ran with.
    """

    def __init__(
        self,
        records: Records,
        environment: Mapping[str, str],
        models_of: Callable[[int, list[int]], list[Tree]] | None = None,
    ) -> None:
        super().__init__(records, environment)
        # From a row and some seeds to their trained models. A loaded result has none.
        self._models_of = models_of

    def _models(self, seeds: list[int], fixed: Mapping[str, Any]) -> list[Tree]:
        if self._models_of is None:
            raise ValueError(
                "A loaded result has no code to build a model with. Repeat the og.sweep call and "
                "ask its result. If it can resume the store, only that cell is trained again."
            )
        rows = self._rows(fixed)
        row = rows[0] if len(rows) == 1 else ranking.best_row(self._records, self._scores(), rows)
        return self._models_of(int(row), seeds)

    def params(self, *, seed: int = 0, **fixed: Any) -> Tree:
        """The trained parameters of one run: of the best configuration that has the fixed values.

        A sweep keeps its models if they fit in 256 MiB. Otherwise the run is trained again.
        """
        return self._models([whole_number("seed", seed, 0, self._records.seeds - 1)], fixed)[0]

    def ensemble(self, predict: Callable[..., Any], **fixed: Any) -> Callable[..., Any]:
        """A function that averages `predict(params, *inputs)` over a configuration's seeds."""
        models = self._models(list(range(self._records.seeds)), fixed)

        def averaged(*inputs: Any) -> Any:
            outputs = [predict(model, *inputs) for model in models]
            return jax.tree.map(lambda *each: jnp.mean(jnp.stack(each), axis=0), *outputs)

        return averaged
