"""Helpers for SB3's wrappers: listing them, stacking frames, and Atari's lives."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations


def layers(env: VecEnv) -> Iterator[VecEnvWrapper]:
    """The wrappers around an environment, outermost first."""
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv


def frame_stacks(env: VecFrameStack) -> list[StackedObservations[Any]]:
    """The objects that hold a wrapper's frames: one, or one for each key of a dict observation."""
    return list(getattr(env.stacked_obs, "sub_stacked_observations", {None: env.stacked_obs}).values())


def stack_frames(inner: VecEnv, count: int) -> VecFrameStack:
    """Apply SB3's `VecFrameStack`, with `_LastAxisStack` where the frames are stacked on the last axis."""
    if isinstance(inner, VecNormalize) and inner.norm_obs:  # it returns floats, whatever its space says
        space = inner.observation_space
        if isinstance(space, spaces.Dict):
            keys = inner.norm_obs_keys or ()
            inner.observation_space = spaces.Dict(
                [(k, _floats(v, inner.clip_obs) if k in keys else v) for k, v in space.items()]
            )
        else:
            inner.observation_space = _floats(space, inner.clip_obs)
    env = VecFrameStack(inner, count)
    stack = env.stacked_obs
    if frame_stacks(env) == [stack] and not stack.channels_first:
        env.stacked_obs = _LastAxisStack(env.num_envs, stack.n_stack, stack.observation_space, "last")
    return env


def _floats(space: Any, clip: float) -> Any:
    return space if space.dtype.kind == "f" else spaces.Box(-clip, clip, space.shape, np.float32)


class _LastAxisStack(StackedObservations[np.ndarray]):
    """A quicker frame stack.

    SB3 rolls the short last axis, a few bytes at a time. This shifts the flat array at once.
    """

    def update(self, observations: np.ndarray, dones: np.ndarray, infos: list[dict]) -> tuple[np.ndarray, list[dict]]:
        if dones.any():
            return super().update(observations, dones, infos)
        width, shifted = observations.shape[-1], np.empty(self.stacked_obs.shape, self.stacked_obs.dtype)
        shifted.reshape(-1)[:-width] = self.stacked_obs.reshape(-1)[width:]
        shifted[..., -width:] = observations
        self.stacked_obs = shifted
        return shifted, infos


def end_games(env: VecEnv) -> None:
    """Make the next reset start new games. SB3's `EpisodicLifeEnv` would play on with the lives that are left."""
    if env.has_attr("was_real_done"):
        env.env_method("set_wrapper_attr", "was_real_done", True)
