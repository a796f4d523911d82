"""Ridge and lasso on an overfitted polynomial, and a decision boundary as the penalty grows."""

import jax
import numpy as np

import optgrad as og
from experiments.script import main

RATE = 0.5
PENALTIES = {
    "ridge": lambda strength: og.chain(og.add_l2_penalty(strength, og.matrices_only), og.sgd(RATE)),
    "lasso": lambda strength: og.chain(
        og.sgd(RATE), og.proximal_l1(strength, RATE, og.matrices_only)
    ),
}


def run(figure, quick):
    figure.set_size_inches(10, 6)
    (errors, *paths), boundaries = figure.subplots(2, 3)
    strengths = og.log_range(1e-6, 1, 13 if quick else 49)
    result = og.sweep(og.tasks.polynomial(), PENALTIES, og.grid(strength=strengths), steps=50_000)
    findings = {}
    for colour, ax, (name, best) in zip(
        ("C0", "C1"), paths, result.best_per("optimizer").items(), strict=True
    ):
        data = result.data.sel(optimizer=name).squeeze()
        errors.loglog(strengths, data.test_loss, colour, label=f"{name}, test")
        errors.loglog(strengths, data.train_loss, f"{colour}--", label=f"{name}, train")
        weights = [result.params(optimizer=name, strength=s)[0]["w"].ravel() for s in strengths]
        ax.semilogx(strengths, weights, linewidth=1)
        ax.axvline(best.hyperparams["strength"], color="0.5", linestyle=":")
        ax.set(title=f"{name} coefficients", xlabel="λ")
        zeros = int((result.params(optimizer=name)[0]["w"] == 0).sum())
        findings[name] = float(data.test_loss[0]), best.metrics["test_loss"], zeros
        print(
            "{}: test error {:.3g} at λ = 1e-6 and {:.3g} tuned, with {} of 15 weights at 0".format(
                name, *findings[name]
            )
        )
    errors.set(title="Degree 15 on 25 points", xlabel="λ", ylabel="squared error")
    errors.legend(frameon=False, fontsize="small")

    task, shown = og.tasks.moons(examples=60), [1e-6, 1e-3, 3e-2]
    network = og.sweep(
        task,
        lambda strength: og.chain(og.add_l2_penalty(strength, og.matrices_only), og.adam(0.02)),
        og.grid(strength=shown),
        steps=3000,
        seeds=3,
    )
    plane = np.stack(np.meshgrid(np.linspace(-2.2, 2.2, 200), np.linspace(-1.5, 1.5, 200)), -1)
    for ax, strength in zip(boundaries, shown, strict=True):
        hidden, out = network.params(strength=strength)
        chance = jax.nn.softmax(np.tanh(plane @ hidden["w"] + hidden["b"]) @ out["w"] + out["b"])
        ax.contourf(
            *plane.transpose(2, 0, 1), chance[..., 1], [0, 0.5, 1], colors=["C0", "C1"], alpha=0.2
        )
        ax.scatter(*task.train[0].T, 12, [f"C{label}" for label in task.train[1]])
        accuracy = network.best(strength=strength).metrics["test_accuracy"]
        ax.set(title=f"20 units, λ = {strength:g}: {accuracy:.0%} on test", xticks=[], yticks=[])
        print(f"20 units at λ = {strength:g}: test accuracy {accuracy:.1%}")
    return findings, network.best().hyperparams["strength"]


if __name__ == "__main__":
    main(run)
