"""How the parent and its workers talk: arrays in shared memory, and short messages. Imports neither torch nor SB3."""

import math
import mmap
import os
import select
import tempfile
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium import spaces

from ppo_lab.envs.arrays import layout
from ppo_lab.errors import UsageError

_CACHE_LINE = 64


def open_memory() -> int:
    """A file descriptor for anonymous memory.

    The system frees it with its last user, and /dev/shm does not limit it.
    """
    try:
        return os.memfd_create("ppo-lab")
    except (AttributeError, OSError):
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


class SharedArrays:
    """The (n_envs, ...) arrays of one step, in memory that the parent and all workers have mapped."""

    def __init__(
        self, descriptor: int, n_envs: int, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]
    ) -> None:
        parts = layout(observation_space)
        self.action_shape = None if action_space.shape is None else (n_envs, *action_space.shape)
        fields: list[tuple[tuple[int, ...], Any]] = [
            ((n_envs,), np.float32),
            ((n_envs,), bool),
            ((n_envs,), bool),
            ((n_envs,), bool),
            ((8 * math.prod(self.action_shape or (1,)),), np.uint8),
            *(((n_envs, *(part.shape or ())), part.dtype) for part in parts.values()),
        ]
        sizes = [
            -(-math.prod(shape) * np.dtype(dtype).itemsize // _CACHE_LINE) * _CACHE_LINE for shape, dtype in fields
        ]
        if os.fstat(descriptor).st_size < sum(sizes):
            _reserve(descriptor, sum(sizes))
        memory, offsets = mmap.mmap(descriptor, sum(sizes)), np.cumsum([0, *sizes])
        arrays = [np.ndarray(*field, memory, int(offset)) for field, offset in zip(fields, offsets, strict=False)]
        # `busy` marks the environment that each worker is stepping, so that a crash can name it.
        self.rewards, self.dones, self.mask, self.busy, self._actions, *observations = arrays
        self.observations = dict(zip(parts, observations, strict=True))
        self._views: dict[str, np.ndarray] = {}

    def actions(self, code: str) -> np.ndarray:
        """A view of the shared actions in the sender's dtype, so that they are never cast."""
        if code not in self._views:
            self._views[code] = np.ndarray(self.action_shape or (), code, self._actions)
        return self._views[code]


def _reserve(descriptor: int, size: int) -> None:
    """Allocate every page now. If one could not be allocated later, the process would die of a bus error."""
    try:
        for start in range(0, size, 2**20):
            piece = bytes(min(2**20, size - start))
            while piece:
                piece = piece[os.write(descriptor, piece) :]
    except OSError as error:
        raise UsageError(
            f"The workers need {size / 2**20:.1f} MiB of shared memory, which cannot be had ({error.strerror}). "
            "Use fewer environments, or backend='sync'."
        ) from error


# A message's first byte. A step is followed by its actions' type code; a call by a pickle. An echo is sent back.
STEP, PARTIAL_STEP, CALL, ECHO = b"s", b"p", b"c", b"e"
# A message up to this size goes out in one system call, so an interrupt cannot cut it.
ONE_WRITE_BYTES = 16_384
# Waking a sleeping core costs more than a cheap environment's step, so a reader stays awake this long.
_SPIN_SECONDS = 200e-6


class Channel:
    """One end of the socket between the parent and a worker. It raises EOFError or OSError once the other is gone."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)  # a simulator that an environment starts must not hold it open
        connection = Connection(descriptor)
        self.send, self.receive, self.close = connection.send_bytes, connection.recv_bytes, connection.close
        self.descriptor = descriptor
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def spin(self) -> bool:
        """Poll briefly for a message, yielding the core to any process that has work. Returns whether one came."""
        deadline = perf_counter() + _SPIN_SECONDS
        while not self._poll.poll(0):
            if perf_counter() > deadline:
                return False
            os.sched_yield()
        return True
