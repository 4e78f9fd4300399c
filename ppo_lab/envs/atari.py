"""Whole Atari games, under wrappers that end an episode at each lost life."""

from stable_baselines3.common.vec_env import VecEnv


def end_games(env: VecEnv) -> None:
    """Make the next reset start new games. SB3's `EpisodicLifeEnv` would play on with the lives that are left."""
    if env.has_attr("was_real_done"):
        env.env_method("set_wrapper_attr", "was_real_done", True)
