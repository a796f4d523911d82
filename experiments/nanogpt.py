"""nanoGPT's recipe for a CPU, beside AdamW, Muon and SOAP with tuned rates, on a text."""

import optax

import optgrad as og
from experiments.script import main

RECIPE = {"context": 64, "layers": 4, "width": 128, "heads": 4, "batch_size": 12}
SMALL = {"context": 16, "layers": 1, "width": 32, "heads": 2, "batch_size": 16, "validation": 0.02}
RECIPE_RATE = 1e-3


def like_the_recipe(make):
    """An optimizer with the recipe's clipping and schedule: a warmup, and a cosine to a tenth."""

    def optimizer(lr, total_steps):
        schedule = og.warmup_cosine(lr, total_steps // 20, total_steps, end=lr / 10)
        return og.chain(optax.clip_by_global_norm(1.0), make(schedule))

    return optimizer


OPTIMIZERS = {
    "AdamW": lambda rate: og.adamw(rate, b2=0.99, weight_decay=0.1, mask=og.matrices_only),
    "Muon": lambda rate: og.muon(rate, weight_decay=0.1, adam_b2=0.99, consistent_rms=0.2),
    "SOAP": lambda rate: og.soap(rate, weight_decay=0.1, mask=og.matrices_only),
}


def run(figure, quick, text=None):
    by_rate, by_step, by_time = figure.subplots(1, 3)
    task, steps = (
        og.tasks.language_model(text, **SMALL if quick else RECIPE),
        100 if quick else 2000,
    )
    rates = [RECIPE_RATE * factor for factor in ((1, 32) if quick else (1, 2, 4, 8))]
    optimizers = {name: like_the_recipe(make) for name, make in OPTIMIZERS.items()}
    result = og.sweep(task, optimizers, og.grid(lr=rates), steps=steps, eval_every=steps // 5)
    result.plot_sensitivity("lr", ax=by_rate).set_title("The recipe is AdamW at 0.001")
    winners = result.best_per("optimizer")
    losses = {"recipe": result.best(optimizer="AdamW", lr=RECIPE_RATE).value}
    losses |= {name: best.value for name, best in winners.items()}
    for ax, against in ((by_step, "steps"), (by_time, "seconds")):
        result.plot_curves(against=against, ax=ax).set_title("Each at its best rate")
        ax.set_ylim(0.97 * min(losses.values()), 1.25 * losses["recipe"])
    print(f"The recipe: validation loss {losses['recipe']:.3f}")
    for name, best in winners.items():
        seconds = result.cost.seconds.sel(optimizer=name, lr=best.hyperparams["lr"]).max().item()
        print(f"{name}: {best}, in {seconds:.0f} s")
    return losses


if __name__ == "__main__":
    main(run, text="a file to train on, such as Tiny Shakespeare. By default a made-up language")
