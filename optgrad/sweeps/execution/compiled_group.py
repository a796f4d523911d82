"""A group's compiled programs, with its data, on one device."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.execution import chunks, programs
from optgrad.sweeps.execution.layout import Layout
from optgrad.sweeps.execution.pacing import Pace
from optgrad.sweeps.planning.collector import collector_paused
from optgrad.sweeps.planning.group import Group
from optgrad.sweeps.planning.hardware import Hardware, Width
from optgrad.sweeps.planning.run import BY_SEED, Traced


def _all_finite(numpy: Any, grids: Any, whole: tuple[int, ...], leaves: list[Any]) -> Any:
    each = (
        numpy.isfinite(x).reshape(*grid, -1).all(-1) for x, grid in zip(leaves, grids, strict=True)
    )
    return functools.reduce(operator.and_, each, numpy.ones(whole, bool))


_all_finite_on_device = jax.jit(functools.partial(_all_finite, jnp), static_argnums=(0, 1))


@dataclasses.dataclass(frozen=True)
class Program:
    """A program that may still be compiling. A call takes a chunk, and what follows the numbers."""

    compiling: Future[Any]
    consts: Any
    numbers: Callable[[NDArray[np.intp]], Any]

    def ready(self) -> Self:
        self.compiling.result()
        return self

    def __call__(self, chunk: chunks.Chunk, *values: Any) -> Any:
        return self.compiling.result()(self.consts, self.numbers(chunk.members), *values)


class CompiledGroup:
    """The programs for chunks of one width. Any number of threads may call them at once.

    They compile in `pool`, and a call waits until its program is ready.

    Attributes:
        advance: By batch size, `programs.advance`.
        start: `programs.start`; for a branch, `programs.start_optimizer` or None.
        evaluate: By split, `programs.evaluate`.
    """

    @collector_paused()
    def __init__(
        self,
        group: Group,
        width: Width,
        pace: Pace,
        hardware: Hardware,
        device: Any,
        data: dict[str, list[jax.Array]],
        pool: Executor,
    ) -> None:
        self.group, self.pace, self.data = group, pace, data
        self.hardware, self.device, self._pool = hardware, device, pool
        self.layout = Layout(width, group.run.storage, group.run.varies)
        # The step is the slowest to compile, so it goes first.
        self.advance = {size: self._compile_advance(size) for size in group.run.steps}
        self.start = self._compile_start()
        self.evaluate = {split: self._compile_evaluate(split) for split in group.run.evaluations}

    def _compile_advance(self, batch_size: int | None) -> Program:
        run, layout, pace = self.group.run, self.layout, self.pace
        step = run.steps[batch_size]
        carry = layout.shapes(run.init_optimizer.outputs, run.varies)
        seeds = _indices(*layout.lead(BY_SEED))
        order = None if batch_size is None else _indices(pace.steps, *seeds.shape, batch_size)
        return self._compile(
            programs.advance,
            [step, *filter(None, [run.eval_model])],
            (carry, seeds, self.data["train"], order, _indices(), _indices(pace.pauses)),
            static=(pace,),
            calls=self.group.workload.updates if step is run.step else self.group.workload.runs,
        )

    def _compile_start(self) -> Program | None:
        run, seeds = self.group.run, _indices(*self.layout.lead(BY_SEED))
        runs = self.group.workload.runs
        origin = self.group.origin
        if origin and (self.group.settings.fresh_state or origin.settings):
            model = self.layout.shapes(run.init_model.outputs, run.varies.model)
            return self._compile(programs.start_optimizer, [run.init_optimizer], (model,), runs)
        if origin:
            return None
        functions = [run.init_model, run.init_optimizer]
        # The runs of one seed share their first weights.
        calls = runs / self.layout.width.configs
        return self._compile(programs.start, functions, (seeds,), calls=calls)

    def _compile_evaluate(self, split: str) -> Program:
        run, pauses = self.group.run, self.pace.pauses
        evaluation, total = run.evaluations[split], pauses * self.layout.width.runs
        # The models are taken in equal shares, since a remainder would be compiled separately.
        fitting = range(min(self.hardware.runs_that_fit(evaluation), total), 0, -1)
        at_once = next(count for count in fitting if total % count == 0)
        models = self.layout.shapes(run.init_model.outputs, run.varies.model, pauses)
        return self._compile(
            programs.evaluate,
            [evaluation],
            (models, self.data[split]),
            static=(at_once, pauses),
            calls=self.group.workload.evaluations,
        )

    def _compile(
        self,
        program: Callable[..., Any],
        traced: list[Traced],
        arguments: tuple[Any, ...],
        calls: float,
        static: tuple[Any, ...] = (),
    ) -> Program:
        """Start compiling a program, whose first function will be called so many times in all."""
        consts = jax.device_put([list(each.closed.consts) for each in traced], self.device)
        configs = self.layout.width.configs

        def numbers(members: NDArray[np.intp]) -> list[list[NDArray[Any]]]:
            return [
                [chunks.padded(x[members], configs) if x.ndim else x for x in each.numbers]
                for each in traced
            ]

        future = programs.compile_program(
            program,
            static,
            self.layout,
            traced,
            (consts, numbers(np.arange(1)), *arguments),
            self.device,
            self.hardware.rewriter,
            self.hardware.seconds(traced[0], calls),
            self._pool,
        )
        return Program(future, consts, numbers)

    def are_finite(self, models: list[jax.Array]) -> Any:
        """For each pause and run, whether all of the parameters are finite."""
        layout, places = self.layout, self.group.run.trained.values()
        grids = tuple((self.pace.pauses, *layout.grid(layout.varies.model[i])) for i in places)
        leaves, whole = [models[i] for i in places], (self.pace.pauses, *layout.width)
        # A CPU's arrays can be read where they are, which saves compiling a program for this.
        if self.hardware.is_cpu:
            return _all_finite(np, grids, whole, list(map(np.asarray, leaves)))
        return _all_finite_on_device(grids, whole, leaves)


def _indices(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)
