"""What differs between capturing on a GPU and on a CPU."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

Function = Callable[[], list[Tensor]]


class Backend(ABC):
    """Captures and replays functions for a `GraphCache`. The defaults suit a CPU, and `Cuda` overrides them all."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def capture(
        self, fn: Function, pool: str, generators: Sequence[torch.Generator] = ()
    ) -> tuple[Callable[[], None], list[Tensor]]:
        """Record `fn` without running it. Returns the replay, and the outputs that each replay overwrites.

        Graphs of one pool reuse each other's scratch memory: read one's outputs before replaying another.
        """

    def staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory that a graph may copy to and from."""
        return torch.zeros(shape, dtype=dtype)

    def side_stream(self) -> AbstractContextManager[Any]:
        """A context that runs on the stream that will capture. The warm-up must run there too."""
        return nullcontext()

    def forbidding_syncs(self) -> AbstractContextManager[Any]:
        """A context in which an operator that waits for the device raises RuntimeError."""
        return nullcontext()

    def wait(self) -> None:  # noqa: B027
        """Block until the device has done all that was launched."""

    def release(self) -> None:  # noqa: B027
        """Forget the pools, once every graph is gone."""

    def free_bytes(self) -> float:
        """The memory that is free on the device."""
        return math.inf
