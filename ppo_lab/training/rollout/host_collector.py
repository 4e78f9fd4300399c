"""Collects from ordinary environments, which step on the host and return NumPy arrays."""

from collections.abc import Callable
from functools import partial
from inspect import isfunction, ismethod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from ppo_lab.engines.interface import ActingSeries
from ppo_lab.engines.selector import EngineSelector
from ppo_lab.envs.gaps import gaps_of
from ppo_lab.envs.partial import partial_step
from ppo_lab.envs.stepping import runs_only_libraries, step_function
from ppo_lab.errors import Disagreement
from ppo_lab.policy.spaces import SpaceTranslation
from ppo_lab.settings.rules import as_number
from ppo_lab.training.model import Model
from ppo_lab.training.rollout.buffer import Buffer, Truncations
from ppo_lab.training.rollout.callbacks import Lazy
from ppo_lab.training.rollout.finite import FiniteCheck, bad_number, first_bad, looks_finite, require_finite
from ppo_lab.training.rollout.host_inputs import HostInputs
from ppo_lab.training.rollout.state import CollectionState
from ppo_lab.training.rollout.turns import join_turns
from ppo_lab.users_code import is_patch
from ppo_lab.utils.trees import Tree, leaves, to_numpy, tree_map

# Noise is drawn ahead only for environments that draw none of their own. Looking at one costs what so many steps save.
_STEPS_FOR_A_LOOK = 16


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
        has_callback: bool,
    ) -> None:
        self._model = model
        self._buffer, self._engines, self._check = buffer, engines, check
        self._episodes, self._translation, self._details = state.episodes, translation, buffer.details
        self._env, self._gaps, context = env, gaps_of(env), engines.context
        self._turns: list[tuple[np.ndarray, np.ndarray]] = []  # in a turn-based game, each step's `Gaps`
        needs_every_info = (
            has_callback
            or context.is_watched
            or bool(self._details.info_keys)
            or "action_masks" in buffer.input_fields
            or (self._episodes is not None and self._episodes.adds_up_rewards)
            or _has_own_info_buffer(model)
        )
        is_eager = engines.names["act"] == "eager"
        self._step_envs = step_function(env, context.is_watched, not needs_every_info, compiles=not is_eager)
        self._can_run = not (is_eager or needs_every_info or self._gaps or buffer.input_fields or translation.needed)
        is_long = buffer.max_steps >= _STEPS_FOR_A_LOOK * env.num_envs
        self._draws_ahead = self._can_run and is_long and context.defers_values and runs_only_libraries(env)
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
        self._require_usable(outputs)
        self._actions = actions = outputs["actions"]
        self._sent = actions if self._to_env is None else self._to_env(actions)
        try:
            self._outcome = (
                self._step_envs(self._sent) if active is None else partial_step(self._env, self._sent, active)
            )
        except KeyboardInterrupt:  # only some environments may have stepped, so the next `learn` must reset them
            model._last_obs = None
            raise
        self._stepped = self._completed = active
        if (gaps := self._gaps) is not None:
            self._stepped, self._completed = gaps.stepped, gaps.completed
            self._turns += [(gaps.stepped, gaps.completed)] * gaps.has_turns
        if self._inputs is not None:
            self._inputs.note_step(outputs, self._outcome, active, self._stepped)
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
        if infos is not None:
            self._report(self._completed)
        elif not looks_finite(new_obs):
            self._check.step(new_obs, rewards, model.num_timesteps)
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
        if infos is not None:
            self._note_episode_ends(dones, infos)
        if self._details.info_keys:
            self._details.store_infos(infos, self._step, buffer.max_steps, self._completed, model.num_timesteps)
        if self._inputs is not None:
            self._inputs.commit()
        buffer.pos = self._step + 1
        model._last_obs, model._last_episode_starts = new_obs, np.array(dones)  # a `VecEnv` may rewrite its array
        if self._stepped is not None:  # an environment that took no step may still be at the start of an episode
            buffer.valid[self._step] = self._stepped
            model._last_episode_starts = dones | (fields["episode_starts"] & ~self._stepped)

    def run(self, steps: int, after_step: Callable[[], None]) -> None:
        """The engine keeps the policy's fields of each step, and they are stored together at the end."""
        model, buffer = self._model, self._buffer
        if not self._can_run or self._check.tolerated is not None:
            return
        if (series := self._engines.acting_series(model._last_obs, steps, self._draws_ahead)) is None:
            return
        first_timestep = model.num_timesteps
        try:
            self._run(series, after_step)
        except Disagreement as reason:
            self._engines.refuse("act", reason)
        except KeyboardInterrupt:
            model._last_obs = None
            raise
        finally:
            taken = (model.num_timesteps - first_timestep) // buffer.n_envs
            buffer.store_steps({name: rows[:taken] for name, rows in series.rows.items()}, taken)
            model._last_episode_starts = np.array(self.dones())
        self._check.step(model._last_obs, None, model.num_timesteps)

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

    def close(self) -> None:
        if self._turns:
            join_turns(self._buffer, *map(np.stack, zip(*self._turns, strict=True)))

    def _run(self, series: ActingSeries, after_step: Callable[[], None]) -> None:
        """The same as `step` and `commit`. Each line here counts, beside an environment as quick as CartPole."""
        model, buffer, inputs, is_stale = self._model, self._buffer, series.inputs, series.is_stale
        to_env = _clipping(model, buffer.n_envs) or self._to_env
        rewards, episode_starts = vars(buffer)["rewards"][buffer.pos :], buffer.episode_starts[buffer.pos :]
        observations, dones = model._last_obs, model._last_episode_starts
        for row, actions in enumerate(series.rows["actions"]):
            if observations.dtype != inputs.dtype or (is_stale is not None and is_stale()):
                return
            inputs[...] = observations
            try:
                is_suspect = series.run(row, row + 1) is not None
            except Exception as error:
                raise series.blame(error) from error
            if is_suspect:
                self._check.step(observations, None, model.num_timesteps)
                self._require_usable({name: rows[row] for name, rows in series.rows.items() if name != "observations"})
                series.require_numbers()
            if dones is not None:  # the field starts as zeros
                episode_starts[row], dones = dones, None
            self._outcome = self._step_envs(actions if to_env is None else to_env(actions))
            observations, reward, _, infos = self._outcome
            model.num_timesteps += buffer.n_envs
            if infos is not None:
                self._report(None)
            model._last_obs, rewards[row] = observations, reward
            if infos is not None:
                self._step, dones = buffer.pos + row, self._outcome[2]
                self._note_episode_ends(dones, infos)
                after_step()

    def _require_usable(self, outputs: Tree) -> None:
        """A bad observation is tolerated only if the policy has made finite outputs of it."""
        if self._check.tolerated is not None and not looks_finite(outputs):
            require_finite("observation", self._model._last_obs, self._model.num_timesteps)

    def _report(self, stepped: np.ndarray | None) -> None:
        """Check the latest step's outcome, and pass on the episodes in its infos."""
        model, (observations, rewards, dones, infos) = self._model, self._outcome
        if self._check.normalizer is not None or not looks_finite(observations):
            self._check.step(observations, rewards, model.num_timesteps)
        model._update_info_buffer(infos, dones)
        if self._episodes is not None:
            self._episodes.observe(model.num_timesteps, rewards, dones, infos, stepped)

    def _note_episode_ends(self, dones: np.ndarray, infos: Any) -> None:
        model = self._model
        for env in np.asarray(dones).nonzero()[0].tolist():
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


def _has_own_info_buffer(model: Model) -> bool:
    """Whether the user has replaced the method to which SB3 gives each step's infos."""
    method = model._update_info_buffer
    return not (ismethod(method) and isfunction(method.__func__)) or is_patch(method.__func__)


def _clipping(model: Model, n_envs: int) -> Callable[[np.ndarray], np.ndarray] | None:
    """A quicker `_within_bounds`, for as long as the bounds stay as they are. NumPy is slow to broadcast."""
    space = model.action_space
    if not isinstance(space, spaces.Box) or model.policy.squash_output:
        return None
    low, high = space.low[None].repeat(n_envs, 0), space.high[None].repeat(n_envs, 0)
    return lambda actions: np.minimum(np.maximum(actions, low), high)


def _within_bounds(model: Model, actions: np.ndarray) -> np.ndarray:
    if model.policy.squash_output:
        return model.policy.unscale_action(actions)
    return np.minimum(np.maximum(actions, model.action_space.low), model.action_space.high)
