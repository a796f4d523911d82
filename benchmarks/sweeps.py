"""The whole first call of `og.sweep`, compilation included, against hand-written Optax.

Run `python -m benchmarks.sweeps [--rivals] [--repeats N] [CASE ...]`.
"""

import argparse
import functools
import os
import statistics

import jax
import jax.numpy as jnp
import optax

import optgrad as og
from benchmarks import architectures, handwritten
from benchmarks.models import cnn, mlp, module_mlp, recurrent, transformer
from benchmarks.timing import in_new_process, interleaved, print_header, print_row, seconds

# name: (task, learning rates, seeds, steps). Each takes the baseline 5 s or more on two cores.
CASES = {
    "mlp-2-16-16-2": (lambda: mlp([2, 16, 16, 2], 32), 128, 4, 3000),
    "mlp-64-64-10": (lambda: mlp([64, 64, 10], 64), 64, 4, 1000),
    "mlp-40-100-100-10": (lambda: mlp([40, 100, 100, 10], 100), 32, 2, 1000),
    "mlp-784-128-10": (lambda: mlp([784, 128, 10], 128), 32, 2, 200),
    "cnn-28-8-16": (lambda: cnn(28, [1, 8, 16], 32), 16, 2, 60),
    "dropout-64-128-10": (lambda: mlp([64, 128, 10], 64, dropout=0.2), 40, 3, 1000),
    "dropout-20-50x3-3": (lambda: mlp([20, 50, 50, 50, 3], 16, 0.1, jnp.tanh), 50, 3, 1500),
    "batch8-128-256-256-10": (lambda: mlp([128, 256, 256, 10], 8), 24, 2, 600),
    "softmax-100-10": (lambda: mlp([100, 10], 256, examples=20000), 100, 3, 1500),
    "cnn-pool-dropout": (lambda: cnn(16, [3, 16, 32], 32, pool=True, dropout=0.2), 8, 2, 25),
    **{
        f"{library}-batchnorm-dropout": (functools.partial(module_mlp, library), 32, 3, 800)
        for library in ("linen", "nnx", "equinox")
    },
    "transformer": (lambda: transformer(16, 32, 4, 16), 16, 2, 400),
    "recurrent": (lambda: recurrent(20, 32, 32), 32, 2, 800),
}
# These are outside the mean, and the engine's constants were not chosen for them.
OTHERS = {
    "residual-mlp": (architectures.residual_mlp, 22, 3, 900),
    "residual-cnn": (architectures.residual_cnn, 8, 2, 100),
    "gru": (architectures.gru, 18, 2, 600),
    "language-model": (architectures.language_model, 12, 2, 500),
    "autoencoder": (architectures.autoencoder, 10, 1, 600),
}
RIVALS = [("map", None), ("map", 8), ("shard_map", None)]


def first_call(case, strategy, width=None):
    if strategy == "shard_map":
        jax.config.update("jax_num_cpu_devices", os.cpu_count())
    make_task, count, seeds, steps = (CASES | OTHERS)[case]
    task, rates = make_task(), og.log_range(1e-4, 1e-2, count)
    jax.block_until_ready(jnp.zeros(1) + 1)
    if strategy == "optgrad":
        space = og.grid(learning_rate=rates)
        return seconds(
            lambda: og.sweep(task, og.adamw, space, steps=steps, seeds=seeds, progress=False)
        )
    return seconds(
        lambda: handwritten.sweep(task, optax.adamw, rates, seeds, steps, strategy, width)
    )


def warmup_grid(strategy):
    """48 points of peak rate × warmup length, which a stock Optax schedule cannot trace."""
    task, steps = og.tasks.digits(), 500
    peaks, warmups = og.log_range(1e-4, 1e-1, 8).tolist(), [5, 10, 25, 50, 100, 200]
    jax.block_until_ready(jnp.zeros(1) + 1)

    def ours():
        def optimizer(peak, warmup):
            return og.adamw(og.warmup_cosine(peak, warmup, steps))

        og.sweep(task, optimizer, og.grid(peak=peaks, warmup=warmups), steps=steps, progress=False)

    def point(peak, warmup):
        schedule = optax.warmup_cosine_decay_schedule(0, peak, warmup, steps)
        run = handwritten.training_run(task, lambda _: optax.adamw(schedule), steps)
        return jax.jit(run)(0, jax.random.key(0), (task.train, task.validation))

    if strategy == "optgrad":
        return seconds(ours)
    return seconds(lambda: [point(peak, warmup) for peak in peaks for warmup in warmups])


def _timer(*arguments):
    return functools.partial(in_new_process, "benchmarks.sweeps", *arguments)


def compare(title, cases, repeats, rivals):
    columns = ["Case", "Runs × steps", "optgrad, s", "`vmap`, s", "Speed-up"]
    print_header(title, *columns, *(["Best rival", "Speed-up"] if rivals else []))
    ratios = []
    for case, (_, count, seeds, steps) in cases.items():
        strategies = [("optgrad", None), ("vmap", None), *(RIVALS if rivals else [])]
        # `shard_map` needs an equal share for each core, and Equinox's BatchNorm state fails its
        # own type check there.
        if count % os.cpu_count() or "equinox" in case:
            strategies = [s for s in strategies if s[0] != "shard_map"]
        times = interleaved({s: _timer("first_call", case, *s) for s in strategies}, repeats)
        ours, baseline = times.pop(strategies[0]), times[strategies[1]]
        best = min(times, key=times.get)
        ratios.append((baseline / ours, times[best] / ours))
        against = [f"{best[0]} {best[1] or ''}".strip(), ratios[-1][1]] if rivals else []
        print_row(case, f"{count * seeds} × {steps}", ours, baseline, ratios[-1][0], *against)
    means = [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
    print_row("Geometric mean", "", "", "", means[0], *(["", means[1]] if rivals else []))


def main(cases=(), repeats=3, rivals=False):
    for title, known in {"Sweeps": CASES, "Other architectures": OTHERS}.items():
        if chosen := {name: case for name, case in known.items() if not cases or name in cases}:
            compare(title, chosen, repeats, rivals)
    if not cases or "warmup" in cases:
        times = interleaved({s: _timer("warmup_grid", s) for s in ("optgrad", "optax")}, repeats)
        ours, stock = times.values()
        print(f"\nPeak × warmup: {ours:.3g} s against {stock:.3g} s, {stock / ours:.3g}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES | OTHERS)}, warmup"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rivals", action="store_true", help="also time the hand-tuned rivals")
    main(**vars(parser.parse_args()))
