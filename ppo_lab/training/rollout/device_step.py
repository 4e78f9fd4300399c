"""One step of a rollout on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from ppo_lab.envs.tensor.batched import Transition
from ppo_lab.envs.tensor.device_env import DeviceEnv
from ppo_lab.errors import UsageError
from ppo_lab.training.rollout.details import RolloutDetails
from ppo_lab.utils.trees import NEXT_STATES, Inputs, Tree, quick_view, select, take, tree_map


class DeviceRolloutStep:
    """Steps the tensor environments and stores the transition in a `TensorBuffer`'s storage.

    The engine calls `advance` with the policy's outputs, so that the policy and the step fit in one captured graph.
    For that, `advance` never waits for the device and never branches on a tensor. Everything that changes from step to
    step is in a tensor, the step's own number included.
    """

    def __init__(
        self,
        env: DeviceEnv,
        storage: Mapping[str, Any],
        action_space: spaces.Space[Any],
        first: Tree,
        squashed: bool,
        pauses: bool,
        details: RolloutDetails,
    ) -> None:
        """`storage` has the (max_steps, n_envs, ...) tensors of each field, and `first` are some observations."""
        self.env, self._storage, self._space, self._squashed = env, storage, action_space, squashed
        self.generator, self.settings = env.generator, env.settings
        self.users_code: Sequence[object] = [env.tensor_env] if env.runs_users_code else []
        self.time_limit: int | None = env.tensor_env.max_episode_steps
        self.active = torch.ones_like(storage["valid"][0]) if pauses else None
        """Under `tail="pause"`, the (n_envs,) mask of the environments that take the next step."""
        rewards = storage["rewards"]
        self.observations = tree_map(lambda leaf: torch.tensor(leaf, device=env.device), first)
        """What the policy acts on next."""
        self.episode_starts = torch.ones_like(rewards[0], dtype=torch.bool)
        self.lstm_states = torch.zeros_like(storage["lstm_states"][0]) if "lstm_states" in storage else None
        self.episode_returns = torch.zeros_like(rewards)
        self.episode_lengths = torch.zeros_like(rewards, dtype=torch.int32)
        """(max_steps, n_envs): the length of the episode that ended at each step, or 0."""
        self._index = torch.zeros(1, dtype=torch.int64, device=env.device)
        self._truncated = torch.zeros_like(rewards, dtype=torch.bool)
        # An environment is truncated at most once in `time_limit` steps. So its final observation can be kept in slot
        # step // time_limit, and far fewer slots than steps are needed.
        slots = -(-len(rewards) // self.time_limit) if self.time_limit else 0
        self.finals = tree_map(lambda leaf: leaf.new_zeros((slots, *leaf.shape)), self.observations)
        self._last_final = tree_map(torch.zeros_like, self.observations)
        self._last_infos = {key: torch.zeros_like(like) for key, like in env.example_info.items()}
        for key in details.info_keys:
            _require_key(key, env.example_info)
        self.infos = {key: rewards.new_zeros((len(rewards), *env.example_info[key].shape)) for key in details.info_keys}
        self.next_observations = None
        """The observation after each step and before any reset, if the variant may read those."""
        if details.is_for_variant:
            self.next_observations = tree_map(torch.zeros_like, storage["observations"])
        self._bounds = rewards.new_zeros((2, *action_space.shape)) if isinstance(action_space, spaces.Box) else None

    def fits(self, env: VecEnv, pauses: bool) -> bool:
        """Whether this object was made for these environments, as they are now."""
        same_limit = self.time_limit == self.env.tensor_env.max_episode_steps
        return self.env.is_view_of(env) and same_limit and pauses == (self.active is not None)

    def start(self, observations: Tree, episode_starts: Any, lstm_states: np.ndarray | None) -> None:
        """Begin a rollout from the model's last observations."""
        if self.lstm_states is not None:
            self.lstm_states.copy_(torch.as_tensor(lstm_states))
        tree_map(lambda slot, leaf: slot.copy_(torch.as_tensor(leaf)), self.observations, observations)
        self.episode_starts.copy_(torch.as_tensor(episode_starts))
        self._index.zero_()
        if self._bounds is not None and isinstance(self._space, spaces.Box):
            self._bounds.copy_(torch.as_tensor(np.stack([self._space.low, self._space.high])))
        if self.active is not None:
            self.active.fill_(True)
        self.env.load()

    def store_inputs(self) -> Tree:
        """Store any masks and LSTM states of the coming step. Returns what the policy acts on."""
        inputs = self.critic_inputs()
        if self.lstm_states is not None:
            self._put(self._storage["lstm_states"], self.lstm_states)
        if "action_masks" in self._storage:
            inputs = Inputs.of(inputs)._replace(action_masks=self.env.action_masks())
            self._put(self._storage["action_masks"], inputs.action_masks)
        return inputs

    def critic_inputs(self) -> Tree:
        if self.lstm_states is None:
            return self.observations
        return Inputs(self.observations, None, self.lstm_states, self.episode_starts.float())

    def inputs_after(self, steps: Tensor, envs: Tensor, final_observations: Tree) -> Tree:
        """What the critic is given for the final observations of the episodes that ended at these steps."""
        if self.lstm_states is None:
            return final_observations
        is_latest = steps + 1 == self._index
        stored = self._storage["lstm_states"][steps + ~is_latest, envs]
        states = select(is_latest, self.lstm_states[envs], stored)
        return Inputs(final_observations, None, states, states.new_zeros(len(steps)))

    def advance(self, outputs: Mapping[str, Tensor]) -> None:
        """Store what `ActorCritic.act` returned for those inputs, step the environments, and store the outcome."""
        storage, active = self._storage, self.active
        fields = {"observations": self.observations, **outputs, "episode_starts": self.episode_starts}
        if self.lstm_states is not None:
            states = fields.pop(NEXT_STATES)
            self.lstm_states.copy_(states if active is None else select(active, states, self.lstm_states))
        for name, values in (fields if active is None else fields | {"valid": active}).items():
            tree_map(self._put, storage[name], values)
        step = self.env.step(self.within_bounds(outputs["actions"]), active)
        self._put(storage["rewards"], step.rewards)
        self._put(self.episode_returns, step.episode_returns)
        self._put(self.episode_lengths, step.episode_lengths * step.dones)
        if self.next_observations is None:
            tree_map(Tensor.copy_, self._last_final, step.final_observations)
        else:
            tree_map(self._put, self.next_observations, step.final_observations)
        for key, stored in self.infos.items():
            _require_key(key, step.infos)
            self._put(stored, step.infos[key])
        for key in self._last_infos.keys() & step.infos.keys():
            self._last_infos[key].copy_(step.infos[key])
        if self.time_limit:
            self._put(self._truncated, step.truncated)
            slot = self._index // self.time_limit
            kept = tree_map(lambda finals: finals.index_select(0, slot)[0], self.finals)
            merged = select(step.truncated, step.final_observations, kept)
            tree_map(lambda finals, new: finals.index_copy_(0, slot, new[None]), self.finals, merged)
        following = step.observations if active is None else select(active, step.observations, self.observations)
        tree_map(Tensor.copy_, self.observations, following)
        self.episode_starts.copy_(step.dones if active is None else step.dones | ~active)
        self._index += 1

    def within_bounds(self, actions: Tensor) -> Tensor:
        """The actions that the environments get: for a Box, clipped to its bounds, or rescaled if they are squashed."""
        if self._bounds is None:
            return actions
        low, high = self._bounds
        return low + 0.5 * (actions + 1) * (high - low) if self._squashed else actions.clamp(low, high)

    def stored(self, steps: int) -> tuple[Tree, Tensor]:
        """The observations and the rewards of the first `steps` steps."""
        return take(self._storage["observations"], slice(steps)), self._storage["rewards"][:steps]

    def has_truncations(self, start: int, stop: int) -> bool:
        return bool(quick_view(self._truncated)[start:stop].any())

    def truncations(self, start: int, stop: int) -> tuple[Tensor, Tensor, Tree]:
        """The step, the environment and the final observation of each episode that the time limit cut in this range."""
        steps, envs = self._truncated[start:stop].nonzero(as_tuple=True)
        steps = steps + start
        return steps, envs, take(self.finals, (steps // (self.time_limit or 1), envs))

    def transition(self, step: int) -> Transition:
        """The outcome of the latest step, whose number is `step`."""
        lengths, returns, truncated = self.episode_lengths[step], self.episode_returns[step], self._truncated[step]
        rewards = self._storage["rewards"][step]
        final, infos = self._last_final, self._last_infos
        if self.next_observations is not None:
            final = tree_map(lambda stored, like: stored[step].view_as(like), self.next_observations, final)
        return Transition(self.observations, rewards, lengths > 0, truncated, final, returns, lengths, infos)

    def _put(self, stored: Tensor, values: Tensor) -> None:
        stored.index_copy_(0, self._index, values.to(stored.dtype).reshape(1, *stored.shape[1:]))


def _require_key(key: str, info: Mapping[str, Tensor]) -> None:
    if key not in info:
        raise UsageError(
            f"The info of the tensor environment lacks the key {key!r}. Its transition must return a dict with it, as "
            f"a fourth value. It has {', '.join(map(repr, info)) or 'no keys'}."
        )
