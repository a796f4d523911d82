"""Standardized inputs, dropout, batch normalization and an ensemble, against a plain network."""

import flax.linen as nn
import jax
import numpy as np

import optgrad as og
from experiments.script import main

VARIANTS = ["plain", "standardized", "dropout", "batch norm"]


class Network(nn.Module):
    variant: str

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(128)(x)
        if self.variant == "batch norm":
            x = nn.BatchNorm(not train, momentum=0.9)(x)
        x = nn.Dropout(0.5 if self.variant == "dropout" else 0, deterministic=not train)(nn.relu(x))
        return nn.Dense(10)(x)


def task(variant):
    """Digits with only 200 training examples, so that there is something to overfit."""
    digits = og.tasks.digits(standardize=variant == "standardized")
    train = jax.tree.map(lambda array: array[:200], digits.train)
    held_out = {"validation": digits.validation, "test": digits.test}
    return og.tasks.from_linen(Network(variant), train, batch_size=40, **held_out)


def run(figure, quick):
    curves, bars = figure.subplots(1, 2)
    variants, steps = (["plain", "dropout"], 300) if quick else (VARIANTS, 1000)
    result = og.sweep(
        task,
        lambda lr: og.adam(og.cosine_decay(lr, steps)),
        og.grid(variant=variants, lr=og.log_range(1e-4, 0.1, 4 if quick else 13)),
        steps=steps,
        seeds=3 if quick else 10,
        eval_every=50,
    )
    result.plot_curves(by="variant", ax=curves).set_title("Each with its rate tuned")
    finals = {
        name: result.data.sel(best.hyperparams).sel(step=steps)
        for name, best in result.best_per("variant").items()
    }
    losses = {name: data.test_loss.values for name, data in finals.items()}
    accuracies = {name: float(data.test_accuracy.mean()) for name, data in finals.items()}

    x, y = task("plain").test
    predict = result.ensemble(
        lambda v, x: nn.softmax(Network("plain").apply(v, x, False)), variant="plain"
    )
    chances = np.asarray(predict(x))
    losses["ensemble"] = -np.log(chances[np.arange(len(y)), y]).mean(keepdims=True)
    accuracies["ensemble"] = np.mean(chances.argmax(1) == y)
    for place, (name, values) in enumerate(losses.items()):
        bars.bar(name, values.mean(), alpha=0.5)
        bars.plot(np.full(len(values), place), values, "k.", markersize=3)
        print(f"{name}: test loss {values.mean():.3f}, accuracy {accuracies[name]:.1%}")
    bars.set(ylabel="test_loss", title="Mean and single seeds")
    return {name: values.mean() for name, values in losses.items()}


if __name__ == "__main__":
    main(run)
