"""The best rate against the batch size at a fixed number of epochs, and the linear scaling rule."""

import numpy as np

import optgrad as og
from experiments.script import main


def run(figure, quick):
    heatmap, scaling = figure.subplots(1, 2)
    sizes = [7, 21, 399] if quick else [2, 4, 8, 16, 32, 64, 128, 256, 512]
    space = og.grid(batch_size=sizes, learning_rate=og.log_range(1e-3, 10, 17 if quick else 33))
    result = og.sweep(og.tasks.digits, og.sgd, space, epochs=10, seeds=3 if quick else 8)
    result.plot_heatmap("batch_size", "learning_rate", ax=heatmap).set_title(
        "SGD on digits, 10 epochs"
    )
    winners = result.best_per("batch_size").values()
    rates = np.array([best.hyperparams["learning_rate"] for best in winners])
    rule = np.array([og.scale_for_batch_size(rates[0], size, sizes[0]) for size in sizes])
    scaling.loglog(sizes, rates, "o-", label="best rate")
    scaling.loglog(sizes, rule, ":", color="0.5", label="linear scaling rule")
    scaling.set(xlabel="batch_size", ylabel="learning_rate", title="Where the rule ends")
    scaling.legend(frameon=False)
    for size, rate, best in zip(sizes, rates, winners, strict=True):
        print(f"batch {size}: best rate {rate:.2g}, test loss {best.metrics['test_loss']:.3f}")
    last = max(size for size, share in zip(sizes, rates / rule, strict=True) if share > 0.5)
    print(f"The best rate is within a factor of 2 of the rule up to batches of {last}.")
    return rates / rule


if __name__ == "__main__":
    main(run)
