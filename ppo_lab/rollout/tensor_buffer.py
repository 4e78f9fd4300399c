"""The buffer of tensor environments: the same fields, as tensors that stay on their device."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lab.core.errors import UsageError
from ppo_lab.core.samples import Rollout, Samples
from ppo_lab.core.trees import Tree, leaves, take, tree_map
from ppo_lab.rollout.buffer import PER_SAMPLE, Buffer
from ppo_lab.rollout.resident import Resident

_FIELDS = ("observations", "actions", "rewards", "episode_starts", "valid", *PER_SAMPLE)


class TensorBuffer(Buffer):
    """Allocated once, so that graphs can keep its addresses. Each rollout overwrites the one before."""

    storage: dict[str, Any] | None = None
    rig: Any = None
    """What steps into this storage. It lasts as long."""
    _arrays: list[np.ndarray] | None = None
    """On a CPU, the memory under `storage`. The kernels may still be reading it when a queue moves a field away."""

    def reset(self) -> None:
        self.pos, self.full = 0, False
        for name, store in (self.storage or {}).items():
            setattr(self, name, tree_map(lambda leaf: leaf, store))

    def open(self, max_rows: int, usual_count: int | None, first: Tree) -> None:
        shape = (max_rows, self.n_envs)
        if self.storage is None or self._arrays is None or self.storage["valid"].shape != shape:
            self.rig = self.storage = None
            arrays = self._arrays = []

            def zeros(*tail: int, dtype: torch.dtype = torch.float32) -> Tensor:
                tensor = torch.zeros((*shape, *tail), dtype=dtype, device=self.device)
                if not tensor.is_cpu:
                    return tensor
                arrays.append(tensor.numpy())
                return torch.from_numpy(arrays[-1])

            observations = tree_map(
                lambda leaf: zeros(*(leaf.shape[1:] or (1,)), dtype=torch.as_tensor(leaf).dtype), first
            )
            special = {
                "observations": observations,
                "actions": zeros(self.action_dim),
                "valid": zeros(dtype=torch.bool),
            }
            self.storage = {name: special[name] if name in special else zeros() for name in _FIELDS}
        self.buffer_size = self.max_rows = max_rows
        self.usual_count = usual_count
        self.reset()
        self.storage["valid"].fill_(True)

    def add(self, *args: Any, **kwargs: Any) -> None:
        raise UsageError("The rollout of a tensor environment is stored on its device, and takes no `add`.")

    def observations_between(self, start: int, stop: int) -> Tree:
        return tree_map(lambda store: store[start:stop].flatten(0, 1), self._observations)

    def store_values(self, start: int, values: Any) -> None:
        self._values[start : start + values.numel() // self.n_envs] = values.view(-1, self.n_envs)

    def add_rewards(self, rows: Any, envs: Any, amounts: Any) -> None:
        self._rewards[rows, envs] += amounts

    def compute_returns_and_advantage(self, last_values: Tensor, dones: Any) -> None:
        assert self.estimate is not None
        fields: Any = (self.rewards, self.values, self.episode_starts)
        rewards, values, starts = fields
        ended = torch.cat([starts[1:], torch.as_tensor(dones, device=self.device).view(1, -1).to(starts)]) != 0
        next_values = torch.cat([values[1:], last_values.view(1, -1)])
        results = self.estimate(Rollout(rewards, values, next_values, ended, self.gamma, self.gae_lambda))
        for name, result in zip(("advantages", "returns"), results, strict=True):
            setattr(self, name, result)
            setattr(self, name, self._stored(name)[: self.buffer_size])

    def samples(self, resident: Resident | None) -> Samples:
        stored = {name: self._stored(name) for name in ("observations", "actions", *PER_SAMPLE)}
        flat = {name: tree_map(lambda leaf: leaf.flatten(0, 1), store) for name, store in stored.items()}
        indices = self._stored("valid")[: self.buffer_size].flatten().nonzero().flatten()
        capacity = self.max_rows * self.n_envs
        return Samples(**flat, indices=indices, capacity=capacity, ragged=len(indices) != self.usual_count)

    def edit_marks(self) -> list[Any]:
        """Every engine reads the storage itself, so only a field that was replaced needs taking in."""
        fields = [leaf for name in ("observations", "actions", *PER_SAMPLE) for leaf in leaves(getattr(self, name))]
        stored = {leaf.data_ptr() for store in (self.storage or {}).values() for leaf in leaves(store)}
        return [object() for field in fields if not torch.is_tensor(field) or field.data_ptr() not in stored]

    def explained_variance(self) -> float:
        valid, values, returns = (self._stored(name)[: self.buffer_size] for name in ("valid", "values", "returns"))
        if not valid.all():
            values, returns = values[valid], returns[valid]
        spread, left = torch.stack([returns.var(correction=0), (returns - values).var(correction=0)]).tolist()
        return np.nan if spread == 0 else 1 - left / spread

    def stored_bytes(self, rows: int) -> int:
        """It needs no copy."""
        return 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"rig": None, "_arrays": None}

    def _stored(self, name: str) -> Tree:
        """A field's whole storage, after taking in whatever a callback has put in the field's place."""
        assert self.storage is not None
        store = self.storage[name]
        for slot, field in zip(
            leaves(take(store, slice(self.buffer_size))),
            leaves(tree_map(lambda _, new: new, store, getattr(self, name))),
            strict=True,
        ):
            field = torch.as_tensor(field)
            if field.shape != slot.shape:
                raise UsageError(f"rollout_buffer.{name} has shape {tuple(field.shape)}, not {tuple(slot.shape)}.")
            if field.data_ptr() != slot.data_ptr():
                slot.copy_(field)
        return store
