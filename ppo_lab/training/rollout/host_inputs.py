"""The action masks and the LSTM's states, while a rollout is collected from host environments."""

from typing import Any

import numpy as np
import torch
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.vec_env import VecEnv

from ppo_lab.envs.masks import MaskReader
from ppo_lab.policy.sequences import from_rnn_states, to_rnn_states
from ppo_lab.training.model import Model
from ppo_lab.training.rollout.buffer import Buffer
from ppo_lab.training.rollout.callbacks import Lazy
from ppo_lab.training.rollout.state import CollectionState
from ppo_lab.utils.trees import NEXT_STATES, Inputs, Tree


class HostInputs:
    """Adds masks and states to the observations. `HostCollector` has one only if the model uses either."""

    def __init__(self, model: Model, env: VecEnv, buffer: Buffer, state: CollectionState) -> None:
        self._model, self._state, self._buffer = model, state, buffer
        self._reader = MaskReader(env) if "action_masks" in buffer.input_fields else None
        self._is_recurrent = "lstm_states" in buffer.input_fields
        self._given_to_callback: RNNStates | None = None

    def store(self, observations: Tree) -> Inputs:
        """Store the masks and the states of the coming step. Returns what the policy acts on."""
        model, inputs = self._model, Inputs.of(self.for_critic(observations))
        if self._reader is not None:
            inputs = inputs._replace(action_masks=self._reader.read(model._last_obs, f"at step {model.num_timesteps}"))
        self._buffer.store({name: getattr(inputs, name) for name in self._buffer.input_fields})
        self._inputs = inputs
        return inputs

    def note_step(
        self, outputs: dict[str, Any], outcome: Any, active: np.ndarray | None, stepped: np.ndarray | None
    ) -> None:
        """Take the next states out of the policy's outputs. Where its action was not used, the old ones are kept.

        `active` is the mask of a partial step. `stepped` is that, or the one of the environment's `Gaps`.
        """
        if self._reader is not None:
            self._reader.note_step(outcome[3], outcome[2], active)
        if self._is_recurrent:
            self._next_states = outputs.pop(NEXT_STATES)
            if stepped is not None:
                self._next_states[~stepped] = self._inputs.lstm_states[~stepped]

    def locals(self) -> dict[str, Any]:
        """The variables that sb3-contrib's loops have beside SB3's."""
        found: dict[str, Any] = {} if self._reader is None else {"action_masks": self._inputs.action_masks}
        if self._is_recurrent:
            found["lstm_states"] = Lazy(self._states_for_callback)
            found["episode_starts"] = Lazy(lambda: self._on_device(self._inputs.episode_starts))
        return found

    def commit(self) -> None:
        if self._is_recurrent:
            self._state.lstm_states = self._next_states
            if self._given_to_callback is not None:  # it may have edited them
                self._state.lstm_states = from_rnn_states(self._given_to_callback).cpu().numpy()
                self._given_to_callback = None

    def for_critic(self, observations: Tree) -> Tree:
        """What the critic is given for the model's current observations."""
        if not self._is_recurrent:
            return observations
        episode_starts = np.asarray(self._model._last_episode_starts, dtype=np.float32)
        return Inputs(observations, None, self._state.lstm_states, episode_starts)

    def for_final(self, observation: Tree, env: int) -> Tree:
        """What the critic is given for the last observation of an episode that this step has ended."""
        if not self._is_recurrent:
            return observation
        states = self._on_device(self._next_states[env : env + 1])
        return Inputs(observation, None, states, states.new_zeros(1))

    def _states_for_callback(self) -> RNNStates:
        self._given_to_callback = to_rnn_states(self._on_device(self._next_states))
        return self._given_to_callback

    def _on_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=self._model.device)
