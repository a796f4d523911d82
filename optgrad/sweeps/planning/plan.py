"""What a sweep will do, and the memory that it needs."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import optax
from tqdm import tqdm

from optgrad.compiler import size_of
from optgrad.sweeps.planning.group import Group
from optgrad.sweeps.planning.hardware import Hardware
from optgrad.sweeps.planning.task_cache import TaskCache
from optgrad.sweeps.records.memory import Outline, Records
from optgrad.sweeps.spec.configs import Configs, describe
from optgrad.sweeps.spec.pruning import tuned_by
from optgrad.sweeps.spec.settings import Settings
from optgrad.version import __version__

# Besides its metrics, a run costs its marks and its row in the table of configurations.
_BYTES_PER_RUN = 128
_SHOWN_GROUPS = 12
# The settings of JAX that change a run's numbers, and that a plan is carried out under.
JAX_SETTINGS = {
    "jax_enable_x64": jax.enable_x64,
    "jax_threefry_partitionable": jax.threefry_partitionable,
    "jax_default_prng_impl": jax.default_prng_impl,
    "jax_default_matmul_precision": jax.default_matmul_precision,
}


def in_units(count: float) -> str:
    """A number of bytes, as a person would write it."""
    return str(tqdm.format_sizeof(count, "B"))


@contextlib.contextmanager
def under(jax_config: Mapping[str, Any]) -> Iterator[None]:
    """A context with these values for the `JAX_SETTINGS`."""
    with contextlib.ExitStack() as stack:
        for name, value in jax_config.items():
            stack.enter_context(JAX_SETTINGS[name](value))
        # Each run trains on one device, whatever mesh the caller has set.
        stack.enter_context(jax.set_mesh(None))
        stack.enter_context(jax.disable_jit(False))
        yield


def bytes_at_work(group: Group, hardware: Hardware) -> int:
    """The memory that one of the group's chunks needs."""
    run, runs = group.run, group.width.runs
    evaluating = (min(hardware.runs_that_fit(x), runs) * x.peak for x in run.evaluations.values())
    return runs * run.state_bytes + max(runs * max(run.step.peak, run.init_model.peak), *evaluating)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The groups that a sweep will compile, and the memory that it needs. Print it to see them."""

    configs: Configs
    settings: Settings
    groups: tuple[Group, ...]
    hardware: Hardware
    tasks: TaskCache
    optimizers: Mapping[Any, Callable[..., Any]]
    jax_config: Mapping[str, Any]

    def jax_settings(self) -> contextlib.AbstractContextManager[None]:
        """A context with the settings that JAX had when the plan was made."""
        return under(self.jax_config)

    @property
    def runs(self) -> int:
        return self.configs.size * len(self.settings.seeds)

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for group in self.groups for name in group.run.metrics))

    @property
    def probes(self) -> dict[str, list[int]]:
        """The largest shape that each probe's value has."""
        return largest_shapes([group.run.probes for group in self.groups])

    @property
    def result_bytes(self) -> int:
        """The host memory that the results will take."""
        lengths = {group.steps for group in self.groups}
        # The seconds are recorded as a metric is.
        values = (len(self.metrics) + 1) * self.settings.evaluations(lengths)
        probed = sum(map(math.prod, self.probes.values())) * self.settings.probed(max(lengths))
        return bytes_of_results(self.runs, values + probed)

    @property
    def working_bytes(self) -> int:
        """The memory that one worker needs for its chunk's states, steps and evaluations."""
        return max(bytes_at_work(group, self.hardware) for group in self.groups)

    @property
    def environment(self) -> dict[str, str]:
        """The library versions, device and precision that the sweep runs with."""
        versions = {library.__name__: library.__version__ for library in (jax, jaxlib, optax, np)}
        return {
            "optgrad": __version__,
            **versions,
            "device": self.hardware.devices[0].device_kind,
            "matmul_precision": str(self.jax_config["jax_default_matmul_precision"] or "default"),
            "float": "float64" if self.jax_config["jax_enable_x64"] else "float32",
        }

    def __repr__(self) -> str:
        devices, seeds = self.hardware.devices, len(self.settings.seeds)
        lines = [
            f"{self.runs:,} runs ({self.configs.size:,} configurations × {seeds} "
            f"seeds) in {len(self.groups)} group(s), on {len(devices)} {devices[0].platform} "
            f"device(s) with {self.hardware.workers} worker(s)"
        ]
        for group in self.groups[:_SHOWN_GROUPS]:
            traced = ", ".join(group.columns) or "nothing"
            lines.append(
                f"  compiled for {describe(group.static) or 'all'}: traces {traced}; "
                f"{len(group.rows) * seeds:,} runs of {group.steps - group.start.step:,} steps, "
                f"{group.width.runs} at a time"
            )
            passes = self.hardware.rewriter.passes_that_change(
                group.source.step.closed, group.run.storage
            )
            lines.append(f"    rewrites: {', '.join(passes) or 'none'}")
        if len(self.groups) > _SHOWN_GROUPS:
            lines.append(f"  and {len(self.groups) - _SHOWN_GROUPS} more groups")
        reasons = {name: why for group in self.groups for name, why in group.reasons.items()}
        lines += [f"{name} could not be traced: {why}" for name, why in reasons.items()]
        lines.append(
            f"memory: up to {in_units(self.working_bytes)} per worker, "
            f"{in_units(self.result_bytes)} for the results"
        )
        return "\n".join(lines)


def bytes_of_results(runs: int, values_per_run: int) -> int:
    """The host memory that so many recorded values take."""
    return runs * (_BYTES_PER_RUN + values_per_run * int(jnp.result_type(float).itemsize))


def largest_shapes(probes: list[Mapping[str, Any]]) -> dict[str, list[int]]:
    """For each probe, the shape that holds every one that it has."""
    largest: dict[str, list[int]] = {}
    for name, shape in (pair for each in probes for pair in each.items()):
        if len(known := largest.get(name, shape)) != len(shape):
            raise ValueError(
                f"The probe {name!r} has shape {tuple(known)} in some runs and {tuple(shape)} in "
                "others. Its lengths may differ, but not their number."
            )
        largest[name] = list(map(max, known, shape))
    return largest


def by_row(plan: Plan, value_of: Callable[[Group], Any]) -> list[Any]:
    """For each configuration, its group's value."""
    numbers = np.zeros(plan.configs.size, np.intp)
    for number, group in enumerate(plan.groups):
        numbers[group.rows] = number
    values = list(map(value_of, plan.groups))
    return [values[number] for number in numbers.tolist()]


def blank_records(plan: Plan) -> Records:
    """Records for a plan, with nothing in them yet."""
    settings = plan.settings
    outline = Outline(
        plan.configs,
        settings.seeds,
        np.array(by_row(plan, lambda group: group.steps)),
        np.unique(np.concatenate([group.recorded for group in plan.groups])),
        plan.metrics,
        plan.environment["float"],
        plan.probes,
        settings.probe_every,
        settings.eval_every,
        settings.monitor,
        settings.patience,
        by_row(plan, lambda group: group.examples),
        by_row(plan, lambda group: size_of(group.run.init_optimizer.outputs.optimizer)),
        tuned_by(settings.prune.setting if settings.prune else None),
    )
    return Records(outline)
