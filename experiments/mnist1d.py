"""The MNIST-1D table of Greydanus and Kobak, and what a tuned warmup-cosine AdamW adds."""

import numpy as np

import optgrad as og
from experiments.script import main

# Test accuracies in percent, with the features in order and shuffled.
PUBLISHED = {"logistic": (32, 32), "mlp": (68, 68), "cnn": (94, 56)}


def run(figure, quick):
    steps, seeds = (800, 1) if quick else (6000, 3)
    models = ["logistic", "cnn"] if quick else list(PUBLISHED)
    space = og.grid(model=models, shuffled=[False, True])
    plain = og.sweep(og.tasks.mnist1d, og.adam(1e-2), space, steps=steps, seeds=seeds)
    ours = 100 * plain.data.test_accuracy.mean(["seed", "step"]).values
    tuned = og.sweep(
        og.tasks.mnist1d,
        lambda lr, decay: og.adamw(og.warmup_cosine(lr, steps // 10, steps), weight_decay=decay),
        og.grid(
            model=models[:1] if quick else models, lr=[0.003, 0.01, 0.03], decay=[0.03, 0.1, 0.3, 1]
        ),
        steps=steps,
        seeds=seeds,
    ).best_per("model", "accuracy")
    gains = [100 * best.metrics["test_accuracy"] for best in tuned.values()]
    published = np.array([PUBLISHED[model] for model in models])
    for column, (ax, title) in enumerate(
        zip(figure.subplots(1, 2, sharey=True), ["MNIST-1D", "Shuffled features"], strict=True)
    ):
        series = {"published": published[:, column], "Adam, as published": ours[:, column]}
        series |= {} if column else {"tuned AdamW": gains}
        for place, (label, values) in enumerate(series.items()):
            ax.bar_label(
                ax.bar(np.arange(len(values)) + place / 4, values, 0.23, label=label), fmt="%.0f"
            )
            print(
                f"{title}, {label}:",
                *(f"{m} {v:.1f}%" for m, v in zip(models, values, strict=False)),
            )
        ax.set_xticks(np.arange(len(models)) + (len(series) - 1) / 8, models)
        ax.set(title=title, ylabel="" if column else "test accuracy, %")
    figure.axes[0].legend(frameon=False)
    return ours, published


if __name__ == "__main__":
    main(run)
