"""Tasks from Flax Linen models."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias, Unpack

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from optgrad.sweeps.spec.task import Task
from optgrad.tasks.modules.adapter import blank_batch, first_batch, module_task
from optgrad.tasks.modules.calls import evaluation_key
from optgrad.tasks.modules.linen_calls import LinenCall
from optgrad.tasks.modules.linen_needs import Trial, find_needs
from optgrad.tasks.supervised import Objective, Options
from optgrad.transforms.leaves import Tree

# A variable's collection, the names of the modules down to its owner, and its own name.
Path: TypeAlias = tuple[str, ...]
Variables: TypeAlias = dict[Path, Any]


def _flat(variables: dict[str, Any]) -> Variables:
    from flax.traverse_util import flatten_dict

    # `perturb` adds zeros in the shape of one batch, and does nothing when they are absent.
    kept = {name: values for name, values in variables.items() if name != "perturbations"}
    return dict(flatten_dict(kept))  # type: ignore[no-untyped-call]


def _nested(variables: Variables) -> dict[str, Any]:
    from flax.traverse_util import unflatten_dict

    return dict(unflatten_dict(variables))  # type: ignore[no-untyped-call]


def _is_under(path: Path, prefixes: Collection[Path]) -> bool:
    return any(path[:length] in prefixes for length in range(1, len(path) + 1))


def _shapes(value: Any) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(value)]


def _one_example(x: Tree) -> Tree:
    return jax.tree.map(lambda array: array[:1], x)


def _needed_inits(in_evaluation: Trial, in_training: Trial) -> list[Trial]:
    """The modes to initialize in. Where both make a variable, the later one's value counts."""
    evaluated, trained = (
        {path for path in _flat(trial.shapes) if not _is_under(path, trial.sown)}
        for trial in (in_evaluation, in_training)
    )
    if trained <= evaluated:
        return [in_evaluation]
    return [in_training] if evaluated <= trained else [in_evaluation, in_training]


def _reads_inputs(init: Trial, paths: Collection[Path]) -> bool:
    """Whether the initial value of any of these variables is computed from the example."""
    positions = jax.tree.structure(init.shapes).unflatten(range(len(init.jaxpr.outvars)))
    wanted = set(jax.tree.leaves([v for path, v in _flat(positions).items() if path in paths]))
    _, is_read = dce_jaxpr(init.jaxpr, [i in wanted for i in range(len(init.jaxpr.outvars))])
    return any(is_read)


class _Recipe(NamedTuple):
    """How to initialize, train and evaluate a model.

    Attributes:
        paths: The variables that a run keeps.
        inits_on_batch: Whether `init` takes values from the data, and so needs a whole batch.
    """

    inits: list[LinenCall]
    training: LinenCall
    evaluation: LinenCall
    paths: list[Path]
    inits_on_batch: bool


def _find_recipe(module: Any, x: Tree) -> _Recipe:
    """Trace the model on inputs of the shapes `x`: `init` and `apply`, each in both modes."""

    def init(call: LinenCall, x: Tree) -> Any:
        return call.init(jax.random.key(0), _one_example(x))

    written: set[Path] = set()

    def apply(call: LinenCall, variables: Variables, x: Tree) -> Variables:
        _, collections = call.apply(_nested(variables), jax.random.key(0), x)
        after = _flat(collections)
        written.update(path for path, value in after.items() if value is not variables.get(path))
        return after

    modes = (LinenCall(module, is_training, frozenset({"params"})) for is_training in (False, True))
    inits = _needed_inits(*(find_needs(call, init, x) for call in modes))
    before = {path: shape for trial in inits for path, shape in _flat(trial.shapes).items()}
    sown = {path for trial in inits for path in trial.sown}

    # Some models read their mode from whether "batch_stats" is mutable, even if they have none.
    collections = frozenset({path[0] for path in before} - {"params"} | {"batch_stats"})
    training = find_needs(LinenCall(module, True, mutable=collections), apply, before, x)
    after = training.shapes
    for path in after.keys() - before.keys():
        if not _is_under(path, training.sown):
            raise ValueError(
                f"The model creates the variable {'/'.join(path)} in apply but not in init, so "
                "every step would start it afresh. Create it in init too."
            )

    def is_record(path: Path) -> bool:
        """Whether it is sown and changes shape with each call or batch, unlike a running sum."""
        return _is_under(path, sown) and _shapes(before[path]) != _shapes(after[path])

    kept = {path: shape for path, shape in before.items() if not is_record(path)}
    stored = frozenset({path[0] for path in kept} - {"params"})
    evaluation = find_needs(
        LinenCall(module, False), apply, kept, x, collections=stored, checks_evaluation=True
    )
    # Training soon replaces the first value of what it writes, so that does not call for a batch.
    lasting = kept.keys() - written
    return _Recipe(
        [trial.call for trial in inits],
        dataclasses.replace(training.call, mutable=stored | {"batch_stats"}),
        evaluation.call,
        list(kept),
        inits_on_batch=any(_reads_inputs(trial, lasting) for trial in inits),
    )


@dataclasses.dataclass
class _Linen:
    module: Any
    objective: Objective

    @functools.cached_property
    def _recipe(self) -> _Recipe:
        x, _ = jax.eval_shape(lambda: blank_batch(self.objective))
        return _find_recipe(self.module, x)

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        recipe = self._recipe
        x, _ = first_batch(self.objective, key)
        x = jax.tree.map(jnp.asarray, x if recipe.inits_on_batch else _one_example(x))
        made = {path: v for call in recipe.inits for path, v in _flat(call.init(key, x)).items()}
        state = _nested({path: made[path] for path in recipe.paths})
        return state.pop("params", {}), state

    def apply(self, params: Tree, state: Tree, x: Any, key: Any) -> tuple[Any, Tree]:
        variables = self.build(params, state)
        if key is None:
            outputs, _ = self._recipe.evaluation.apply(variables, evaluation_key(), x)
            return outputs, state
        outputs, collections = self._recipe.training.apply(variables, key, x)
        updated = _flat(collections)
        return outputs, _nested({path: updated[path] for path in _flat(state)})

    def build(self, params: Tree, state: Tree) -> Any:
        return {"params": params, **state}


def from_linen(module: Any, train: Tree, **options: Unpack[Options]) -> Task:
    """A task from a Linen module. `Result.params` gives the variables for `module.apply`.

    Arguments and fields such as `train` or `deterministic` are set for each mode. In training the
    module gets the streams that it uses, and its collections are mutable. In evaluation it gets
    only what it cannot do without. The options are those of `supervised`.
    """
    import flax.linen as nn

    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an instance of a Linen module, but is {module!r}.")
    objective = Objective(train, options)
    return module_task(_Linen(module, objective), objective)
