"""One step of a rollout on the device, in tensor environments or in a simulator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from ppo_lab.envs.tensor.batched import Transition
from ppo_lab.envs.tensor.check import action_dtype
from ppo_lab.envs.tensor.classic import BUILT_IN
from ppo_lab.envs.tensor.device_env import DeviceEnv
from ppo_lab.errors import UsageError
from ppo_lab.training.rollout.details import RolloutDetails
from ppo_lab.utils.trees import NEXT_STATES, Inputs, Tree, quick_view, select, take, tree_map


class DeviceRolloutStep(ABC):
    """Steps the environments and stores the transition in a `TensorBuffer`'s storage.

    The engine calls `advance` with the policy's outputs, so that both fit in one captured graph. For that, `advance`
    never waits for the device and never branches on a tensor. Everything that changes from step to step is in a tensor,
    the step's own number included.
    """

    generators: Sequence[torch.Generator] = ()
    users_code: Sequence[object] = ()
    is_whole_in_graph: bool
    """Whether `finish` has nothing to do, so that replays can follow each other."""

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
        self.time_limit = self._time_limit()
        """The fewest steps between two truncations of an environment, or None if there are none."""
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
        self.truncated = torch.zeros_like(rewards, dtype=torch.bool)
        self.next_observations = None
        """The observation after each step and before any reset, if the variant may read those or `finals` is them."""
        if details.is_for_variant or self.time_limit == 1:
            self.next_observations = tree_map(torch.zeros_like, storage["observations"])
        # An environment is truncated at most once in `time_limit` steps. So its final observation can be kept in slot
        # step // time_limit, and far fewer slots than steps are needed.
        slots = -(-len(rewards) // self.time_limit) if self.time_limit else 0
        if self.time_limit == 1:
            self.finals = tree_map(
                lambda all_, one: all_.view(-1, *one.shape), self.next_observations, self.observations
            )
        else:
            self.finals = tree_map(lambda leaf: leaf.new_zeros((slots, *leaf.shape)), self.observations)
        self._last_final = tree_map(torch.zeros_like, self.observations)
        self._last_infos: dict[str, Tensor] = {}
        self._info_keys, self.infos = details.info_keys, dict[str, Tensor]()
        self._bounds = rewards.new_zeros((2, *action_space.shape)) if isinstance(action_space, spaces.Box) else None
        self._prepare()

    @abstractmethod
    def advance(self, outputs: Mapping[str, Tensor]) -> None:
        """Take what `ActorCritic.act` returned for the inputs of `store_inputs`."""

    @abstractmethod
    def finish(self) -> None:
        """Do the rest of the step, which no graph can."""

    @abstractmethod
    def settings(self) -> Any:
        """The Python values that a captured step would freeze."""

    @abstractmethod
    def _time_limit(self) -> int | None: ...

    @abstractmethod
    def _prepare(self) -> None:
        """The rest of the constructor."""

    @abstractmethod
    def _action_masks(self) -> Tensor: ...

    def fits(self, env: VecEnv, pauses: bool) -> bool:
        """Whether this object was made for these environments, as they are now."""
        same_limit = self.time_limit == self._time_limit()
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
            inputs = Inputs.of(inputs)._replace(action_masks=self._action_masks())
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

    def within_bounds(self, actions: Tensor) -> Tensor:
        """The actions that the environments get: for a Box, clipped to its bounds, or rescaled if they are squashed."""
        if self._bounds is None:
            return actions
        low, high = self._bounds
        return low + 0.5 * (actions + 1) * (high - low) if self._squashed else actions.clamp(low, high)

    def stored(self, steps: int) -> tuple[Tree, Tensor]:
        """The observations and the rewards of the first `steps` steps."""
        return take(self._storage["observations"], slice(steps)), self._storage["rewards"][:steps]

    def latest_finals(self, step: int) -> Tree:
        """Copies of the latest step's final observations, of all environments. Only those that it cut count."""
        return tree_map(lambda finals: finals[step // (self.time_limit or 1)].clone(), self.finals)

    def has_truncations(self, start: int, stop: int) -> bool:
        return bool(quick_view(self.truncated)[start:stop].any())

    def truncations(self, start: int, stop: int) -> tuple[Tensor, Tensor, Tree]:
        """The step, the environment and the final observation of each episode that the time limit cut in this range."""
        steps, envs = self.truncated[start:stop].nonzero(as_tuple=True)
        steps = steps + start
        return steps, envs, take(self.finals, (steps // (self.time_limit or 1), envs))

    def transition(self, step: int) -> Transition:
        """The outcome of the latest step, whose number is `step`."""
        lengths, returns, truncated = self.episode_lengths[step], self.episode_returns[step], self.truncated[step]
        rewards = self._storage["rewards"][step]
        final, infos = self._last_final, self._last_infos
        if self.next_observations is not None:
            final = tree_map(lambda stored, like: stored[step].view_as(like), self.next_observations, final)
        return Transition(self.observations, rewards, lengths > 0, truncated, final, returns, lengths, infos)

    def _store_outputs(self, outputs: Mapping[str, Tensor]) -> None:
        storage, active = self._storage, self.active
        fields = {"observations": self.observations, **outputs, "episode_starts": self.episode_starts}
        if self.lstm_states is not None:
            states = fields.pop(NEXT_STATES)
            self.lstm_states.copy_(states if active is None else select(active, states, self.lstm_states))
        for name, values in (fields if active is None else fields | {"valid": active}).items():
            tree_map(self._put, storage[name], values)

    def _store_outcome(self, step: Transition) -> None:
        storage, active = self._storage, self.active
        self._put(storage["rewards"], step.rewards)
        self._put(self.episode_returns, step.episode_returns)
        self._put(self.episode_lengths, step.episode_lengths * step.dones)
        if self.next_observations is None:
            tree_map(Tensor.copy_, self._last_final, step.final_observations)
        else:
            tree_map(self._put, self.next_observations, step.final_observations)
        self._make_room_for(step.infos)
        for key, stored in self.infos.items():
            self._put(stored, step.infos[key])
        if self.time_limit:
            self._put(self.truncated, step.truncated)
        if self.time_limit and self.time_limit > 1:
            slot = self._index // self.time_limit
            kept = tree_map(lambda finals: finals.index_select(0, slot)[0], self.finals)
            merged = select(step.truncated, step.final_observations, kept)
            tree_map(lambda finals, new: finals.index_copy_(0, slot, new[None]), self.finals, merged)
        following = step.observations if active is None else select(active, step.observations, self.observations)
        tree_map(Tensor.copy_, self.observations, following)
        if step.stepped is not None:
            self._put(storage["valid"], step.stepped)
            active = step.stepped
        self.episode_starts.copy_(step.dones if active is None else step.dones | ~active)
        self._index += 1

    def _make_room_for(self, infos: Mapping[str, Tensor]) -> None:
        """For the entries of the infos that the variant reads."""
        for key in self._info_keys:
            if key not in infos:
                raise UsageError(
                    f"The info lacks the key {key!r}, as a tensor with a row for each environment. A TensorEnv's "
                    f"transition returns it as a fourth value. It has {', '.join(map(repr, infos)) or 'no keys'}."
                )
            if key not in self.infos:
                self.infos[key] = self.episode_returns.new_zeros((len(self.episode_returns), *infos[key].shape))

    def _put(self, stored: Tensor, values: Tensor) -> None:
        stored.index_copy_(0, self._index, values.to(stored.dtype).reshape(1, *stored.shape[1:]))


class TensorEnvStep(DeviceRolloutStep):
    """The step of a `TensorEnv`, which is part of the graph."""

    is_whole_in_graph = True

    def advance(self, outputs: Mapping[str, Tensor]) -> None:
        self._store_outputs(outputs)
        step = self.env.step(self.within_bounds(outputs["actions"]), self.active)
        for key in self._last_infos.keys() & step.infos.keys():
            self._last_infos[key].copy_(step.infos[key])
        self._store_outcome(step)

    def finish(self) -> None:
        """Nothing is left."""

    def settings(self) -> Any:
        plain = [
            each for each in vars(self.env.batched.env).values() if isinstance(each, (int, float, str, type(None)))
        ]
        return *plain, *self.env.normalizer_settings()

    def _time_limit(self) -> int | None:
        return self.env.batched.env.max_episode_steps

    def _prepare(self) -> None:
        batched = self.env.batched
        self.generators = [batched.generator]
        self.users_code = [] if type(batched.env) in BUILT_IN.values() else [batched.env]
        self._last_infos = tree_map(torch.zeros_like, batched.example_info)
        self._make_room_for(batched.example_info)

    def _action_masks(self) -> Tensor:
        return self.env.batched.action_masks()


class SimulatorStep(DeviceRolloutStep):
    """The graph ends at the actions. The simulator steps between two replays, in `finish`."""

    is_whole_in_graph = False

    def start(self, observations: Tree, episode_starts: Any, lstm_states: np.ndarray | None) -> None:
        super().start(observations, episode_starts, lstm_states)
        self._read_masks()

    def advance(self, outputs: Mapping[str, Tensor]) -> None:
        self._store_outputs(outputs)
        self._actions.copy_(self.within_bounds(outputs["actions"]).view_as(self._actions))

    @torch.no_grad()
    def finish(self) -> None:
        step = self.env.step(self._actions.clone(), None)  # the simulator may keep its actions
        self._last_infos = step.infos
        self._store_outcome(step)
        self._read_masks()

    def settings(self) -> Any:
        return ()

    def inputs_after(self, steps: Tensor, envs: Tensor, final_observations: Tree) -> Tree:
        """Observations from before the step go with the LSTM's states from before it."""
        if self.lstm_states is None or self.env.batched.shows_final_observations:
            return super().inputs_after(steps, envs, final_observations)
        states, starts = (self._storage[name][steps, envs] for name in ("lstm_states", "episode_starts"))
        return Inputs(final_observations, None, states, starts)

    def _time_limit(self) -> int:
        return 1  # it may cut an episode at any step

    def _prepare(self) -> None:
        shape = (len(self.episode_starts), *(self._space.shape or ()))
        self._actions = torch.zeros(shape, dtype=action_dtype(self._space), device=self.env.device)
        self._masks = torch.ones_like(self._storage["action_masks"][0]) if "action_masks" in self._storage else None

    def _action_masks(self) -> Tensor:
        assert self._masks is not None
        return self._masks

    def _read_masks(self) -> None:
        if self._masks is not None:
            self._masks.copy_(self.env.batched.action_masks())
