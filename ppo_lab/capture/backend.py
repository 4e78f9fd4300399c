"""A function to capture, and what differs between the ways to capture it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppo_lab.capture.search import Scope
from ppo_lab.capture.tracer import OpTracer
from ppo_lab.compiler.dispatch import RunOp
from ppo_lab.utils.memory import available_bytes

Function = Callable[[], list[Tensor]]


class Recording(NamedTuple):
    """What a `Backend` makes of a function."""

    replay: Callable[..., None]
    outputs: list[Tensor]
    """Each replay overwrites them."""
    calls_torch: bool = False
    """Whether a replay runs some of torch's operators, which may raise for any reason."""
    checks_indices: bool = False
    """Whether it raises for an index out of range, where plain torch would raise too."""
    program: Any = None
    """The compiler's `Program`, if a `Series` can replay it."""
    release_memory: Callable[[], None] = lambda: None
    """Frees what holds nothing between replays, so that plain torch has room."""


@dataclass(frozen=True)
class Capturable:
    """A function to capture, with what is needed to trace it and undo its effects."""

    fn: Function
    scope: Scope = field(default_factory=Scope)
    """The objects whose code it runs. It must not change them, since a replay would not."""
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """A context to enter around every trace of its Python code."""
    plain_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """The same for the runs in plain torch with which a replay is compared."""
    generators: Sequence[torch.Generator] = ()
    """The random generators that it may draw from, beside torch's default one."""
    samples: Sequence[Tensor] = ()
    """Its inputs that have a row for each sample. A backend may run it on a few rows at a time."""
    read_only: Sequence[Tensor] = ()
    """Copies of the caller's data. An edit of one would not reach the original, so it is a hazard."""
    settings: Callable[[], Any] = tuple
    """Returns whatever else a graph would freeze, such as the addresses of its inputs."""
    must_be_comparable: bool = False
    """Whether to refuse code that can read or change something that a `Guard` cannot compare, such as a logger."""


class Backend(ABC):
    """Captures and replays functions. The defaults suit a CPU."""

    for_gpu = True
    """Whether code must keep the rules of a GPU, such as making no tensor on the host."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def prepare(self, capturable: Capturable, traced: OpTracer) -> Capturable:
        """The form of a function to capture, given the tracer of an earlier run."""
        return capturable

    @abstractmethod
    def capture(self, capturable: Capturable, pool: str) -> Recording:
        """Record a function without running it.

        Graphs of one pool reuse each other's scratch memory: read one's outputs before replaying another.
        """

    def record(self, capturable: Capturable, run_op: RunOp) -> list[Tensor]:
        """On a CPU, run a function with `run_op` in place of torch's dispatch, and undo its writes."""
        tracer = OpTracer(self.device, capturable.generators, run_op, for_gpu=self.for_gpu)
        try:
            outputs = tracer.run(capturable.fn)
        finally:
            tracer.undo()
        if tracer.hazard is not None:
            raise RuntimeError(f"operation not permitted when capturing: {tracer.hazard}")
        return outputs

    def running(self) -> AbstractContextManager[None]:
        """A context around a long series of replays, for settings of the whole process."""
        return nullcontext()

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
        return available_bytes(self.device)
