"""What each compiler pass is worth: a compiled sweep's time without it, over its time with all.

Run `python -m benchmarks.ablation [--repeats N] [--passes NAME ...] [--cases CASE ...]`.
"""

import argparse
import functools

import optgrad as og
from benchmarks.sweeps import CASES, OTHERS
from benchmarks.timing import in_new_process, interleaved, print_header, print_row, seconds
from optgrad.compiler import PASS_NAMES

# The runs of one seed share their dropout masks, so random numbers matter only with many seeds.
KNOWN = CASES | OTHERS | {"dropout-20-seeds": (CASES["dropout-64-128-10"][0], 2, 20, 1000)}
# For each pass, cases that give it work.
TRIED_ON = {
    "windows": ["cnn-28-8-16"],
    "transposes": ["equinox-batchnorm-dropout", "mlp-64-64-10"],
    "threefry": ["dropout-20-seeds"],
    "products": ["mlp-2-16-16-2", "equinox-batchnorm-dropout"],
    "column_major": ["mlp-2-16-16-2"],
}


def slowdowns(case, passes, repeats):
    """For each of the passes, how many times as long the case takes without it."""
    make_task, count, seeds, steps = KNOWN[case]
    arguments = make_task(), og.adamw, og.grid(learning_rate=og.log_range(1e-4, 1e-2, count))

    def timer(left_out):
        rewrites = [name for name in PASS_NAMES if name != left_out]
        plan = og.plan(*arguments, steps=steps, seeds=seeds, rewrites=rewrites)
        run = functools.partial(og.run, plan, progress=False)
        run()
        return functools.partial(seconds, run)

    times = interleaved({name: timer(name) for name in (None, *passes)}, repeats)
    return {name: times[name] / times[None] for name in passes}


def main(passes=PASS_NAMES, cases=None, repeats=3):
    wanted = {name: cases or TRIED_ON[name] for name in passes}
    print_header("Time without each pass", "Case", *passes)
    for case in dict.fromkeys(case for each in wanted.values() for case in each):
        own = [name for name in passes if case in wanted[name]]
        ratios = in_new_process("benchmarks.ablation", "slowdowns", case, own, repeats)
        print_row(case, *(ratios.get(name, "") for name in passes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", nargs="+", choices=PASS_NAMES, default=PASS_NAMES)
    parser.add_argument("--cases", nargs="+", choices=KNOWN, metavar="CASE")
    parser.add_argument("--repeats", type=int, default=3)
    main(**vars(parser.parse_args()))
