"""Captures a function as a `Program`."""

from collections.abc import Callable

import torch
from torch import Tensor

from ppo_lab.engines.graphs.backend import Backend, Capturable
from ppo_lab.engines.graphs.cpu.lstm import CompiledLstm
from ppo_lab.engines.graphs.cpu.program import Program
from ppo_lab.engines.graphs.cpu.recorder import Recorder
from ppo_lab.engines.graphs.cpu.schedule import schedule
from ppo_lab.engines.graphs.cpu.simplify import simplified
from ppo_lab.engines.kernels.threads import ThreadPool


class CompiledCpu(Backend):
    """The `Backend` of `cpu_graph`."""

    for_gpu = False
    rounds_as_torch = False
    uses_arrays = True
    lstm = CompiledLstm()

    def __init__(self, device: torch.device, needs_comparable_reads: bool = False) -> None:
        super().__init__(device)
        self.needs_comparable_reads = needs_comparable_reads
        self._threads = ThreadPool()

    def capture(self, capturable: Capturable, pool: str) -> tuple[Callable[[], None], list[Tensor]]:
        recorder = Recorder()
        outputs = self.record(capturable, recorder.run)
        code = recorder.code
        for output in outputs:  # these outlive a replay, so they keep the memory that they have
            code.buffer_of(output).storage = output.untyped_storage()
        samples = len(capturable.samples[0]) if capturable.samples else 1
        parts = schedule(simplified(code.steps), samples, [code.buffer_of(each) for each in capturable.samples])
        return Program(parts, self._threads).replay, outputs
