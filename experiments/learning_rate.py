"""Rates that are too small, right and too large, and where divergence begins."""

import jax
import numpy as np

import optgrad as og
from experiments.script import main


def run(figure, quick):
    curves, sensitivity, edge = figure.subplots(1, 3)
    task = og.tasks.digits(initializer=jax.nn.initializers.normal(0.01))
    rates = og.grid(learning_rate=og.log_range(1e-3, 10, 9 if quick else 33))
    result = og.sweep(task, og.sgd, rates, steps=300, seeds=3, eval_every=10)
    best, losses = result.best(), result.data.val_loss.mean("seed", skipna=False)
    right = best.hyperparams["learning_rate"]
    shown = [1e-3, right, float(losses.learning_rate.sel(learning_rate=3.2, method="nearest"))]
    result.plot_curves(by="learning_rate", learning_rate=shown, ax=curves)
    result.plot_sensitivity("learning_rate", ax=sensitivity)
    first, finals = float(losses[0, 0]), losses.sel(learning_rate=shown, step=300).values
    print(f"The first loss is {first:.4f}, and ln 10 is {np.log(10):.4f}.")
    print(
        "Final validation loss:",
        *(f"{v:.3g} at {lr:.2g};" for lr, v in zip(shown, finals, strict=True)),
    )

    # Least squares is quadratic, so its sharpness is the same everywhere.
    fit = og.tasks.polynomial()
    limit = 2 / float(og.sharpness(fit.loss, fit.init(jax.random.key(0)), fit.train, None))
    multiples = og.grid(multiple=np.linspace(0.9, 1.1, 40))
    near = og.sweep(
        fit, lambda multiple: og.sgd(multiple * limit), multiples, steps=300, eval_every=300
    )
    loss = near.data.train_loss.sel(seed=0)
    onset = float(loss.multiple[~(loss[:, -1] < loss[:, 0])].min())
    edge.semilogy(loss.multiple, loss[:, -1])
    edge.axvline(1, color="0.5", linestyle=":")
    edge.set(xlabel="rate / (2 / sharpness)", ylabel="train_loss", title="Least squares")
    curves.set_title("Digits: three rates")
    sensitivity.set_title("Digits: all rates")
    print(f"On least squares the loss first grows at {onset:.3f} × 2 / sharpness.")
    return first, finals, onset


if __name__ == "__main__":
    main(run)
