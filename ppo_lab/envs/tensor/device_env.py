"""Steps an `OnDeviceVecEnv`, and does the arithmetic of its `VecNormalize`, without leaving the device."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import Tensor

from ppo_lab.envs.normalization import observation_moments
from ppo_lab.envs.partial import steps_like
from ppo_lab.envs.simulator.vec_env import SimulatorVecEnv
from ppo_lab.envs.tensor.batched import Transition
from ppo_lab.envs.tensor.check import action_dtype
from ppo_lab.envs.tensor.on_device import OnDeviceVecEnv
from ppo_lab.envs.tensor.vec_env import TensorVecEnv
from ppo_lab.policy.action_parts import assembled, first_choices, is_hybrid, split_columns
from ppo_lab.utils.trees import Tree, to_numpy


class DeviceEnv:
    """The device's view of a `VecEnv` for which `why_not_on_device` is None. `DeviceRolloutStep` steps it."""

    def __init__(self, env: VecEnv) -> None:
        self._vec_env = env
        self.batched = _batched_of(env)
        self.device: torch.device = self.batched.device
        self._first_choices = None
        if is_hybrid(env.action_space):
            self._first_choices = torch.tensor(first_choices(env.action_space), dtype=torch.float32, device=self.device)
        self._normalizer = DeviceNormalizer(env, self.device) if isinstance(env, VecNormalize) else None

    def is_view_of(self, env: VecEnv) -> bool:
        return env is self._vec_env and _batched_of(env) is self.batched

    def normalizer_settings(self) -> tuple[Any, ...]:
        return self._normalizer.settings() if self._normalizer else ()

    def load(self) -> None:
        """Copy the normaliser's statistics to the device."""
        if self._normalizer is not None:
            self._normalizer.load()

    def save(self) -> None:
        """Copy them back to the wrapper."""
        if self._normalizer is not None:
            self._normalizer.save(self.batched.observations)

    def step(self, actions: Tensor, active: Tensor | None) -> Transition:
        """Hybrid actions are given flat, as the policy has them."""
        if self._first_choices is not None:
            space = self._vec_env.action_space
            columns = split_columns(space, actions + self._first_choices)
            actions = assembled(space, (values.to(action_dtype(part)) for part, values in columns))
        step = self.batched.step(actions, active)
        return step if self._normalizer is None else self._normalizer.apply(step, active)


def why_not_on_device(env: VecEnv) -> str | None:
    """For an `OnDeviceVecEnv` under any wrappers: which of them needs NumPy, or None."""
    inner = env.venv if type(env) is VecNormalize and steps_like(env, VecNormalize) else env
    is_plain = steps_like(inner, TensorVecEnv) or steps_like(inner, SimulatorVecEnv)
    return None if is_plain else f"{type(inner).__name__} steps through NumPy"


def example_observations(env: VecEnv) -> Tree:
    """Observations of the shape and type that `env.step` returns, without resetting it."""
    raw = to_numpy(_batched_of(env).observations)
    return env.normalize_obs(raw) if isinstance(env, VecNormalize) else raw


def _batched_of(env: VecEnv) -> Any:
    assert isinstance(env.unwrapped, OnDeviceVecEnv)
    return env.unwrapped.batched


class _Moments:
    """A running mean and variance as float64 tensors. It is the device's version of SB3's `RunningMeanStd`."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.mean, self.var = (torch.zeros(shape, dtype=torch.float64, device=device) for _ in range(2))
        self.count = self.mean.new_zeros(())

    def update(self, batch: Tensor, active: Tensor | None) -> None:
        """Merge in the active rows: M2 = M2_a + M2_b + delta^2 n_a n_b / (n_a + n_b)."""
        centred = (batch.double() - self.mean).nan_to_num_(0, 0, 0)  # a NaN must not spread to other replicas
        if active is not None:
            centred = centred.where(active.view(-1, *[1] * self.mean.ndim), 0.0)
        total = self.count + (len(batch) if active is None else active.sum())
        shift = centred.sum(0) / total
        self.var.copy_((self.var * self.count + centred.square().sum(0)) / total - shift.square())
        self.mean += shift
        self.count.copy_(total)

    def load(self, source: RunningMeanStd) -> None:
        for name in ("mean", "var", "count"):
            getattr(self, name).copy_(torch.as_tensor(np.asarray(getattr(source, name), dtype=np.float64)))

    def save(self, target: RunningMeanStd) -> None:
        target.mean, target.var, target.count = to_numpy(self.mean)[()], to_numpy(self.var)[()], self.count.item()


class DeviceNormalizer:
    """Normalises the steps of a `DeviceEnv`.

    Between rollouts, the statistics are kept in the `VecNormalize` wrapper, so that it is saved and evaluated as usual.
    """

    def __init__(self, wrapper: VecNormalize, device: torch.device) -> None:
        self._wrapper = wrapper
        self._observed = {
            key: _Moments(rms.mean.shape, device) for key, rms in observation_moments(self._wrapper).items()
        }
        self._discounted = _Moments((), device)
        self._returns = torch.zeros(wrapper.num_envs, dtype=torch.float64, device=device)
        self._raw_rewards = torch.zeros_like(self._returns, dtype=torch.float32)

    def settings(self) -> tuple[Any, ...]:
        names = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")
        return tuple(getattr(self._wrapper, name) for name in names)

    def load(self) -> None:
        for key, rms in observation_moments(self._wrapper).items():
            self._observed[key].load(rms)
        self._discounted.load(self._wrapper.ret_rms)
        self._returns.copy_(torch.as_tensor(self._wrapper.returns))

    def save(self, raw_observations: Tree) -> None:
        wrapper = self._wrapper
        if wrapper.training:
            for key, rms in observation_moments(self._wrapper).items():
                self._observed[key].save(rms)
            self._discounted.save(wrapper.ret_rms)
        wrapper.returns, wrapper.old_obs = to_numpy(self._returns), to_numpy(raw_observations)
        wrapper.old_reward = to_numpy(self._raw_rewards)

    def apply(self, step: Transition, active: Tensor | None) -> Transition:
        wrapper, rewards = self._wrapper, step.rewards
        self._raw_rewards.copy_(rewards)
        acting = active
        if step.stepped is not None:  # no action follows an episode's last observation
            active, acting = step.stepped, ~step.dones
        if wrapper.training:
            for key, moments in self._observed.items() if wrapper.norm_obs else ():
                moments.update(step.observations if key is None else step.observations[key], acting)
            returns = self._returns * wrapper.gamma + rewards
            self._returns.copy_(returns if active is None else returns.where(active, self._returns))
            self._discounted.update(self._returns, active)
        if wrapper.norm_reward:
            rewards = self._scaled(rewards, self._discounted, wrapper.clip_reward)
        self._returns.masked_fill_(step.dones, 0.0)
        observations, final = self._normalized(step.observations), self._normalized(step.final_observations)
        return step._replace(observations=observations, rewards=rewards, final_observations=final)

    def _normalized(self, observations: Tree) -> Tree:
        if not self._wrapper.norm_obs:
            return observations
        parts = observations if isinstance(observations, dict) else {None: observations}
        clip = self._wrapper.clip_obs
        parts = parts | {key: self._scaled(parts[key] - rms.mean, rms, clip) for key, rms in self._observed.items()}
        return parts.get(None, parts)

    def _scaled(self, value: Tensor, moments: _Moments, clip: float) -> Tensor:
        scaled = (value / (moments.var + self._wrapper.epsilon).sqrt()).clamp(-clip, clip)
        return scaled.where(value.isfinite(), value).float()  # the clip must not hide an infinity
