"""One training run as traced functions, whose model and optimizer state are flat lists."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from numpy.typing import NDArray

from optgrad import compiler
from optgrad.compiler import Arithmetic, Storage, Tags, fingerprint, is_key
from optgrad.sweeps.spec.task import named_arrays
from optgrad.transforms.leaves import is_float

# What a value in a chunk of runs can vary by.
BY_SEED, BY_CONFIG = Tags({"seed"}), Tags({"config"})
BY_RUN = BY_SEED | BY_CONFIG

# By axis, the values that some configurations have.
Columns: TypeAlias = Mapping[str, NDArray[Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A traced function, whose first argument is a list of scalar hyperparameters.

    Attributes:
        inputs: The shapes of its other arguments.
        outputs: The shapes of its results.
        axes: As traced, the axes that the hyperparameters come from.
        numbers: Once prepared for a group, the hyperparameters' values: each has one for every
            configuration, or is a scalar that all of them share.
    """

    closed: ClosedJaxpr
    inputs: tuple[Any, ...]
    outputs: Any
    axes: tuple[str, ...] = ()
    numbers: tuple[NDArray[Any], ...] = ()

    @functools.cached_property
    def fingerprint(self) -> Hashable:
        trees = jax.tree.structure((self.inputs, self.outputs))
        return fingerprint(self.closed.jaxpr), trees

    @functools.cached_property
    def footprint(self) -> int:
        return compiler.footprint(self.closed.jaxpr)

    @functools.cached_property
    def peak(self) -> int:
        return compiler.peak(self.closed.jaxpr)

    @functools.cached_property
    def traffic(self) -> int:
        return compiler.traffic(self.closed.jaxpr)

    @functools.cached_property
    def primitives(self) -> set[str]:
        return compiler.primitives(self.closed.jaxpr)

    def normal_form(
        self, columns: Columns, arithmetic: Arithmetic = Arithmetic.PYTHON
    ) -> compiler.NormalForm:
        """What the function computes when its hyperparameters have the values in `columns`."""
        return compiler.normal_form(self.closed, [columns[axis] for axis in self.axes], arithmetic)

    def agrees_with(self, other: "Traced") -> bool:
        """Whether two traces of a function agree, which they do not if it draws from NumPy."""
        ours, theirs = (x.normal_form(dict.fromkeys(x.axes, np.ones(()))) for x in (self, other))
        return ours.structure == theirs.structure and np.array_equal(
            ours.scalars, theirs.scalars, equal_nan=True
        )

    def __call__(self, *arguments: Any) -> Any:
        results = compiler.call(self.closed, jax.tree.leaves(arguments))
        return jax.tree.structure(self.outputs).unflatten(results)


def _apart_from_its_base(const: Any) -> Any:
    """A constant, copied if it is a small view, which would keep a whole data set alive."""
    base = const
    while isinstance(getattr(base, "base", None), np.ndarray):
        base = base.base
    return const.copy() if base is not const and 2 * const.nbytes < base.nbytes else const


def trace(function: Callable[..., Any], numbers: Mapping[str, Any], *inputs: Any) -> Traced:
    """Trace `function(numbers, *inputs)`, given the shapes of a dict of numbers and of the rest."""

    # JAX caches traces by function, so this must be a new one.
    def on_a_list(values: list[Any], *arguments: Any) -> Any:
        return function(dict(zip(numbers, values, strict=True)), *arguments)

    closed, outputs = jax.make_jaxpr(on_a_list, return_shape=True)([*numbers.values()], *inputs)
    closed = ClosedJaxpr(closed.jaxpr, list(map(_apart_from_its_base, closed.consts)))
    return Traced(closed, inputs, outputs, tuple(numbers))


def from_host(array: NDArray[Any], like: Any) -> Any:
    """Give back the type that a host array cannot hold, or that a file did not: keys, bfloat16."""
    if is_key(like):
        return jax.random.wrap_key_data(array, dtype=like.dtype)
    return np.asarray(array).view(like.dtype)


class Carry(NamedTuple):
    """Everything that a run carries from one step to the next."""

    model: list[Any]
    optimizer: list[Any]
    diverged_at: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """The traced parts of a run. Each takes its hyperparameters first.

    Attributes:
        init_model: seed → model.
        init_optimizer: model → carry.
        steps: By batch size: (seed, step, carry, batch) → (carry, probes).
        eval_model: carry → the model to evaluate, or None if that is the one being trained.
        evaluations: By split: (model, data) → metrics. As traced, the data of a generated
            split is the number of one batch.
        generated_batches: How many batches a generated split is evaluated on, or 0.
        examples_per_step: How many examples a usual step takes, generated ones included.
        optimizer_paths: Where in the optimizer's state each of its leaves is.
        structure: The tree that the model's arrays belong in: what the task's `init` returns.
        has_state: Whether that tree is (params, state).
        storage: Once prepared for a group, how its arrays are kept on the device.
        varies: Once prepared for a group, what each leaf of the carry varies by.
        unprobed: Once prepared, what is left of the step between probes that have an interval.
    """

    init_model: Traced
    init_optimizer: Traced
    steps: Mapping[int | None, Traced]
    eval_model: Traced | None
    evaluations: Mapping[str, Traced]
    generated_batches: int
    examples_per_step: int
    optimizer_paths: list[str]
    structure: Any
    has_state: bool
    storage: Storage = dataclasses.field(default_factory=Storage)
    varies: Any = None
    unprobed: Traced | None = None

    @property
    def step(self) -> Traced:
        """The step on a batch of the usual size."""
        return next(iter(self.steps.values()))

    @property
    def parts(self) -> dict[str, list[Traced]]:
        """Every function, by what it decides."""
        training = [self.init_optimizer, *self.steps.values(), self.eval_model]
        return {
            "init": [self.init_model],
            "loss": [self.evaluations["train"]],
            "held_out": [each for split, each in self.evaluations.items() if split != "train"],
            "step": [each for each in training if each],
        }

    @property
    def functions(self) -> list[Traced]:
        return [each for part in self.parts.values() for each in part]

    @property
    def metrics(self) -> list[str]:
        """The names of everything that an evaluation records."""
        names = (
            f"{split}_{name}"
            for split, evaluation in self.evaluations.items()
            for name in ("loss", *evaluation.outputs)
        )
        return list(dict.fromkeys(names))

    @property
    def probes(self) -> dict[str, tuple[int, ...]]:
        """The shape of everything that a probed step records."""
        return {name: value.shape for name, value in self.step.outputs[1].items()}

    @functools.cached_property
    def places(self) -> dict[str, int]:
        """Where in a model each array is, by names such as `params['w']`."""
        tree = self.structure.unflatten(range(len(self.init_model.outputs)))
        params, state = tree if self.has_state else (tree, None)
        return named_arrays("params", params) | named_arrays("state", state)

    @functools.cached_property
    def trained(self) -> dict[str, int]:
        """The places of the floating-point parameters."""
        shapes = self.init_model.outputs
        return {
            name: place
            for name, place in self.places.items()
            if name.startswith("params") and is_float(shapes[place])
        }

    @property
    def model_bytes(self) -> int:
        return compiler.size_of(self.init_model.outputs)

    @property
    def state_bytes(self) -> int:
        return compiler.size_of(jax.tree.leaves(self.init_optimizer.outputs))
