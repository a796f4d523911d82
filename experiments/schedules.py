"""Eight schedules, each with its rate tuned, and warmup rescuing a high rate."""

import functools

import numpy as np

import optgrad as og
from experiments.script import main


def run(figure, quick):
    shapes, tuned, warmup = figure.subplots(1, 3)
    task, epochs = og.tasks.digits(), 10 if quick else 100
    per_epoch = task.examples / task.batch_size
    steps = int(np.ceil(epochs * per_epoch))
    milestones = [0.3 * epochs, 0.6 * epochs, 0.9 * epochs]
    schedules = {
        "constant": og.constant,
        "cosine": lambda lr: og.cosine_decay(lr, steps),
        "halving": lambda lr: og.step_decay(lr, steps / 5),
        "×0.1 at 30/60/90": lambda lr: og.per_epoch(og.milestone_decay(lr, milestones), per_epoch),
        "exponential": lambda lr: og.exp_decay(lr, 4 / steps),
        "1/t": lambda lr: og.inverse_time_decay(lr, 20 / steps),
        "1/√t": og.inverse_sqrt_decay,
        "linear": lambda lr: og.linear_decay(lr, steps),
    }
    schedules = dict(list(schedules.items())[: 2 if quick else None])

    def optimizer(schedule, lr):
        return og.adamw(schedule(lr), weight_decay=0.3)

    optimizers = {name: functools.partial(optimizer, each) for name, each in schedules.items()}
    rates = og.grid(lr=og.log_range(1e-3, 1, 13))
    result = og.sweep(task, optimizers, rates, steps=steps, seeds=3)
    for name, schedule in schedules.items():
        shapes.plot(schedule(1.0)(np.arange(steps)), label=name)
    shapes.set(xlabel="step", ylabel="share of the first rate", title="Schedules")
    result.plot_sensitivity("lr", ax=tuned).set_title("AdamW on digits")
    tuned.get_legend().remove()
    figure.legend(
        *shapes.get_legend_handles_labels(), loc="outside lower center", ncols=8, frameon=False
    )
    winners = result.best_per("optimizer")
    for best in winners.values():
        print(f"{best}, test loss {best.metrics['test_loss']:.3f}")

    # Raw pixels make the loss sharp at the start, which is the case that warmup is for.
    warmed = og.sweep(
        lambda standardize: og.tasks.digits(depth=3, standardize=standardize),
        lambda lr, warmup_steps: og.sgd(og.warmup_cosine(lr, warmup_steps, 300), 0.9),
        og.grid(
            standardize=[False, True],
            lr=og.log_range(1e-3, 1, 7 if quick else 25),
            warmup_steps=[0, 100],
        ),
        steps=300,
        seeds=3,
    )
    warmed.plot_sensitivity("lr", "accuracy", by="warmup_steps", standardize=False, ax=warmup)
    warmup.set_title("3 hidden layers on raw pixels")
    trains = (warmed.data.val_accuracy > 0.9).all(["seed", "step"])
    highest = trains.lr.where(trains).max("lr").transpose("standardize", ...).values
    for inputs, (cold, warm) in zip(["Raw", "Standardized"], highest, strict=True):
        print(f"{inputs} inputs train at rates up to {cold:.2g} cold, and {warm:.2g} warmed up.")
    usable = (result.data.val_accuracy > 0.95).all(["seed", "step"]).sum("lr").to_pandas().to_dict()
    print("Rates, of 13, at which every seed passes 95%:", usable)
    return winners, usable, highest[0]


if __name__ == "__main__":
    main(run)
