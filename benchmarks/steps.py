"""One jitted step of each optimizer against its Optax twin. Run `python -m benchmarks.steps`."""

import functools
import sys
import time

import jax
import jax.numpy as jnp
import optax

import optgrad as og
from benchmarks.timing import interleaved, print_header, print_row, seconds

# name: (the leaves' shapes, steps in one timing)
TREES = {
    "6 small": ([(32, 32), (32,)] * 3, 1000),
    "200 small": ([(16, 16), (16,)] * 100, 50),
    "25M": ([(10_000, 250)] * 10, 2),
}
NAMES = ["sgd", "rmsprop", "adam", "adamw", "nadam", "amsgrad", "adagrad", "lion", "lamb", "muon"]
NAMES += ["ademamix", "schedule_free_sgd", "schedule_free_adamw"]


def twins(name):
    if name == "packed adamw":
        return og.packed(og.adamw(1e-3)), optax.adamw(1e-3)
    options = {"sgd": {"momentum": 0.9}, "rmsprop": {"eps_in_sqrt": False}}.get(name, {})
    theirs = getattr(optax if hasattr(optax, name) else optax.contrib, name)
    return getattr(og, name)(1e-3, **options), theirs(1e-3, **options)


class Stepper:
    def __init__(self, optimizer, shapes):
        self.optimizer, self.grads = optimizer, [jnp.full(shape, 0.5) for shape in shapes]
        params = [jnp.ones(shape) for shape in shapes]
        self.carry = params, optimizer.init(params)
        self.state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.carry[1]))

    def compile(self):
        def step(carry, grads):
            updates, state = self.optimizer.update(grads, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        jax.clear_caches()
        start = time.perf_counter()
        self.step = jax.jit(step, donate_argnums=0)
        self.step.lower(self.carry, self.grads).compile()
        return time.perf_counter() - start

    def loop(self, count):
        """Like `run`, inside one compiled loop, which is how training usually calls it."""
        if not hasattr(self, "looped"):

            def body(_, carry):
                return self.step(carry, jax.tree.map(jnp.multiply, self.grads, carry[0]))

            self.looped = jax.jit(lambda carry: jax.lax.fori_loop(0, count, body, carry))
            self.looped(self.carry)
        return seconds(lambda: self.looped(self.carry)) / count

    def run(self, count):
        start = time.perf_counter()
        for _ in range(count):
            self.carry = self.step(self.carry, self.grads)
        jax.block_until_ready(self.carry)
        return (time.perf_counter() - start) / count


def main(names=()):
    title = "Optimizer steps: speed-up over Optax (and compile time as a share of Optax's)"
    print_header(title, "Optimizer", *TREES, "6 small, in a loop", "State bytes over Optax's")
    for name in names or [*NAMES, "packed adamw"]:
        cells = []
        for shapes, count in TREES.values():
            both = dict(enumerate(Stepper(optimizer, shapes) for optimizer in twins(name)))
            compiling = interleaved({k: each.compile for k, each in both.items()}, 3)
            for each in both.values():
                each.run(1)
            turns = {k: functools.partial(each.run, count) for k, each in both.items()}
            running = interleaved(turns, 1 if (name, count) == ("muon", 2) else 9)
            cells.append(f"{running[1] / running[0]:.2f} ({compiling[0] / compiling[1]:.2f})")
            if count == 1000:
                loops = {k: functools.partial(each.loop, count) for k, each in both.items()}
                looping = interleaved(loops, 15)
        print_row(
            name,
            *cells,
            f"{looping[1] / looping[0]:.2f}",
            f"{both[0].state_bytes - both[1].state_bytes:+}",
        )


if __name__ == "__main__":
    main(sys.argv[1:])
