"""Which pairs of per-layer learning rates train a tiny network: 65,536 runs in one call."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import optgrad as og
from experiments.script import main

WIDTH = 8


def init(key):
    first, second = jax.random.split(key)
    return {
        "in": jax.random.normal(first, (WIDTH, WIDTH)),
        "out": jax.random.normal(second, (WIDTH,)),
    }


def predict(params, x, key):
    return jnp.tanh(x @ params["in"] / WIDTH**0.5) @ params["out"] / WIDTH


def per_layer(input_rate, output_rate):
    return og.split({"in": True, "out": False}, og.sgd(input_rate), og.sgd(output_rate))


def run(figure, quick):
    figure.set_size_inches(10, 4.2)
    rng, count = np.random.default_rng(0), 32 if quick else 256
    task = og.tasks.supervised(
        init, predict, (rng.standard_normal((32, WIDTH)), rng.standard_normal(32))
    )
    space = og.grid(
        input_rate=og.log_range(0.1, 1e4, count), output_rate=og.log_range(0.1, 100, count)
    )
    start = time.perf_counter()
    result = og.sweep(task, per_layer, space, steps=500)
    took, data = time.perf_counter() - start, result.data.squeeze()
    losses, failures = figure.subplots(1, 2)
    result.plot_heatmap("input_rate", "output_rate", ax=losses).set_title(
        "The loss after 500 steps"
    )
    mesh = failures.pcolormesh(
        data.input_rate,
        data.output_rate,
        data.diverged_at.T,
        cmap="magma",
        norm="log",
        rasterized=True,
    )
    figure.colorbar(mesh, label="step")
    failures.set(xscale="log", yscale="log", xlabel="input_rate", title="When the run diverged")
    best, diverged = result.best(), float(data.diverged.mean())
    margin = float(data.output_rate.where(data.diverged).min()) / best.hyperparams["output_rate"]
    print(f"{data.diverged.size:,} runs in {took:.0f} s, of which {diverged:.0%} diverged. {best}")
    print(f"Divergence begins at {margin:.2g} times the best output rate.")
    return diverged, best


if __name__ == "__main__":
    main(run)
