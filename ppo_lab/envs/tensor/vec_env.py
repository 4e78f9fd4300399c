"""Tensor environments as an ordinary SB3 `VecEnv`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from ppo_lab.distributed import ranks
from ppo_lab.envs.masks import METHOD
from ppo_lab.envs.tensor.base import TensorEnv
from ppo_lab.envs.tensor.batched import BatchedEnv
from ppo_lab.envs.tensor.on_device import OnDeviceVecEnv
from ppo_lab.errors import UsageError
from ppo_lab.settings.schema import check_settings
from ppo_lab.utils.trees import to_numpy


class TensorVecEnv(OnDeviceVecEnv):
    """Runs a `TensorEnv`: resets, time limits and episode statistics.

    `ppo_lab.PPO` trains on it without leaving the device, also under `VecNormalize`. To anything else it is a `VecEnv`
    that speaks NumPy.

    :param device: "auto" is CUDA if there is one, and moves with the model that trains on it
    :param reset_pool: start states, as a tensor or a dict with some of the state's keys; each reset draws one
    """

    batched: BatchedEnv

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
        self._reset_pool = reset_pool
        self._follows_model = device == "auto"
        batched = BatchedEnv(env, n_envs, get_device(device), reset_pool)
        if isinstance(reset_pool, Mapping) and (
            missing := set(getattr(env, "_required_reset_pool_keys", ())) - reset_pool.keys()
        ):
            raise UsageError(f"reset_pool must also hold {', '.join(sorted(missing))}, to match its states.")
        super().__init__(env, batched, env.observation_space, env.action_space)
        if seed is not None:
            self.seed(seed)

    def reset(self) -> VecEnvObs:
        if self._seeds[0] is not None:  # one generator serves all replicas
            self.batched.generator.manual_seed(int(self._seeds[0]))
            self._reset_seeds()
        self.batched.reset()
        return to_numpy(self.batched.observations)

    def close(self) -> None:
        """There is nothing to close."""

    def has_mask_method(self) -> bool:
        return hasattr(self.env, METHOD)

    def follow_device(self, device: torch.device) -> bool:
        """If its device was "auto", make new replicas on the model's device. Returns whether it did."""
        if not self._follows_model or device.type == self.device.type:
            return False
        self.batched = BatchedEnv(self.env, self.num_envs, device, self._reset_pool)
        return True

    def _call_mask_method(self) -> Sequence[Any]:
        with torch.no_grad():
            return to_numpy(getattr(self.env, METHOD)(self.batched.state))
