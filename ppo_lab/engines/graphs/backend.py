"""What differs between a CUDA graph and its rehearsal on a CPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

Function = Callable[[], list[Tensor]]


class Backend(Protocol):
    """Captures and replays functions on one kind of device. `Cuda` and `Rehearsal` implement it."""

    device: torch.device

    def staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory that a graph may copy to and from."""

    def side_stream(self) -> AbstractContextManager[Any]:
        """A context that runs on the stream that will capture. The warm-up must run there too."""

    def forbidding_syncs(self) -> AbstractContextManager[Any]:
        """A context in which an operator that waits for the device raises RuntimeError."""

    def capture(
        self, fn: Function, pool: str, generators: Sequence[torch.Generator] = ()
    ) -> tuple[Callable[[], None], list[Tensor]]:
        """Record `fn` without running it. Returns the replay, and the outputs that each replay overwrites.

        Graphs of one pool reuse each other's scratch memory: read one's outputs before replaying another.
        """

    def wait(self) -> None:
        """Block until the device has done all that was launched."""

    def release(self) -> None:
        """Forget the pools, once every graph is gone."""

    def free_bytes(self) -> float:
        """The memory that is free on the device."""
