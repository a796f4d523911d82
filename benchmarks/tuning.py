"""`og.tune` beside Optuna's TPE with Hyperband. Run `python -m benchmarks.tuning`.

Both search five hyperparameters of AdamW, each in a new process. Winners are judged by their mean
validation loss on ten fresh seeds.
"""

import argparse
import functools
import operator
import os
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optgrad as og
from benchmarks.models import mlp
from benchmarks.timing import in_new_process, print_header, print_row

# name: (task, steps)
CASES = {
    "digits": (lambda: og.tasks.digits(32, standardize=False), 900),
    "mlp": (lambda: mlp([32, 64, 64, 10], 32, examples=4000), 1200),
    "recurrent": (lambda: og.tasks.recurrent(8, 10), 600),
    "pinn": (lambda: og.tasks.pinn(batch_size=32), 900),
}
# All are logarithmic. The decays are given by their distance from 1.
RANGES = {
    "lr": (1e-5, 1),
    "decay": (1e-4, 1),
    "gap1": (0.01, 0.5),
    "gap2": (1e-4, 0.1),
    "warmup": (0.01, 0.5),
}
TRIALS, BUDGET, SEGMENTS = 1000, 128, 9
CONTENDERS = ("Optuna", "tune", "tune with TPE", "Sobol")


def adamw(lr, decay, gap1, gap2, warmup, total_steps):
    schedule = og.warmup_cosine(lr, warmup * total_steps, total_steps)
    return og.adamw(schedule, 1 - gap1, 1 - gap2, weight_decay=decay)


def compiled_loop(task, steps):
    """Jitted functions that start a run of Optax's AdamW, and take a ninth of its steps."""
    train, validation = jax.device_put((task.train, task.validation))

    def optimizer(lr, decay, gap1, gap2, warmup):
        def schedule(t):
            ramp, fallen = t / (warmup * steps), (t / steps - warmup) / (1 - warmup)
            return lr * jnp.where(ramp < 1, ramp, (1 + jnp.cos(jnp.pi * fallen)) / 2)

        return optax.adamw(schedule, 1 - gap1, 1 - gap2, weight_decay=decay)

    def start(values, key):
        params = task.init(key)
        return params, optimizer(**values).init(params)

    def segment(values, carry, order, train):
        def step(carry, indices):
            grads = jax.grad(task.loss)(carry[0], jax.tree.map(lambda x: x[indices], train), None)
            updates, state = optimizer(**values).update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        carry, _ = jax.lax.scan(step, carry, order)
        return carry, task.loss(carry[0], validation, None)

    return jax.jit(start), functools.partial(jax.jit(segment), train=train)


def by_optuna(task, steps, seed):
    import optuna

    (start, segment), key = compiled_loop(task, steps), jax.random.key(seed)
    shape = SEGMENTS, steps // SEGMENTS, task.batch_size
    orders = list(jnp.asarray(np.random.default_rng(seed).integers(task.examples, size=shape)))

    def objective(trial):
        values = {k: trial.suggest_float(k, *ends, log=True) for k, ends in RANGES.items()}
        carry = start(values, key)
        for done, order in enumerate(orders, 1):
            carry, loss = segment(values, carry, order)
            trial.report(float(loss), done)
            if trial.should_prune() or not np.isfinite(loss):
                raise optuna.TrialPruned
        return float(loss)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner, sampler = (
        optuna.pruners.HyperbandPruner(1, SEGMENTS),
        optuna.samplers.TPESampler(seed=seed),
    )
    study = optuna.create_study(sampler=sampler, pruner=pruner)
    study.optimize(objective, TRIALS, n_jobs=os.cpu_count())
    return study.best_params


def one_search(case, contender, seed, budget):
    """The seconds that it takes, compiling included, and the winner."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    task, steps = CASES[case][0](), CASES[case][1]
    ranges, began = {k: og.log_uniform(*ends) for k, ends in RANGES.items()}, time.perf_counter()
    if contender == "Optuna":
        winner = by_optuna(task, steps, seed)
    elif contender == "Sobol":
        space = og.sobol(budget, seed=seed, **ranges)
        result = og.sweep(task, adamw, space, steps=steps, seeds=[seed], progress=False)
        winner = result.best().hyperparams
    else:
        sampler = optuna.samplers.TPESampler(seed=seed) if "TPE" in contender else None
        options = {"budget": budget, "seed": seed, "sampler": sampler, "progress": False}
        winner = og.tune(task, adamw, ranges, steps=steps, **options).best().hyperparams
    return time.perf_counter() - began, winner


def on_fresh_seeds(case, winners):
    task, steps = CASES[case][0](), CASES[case][1]
    space = functools.reduce(operator.add, (og.grid(**each) for each in winners))
    result = og.sweep(task, adamw, space, steps=steps, seeds=range(100, 110), progress=False)
    table = result.summary().set_index(list(RANGES)).val_loss.fillna(np.inf)
    return [table[tuple(map(each.get, RANGES))] for each in winners]


def main(cases=(), contenders=CONTENDERS, searches=5, budget=BUDGET):
    columns = "Case", "Search", "Seconds", "Loss", "Its range", "Optuna's time / this"
    print_header(f"Medians of {searches} searches", *columns)
    for case in cases or CASES:
        found = {name: [] for name in contenders}
        for seed in range(searches):
            for name in contenders:
                found[name].append(
                    in_new_process("benchmarks.tuning", "one_search", case, name, seed, budget)
                )
        winners = [winner for each in found.values() for _, winner in each]
        losses = np.reshape(
            in_new_process("benchmarks.tuning", "on_fresh_seeds", case, winners), (len(found), -1)
        )
        times = {name: statistics.median(took for took, _ in each) for name, each in found.items()}
        for (name, took), own in zip(times.items(), losses, strict=True):
            spread, ratio = (
                f"{own.min():.3g} to {own.max():.3g}",
                times.get("Optuna", np.nan) / took,
            )
            print_row(case, name, took, float(np.median(own)), spread, ratio)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--searches", type=int, default=5)
    parser.add_argument("--budget", type=int, default=BUDGET)
    main(**vars(parser.parse_args()))
