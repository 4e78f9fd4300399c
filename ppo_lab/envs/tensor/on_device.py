"""The base of the `VecEnv`s whose environments step on a device: tensor environments and simulators."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from ppo_lab.envs.factory import is_sb3_monitor
from ppo_lab.envs.masks import METHOD, BackendWithMasks
from ppo_lab.envs.tensor.batched import infos_of
from ppo_lab.envs.tensor.check import action_dtype
from ppo_lab.errors import UsageError
from ppo_lab.policy.action_parts import assembled, by_part, is_hybrid, parts_of
from ppo_lab.utils.trees import to_numpy


class OnDeviceVecEnv(BackendWithMasks):
    """Speaks NumPy to SB3's wrappers and other algorithms. `ppo_lab.PPO` steps `batched` itself, with `DeviceEnv`.

    `env` is the user's one object for all environments, which answers `get_attr`, `set_attr` and `env_method`.
    """

    _was_reset = True  # masks are found without a reset

    def __init__(self, env: Any, batched: Any, *both_spaces: gymnasium.Space[Any]) -> None:
        self.env, self.batched, self.num_envs, self._start_time = env, batched, batched.n, time.time()
        super().__init__(batched.n, *both_spaces)

    @property
    def device(self) -> torch.device:
        return self.batched.device

    def step_async(self, actions: Any, mask: np.ndarray | None = None) -> None:
        space, active = self.action_space, None if mask is None else torch.as_tensor(mask, device=self.device)
        parts = map(self._as_tensor, parts_of(space), by_part(space, actions) if is_hybrid(space) else [actions])
        self._last = self.batched.step(assembled(space, parts), active)

    def step_wait(self) -> VecEnvStepReturn:
        last = self._last
        infos = infos_of(last, time.time() - self._start_time)
        return to_numpy(last.observations), to_numpy(last.rewards), to_numpy(last.dones), infos

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [None] * self.num_envs

    def has_attr(self, attr_name: str) -> bool:
        return self._offers_masks() if attr_name == METHOD else super().has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        value = None if attr_name == "render_mode" else getattr(self.env, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if len(set(self._get_indices(indices))) != self.num_envs:
            raise UsageError("All replicas share one object, so an attribute cannot be set for some of them.")
        setattr(self.env, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        if self._answers(method_name, method_args, method_kwargs):
            return self._masks(indices)
        result = getattr(self.env, method_name)(*method_args, **method_kwargs)
        return [result for _ in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [is_sb3_monitor(wrapper_class) for _ in self._get_indices(indices)]  # infos report episodes

    def follow_device(self, device: torch.device) -> bool:
        """Move to the model's device, if it can and should. Returns whether it did."""
        return False

    def _as_tensor(self, space: gymnasium.Space[Any], actions: Any) -> torch.Tensor:
        shape = (self.num_envs, *(space.shape or ()))
        given = torch.as_tensor(actions if torch.is_tensor(actions) else np.array(actions))
        if given.numel() != np.prod(shape):
            raise UsageError(f"actions must have shape {shape}, not {tuple(given.shape)}.")
        given = given.to(self.device, action_dtype(space)).reshape(shape)
        if isinstance(space, gymnasium.spaces.Box):
            return given.clamp(given.new_tensor(space.low), given.new_tensor(space.high))
        return given

    def _latest_observations(self) -> Mapping[Any, Any]:
        return to_numpy(self.batched.observations)
