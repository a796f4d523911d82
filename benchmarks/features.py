"""What each feature costs, beside its nearest alternative. Run `python -m benchmarks.features`."""

import functools
import importlib
import itertools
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


def static_groups(is_ours):
    """4 widths × 2 batch sizes, which cannot be traced, with 8 rates and 2 seeds each."""
    axes = {"width": [16, 32, 64, 128], "batch_size": [32, 64]}
    rates = og.log_range(1e-4, 0.1, 8)

    def task(width, batch_size):
        return mlp([64, width, 10], batch_size)

    if is_ours:
        space = og.grid(**axes, learning_rate=rates)
        return seconds(lambda: og.sweep(task, og.adamw, space, steps=500, seeds=2, progress=False))
    points = itertools.product(*axes.values())
    return seconds(
        lambda: [handwritten.sweep(task(*p), optax.adamw, rates, 2, 500) for p in points]
    )


def every_step(is_ours):
    """64 rates on Rosenbrock's function, with the loss recorded at each of 5,000 steps."""
    task, rates = og.tasks.rosenbrock(), og.log_range(1e-4, 0.1, 64)
    if is_ours:
        space, options = og.grid(learning_rate=rates), {"steps": 5000, "eval_every": 1}
        return seconds(lambda: og.sweep(task, og.adam, space, **options, progress=False))

    def run(rate):
        optimizer, start = optax.adam(rate), task.init(jax.random.key(0))

        def step(carry, _):
            value, grad = jax.value_and_grad(task.loss)(carry[0], None, None)
            updates, state = optimizer.update(grad, carry[1])
            return (optax.apply_updates(carry[0], updates), state), value

        return jax.lax.scan(step, (start, optimizer.init(start)), length=5000)[1]

    return seconds(lambda: jax.jit(jax.vmap(run))(rates))


def first_minimize(is_ours):
    start, optimistix = jnp.array([-1.2, 1.0]), importlib.import_module("optimistix")

    def loss(x, _=None):
        return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2

    if is_ours:
        return seconds(lambda: og.minimize(loss, start))
    return seconds(lambda: optimistix.minimise(loss, optimistix.BFGS(1e-6, 1e-6), start))


def first_hessian(is_ours):
    from benchmarks.hessians import on_a_vector, tanh_mlp

    loss, vector, batch = on_a_vector(*tanh_mlp([20, 30, 30, 5], 400))
    return seconds(
        lambda: (og.hessian(loss) if is_ours else jax.jit(jax.hessian(loss)))(vector, batch)
    )


def checks():
    """Seconds for calls that have no peer, one after another in one process."""
    task = mlp([20, 30, 30, 5], 1, activation=jnp.tanh)
    loss = functools.partial(task.loss, batch=task.validation, key=None)
    params, check = task.init(jax.random.key(0)), og.testing.check_transform
    calls = {
        "check_transform(adamw)": lambda: check(og.adamw, learning_rate=0.1, weight_decay=0.1),
        "check_transform(lion)": lambda: check(og.lion, learning_rate=0.1),
        "check_gradient": lambda: og.check_gradient(loss, params),
        "curvature": lambda: og.curvature(loss, params),
        "sharpness": lambda: og.sharpness(loss, params),
    }
    return {name: seconds(call) for name, call in calls.items()}


def commands():
    """Seconds from start to exit."""
    with tempfile.TemporaryDirectory() as directory:
        sweep, report = ["sweep", "--out", directory], ["report", directory]
        calls = {"--help": ["--help"], "sweep": sweep, "sweep again": sweep, "report": report}
        return {name: _python("-m", "optgrad", *each) for name, each in calls.items()}


def _python(*arguments):
    command = [sys.executable, *arguments]
    return seconds(lambda: subprocess.run(command, capture_output=True, check=True))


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

    def row(name, ours, theirs, repeats=repeats):
        first, second = interleaved({0: ours, 1: theirs}, repeats).values()
        print_row(name, first, second, first / second)

    print_header("Features", "Comparison", "First, s", "Second, s", "Ratio")
    for name, (ours, theirs) in SCRIPTS.items():
        row(name, *(functools.partial(_python, "-c", code) for code in (ours, theirs)), 5)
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
    )
    row(
        "128 trials: Optuna, against optgrad",
        fresh("optuna_search", False),
        fresh("optuna_search", True),
        1,
    )
    for name, function in {
        "8 static groups, against a `vmap` for each": "static_groups",
        "64 × 5,000 losses of a tiny problem, against `vmap`": "every_step",
        "`minimize` on Rosenbrock's function, against Optimistix BFGS": "first_minimize",
        "`hessian` at P = 1,715, against `jit(jax.hessian)`": "first_hessian",
    }.items():
        row(name, fresh(function, True), fresh(function, False))
    print_header("Growth", "48 runs of 500 steps on 2,000 examples", "Seconds", "Peak MB")
    sizes = {
        "as is": (),
        "10 × grid": (160,),
        "10 × steps": (16, 5000),
        "10 × data": (16, 500, 20_000),
    }
    for name, arguments in sizes.items():
        print_row(name, *fresh("scaled_sweep", *arguments)())
    print()
    for name in ("analysis", "checks", "commands"):
        print(f"Seconds, {name}:", {k: round(v, 2) for k, v in fresh(name)().items()})
    print(f"A large matrix product: {fresh('matrix_rate')():.0f} GFLOP/s")


if __name__ == "__main__":
    main()
