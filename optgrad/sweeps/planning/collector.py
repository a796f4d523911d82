"""Keep Python's cycle collector out of the way while JAX traces."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Put off collections until the block ends.

    Tracing makes so many lasting objects that it sets off passes over the whole heap. With JAX
    loaded each takes a tenth of a second, and frees next to nothing.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
