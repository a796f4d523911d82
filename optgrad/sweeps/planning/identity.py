"""Digests of everything that decides a cell of a sweep.

They are taken from the code as it is written, with each configuration's own values in it. So they
do not depend on which axes are traced, or on how the run is rewritten.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from optgrad.compiler import digest
from optgrad.sweeps.planning.group import Group
from optgrad.sweeps.planning.plan import Plan
from optgrad.sweeps.planning.run import Columns, Run, Traced
from optgrad.sweeps.records.manifest import checksum
from optgrad.sweeps.spec.batches import batch_order

# Digests are only compared with their own earlier values, for which 48 bits are plenty.
_DIGITS = 12


def _of_code(functions: Iterable[Traced], extra: Any, columns: Columns, count: int) -> list[str]:
    forms = [each.normal_form(columns) for each in functions]
    scalars = [scalar for form in forms for scalar in form.scalars]
    start = hashlib.sha256(checksum([extra, *(form.structure for form in forms)]).encode())
    # Adding 0 turns −0 into 0, which Python's integers cannot tell apart.
    table = (
        np.array(np.broadcast_arrays(*scalars, 0.0), ndmin=1).T.reshape(-1, len(scalars) + 1) + 0
    )
    digests = []
    for row in table:
        own = start.copy()
        own.update(row.tobytes())
        digests.append(own.hexdigest()[:_DIGITS])
    return digests * (count // len(digests))


def identities(group: Group, run: Run, columns: Columns, count: int) -> dict[str, list[str]]:
    """For each part but "start", a digest for each of `count` rows with these traced values."""
    held_out = [name for name in run.metrics if not name.startswith("train_")]
    names = {
        "init": None,
        "loss": [run.metrics, run.generated_batches],
        "held_out": held_out,
        "step": [*run.probes],
    }
    return {
        "data": [short_digest(group.data.digests)] * count,
        "batch_size": [str(group.data.batch_size)] * count,
        **{part: _of_code(each, names[part], columns, count) for part, each in run.parts.items()},
    }


def short_digest(value: Any) -> str:
    return checksum(value)[:_DIGITS]


def shared_settings(plan: Plan) -> dict[str, Any]:
    """What must be the same for all of a store's cells, besides their code and data."""
    settings, jax_config = plan.settings, dict(plan.jax_config)
    # The precision of each product is part of the code, and the default's depends on the device.
    del jax_config["jax_default_matmul_precision"]
    shuffles = [batch_order(examples, 1)(0, 0, 2 * examples) for examples in (50, 5000)]
    return {
        "steps": settings.steps,
        "epochs": settings.epochs,
        "eval_every": settings.eval_every,
        "prune": settings.prune and settings.prune.setting,
        "probes": sorted(settings.probes),
        "probe_every": settings.probe_every,
        "patience": settings.patience,
        "monitor": settings.monitor,
        "start_from": "given" if plan.groups[0].origin else None,
        "fresh_state": settings.fresh_state,
        **jax_config,
        "the digest of NumPy's shuffle": digest(np.concatenate(shuffles))[-_DIGITS:],
    }
