"""Whole episodes of a policy that does not learn from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from ppo_lab.core.errors import UsageError
from ppo_lab.core.sandbox import Generators
from ppo_lab.envs import recipe as recipes
from ppo_lab.envs.atari import end_games
from ppo_lab.envs.statistics import read_statistics, write_statistics
from ppo_lab.model.guarding import Guarding
from ppo_lab.rollout.finite import looks_finite, naming_bad_observation, require_finite
from ppo_lab.storage.episodes import reports_episodes

# An episode that never ends is cut here. Atari's own limit is 27,000.
MAX_STEPS = 30_000


class Episode(NamedTuple):
    total: float
    length: int
    end: str
    """One of "terminated", "truncated" and "cut"."""


class Step(NamedTuple):
    """Each field has a row for every environment."""

    episodes: np.ndarray
    """The number of the episode that each one plays; -1 where it is over."""
    actions: np.ndarray
    rewards: np.ndarray
    infos: Any


def seed_for(run_seed: int | None, episodes: int) -> int:
    """The first episode's seed: far from those of training, and from those of other runs' evaluations."""
    return (1_000_000_000 + max(1000, episodes) * (run_seed or 0)) % 2**31


def play(
    model: Guarding,
    env: VecEnv,
    count: int,
    seed: int,
    sample: bool = False,
    before: Callable[[Any, np.ndarray], None] | None = None,
    after: Callable[[Step], None] | None = None,
) -> list[Episode]:
    """Episode i starts from `seed + i`, so short ones are not favoured. The random generators are left as they were."""
    generators, training = Generators(model.device), model.policy.training
    set_random_seed(seed)
    found: dict[int, Episode] = {}
    normalizer, monitored = unwrap_vec_normalize(env), reports_episodes(env)
    plays_by_lives = False
    try:
        for first in range(0, count, env.num_envs):
            env.seed(seed + first)
            observations: Any = env.reset()
            playing, totals = np.arange(first, first + env.num_envs), np.zeros(env.num_envs)
            playing[playing >= count] = -1
            for length in range(1, MAX_STEPS + 1):
                if sample and model.use_sde and (length - 1) % _noise_period(model) == 0:
                    model.policy.reset_noise(env.num_envs)
                if before is not None:
                    before(observations, playing)
                actions = _actions(model, observations, sample, length - 1)
                observations, rewards, dones, infos = env.step(actions)
                rewards = rewards if normalizer is None else normalizer.get_original_reward()
                totals += rewards
                if after is not None:
                    after(Step(playing.copy(), actions, rewards, infos))
                for index in np.flatnonzero((dones | (length == MAX_STEPS)) & (playing >= 0)):
                    info = infos[index]
                    lost_a_life = monitored and "lives" in info and "episode" not in info
                    over, plays_by_lives = dones[index] and not lost_a_life, plays_by_lives or lost_a_life
                    if over or length == MAX_STEPS:
                        end = "cut" if not over else "truncated" if info.get("TimeLimit.truncated") else "terminated"
                        total = info["episode"]["r"] if over and "episode" in info else totals[index]
                        found[int(playing[index])], playing[index] = Episode(float(total), length, end), -1
                if playing.max() < 0:
                    break
            if plays_by_lives:  # an environment that finished early is in the middle of another game
                end_games(env)
    finally:
        generators.restore()
        model.policy.set_training_mode(training)
    return [found[index] for index in range(count)]


def summary(episodes: list[Episode], seed: int) -> dict[str, Any]:
    return {
        "return": fmean(episode.total for episode in episodes),
        "length": fmean(episode.length for episode in episodes),
        "returns": [episode.total for episode in episodes],
        "cut": sum(episode.end == "cut" for episode in episodes),
        "seed": seed,
    }


@contextmanager
def env_like(training: VecEnv, episodes: int) -> Iterator[VecEnv]:
    """Another environment like this one. A server has room for one client, so its environments serve again."""
    recipe = recipes.recipe_of(training)
    assert recipe is not None
    recipe = recipes.for_evaluation(recipe, episodes)
    if "remote" in recipe:
        yield recipes.build(recipe, training.unwrapped)
        return
    with closing(recipes.build(recipe)) as env:
        yield env


@contextmanager
def normalized_as(source: VecNormalize | None, env: VecEnv) -> Iterator[None]:
    """Within this, `env` has the statistics of `source`, frozen."""
    target = unwrap_vec_normalize(env)
    if target is None:
        if source is not None and source.norm_obs:
            raise UsageError(
                "Training normalises its observations, so the evaluation's environment needs VecNormalize."
            )
        yield
        return
    if source is not None:
        write_statistics(target, read_statistics(source))
    training, target.training = target.training, False
    try:
        yield
    finally:
        target.training = training


def _actions(model: Guarding, observations: Any, sample: bool, step: int) -> np.ndarray:
    what = "observation, in an evaluation,"
    if not looks_finite(observations) and not model._takes_bad_observations():
        require_finite(what, observations, step)
    with naming_bad_observation(what, lambda: observations, lambda: step):
        actions = model.predict(observations, deterministic=not sample)[0]
    if not looks_finite(actions):
        require_finite(what, observations, step)
    return actions


def _noise_period(model: BaseAlgorithm) -> int:
    return model.sde_sample_freq if model.sde_sample_freq > 0 else getattr(model, "n_steps", MAX_STEPS)
