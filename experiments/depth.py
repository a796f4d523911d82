"""Signals and gradients through 10 layers, by initializer and activation, and which ones train."""

from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np

import optgrad as og
from experiments.script import main

DEPTH = 10
INITIALIZERS = {
    "zero": nn.initializers.zeros,
    "Gaussian 0.01": nn.initializers.normal(0.01),
    "Xavier": nn.initializers.xavier_normal(),
    "He": nn.initializers.he_normal(),
}
ACTIVATIONS = {"sigmoid": nn.sigmoid, "tanh": nn.tanh, "ReLU": nn.relu, "leaky ReLU": nn.leaky_relu}


class Deep(nn.Module):
    width: int
    initializer: Callable
    activation: Callable

    @nn.compact
    def __call__(self, x):
        for _ in range(DEPTH):
            x = self.activation(nn.Dense(self.width, kernel_init=self.initializer)(x))
            self.sow("intermediates", "spread", x.std(axis=0).mean())
        return nn.Dense(10, kernel_init=self.initializer)(x)


def run(figure, quick):
    digits, width = og.tasks.digits(), 32 if quick else 500
    initializers = {
        k: v for k, v in INITIALIZERS.items() if not quick or k in ("Gaussian 0.01", "He")
    }
    activations = {"ReLU": nn.relu} if quick else ACTIVATIONS

    def task(initializer, activation):
        held_out = {"validation": digits.validation, "test": digits.test}
        model = Deep(width, initializer, activation)
        return og.tasks.from_linen(model, digits.train, batch_size=32, **held_out)

    def profile(initializer, activation):
        """Each layer's spread over the examples and its gradient's norm, before training."""
        made = task(initializer, activation)
        params, state = made.init(jax.random.key(0))
        model, (x, _) = Deep(width, initializer, activation), digits.validation
        seen = model.apply({"params": params}, x, mutable="intermediates")[1]["intermediates"]
        grads = jax.grad(lambda p: made.loss(p, state, digits.validation, None)[0])(params)
        return seen["spread"], [og.grad_norm(grads[f"Dense_{i}"]["kernel"]) for i in range(DEPTH)]

    space = og.grid(initializer=initializers, activation=activations, lr=[0.003, 0.03])
    result = og.sweep(task, lambda lr: og.sgd(lr, 0.9), space, steps=150 if quick else 60, seeds=2)
    figure.set_size_inches(10, 5)
    axes, findings = figure.subplots(2, 4, sharex=True, sharey="row"), {}
    for column, (activation, function) in zip(axes.T, activations.items(), strict=False):
        for name, initializer in initializers.items():
            profiles = np.array(profile(initializer, function))
            accuracy = result.best(initializer=name, activation=activation).metrics["test_accuracy"]
            for ax, values in zip(column, profiles, strict=True):
                ax.semilogy(
                    range(1, DEPTH + 1),
                    np.where(values > 0, values, np.nan),
                    ".-",
                    label=f"{name}: {accuracy:.0%}",
                )
            findings[activation, name] = profiles[0, -1], accuracy
            print(f"{activation}, {name}: last spread {profiles[0, -1]:.1e}, test {accuracy:.0%}")
        column[0].set_title(activation)
        column[1].set_xlabel("layer")
        column[0].legend(title="test accuracy", frameon=False, fontsize="small", loc="lower left")
    axes[0, 0].set(ylabel="spread of activations", ylim=(1e-14, 3))
    axes[1, 0].set_ylabel("gradient norm")
    return findings


if __name__ == "__main__":
    main(run)
