"""Running networks side by side, each split into lanes of rows.

The caller posts a task for each network and lane, and then works through them itself. Helper threads take what they
can, so none is ever waited for to start. What a task computes depends on the shapes alone: the bytes are the same for
any number of threads, and any timing.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numba import carray

from ppo_lab.engines.kernels import dense
from ppo_lab.engines.kernels.atomics import give_way, load, swap
from ppo_lab.engines.kernels.jit import integers, kernel

MAX_LANES = 4
FORWARD, BACKWARD = 0, 1
# A network is described by a row of addresses, then sizes in bytes: per row of the batch, or for gradients per lane.
TABLE, LAYERS, WORK, OUT, D_OUT, SCRATCH, WORK_BYTES, OUT_BYTES, SCRATCH_BYTES, GRAD_BYTES = range(10)
# A task is such a row, and these. It fills two cache lines.
_STATE, _KIND, _INPUTS, _FIRST, _ROWS, _LANE = range(10, 16)
_EMPTY, _READY, _TAKEN = range(3)

# Multiply-adds below which a second thread costs more than it saves.
_WORTH_SHARING = 1_500_000
# An idle helper goes back to sleep after this many looks at the board: about a millisecond.
_PATIENCE = 3000
_LIBC = ctypes.PyDLL(None) if sys.platform == "linux" else None
_threads = ThreadPoolExecutor(2 * MAX_LANES, "ppo-lab")


@kernel
def _attempt(task: np.ndarray) -> bool:
    state = np.int64(task.ctypes.data) + 8 * _STATE
    if load(state) != _READY or not swap(state, _READY, _TAKEN):
        return False
    table, first, rows = carray(integers(task[TABLE]), (task[LAYERS], dense.COLUMNS)), task[_FIRST], task[_ROWS]
    inputs, work = task[_INPUTS] + 4 * first * table[0, dense.INPUTS], task[WORK] + first * task[WORK_BYTES]
    if task[_KIND] == FORWARD:
        dense.forward(table, rows, inputs, work, task[OUT] + first * task[OUT_BYTES])
    else:
        d_out, scratch = task[D_OUT] + first * task[OUT_BYTES], task[SCRATCH] + first * task[SCRATCH_BYTES]
        dense.backward(table, rows, inputs, work, d_out, scratch, task[_LANE] * task[GRAD_BYTES])
    swap(state, _TAKEN, _EMPTY)
    return True


@kernel
def _run(board: np.ndarray, kind: int, networks: np.ndarray, inputs: np.ndarray, lanes: int) -> None:
    n, count = len(inputs), len(networks) * lanes
    states = np.int64(board.ctypes.data) + 8 * _STATE
    for index in range(count):
        task, lane = board[index], index % lanes
        for column in range(_STATE):
            task[column] = networks[index // lanes, column]
        task[_KIND], task[_INPUTS], task[_LANE] = kind, inputs.ctypes.data, lane
        task[_FIRST], task[_ROWS] = n * lane // lanes, n * (lane + 1) // lanes - n * lane // lanes
        swap(states + index * board.strides[0], _EMPTY, _READY)
    for index in range(count):
        _attempt(board[index])
    for index in range(count):
        while load(states + index * board.strides[0]) != _EMPTY:
            give_way()


@kernel
def _help(board: np.ndarray) -> None:
    """From the far end of the board, so that a task's backward pass tends to find its activations in this cache."""
    idle = 0
    while idle < _PATIENCE:
        for index in range(len(board) - 1, -1, -1):
            idle = 0 if _attempt(board[index]) else idle
        idle += 1
        give_way()


def beside(fn: Callable[..., None], *args: Any) -> Future[None]:
    """Start `fn` on a thread that keeps off this one's core, where the scheduler would otherwise often wake it."""
    others = os.sched_getaffinity(0) - {_LIBC.sched_getcpu()} if _LIBC else None

    def run() -> None:
        if others:
            with suppress(OSError):
                os.sched_setaffinity(0, others)
        fn(*args)

    return _threads.submit(run)


class Crew:
    """Uses as many threads as torch may."""

    def __init__(self) -> None:
        self._board = np.zeros((2 * MAX_LANES, 16), np.int64)
        self._helpers: list[Future[None]] = []

    def run(self, kind: int, networks: np.ndarray, inputs: np.ndarray, lanes: int, weights: int) -> None:
        """`weights` is how many the networks have together."""
        if weights * len(inputs) >= _WORTH_SHARING and (threads := torch.get_num_threads()) > 1:
            self._helpers = [helper for helper in self._helpers if not helper.done()]
            with suppress(RuntimeError):  # no thread can be started, as when the interpreter is exiting
                for _ in range(min(threads, len(networks) * lanes) - 1 - len(self._helpers)):
                    self._helpers.append(beside(_help, self._board))
        _run(self._board, kind, networks, inputs, lanes)
