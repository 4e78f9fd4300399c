"""Partial steps on SB3's SubprocVecEnv."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from stable_baselines3.common.vec_env.subproc_vec_env import _stack_obs

from ppo_lab.envs.in_worker import worker_variable
from ppo_lab.errors import UsageError

# Each environment's observation after the last partial step, and the `reset_infos` list of that time. An ordinary step
# or a reset replaces that list, which tells us that the observations are stale.
_last_observations: WeakKeyDictionary[SubprocVecEnv, tuple[Any, dict[int, Any]]] = WeakKeyDictionary()


def step_subproc(env: SubprocVecEnv, actions: Any, mask: np.ndarray) -> VecEnvStepReturn:
    cached_for, observations = _last_observations.get(env, (None, {}))
    if cached_for is not env.reset_infos:
        observations = {}
    if unseen := [index for index in np.flatnonzero(~mask).tolist() if index not in observations]:
        env.set_attr("_last_observation_sent", partial(worker_variable, "observation"), unseen)
        observations.update(zip(unseen, env.env_method("_last_observation_sent", indices=unseen), strict=True))
        if any(observations[index] is None for index in unseen):
            raise UsageError("Reset the environments before a partial step.")
    rewards: list[Any] = [np.float32(0)] * env.num_envs
    dones, reset_infos = np.zeros(env.num_envs, dtype=bool), list(env.reset_infos)
    infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in range(env.num_envs)]
    active = np.flatnonzero(mask).tolist()
    for index in active:
        env.remotes[index].send(("step", actions[index]))
    for index in active:
        observations[index], rewards[index], dones[index], infos[index], reset_infos[index] = env.remotes[index].recv()
    env.reset_infos = reset_infos
    _last_observations[env] = reset_infos, observations
    stacked = _stack_obs([observations[index] for index in range(env.num_envs)], env.observation_space)
    return stacked, np.array(rewards), dones, infos
