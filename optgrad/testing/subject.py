"""A transformation under test, and the small input that it is being tried on."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.testing.long_run import GRADIENTS, History, LongRun
from optgrad.testing.trials import show, stepped, update
from optgrad.transforms.leaves import Tree

_PARAMS = {"b": [0.5, -1.5], "w": [[1.0, -2.0], [0.25, 3.0], [-0.75, 2.0]]}
# Round gradients would cancel exactly under round decays, and put a sign on its discontinuity.
_GRADIENTS = [
    {"b": [1.013, -0.523], "w": [[0.317, -1.229], [2.003, 0.719], [-0.431, 1.103]]},
    {"b": [-0.613, -2.039], "w": [[1.511, 0.223], [-0.857, 0.941], [-1.307, 0.647]]},
    {"b": [0.829, 1.427], "w": [[-0.541, -0.907], [1.619, -2.111], [0.353, 1.733]]},
]


@dataclasses.dataclass
class Subject:
    """What a property is checked on.

    Attributes:
        steps: The length of a long run.
        trying: The input that was last asked for, which reproduces a failure.
    """

    factory: Callable[..., Any]
    hyperparams: Mapping[str, Any]
    static: Collection[str]
    steps: int
    trying: str = ""

    def make(self, **changes: Any) -> Any:
        return self.factory(**{**self.hyperparams, **changes})

    def numbers(self, *kinds: type) -> dict[str, Any]:
        """The hyperparameters of these Python types that may be traced."""
        scalars = {
            name: value.item() if getattr(value, "shape", None) == () else value
            for name, value in self.hyperparams.items()
        }
        return {k: v for k, v in scalars.items() if type(v) in kinds and k not in self.static}

    def inputs(
        self, note: str = "", dtype: Any = jnp.float32, scale: Any = 1
    ) -> tuple[Tree, list[Tree]]:
        """New parameters and three gradients, whose entries are multiplied by `scale`."""

        def arrays(tree: Mapping[str, Any], scale: Any) -> Tree:
            return {k: jnp.asarray(np.multiply(v, scale).astype(dtype)) for k, v in tree.items()}

        params, gradients = arrays(_PARAMS, 1), [arrays(each, scale) for each in _GRADIENTS]
        self.note(params, gradients, note)
        return params, gradients

    def note(self, params: Tree, gradients: list[Tree], note: str = "") -> None:
        self.trying = f"{note}{'; ' * bool(note)}params={show(params)}, grads={show(gradients)}"

    @functools.cached_property
    def _compiled(self) -> tuple[Any, Callable[..., Any], list[None]]:
        transform, traces = self.make(), list[None]()

        def step(*arguments: Any) -> Any:
            traces.append(None)
            return update(transform, *arguments)

        return transform, jax.jit(step), traces

    def jitted(self, params: Tree, gradients: list[Tree]) -> list[Tree]:
        """The updates from one jitted `update`, which all properties share."""
        transform, step, _ = self._compiled
        return stepped(transform, params, gradients, lambda _, *arguments: step(*arguments))

    @functools.cached_property
    def long_run(self) -> LongRun | None:
        """The steps after the first, or None if no loop can carry the state.

        The first step is taken apart because it may settle the state's types. If later steps change
        them too, that is for the property `stable_state` to report.
        """
        (transform, step, _), (params, gradients) = self._compiled, self.inputs()
        _, state = step(gradients[0], transform.init(params), params)
        _, next_state = step(gradients[1], state, params)
        types = [
            (jax.tree.structure(each), [(x.shape, x.dtype) for x in jax.tree.leaves(each)])
            for each in (state, next_state)
        ]
        return LongRun(transform, params, state, first_step=1) if types[0] == types[1] else None

    def histories(self, run: LongRun) -> Iterator[History]:
        """The long run on each kind of gradient in turn, the noisy kind first."""
        for kind, make_gradients in GRADIENTS.items():
            first = self.inputs()[1][:1]
            self.note(run.params, first, f"{self.steps:,} steps: these grads and then {kind}")
            yield run.history(make_gradients(run.params, self.steps - run.first_step))

    @property
    def traces(self) -> int:
        return len(self._compiled[2])
