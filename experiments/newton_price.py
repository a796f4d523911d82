"""Newton against first-order methods in steps and seconds, and how its costs grow with P."""

import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optgrad as og
from experiments.script import main

OPTIMIZERS = {
    "gradient descent": lambda lr: og.sgd(lr),
    "momentum": lambda lr: og.sgd(lr, 0.95),
    "Adam": lambda lr: og.adam(lr),
    "Newton": lambda: og.newton(),
}


def seconds(function, *arguments):
    jax.block_until_ready(function(*arguments))
    return min(
        timeit.repeat(lambda: jax.block_until_ready(function(*arguments)), number=1, repeat=3)
    )


def run(figure, quick):
    race, memory, solve = figure.subplots(1, 3)
    x, digit = og.tasks.digits().train
    start = jnp.zeros(64)

    def loss(w, batch=None, key=None):
        """Logistic regression: is the digit odd?"""
        return optax.sigmoid_binary_cross_entropy(x @ w, digit % 2).mean() + 1e-4 * og.l2_penalty(w)

    lowest, counts = float(og.minimize(loss, start).value), {}
    rates = og.grid(lr=og.log_range(0.01, 10, 4 if quick else 13))
    for name, make in OPTIMIZERS.items():
        is_newton = name == "Newton"
        if quick and name in ("momentum", "Adam"):
            continue
        space, steps = (og.grid(), 12) if is_newton else (rates, 300 if quick else 3000)
        result = og.sweep(og.Task(lambda key: start, loss), make, space, steps=steps, eval_every=1)
        needed = result.steps_to(lowest + 1e-5).sel(seed=0)
        tuned = (
            {}
            if is_newton
            else {
                "lr": float(
                    needed.idxmin() if needed.min() < np.inf else result.best().hyperparams["lr"]
                )
            }
        )
        counts[name], curve = float(needed.min()), result.data.train_loss.sel(tuned).sel(seed=0)
        curve = curve.sel(step=slice(counts[name]))
        race.loglog(curve.step[1:], np.maximum(curve[1:] - lowest, 1e-7), label=name)
        timed = functools.partial(
            og.minimize, loss, optimizer=make(**tuned), max_steps=int(min(counts[name], steps))
        )
        took = "" if quick else f" and {1e3 * seconds(jax.jit(timed), start):.1f} ms"
        print(f"{name}: {counts[name]:.0f} steps{took} to come within 1e-5 of the minimum")
    race.set(xlabel="step", ylabel="loss above the minimum", title="Logistic regression, P = 64")
    race.legend(frameon=False, fontsize="small", loc="lower center")

    sizes, megabytes, times = [200, 400] if quick else [500, 1000, 2000, 4000, 8000], [], []
    for size in sizes:
        hessian = jax.jit(og.hessian(lambda w: jnp.sum(jnp.cosh(w)) + jnp.mean(w) ** 2))
        used = hessian.lower(jnp.zeros(size)).compile().memory_analysis()
        megabytes.append(used.output_size_in_bytes / 1e6)
        matrix, factor = hessian(jnp.zeros(size)), jax.scipy.linalg.cho_factor
        times.append(
            seconds(
                jax.jit(lambda h, factor=factor: jax.scipy.linalg.cho_solve(factor(h), h[0])),
                matrix,
            )
        )
    powers = [
        np.polyfit(np.log(sizes[-3:]), np.log(each[-3:]), 1)[0] for each in (megabytes, times)
    ]
    panels = (memory, megabytes, "MB", "The Hessian"), (solve, times, "seconds", "The solve")
    for (ax, values, unit, title), power in zip(panels, powers, strict=True):
        ax.loglog(sizes, values, "o-")
        ax.set_xticks(sizes, map(str, sizes))
        ax.set_xticks([], minor=True)
        ax.set(xlabel="parameters P", ylabel=unit, title=f"{title} grows as P^{power:.1f}")
        print(
            f"{title} takes {values[-1]:.3g} {unit} at P = {sizes[-1]}, and grows as P^{power:.2f}."
        )
    return counts, powers[0]


if __name__ == "__main__":
    main(run)
