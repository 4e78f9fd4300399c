"""Gets at the rewards that Gymnasium's reward wrappers were given. It may run in a worker, so it imports no torch."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

RAW_REWARD = "unscaled_reward"
"""The key of an info."""
_SCALERS = (gymnasium.wrappers.NormalizeReward, gymnasium.wrappers.vector.NormalizeReward)
_MONITORS = {"Monitor", "VecMonitor", "RecordEpisodeStatistics", "EpisodeStats"}


class _Tap(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Copies each reward into the info."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, {**info, RAW_REWARD: reward}


class _VectorTap(gymnasium.vector.VectorWrapper):
    """The same for a `VectorEnv`."""

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        return observations, rewards, terminated, truncated, {RAW_REWARD: rewards.copy(), **info}


class RawRewards(gymnasium.vector.VectorWrapper):
    """In this context, it sits inside the innermost reward wrapper of a `VectorEnv`, and keeps the latest `rewards`."""

    def __init__(self, changer: gymnasium.vector.VectorWrapper) -> None:
        super().__init__(changer.env)
        self._changer = changer

    def __enter__(self) -> None:
        self.env, self._changer.env = self._changer.env, self

    def __exit__(self, *error: object) -> None:
        self._changer.env = self.env

    def step(self, actions: Any) -> Any:
        outcome = self.env.step(actions)
        self.rewards = np.array(outcome[1])
        return outcome


def tap_rewards(chain: Sequence[Any], is_on: bool) -> None:
    """Put a wrapper that reports `RAW_REWARD` inside the innermost `NormalizeReward`, or take it out again."""
    if any(type(each).__name__ == "EpisodeStats" for each in chain):  # ours, which sees raw rewards anyway
        return
    for scaler in [each for each in chain if isinstance(each, _SCALERS)][-1:]:
        inner: Any = scaler.env
        if is_on:
            scaler.env = _Tap(inner) if isinstance(inner, gymnasium.Env) else _VectorTap(inner)
        elif isinstance(inner, (_Tap, _VectorTap)):
            scaler.env = inner.env


def names_of(chain: Sequence[Any]) -> list[str]:
    return [type(each).__name__ for each in chain]


def logs_scaled_returns(outermost_first: Sequence[str]) -> bool:
    """Whether the monitor that has the last word is outside a `NormalizeReward`. With none, we count outermost."""
    first = next((name for name in outermost_first if name in {*_MONITORS, "NormalizeReward"}), None)
    if "NormalizeReward" not in outermost_first or ("EpisodeStats" in outermost_first and first != "VecMonitor"):
        return False
    return first != "NormalizeReward" or _MONITORS.isdisjoint(outermost_first)
