"""Random sweeps equal plain loops. OPTGRAD_CASES and OPTGRAD_FIRST_CASE choose which are run."""

import os

import chex
import jax
import numpy as np
import pytest

import optgrad as og
from optgrad.compiler import Target, rewriter
from optgrad.sweeps.execution import engine, keeping, pacing, trainer
from optgrad.sweeps.planning import hardware
from tests import plain
from tests.sweeps.generated import OPTIMIZERS, pick, task_function
from tests.toys import sweep

FIRST = int(os.environ.get("OPTGRAD_FIRST_CASE", 0))
CASES = range(FIRST, FIRST + int(os.environ.get("OPTGRAD_CASES", 5)))
# A rate whose runs diverge, and must not disturb the others.
WILD = 1e30
WIDTHS = [None, 1, 2, 3, 5, 64]


class PowerCutError(Exception):
    pass


def interrupted(arguments, options, calls):
    """Start the sweep, and cut each chunk off after so many calls to the device."""
    train = trainer.Trainer.train

    def briefly(*inputs):
        for number, progress in enumerate(train(*inputs)):
            if number == calls:
                raise PowerCutError
            yield progress

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Trainer, "train", briefly)
        patch.setattr(engine, "_SNAPSHOT_SECONDS", -1e3)
        patch.setattr(pacing, "_MAX_CALL_STEPS", 1)
        with pytest.raises(PowerCutError):
            sweep(*arguments, **options)


@pytest.mark.parametrize("case", CASES)
def test_a_random_sweep_equals_a_plain_loop(case, monkeypatch, tmp_path):
    rng = np.random.default_rng(case)
    task, (optimizer, conventions) = task_function(rng), pick(rng, OPTIMIZERS)
    space = {
        "lr": pick(rng, [[0.1], [0.05, 0.1], [0.02, 0.04, 0.06, 0.08, 0.1], [WILD, 0.05, 0.1]]),
        "n": pick(rng, [[2], [2], [1, 3]]),
        "rate": pick(rng, [[0.2], [0.2], [0, 0.5]]),
    }
    has_epochs = task(0.0).batch_size and rng.random() < 0.3
    options = {"epochs": 2} if has_epochs else {"steps": int(rng.integers(3, 9))}
    options |= {"seeds": int(rng.integers(1, 4)), "eval_every": pick(rng, [None, 1, 2, 3])}
    options["prune"] = og.halving(2, 1) if rng.random() < 0.2 else None
    if rng.random() < 0.5:
        monkeypatch.setattr(hardware.Hardware, "block_bytes", 2 ** int(rng.integers(9, 16)))
    if rng.random() < 0.25:
        monkeypatch.setattr(Target, "is_cpu", False)
    if rng.random() < 0.2:
        monkeypatch.setattr(keeping, "_KEPT_BYTES", 0)
    if rng.random() < 0.6:
        monkeypatch.setattr(rewriter, "_BRIEF_SECONDS", 0)
    options["rewrites"] = rng.random() < 0.9
    has_x64, arguments = rng.random() < 0.5, (task, optimizer, og.grid(**space))
    with (
        jax.enable_x64(has_x64),
        jax.default_prng_impl("rbg" if rng.random() < 0.1 else "threefry2x32"),
    ):
        if rng.random() < 0.3 and not options["prune"]:
            options["store"] = tmp_path
            interrupted(arguments, options | {"chunk_size": pick(rng, WIDTHS)}, rng.integers(1, 3))
        result = sweep(*arguments, **options, chunk_size=pick(rng, WIDTHS))
        table = result.summary().query(f"lr < {WILD}")
        finished = table[~table.pruned] if "pruned" in table else table
        row = finished.iloc[rng.integers(len(finished))]
        values = {name: next(x for x in axis if x == row[name]) for name, axis in space.items()}
        own, seed = task(values["rate"]), int(rng.integers(options["seeds"]))
        expected, model = plain.loop(
            own,
            optimizer(values["lr"], values["n"]),
            seed,
            result.data.step.values.tolist(),
            examples=2 * own.examples if has_epochs else None,
            **conventions,
        )
        # Parts of some optimizers stay in float32, whatever the weights are.
        tolerance = 1e-5 if has_x64 else 2e-3
        plain.assert_cell_equals(
            result.data.sel(**values, seed=seed), expected, tolerance, tolerance
        )
        actual = result.params(**values, seed=seed)
        chex.assert_trees_all_close(actual, model, rtol=tolerance, atol=tolerance)
