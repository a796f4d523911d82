"""Adam with and without bias correction, and its defaults against tuned values."""

import optgrad as og
from experiments.script import main


def uncorrected(lr):
    """Adam with its two `scale_by_bias_correction` stages deleted."""
    direction = og.divide_by_root(og.scale_by_momentum(0.9), og.mean_square(0.999), 1e-8)
    return og.chain(direction, og.scale_by_learning_rate(lr))


def adam(lr, one_minus_b1=0.1, one_minus_b2=0.001):
    return og.adam(lr, 1 - one_minus_b1, 1 - one_minus_b2)


def run(figure, quick):
    first_steps, tuning = figure.subplots(1, 2)
    task, both = og.tasks.digits(), {"Adam": adam, "uncorrected": uncorrected}
    start = og.sweep(task, both, og.grid(lr=[1e-3]), steps=100, seeds=3, probes=[og.update_norm])
    start.plot_curves("update_norm", ax=first_steps).set_title("The first steps at rate 0.001")
    norms = start.data.update_norm.mean(["lr", "seed"])
    ratio = (norms[1] / norms[0]).values
    print(
        f"Uncorrected steps are {ratio[0]:.2f} times as long at first, and up to {ratio.max():.1f}."
    )

    spaces = {
        "defaults": og.grid(lr=[1e-3, 5e-4]),
        "rate tuned": og.grid(lr=og.log_range(1e-4, 0.1, 4 if quick else 16)),
        "all tuned": og.sobol(
            4 if quick else 128,
            lr=og.log_uniform(1e-4, 0.1),
            one_minus_b1=og.log_uniform(0.01, 0.5),
            one_minus_b2=og.log_uniform(1e-4, 0.1),
        ),
    }
    steps = 100 if quick else 500
    result = og.sweep(
        task, dict.fromkeys(spaces, adam), spaces, steps=steps, seeds=3, eval_every=20
    )
    result.plot_curves(ax=tuning).set_title("Defaults against tuned values")
    winners = result.best_per("optimizer") | {
        "rate 5e-4": result.best(optimizer="defaults", lr=5e-4)
    }
    for name, best in winners.items():
        print(f"{name}: {best}, test loss {best.metrics['test_loss']:.3f}")
    return ratio, winners


if __name__ == "__main__":
    main(run)
