"""Reads, writes and merges the running statistics of `VecNormalize`, as plain data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

Statistics = dict[str, dict[str, Any]]
"""The `mean`, `var` and `count` of the returns, and of each normalised part of the observations."""


def observation_moments(normalizer: VecNormalize) -> dict[Any, RunningMeanStd]:
    """The statistics of each normalised key of a dict observation. A plain observation has the key None."""
    found = vars(normalizer).get("obs_rms", {})
    return found if isinstance(found, dict) else {None: found}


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
        saved = statistics[name]
        part.mean, part.var, part.count = np.array(saved["mean"])[()], np.array(saved["var"])[()], saved["count"]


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
