"""The `cpu_graph` engine."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from ppo_lab.engines.graphs.backend import Backend
from ppo_lab.engines.graphs.cpu.backend import CompiledCpu
from ppo_lab.engines.graphs.engine import MAX_RECAPTURES, GraphEngine
from ppo_lab.engines.graphs.update_step import GraphUpdateStep
from ppo_lab.engines.kernels import blas, losses
from ppo_lab.engines.optimizer_state import runs_users_code
from ppo_lab.errors import UnsupportedError
from ppo_lab.interfaces import EngineContext, PhaseInputs
from ppo_lab.maths import GaeInputs
from ppo_lab.utils.trees import leaves

# From so many numbers in a batch of images on, a graph gains little on plain torch, and needs more memory.
_MANY_PIXELS = 2**17


class CpuGraphEngine(GraphEngine):
    """Captures what `cuda_graph` does, and replays it with compiled kernels.

    It takes the place of plain torch, in which a change to any Python value takes effect at once. So it looks for such
    a change before every step, and under "auto" it refuses code in which it could miss one.
    """

    def __init__(self, context: EngineContext) -> None:
        blas.require_32_bit_sizes()
        super().__init__(context)

    def check(self, stage: str, trial_inputs: Sequence[PhaseInputs]) -> None:
        if self.context.automatic and (reason := self._why_not_automatic(stage, trial_inputs)):
            raise UnsupportedError(reason)
        for inputs in trial_inputs if stage == "update" else ():
            self._refuse_users_optimizer(inputs)
        super().check(stage, trial_inputs)

    def update_step(self, inputs: PhaseInputs) -> GraphUpdateStep:
        self._refuse_users_optimizer(inputs)
        return super().update_step(inputs)

    def running(self) -> AbstractContextManager[None]:
        return blas.SINGLE_THREADED

    def advantages(self, rollout: GaeInputs) -> Tensor:
        return losses.advantages_of(rollout)

    def _make_backend(self, device: torch.device) -> Backend:
        return CompiledCpu(device, needs_comparable_reads=self.context.automatic)

    def _why_not_automatic(self, stage: str, trial_inputs: Sequence[PhaseInputs]) -> str | None:
        """Why another engine would be at least as quick, or safer."""
        context, networks = self.context, self.networks
        if networks.bf16:
            return "the CPU kernels compute in fp32"
        if context.keeps_changing:
            return "the policy is changed too often for capturing it to pay"
        in_update = max((inputs.phase.batch_size for inputs in trial_inputs), default=context.batch_size)
        if any(isinstance(module, nn.modules.conv._ConvNd) for module in networks.modules):
            numbers = sum(leaf.numel() for leaf in leaves(networks.example(1))) * (
                in_update if stage == "update" else context.n_envs
            )
            if numbers >= _MANY_PIXELS:
                return "convolutions take most of the time, and torch runs those"
        return None

    def _refuse_users_optimizer(self, inputs: PhaseInputs) -> None:
        """It might change a Python value that the captured code reads."""
        captures_users_code = self.networks.runs_users_code or self.context.variant.may_bring_losses
        if self.context.automatic and captures_users_code and any(map(runs_users_code, inputs.optimizers)):
            raise UnsupportedError("the optimizer runs code of yours between the minibatches")

    def _verify(self, key: object, users_env: bool = False) -> None:
        if not (self.networks.runs_users_code or users_env):
            return
        graph = getattr(self._cache.items.get(key), "graph", None)
        if key in self._verified and (graph is None or not graph.users_reads.changed()):
            return
        if graph is not None:
            self._verified.add(key)
        if (place := self._stale_line(graph)) is not None:
            self._recapture(place, MAX_RECAPTURES, "Keep it in a buffer to spare that.")
