"""What SOAP and Shampoo cost on a small GPT. Run `python -m benchmarks.matrix_methods`."""

import argparse
import functools

import jax
import jax.numpy as jnp

import optgrad as og
from benchmarks import handwritten
from benchmarks.models import gpt, mlp
from benchmarks.timing import in_new_process, interleaved, print_header, print_row, seconds

# name: (task, learning rates, steps)
CASES = {
    "gpt-4x128": (gpt, 2, 1000),
    "gpt-2x48": (lambda: gpt(2, 48, 3, 32, 16), 6, 400),
    "mlp-64-64-10": (lambda: mlp([64, 64, 10], 64), 32, 1000),
}
OURS = ("adamw", "muon", "soap", "shampoo")


def first_call(case, name):
    make_task, count, steps = CASES[case]
    task, rates = make_task(), og.log_range(1e-3, 1e-2, count)
    jax.block_until_ready(jnp.zeros(1) + 1)
    if name not in OURS:
        return seconds(lambda: handwritten.sweep(task, handwritten.soap, rates, 1, steps))
    space, optimizer = og.grid(learning_rate=rates), getattr(og, name)
    return seconds(lambda: og.sweep(task, optimizer, space, steps=steps, progress=False))


def main(cases=(), repeats=1):
    names = (*OURS, "plain SOAP")
    ratios = "soap / muon", "plain / soap"
    print_header("Seconds for a sweep's first call", "Case", "Runs × steps", *names, *ratios)
    for case in cases or CASES:
        timer = functools.partial(in_new_process, "benchmarks.matrix_methods", "first_call", case)
        times = interleaved({name: functools.partial(timer, name) for name in names}, repeats)
        ratios = times["soap"] / times["muon"], times["plain SOAP"] / times["soap"]
        print_row(case, "{} × {}".format(*CASES[case][1:]), *times.values(), *ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--repeats", type=int, default=1)
    main(**vars(parser.parse_args()))
