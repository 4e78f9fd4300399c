"""The `sync` backend, which steps its environments in this process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from ppo_lab.envs.arrays import Outcome, advance, copy_out, infos_from
from ppo_lab.envs.factory import is_monitored, is_sb3_monitor
from ppo_lab.envs.masks import METHOD, BackendWithMasks


class SyncVecEnv(DummyVecEnv, BackendWithMasks):
    """SB3's `DummyVecEnv`, without the deep copies in each step."""

    def reset(self) -> VecEnvObs:
        self._was_reset = True
        return super().reset()

    def step_wait(self) -> VecEnvStepReturn:
        outcome = step_in_process(self, self.actions)
        self._note_infos(outcome[3], outcome[2])
        return outcome

    def has_attr(self, attr_name: str) -> bool:
        return self._offers_masks() if attr_name == METHOD else super().has_attr(attr_name)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        if self._answers(method_name, method_args, method_kwargs):
            return self._masks(indices)
        return super().env_method(method_name, *method_args, indices=indices, **method_kwargs)

    def has_mask_method(self) -> bool:
        return self.envs[0].has_wrapper_attr(METHOD)

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        if is_sb3_monitor(wrapper_class):  # SB3 asks this to learn whether infos report episodes
            return [is_monitored(env) for env in self._get_target_envs(indices)]
        return super().env_is_wrapped(wrapper_class, indices)

    def _call_mask_method(self) -> Sequence[Any]:
        return super().env_method(METHOD)

    def _latest_observations(self) -> Mapping[Any, Any]:
        return self.buf_obs


def quiet_steps(env: DummyVecEnv) -> Callable[[Any], Outcome]:
    """`step_in_process` for a caller that reads infos only where episodes end. In other steps they are None."""
    indices, none_done, plain = range(env.num_envs), np.zeros(env.num_envs, bool), env.buf_obs.get(None)  # type: ignore[call-overload]

    def step(actions: Any) -> Outcome:
        events = advance(env.envs, indices, actions, env.buf_obs, env.buf_rews, env.buf_dones, True)
        observations = copy_out(env.buf_obs, env.observation_space) if plain is None else plain.copy()
        if not events:
            return observations, env.buf_rews, none_done, None
        return observations, env.buf_rews, env.buf_dones.copy(), infos_from(events, env.reset_infos)

    return step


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
