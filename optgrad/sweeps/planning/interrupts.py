"""Hear every Ctrl-C, and act on it where that is safe."""

import signal
import threading
from typing import Any, Self


class Interrupts:
    """A context that counts Ctrl-C, and ends with KeyboardInterrupt if there was one.

    Python raises that error wherever the main thread happens to be. In the middle of a save it
    would lose results, and in a garbage collection it is ignored.

    Args:
        are_deferred: Whether to raise only from `check` and at the end, and not at once as well.
    """

    def __init__(self, *, are_deferred: bool) -> None:
        self.count, self._are_deferred = 0, are_deferred
        self._replaced: Any = None

    def __enter__(self) -> Self:
        # Only the main thread may listen, and a program that has its own handler keeps it.
        is_main = threading.current_thread() is threading.main_thread()
        handler = signal.getsignal(signal.SIGINT)
        is_ours = isinstance(getattr(handler, "__self__", None), Interrupts)
        if is_main and (is_ours or handler is signal.default_int_handler):
            self._replaced = signal.signal(signal.SIGINT, self._hear)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._replaced:
            signal.signal(signal.SIGINT, self._replaced)
        if kind is None:
            self.check()

    def _hear(self, *_: object) -> None:
        self.count += 1
        if not self._are_deferred:
            raise KeyboardInterrupt

    def check(self) -> None:
        if self.count:
            raise KeyboardInterrupt
