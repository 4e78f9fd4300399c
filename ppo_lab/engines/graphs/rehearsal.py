"""Imitates a CUDA graph on a CPU, so that the capture code can be tested without a GPU."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ppo_lab.engines.graphs.backend import Backend, Function
from ppo_lab.engines.graphs.tracer import OpTracer, TracedOp, tensors_in
from ppo_lab.utils.snapshots import RngState


class Rehearsal(Backend):
    """The `Backend` that replays a list of traced operators.

    As in a real graph, Python values are frozen, tensors keep their addresses, and each replay overwrites the outputs.
    """

    def capture(
        self, fn: Function, pool: str, generators: Sequence[torch.Generator] = ()
    ) -> tuple[Callable[[], None], list[Tensor]]:
        drawn = RngState(self.device, generators, owners=())  # only torch's: the audit has ruled out other draws
        tracer = OpTracer(self.device, generators, keep_ops=True)
        try:
            outputs = tracer.run(fn)
        finally:  # a real capture runs nothing
            tracer.undo()
            drawn.restore()
        if tracer.hazard is not None:
            raise RuntimeError(f"operation not permitted when capturing: {tracer.hazard}")
        ops = tracer.ops
        for traced in ops:  # a real graph's results hold nothing until its first replay
            for _, result in traced.results:
                if result.is_floating_point():
                    result.fill_(math.nan)
        return lambda: replay(ops), outputs


def replay(ops: list[TracedOp]) -> None:
    for traced in ops:
        with torch.set_grad_enabled(traced.grad_enabled):  # some kernels keep a workspace only then
            fresh = tensors_in(traced.op(*traced.args, **traced.kwargs))
        for index, result in traced.results:
            result.copy_(fresh[index])
