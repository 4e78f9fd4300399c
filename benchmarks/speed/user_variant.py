"""Stands for a user's own variant: a floor under the surrogate, and a Huber loss for the critic."""

import torch

import ppo_lab


class Mine(ppo_lab.Variant):
    def surrogate(self, batch: ppo_lab.Batch) -> torch.Tensor:
        clipped = super().surrogate(batch)
        return torch.where(batch.advantage < 0, torch.max(clipped, 3 * batch.advantage), clipped)

    def value_loss(self, batch: ppo_lab.Batch) -> torch.Tensor:
        return torch.nn.functional.huber_loss(batch.values, batch.returns)
