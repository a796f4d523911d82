"""How much one call to the device does."""

import math
from typing import NamedTuple

from optgrad.jaxprs import size_of
from optgrad.sweeps.grouping import Group
from optgrad.sweeps.hardware import Hardware, Width

# Between calls to the device, the host reports progress and hears Ctrl-C.
_CALL_SECONDS = 0.3
_MAX_CALL_STEPS = 4096
# The most example numbers that one call is sent, and the most values of a probe that it returns.
_MAX_ORDER, _MAX_PROBED = 2**18, 2**22
# Evaluations are gathered into calls of about this long, beside which the host's share is small.
_GATHERED_SECONDS = 0.01


class Pace(NamedTuple):
    """The most steps in a call, and how many times on the way it keeps the models to evaluate."""

    steps: int
    pauses: int


def pace(group: Group, width: Width, hardware: Hardware) -> Pace:
    run, every = group.run, group.settings.eval_every or group.steps
    step_seconds = hardware.seconds(run.step, width.runs)
    steps = min(
        int(_CALL_SECONDS / step_seconds),
        _MAX_ORDER // (width.seeds * (group.task.batch_size or 1)),
        _MAX_PROBED // width.runs if run.probes else _MAX_CALL_STEPS,
        _MAX_CALL_STEPS,
    )
    between_pauses = every * step_seconds + sum(
        hardware.seconds(block.evaluate, width.runs * len(block.starts)) for block in run.blocks
    )
    pauses = min(
        _GATHERED_SECONDS / between_pauses,
        hardware.chunk_bytes / 8 / (width.runs * max(size_of(run.init_model.outputs), 1)),
        steps / every,
        group.steps / every,
    )
    # A power of 2 is easy to divide up, and lets similar sweeps share their programs.
    return Pace(max(steps, 1), 2 ** int(math.log2(max(pauses, 1))))
