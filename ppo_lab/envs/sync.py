"""The `sync` backend, which steps its environments in this process."""

from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from ppo_lab.envs.arrays import advance, copy_out, infos_from
from ppo_lab.envs.factory import is_monitored, is_sb3_monitor


class SyncVecEnv(DummyVecEnv):
    """SB3's `DummyVecEnv`, without the deep copies in each step."""

    def step_wait(self) -> VecEnvStepReturn:
        return step_in_process(self, self.actions)

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        if is_sb3_monitor(wrapper_class):  # SB3 asks this to learn whether infos report episodes
            return [is_monitored(env) for env in self._get_target_envs(indices)]
        return super().env_is_wrapped(wrapper_class, indices)


def step_in_process(env: DummyVecEnv, actions: Any, mask: np.ndarray | None = None) -> VecEnvStepReturn:
    """Step any `DummyVecEnv`: all its environments, or only those in `mask`."""
    indices: Any = range(env.num_envs)
    if mask is not None:
        indices = np.flatnonzero(mask).tolist()
        env.buf_rews[:], env.buf_dones[:] = 0, False
    env.actions = actions
    events = advance(env.envs, indices, actions, env.buf_obs, env.buf_rews, env.buf_dones)
    env.buf_infos = infos_from(events, env.reset_infos)
    return copy_out(env.buf_obs, env.observation_space), env.buf_rews.copy(), env.buf_dones.copy(), env.buf_infos
