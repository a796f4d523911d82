"""Threads that can be left behind, since a call into XLA cannot be cancelled.

Python waits at exit for the threads of a `ThreadPoolExecutor`, however long their calls take.
"""

import atexit
import contextlib
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

_POLL_SECONDS = 0.05
# The status by which shells report a program that Ctrl-C ended.
_INTERRUPTED = 128 + signal.SIGINT


def _exit_if_alive(threads: list[threading.Thread]) -> None:
    """End the process now. Shutting Python down around a thread that is in XLA would abort it."""
    if any(thread.is_alive() for thread in threads):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(_INTERRUPTED)


class Workers(Executor):
    """Runs calls in the order of their submission, on a fixed number of daemon threads."""

    def __init__(self, count: int) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=f"optgrad-{number}", daemon=True)
            for number in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, lambda: function(*args, **kwargs)))
        return future

    def _serve(self) -> None:
        while self._serve_one(self._calls.get()):
            pass

    def _serve_one(self, submitted: Any) -> bool:
        if submitted is None:
            return False
        future, call = submitted
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
        return True

    def close(self, should_wait: Callable[[], bool]) -> None:
        """Cancel the calls that have not begun, and wait for the others while `should_wait()`."""
        with contextlib.suppress(queue.Empty):
            while True:
                self._calls.get_nowait()[0].cancel()
        for _ in self._threads:
            self._calls.put(None)
        try:
            for thread in self._threads:
                while thread.is_alive() and should_wait():
                    thread.join(_POLL_SECONDS)
        finally:
            if left := [thread for thread in self._threads if thread.is_alive()]:
                atexit.register(_exit_if_alive, left)
