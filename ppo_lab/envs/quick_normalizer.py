"""The step of SB3's `VecNormalize` in compiled kernels. They round as NumPy does, so the bytes are SB3's."""

from collections.abc import Callable
from copy import copy
from functools import cache, partial
from math import isfinite
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from ppo_lab.compiler.jit import kernel
from ppo_lab.envs.arrays import Outcome
from ppo_lab.envs.partial import through
from ppo_lab.utils.patches import callees_in

_exact_kernel = partial(kernel, reorder=False)
_METHODS = (
    *("step_wait", "normalize_obs", "_normalize_obs", "normalize_reward", "_update_reward"),
    *("update", "update_from_moments"),
)
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)
# NumPy adds up a longer column in halves. With so many environments, its own cost hardly counts.
_MOST_ENVS = 128


class QuickNormalizer:
    """Stands in for one wrapper during a rollout. All state stays in the wrapper, whose settings it reads each time."""

    def __init__(self, wrapper: Any, step_inner: Callable[[Any], Outcome]) -> None:
        self._wrapper, self._step_inner = wrapper, step_inner
        self._shape = wrapper.num_envs, *wrapper.observation_space.shape
        self._dtypes = wrapper.observation_space.dtype, np.dtype(np.float32), np.dtype(bool)
        self._own: tuple[Any, ...] = (None,) * 3  # the arrays that the kernel may write to

    @staticmethod
    def fits(wrapper: Any) -> bool:
        """Whether it is SB3's as it comes, on vectors of floats, and the kernels agree with this version of NumPy."""
        space, seen, summed = wrapper.observation_space, vars(wrapper).get("obs_rms"), wrapper.ret_rms
        if type(space) is not spaces.Box or len(space.shape) != 1 or space.dtype not in _FLOATS:
            return False
        if type(seen) is not RunningMeanStd or type(summed) is not RunningMeanStd or wrapper.num_envs > _MOST_ENVS:
            return False
        is_patched = any(not vars(each).keys().isdisjoint(_METHODS) for each in (wrapper, seen, summed))
        if is_patched or callees_in((VecNormalize, RunningMeanStd), _METHODS).replaced():
            return False
        numbers = wrapper.gamma, wrapper.epsilon, wrapper.clip_obs, wrapper.clip_reward, summed.mean, summed.var
        arrays = (seen.mean, space.shape), (seen.var, space.shape), (wrapper.returns, (wrapper.num_envs,))
        return (
            all(np.shape(each) == () for each in numbers)
            and all(type(each) is np.ndarray and (each.dtype, each.shape) == (float, shape) for each, shape in arrays)
            and _agrees(wrapper.num_envs, min(space.shape[0], 2), space.dtype)
        )

    def step(self, actions: Any) -> Outcome:
        """If an input is not finite, the infos are never None, so that the caller looks."""
        raw, rewards, dones, infos = self._step_inner(actions)
        wrapper = self._wrapper
        if not (wrapper.norm_obs and self._are_usual(raw, rewards, dones)):
            return through(wrapper, (raw, copy(rewards), dones, infos or [{} for _ in dones]))
        seen, summed, trains = wrapper.obs_rms, wrapper.ret_rms, bool(wrapper.training)
        if trains and not all(map(is_, (seen.mean, seen.var, wrapper.returns), self._own)):  # others may hold those
            self._own = seen.mean, seen.var, wrapper.returns = seen.mean.copy(), seen.var.copy(), wrapper.returns.copy()
        observations, scaled = np.empty(self._shape, np.float32), rewards.copy()
        wrapper.old_obs, wrapper.old_reward = raw, rewards.copy()
        numbers = seen.count, summed.mean, summed.var, summed.count
        settings = wrapper.gamma, wrapper.epsilon, wrapper.clip_obs, wrapper.clip_reward
        arrays = raw, observations, scaled, seen.mean, seen.var, wrapper.returns
        total, mean, var = _step(*arrays, trains, bool(wrapper.norm_reward), *map(float, numbers + settings))
        if trains:
            summed.mean, summed.var = np.float64(mean), np.float64(var)
            seen.count, summed.count = len(raw) + seen.count, len(raw) + summed.count
        if infos is None:
            return observations, scaled, dones, None if isfinite(total) else [{} for _ in dones]
        for index in dones.nonzero()[0].tolist():
            wrapper.returns[index] = 0
            if "terminal_observation" in infos[index]:
                infos[index]["terminal_observation"] = wrapper.normalize_obs(infos[index]["terminal_observation"])
        return observations, scaled, dones, infos

    def _are_usual(self, raw: Any, rewards: Any, dones: Any) -> bool:
        """A `VecEnv` of the user's may return anything."""
        if not (type(raw) is type(rewards) is type(dones) is np.ndarray and raw.flags.c_contiguous):
            return False
        shapes_fit = raw.shape == self._shape and rewards.shape == self._shape[:1]
        return shapes_fit and (raw.dtype, rewards.dtype, dones.dtype) == self._dtypes


@_exact_kernel
def _sum(values: np.ndarray, is_alone: bool) -> Any:
    """NumPy adds the rows of a matrix in turn. A column that `is_alone` goes into eight partial sums."""
    total, done = values[0], 1
    if is_alone and len(values) >= 8:
        done, parts = len(values) // 8 * 8, values[:8].copy()
        for index in range(8, done):
            parts[index % 8] += values[index]
        total = ((parts[0] + parts[1]) + (parts[2] + parts[3])) + ((parts[4] + parts[5]) + (parts[6] + parts[7]))
    for index in range(done, len(values)):
        total += values[index]
    return total


@_exact_kernel
def _merged(batch: np.ndarray, is_alone: bool, mean: float, var: float, count: float) -> tuple[float, float]:
    """The mean and the variance with this batch, which is overwritten. Its own moments are in its own precision.

    M2 = M2_a + M2_b + delta^2 n_a n_b / (n_a + n_b).
    """
    n = batch.dtype.type(len(batch))
    own_mean = _sum(batch, is_alone) / n
    for index in range(len(batch)):
        batch[index] = (batch[index] - own_mean) * (batch[index] - own_mean)
    delta, total = own_mean - mean, count + n
    squares = var * count + _sum(batch, is_alone) / n * n + delta * delta * count * n / total
    return mean + delta * n / total, squares / total


@_exact_kernel
def _clipped(value: float, limit: float) -> float:
    return -limit if value < -limit else limit if value > limit else value


@_exact_kernel
def _step(
    raw: np.ndarray,
    observations: np.ndarray,
    rewards: np.ndarray,
    mean: np.ndarray,
    var: np.ndarray,
    returns: np.ndarray,
    trains: bool,
    scales_rewards: bool,
    count: float,
    returns_mean: float,
    returns_var: float,
    returns_count: float,
    gamma: float,
    epsilon: float,
    clip_obs: float,
    clip_reward: float,
) -> tuple[float, float, float]:
    """Writes all arrays but `raw`. Returns the sum of its inputs, and the returns' new mean and variance."""
    envs, column, total = range(len(raw)), np.empty(len(raw), raw.dtype), 0.0
    for entry in range(raw.shape[1]):
        if trains:
            for env in envs:
                column[env] = raw[env, entry]
            mean[entry], var[entry] = _merged(column, raw.shape[1] == 1, mean[entry], var[entry], count)
        deviation = np.sqrt(var[entry] + epsilon)
        for env in envs:
            observations[env, entry] = _clipped((raw[env, entry] - mean[entry]) / deviation, clip_obs)
            total += raw[env, entry]
    if trains:
        for env in envs:
            returns[env] = returns[env] * gamma + rewards[env]
        returns_mean, returns_var = _merged(returns.copy(), True, returns_mean, returns_var, returns_count)
    for env in envs:
        total += rewards[env]
        if scales_rewards:
            rewards[env] = _clipped(rewards[env] / np.sqrt(returns_var + epsilon), clip_reward)
    return total, returns_mean, returns_var


@cache
def _agrees(n_envs: int, size: int, dtype: np.dtype[Any]) -> bool:
    """Whether a few made-up steps give SB3's bytes. The order of NumPy's sums is not a part of its interface."""
    generator, space = np.random.default_rng(0), spaces.Box(0, 1, (size,), dtype.type)
    inner: Any = SimpleNamespace(num_envs=n_envs, observation_space=space, action_space=space)
    inner.get_attr = lambda *_: [None]
    ours: Any = VecNormalize(inner, clip_obs=2.0)
    theirs: Any = VecNormalize(inner, clip_obs=2.0)
    quick = QuickNormalizer(ours, lambda outcome: outcome)
    for _ in range(8):
        raw, rewards = generator.normal(size=(n_envs, size)).astype(dtype), generator.normal(size=n_envs).astype("f")
        outcome: Outcome = raw, rewards, np.zeros(n_envs, bool), []
        found = (ours, quick.step(outcome)), (theirs, through(theirs, outcome))
        if not all(map(np.array_equal, *((*got[:2], each.obs_rms.var, each.ret_rms.var) for each, got in found))):
            return False
    return True
