"""Runs MLPs on several threads.

A batch is split into shards of samples, and each shard of each MLP is one task in a table. The calling thread posts the
tasks and then works through them itself. Helper threads take the tasks that they get to first, so nothing waits for a
helper to start. The split depends on the shapes alone, so the results are the same bytes for any number of threads.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from ppo_lab.engines.kernels import dense
from ppo_lab.engines.kernels.jit import integers, kernel

MAX_SHARDS = 4
FORWARD, BACKWARD = 0, 1
# The columns that describe an MLP: addresses, and then sizes in bytes per sample. GRAD_BYTES is per shard.
TABLE, LAYERS, WORK, OUT, D_OUT, SCRATCH, WORK_BYTES, OUT_BYTES, SCRATCH_BYTES, GRAD_BYTES = range(10)
# A task has those columns and these, and so fills two cache lines.
_STATE, _KIND, _INPUTS, _FIRST, _SAMPLES, _SHARD = range(10, 16)
_EMPTY, _READY, _TAKEN = range(3)

# Multiply-adds below which a second thread costs more than it saves.
_MIN_SIZE_FOR_THREADS = 1_500_000
# An idle helper goes back to sleep after this many polls of the task table: about a millisecond.
_IDLE_POLLS = 3000
_LIBC = ctypes.PyDLL(None) if sys.platform == "linux" else None
_executor = ThreadPoolExecutor(2 * MAX_SHARDS, "ppo-lab")


# Atomic operations on a 64-bit word, with which the threads hand each other tasks inside a kernel.
_SYMBOL = "ppo_lab_yield"
if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
binding.add_symbol(_SYMBOL, ctypes.cast(_yield, ctypes.c_void_p).value)


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


@intrinsic
def load(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_word(builder, arguments[0]), "acquire", 8)

    return types.int64(types.int64), generate


@intrinsic
def compare_and_swap(_: Any, address: Any, old: Any, new: Any) -> Any:
    """Set the word to `new` if it is `old`, and return whether it was.

    A thread that reads `new` sees all earlier writes.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(_word(builder, arguments[0]), *arguments[1:], "seq_cst"), 1)

    return types.boolean(types.int64, types.int64, types.int64), generate


@intrinsic
def yield_core(_: Any) -> Any:
    """Let any other thread that is ready have this core."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.IntType(32), []), _SYMBOL), [])

    return types.void(), generate


@kernel
def _try_task(task: np.ndarray) -> bool:
    """Run a task if it is ready and no other thread takes it first. Returns whether this thread ran it."""
    state = np.int64(task.ctypes.data) + 8 * _STATE
    if load(state) != _READY or not compare_and_swap(state, _READY, _TAKEN):
        return False
    table, first, samples = carray(integers(task[TABLE]), (task[LAYERS], dense.COLUMNS)), task[_FIRST], task[_SAMPLES]
    inputs, work = task[_INPUTS] + 4 * first * table[0, dense.INPUTS], task[WORK] + first * task[WORK_BYTES]
    if task[_KIND] == FORWARD:
        dense.forward(table, samples, inputs, work, task[OUT] + first * task[OUT_BYTES])
    else:
        d_out, scratch = task[D_OUT] + first * task[OUT_BYTES], task[SCRATCH] + first * task[SCRATCH_BYTES]
        dense.backward(table, samples, inputs, work, d_out, scratch, task[_SHARD] * task[GRAD_BYTES])
    compare_and_swap(state, _TAKEN, _EMPTY)
    return True


@kernel
def _run(tasks: np.ndarray, kind: int, networks: np.ndarray, inputs: np.ndarray, shards: int) -> None:
    """Post a task for each MLP and shard, run those that no helper takes, and wait for the rest."""
    n, count = len(inputs), len(networks) * shards
    states = np.int64(tasks.ctypes.data) + 8 * _STATE
    for index in range(count):
        task, shard = tasks[index], index % shards
        for column in range(_STATE):
            task[column] = networks[index // shards, column]
        task[_KIND], task[_INPUTS], task[_SHARD] = kind, inputs.ctypes.data, shard
        task[_FIRST], task[_SAMPLES] = n * shard // shards, n * (shard + 1) // shards - n * shard // shards
        compare_and_swap(states + index * tasks.strides[0], _EMPTY, _READY)
    for index in range(count):
        _try_task(tasks[index])
    for index in range(count):
        while load(states + index * tasks.strides[0]) != _EMPTY:
            yield_core()


@kernel
def _help(tasks: np.ndarray) -> None:
    """A helper thread's loop.

    It starts from the table's end, so that it tends to get the same task in the backward pass as in the forward pass,
    and finds the activations in its own cache.
    """
    idle = 0
    while idle < _IDLE_POLLS:
        for index in range(len(tasks) - 1, -1, -1):
            idle = 0 if _try_task(tasks[index]) else idle
        idle += 1
        yield_core()


def submit_on_other_core(fn: Callable[..., None], *args: Any) -> Future[None]:
    """Run `fn` on a helper thread that avoids this thread's core, where the scheduler would often put it."""
    others = os.sched_getaffinity(0) - {_LIBC.sched_getcpu()} if _LIBC else None

    def run() -> None:
        if others:
            with suppress(OSError):
                os.sched_setaffinity(0, others)
        fn(*args)

    return _executor.submit(run)


class ThreadPool:
    """The task table and the helper threads of one engine. It uses at most `torch.get_num_threads()` threads."""

    def __init__(self) -> None:
        self._tasks = np.zeros((2 * MAX_SHARDS, 16), np.int64)
        self._helpers: list[Future[None]] = []

    def run(self, kind: int, networks: np.ndarray, inputs: np.ndarray, shards: int, weights: int) -> None:
        """Run a pass of the MLPs that `networks` describes. `weights` is how many weights they have together."""
        if weights * len(inputs) >= _MIN_SIZE_FOR_THREADS and (n_threads := torch.get_num_threads()) > 1:
            self._helpers = [helper for helper in self._helpers if not helper.done()]
            with suppress(RuntimeError):  # no thread can be started, as when the interpreter is exiting
                for _ in range(min(n_threads, len(networks) * shards) - 1 - len(self._helpers)):
                    self._helpers.append(submit_on_other_core(_help, self._tasks))
        _run(self._tasks, kind, networks, inputs, shards)
