"""Runs kernels on several threads.

Work is split into shards, and each shard is one task in a table. The calling thread posts the tasks and then works
through them itself. Helper threads take the tasks that they get to first, so nothing waits for a helper to start. The
split depends on the shapes alone, so the results are the same bytes for any number of threads.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ppo_lab.compiler.jit import call, kernel

MAX_SHARDS = 4
# The table has a task for each shard. A task's row is padded to two cache lines.
TASK_WIDTH = 16
_STATE, _STATUS, _FUNCTION, _ARGUMENTS = range(4)
_EMPTY, _READY, _TAKEN = range(3)
# In the second cache line of row i: whether helper i is awake. And in that of row 0: whether they must stay so.
_AWAKE, _HELD = 8, 9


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
def post(task: np.ndarray, function: int, first: int, second: int, third: int) -> None:
    """Offer any thread a call of a kernel, whose address comes from `jit.address_of`."""
    task[_FUNCTION], task[_ARGUMENTS], task[_ARGUMENTS + 1], task[_ARGUMENTS + 2] = function, first, second, third
    compare_and_swap(np.int64(task.ctypes.data), _EMPTY, _READY)


@kernel
def _try_task(task: np.ndarray) -> bool:
    """Run a task if it is ready and no other thread takes it first. Returns whether this thread ran it."""
    state = np.int64(task.ctypes.data)
    if load(state) != _READY or not compare_and_swap(state, _READY, _TAKEN):
        return False
    task[_STATUS] = call(task[_FUNCTION], task[_ARGUMENTS], task[_ARGUMENTS + 1], task[_ARGUMENTS + 2])
    compare_and_swap(state, _TAKEN, _EMPTY)
    return True


@kernel
def finish_tasks(tasks: np.ndarray, count: int) -> int:
    """Run those of the posted tasks that no helper takes, and wait for the rest. Returns the first status but 0."""
    for index in range(count):
        _try_task(tasks[index])
    status = 0
    for index in range(count):
        while load(np.int64(tasks[index].ctypes.data)) != _EMPTY:
            yield_core()
        status = status or tasks[index, _STATUS]
    return status


@kernel
def _help(tasks: np.ndarray, helper: int) -> None:
    """A helper thread's loop.

    It starts from the table's end, so that it tends to get the same task in the backward pass as in the forward pass,
    and finds the activations in its own cache.
    """
    idle, held = 0, np.int64(tasks[0, _HELD:].ctypes.data)
    while idle < _IDLE_POLLS or load(held):
        for index in range(len(tasks) - 1, -1, -1):
            idle = 0 if _try_task(tasks[index]) else idle
        idle += 1
        yield_core()
    tasks[helper, _AWAKE] = 0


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
    """The task table and the helper threads of one model's programs."""

    limit: ClassVar[int | None] = None
    """The most threads to use, the caller's included. By default, as many as torch does."""

    def __init__(self) -> None:
        self.tasks = np.zeros((MAX_SHARDS, TASK_WIDTH), np.int64)

    @classmethod
    def allowed(cls) -> int:
        return cls.limit or torch.get_num_threads()

    def wake(self, tasks: int) -> None:
        """Have helpers ready for so many tasks. They go back to sleep when they have been idle for a while."""
        for helper in range(min(self.allowed(), tasks) - 1):
            if not self.tasks[helper, _AWAKE]:
                self.tasks[helper, _AWAKE] = 1
                with suppress(RuntimeError):  # no thread can be started, as when the interpreter is exiting
                    submit_on_other_core(_help, self.tasks, helper)

    @contextmanager
    def kept_awake(self, tasks: int) -> Iterator[None]:
        """A context for a long call of a kernel, during which nobody could wake them again."""
        try:
            self.tasks[0, _HELD] = 1
            self.wake(tasks)
            yield
        finally:
            self.tasks[0, _HELD] = 0
