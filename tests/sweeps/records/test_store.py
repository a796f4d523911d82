"""Nothing is lost: stores under kills, full disks, damage and misuse."""

import contextlib
import errno
import ipaddress
import json
import shutil
import signal
import socket
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from sklearn.preprocessing import StandardScaler

import optgrad as og
from optgrad.compiler import Target
from optgrad.sweeps.execution import engine
from optgrad.sweeps.records import files, store
from tests.toys import X, Y, adam, output_of, parabola, regression, start_python, sweep

RATES = [0.01, 0.03, 0.1]
VERSION_1 = Path(__file__).parent / "store-v1"


def stored(path, task=None, optimizer=adam, rates=RATES, **options):
    options = {"steps": 12, "seeds": 2, "eval_every": 4} | options
    return sweep(task or regression(), optimizer, og.grid(lr=rates), store=path, **options)


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.suffix != ".lock"}


def test_a_store_loads_and_is_not_computed_twice(tmp_path, trained):
    result = stored(tmp_path, probes=[og.grad_norm])
    loaded = og.load(tmp_path)
    xr.testing.assert_identical(loaded.data, result.data)
    assert {"jax", "optax", "device", "matmul_precision"} <= set(loaded.environment)
    trained.clear()
    again = stored(tmp_path, probes=[og.grad_norm])
    assert not trained
    xr.testing.assert_identical(again.data, result.data)
    np.testing.assert_array_equal(again.params()["w"], result.params()["w"])


def test_only_new_values_and_seeds_are_computed(tmp_path, trained):
    stored(tmp_path)
    trained.clear()
    more = {"rates": [0.3, *RATES[::-1]], "seeds": 3}
    result = stored(tmp_path, **more)
    assert sorted(trained) == [(0, 0, 0), (0, 1, 0), *((row, 2, 0) for row in range(4))]
    xr.testing.assert_allclose(result.data, stored(None, **more).data, rtol=1e-4)
    xr.testing.assert_equal(og.load(tmp_path).data, result.data.sortby("lr"))
    xr.testing.assert_equal(
        stored(tmp_path, rates=[0.3], seeds=1).data, result.data.isel(lr=[0], seed=[0])
    )


def test_a_pruned_sweep_is_the_same_whatever_the_store_held(tmp_path):
    options = {"prune": og.halving(2, 2), "steps": 16}
    stored(tmp_path, rates=[1e-4, 1e-3], **options)
    rates = [1e-4, 1e-3, 0.01, 0.03, 0.1]
    result = stored(tmp_path, rates=rates, **options)
    xr.testing.assert_allclose(result.data, stored(None, rates=rates, **options).data, rtol=1e-4)
    xr.testing.assert_equal(og.load(tmp_path).data, result.data)


CHANGES = {
    "the data": {"task": regression(train=(X[:50], -Y[:50]))},
    "batch size": {"task": regression(batch_size=10)},
    "initial parameters": {
        "task": regression(init=lambda key: {"w": jnp.ones((3, 5)), "v": jnp.ones(5)})
    },
    "loss or metrics": {"task": regression(metrics=None)},
    "the optimizer": {"optimizer": lambda lr: og.adam(lr, b2=0.9991)},
    "steps was 12 and is now 13": {"steps": 13},
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_different_sweep_is_refused_with_the_reason(tmp_path, reason):
    stored(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(og.StoreError, match=reason):
        stored(tmp_path, **CHANGES[reason])
    assert contents(tmp_path) == before


def test_a_label_that_stands_for_another_value_is_refused(tmp_path):
    stored(tmp_path, rates={"low": 0.001, "high": 0.002})
    with pytest.raises(og.StoreError, match=r"lr=low stood for 0\.001 and now stands for 0\.02"):
        stored(tmp_path, rates={"low": 0.02, "high": 0.05})


def test_new_values_alone_are_checked_against_the_stored_code(tmp_path):
    stored(tmp_path)
    with pytest.raises(og.StoreError, match="the optimizer has changed"):
        stored(tmp_path, optimizer=lambda lr: og.adam(2 * lr), rates=[0.2])
    stored(tmp_path, rates=[0.2])
    assert og.load(tmp_path).data.finished.sum() == 8


@contextlib.contextmanager
def another_shuffle():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            np.random, "default_rng", lambda seed: np.random.Generator(np.random.SFC64(seed))
        )
        yield


SETTINGS = {
    "jax_threefry_partitionable was True": lambda: jax.threefry_partitionable(False),
    "jax_default_prng_impl was threefry2x32": lambda: jax.default_prng_impl("rbg"),
    "jax_enable_x64 was False": jax.enable_x64,
    "NumPy's shuffle was": another_shuffle,
    "loss or metrics": lambda: jax.default_matmul_precision("bfloat16"),
}


@pytest.mark.parametrize("reason", SETTINGS)
def test_other_random_numbers_or_precisions_are_refused(tmp_path, reason):
    stored(tmp_path)
    with SETTINGS[reason](), pytest.raises(og.StoreError, match=reason):
        stored(tmp_path)


class Settings:
    scale = 1.0


@pytest.mark.parametrize("what", ["closure", "class", "fitted object"])
def test_the_values_that_a_callback_reads_are_covered(tmp_path, monkeypatch, what):
    box, scaler = [1.0], StandardScaler().fit([[0], [2]])

    def loss(x, batch, key):
        def scale():
            return np.float32(box[0] * Settings.scale * scaler.scale_[0])

        return x**2 * jax.pure_callback(scale, jnp.zeros(()))

    task = og.Task(lambda key: 1.0, loss)
    xr.testing.assert_identical(stored(tmp_path, task).data, stored(tmp_path, task).data)
    changes = {
        "closure": lambda: box.insert(0, 2.0),
        "class": lambda: monkeypatch.setattr(Settings, "scale", 2.0),
        "fitted object": lambda: scaler.fit([[0], [4]]),
    }
    changes[what]()
    with pytest.raises(og.StoreError, match="loss or metrics have changed"):
        stored(tmp_path, task)


def test_a_store_of_a_value_that_the_code_singles_out_can_be_extended(tmp_path):
    for decay in (0, 0.1):
        space = og.grid(learning_rate=[0.1], weight_decay=[decay])
        sweep(parabola(), optax.adamw, space, steps=1, store=tmp_path)
    np.testing.assert_allclose(
        og.load(tmp_path).data.train_loss[0, :, 0, 0], [0.405, 0.39605], 1e-4
    )


def test_rewrites_and_the_tracing_of_an_axis_are_no_part_of_the_identity(
    tmp_path, monkeypatch, trained
):
    def run(*values):
        space = og.grid(momentum=values, learning_rate=[0.01, 0.1], dropout=[0.1])
        return sweep(og.tasks.digits_cnn, og.sgd, space, steps=2, store=tmp_path)

    first = run(0.5, 0.9).data.val_loss
    trained.clear()
    monkeypatch.setattr(Target, "is_cpu", False)
    extended = run(0.5, 0.9, None).data.val_loss
    assert sorted(trained) == [(4, 0, 0), (5, 0, 0)]
    np.testing.assert_array_equal(extended[:2], first)
    np.testing.assert_array_equal(og.load(tmp_path).data.val_loss, extended)


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_another_store_is_named_and_left_out(tmp_path, version):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    shutil.copytree(VERSION_1, ours) if version == 1 else stored(ours, seeds=1)
    expected = og.load(ours).data
    stored(theirs, rates=[1e-3, 2e-3, 3e-3], seeds=1)
    shutil.copy(next(theirs.glob("results-*")), ours / "results-stray.npz")
    with pytest.warns(UserWarning, match=r"results-stray\.npz has runs of another store"):
        xr.testing.assert_identical(og.load(ours).data, expected)


@pytest.mark.parametrize("name", ["sweep.json", "sweep.copy.json"])
def test_the_newer_manifest_serves(tmp_path, trained, name):
    stored(tmp_path, rates=RATES[:1], seeds=1)
    older = (tmp_path / name).read_bytes()
    whole = stored(tmp_path).data
    (tmp_path / name).write_bytes(older)
    trained.clear()
    xr.testing.assert_identical(og.load(tmp_path).data, whole)
    xr.testing.assert_identical(stored(tmp_path).data, whole)
    assert not trained


@pytest.mark.parametrize(("which", "shape"), [("data", 4), ("closes over", 4), ("closes over", ())])
def test_an_array_that_changed_in_place_is_never_trained_on(tmp_path, which, shape):
    x, scale = np.ones(4, np.float32), np.ones(shape, np.float32)
    task = og.Task(lambda key: 0.0, lambda w, x, key: jnp.mean((w - x * scale) ** 2), x)
    stored(tmp_path, task, keep="nothing")
    resumed = stored(tmp_path, task, keep="nothing")
    (x if which == "data" else scale)[...] = 9
    with pytest.raises(ValueError, match=f"{which} has changed since"):
        resumed.params()


def test_a_float64_sweep_gives_its_model_outside_the_context(tmp_path):
    with jax.enable_x64():
        expected = np.asarray(stored(tmp_path, parabola()).params())
        resumed = stored(tmp_path, parabola())
    assert expected.dtype == np.float64
    assert np.asarray(resumed.params()) == expected


def test_a_second_writer_is_refused(tmp_path, monkeypatch):
    refusals, add = [], store.Store.add

    def intrude(self, reports):
        if not refusals:
            with pytest.raises(og.StoreError, match="Another sweep is writing") as refusal:
                stored(tmp_path)
            refusals.append(refusal)
        add(self, reports)

    monkeypatch.setattr(store.Store, "add", intrude)
    assert stored(tmp_path).is_complete
    assert refusals


@pytest.mark.parametrize("damage", ["truncate", "flip"])
@pytest.mark.parametrize("pattern", ["results-*", "sweep.json"])
def test_a_damaged_file_is_named_and_the_rest_loads(tmp_path, damage, pattern):
    stored(tmp_path, seeds=1)
    (victim,) = tmp_path.glob(pattern)
    whole = stored(tmp_path)
    data = bytearray(victim.read_bytes())
    data[data.index(b"NUMPY" if victim.suffix == ".npz" else b"0.03") + 3] ^= 1
    victim.write_bytes(data[:100] if damage == "truncate" else data)
    with pytest.warns(UserWarning, match=victim.name):
        finished = og.load(tmp_path).data.finished
    assert finished.sum("lr").values.tolist() == [0 if victim.suffix == ".npz" else 3, 3]
    with pytest.warns(UserWarning, match=victim.name):
        xr.testing.assert_allclose(stored(tmp_path).data, whole.data, rtol=1e-4)
    # Any further warning would be an error.
    assert og.load(tmp_path).is_complete


def test_a_full_disk_stops_the_sweep_and_it_resumes_in_the_middle(tmp_path, monkeypatch, trained):
    def optimizer(lr):
        # Keys and bfloat16 are the kinds of state that a file does not hold as they are.
        return optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.adam(lr, mu_dtype=jnp.bfloat16))

    expected, write, written = stored(None, optimizer=optimizer), files.write_reports, []

    def fill_up(file, reports):
        written.append(reports)
        if len(written) > 1:
            file.write(b"half a file")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, reports)

    with monkeypatch.context() as patch:
        patch.setattr(engine, "_SNAPSHOT_SECONDS", -1e3)
        patch.setattr(files, "write_reports", fill_up)
        with pytest.raises(OSError, match="No space"):
            stored(tmp_path, optimizer=optimizer)
    assert not og.load(tmp_path).is_complete
    trained.clear()
    xr.testing.assert_identical(stored(tmp_path, optimizer=optimizer).data, expected.data)
    assert any(start > 0 for _, _, start in trained)
    assert not [*tmp_path.glob("snapshot*"), *tmp_path.glob("*.partial")]


def test_a_version_1_store_opens_and_a_newer_one_is_refused(tmp_path):
    path = shutil.copytree(VERSION_1, tmp_path / "store")
    data = og.load(path).data
    np.testing.assert_allclose(data.train_loss.sel(lr=0.5, seed=1), 0.25**data.step / 2)
    np.testing.assert_allclose(data.grad_norm.sel(lr=0.5, seed=1), 0.5 ** data["update"])
    assert data.diverged_at.sel(lr=1025).values.tolist() == [7, 7]
    before = contents(path)
    with pytest.raises(og.StoreError, match=r"format version 1.*og\.load still opens it"):
        stored(path)
    assert contents(path) == before
    (path / "sweep.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(og.StoreError, match="format version 3"):
        og.load(path)


# Seven configurations and three seeds divide evenly among neither two processes nor four devices.
LONG = {
    "rates": [1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3],
    "seeds": 3,
    "steps": 400,
    "eval_every": 10,
}
SCRIPT = """
import json, signal, sys, time, jax
signal.signal(signal.SIGINT, signal.default_int_handler)
path, delay, *cluster = sys.argv[1:]
if cluster:
    address, rank = cluster
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
from optgrad.sweeps.execution import engine
from optgrad.sweeps.execution import pacing
from optgrad.sweeps.execution import trainer
from tests.sweeps.records.test_store import LONG, stored
pacing._GATHERED_SECONDS = 0
engine._SNAPSHOT_SECONDS, train, used = 0.1, trainer.Trainer.train, set()
def slowly(self, *arguments):
    used.add(self.compiled.device.id)
    for carry in train(self, *arguments):
        time.sleep(float(delay))
        yield carry
trainer.Trainer.train = slowly
losses = stored(path, **LONG).data.val_loss.values.tolist()
print(json.dumps([losses, len(used)]))
"""


def start(path, delay, *cluster, devices=1):
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    return start_python(SCRIPT, path, delay, *cluster, **environment)


def results_of(process):
    return json.loads(output_of(process).splitlines()[-1])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_sweep_resumes_on_another_number_of_devices(tmp_path, trained, how):
    process = start(tmp_path, 0.2, devices=4 if how == signal.SIGKILL else 1)
    try:
        while not any(tmp_path.glob("snapshot-*.npz")):
            assert process.poll() is None, process.communicate()[1]
            time.sleep(0.02)
    finally:
        process.send_signal(how)
        process.communicate()
    assert not og.load(tmp_path).is_complete
    resumed = stored(tmp_path, **LONG)
    assert any(start > 0 for _, _, start in trained)
    xr.testing.assert_allclose(resumed.data, stored(None, **LONG).data, rtol=1e-4)


@pytest.mark.slow
def test_runs_spread_over_all_devices(tmp_path):
    losses, devices = results_of(start(tmp_path, 0, devices=4))
    assert devices == 4
    np.testing.assert_allclose(losses, stored(None, **LONG).data.val_loss, rtol=1e-4)


@pytest.mark.slow
def test_two_processes_share_a_sweep(tmp_path):
    addresses = socket.getaddrinfo(socket.gethostname(), None)
    if not all(ipaddress.ip_address(each[4][0]).is_loopback for each in addresses):
        pytest.skip("JAX's CPU collectives bind the host name's address, which is not loopback.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    stored(tmp_path, **LONG | {"rates": LONG["rates"][:2], "seeds": 1})
    processes = [start(tmp_path, 0, address, rank) for rank in range(2)]
    try:
        (first, used_first), (second, used_second) = map(results_of, processes)
    finally:
        for process in processes:
            process.kill()
    assert first == second == og.load(tmp_path).data.val_loss.values.tolist()
    assert used_first == used_second == 1
    np.testing.assert_allclose(first, stored(None, **LONG).data.val_loss, rtol=1e-4)
