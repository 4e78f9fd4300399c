"""The rollout buffer of tensor environments and simulators: the same fields, as tensors that stay on the device."""

from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lab.envs.simulator.vec_env import SimulatorVecEnv
from ppo_lab.envs.tensor.device_env import DeviceEnv
from ppo_lab.errors import UsageError
from ppo_lab.fields import FlatRollout
from ppo_lab.maths import explained_variance
from ppo_lab.training.model import Model
from ppo_lab.training.rollout.buffer import Buffer, Truncations
from ppo_lab.training.rollout.details import Bootstraps
from ppo_lab.training.rollout.device_step import DeviceRolloutStep, SimulatorStep, TensorEnvStep
from ppo_lab.utils.trees import Tree, leaves, quick_view, take, tree_map

_FLATTEN = methodcaller("flatten", 0, 1)


class TensorBuffer(Buffer):
    """A `Buffer` that `DeviceRolloutStep` writes to directly, and that the update reads without a copy.

    Its storage is allocated once, since captured graphs keep its addresses. Each rollout overwrites the one before.
    The fields are views of that storage.
    """

    holds_tensors = True
    _storage: dict[str, Any] | None = None
    _step: DeviceRolloutStep | None = None
    # On a CPU, the arrays under `_storage`. They keep the memory alive for the kernels if a tensor is moved to shared
    # memory, as a `multiprocessing.Queue` does.
    _arrays: list[np.ndarray] | None = None

    def reset(self) -> None:
        self._forget_rollout()
        self.pos, self.full = 0, False
        if self._storage is not None:
            vars(self).update(self._storage, observations=tree_map(lambda leaf: leaf, self._storage["observations"]))

    def open(self, max_steps: int, usual_count: int | None, first: Tree) -> None:
        self._forget_rollout()
        self.buffer_size = self.max_steps = max_steps
        stored = self._storage or {}
        has_fields = self._arrays is not None and stored.keys() == {"observations", *self.fields}
        if not has_fields or stored["valid"].shape != (max_steps, self.n_envs):
            self._step = self._storage = None
            self._arrays = []
            observed = tree_map(lambda leaf: self._zeros(leaf.shape[1:] or (1,), torch.as_tensor(leaf).dtype), first)
            self._storage = {"observations": observed} | {
                name: self._zeros(field.shape, getattr(torch, field.dtype)) for name, field in self.fields.items()
            }
            self._flat_storage = {name: tree_map(_FLATTEN, stored) for name, stored in self._storage.items()}
            self._all_samples = torch.arange(max_steps * self.n_envs, device=self.device)
        self.usual_count, self._bootstrapped_steps = usual_count, 0
        self.reset()
        self.valid.fill_(True)

    def device_step(self, model: Model, first: Tree) -> DeviceRolloutStep:
        """The object that steps the model's environments into this storage. It is kept for as long as it fits them."""
        assert self._storage is not None
        assert model.env is not None
        pauses = model.tail == "pause" and model.max_mult > 1
        if self._step is None or not self._step.fits(model.env, pauses):
            env, squashed = DeviceEnv(model.env), model.policy.squash_output
            kind = SimulatorStep if isinstance(model.env.unwrapped, SimulatorVecEnv) else TensorEnvStep
            self._step = kind(env, self._storage, self.action_space, first, squashed, pauses, self.details)
        self.details.infos = self._step.infos
        return self._step

    def commit_step(self, gamma: float) -> None:
        """Count the step that `DeviceRolloutStep` has stored. `gamma` discounts the values of final observations."""
        self.pos, self._bootstrap_gamma = self.pos + 1, float(gamma)

    def add(self, *args: Any, **kwargs: Any) -> None:
        raise UsageError("The rollout of a tensor environment is stored on its device, and takes no `add`.")

    def final_observations(self) -> tuple[Any, Any, Tree] | None:
        assert self._step is not None
        steps, envs = self._step.episode_lengths[: self.buffer_size].nonzero(as_tuple=True)
        return steps, envs, take(self._step.next_observations, (steps, envs))

    def close(self) -> None:
        super().close()
        if self._step is not None and (cuts := self.details.joined_bootstraps(self.device)) is not None:
            are_cut = self._step.truncated[cuts.steps, cuts.envs]  # `take_truncations` may have listed others too
            self.details.bootstraps = [Bootstraps(*(take(each, are_cut) for each in cuts))] if are_cut.any() else []

    def stored_bytes(self, steps: int) -> int:
        return 0

    def observations_between(self, start: int, stop: int) -> Tree:
        return tree_map(lambda stored: stored[start:stop].flatten(0, 1), vars(self)["observations"])

    def set_advantages(self, advantages: Tensor, returns: Tensor) -> None:
        super().set_advantages(advantages, returns)
        self.advantages = self._stored("advantages")[: self.buffer_size]
        self.returns = self._stored("returns")[: self.buffer_size]

    def flatten(self, upload: bool = True) -> FlatRollout:
        for name in (names := self._in_update()):
            self._stored(name)
        fields = {name: self._flat_storage[name] for name in names} | self._flat_extras(self.device, upload)
        valid = self._stored("valid")[: self.buffer_size]
        if "lstm_states" not in fields:
            is_whole = self.buffer_size == self.max_steps and quick_view(valid).all()
            return self._flat_rollout(fields, self._all_samples if is_whole else valid.flatten().nonzero().flatten())
        envs, steps = valid.T.nonzero(as_tuple=True)  # sequences need the samples environment by environment
        return self._flat_rollout(fields, steps * self.n_envs + envs)

    def checksums(self) -> list[Any] | None:
        """Every engine reads the storage itself, so an edit in place needs no notice. Only a replaced field counts."""
        fields = [leaf for name in self._in_update() for leaf in leaves(getattr(self, name))]
        addresses = {leaf.data_ptr() for stored in (self._storage or {}).values() for leaf in leaves(stored)}
        return [] if all(torch.is_tensor(field) and field.data_ptr() in addresses for field in fields) else None

    def explained_variance(self) -> float:
        stored = map(quick_view, map(self._stored, ("valid", "values", "returns")))
        valid, values, returns = map(itemgetter(slice(self.buffer_size)), stored)
        return explained_variance(*((values, returns) if valid.all() else (values[valid], returns[valid])))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_step": None, "_arrays": None}

    def _in_update(self) -> list[str]:
        return ["observations", *(name for name, field in self.fields.items() if field.in_update)]

    def take_truncations(self) -> Truncations | None:
        start, self._bootstrapped_steps = self._bootstrapped_steps, self.pos
        if self._step is None or not self._step.time_limit or start == self.pos:
            return None
        if start + 1 == self.pos and self.device.type != "cpu":  # to find those that were cut, the host would wait
            envs = torch.arange(self.n_envs, device=self.device)
            steps, finals, are_cut = (
                torch.full_like(envs, start),
                self._step.latest_finals(start),
                self._step.truncated[start],
            )
            return Truncations(
                steps, envs, self._bootstrap_gamma, self._step.inputs_after(steps, envs, finals), are_cut
            )
        if not self._step.has_truncations(start, self.pos):
            return None
        steps, envs, finals = self._step.truncations(start, self.pos)
        return Truncations(steps, envs, self._bootstrap_gamma, self._step.inputs_after(steps, envs, finals))

    def _converted(self, tensor: Tensor) -> Any:
        return tensor

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.zeros((self.max_steps, self.n_envs, *shape), dtype=dtype, device=self.device)
        if not tensor.is_cpu or self._arrays is None:
            return tensor
        self._arrays.append(tensor.numpy())
        return torch.from_numpy(self._arrays[-1])

    def _stored(self, name: str) -> Tree:
        """A field's whole storage. If a callback has replaced the field, its new contents are copied in first."""
        assert self._storage is not None
        stored, field = self._storage[name], vars(self)[name]
        is_whole = type(field) is type(stored) is Tensor and field.shape == stored.shape
        if is_whole and field.data_ptr() == stored.data_ptr() and self.buffer_size == self.max_steps:
            return stored

        def copy_in(slot: Tensor, field: Any) -> None:
            field = torch.as_tensor(field)
            if field.shape != slot.shape:
                raise UsageError(f"rollout_buffer.{name} has shape {tuple(field.shape)}, not {tuple(slot.shape)}.")
            if field.data_ptr() != slot.data_ptr():
                slot.copy_(field)

        tree_map(copy_in, take(self._storage[name], slice(self.buffer_size)), getattr(self, name))
        return self._storage[name]
