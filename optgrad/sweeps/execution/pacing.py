"""How much one call to the device does."""

import math
from typing import NamedTuple

import numpy as np

from optgrad.sweeps.planning.group import Group
from optgrad.sweeps.planning.hardware import Hardware, Width

# Between calls to the device, the host reports progress and hears Ctrl-C.
_CALL_SECONDS = 0.3
# The time of a tiny step is mostly overhead, which the estimate leaves out.
_MAX_CALL_STEPS = 4096
# The most example numbers that one call is sent, and the most values of a probe that it returns.
_MAX_ORDER, _MAX_PROBED = 2**18, 2**22
# Evaluations are gathered into calls of about this long, beside which the host's share is small.
_GATHERED_SECONDS = 0.01
# The models that one call keeps to evaluate take at most this share of a chunk's memory.
_PAUSED_SHARE = 1 / 8


class Pace(NamedTuple):
    """What one call does.

    Attributes:
        steps: The most that it takes.
        pauses: How many times on the way it keeps the models to evaluate.
        stride: It pauses and stops only after multiples of this many steps.
        probe_every: It records the probes at multiples of this many.
    """

    steps: int
    pauses: int
    stride: int
    probe_every: int


def _stride(group: Group, start: int, most: int) -> int:
    """The longest stretch of steps that never passes a point at which training must stop.

    An accelerator runs a loop of known length without waiting for the host at every step.
    """
    has_short_batch = group.last_batch != group.data.batch_size
    common = 1 if has_short_batch else math.gcd(start, int(np.gcd.reduce(group.recorded)))
    return next(length for length in range(min(common, most), 0, -1) if common % length == 0)


def pace(group: Group, width: Width, hardware: Hardware, start: int = 0) -> Pace:
    """The pace for chunks that begin at step `start`."""
    run, every = group.run, group.settings.eval_every or group.steps
    probe_every = group.settings.probe_every
    step_seconds = hardware.seconds(run.step, width.runs / probe_every)
    if run.unprobed:
        step_seconds += hardware.seconds(run.unprobed, width.runs)
    probed = width.runs * max(map(math.prod, run.probes.values()), default=0)
    steps = min(
        int(_CALL_SECONDS / step_seconds),
        _MAX_ORDER // (width.seeds * (group.data.batch_size or 1)),
        _MAX_PROBED * probe_every // max(probed, 1),
        _MAX_CALL_STEPS,
    )
    between_pauses = every * step_seconds + sum(
        hardware.seconds(evaluation, width.runs) for evaluation in run.evaluations.values()
    )
    pauses = min(
        _GATHERED_SECONDS / between_pauses,
        _PAUSED_SHARE * hardware.chunk_bytes / (width.runs * max(run.model_bytes, 1)),
        steps / every,
        group.steps / every,
    )
    steps = max(steps, 1)
    stride = 1 if hardware.is_cpu else _stride(group, start, steps)
    # A power of 2 is easy to divide up, and lets similar sweeps share their programs.
    return Pace(steps - steps % stride, 2 ** int(math.log2(max(pauses, 1))), stride, probe_every)
