"""Lets a run stop between two rounds, with its checkpoint written."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals(enabled: bool) -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM in a list, so that the run can stop between rounds. A second Ctrl-C acts at once."""
    received: list[int] = []
    times: list[float] = []

    def receive(number: int, frame: object) -> None:
        times.append(time.monotonic())
        if number == signal.SIGINT and times[-1] - times[0] > 0.5:  # A launcher may pass on the same keypress.
            raise KeyboardInterrupt
        received.append(number)

    previous_handlers = {}
    if enabled and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, receive)
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
