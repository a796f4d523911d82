"""Share a sweep among the processes of a `jax.distributed` job.

Each process trains its own runs on its own devices. They exchange reports about once a second, so
all of them hold the same results and make the same pruning decisions.
"""

import io
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from numpy.typing import NDArray

from optgrad.sweeps.planning.plan import Plan
from optgrad.sweeps.records.report import Report
from optgrad.sweeps.records.serialization import read_reports, write_reports

_EXCHANGE_SECONDS = 1.0


def own_share(plan: Plan, wanted: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """This process's part of the wanted runs: an even share of each group."""
    count, own = jax.process_count(), np.zeros_like(wanted)
    turn = jax.process_index()
    for group in plan.groups:
        members, seeds = np.nonzero(wanted[group.rows])
        share = np.array_split(np.arange(len(members)), count)[turn % count]
        own[group.rows[members[share]], seeds[share]] = True
        # Remainders go to each process in turn.
        turn -= len(members)
    return own


def _gather(message: bytes) -> list[bytes]:
    """Every process's message."""
    from jax.experimental.multihost_utils import process_allgather

    # A length in two halves, since without x64 an integer holds only 2 GiB.
    halves = process_allgather(np.array(divmod(len(message), 2**30), np.int32))
    lengths = [int(high) * 2**30 + int(low) for high, low in halves]
    # Each size is compiled anew, so sizes are rounded up to powers of 2.
    padded = np.zeros(2 ** max(lengths).bit_length(), np.uint8)
    padded[: len(message)] = np.frombuffer(message, np.uint8)
    gathered = process_allgather(padded)
    return [row[:length].tobytes() for row, length in zip(gathered, lengths, strict=True)]


def _exchange(reports: list[Report], is_done: bool) -> tuple[list[Report], bool]:
    """Every process's reports, and whether all of the processes are done."""
    buffer = io.BytesIO()
    write_reports(buffer, reports)
    messages = _gather(bytes([is_done]) + buffer.getvalue())
    everyones = [report for each in messages for report in read_reports(io.BytesIO(each[1:]))]
    return everyones, all(each[0] for each in messages)


def shared(batches: Iterator[list[Report]]) -> Iterator[list[Report]]:
    """The reports of all processes, given this one's, until the last process has finished."""
    if jax.process_count() == 1:
        yield from batches
        return
    are_all_done = False
    while not are_all_done:
        own, is_done, due = [], True, time.monotonic() + _EXCHANGE_SECONDS
        for batch in batches:
            own += batch
            if time.monotonic() > due:
                is_done = False
                break
        reports, are_all_done = _exchange(own, is_done)
        yield reports


def from_first(read: Callable[[], list[Report]]) -> list[Report]:
    """What `read` returns in the first process, in every process. If it fails, all of them do."""
    if jax.process_count() == 1:
        return read()
    try:
        reports = read() if jax.process_index() == 0 else []
    except Exception as error:
        _gather(repr(error).encode())
        raise
    if failure := _gather(b"")[0]:
        raise RuntimeError(f"Process 0 could not open the store: {failure.decode()}")
    return _exchange(reports, True)[0]
