"""Stands for a user's variant whose loss cannot be captured, because it reads a tensor into a Python number."""

import torch

import ppo_lab


class ReadsItem(ppo_lab.Variant):
    def surrogate(self, batch: ppo_lab.Batch) -> torch.Tensor:
        return super().surrogate(batch) / max(1.0, batch.ratio.mean().item())
