"""Cut each split into the blocks that it is evaluated in."""

import functools
from collections.abc import Callable

from optgrad.sweeps.run import Block, Traced
from optgrad.sweeps.task import Task, count_examples

# A split is evaluated whole if its intermediate values fit in this many bytes.
_EVALUATION_BYTES = 2**26
# More calls than this would cost more than compiling a program for the training split alone.
_MAX_SHARED_BLOCKS = 64


def find_blocks(task: Task, trace: Callable[[str, int], Traced]) -> tuple[Block, ...]:
    """The blocks of all splits, given a way to trace the evaluation of so many examples."""
    traced, blocks, sizes = functools.cache(trace), list[Block](), list[int]()
    for split, data in reversed(task.splits.items()):
        size = total = 1 if data is None else count_examples(data)
        # A full-batch loss need not be a mean over examples, so its data is never cut up.
        if data is not None and (task.batch_size or callable(task.train)):
            # Blocks as large as a held-out split's share its program.
            shared = [n for n in sizes if total % n == 0 and total <= n * _MAX_SHARED_BLOCKS]
            size = max(shared, default=total) if split == "train" else total
            fitting = size * _EVALUATION_BYTES // traced(split, size).footprint
            size = min(size, max(fitting, task.batch_size or 1))
            # A size that divides the split spares compiling for a remainder.
            size = next((n for n in range(size, size // 4, -1) if total % n == 0), size)
        sizes.append(size)
        rest = total % size
        stretches = range(0, total - rest, size), range(total - rest, total, max(rest, 1))
        blocks[:0] = [
            Block(split, s, s.step / total, traced(split, s.step)) for s in stretches if s
        ]
    return tuple(blocks)
