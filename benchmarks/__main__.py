"""Run every benchmark on whatever back end is present: `python -m benchmarks`."""

import subprocess
import sys

# Each gets a process of its own, so that none holds an accelerator's memory while another runs.
for name in (
    "sweeps",
    "ablation",
    "features",
    "runs",
    "tuning",
    "steps",
    "matrix_methods",
    "hessians",
    "newton",
    "leaderboard",
):
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
