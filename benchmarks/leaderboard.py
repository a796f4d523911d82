"""All of our optimizers on the benchmark's suite. Run `python -m benchmarks.leaderboard [DIR]`."""

import sys

import optgrad as og
from benchmarks.timing import print_header, print_row
from optgrad.studies.scheduling import OPTIMIZERS


def main(store="results/leaderboard"):
    verdict = og.benchmark({}, baselines=OPTIMIZERS, store=store)
    verdict.report(f"{store}/report.html")
    by_task = verdict.by_task.set_index(["optimizer", "task"]).speedup_steps
    tasks = list(verdict.by_task.task.unique())
    columns = "Optimizer", "In steps", "In seconds", "Score", "Sensitivity", *tasks
    print_header("Speed-ups over tuned AdamW", *columns)
    for x in verdict.overall.itertuples():
        in_steps = (
            f"{x.speedup_steps:.2f} ({x.speedup_steps_low:.2f} to {x.speedup_steps_high:.2f})"
        )
        figures = x.speedup_seconds, x.score, x.sensitivity, *by_task[x.optimizer][tasks]
        print_row(x.optimizer, in_steps, *(f"{each:.2f}" for each in figures))
    print(verdict.by_task.query("note != ''")[["task", "optimizer", "note"]].to_string(index=False))


if __name__ == "__main__":
    main(*sys.argv[1:])
