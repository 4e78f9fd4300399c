"""SB3's rollout buffer, with a varying number of rows and a mask of the valid ones."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import google_crc32c
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples, RolloutBufferSamples
from stable_baselines3.common.utils import explained_variance
from torch import Tensor

from ppo_lab.core.errors import UsageError
from ppo_lab.core.samples import Rollout, Samples
from ppo_lab.core.trees import Tree, leaves, length, take, tree_map
from ppo_lab.rollout.resident import Resident

PER_SAMPLE = ("values", "log_probs", "advantages", "returns")


class Buffer(RolloutBuffer):
    """Fields keep the shape (rows, n_envs, ...), also after `get`."""

    valid: np.ndarray
    resident: Resident | None = None
    estimate: Callable[[Rollout], tuple[Tensor, Tensor]] | None = None
    """Turns a rollout into advantages and returns."""
    before_reading: Callable[[], None] | None = None
    """Completes the rows so far, for a callback that looks at them in mid-rollout."""
    max_rows = 0
    _allocated: Tree = None
    usual_count: int | None = None
    """How many valid samples every rollout has; None where that varies."""

    @property
    def observations(self) -> Tree:
        self._complete()
        self._exposed = True  # whoever reads them may edit them, so the device's copy no longer counts
        return self._observations

    @observations.setter
    def observations(self, observations: Tree) -> None:
        self._exposed = True
        self._observations = observations

    @property
    def values(self) -> np.ndarray:
        self._complete()
        return self._values

    @values.setter
    def values(self, values: np.ndarray) -> None:
        self._values = values

    @property
    def rewards(self) -> np.ndarray:
        self._complete()
        return self._rewards

    @rewards.setter
    def rewards(self, rewards: np.ndarray) -> None:
        self._rewards = rewards

    def reset(self) -> None:
        super().reset()
        if isinstance(self.action_space, spaces.Box) and self.actions.dtype not in (np.float32, np.float64):
            self.actions = self.actions.astype(np.float32)  # the update needs the action that was sampled
        self.valid = np.ones((self.buffer_size, self.n_envs), dtype=bool)
        self.usual_count = self.valid.size
        self.max_rows = self.buffer_size
        self._exposed = False
        self._allocated = None
        self._mirrored = 0

    def open(self, max_rows: int, usual_count: int | None, first: Tree) -> None:
        """Start a rollout, whose first observations are `first`."""
        self.buffer_size, spare = max_rows, None if self._exposed else self._allocated
        self.reset()
        self.usual_count = usual_count
        self._observations = tree_map(_wide_enough, self._observations, first)
        if spare is not None:  # nobody else holds it, and fresh pages would cost a twentieth of an Atari run
            self._observations = tree_map(_reused, self._observations, spare)
        self._allocated = self._observations

    def close(self) -> None:
        """Cut the fields down to the rows collected."""
        self.buffer_size, self.full = self.pos, True
        self._observations = take(self._observations, slice(self.pos))
        for name in ("actions", "rewards", "episode_starts", "valid", *PER_SAMPLE):
            setattr(self, name, getattr(self, name)[: self.pos])

    def store_observations(self, observations: Tree, uploaded: Tree) -> None:
        """Copy in the next row, before an environment can overwrite it."""
        if isinstance(observations, dict):
            for key, store in self._observations.items():
                store[self.pos] = np.reshape(observations[key], store.shape[1:])
        else:
            self._observations[self.pos] = observations.reshape(self._observations.shape[1:])
        if uploaded is not None and self.resident is not None and self._mirrored == self.pos:
            if self.pos == 0:
                self._mirror = self.resident.slot(self._flat_observations(), "observations")
                self._mirror_rows = tree_map(lambda slot, new: slot.view(-1, *new.shape), self._mirror, uploaded)
            tree_map(lambda rows, new: rows[self.pos].copy_(new), self._mirror_rows, uploaded)
            self._mirrored += 1
        elif self._mirrored > self.pos:  # the row is being replaced
            self._mirrored = self.pos

    def store_outcome(
        self, actions: np.ndarray, log_probs: np.ndarray, rewards: np.ndarray, starts: np.ndarray
    ) -> None:
        row = self.pos
        self.actions[row] = actions.reshape(self.n_envs, -1)
        self.log_probs[row], self._rewards[row], self.episode_starts[row] = log_probs, rewards, starts

    def observations_between(self, start: int, stop: int) -> Tree:
        """Flat tensors for a range of rows, from the device if they are there."""
        store = self._mirror if self._is_mirrored(stop) else self._flat_observations()
        return take(store, slice(start * self.n_envs, stop * self.n_envs))

    def add_rewards(self, rows: Any, envs: Any, amounts: Any) -> None:
        self._rewards[rows, envs] += amounts.cpu().numpy()

    def store_values(self, start: int, values: Any) -> None:
        values = values.cpu().numpy() if isinstance(values, Tensor) else values
        self._values[start : start + values.size // self.n_envs] = values.reshape(-1, self.n_envs)

    def compute_returns_and_advantage(self, last_values: Tensor, dones: np.ndarray) -> None:
        if self.estimate is None:
            return super().compute_returns_and_advantage(last_values, dones)
        values = torch.as_tensor(self.values)
        last = last_values.detach().cpu().reshape(1, -1)
        ended = np.concatenate([self.episode_starts[1:] != 0, np.reshape(dones, (1, -1)) != 0])
        rewards = torch.as_tensor(self.rewards, dtype=torch.float32)
        next_values = torch.cat([values[1:], last])
        rollout = Rollout(rewards, values, next_values, torch.from_numpy(ended), self.gamma, self.gae_lambda)
        self.advantages, self.returns = (part.cpu().numpy() for part in self.estimate(rollout))

    def samples(self, resident: Resident | None) -> Samples:
        """The rollout as it stands now, edits included."""
        shape = (self.buffer_size, self.n_envs)
        if np.shape(self.valid) != shape or self.valid.dtype != bool:
            raise UsageError(f"rollout_buffer.valid must be a boolean array of shape {shape}.")
        envs, rows = np.nonzero(np.transpose(self.valid))
        fields: dict[str, Any] = {name: self._flat(name).reshape(-1) for name in PER_SAMPLE}
        fields["actions"] = self._flat("actions").reshape(-1, self.action_dim)
        observations = self._flat_observations()
        if resident is not None:
            fields = {name: resident.put(field, name) for name, field in fields.items()}
            mirrored = resident is self.resident and self._is_mirrored(self.buffer_size)
            observations = self._mirror if mirrored else resident.put(observations, "observations")
        return Samples(
            observations,
            **fields,
            indices=rows * self.n_envs + envs,
            capacity=self.max_rows * self.n_envs,
            ragged=len(rows) != self.usual_count,
        )

    def some_observations(self, count: int) -> Tree:
        """Copies of up to `count` observations from all over the rollout, in the shapes that the policy is given."""
        space, rows = self.observation_space, self.observations_between(0, self.buffer_size)
        picked = take(rows, np.linspace(0, length(rows) - 1, min(count, length(rows))).astype(int))
        parts = dict(space.spaces) if isinstance(space, spaces.Dict) else space
        return tree_map(lambda leaf, part: leaf.reshape(len(leaf), *part.shape), picked, parts)

    def edit_marks(self) -> list[Any]:
        """Something that differs after any edit of the fields that the update reads."""
        fields = [self.actions, self._values, self.log_probs, self.advantages, self.returns]
        fields += leaves(self._observations) if self._exposed else []
        return [(id(field), google_crc32c.value(np.asarray(field).tobytes())) for field in fields]

    def get(self, batch_size: int | None = None) -> Generator[Any, None, None]:
        """Minibatches of the valid samples, in SB3's order."""
        assert self.full, "The rollout is still being collected."
        samples = self.samples(None)
        order = torch.as_tensor(samples.shuffled(len(samples.indices)))
        kind = DictRolloutBufferSamples if isinstance(samples.observations, dict) else RolloutBufferSamples
        fields = (samples.observations, samples.actions, *(getattr(samples, name) for name in PER_SAMPLE))
        for indices in order.split(batch_size or len(order)):
            yield kind(*(tree_map(lambda leaf: leaf.to(self.device), take(field, indices)) for field in fields))

    def explained_variance(self) -> float:
        values, returns = (np.reshape(field, self.valid.shape)[self.valid] for field in (self.values, self.returns))
        return explained_variance(values, returns)

    def stored_bytes(self, rows: int) -> int:
        """The size of a rollout's copy on the device."""
        observations = sum(leaf[0].nbytes for leaf in leaves(self._observations))
        return rows * (observations + 4 * self.n_envs * (self.action_dim + len(PER_SAMPLE)))

    def __getstate__(self) -> dict[str, Any]:
        bound_to_engines = ("resident", "estimate", "before_reading", "_mirror", "_mirror_rows", "_allocated")
        return {name: value for name, value in vars(self).items() if name not in bound_to_engines} | {"_mirrored": 0}

    def _complete(self) -> None:
        if self.before_reading is not None:
            self.before_reading()

    def _is_mirrored(self, rows: int) -> bool:
        return not self._exposed and self._mirrored >= rows > 0

    def _flat(self, name: str) -> Tensor:
        field = getattr(self, name)
        if np.shape(field)[:2] != (self.buffer_size, self.n_envs):
            shape = (self.buffer_size, self.n_envs)
            raise UsageError(f"rollout_buffer.{name} has shape {np.shape(field)}, which does not start with {shape}.")
        return torch.from_numpy(np.ascontiguousarray(field, dtype=np.float32))

    def _flat_observations(self) -> Tree:
        if length(self._observations) != self.buffer_size:
            raise UsageError(f"rollout_buffer.observations must have {self.buffer_size} rows.")
        return tree_map(lambda store: torch.from_numpy(np.ascontiguousarray(store)).flatten(0, 1), self._observations)


class DictBuffer(Buffer, DictRolloutBuffer):
    """The same for dict observations."""


class FollowedSamples:
    """Gives an update its samples before each epoch: the same object, until a field of the buffer is edited."""

    def __init__(self, buffer: Buffer, resident: Resident | None, samples: Samples) -> None:
        self._buffer, self._resident, self._samples = buffer, resident, samples
        self._marks = buffer.edit_marks()

    def __call__(self) -> Samples:
        if (marks := self._buffer.edit_marks()) != self._marks:
            fresh, names = self._buffer.samples(self._resident), ("observations", "actions", *PER_SAMPLE)
            self._marks, self._samples = marks, replace(self._samples, **{name: getattr(fresh, name) for name in names})
        return self._samples


def _reused(fresh: np.ndarray, spare: np.ndarray) -> np.ndarray:
    if (fresh.shape, fresh.dtype) != (spare.shape, spare.dtype):
        return fresh
    spare.fill(0)
    return spare


def _wide_enough(store: np.ndarray, observations: np.ndarray) -> np.ndarray:
    """VecNormalize returns floats from a space that still says integers."""
    if np.asarray(observations).dtype.kind == "f" and store.dtype not in (np.float32, np.float64):
        return np.zeros(store.shape, np.promote_types(np.asarray(observations).dtype, np.float16))
    return store
