"""A stored run's policy, in an environment like the one that it trained in."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppo_lab.core.errors import NewerFormat, UsageError, explained
from ppo_lab.core.settings import COUNT, check_settings, require
from ppo_lab.lab import values
from ppo_lab.lab.flags import REMOTE_AGAIN, Flag, remote_keywords
from ppo_lab.storage.config import read_config

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

    from ppo_lab.algorithm import PPO

PLAYING = (
    Flag("sample", values.boolean, False, "sample actions, in place of taking the likeliest"),
    Flag("best", values.boolean, False, "the best model of --eval-every, in place of the last"),
    Flag("seed", values.whole, None, "of the first episode; by default that of the run's own evaluation"),
    Flag("env", values.text, None, "another environment with the same spaces"),
    Flag("device", values.text, "cpu", "where the policy runs"),
    *REMOTE_AGAIN,
)


@contextmanager
def stored_run(asked: Mapping[str, Any], renders: bool = False) -> Iterator[tuple[PPO, VecEnv, int]]:
    """The model, its environment with the saved normalisation frozen, and the seed."""
    require("--episodes", asked["episodes"], COUNT)
    check_settings({"seed": asked["seed"]})
    folder, prefix = Path(asked["run"]), "best_" if asked["best"] else ""
    config, path = read_config(folder), folder / f"{prefix}model.zip"

    from stable_baselines3.common.vec_env import unwrap_vec_normalize

    from ppo_lab.algorithm import PPO
    from ppo_lab.envs.recipe import build, for_evaluation, normalizer_keywords
    from ppo_lab.envs.statistics import write_statistics
    from ppo_lab.model.playing import normalized_as, seed_for
    from ppo_lab.model.resuming import reach_users_modules, variant_as_trained

    newer = None if prefix else _newer_checkpoint(folder, path)
    if newer is None and not path.is_file():
        why = "it was not trained with --eval-every" if prefix else "it has not ended, and has no checkpoint"
        raise UsageError(f"{folder} has no {path.name}: {why}.")
    reach_users_modules(config)
    with explained(f"the policy of {folder}"):
        variant = variant_as_trained(folder, config)  # its `setup` may have changed the policy
        model = PPO.load(path if newer is None else newer[0], device=asked["device"], variant=variant)
        normalizer = None
        if newer is None and "VecNormalize" in config["settings"].get("vec_wrappers", ()):
            normalizer = pickle.loads((folder / f"{prefix}vecnormalize.pkl").read_bytes())
    with explained("the environment"):
        keywords = newer[1]["normalizer_settings"] if newer else normalizer and normalizer_keywords(normalizer)
        env = build(for_evaluation(_recipe(config, asked, keywords, renders), asked["episodes"]))
    with closing(env):
        if (shape := PPO._wrap_env(env).observation_space.shape) != model.observation_space.shape:
            raise UsageError(
                f"The policy observes shape {model.observation_space.shape}, and this environment {shape}."
            )
        if env.action_space != model.action_space:
            raise UsageError(f"The policy acts in {model.action_space}, and this environment in {env.action_space}.")
        if newer is not None:
            print(f"Playing the run's newest weights, from step {model.num_timesteps:,}: {newer[0]}", file=sys.stderr)
            if (normalizer := unwrap_vec_normalize(env)) is not None:
                write_statistics(normalizer, newer[1]["normalizer"])
        seed = seed_for(config["settings"]["seed"], asked["episodes"]) if asked["seed"] is None else asked["seed"]
        with normalized_as(normalizer, env):
            yield model, env, seed


def _newer_checkpoint(folder: Path, model_file: Path) -> tuple[Path, dict[str, Any]] | None:
    """The newest sound checkpoint and its state, if it is further on than the model file, as after a kill."""
    from ppo_lab.storage.checkpoints import checkpoints_of, read_checkpoint, step_of
    from ppo_lab.storage.model_file import read_timesteps

    saved_at = read_timesteps(model_file) if model_file.is_file() else -1
    for path in checkpoints_of(folder):
        if step_of(path) > saved_at:
            try:
                return path, read_checkpoint(path)
            except NewerFormat:
                raise
            except UsageError as error:
                print(f"warning: {error}", file=sys.stderr)
    return None


def _recipe(config: Mapping[str, Any], asked: Mapping[str, Any], normalize: Any, renders: bool) -> dict[str, Any]:
    from ppo_lab.envs.recipe import saved_recipe, with_servers
    from ppo_lab.envs.tensor.classic import BUILT_IN

    if (other := asked["env"]) is not None and config["environment"] is None:
        return {"env": other, "n_envs": 1, "normalize": normalize or False}
    servers = remote_keywords({name: value for name, value in asked.items() if value is not None})
    recipe = with_servers(saved_recipe(config, "Name one with --env."), servers)
    if other is not None:
        recipe = {name: value for name, value in recipe.items() if name != "remote"} | {"env": other}
    if renders and recipe.get("backend") == "tensor" and recipe["env"] in BUILT_IN:  # Gymnasium's twin can draw
        recipe |= {"backend": "sync", "n_envs": 1}
    return recipe | {"n_envs": 1} if renders and "remote" not in recipe else recipe
