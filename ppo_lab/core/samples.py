"""A rollout, in the two forms that the later stages read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lab.core.settings import as_number
from ppo_lab.core.trees import Tree


@dataclass(frozen=True)
class Rollout:
    """What `Variant.advantages` reads. Tensors are (rows, n_envs)."""

    rewards: Tensor
    """Where a time limit cut an episode, the reward includes the discounted value of its final observation."""
    values: Tensor
    next_values: Tensor
    """The value of the next row, or of the last observation. It belongs to another episode where `dones` is set."""
    dones: Tensor
    """Boolean: the episode ended at this step, by termination or truncation."""
    gamma: float
    gae_lambda: float

    def __post_init__(self) -> None:
        for name in ("gamma", "gae_lambda"):
            object.__setattr__(self, name, as_number(getattr(self, name)))


@dataclass(frozen=True)
class Samples:
    """What the update reads. Tensors are flat: sample `row * n_envs + env`."""

    observations: Tree
    actions: Tensor
    values: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor
    indices: Any
    """The valid samples: an array in SB3's order, environment by environment; for tensor environments, a tensor."""
    capacity: int
    """The most samples that a rollout can have."""
    ragged: bool
    """Whether the count of valid samples varies between updates."""
    least: int = 0
    """An epoch is filled up to this many samples, so that all ranks take the same number of steps."""

    def minibatches(self, batch_size: int) -> tuple[int, int]:
        """The size of a full minibatch, and the samples in an epoch once a ragged last minibatch is filled up."""
        count = max(len(self.indices), self.least)
        size = min(batch_size, self.capacity if self.ragged else count)
        return size, -(-count // size) * size if self.ragged else count

    def shuffled(self, total: int) -> Any:
        """An epoch's order, filled up from its start: SB3's draw, or for a tensor rollout one on its device."""
        count = len(self.indices)
        on_device = isinstance(self.indices, Tensor)
        order = torch.randperm(count, device=self.indices.device) if on_device else np.random.permutation(count)
        return cycled(self.indices[order], total)


def cycled(indices: Any, total: int) -> Any:
    return indices if total == len(indices) else indices[np.arange(total) % len(indices)]
