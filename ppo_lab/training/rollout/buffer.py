"""The rollout buffer: SB3's, with a varying number of steps and a mask of the valid samples. It only stores."""

import math
from collections.abc import Generator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from torch import Tensor

from ppo_lab.errors import UsageError
from ppo_lab.fields import EXTRAS, Field, FlatRollout, step_fields
from ppo_lab.maths import GaeInputs, advantages_of, explained_variance
from ppo_lab.policy.sequences import RolloutShape
from ppo_lab.settings.rules import as_number
from ppo_lab.training.rollout.details import Bootstraps, RolloutDetails
from ppo_lab.training.rollout.device_storage import DeviceStorage
from ppo_lab.training.rollout.minibatches import SB3_MINIBATCH, sb3_minibatches
from ppo_lab.users_code import patched_method
from ppo_lab.utils.trees import Inputs, Tree, leaves, length, space_tree, take, tree_map

# The fields that SB3's `reset` allocates.
_SB3_FIELDS = (*SB3_MINIBATCH, "rewards", "episode_starts")
_SB3_METHODS = ("add", "get", "reset", "compute_returns_and_advantage", "_get_samples", "to_torch")


class Truncations(NamedTuple):
    """Episodes that a time limit cut. gamma * V(final observation) is added to the reward of each one's last step."""

    steps: Any
    envs: Any
    gamma: Any
    final_observations: Tree
    """With an LSTM, they are `Inputs` that also hold its states after that step."""
    are_cut: Any = None
    """If this mask is given, the other entries are not truncations, and get nothing."""


class _Watched:
    """A field whose use by other code the buffer needs to know of."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: Any, owner: type | None = None) -> Any:
        if buffer is None or self._name not in vars(buffer):
            raise AttributeError(self._name)
        if buffer.is_deferring and self._name in ("values", "rewards"):
            raise UsageError(
                f"rollout_buffer.{self._name} is incomplete until the rollout ends. Read it in a callback, or pass "
                "batch_values=False."
            )
        if self._name == "observations":
            buffer._expose()
        buffer.was_used = True
        return vars(buffer)[self._name]

    def __set__(self, buffer: Any, value: Any) -> None:
        if self._name == "observations":
            buffer._exposed, buffer._is_in_storage = True, False
        buffer.was_used = True
        vars(buffer)[self._name] = value


class Buffer(RolloutBuffer):
    """Holds one rollout in NumPy arrays. `HostCollector` fills it, and the update reads it through `flatten`.

    Each entry of `fields` is an attribute of shape (steps, n_envs, ...), and keeps that shape after `get`.
    A rollout goes through `open`, `store` for each step, `set_values`, `add_bootstraps`, `close` and `set_advantages`.
    This class reads `vars(self)` where a read must have no side effect.
    """

    observations: Any = _Watched()
    values: Any = _Watched()
    rewards: Any = _Watched()
    actions: Any = _Watched()
    log_probs: Any = _Watched()
    advantages: Any = _Watched()
    returns: Any = _Watched()
    was_used = False
    """Set whenever one of those is read or assigned."""
    valid: Any
    """Which samples are trained on."""
    action_masks: Any
    lstm_states: Any
    input_fields: Mapping[str, Field] = {}
    """The fields that the networks are given beside the observations."""
    holds_tensors = False
    max_steps = 0
    usual_count: int | None = None
    """The number of valid samples in every rollout, or None if it varies."""

    is_deferring = False
    """Whether a rollout is being collected whose values and bootstraps come after its last step."""
    lacks_values = False
    truncations: list[Truncations]
    """Those that have not been bootstrapped yet."""

    _device_storage: DeviceStorage | None = None
    _uploaded_steps = 0  # how many steps' observations are in `_device_storage`
    _exposed = False  # whether other code has had the observations, and so may have edited or kept them
    _is_in_storage = False  # whether the observations lie in a `_device_storage` on the CPU, which then needs no copy
    _reusable: Tree = None

    @cached_property
    def fields(self) -> dict[str, Field]:
        return step_fields(self.action_space) | dict(self.input_fields)

    def use_input_fields(self, fields: Mapping[str, Field]) -> None:
        """Call this before `open`."""
        if fields != self.input_fields:
            self.input_fields = fields
            vars(self).pop("fields", None)

    @cached_property
    def details(self) -> RolloutDetails:
        return RolloutDetails()

    def reset(self) -> None:
        self._forget_rollout()
        super().reset()
        shape = (self.buffer_size, self.n_envs)
        for name, field in self.fields.items():
            if name not in _SB3_FIELDS:
                setattr(self, name, np.zeros((*shape, *field.shape), field.dtype))
        if isinstance(self.action_space, spaces.Box) and self.actions.dtype not in (np.float32, np.float64):
            self.actions = self.actions.astype(np.float32)  # the update needs the sampled action, not its integer part
        self.valid[:] = True
        self.usual_count, self.max_steps = self.valid.size, self.buffer_size
        self._exposed, self._reusable, self._uploaded_steps = False, None, 0

    def open(self, max_steps: int, usual_count: int | None, first: Tree) -> None:
        """Empty the buffer for a rollout of up to `max_steps` steps, whose first observations are `first`."""
        self._forget_rollout()
        self.buffer_size, old = max_steps, None if self._exposed else self._reusable
        was_in_storage = self._is_in_storage
        self.reset()
        self.usual_count = usual_count
        observations = tree_map(_wide_enough, vars(self)["observations"], first)
        if old is not None:  # page faults in a new array would cost 5% of an Atari run
            observations = tree_map(_reused, observations, old)
            self._is_in_storage = was_in_storage
        self._reusable = vars(self)["observations"] = observations

    def use_device_storage(self, device: torch.device | None) -> None:
        """Keep a copy of the rollout on this device for the update. With None, keep no copy."""
        storage, capacity = self._device_storage, self.max_steps * self.n_envs
        if storage is None or (storage.device, storage.capacity) != (device, capacity):
            self._device_storage, self._uploaded_steps = None if device is None else DeviceStorage(device, capacity), 0

    def store(self, fields: Mapping[str, Any]) -> None:
        """Write (n_envs, ...) arrays to their fields at the current step, `pos`."""
        arrays, step = vars(self), self.pos
        for name, values in fields.items():
            arrays[name][step] = values

    def store_steps(self, fields: Mapping[str, np.ndarray], steps: int) -> None:
        """Write (steps, n_envs, ...) arrays from `pos` on, and move past them."""
        for name, values in fields.items():
            stored = vars(self)[name][self.pos : self.pos + steps]
            stored[...] = values.reshape(stored.shape)
        self.pos += steps

    def store_observations(self, observations: Tree, on_device: Tree) -> None:
        """Copy in the current step's observations. `on_device` is the engine's copy of them, if it has one."""
        storage, step = self._device_storage, self.pos
        uploads = on_device is not None and storage is not None and self._uploaded_steps == step
        if uploads and step == 0:
            self._start_upload(on_device)
        stored = vars(self)["observations"]
        if isinstance(observations, dict):
            for key, array in stored.items():
                array[step] = np.reshape(observations[key], array.shape[1:])
        else:
            stored[step] = observations.reshape(stored.shape[1:])
        if uploads:
            if not self._is_in_storage:
                tree_map(lambda steps, new: steps[step].copy_(new), self._uploaded_by_step, on_device)
            self._uploaded_steps += 1
        elif self._uploaded_steps > step:  # the step's observations are being replaced
            self._uploaded_steps = step

    def set_values(self, values: Tensor) -> None:
        """The (steps * n_envs,) values of all steps so far."""
        vars(self)["values"][: self.pos] = self._converted(values).reshape(-1, self.n_envs)
        self.lacks_values = False

    def take_truncations(self) -> Truncations | None:
        """The truncations that have not been bootstrapped yet, joined into one."""
        if not self.truncations:
            return None
        (steps, envs, gammas, finals, _), self.truncations = zip(*self.truncations, strict=True), []
        joined = finals[0] if len(finals) == 1 else tree_map(lambda *parts: torch.cat(parts), *finals)
        return Truncations(list(steps), list(envs), np.array(gammas, dtype=np.float32), joined)

    def add_bootstraps(self, cut: Truncations, final_values: Tensor) -> None:
        rewards, where = vars(self)["rewards"], (cut.steps, cut.envs)
        own, added = rewards[where], cut.gamma * self._converted(final_values)
        added = added if cut.are_cut is None else added.where(cut.are_cut, 0.0)
        rewards[where] = own + added
        if self.details.is_for_variant:
            gamma = torch.as_tensor(cut.gamma).expand(len(own))
            self.details.bootstraps.append(Bootstraps(*where, gamma, cut.final_observations, own, added))

    def close(self) -> None:
        """Cut the fields down to the steps that were collected."""
        self.buffer_size, self.full = self.pos, True
        arrays, steps = vars(self), slice(self.pos)
        for name in ("observations", *self.fields):
            arrays[name] = take(arrays[name], steps) if name == "observations" else arrays[name][steps]

    def gae_inputs(self) -> GaeInputs:
        """They are on the buffer's own device, and may be views of its fields."""
        details, values = self.details, torch.as_tensor(self.values)
        if details.last_values is None:
            raise UsageError("The variant reads the rollout, whose advantages have not been computed.")
        next_values = torch.cat([values[1:], details.last_values.detach().to(values.device).reshape(1, -1)])
        last = torch.as_tensor(details.last_dones, device=values.device).reshape(1, -1)
        dones = torch.cat([torch.as_tensor(self.episode_starts[1:]) != 0, last != 0])
        rewards = torch.as_tensor(self.rewards, dtype=torch.float32)
        return GaeInputs(rewards, values, next_values, dones, as_number(self.gamma), as_number(self.gae_lambda))

    def set_advantages(self, advantages: Tensor, returns: Tensor) -> None:
        self.advantages, self.returns = self._converted(advantages), self._converted(returns)

    def compute_returns_and_advantage(self, last_values: Tensor, dones: Any) -> None:
        """SB3's method, for users' code, such as a callback that has edited the rewards. Our loop does not call it."""
        self.details.last_values, self.details.last_dones = last_values, dones
        if self.details.last_inputs is None or replaced_method(self):  # our loop has not filled this buffer
            super().compute_returns_and_advantage(last_values, dones)
        elif self.details.estimate_advantages is not None:
            self.details.estimate_advantages()
        else:
            advantages = advantages_of(inputs := self.gae_inputs())
            self.set_advantages(advantages, advantages + inputs.values)

    def overwrite(self, name: str, tensor: Tensor) -> None:
        getattr(self, name)[...] = self._converted(tensor)

    def final_observations(self) -> tuple[Any, Any, Tree] | None:
        """The steps, the environments and the last observations of the episodes that ended, if any did."""
        if not self.details.final_observations:
            return None
        steps, envs, finals = zip(*self.details.final_observations, strict=True)
        return list(steps), list(envs), tree_map(lambda *parts: np.stack([part.ravel() for part in parts]), *finals)

    def flatten(self, upload: bool = True) -> FlatRollout:
        """The rollout for the update, with any edits. With `upload`, it is in the device storage if there is one."""
        shape = (self.buffer_size, self.n_envs)
        if np.shape(self.valid) != shape or self.valid.dtype != bool:
            raise UsageError(f"rollout_buffer.valid must be a boolean array of shape {shape}.")
        envs, steps = np.nonzero(np.transpose(self.valid))
        fields = {name: self._flat(name, field) for name, field in self.fields.items() if field.in_update}
        observations = self._flat_observations()
        if upload and (storage := self._device_storage) is not None:
            fields = {name: storage.put(field, name) for name, field in fields.items()}
            is_there = self._is_uploaded(self.buffer_size)
            observations = self._uploaded if is_there else storage.put(observations, "observations")
        fields |= self._flat_extras(torch.device("cpu"), upload)
        return self._flat_rollout(fields | {"observations": observations}, steps * self.n_envs + envs)

    def get(self, batch_size: int | None = None) -> Generator[Any, None, None]:
        """Minibatches of the valid samples, in SB3's order, for users' code. Our update does not call this."""
        assert self.full, "The rollout is still being collected."
        yield from sb3_minibatches(self.flatten(upload=False), batch_size, self.device)

    def observations_between(self, start: int, stop: int) -> Tree:
        """The observations of a range of steps as (samples, ...) tensors, from the device if they are there."""
        flat = self._uploaded if self._is_uploaded(stop) else self._flat_observations()
        return take(flat, slice(start * self.n_envs, stop * self.n_envs))

    def critic_inputs_between(self, start: int, stop: int) -> Tree:
        """The same, in `Inputs` with the stored states if the policy is recurrent."""
        observations = self.observations_between(start, stop)
        if "lstm_states" not in self.input_fields:
            return observations
        stored = (torch.as_tensor(field[start:stop]).flatten(0, 1) for field in (self.lstm_states, self.episode_starts))
        return Inputs(observations, None, *stored)

    def some_observations(self, count: int) -> Tree:
        """Copies of up to `count` observations from all over the rollout, in the shapes that the policy is given."""
        flat = self.observations_between(0, self.buffer_size)
        picked = take(flat, np.linspace(0, length(flat) - 1, min(count, length(flat))).astype(int))
        return tree_map(lambda leaf, part: leaf.reshape(-1, *part.shape), picked, space_tree(self.observation_space))

    def checksums(self) -> list[Any] | None:
        """A value that changes with any edit to the fields that the update reads. None if there is no telling."""
        arrays = [vars(self)[name] for name, field in self.fields.items() if field.in_update]
        arrays += leaves(vars(self)["observations"]) if self._exposed else []
        return [(id(array), google_crc32c.value(np.asarray(array).tobytes())) for array in arrays]

    def explained_variance(self) -> float:
        values, returns = (np.reshape(field, self.valid.shape)[self.valid] for field in (self.values, self.returns))
        return explained_variance(values, returns)

    def stored_bytes(self, steps: int) -> int:
        """The size that a copy of `steps` steps would have on the device."""
        observations = sum(leaf[0].nbytes for leaf in leaves(vars(self)["observations"]))
        fields = sum(4 * math.prod(field.shape) for field in self.fields.values() if field.in_update)
        return steps * (observations + self.n_envs * fields)

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds the data alone, and nothing that is on the device."""
        dropped = ("is_deferring", "_device_storage", "_is_in_storage", "_uploaded", "_reusable", "fields", "details")
        return {name: value for name, value in vars(self).items() if not name.startswith(dropped)}

    def _start_upload(self, first: Tree) -> None:
        storage, flat = self._device_storage, self._flat_observations()
        assert storage is not None
        self._uploaded = storage.slot(flat, "observations")
        self._uploaded_by_step = tree_map(lambda slot, new: slot.view(-1, *new.shape), self._uploaded, first)
        self._is_in_storage = storage.device.type == "cpu" and storage.capacity == length(flat) and not self._exposed
        if self._is_in_storage:
            shared = tree_map(
                lambda slot, own: slot.numpy().reshape(own.shape), self._uploaded, vars(self)["observations"]
            )
            self._reusable = vars(self)["observations"] = shared

    def _expose(self) -> None:
        """Other code may keep the observations that it is given, and the storage is overwritten by each rollout."""
        if self._is_in_storage:
            vars(self)["observations"] = tree_map(np.copy, vars(self)["observations"])
        self._exposed, self._is_in_storage = True, False

    def _forget_rollout(self) -> None:
        for reader in list(self.details.readers):
            reader.detach()
        del self.details
        self.truncations, self.lacks_values = [], False

    def _flat_extras(self, device: torch.device, upload: bool) -> dict[str, Tensor]:
        """They are in the device storage if there is one, and else on `device`, beside the other fields."""
        extras = {EXTRAS + name: extra.flatten(0, 1) for name, extra in self.details.extras.items()}
        if upload and (storage := self._device_storage) is not None:
            return {name: storage.put(extra, name) for name, extra in extras.items()}
        return {name: extra.to(device) for name, extra in extras.items()}

    def _converted(self, tensor: Tensor) -> Any:
        """A result of the networks, in the type that this buffer's fields have."""
        return tensor.cpu().numpy()

    def _flat_rollout(self, fields: dict[str, Tree], indices: Any) -> FlatRollout:
        ragged, shape = len(indices) != self.usual_count, None
        if "lstm_states" in fields:
            shape = RolloutShape(self.max_steps if ragged else len(indices) // self.n_envs, self.n_envs, not ragged)
        return FlatRollout(fields, indices, self.max_steps * self.n_envs, ragged, shape=shape)

    def _is_uploaded(self, steps: int) -> bool:
        return not self._exposed and self._uploaded_steps >= steps > 0

    def _flat(self, name: str, field: Field) -> Tensor:
        array, shape = getattr(self, name), (self.buffer_size, self.n_envs)
        if np.shape(array)[:2] != shape:
            raise UsageError(f"rollout_buffer.{name} has shape {np.shape(array)}, which does not start with {shape}.")
        return torch.from_numpy(np.ascontiguousarray(array, dtype=field.dtype).reshape(-1, *field.shape))

    def _flat_observations(self) -> Tree:
        observations = vars(self)["observations"]
        if length(observations) != self.buffer_size:
            raise UsageError(f"rollout_buffer.observations must have {self.buffer_size} rows.")
        return tree_map(lambda array: torch.from_numpy(np.ascontiguousarray(array)).flatten(0, 1), observations)


class DictBuffer(Buffer, DictRolloutBuffer):
    """`Buffer` for dict observations."""


def replaced_method(buffer: RolloutBuffer) -> str | None:
    """The name of one of SB3's methods of the buffer that the user has patched, if there is one."""
    return patched_method(buffer, _SB3_METHODS)


def _reused(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        return new
    old.fill(0)
    return old


def _wide_enough(array: np.ndarray, observations: np.ndarray) -> np.ndarray:
    """A float array in place of an integer one, if needed: `VecNormalize` returns floats for an integer space."""
    if np.asarray(observations).dtype.kind == "f" and array.dtype not in (np.float32, np.float64):
        return np.zeros(array.shape, np.promote_types(np.asarray(observations).dtype, np.float16))
    return array
