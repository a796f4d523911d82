"""What each feature costs, beside its nearest alternative. Run `python -m benchmarks.features`."""

import functools
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import optax

import optgrad as og
from benchmarks import handwritten
from benchmarks.models import mlp
from benchmarks.timing import in_new_process, interleaved, print_header, print_row, seconds

SHORT = """
from benchmarks.models import mlp
task, rates = mlp([64, 64, 10], 64), [1e-3, 3e-3, 1e-2, 3e-2]
"""
SCRIPTS = {
    "`import optgrad` against `import optax`": ("import optgrad", "import optax"),
    "4 runs of 200 steps, start to exit, against `vmap`": (
        SHORT + "import optgrad as og\n"
        "print(og.sweep(task, og.adamw, og.grid(learning_rate=rates), steps=200).best())",
        SHORT + "import optax; from benchmarks.handwritten import sweep\n"
        "print(sweep(task, optax.adamw, rates, 1, 200))",
    ),
}


def digits_sweep(steps=1000, stored=False, pruned=False, eval_every=None):
    """256 configurations and 3 seeds, on the first call."""
    task = og.tasks.digits()
    space = og.grid(lr=og.log_range(1e-4, 1, 32), decay=og.log_range(1e-3, 1, 8))

    def optimizer(lr, decay):
        return og.adamw(og.warmup_cosine(lr, steps // 50, steps), weight_decay=decay)

    with tempfile.TemporaryDirectory() as directory:
        options = {"store": directory if stored else None, "eval_every": eval_every, "seeds": 3}
        options |= {"prune": og.halving() if pruned else None, "steps": steps, "progress": False}
        results = []
        took = seconds(lambda: results.append(og.sweep(task, optimizer, space, **options)))
    print(results[0].best(), file=sys.stderr)
    return took


def scaled_sweep(rates=16, steps=500, examples=2000):
    """Seconds and peak MB of a first call."""
    import resource

    task, space = (
        mlp([64, 64, 10], 64, examples=examples),
        og.grid(learning_rate=og.log_range(1e-4, 0.1, rates)),
    )
    took = seconds(lambda: og.sweep(task, og.adamw, space, steps=steps, seeds=3, progress=False))
    return took, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def optuna_search(is_ours):
    """128 trials of 1,000 steps. Optuna's sampler proposes one rate at a time to a jitted run."""
    import optuna

    task, space = mlp([64, 64, 10], 64), og.random(128, learning_rate=og.log_uniform(1e-4, 0.1))
    if is_ours:
        return seconds(lambda: og.sweep(task, og.adamw, space, steps=1000, progress=False))
    run = jax.jit(handwritten.training_run(task, optax.adamw, 1000))
    data = jax.device_put((task.train, task.validation))

    def objective(trial):
        return float(
            run(trial.suggest_float("lr", 1e-4, 0.1, log=True), jax.random.key(0), data)[1]
        )

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return seconds(lambda: optuna.create_study().optimize(objective, 128))


def matrix_rate():
    matrix, product = jnp.ones((2048, 2048)), jax.jit(jnp.matmul)
    return 2 * 2048**3 / min(seconds(lambda: product(matrix, matrix)) for _ in range(10)) / 1e9


def analysis():
    """Seconds for each way of looking at 100,000 runs."""
    space = og.grid(
        learning_rate=og.log_range(1e-4, 1, 250), momentum=og.log_range(0.01, 0.99, 100)
    )
    results = []

    def sweep():
        results.append(
            og.sweep(
                og.tasks.bowl(), og.sgd, space, steps=100, seeds=4, eval_every=20, progress=False
            )
        )

    times = {"sweep": seconds(sweep)}
    (result,) = results
    calls = {
        "data": lambda: result.data.nbytes,
        "best": result.best,
        "best_per": lambda: result.best_per("momentum"),
        "to_dataframe": result.to_dataframe,
        "budget": lambda: result.budget().nbytes,
        "plot_heatmap": lambda: result.plot_heatmap(
            "learning_rate", "momentum"
        ).figure.canvas.draw(),
        "plot_sensitivity": lambda: result.plot_sensitivity("momentum").figure.canvas.draw(),
    }
    return times | {name: seconds(call) for name, call in calls.items()}


def main(repeats=3):
    def fresh(*arguments):
        return functools.partial(in_new_process, "benchmarks.features", *arguments)

    def script(code):
        command = [sys.executable, "-c", code]
        return lambda: seconds(lambda: subprocess.run(command, capture_output=True, check=True))

    def row(name, ours, theirs, repeats=repeats):
        first, second = interleaved({0: ours, 1: theirs}, repeats).values()
        print_row(name, first, second, first / second)

    print_header("Features", "Comparison", "First, s", "Second, s", "Ratio")
    for name, (ours, theirs) in SCRIPTS.items():
        row(name, script(ours), script(theirs), 5)
    row(
        "768 digits runs with a store, against none",
        fresh("digits_sweep", 500, True),
        fresh("digits_sweep", 500),
    )
    row(
        "The same, evaluated every 10 steps, against once",
        fresh("digits_sweep", 500, False, False, 10),
        fresh("digits_sweep", 500),
        1,
    )
    row(
        "The same for 2,000 steps: in full, against halving",
        fresh("digits_sweep", 2000),
        fresh("digits_sweep", 2000, False, True),
        1,
    )
    row(
        "128 trials: Optuna, against optgrad",
        fresh("optuna_search", False),
        fresh("optuna_search", True),
        1,
    )
    print_header("Growth", "48 runs of 500 steps on 2,000 examples", "Seconds", "Peak MB")
    sizes = {
        "as is": (),
        "10 × grid": (160,),
        "10 × steps": (16, 5000),
        "10 × data": (16, 500, 20_000),
    }
    for name, arguments in sizes.items():
        print_row(name, *fresh("scaled_sweep", *arguments)())
    print("\nSeconds at 100,000 runs:", {k: round(v, 2) for k, v in fresh("analysis")().items()})
    print(f"A large matrix product: {fresh('matrix_rate')():.0f} GFLOP/s")


if __name__ == "__main__":
    main()
