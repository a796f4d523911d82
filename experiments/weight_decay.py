"""Adam with an L2 penalty against AdamW, over rate × decay."""

import optgrad as og
from experiments.script import main


def run(figure, quick):
    steps, count = (200, 4) if quick else (1000, 13)

    def schedule(lr):
        return og.warmup_cosine(lr, steps // 10, steps)

    optimizers = {
        "Adam with L2": lambda lr, decay: og.chain(
            og.add_l2_penalty(decay / 2), og.adam(schedule(lr))
        ),
        "AdamW": lambda lr, decay: og.adamw(schedule(lr), weight_decay=decay),
    }
    space = og.grid(lr=og.log_range(3e-4, 0.3, count), decay=og.log_range(1e-5, 10, count))
    result = og.sweep(og.tasks.digits(), optimizers, space, steps=steps, seeds=3)
    winners = result.best_per("optimizer")
    for ax, (name, best) in zip(figure.subplots(1, 2), winners.items(), strict=True):
        result.plot_heatmap("lr", "decay", optimizer=name, limits=(0.06, 2), ax=ax).set_title(name)
        print(f"{best}, test loss {best.metrics['test_loss']:.3f}")
    accuracy = result.data.val_accuracy.mean(["seed", "step"], skipna=False)
    strongest = accuracy.decay.where(accuracy > 0.95).max(["lr", "decay"]).values
    print(f"Decay can reach {strongest[0]:.2g} as L2 and {strongest[1]:.2g} in AdamW and pass 95%.")
    return winners, strongest


if __name__ == "__main__":
    main(run)
