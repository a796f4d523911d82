"""Six optimizers on four surfaces, and noise leaving a saddle."""

import jax
import jax.numpy as jnp
import numpy as np

import optgrad as og
from experiments.script import main


def two_wells(p):
    return p[0] ** 4 / 4 - p[0] ** 2 / 2 + 0.3 * p[0] + p[1] ** 2


SURFACES = {
    "ill-conditioned bowl": (og.tasks.bowl(), (-2.3, 0.8), (-1.2, 1.3)),
    "saddle": (og.tasks.saddle(), (-0.5, 1.2), (-1, 1)),
    "shallow local minimum": (og.tasks.surface(two_wells, (2, 1)), (-2, 2.2), (-1.1, 1.2)),
    "Rosenbrock": (og.tasks.rosenbrock(), (-1.6, 1.6), (-0.7, 1.7)),
}
OPTIMIZERS = {
    "random search": lambda lr: og.random_search(lr),
    "gradient descent": lambda lr: og.sgd(lr),
    "momentum": lambda lr: og.sgd(lr, 0.9),
    "RMSProp": lambda lr: og.rmsprop(lr),
    "Adam": lambda lr: og.adam(lr),
    "Newton": lambda: og.newton(),
}
POSITION = {"x": lambda params: params[0], "y": lambda params: params[1]}


def contours(ax, title, task, xs, ys):
    x, y = np.meshgrid(np.linspace(*xs, 150), np.linspace(*ys, 150))
    z = jax.jit(task.loss)(jnp.stack([x, y]), None, None)
    ax.contour(x, y, np.log(z - z.min() + 0.02), 14, colors="0.85", linewidths=0.6, linestyles="-")
    ax.set(title=title, xlim=xs, ylim=ys, xticks=[], yticks=[])


def run(figure, quick):
    figure.set_size_inches(10, 6)
    axes, finals = figure.subplots(2, 3).ravel(), {}
    rates = og.grid(lr=og.log_range(1e-4, 0.3, 15))
    for ax, name in zip(axes, ["saddle"] if quick else SURFACES, strict=False):
        result = og.sweep(SURFACES[name][0], OPTIMIZERS, rates, steps=100, probes=POSITION)
        contours(ax, name, *SURFACES[name])
        winners = result.best_per("optimizer")
        for optimizer, best in winners.items():
            path = result.data.sel(best.hyperparams).sel(seed=0)
            x, y = (path[k].values.reshape(-1, 100)[0] for k in "xy")
            (line,) = ax.plot(x, y, linewidth=1, label=optimizer)
            ax.plot(x[-1], y[-1], "o", color=line.get_color(), markersize=5)
        finals[name] = {optimizer: best.value for optimizer, best in winners.items()}
        print(f"{name}, loss after 100 steps:", *(f"{k} {v:.2g};" for k, v in finals[name].items()))

    noises = og.grid(noise=[0, 0.1])
    noisy = og.sweep(
        og.tasks.saddle, og.sgd(0.05), noises, steps=100, seeds=8, probes=POSITION
    ).data
    contours(axes[4], "gradient descent with noise, 8 seeds", *SURFACES["saddle"])
    axes[4].plot(noisy.x[1].T, noisy.y[1].T, color="C1", linewidth=0.7)
    axes[5].legend(*axes[0].get_legend_handles_labels(), loc="center", frameon=False)
    axes[5].axis("off")
    escaped = (noisy.train_loss < -0.2).sum(["seed", "step"]).values.tolist()
    print(f"Seeds that leave the saddle: {escaped[0]} of 8 without noise, {escaped[1]} with it.")
    return finals, escaped


if __name__ == "__main__":
    main(run)
