"""Messages between a parent and a worker. Imports neither torch nor SB3."""

import os
import select
from multiprocessing.connection import Connection
from time import perf_counter

# A message's first byte. A step is followed by its actions' type code; a call by a pickle. An echo is sent back.
STEP, PARTIAL_STEP, CALL, ECHO = b"s", b"p", b"c", b"e"
# A message up to this size goes out in one system call, so an interrupt cannot cut it.
ONE_WRITE_BYTES = 16_384
# Waking a sleeping core costs more than a cheap environment's step, so a reader stays awake this long.
_SPIN_SECONDS = 200e-6


class Channel:
    """Raises EOFError or OSError once the other side is gone."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)  # a simulator that an environment starts must not hold it open
        connection = Connection(descriptor)
        self.send, self.receive, self.close = connection.send_bytes, connection.recv_bytes, connection.close
        self.descriptor = descriptor
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def spin(self) -> bool:
        """Wait briefly for a message, giving way to any process that has work."""
        deadline = perf_counter() + _SPIN_SECONDS
        while not self._poll.poll(0):
            if perf_counter() > deadline:
                return False
            os.sched_yield()
        return True
