"""What the options for longer runs add to a sweep. Run `python -m benchmarks.runs`.

Each is timed once compiled, beside the same sweep without it, at a usual size and at ten times it.
"""

import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import optgrad as og
from benchmarks.models import mlp
from benchmarks.timing import interleaved, print_header, print_row, seconds

# name: (width, rates, steps)
SIZES = {
    "usual": (64, 16, 500),
    "10 × runs": (64, 160, 500),
    "10 × steps": (64, 16, 5000),
    "10 × model": (640, 16, 500),
}
PROBES = {
    "norms": lambda grads: [og.safe_norm(leaf) for leaf in jax.tree.leaves(grads)],
    "spectrum": lambda params: jnp.linalg.svdvals(params[-1][0]),
}


def contenders(width, rates, steps):
    """Calls that return their seconds. The first is the plain sweep."""
    task, space = mlp([64, width, 10], 64), og.grid(learning_rate=og.log_range(1e-4, 0.1, rates))

    def sweep(space=space, steps=steps, **options):
        return og.sweep(
            task, og.adamw, space, steps=steps, seeds=3, eval_every=100, progress=False, **options
        )

    def stored(**options):
        with tempfile.TemporaryDirectory() as directory:
            sweep(store=directory, **options)
            return og.load(directory).params(at="best")

    calls = {
        "plain": sweep,
        "A store, and loading its winner": stored,
        "The same with every state": functools.partial(stored, keep="states"),
        "In two halves, by `start_from`": lambda: sweep(start_from=sweep(steps=steps // 2)),
        "`patience=2`": functools.partial(sweep, patience=2),
        "Norms and singular values every 100 steps": functools.partial(
            sweep, probes=PROBES, probe_every=100
        ),
    }
    for call in calls.values():
        call()
    return {name: functools.partial(seconds, call) for name, call in calls.items()}


def language_model(megabytes):
    """Seconds for 4 runs of 200 steps, with 100,000 bytes held out."""
    text = np.random.default_rng(0).integers(32, 97, megabytes * 10**6, np.uint8).tobytes()

    def sweep():
        task = og.tasks.language_model(text, validation=0.1 / megabytes)
        space = og.grid(learning_rate=og.log_range(1e-3, 1e-2, 4))
        return og.sweep(task, og.adamw, space, steps=200, progress=False)

    return seconds(sweep)


def main(repeats=3):
    times = {name: interleaved(contenders(*size), repeats) for name, size in SIZES.items()}
    print_header("Time with each option, over the time without", "Option", *SIZES)
    print_row("None, in seconds", *(each["plain"] for each in times.values()))
    for option in list(times["usual"])[1:]:
        print_row(option, *(each[option] / each["plain"] for each in times.values()))
    print(
        "Seconds for a language model, by MB of text:",
        {x: round(language_model(x), 1) for x in (1, 10, 100)},
    )


if __name__ == "__main__":
    main()
