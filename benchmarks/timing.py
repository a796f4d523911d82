"""Interleaved timing. A machine's speed drifts, so contenders take turns and medians compare."""

import json
import platform
import statistics
import subprocess
import sys
import time

import jax


def seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def interleaved(contenders, repeats):
    """The median of what each contender returns, over turns taken in alternating order."""
    samples = {name: [] for name in contenders}
    for turn in range(repeats):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            samples[name].append(contenders[name]())
    return {name: statistics.median(values) for name, values in samples.items()}


def in_new_process(module, function, *arguments):
    """Call a function where nothing has been traced or compiled yet, and return its result."""
    code = f"import json, {module} as m; print(json.dumps(m.{function}(*{arguments!r})))"
    output = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout.splitlines()[-1])


def print_row(*cells):
    """One row of a Markdown table."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(title, *columns):
    # The back end is asked in another process, so that this one holds no accelerator memory.
    print(f"\n{title} ({in_new_process(__name__, 'machine')})\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def machine():
    device = jax.devices()[0].device_kind
    return f"{device}, JAX {jax.__version__}, Python {platform.python_version()}"
