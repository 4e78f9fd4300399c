"""The way back from an update that went wrong or was cut short."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_LAYOUT = attrgetter("shape", "dtype", "device")


class Undo:
    """A copy of the weights and of their optimizers' state. Each `take` reuses its memory."""

    def __init__(self) -> None:
        self.taken_at: int | None = None
        """The step of the update that the copy precedes."""
        self._live: list[Tensor] = []
        self._layouts: list[Any] = []

    @torch.no_grad()
    def take(self, step: int, weights: Mapping[str, Tensor], optimizers: Sequence[Optimizer]) -> None:
        self.taken_at = None
        self._weights = weights
        self._states = {each: {key: dict(state) for key, state in each.state.items()} for each in optimizers}
        states = (state for each in self._states.values() for state in each.values())
        self._live = [*weights.values(), *(v for state in states for v in state.values() if type(v) is Tensor)]
        if (layouts := list(map(_LAYOUT, self._live))) != self._layouts:
            self._layouts, self._saved = layouts, list(map(torch.empty_like, self._live))
        torch._foreach_copy_(self._saved, self._live)
        self.taken_at = step

    @torch.no_grad()
    def restore(self, optimizers: Sequence[Optimizer]) -> None:
        torch._foreach_copy_(self._live, self._saved)
        for optimizer in optimizers:
            optimizer.state.clear()
            optimizer.state.update({key: dict(state) for key, state in self._states.get(optimizer, {}).items()})

    @torch.no_grad()
    def spoiled(self) -> str | None:
        """The name of a weight with an entry that the update has made NaN or infinite."""
        floats = [tensor for tensor in self._weights.values() if tensor.is_floating_point()]
        if math.isfinite(torch.stack(torch._foreach_norm(floats)).sum().item()):
            return None
        for (name, now), before in zip(self._weights.items(), self._saved, strict=False):
            # An entry may be -inf on purpose, to mask a logit.
            if not (now.isfinite() | (now == before) | before.isnan()).all():
                return name
        return None
