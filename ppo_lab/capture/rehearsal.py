"""Imitates a CUDA graph on a CPU, so that the capture code can be tested without a GPU."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ppo_lab.capture.backend import Backend, Capturable, Recording
from ppo_lab.compiler.dispatch import new_tensors, tensors_in, written_by


class TracedOp(NamedTuple):
    """One call of an operator, which a rehearsal can repeat."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: dict[int, Tensor]
    """The outputs that are new tensors and not views, by their position among the outputs."""
    grad_enabled: bool


class OpList(list[TracedOp]):
    """The operators that a GPU would launch."""

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # An alias keeps the storage and the strides that a tensor has now, as a kernel's arguments do.
        frozen = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        output = op(*args, **kwargs)
        results = {index: each.detach() for index, each in new_tensors(output, tensors_in(frozen)).items()}
        if results or written_by(op, args, kwargs):
            self.append(TracedOp(op, frozen[0], frozen[1], results, torch.is_grad_enabled()))
        return output


class Rehearsal(Backend):
    """The `Backend` that replays a list of traced operators.

    As in a real graph, Python values are frozen, tensors keep their addresses, and each replay overwrites the outputs.
    """

    def capture(self, capturable: Capturable, pool: str) -> Recording:
        ops = OpList()
        outputs = self.record(capturable, ops.run)
        for traced in ops:  # a real graph's results hold nothing until its first replay
            for result in traced.results.values():
                if result.is_floating_point():
                    result.fill_(math.nan)
        return Recording(lambda: replay(ops), outputs)


def replay(ops: list[TracedOp]) -> None:
    for traced in ops:
        with torch.set_grad_enabled(traced.grad_enabled):  # some kernels keep a workspace only then
            fresh = tensors_in(traced.op(*traced.args, **traced.kwargs))
        for index, result in traced.results.items():
            result.copy_(fresh[index])
