"""Collects from ordinary environments, which step on the host and return NumPy arrays."""

from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from ppo_lab.engines.selector import EngineSelector
from ppo_lab.envs.partial import stepping_for
from ppo_lab.policy.spaces import SpaceTranslation
from ppo_lab.settings.rules import as_number
from ppo_lab.training.model import Model
from ppo_lab.training.rollout.buffer import Buffer, Truncations
from ppo_lab.training.rollout.callbacks import Lazy
from ppo_lab.training.rollout.finite import FiniteCheck, bad_number, first_bad, looks_finite, require_finite
from ppo_lab.training.rollout.host_inputs import HostInputs
from ppo_lab.training.rollout.state import CollectionState
from ppo_lab.utils.trees import Tree, leaves, to_numpy, tree_map


class HostCollector:
    """The `Collector` of one rollout on an SB3 `VecEnv`.

    The callback runs between `step` and `commit`. As in SB3, what it edits in `locals` is what gets stored.
    """

    def __init__(
        self,
        model: Model,
        env: VecEnv,
        buffer: Buffer,
        engines: EngineSelector,
        check: FiniteCheck,
        state: CollectionState,
        translation: SpaceTranslation,
    ) -> None:
        self._model = model
        self._buffer, self._engines, self._check = buffer, engines, check
        self._episodes, self._translation, self._details = state.episodes, translation, buffer.details
        self._step_envs = stepping_for(env, model.tail == "pause").step
        self._translates = translation.needed
        self._to_env = translation.to_env if translation.needed else None
        if isinstance(model.action_space, spaces.Box):
            self._to_env = partial(_within_bounds, model)
        self._given_to_callback: dict[str, Tensor] = {}
        self._observation_copy: Tree = None
        self._before_callback: Tree = None
        self._lazy_locals = {
            "obs_tensor": Lazy(self._observation_tensor),
            "values": Lazy(lambda: self._editable_tensor("values", self._outputs["values"][:, None])),
            "log_probs": Lazy(lambda: self._editable_tensor("log_probs", self._outputs["log_probs"])),
        }
        self._inputs = HostInputs(model, env, buffer, state) if buffer.input_fields else None
        self._first_timestep = model.num_timesteps
        check.step(model._last_obs, None, model.num_timesteps)

    def step(self, active: np.ndarray | None) -> int:
        model, buffer = self._model, self._buffer
        self._step, self._acted_on = buffer.pos, model._last_obs
        self._observations = self._translation.to_policy(self._acted_on) if self._translates else self._acted_on
        inputs = self._observations if self._inputs is None else self._inputs.store(self._observations)
        self._outputs = outputs = self._engines.act(inputs)
        # They are stored now, since an environment may overwrite its array when it steps.
        buffer.store_observations(self._observations, outputs.pop("observations", None))
        if self._check.tolerated is not None and not looks_finite(outputs):
            require_finite("observation", self._acted_on, model.num_timesteps)
        self._actions = actions = outputs["actions"]
        self._sent = actions if self._to_env is None else self._to_env(actions)
        try:
            self._outcome, self._stepped = self._step_envs(self._sent, active)
        except KeyboardInterrupt:  # only some environments may have stepped, so the next `learn` must reset them
            model._last_obs = None
            raise
        if self._inputs is not None:
            self._inputs.note_step(outputs, self._outcome, active)
        return buffer.n_envs if self._stepped is None else int(np.count_nonzero(self._stepped))

    def locals(self) -> dict[str, Any]:
        new_obs, rewards, dones, infos = self._outcome
        if self._engines.context.is_watched:
            self._before_callback = tree_map(np.array, self._acted_on)
        return {
            "n_steps": self._step,
            "actions": self._actions,
            "clipped_actions": self._sent,
            "new_obs": new_obs,
            "rewards": rewards,
            "dones": dones,
            "infos": infos,
            "idx": len(dones) - 1,
            "done": self._model._last_episode_starts[-1],
            **self._lazy_locals,
            **({} if self._inputs is None else self._inputs.locals()),
        }

    def commit(self) -> None:
        model, buffer, fields = self._model, self._buffer, self._outputs
        new_obs, rewards, dones, infos = self._outcome
        if self._check.normalizer is not None or not looks_finite(new_obs):
            self._check.step(new_obs, rewards, model.num_timesteps)
        model._update_info_buffer(infos, dones)
        if self._episodes is not None:
            self._episodes.observe(model.num_timesteps, rewards, dones, infos, self._stepped)
        if self._observation_copy is not None:  # the callback may have edited it
            buffer.store_observations(to_numpy(self._observation_copy), None)
            self._observation_copy = None
        before, self._before_callback = self._before_callback, None
        was_edited = before is not None and not all(map(_same_bytes, leaves(before), leaves(self._acted_on)))
        if was_edited or model._last_obs is not self._acted_on:  # by the callback, and SB3 would store the new ones
            buffer.store_observations(self._translation.to_policy(model._last_obs), None)
        # The policy's fields are in `fields` already. Those that come from the environments join them here.
        fields["actions"] = self._actions.reshape(buffer.n_envs, -1)
        fields["rewards"], fields["episode_starts"] = rewards, model._last_episode_starts
        while self._given_to_callback:
            name, tensor = self._given_to_callback.popitem()
            fields[name] = to_numpy(tensor).reshape(-1)
        buffer.store(fields)
        if any(np.asarray(dones).tolist()):  # for a few environments, this is quicker than NumPy
            self._note_episode_ends(dones, infos)
        if self._details.info_keys:
            self._details.store_infos(infos, self._step, buffer.max_steps, self._stepped, model.num_timesteps)
        if self._inputs is not None:
            self._inputs.commit()
        buffer.pos = self._step + 1
        model._last_obs, model._last_episode_starts = new_obs, dones
        if self._stepped is not None:  # an environment that took no step is still at the start of an episode
            buffer.valid[self._step] = self._stepped
            model._last_episode_starts = dones | ~self._stepped

    def dones(self) -> np.ndarray:
        return self._outcome[2]

    def last_inputs(self) -> Tree:
        observations = self._translation.to_policy(self._model._last_obs)
        return observations if self._inputs is None else self._inputs.for_critic(observations)

    def finish(self) -> None:
        """Check all rewards at once. Without a normaliser, a bad one has done no harm before the rollout ends."""
        buffer = self._buffer
        if not looks_finite(rewards := buffer.rewards[: buffer.pos]) and (found := first_bad(rewards, 2)):
            (step, env), value = found
            raise bad_number("reward", value, env, self._first_timestep + int(buffer.valid[: step + 1].sum()))

    def _note_episode_ends(self, dones: np.ndarray, infos: Any) -> None:
        model = self._model
        for env in np.flatnonzero(dones).tolist():
            final = infos[env].get("terminal_observation")
            if final is not None and self._details.is_for_variant:
                copy = tree_map(np.array, self._translation.to_policy(final))
                self._details.final_observations.append((self._step, env, copy))
            if final is not None and infos[env].get("TimeLimit.truncated", False):
                if not looks_finite(final) and (found := first_bad(final)):
                    self._check.bad_observation(bad_number("final observation", found[1], env, model.num_timesteps))
                tensors = tree_map(torch.clone, model.policy.obs_to_tensor(self._translation.to_policy(final))[0])
                inputs = tensors if self._inputs is None else self._inputs.for_final(tensors, env)
                self._buffer.truncations.append(Truncations(self._step, env, as_number(model.gamma), inputs))

    def _observation_tensor(self) -> Tree:
        stored, device = self._buffer.observations_between(self._step, self._step + 1), self._engines.networks.device
        self._observation_copy = tree_map(
            lambda new, old: new.to(device, copy=True).reshape(np.shape(old)), stored, self._observations
        )
        return self._observation_copy

    def _editable_tensor(self, name: str, array: np.ndarray) -> Tensor:
        """A tensor for the callback, as SB3 has it. `commit` stores it, in case the callback has edited it."""
        tensor = self._given_to_callback[name] = torch.tensor(array, device=self._engines.networks.device)
        return tensor


def _same_bytes(one: np.ndarray, other: Any) -> bool:
    return one.tobytes() == np.asarray(other).tobytes()


def _within_bounds(model: Model, actions: np.ndarray) -> np.ndarray:
    if model.policy.squash_output:
        return model.policy.unscale_action(actions)
    return np.minimum(np.maximum(actions, model.action_space.low), model.action_space.high)
