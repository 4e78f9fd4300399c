"""Evaluation: plays whole episodes with a policy, without learning from them."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from ppo_lab.envs.config import describe_stack, env_config_of, for_evaluation, make_from_config
from ppo_lab.envs.learned import Learned
from ppo_lab.envs.masks import MaskReader
from ppo_lab.envs.raw_rewards import RAW_REWARD
from ppo_lab.envs.wrappers import end_games
from ppo_lab.errors import UsageError, describe
from ppo_lab.policy.action_parts import by_part
from ppo_lab.policy.building import is_recurrent
from ppo_lab.runs.episodes import reports_episodes
from ppo_lab.runs.folder import RunFolder
from ppo_lab.runs.model import WholeModel
from ppo_lab.runs.record import Stack, missing_wrappers, task_text
from ppo_lab.training.rollout.finite import looks_finite, naming_bad_observation, require_finite
from ppo_lab.training.trainer import Trainer
from ppo_lab.utils.fingerprints import Fingerprints
from ppo_lab.utils.snapshots import RngState

# An episode that never ends is cut here. Atari's own limit is 27,000.
MAX_STEPS = 30_000


class Episode(NamedTuple):
    """The result of one episode. `total` is its raw return."""

    total: float
    length: int
    end: str
    """One of "terminated", "truncated" and "cut"."""


class Step(NamedTuple):
    """One step of all environments, as `play` passes it to `after`. Each field is (n_envs, ...)."""

    episodes: np.ndarray
    """The number of the episode that each environment is playing, or -1 if it has finished."""
    actions: np.ndarray
    rewards: np.ndarray
    infos: Any


def seed_for(run_seed: int | None, episodes: int) -> int:
    """The seed of the first evaluation episode. It is far from training's seeds, and from other runs' evaluations."""
    return (1_000_000_000 + max(1000, episodes) * (run_seed or 0)) % 2**31


def play(
    model: WholeModel,
    env: VecEnv,
    count: int,
    seed: int,
    may_repair: bool,
    sample: bool = False,
    before: Callable[[Any, np.ndarray], None] | None = None,
    after: Callable[[Step], None] | None = None,
) -> list[Episode]:
    """Play `count` episodes, and leave the random generators as they were.

    Episode i starts from `seed + i`, and each is played to its end, so short episodes are not favoured. `before` is
    called with the observations and the episode numbers before each step, and `after` with its outcome. Unless
    the policy `may_repair` an observation that is not finite, such a one is an error.
    """
    generators, training = RngState(model.device), model.policy.training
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
            player = _Player(model, env, sample, may_repair)
            for length in range(1, MAX_STEPS + 1):
                if sample and model.use_sde and (length - 1) % _noise_period(model) == 0:
                    model.policy.reset_noise(env.num_envs)
                if before is not None:
                    before(observations, playing)
                actions = player.actions(observations, length - 1)
                observations, rewards, dones, infos = env.step(actions)
                player.note_step(infos, dones)
                rewards = rewards if normalizer is None else normalizer.get_original_reward()
                if is_tapped := any(RAW_REWARD in info for info in infos):
                    rewards = np.array([info.get(RAW_REWARD, 0.0) for info in infos])
                totals += rewards
                if after is not None:
                    after(Step(playing.copy(), actions, rewards, infos))
                for index in np.flatnonzero((dones | (length == MAX_STEPS)) & (playing >= 0)):
                    info = infos[index]
                    lost_a_life = monitored and "lives" in info and "episode" not in info
                    over, plays_by_lives = dones[index] and not lost_a_life, plays_by_lives or lost_a_life
                    if over or length == MAX_STEPS:
                        end = "cut" if not over else "truncated" if info.get("TimeLimit.truncated") else "terminated"
                        total = info["episode"]["r"] if over and "episode" in info and not is_tapped else totals[index]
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
    """Yield another environment like the training one. A server takes only one client, so a remote one is reused."""
    env_config = env_config_of(training)
    assert env_config is not None
    env_config = for_evaluation(env_config, episodes)
    if "remote" in env_config:
        yield make_from_config(env_config, training.unwrapped)
        return
    with closing(make_from_config(env_config)) as env:
        yield env


class _Player:
    """Chooses the actions in environments that have just been reset, with their masks and the LSTM's state."""

    def __init__(self, model: WholeModel, env: VecEnv, sample: bool, may_repair: bool) -> None:
        self._model, self._sample, self._may_repair = model, sample, may_repair
        self._masks = MaskReader(env) if model.action_masks else None
        self._state: Any = None
        self._episode_starts = np.ones(env.num_envs, bool)

    def actions(self, observations: Any, step: int) -> np.ndarray:
        model, what = self._model, "observation, in an evaluation,"
        if not looks_finite(observations) and not self._may_repair:
            require_finite(what, observations, step)
        keywords: dict[str, Any] = {"deterministic": not self._sample}  # a subclass's `predict` need not take more
        if is_recurrent(type(model.policy)):
            keywords |= {"state": self._state, "episode_start": self._episode_starts}
        if self._masks is not None:
            keywords["action_masks"] = self._masks.read(observations, f"at step {step} of an evaluation")
        with naming_bad_observation(what, lambda: observations, lambda: step):
            actions, self._state = model.predict(observations, **keywords)
        if not all(map(looks_finite, by_part(model.action_space, actions))):
            require_finite(what, observations, step)
        return actions

    def note_step(self, infos: Any, dones: np.ndarray) -> None:
        self._episode_starts = dones
        if self._masks is not None:
            self._masks.note_step(infos, dones)


def _noise_period(model: WholeModel) -> int:
    return model.sde_sample_freq if model.sde_sample_freq > 0 else model.n_steps


log = logging.getLogger("ppo_lab")


def why_no_evaluation(model: WholeModel, eval_env: GymEnv | None, in_mid_run: bool) -> str | None:
    """The reason why there is no environment to evaluate this model in, or None."""
    assert model.env is not None
    env_config = env_config_of(model.env)
    if eval_env is None and env_config is None:
        return "another environment like the training one cannot be made; use make_env, or pass eval_env"
    if eval_env is None and in_mid_run and "remote" in (env_config or ()):
        return "remote environments are busy with training; pass eval_env"
    if names := getattr(model.env.unwrapped, "learning_wrappers", None):
        return f"what {' and '.join(names)} has learnt stays on the server; normalise on the client instead"
    return None


def other_task(model: WholeModel, eval_env: GymEnv, trained: Stack) -> str | None:
    """What the user's `eval_env` is, if it is not like the training one. Raises now if it could give no score."""
    assert model.env is not None
    env = model._wrap_env(eval_env)
    if env.unwrapped is model.env.unwrapped or not (stack := describe_stack(env, Fingerprints()))["bases"]:
        return None
    with replace(Learned.of(model.env), on_servers=()).frozen_in(env, is_same=False):
        if missing := missing_wrappers(trained, stack):
            log.warning("The policy learns under %s, which eval_env lacks.", missing)
    return task_text(stack) if task_text(stack) != task_text(trained) else None


def evaluate(
    model: WholeModel, trainer: Trainer, folder: RunFolder, episodes: int, eval_env: GymEnv | None, keep_best: bool
) -> dict[str, Any]:
    """Evaluate the model and log the result. With `keep_best`, save the model if it is the run's best so far."""
    assert model.env is not None
    seed, rng_state = seed_for(model.seed, episodes), RngState(model.device)
    source = env_like(model.env, episodes) if eval_env is None else nullcontext(model._wrap_env(eval_env))
    with folder.episodes.paused(), source as env:
        if eval_env is None and "request" not in folder.config["command"]:
            folder.record.require_same_physics(describe_stack(env, Fingerprints()))
        with Learned.of(model.env).frozen_in(env, eval_env is None, is_its_own=env.unwrapped is model.env.unwrapped):
            played = play(model, env, episodes, seed, trainer.divergence.may_repair_observations(model))
        result = summary(played, seed) | {"timesteps": int(model.num_timesteps)}
        if env.unwrapped is model.env.unwrapped:  # training's episodes were interrupted, so `learn` must reset them
            model._last_obs = None
    rng_state.restore()  # making an environment may have drawn random numbers
    if result["cut"]:
        log.warning("%d episodes of the evaluation were cut after %d steps.", result["cut"], MAX_STEPS)
    scalars = {"eval/mean_reward": result["return"], "eval/mean_ep_length": result["length"]}
    folder.events.add(scalars, result["timesteps"])
    if keep_best and result["return"] > folder.config.get("best", {}).get("return", -math.inf):
        folder.save_model(model, "best_")
        folder.update_config(best=result)
    return result


def final_evaluation(
    model: WholeModel, trainer: Trainer, folder: RunFolder, episodes: int, eval_env: GymEnv | None, keep_best: bool
) -> dict[str, Any]:
    """`evaluate` at the end of a run. If that cannot be done, the result says why, and the run still counts."""
    if (reason := why_no_evaluation(model, eval_env, False) if episodes else "eval_episodes is 0") is not None:
        return {"skipped": reason}
    try:
        result = evaluate(model, trainer, folder, episodes, eval_env, keep_best)
    except Exception as error:
        log.warning("The final evaluation failed: %s", describe(error))
        return {"skipped": f"it failed with {describe(error)}"}
    folder.events.add({"eval/final_return": result["return"]}, result["timesteps"])
    return result


def require_same_spaces(model: WholeModel, env: VecEnv) -> None:
    if (shape := model._wrap_env(env).observation_space.shape) != model.observation_space.shape:
        raise UsageError(f"The policy observes shape {model.observation_space.shape}, and this environment {shape}.")
    if env.action_space != model.action_space:
        raise UsageError(f"The policy acts in {model.action_space}, and this environment in {env.action_space}.")
