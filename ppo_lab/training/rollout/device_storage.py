"""The copy of a NumPy rollout on the training device, which the graph engines need."""

import torch
from torch import Tensor

from ppo_lab.utils.memory import upload
from ppo_lab.utils.trees import Tree


class DeviceStorage:
    """(capacity, ...) tensors by field name, owned by a `Buffer`.

    Their addresses stay the same from one rollout to the next, since captured graphs keep them.
    """

    def __init__(self, device: torch.device, capacity: int) -> None:
        self.device = device
        self.capacity = capacity
        self._slots: dict[tuple[str, ...], Tensor] = {}

    def slot(self, like: Tree, *name: str) -> Tree:
        """The tensor for a field whose samples have the shape and dtype of those in `like`."""
        if isinstance(like, dict):
            return {key: self.slot(leaf, *name, key) for key, leaf in like.items()}
        slot = self._slots.get(name)
        if slot is None or slot.dtype != like.dtype or slot.shape[1:] != like.shape[1:]:
            slot = self._slots[name] = like.new_zeros((self.capacity, *like.shape[1:]), device=self.device)
        return slot

    def put(self, samples: Tree, *name: str) -> Tree:
        """Copy a field's samples to the start of its tensor, and return the whole tensor."""
        if isinstance(samples, dict):
            return {key: self.put(leaf, *name, key) for key, leaf in samples.items()}
        slot = self.slot(samples, *name)
        step = max(1, 2**24 // max(1, slot[0].nbytes))  # in pieces, so the device never holds it twice
        for start in range(0, len(samples), step):
            piece = samples[start : start + step]
            slot[start : start + len(piece)].copy_(upload(piece, self.device))
        return slot
