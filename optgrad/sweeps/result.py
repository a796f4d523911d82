"""What a sweep returns."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optgrad.sweeps.analysis import ranking
from optgrad.sweeps.fresh_runs import FreshRuns
from optgrad.sweeps.planning.plan import Plan
from optgrad.sweeps.planning.run import from_host
from optgrad.sweeps.records.checkpoints import Checkpoints, HasCheckpoints, Leaves
from optgrad.sweeps.records.report import Kind
from optgrad.sweeps.spec.configs import describe
from optgrad.sweeps.spec.task import whole_number
from optgrad.sweeps.verdicts import Verdicts
from optgrad.transforms.leaves import Tree


def _built(plan: Plan, row: int, leaves: Leaves) -> Tree:
    """A model in the form that its task gives it."""
    group = next(group for group in plan.groups if row in group.rows)
    build = plan.tasks.builder(plan.configs.values(row)) if group.data.has_build else None
    with plan.jax_settings():
        typed = list(map(from_host, leaves, group.run.init_model.outputs))
        tree = group.run.structure.unflatten(jax.device_put(typed, may_alias=False))
        return build(tree) if build else tree


class Result(Verdicts, HasCheckpoints):
    """The metrics of every run of a sweep, and the conclusions and figures drawn from them.

    In the methods, `metric` defaults to the one that `tune` went by, or the validation loss, or
    else the training loss. A name without a split, such as "accuracy", is resolved the same way.
    `maximize` is read from the name unless it is given. Keyword arguments such as
    `optimizer="adam"` fix an axis, and a list of values narrows it. `at="best"` judges each run by
    its best evaluation, not its last.

    Attributes:
        environment: The library versions, device and precision that the sweep ran with.
    """

    def __init__(
        self, checkpoints: Checkpoints, environment: Mapping[str, str], plan: Plan | None = None
    ) -> None:
        super().__init__(checkpoints.records, environment)
        # A loaded result has no plan.
        self._checkpoints, self._plan = checkpoints, plan
        self._fresh = FreshRuns(checkpoints, plan)

    def _why_missing(self, labels: str, at: str) -> str:
        if self._plan:
            return f"{labels} was at its best before it branched, and that model was not kept."
        if not self._checkpoints.manifest.blueprints:
            return "A store of format version 1 has no weights. Repeat the sweep for them."
        return (
            f"The store does not have the {at} weights of {labels}. By default it keeps only each "
            "optimizer's winner. Repeat the og.sweep call and ask its result, or pass "
            "keep='weights' to it. Only what is missing is trained again."
        )

    def _models(self, columns: list[int], at: str, fixed: Mapping[str, Any]) -> list[Tree]:
        (records, name, sign), rows = self._judged(None, None, at), self._rows(fixed)
        is_named = len(rows) == 1
        row = (
            int(rows[0])
            if is_named
            else ranking.best_row(records, sign * records.final(name), rows)
        )
        labels = describe(records.configs.labels(row)) or "the only configuration"
        if at == "last" and records.diverged[row, columns].any():
            raise ValueError(f"A run of {labels} diverged, so it has no model.")
        if not records.finished[row, columns].all():
            raise ValueError(f"{labels} was not trained to the end: it was cut, or is unfinished.")
        steps = records.ends if at == "last" else records.steps[records.best_slots(name, sign)]
        wanted = {(row, column): int(steps[row, column]) for column in columns}
        found = self._checkpoints.get(wanted, Kind(at))
        if len(found) < len(wanted):
            raise ValueError(self._why_missing(labels, at))
        if self._plan:
            return [_built(self._plan, row, found[cell]) for cell in wanted]
        return [self._checkpoints.manifest.blueprint(row).model_from(found[x]) for x in wanted]

    def params(self, *, seed: int | None = None, at: str = "last", **fixed: Any) -> Tree:
        """The trained parameters of one run: of the best configuration that has the fixed values.

        A sweep keeps its models if they fit in 256 MiB, and otherwise trains the run again. A
        loaded result gives those in the store, as NumPy arrays in dicts, lists and tuples.

        Args:
            seed: By default the lowest.
            at: "last", or "best" to rank by the runs' best evaluations and give that model.
            **fixed: Values of some axes.
        """
        seeds = self._records.outline.seeds
        seed = min(seeds) if seed is None else whole_number("seed", seed, 0)
        if seed not in seeds:
            raise ValueError(f"seed={seed} is out of range: the sweep has {list(seeds)}.")
        return self._models([seeds.index(seed)], at, fixed)[0]

    def ensemble(
        self, predict: Callable[..., Any], *, at: str = "last", **fixed: Any
    ) -> Callable[..., Any]:
        """A function that averages `predict(params, *inputs)` over a configuration's seeds."""
        models = self._models(list(range(self._records.seeds)), at, fixed)

        def averaged(*inputs: Any) -> Any:
            outputs = [predict(model, *inputs) for model in models]
            return jax.tree.map(lambda *each: jnp.mean(jnp.stack(each), axis=0), *outputs)

        return averaged
