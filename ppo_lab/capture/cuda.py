"""Capturing on a GPU: streams, memory pools and pinned memory. This is the only code that a rehearsal does not run."""

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ppo_lab.capture.backend import Backend, Capturable, Recording

# Up to torch 2.11, the allocator of pinned memory keeps a pointer to a graph whose capture failed.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class Cuda(Backend):
    """The `Backend` of a GPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._stream = torch.cuda.Stream(device)  # one for all graphs of a model: they share cuBLAS's workspace
        self._pools: dict[str, Any] = {}

    def staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        torch.cuda.synchronize(self.device)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self.device)

    @contextmanager
    def forbidding_syncs(self) -> Iterator[None]:
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def capture(self, capturable: Capturable, pool: str) -> Recording:
        graph, handle = torch.cuda.CUDAGraph(), self._pools.setdefault(pool, torch.cuda.graph_pool_handle())
        with self.side_stream(), _no_garbage_collection():
            torch.cuda.empty_cache()  # a graph's pool cannot use the memory that the warm-up has left in the cache
            try:
                with _capturing(graph, handle, capturable.generators):
                    outputs = capturable.fn()
            except BaseException:
                self._recover(graph, pool, capturable.generators)
                raise
        return Recording(graph.replay, outputs)

    def wait(self) -> None:
        torch.accelerator.current_stream(self._index).synchronize()  # `torch.cuda`'s takes several times as long

    def release(self) -> None:
        torch.cuda.synchronize(self.device)
        self._pools.clear()

    def _recover(self, failed: torch.cuda.CUDAGraph, pool: str, generators: Sequence[torch.Generator]) -> None:
        """Clean up after a failed capture.

        Torch's allocator and generators would go on as if it were still under way.
        """
        handle = self._pools.pop(pool)
        with suppress(RuntimeError):  # torch has already stopped allocating to the pool
            torch._C._cuda_endAllocateToPool(self._index, handle)
            torch._C._cuda_releasePool(self._index, handle)
            _failed_graphs.append(failed)
        # Only a capture that succeeds takes the generators out of their capturing state.
        scratch = torch.empty(1, device=self.device)
        with _capturing(torch.cuda.CUDAGraph(), None, generators):
            scratch.zero_()


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any, generators: Sequence[torch.Generator]) -> Iterator[None]:
    """Capture in this context. Unlike `torch.cuda.graph`, it raises the original error, which has the user's line."""
    if torch.__version__ < "2.14.0a0":  # from then on, a generator registers itself when it is first used
        for generator in generators:
            graph.register_generator_state(generator)
    # "thread_local" lets other threads, such as a renderer's, go on calling CUDA meanwhile.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    except BaseException:
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # that the graph is empty
            graph.capture_end()
        raise
    graph.capture_end()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing another graph during a capture aborts it."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
