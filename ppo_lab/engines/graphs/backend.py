"""A function to capture, and what differs between the ways to capture it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions.kl import _KL_REGISTRY

from ppo_lab.engines.graphs.lstm import CapturableLstm
from ppo_lab.engines.graphs.tracer import OpTracer, RunOp
from ppo_lab.policy.inspection import is_library_code
from ppo_lab.utils.memory import available_bytes
from ppo_lab.utils.reads import ReadSet
from ppo_lab.utils.snapshots import RngState

Function = Callable[[], list[Tensor]]


# The methods and attributes of variants, policies, layers and tensor environments that our captured functions use.
_CAPTURED = (
    *("surrogate", "value_loss", "extra_loss", "state", "forward", "evaluate_actions", "predict_values"),
    *("extra_value_loss", "phase_loss", "action_distribution", "state_value"),
    *("get_distribution", "initial_state", "observe", "transition", "action_masks", "max_episode_steps"),
)


@dataclass(frozen=True)
class Capturable:
    """A function to capture, with what is needed to trace it and undo its effects. `GraphCache` makes these."""

    fn: Function
    owners: Sequence[object] = ()
    """The objects that hold the user's code that it runs. It must not change them, since a replay would not."""
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """A context to enter around every run of its Python code."""
    generators: Sequence[torch.Generator] = ()
    """The random generators that it may draw from, beside torch's default one."""
    samples: Sequence[Tensor] = ()
    """Its inputs that have a row for each sample. A backend may run it on a few rows at a time."""

    def rng_state(self, device: torch.device) -> RngState:
        return RngState(device, self.generators, self.owners)

    def reads(self, device: torch.device) -> ReadSet:
        """The Python values that its code can read, as they are now."""
        owners = list(self.owners)
        # `kl_divergence` finds a user's formula in this registry, so no code names it.
        owners += [fn for fn in _KL_REGISTRY.values() if not str(fn.__module__).startswith(("torch.", "ppo_lab."))]
        # `PolicyChangeDetector` checks torch's own layers at the start of each stage. They need checking after each
        # epoch too only if the variant's code can reach them.
        users = [owner for owner in owners if not is_library_code(owner)]
        if len(users) < len(owners) and ReadSet(users, (*_CAPTURED, "after_epoch"), device).may_reach_networks:
            users = owners
        return ReadSet(users, _CAPTURED, device)


class Backend(ABC):
    """Captures and replays functions for a `GraphCache`. The defaults suit a CPU, and `Cuda` overrides them all."""

    for_gpu = True
    """Whether code must keep the rules of a GPU, such as making no tensor on the host."""
    rounds_as_torch = True
    """Whether a replay runs torch's own kernels."""
    uses_arrays = False
    """Whether a minibatch's indices and statistics are passed as NumPy arrays, which are quicker to slice and copy."""
    needs_comparable_reads = False
    """Whether to refuse code that can read or change something that `ReadSet` cannot compare, such as a logger."""
    lstm = CapturableLstm()
    """Runs a recurrent policy's LSTMs in captured code."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def capture(self, capturable: Capturable, pool: str) -> tuple[Callable[[], None], list[Tensor]]:
        """Record a function without running it. Returns the replay, and the outputs that each replay overwrites.

        Graphs of one pool reuse each other's scratch memory: read one's outputs before replaying another.
        """

    def record(self, capturable: Capturable, run_op: RunOp) -> list[Tensor]:
        """On a CPU, run a function with `run_op` in place of torch's dispatch, and undo that. Returns its outputs."""
        drawn = RngState(self.device, capturable.generators, owners=())  # the audit has ruled out all but torch's draws
        tracer = OpTracer(self.device, capturable.generators, run_op, for_gpu=self.for_gpu)
        try:
            outputs = tracer.run(capturable.fn)
        finally:
            tracer.undo()
            drawn.restore()
        if tracer.hazard is not None:
            raise RuntimeError(f"operation not permitted when capturing: {tracer.hazard}")
        return outputs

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
