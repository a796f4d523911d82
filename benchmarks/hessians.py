"""`og.hessian` against `jit(jax.hessian)`. Run `python -m benchmarks.hessians`."""

import functools
import statistics

import equinox
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import optgrad as og
from benchmarks import architectures
from benchmarks.models import cnn, mlp, recurrent, transformer
from benchmarks.timing import interleaved, print_header, print_row, seconds


def problem(task, examples, penalty=0.0, transform=lambda loss: loss):
    batch = jax.tree.map(lambda x: jnp.asarray(x[:examples]), task.train)

    model = task.init(jax.random.key(0))
    params, *state = model if task.has_state else (model,)

    def loss(params, batch):
        value = task.loss(params, *state, batch, None)
        value = transform(value[0] if state else value)
        return value + penalty * og.l2_penalty(params) if penalty else value

    return loss, params, batch


def tanh_mlp(sizes, examples, **options):
    return problem(mlp(sizes, 1, activation=jnp.tanh), examples, **options)


def on_a_vector(loss, params, batch):
    vector, unravel = ravel_pytree(params)
    return lambda vector, batch: loss(unravel(vector), batch), vector, batch


def equinox_mlp():
    data = mlp([11, 6], 1).train
    make = functools.partial(equinox.nn.MLP, 11, 6, 27, 2, jax.nn.silu)
    return problem(og.tasks.from_equinox(lambda key: make(key=key), data), 333)


def poisson(size=700, examples=1500):
    rng = np.random.default_rng(0)
    batch = jnp.asarray(rng.normal(0, 0.05, (examples, size))), rng.poisson(2.0, examples)

    def loss(w, batch):
        return jnp.mean(jnp.exp(batch[0] @ w) - batch[1] * (batch[0] @ w))

    return loss, jnp.full(size, 0.1), batch


def factorization(rows=90, columns=70, rank=6):
    left, right, target = (
        jax.random.normal(jax.random.key(sum(shape)), shape)
        for shape in [(rows, rank), (rank, columns), (rows, columns)]
    )
    return lambda p, target: jnp.mean((p[0] @ p[1] - target) ** 2), (left, right), target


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
OTHERS = {
    "MLP 33-19-41-5, 777": lambda: tanh_mlp([33, 19, 41, 5], 777),
    "MLP 100-15-2, 90": lambda: tanh_mlp([100, 15, 2], 90),
    "MLP 12-30-30-4 on one vector, 400": lambda: on_a_vector(*tanh_mlp([12, 30, 30, 4], 400)),
    "Equinox MLP 11-27-27-6, 333": equinox_mlp,
    "Linen residual MLP with LayerNorm, 300": lambda: problem(
        architectures.residual_mlp(16, 2), 300
    ),
    "Poisson regression, 1500": poisson,
    "matrix factorization 90×70": factorization,
    "CNN 12×12 with pooling, 100": lambda: problem(cnn(12, [1, 4, 8], 1, pool=True), 100),
    "recurrent, 64": lambda: problem(recurrent(8, 16, 1), 64),
    "transformer, 32": lambda: problem(transformer(6, 8, 2, 1), 32),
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
    ratios = [compare(name, *make()) for name, make in OTHERS.items()]
    print_row("Geometric mean", "", "", statistics.geometric_mean(ratios), "", "")


if __name__ == "__main__":
    main()
