"""Reads, writes and merges the running statistics of `VecNormalize`, as plain data."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

Statistics = dict[str, dict[str, Any]]
"""The `mean`, `var` and `count` of the returns, and of each normalised part of the observations."""
_KEYWORDS = ("training", "norm_obs_keys", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")


def normalizer_keywords(normalizer: VecNormalize) -> dict[str, Any]:
    return {name: vars(normalizer)[name] for name in _KEYWORDS if name in vars(normalizer)}


def observation_moments(normalizer: VecNormalize) -> dict[Any, RunningMeanStd]:
    """The statistics of each normalised key of a dict observation. A plain observation has the key None."""
    found = vars(normalizer).get("obs_rms", {})
    return found if isinstance(found, dict) else {None: found}


def scaling_of(normalizer: VecNormalize | None) -> list[list[float]]:
    """The mean and the deviation of up to 32 entries of the observations. Empty if those are not normalised."""
    if normalizer is None or not normalizer.norm_obs:
        return []
    parts = [observation_moments(normalizer)[key] for key in sorted(observation_moments(normalizer))]
    pairs = np.hstack(
        [np.zeros((2, 0)), *([np.ravel(part.mean), np.ravel(part.var) + normalizer.epsilon] for part in parts)]
    )
    return [[float(mean), float(var**0.5)] for mean, var in pairs.T[:: 1 + pairs.shape[1] // 33]]


def scale_alike(one: list[list[float]], other: list[list[float]]) -> bool:
    """Whether two results of `scaling_of` agree to a tenth of a deviation."""
    return len(one) == len(other) and bool((abs(np.subtract(one, other)) <= 0.1 * np.array(one)[:, 1:]).all())


def _all_moments(normalizer: VecNormalize) -> dict[str, RunningMeanStd]:
    parts = observation_moments(normalizer).items()
    return {"returns": normalizer.ret_rms} | {f"observations/{'' if key is None else key}": rms for key, rms in parts}


def read_statistics(normalizer: VecNormalize) -> Statistics:
    return {
        name: {"mean": np.array(part.mean), "var": np.array(part.var), "count": float(part.count)}
        for name, part in _all_moments(normalizer).items()
    }


def write_statistics(normalizer: VecNormalize, statistics: Mapping[str, Mapping[str, Any]]) -> None:
    for name, part in _all_moments(normalizer).items():
        if saved := statistics.get(name):
            part.mean, part.var, part.count = np.array(saved["mean"])[()], np.array(saved["var"])[()], saved["count"]


def normalizer_from(model: Any, keywords: Mapping[str, Any], statistics: Statistics) -> VecNormalize:
    """A `VecNormalize` with these statistics, around an environment that has only the model's spaces."""
    env: Any = gymnasium.Env()
    env.observation_space, env.action_space = deepcopy(model.observation_space), model.action_space
    write_statistics(normalizer := VecNormalize(DummyVecEnv([lambda: env]), **keywords), statistics)
    return normalizer


def are_finite(statistics: Statistics) -> bool:
    return all(np.isfinite(value).all() for part in statistics.values() for value in part.values())


def merged(common: Statistics, grown: Sequence[Statistics]) -> Statistics:
    """Merge the ranks' statistics. Each of `grown` started as `common`, and has since seen samples of its own.

    It adds up each rank's count, sum and sum of squares about `common`'s mean, and counts `common`'s samples once.
    """
    result, copies = {}, len(grown) - 1
    for name, base in common.items():
        parts = [(each[name]["count"], each[name]["mean"] - base["mean"], each[name]["var"]) for each in grown]
        count = sum(n for n, _, _ in parts) - copies * base["count"]
        shift = sum(n * offset for n, offset, _ in parts) / count
        squares = sum(n * (var + offset**2) for n, offset, var in parts) - copies * base["count"] * base["var"]
        variance = np.maximum(squares / count - shift**2, 0)
        result[name] = (
            base if count == base["count"] else {"mean": base["mean"] + shift, "var": variance, "count": count}
        )
    return result
