"""Keeps a command's results the same on any number of cores."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    """Torch's operators round by their number of threads, so that is fixed. Our kernels do not, and keep the cores."""
    import torch

    from ppo_lab.compiler.threads import ThreadPool

    before = torch.get_num_threads(), ThreadPool.limit
    ThreadPool.limit = ThreadPool.limit or before[0]
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        ThreadPool.limit = before[1]
