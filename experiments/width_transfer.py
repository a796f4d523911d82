"""Adam's best rate at several widths, with and without the maximal update parametrization, μP."""

import jax
import jax.numpy as jnp

import optgrad as og
from experiments.script import main

BASE_WIDTH = 16


def task(width):
    """Digits, by two hidden layers. The output layer starts at zero, as μP allows."""
    digits = og.tasks.digits(width, depth=2)

    def init(key):
        *hidden, output = digits.init(key)
        return [*hidden, jax.tree.map(jnp.zeros_like, output)]

    return og.Task(init, digits.loss, digits.train, batch_size=32)


def mup(name, w):
    """The rate falls with the width for each matrix whose input grows with it."""
    return BASE_WIDTH / len(w) if name in ("1/w", "2/w") else 1


OPTIMIZERS = {
    "standard": lambda lr: og.adam(lr),
    "μP": lambda lr: og.chain(og.adam(lr), og.scale_by_leaf(mup)),
}


def run(figure, quick):
    widths = [BASE_WIDTH, 256] if quick else [BASE_WIDTH, 64, 256, 1024]
    space = og.grid(width=widths, lr=og.log_range(2**-12, 2**-1, 12 if quick else 23))
    result = og.sweep(task, OPTIMIZERS, space, steps=40, seeds=2 if quick else 6)
    drifts = {}
    for name, ax in zip(OPTIMIZERS, figure.subplots(1, 2, sharey=True), strict=True):
        result.plot_sensitivity("lr", by="width", optimizer=name, ax=ax).set_title(name)
        rates = [x.hyperparams["lr"] for x in result.best_per("width", optimizer=name).values()]
        drifts[name] = max(rates) / min(rates)
        print(f"{name}: the best rates are", ", ".join(f"{rate:.2g}" for rate in rates))
    print(
        f"Across the widths {widths}, the best rate moves",
        *(f"{x:.2g}-fold ({k})" for k, x in drifts.items()),
    )
    return drifts


if __name__ == "__main__":
    main(run)
