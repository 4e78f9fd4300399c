"""Loads a stored run's policy and makes its environment, for `eval`, `record` and `export`."""

from __future__ import annotations

import pickle
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppo_lab.errors import MissingNormalizer, NewerFormat, UsageError, explained
from ppo_lab.runs.config import read_config
from ppo_lab.settings import readers
from ppo_lab.settings.rules import COUNT, require
from ppo_lab.settings.schema import STORED_REMOTE, Setting, check_settings, remote_keywords

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv, VecNormalize

    from ppo_lab.algorithm import PPO
    from ppo_lab.runs.evaluation import Episode

BEST = Setting("best", readers.boolean, False, "the best model of --eval-every, in place of the last")
PLAYING = (
    Setting("sample", readers.boolean, False, "sample actions, in place of taking the likeliest"),
    BEST,
    Setting("seed", readers.whole, None, "of the first episode; by default that of the run's own evaluation"),
    Setting("env", readers.text, None, "another environment with the same spaces"),
    Setting("device", readers.text, "cpu", "where the policy runs"),
    *STORED_REMOTE,
)


@contextmanager
def stored_run(args: Mapping[str, Any], renders: bool = False) -> Iterator[tuple[PPO, VecEnv, int]]:
    """Yield the model, its environment with the saved normalisation frozen, and the first episode's seed."""
    require("--episodes", args["episodes"], COUNT)
    check_settings({"seed": args["seed"]})
    config, model, normalizer = stored_policy(Path(args["run"]), args["best"], args["device"])

    from ppo_lab.envs.config import for_evaluation, make_from_config, normalizer_keywords
    from ppo_lab.runs.evaluation import normalized_as, require_same_spaces, seed_for

    with explained("the environment"):
        keywords = normalizer and normalizer_keywords(normalizer)
        env = make_from_config(for_evaluation(_env_config(config, args, keywords, renders), args["episodes"]))
    with closing(env):
        require_same_spaces(model, env)
        seed = seed_for(config["settings"]["seed"], args["episodes"]) if args["seed"] is None else args["seed"]
        with normalized_as(normalizer, env):
            yield model, env, seed


def stored_policy(folder: Path, best: bool, device: str) -> tuple[dict[str, Any], PPO, VecNormalize | None]:
    """A run's config, its newest or its best model, and that model's normaliser."""
    prefix = "best_" if best else ""
    config, path = read_config(folder), folder / f"{prefix}model.zip"

    from ppo_lab.algorithm import PPO
    from ppo_lab.envs.normalization import normalizer_from
    from ppo_lab.runs.resuming import add_run_directory_to_path, variant_as_trained

    newer = None if prefix else _newer_checkpoint(folder, path)
    if newer is None and not path.is_file():
        why = "it was not trained with --eval-every" if prefix else "it has not ended, and has no checkpoint"
        raise UsageError(f"{folder} has no {path.name}: {why}.")
    add_run_directory_to_path(config)
    with explained(f"the policy of {folder}"), warnings.catch_warnings(action="ignore", category=MissingNormalizer):
        variant = variant_as_trained(folder, config)  # its `setup` may have changed the policy
        model = PPO.load(path if newer is None else newer[0], device=device, variant=variant)
        if newer is not None:
            print(f"Using the run's newest weights, from step {model.num_timesteps:,}: {newer[0]}", file=sys.stderr)
        if "VecNormalize" not in config["settings"].get("vec_wrappers", ()):
            return config, model, None
        if newer is None:
            return config, model, pickle.loads((folder / f"{prefix}vecnormalize.pkl").read_bytes())
        return config, model, normalizer_from(model, newer[1]["normalizer_settings"], newer[1]["normalizer"])


def _newer_checkpoint(folder: Path, model_file: Path) -> tuple[Path, dict[str, Any]] | None:
    """The latest valid checkpoint and its state, if it is newer than the model file, as it is after a kill."""
    from ppo_lab.runs.checkpoints import checkpoints_of, read_checkpoint, step_of
    from ppo_lab.runs.model_file import read_timesteps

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


def _env_config(config: Mapping[str, Any], args: Mapping[str, Any], normalize: Any, renders: bool) -> dict[str, Any]:
    from ppo_lab.envs.config import saved_env_config, with_servers
    from ppo_lab.envs.tensor.classic import BUILT_IN

    if (other := args["env"]) is not None and config["environment"] is None:
        return {"env": other, "n_envs": 1, "normalize": normalize or False}
    servers = remote_keywords({name: value for name, value in args.items() if value is not None})
    env_config = with_servers(saved_env_config(config, "Name one with --env."), servers)
    if other is not None:
        env_config = {name: value for name, value in env_config.items() if name != "remote"} | {"env": other}
    if renders and env_config.get("backend") == "tensor" and env_config["env"] in BUILT_IN:
        env_config |= {"backend": "sync", "n_envs": 1}  # only Gymnasium's version renders
    return env_config | {"n_envs": 1} if renders and "remote" not in env_config else env_config


def play(model: PPO, env: VecEnv, count: int, seed: int, **keywords: Any) -> list[Episode]:
    """Play episodes with a stored model, as its run's evaluations did."""
    from ppo_lab.algorithm import parts_of
    from ppo_lab.runs import evaluation

    may_repair = parts_of(model).trainer.divergence.may_repair_observations(model)
    return evaluation.play(model, env, count, seed, may_repair, **keywords)
