"""Collects from tensor environments and simulators, which step on the training device."""

import math
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lab.engines.selector import EngineSelector
from ppo_lab.envs.gaps import gaps_of
from ppo_lab.envs.tensor.batched import infos_of
from ppo_lab.errors import NanOutputs, UsageError
from ppo_lab.policy.action_parts import choices_of
from ppo_lab.policy.masking import MaskCheck
from ppo_lab.policy.sequences import from_rnn_states, to_rnn_states
from ppo_lab.policy.spaces import SpaceTranslation
from ppo_lab.settings.rules import as_number
from ppo_lab.training.model import Model
from ppo_lab.training.rollout.callbacks import Lazy
from ppo_lab.training.rollout.finite import FiniteCheck, bad_number, first_bad
from ppo_lab.training.rollout.state import CollectionState
from ppo_lab.training.rollout.tensor_buffer import TensorBuffer
from ppo_lab.utils.memory import upload
from ppo_lab.utils.snapshots import same_trees
from ppo_lab.utils.trees import Tree, leaves, quick_view, to_numpy, tree_map

# A rollout of 100,000 environments can end as many episodes. Evenly spaced ones are reported, up to this number.
_MAX_REPORTED_EPISODES = 1000
_STORED_LOCALS = {"actions", "rewards", "values", "log_probs", "action_masks"}


class DeviceCollector:
    """The `Collector` of one rollout on an `OnDeviceVecEnv`.

    The engine runs the policy and `DeviceRolloutStep` together, and the host only counts the steps. It waits for the
    device only when the rollout ends, a callback reads `locals`, or the stopping rule needs `dones`.
    """

    def __init__(
        self,
        model: Model,
        buffer: TensorBuffer,
        engines: EngineSelector,
        check: FiniteCheck,
        state: CollectionState,
        translation: SpaceTranslation,
    ) -> None:
        self._model, self._buffer, self._engines, self._check = model, buffer, engines, check
        self._state, self._to_env = state, translation.to_env
        self._has_gaps = model.env is not None and gaps_of(model.env) is not None
        self._device_step = buffer.device_step(model, model._last_obs)
        self._given_to_callback: dict[str, Any] = {}
        self._timesteps = [model.num_timesteps]  # before the first step, and after each
        # At a reset, VecNormalize turns one infinity into NaN for every replica. This checks its raw input too.
        check.step(model._last_obs, None, model.num_timesteps)
        self._device_step.start(model._last_obs, model._last_episode_starts, state.lstm_states)
        self._at_start = deepcopy(self._models_copies()) if engines.context.is_watched else None

    def step(self, active: np.ndarray | None) -> int:
        if active is not None and (mask := self._device_step.active) is not None:
            mask.copy_(upload(torch.from_numpy(active), mask.device))
        self._engines.rollout_step(self._device_step)
        self._device_step.finish()
        taken = self._buffer.n_envs if active is None else int(np.count_nonzero(active))
        self._timesteps.append(self._timesteps[-1] + taken)
        return taken

    def locals(self) -> dict[str, Any]:
        """Each entry is a copy that is made when it is read. `commit` stores those again, in case they were edited."""
        device_step, buffer, step = self._device_step, self._buffer, self._buffer.pos
        device_step.env.save()  # the callback may evaluate, and then needs the normaliser's current statistics

        def actions() -> Tensor:
            space: Any = buffer.action_space
            stored = torch.as_tensor(buffer.actions[step]).view(-1, *space.shape)
            return stored.to(torch.float32 if hasattr(space, "low") else torch.int64)

        def observations() -> Tree:
            stored = buffer.observations_between(step, step + 1)
            return tree_map(lambda old, new: old.view_as(new).clone(), stored, device_step.observations)

        computed: dict[str, Callable[[], Any]] = {
            "actions": lambda: to_numpy(actions()),
            "clipped_actions": lambda: self._to_env(to_numpy(device_step.within_bounds(actions()))),
            "new_obs": lambda: to_numpy(device_step.observations),
            "rewards": lambda: to_numpy(device_step.transition(step).rewards),
            "dones": lambda: to_numpy(device_step.transition(step).dones),
            "infos": lambda: infos_of(device_step.transition(step), 0.0),
            "obs_tensor": observations,
            "values": lambda: buffer.values[step, :, None].clone(),
            "log_probs": lambda: torch.as_tensor(buffer.log_probs[step]).clone(),
        }
        if "action_masks" in buffer.input_fields:
            computed["action_masks"] = lambda: to_numpy(buffer.action_masks[step])
        if (states := device_step.lstm_states) is not None:
            computed["lstm_states"] = lambda: to_rnn_states(states.clone())
            computed["episode_starts"] = lambda: torch.as_tensor(buffer.episode_starts[step]).clone()

        def hand_out(name: str) -> Any:
            return self._given_to_callback.setdefault(name, computed[name]())

        return {"n_steps": step} | {name: Lazy(partial(hand_out, name)) for name in computed}

    def commit(self) -> None:
        if self._given_to_callback and self._engines.context.is_watched:
            self._store_edits(self._given_to_callback)
        self._given_to_callback = {}
        self._buffer.commit_step(as_number(self._model.gamma))

    def run(self, steps: int, after_step: Callable[[], None]) -> None:
        """A critic whose values may not wait has to see each step's final observations before the next."""
        model, buffer, counts = self._model, self._buffer, self._timesteps
        may_wait = self._engines.context.defers_values or not self._device_step.time_limit
        if may_wait and self._device_step.is_whole_in_graph:
            for taken in self._engines.rollout_steps(self._device_step, steps):
                model.num_timesteps += taken * buffer.n_envs
                counts.extend(range(counts[-1] + buffer.n_envs, counts[-1] + taken * buffer.n_envs + 1, buffer.n_envs))
                buffer.pos += taken

    def dones(self) -> np.ndarray:
        return to_numpy(self._device_step.episode_starts)

    def last_inputs(self) -> Tree:
        return self._device_step.critic_inputs()

    def close(self) -> None:
        """The steps are in order."""

    def finish(self) -> None:
        """Bring the model and the wrappers up to date, check the rollout, and report the episodes that ended."""
        model, device_step = self._model, self._device_step
        was_edited = self._at_start is not None and not same_trees(self._at_start, self._models_copies())
        device_step.env.save()
        if self._has_gaps:
            self._count_valid_steps()
        model._last_obs, model._last_episode_starts = to_numpy(device_step.observations), self.dones()
        if device_step.lstm_states is not None:
            self._state.lstm_states = to_numpy(device_step.lstm_states)
        if was_edited:
            raise UsageError(
                "A tensor environment reads _last_obs and _last_episode_starts only when a rollout starts. In "
                'mid-rollout, edit locals["new_obs"] or locals["dones"].'
            )
        if "action_masks" in self._buffer.input_fields:
            self._require_a_choice()
        if not self._looks_finite():
            self._require_finite()
        self._report_episodes()

    def _count_valid_steps(self) -> None:
        """A simulator's steps that only reset an environment have been counted so far, to spare a wait at each."""
        counted, valid = self._timesteps, self._buffer.valid[: len(self._timesteps) - 1]
        self._timesteps = [counted[0], *(counted[0] + valid.sum(1).cumsum(0)).tolist()]
        self._model.num_timesteps -= counted[-1] - self._timesteps[-1]

    def _report_episodes(self) -> None:
        returns, lengths = (
            quick_view(x).reshape(-1) for x in (self._device_step.episode_returns, self._device_step.episode_lengths)
        )
        n_envs, episodes = self._buffer.n_envs, self._state.episodes
        taken = slice((len(self._timesteps) - 1) * n_envs)
        ended = ((lengths[taken] > 0) & (returns[taken] == returns[taken])).nonzero()  # NaN: its start was not seen
        ended = ended.flatten() if isinstance(ended, Tensor) else ended[0]
        if len(ended) > (most := _MAX_REPORTED_EPISODES):
            ended = ended[np.arange(most) * len(ended) // most]
        assert self._model.ep_info_buffer is not None
        for index, total, length in zip(ended.tolist(), returns[ended].tolist(), lengths[ended].tolist(), strict=True):
            self._model.ep_info_buffer.append({"r": total, "l": length})
            if episodes is not None:
                episodes.write(self._timesteps[index // n_envs + 1], index % n_envs, total, length)

    def _looks_finite(self) -> bool:
        """A quick test of all that `_require_finite` reads, with one wait for the device."""
        steps, device_step = len(self._timesteps) - 1, self._device_step
        observations, rewards = device_step.stored(steps)
        parts = [*leaves(observations), rewards, self._buffer.log_probs[:steps]]
        parts += [*leaves(device_step.observations), *leaves(device_step.finals)]
        floats = [each for each in parts if each.is_floating_point()]
        if rewards.is_cpu and all(each.dtype == torch.float32 for each in floats):
            return all(np.isfinite(each.numpy()).all() for each in floats)
        return bool(sum(each.sum() for each in floats).isfinite())  # type: ignore[union-attr]

    def _models_copies(self) -> dict[str, Any]:
        return {"observations": self._model._last_obs, "episode_starts": self._model._last_episode_starts}

    def _store_edits(self, given: dict[str, Any]) -> None:
        """Store those of the callback's locals that SB3's loop reads after the callback."""
        device_step, buffer, step = self._device_step, self._buffer, self._buffer.pos
        targets = {name: getattr(buffer, name)[step] for name in given.keys() & _STORED_LOCALS}
        targets |= {"new_obs": device_step.observations, "obs_tensor": buffer.observations_between(step, step + 1)}
        for name in given.keys() & targets.keys():
            tree_map(lambda to, new: to.copy_(torch.as_tensor(new).reshape(to.shape)), targets[name], given[name])
        if "dones" in given:  # an environment that took no step is still at the start of an episode
            device_step.episode_starts.copy_(torch.as_tensor(given["dones"]).to(buffer.valid) | ~buffer.valid[step])
        if "lstm_states" in given and device_step.lstm_states is not None:
            device_step.lstm_states.copy_(from_rnn_states(given["lstm_states"]))
        if "infos" in given:
            self._require_same_infos(given["infos"])

    def _require_same_infos(self, given: list[dict[str, Any]]) -> None:
        keys = ("TimeLimit.truncated", "terminal_observation", "episode", *self._buffer.details.info_keys)
        originals = infos_of(self._device_step.transition(self._buffer.pos), 0.0)
        for now, before in zip(given, originals, strict=True):
            for key in keys:
                new, old = now.get(key), before.get(key)
                if new is not old and (new is None or old is None or not same_trees(new, old)):
                    raise UsageError(f"A callback has edited info[{key!r}], which a tensor environment cannot follow.")

    def _require_a_choice(self) -> None:
        """Raise for the first mask that allowed nothing."""
        space, masks = self._model.action_space, self._buffer.action_masks[: len(self._timesteps) - 1]
        allowed = torch.stack([part.any(2).all(1) for part in masks.split(choices_of(space), 2)]).all(0)
        for step in (~allowed).nonzero()[:1].flatten().tolist():
            MaskCheck(space).require_a_choice(to_numpy(masks[step]), f"at step {self._timesteps[step]}")

    def _require_finite(self) -> None:
        """Nothing was checked while the steps ran. Report the earliest bad number, since it caused any later ones."""
        steps, device_step = len(self._timesteps) - 1, self._device_step
        observations, rewards = device_step.stored(steps)
        last = tree_map(lambda leaf: leaf[None], device_step.observations)
        # Each part comes with the number of steps that had been taken when its first entry arose.
        parts = [("observation", observations, 0), ("observation", last, steps), ("reward", rewards, 1)]
        found = [(first + bad[0][0], what, bad[0][1], bad[1]) for what, x, first in parts if (bad := first_bad(x, 2))]
        if device_step.time_limit and first_bad(device_step.finals):  # which also holds some of earlier rollouts
            cut_steps, cut_envs, finals = device_step.truncations(0, steps)
            if bad := first_bad(finals):
                found.append((int(cut_steps[bad[0][0]]) + 1, "final observation", int(cut_envs[bad[0][0]]), bad[1]))
        if (bad := first_bad(self._buffer.log_probs[:steps], 2)) and math.isnan(bad[1]):
            (step, env), _ = bad
            if all(taken > step for taken, *_ in found):  # no bad number from the environments came before
                raise NanOutputs(env)
        for taken, what, env, value in sorted(found, key=lambda each: each[:2]):
            error = bad_number(what, value, env, self._timesteps[taken])
            if what == "reward" or (what == "observation" and first_bad(self._buffer.log_probs[:steps])):
                raise error
            self._check.bad_observation(error)
