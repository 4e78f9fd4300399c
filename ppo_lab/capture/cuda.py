"""Capturing on a GPU: streams, memory pools and pinned memory. This is the only code that a rehearsal does not run."""

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ppo_lab.capture.backend import Backend, Capturable, Function, Recording
from ppo_lab.capture.guard import Guard
from ppo_lab.capture.lanes import Lanes, access_of, launches_nothing, storages_overlap
from ppo_lab.capture.tracer import OpTracer
from ppo_lab.compiler.dispatch import new_tensors, storage_of, tensors_in

_STREAMS = 4
# A graph on several streams takes longer to launch, which a short one does not win back.
_MIN_RESULTS = 40
# It also holds all of its results at once, and cuBLAS takes a workspace for each stream and thread.
_MAX_RESULT_BYTES, _WORKSPACE_BYTES = 2**29, 2**28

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

    def prepare(self, capturable: Capturable, traced: OpTracer) -> Capturable:
        """Spread it over several streams, if that pays and its operators show all that it reads and writes.

        Another library's kernel shows nothing, and code that can reach one is `incomparable`.
        """
        size = sum(traced.result_bytes)
        pays = len(traced.result_bytes) >= _MIN_RESULTS and size <= _MAX_RESULT_BYTES
        if not pays or size + _WORKSPACE_BYTES > self.free_bytes() / 4:
            return capturable
        may_hide_work = traced.custom_operators or Guard.of_code(capturable.scope, self.device).incomparable
        if may_hide_work or storages_overlap(traced.outside.values()):
            return capturable
        streams = [self._stream, *_further_streams(self._index)]
        return replace(capturable, fn=lambda: _OnStreams(streams).run(capturable.fn))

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


class _OnStreams(TorchDispatchMode):
    """Launches each operator on the stream of its lane. The first stream is the current one, and joins the others."""

    def __init__(self, streams: Sequence[torch.cuda.Stream]) -> None:
        super().__init__()
        self._streams, self._lanes = streams, Lanes(len(streams))
        self._start = streams[0].record_event()
        self._ends: list[Any] = []
        # The allocator would hand out a freed tensor's memory while another stream still reads it.
        self._held: list[torch.UntypedStorage] = []

    def run(self, fn: Function) -> list[Tensor]:
        with self:
            outputs = fn()
        for operator in self._lanes.latest[1:]:
            if operator >= 0:
                self._streams[0].wait_event(self._ends[operator])
        return outputs

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "profiler" or launches_nothing(op):
            return op(*args, **kwargs)
        lane, waits_for = self._lanes.place(access_of(op, args, kwargs))
        stream = self._streams[lane]
        for event in [self._ends[each] for each in waits_for] or [self._start]:  # which brings it into the capture
            stream.wait_event(event)
        with torch.cuda.stream(stream):
            output = op(*args, **kwargs)
        self._ends.append(stream.record_event())
        inputs = tensors_in((args, kwargs))
        results = new_tensors(output, inputs).values()
        self._lanes.note_written(map(storage_of, results))
        self._held += map(Tensor.untyped_storage, (*inputs, *results))
        return output


@cache
def _further_streams(index: int) -> list[torch.cuda.Stream]:
    """All models share these. Their priority puts them in another of torch's pools than the streams that capture.

    So they keep their workspaces, since destroying a graph frees that of the stream which captured it.
    """
    return [torch.cuda.Stream(index, priority=-1) for _ in range(_STREAMS - 1)]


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
