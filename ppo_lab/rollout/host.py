"""Collecting from environments that speak NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from ppo_lab.core.engine import Team
from ppo_lab.core.settings import as_number
from ppo_lab.core.spaces import Translation
from ppo_lab.core.trees import to_numpy, tree_map
from ppo_lab.rollout.buffer import Buffer
from ppo_lab.rollout.finite import FiniteCheck, bad_number, first_bad, looks_finite, require_finite
from ppo_lab.rollout.learner import Learner
from ppo_lab.rollout.locals import Later
from ppo_lab.rollout.values import Valuer


class Outside(NamedTuple):
    """The collector's ties to the environments."""

    env: VecEnv
    step: Callable[[np.ndarray, np.ndarray | None], tuple[Any, np.ndarray | None]]
    """From actions and a mask of active environments, to a step's outcome and a mask of those that really stepped."""
    translation: Translation
    observer: Callable[..., None] | None
    """Is shown each step's rewards, dones, infos and mask."""
    check: FiniteCheck


class HostCollector:
    """One row is `step`, then the callback, then `commit`: as in SB3, edits made in between are stored."""

    def __init__(self, learner: Learner, outside: Outside, buffer: Buffer, team: Team, valuer: Valuer) -> None:
        self._learner = learner
        self._env, self._step_envs, self._translation, self._observer, self._check = outside
        self._buffer = buffer
        self._team = team
        self._valuer = valuer
        self._bounded = isinstance(learner.action_space, spaces.Box)
        self._lent: dict[str, Tensor] = {}
        self._later = {
            "obs_tensor": Later(self._observation_tensor),
            "values": Later(self._values_tensor),
            "log_probs": Later(lambda: self._lend("log_probs", self._acted.log_probs)),
        }
        self._first_step = learner.num_timesteps
        self._check.step(learner._last_obs, None, learner.num_timesteps)

    def step(self, active: np.ndarray | None) -> int:
        """Act and step the environments. Returns the number of steps taken."""
        self._row = self._buffer.pos
        self._shown = self._learner._last_obs
        self._observations = self._translation.to_policy(self._shown)
        self._acted = acted = self._team.act(self._observations)
        if self._check.passed is not None and not looks_finite((acted.actions, acted.log_probs)):
            require_finite("observation", self._shown, self._learner.num_timesteps)
        self._buffer.store_observations(self._observations, acted.uploaded)
        if acted.values is not None:
            self._valuer.acted(self._row, acted.values)
        self._sent = self._within_bounds(acted.actions) if self._bounded else self._translation.to_env(acted.actions)
        try:
            self._outcome, self._stepped = self._step_envs(self._sent, active)
        except KeyboardInterrupt:  # some environments may have stepped, so the next `learn` resets them
            self._learner._last_obs = None
            raise
        return self._env.num_envs if self._stepped is None else int(np.count_nonzero(self._stepped))

    def locals(self) -> dict[str, Any]:
        new_obs, rewards, dones, infos = self._outcome
        return {
            "n_steps": self._row,
            "actions": self._acted.actions,
            "clipped_actions": self._sent,
            "new_obs": new_obs,
            "rewards": rewards,
            "dones": dones,
            "infos": infos,
            "idx": len(dones) - 1,
            "done": self._learner._last_episode_starts[-1],
            **self._later,
        }

    def commit(self) -> None:
        """Store the row."""
        learner, buffer, row = self._learner, self._buffer, self._row
        new_obs, rewards, dones, infos = self._outcome
        if self._check.normalizer is not None or not looks_finite(new_obs):
            self._check.step(new_obs, rewards, learner.num_timesteps)
        learner._update_info_buffer(infos, dones)
        if self._observer is not None:
            self._observer(rewards, dones, infos, self._stepped)
        if learner._last_obs is not self._shown:  # a callback has replaced them, and SB3 would store the new ones
            self._valuer.catch_up(row + 1)
            buffer.store_observations(self.last_observations(), None)
        buffer.store_outcome(self._acted.actions, self._acted.log_probs, rewards, learner._last_episode_starts)
        while self._lent:
            name, tensor = self._lent.popitem()
            getattr(buffer, name)[row] = to_numpy(tensor).reshape(-1)
        if np.count_nonzero(dones):
            for env in np.flatnonzero(dones).tolist():
                final = infos[env].get("terminal_observation")
                if final is not None and infos[env].get("TimeLimit.truncated", False):
                    if not looks_finite(final) and (found := first_bad(final)):
                        self._check.bad_observation(
                            bad_number("final observation", found[1], env, learner.num_timesteps)
                        )
                    self._valuer.truncated(row, env, as_number(learner.gamma), self._translation.to_policy(final))
        buffer.pos = row + 1
        learner._last_obs, learner._last_episode_starts = new_obs, dones
        if self._stepped is not None:  # an environment that took no step still stands at the start of an episode
            buffer.valid[row] = self._stepped
            learner._last_episode_starts = dones | ~self._stepped

    def dones(self) -> np.ndarray:
        return self._outcome[2]

    def last_observations(self) -> Any:
        return self._translation.to_policy(self._learner._last_obs)

    def finish(self) -> None:
        """A reward reaches nothing before the rollout ends, unless a normaliser, so one look serves for them all."""
        buffer = self._buffer
        if not looks_finite(rewards := buffer.rewards[: buffer.pos]) and (found := first_bad(rewards, 2)):
            (row, env), value = found
            raise bad_number("reward", value, env, self._first_step + int(buffer.valid[: row + 1].sum()))

    def _within_bounds(self, actions: np.ndarray) -> np.ndarray:
        policy, space = self._learner.policy, self._learner.action_space
        if policy.squash_output:
            return policy.unscale_action(actions)
        return np.minimum(np.maximum(actions, space.low), space.high)

    def _observation_tensor(self) -> Any:
        stored = self._buffer.observations_between(self._row, self._row + 1)
        device = self._team.networks.device
        return tree_map(lambda row, seen: row.to(device, copy=True).reshape(np.shape(seen)), stored, self._observations)

    def _values_tensor(self) -> Tensor:
        self._valuer.catch_up(self._row + 1)
        return self._lend("values", self._buffer.values[self._row, :, None])

    def _lend(self, name: str, array: np.ndarray) -> Tensor:
        tensor = self._lent[name] = torch.tensor(array, device=self._team.networks.device)
        return tensor
