"""Tensor environments as an ordinary SB3 `VecEnv`."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from ppo_lab.distributed import ranks
from ppo_lab.envs.factory import is_sb3_monitor
from ppo_lab.envs.masks import METHOD, BackendWithMasks
from ppo_lab.envs.tensor.base import TensorEnv
from ppo_lab.envs.tensor.batched import BatchedEnv, infos_of
from ppo_lab.envs.tensor.check import action_dtype
from ppo_lab.errors import UsageError
from ppo_lab.policy.action_parts import assembled, by_part, is_hybrid, parts_of
from ppo_lab.settings.schema import check_settings
from ppo_lab.utils.trees import to_numpy


class TensorVecEnv(BackendWithMasks):
    """Runs a `TensorEnv`: resets, time limits and episode statistics.

    `ppo_lab.PPO` trains on it without leaving the device, also under `VecNormalize`. To anything else it is a `VecEnv`
    that speaks NumPy.

    :param device: "auto" is CUDA if there is one, and moves with the model that trains on it
    :param reset_pool: start states, as a tensor or a dict with some of the state's keys; each reset draws one
    """

    _was_reset = True  # a reset has no info, so it would show no masks

    def __init__(
        self,
        env: TensorEnv,
        n_envs: int,
        *,
        device: torch.device | str = "auto",
        seed: int | None = None,
        reset_pool: Any = None,
    ) -> None:
        check_settings({"n_envs": n_envs, "seed": seed})
        ranks()  # under torchrun, this picks the GPU
        self.env = env
        self.num_envs = n_envs
        self._reset_pool = reset_pool
        self._follows_model = device == "auto"
        self.batched = BatchedEnv(env, n_envs, get_device(device), reset_pool)
        if isinstance(reset_pool, Mapping) and (
            missing := set(getattr(env, "_required_reset_pool_keys", ())) - reset_pool.keys()
        ):
            raise UsageError(f"reset_pool must also hold {', '.join(sorted(missing))}, to match its states.")
        self._start_time = time.time()
        super().__init__(n_envs, env.observation_space, env.action_space)
        if seed is not None:
            self.seed(seed)

    @property
    def device(self) -> torch.device:
        return self.batched.device

    def reset(self) -> VecEnvObs:
        if self._seeds[0] is not None:  # one generator serves all replicas
            self.batched.generator.manual_seed(int(self._seeds[0]))
            self._reset_seeds()
        self.batched.reset()
        return to_numpy(self.batched.observations)

    def step_async(self, actions: Any, mask: np.ndarray | None = None) -> None:
        space, active = self.action_space, None if mask is None else torch.as_tensor(mask, device=self.device)
        parts = map(self._as_tensor, parts_of(space), by_part(space, actions) if is_hybrid(space) else [actions])
        self._last = self.batched.step(assembled(space, parts), active)

    def step_wait(self) -> VecEnvStepReturn:
        last = self._last
        infos = infos_of(last, time.time() - self._start_time)
        return to_numpy(last.observations), to_numpy(last.rewards), to_numpy(last.dones), infos

    def close(self) -> None:
        """There is nothing to close."""

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [None] * self.num_envs

    def has_attr(self, attr_name: str) -> bool:
        return self._offers_masks() if attr_name == METHOD else super().has_attr(attr_name)

    def has_mask_method(self) -> bool:
        return hasattr(self.env, METHOD)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        value = None if attr_name == "render_mode" else getattr(self.env, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if len(set(self._get_indices(indices))) != self.num_envs:
            raise UsageError("All replicas share one TensorEnv, so an attribute cannot be set for some of them.")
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
        """If its device was "auto", make new replicas on the model's device. Returns whether it did."""
        if not self._follows_model or device.type == self.device.type:
            return False
        self.batched = BatchedEnv(self.env, self.num_envs, device, self._reset_pool)
        return True

    def _as_tensor(self, space: gymnasium.Space[Any], actions: Any) -> torch.Tensor:
        shape = (self.num_envs, *(space.shape or ()))
        given = torch.as_tensor(actions if torch.is_tensor(actions) else np.array(actions))
        if given.numel() != np.prod(shape):
            raise UsageError(f"actions must have shape {shape}, not {tuple(given.shape)}.")
        given = given.to(self.device, action_dtype(space)).reshape(shape)
        if isinstance(space, gymnasium.spaces.Box):
            return given.clamp(given.new_tensor(space.low), given.new_tensor(space.high))
        return given

    def _call_mask_method(self) -> Sequence[Any]:
        with torch.no_grad():
            return to_numpy(getattr(self.env, METHOD)(self.batched.state))

    def _latest_observations(self) -> Mapping[Any, Any]:
        return to_numpy(self.batched.observations)
