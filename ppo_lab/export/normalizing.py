"""Turns whatever normalised a model's observations into one `VecNormalize`, which an export can build in."""

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from ppo_lab.algorithm import PPO, parts_of
from ppo_lab.envs.normalization import normalizer_from
from ppo_lab.errors import UsageError

_HUGE = 1e30


def normalizer_of(model: PPO) -> VecNormalize | None:
    """Raises if the observations depend on a state that cannot be put so."""
    learned = parts_of(model).saver.carried.learned
    learned.require_within_reach()
    if not (shaping := learned.shaping):
        saved = learned.normalizer
        return None if saved is None else normalizer_from(model, saved["settings"], saved["statistics"])
    (name, state), *others = shaping.items()
    if others or learned.scales_observations or "epsilon" not in state:
        names = " and ".join([*shaping, *["VecNormalize"] * learned.scales_observations])
        raise UsageError(f"The policy needs what {names} had learnt, and an export cannot hold that.")
    keywords = {"epsilon": state["epsilon"], "clip_obs": _bound_after(name, state)}
    return normalizer_from(model, keywords, {"observations/": state["moments"]["obs_rms"]})


def _bound_after(name: str, state: Mapping[str, Any]) -> float:
    """The bound to which later wrappers clip the normalised observations, as CleanRL's do. Raises if they do more."""
    shape = np.shape(state["moments"]["obs_rms"]["mean"])
    rng = np.random.default_rng(0)
    drawn = [np.full(shape, _HUGE), *(size * rng.normal(size=shape) for size in np.geomspace(1e-3, 1e6, 50))]
    probes = [np.array(each, np.float32) for each in drawn]
    results, bound = probes, _HUGE
    for wrapper, function in state["after"]:
        results = [] if function is None else [np.asarray(pickle.loads(function)(each)) for each in results]
        bound = float(results[0].max()) if results else bound
        if not results or not all(
            np.array_equal(y, np.clip(x, -bound, bound)) for x, y in zip(probes, results, strict=True)
        ):
            raise UsageError(f"{wrapper} changes the observations after {name}, and an export cannot hold that.")
    return bound
