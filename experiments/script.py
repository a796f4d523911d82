"""The command line that every experiment shares."""

import argparse
import inspect
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

STYLE = {"font.size": 9, "axes.titlesize": 10, "axes.spines.top": False, "axes.spines.right": False}


def main(run, **files):
    """Call `run(figure, quick)`, which prints its finding, and save the figure.

    `files` describes its further arguments, which are optional paths.
    """
    parser = argparse.ArgumentParser(description=inspect.getmodule(run).__doc__)
    parser.add_argument("--quick", action="store_true", help="a small version, in seconds")
    parser.add_argument("--out", type=Path, default=Path("results"), help="where the figure goes")
    for name, meaning in files.items():
        parser.add_argument(name, nargs="?", type=Path, help=meaning)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / Path(inspect.getfile(run)).with_suffix(".png").name
    with rc_context(STYLE):
        figure = Figure(figsize=(10, 3.2), layout="constrained")
        run(figure, options.quick, **{name: getattr(options, name) for name in files})
        figure.savefig(path, dpi=200)
    print(f"Wrote {path}")
