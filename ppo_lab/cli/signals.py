"""Handles signals at the command line. The first one saves the run and exits, and a second Ctrl-C exits at once."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Signalled(KeyboardInterrupt):
    """Raised in the main thread for a stopping signal. `status` is the exit status that the shell expects."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.status = 128 + number


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        if received and number == signal.SIGINT:
            os._exit(128 + number)
        received.append(number)
        if len(received) == 1:  # a scheduler may repeat its SIGTERM, which must not cut the save short
            raise Signalled(number)

    numbers = _stopping_signals() if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stopping_signals() -> list[signal.Signals]:
    """SIGHUP comes when a terminal closes. Windows has none, and under `nohup` it stays ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers
