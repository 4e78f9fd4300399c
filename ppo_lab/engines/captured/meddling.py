"""Notices a loss that does more than read its batch. That would not reach what a paused program computes itself."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppo_lab.capture.tracer import current_place
from ppo_lab.engines.batch_source import EagerBatchSource
from ppo_lab.engines.captured.handover import tensors_of
from ppo_lab.engines.eager import EagerUpdateStep
from ppo_lab.engines.interface import PhaseInputs
from ppo_lab.fields import EXTRAS
from ppo_lab.utils.snapshots import same_numbers
from ppo_lab.utils.trees import leaves
from ppo_lab.variant.combined import CombinedVariant

_USES_OF_AUTOGRAD = (torch.autograd.grad, Tensor.register_hook, Tensor.retain_grad)


def shared_fields(inputs: PhaseInputs, variant: CombinedVariant) -> set[str]:
    """The fields that the networks, PPO's own terms or the statistics may read, beside the user's terms."""
    fields = {name for name in inputs.samples.fields if not name.startswith(EXTRAS)}
    return fields - ({"advantages"} if "surrogate" in variant.custom_terms else set())


class ProbingStep(EagerUpdateStep):
    """The step in plain torch, which can also watch the loss closely."""

    finding: str | None = None
    _seen: list[tuple[EagerBatchSource, EagerBatchSource, dict[Tensor, Tensor]]] | None = None

    def probe(self, indices: Tensor) -> Tensor:
        """`gradient`, which also sets `finding`. It is a real step, so the loss runs no more often than usual."""
        self._seen = []
        with _AutogradWatch() as watch:
            stats = self.gradient(indices)
        self.finding = watch.finding
        fields = shared_fields(self.inputs, self._variant)
        for used, fresh, pairs in self._seen:
            for name in fields & used.gathered.keys():
                pairs |= dict(zip(leaves(used.stored(name)), leaves(fresh.stored(name)), strict=True))
            if not all(same_numbers(now, before) for now, before in pairs.items()):
                self.finding = "the loss edits a tensor of its batch"
        self._seen = None
        return stats

    def _source(self, indices: Tensor, advantage: Tensor) -> EagerBatchSource:
        if self._seen is None:
            return super()._source(indices, advantage)
        fresh = EagerBatchSource(self._networks, self.inputs.samples, indices, advantage.clone(), self._trains_trunk)
        used = super()._source(indices, advantage)
        results = tensors_of(list(used.computed().values()))
        self._seen.append((used, fresh, {each: each.detach().clone() for each in results}))
        return used


class _AutogradWatch(TorchFunctionMode):
    """Notes the first call that takes a gradient, or that hooks into the backward pass."""

    finding: str | None = None

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn in _USES_OF_AUTOGRAD:
            self.finding = self.finding or f"the loss calls {fn.__name__} at {current_place()}"
        return fn(*args, **kwargs or {})
