"""`og.hessian` against `jit(jax.hessian)`. Run `python -m benchmarks.hessians`."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import optgrad as og
from benchmarks.models import cnn, mlp
from benchmarks.timing import interleaved, print_header, print_row, seconds


def problem(task, examples, penalty=0.0, transform=lambda loss: loss):
    batch = jax.tree.map(lambda x: jnp.asarray(x[:examples]), task.train)

    def loss(params, batch):
        value = transform(task.loss(params, batch, None))
        return value + penalty * og.l2_penalty(params) if penalty else value

    return loss, task.init(jax.random.key(0)), batch


def tanh_mlp(sizes, examples, **options):
    return problem(mlp(sizes, 1, activation=jnp.tanh), examples, **options)


TARGETED = {
    "softmax 64-10, 1797": lambda: tanh_mlp([64, 10], 1797),
    "softmax 200-10 with L2, 1000": lambda: tanh_mlp([200, 10], 1000, penalty=0.01),
    "MLP 64-24-10, 512": lambda: tanh_mlp([64, 24, 10], 512),
    "ReLU MLP 20-128-10, 256": lambda: problem(mlp([20, 128, 10], 1), 256),
    "MLP 8-32-32-2, 512": lambda: tanh_mlp([8, 32, 32, 2], 512),
    "MLP 10-12x4-3, 1000": lambda: tanh_mlp([10, 12, 12, 12, 12, 3], 1000),
    "MLP 16-24x6-4, 256": lambda: tanh_mlp([16, *[24] * 6, 4], 256),
}
# The shortcut for dense layers does not apply to these.
GENERAL = {
    "log of an MLP's loss, 512": lambda: tanh_mlp([8, 32, 32, 2], 512, transform=jnp.log),
    "CNN 8×8, 128": lambda: problem(cnn(8, [1, 6, 8], 1), 128),
}


def compare(name, loss, params, batch, copies=None):
    vector, unravel = ravel_pytree(params)
    functions = {
        "ours": lambda v, batch: og.hessian(loss)(unravel(v), batch),
        "theirs": jax.hessian(lambda v, batch: loss(unravel(v), batch)),
    }
    if copies:
        functions = {k: jax.vmap(f, (0, None)) for k, f in functions.items()}
        vector = vector * jnp.linspace(0.5, 1, copies)[:, None]
    with jax.default_matmul_precision("highest"):
        programs = {k: jax.jit(f).lower(vector, batch).compile() for k, f in functions.items()}
    calls = {k: functools.partial(program, vector, batch) for k, program in programs.items()}
    expected = calls["theirs"]()
    np.testing.assert_allclose(calls["ours"](), expected, atol=1e-4 * abs(expected).max())
    ours, theirs = interleaved(
        {k: functools.partial(seconds, f) for k, f in calls.items()}, 7
    ).values()
    memory = [each.memory_analysis().temp_size_in_bytes / 2**20 for each in programs.values()]
    print_row(name, vector.shape[-1], 1e3 * ours, theirs / ours, memory[0], memory[0] / memory[1])
    return theirs / ours


def main():
    print_header(
        "Hessian", "Model, examples", "P", "ms", "Speed-up", "Working MiB", "Share of JAX's"
    )
    ratios = [compare(name, *make()) for name, make in TARGETED.items()]
    print_row("Geometric mean", "", "", statistics.geometric_mean(ratios), "", "")
    for name, make in GENERAL.items():
        compare(name, *make())
    compare("1,000 of MLP 2-3-2 under `vmap`, 16", *tanh_mlp([2, 3, 2], 16), copies=1000)
    compare("64 of MLP 4-8-3 under `vmap`, 100", *tanh_mlp([4, 8, 3], 100), copies=64)


if __name__ == "__main__":
    main()
