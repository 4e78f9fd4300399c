"""How the samples of a minibatch form sequences, and running an LSTM over them in plain torch."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from torch import Tensor, nn


class RolloutShape(NamedTuple):
    """What `Sequences` needs to know of a rollout, whose samples have the index `step * n_envs + env`."""

    steps: int
    """No sample that is trained on comes from a later step."""
    n_envs: int
    is_full: bool
    """Whether every environment has that many samples."""


class Sequences:
    """A minibatch of n samples in the order of time, environment by environment.

    A sequence ends with its episode, and where the next sample is not the next step of the same environment. Each
    starts from the LSTM's state at collection. Nothing here waits for the device, except for the padded form.
    """

    def __init__(self, indices: Tensor, episode_starts: Tensor, rollout: RolloutShape) -> None:
        self.indices, self.rollout = indices, rollout
        follows = indices == torch.cat([indices[:1], indices[:-1]]) + rollout.n_envs
        # A padded epoch may come round to the minibatch's first sample again. It then starts a sequence again.
        self.starts = ~follows | (episode_starts != 0) | (indices == indices[:1])
        """(n,) booleans: the samples that start a sequence."""

    @cached_property
    def firsts(self) -> Tensor:
        """The position of each sequence's first sample."""
        return self.starts.nonzero().flatten()

    def padded(self, samples: Tensor) -> Tensor:
        """From (n, ...) to (sequences * longest, ...), with zeros after each sequence's end, as in sb3-contrib."""
        places, size = self._places
        return samples.new_zeros((size, *samples.shape[1:])).index_copy(0, places, samples)

    def unpadded(self, padded: Tensor) -> Tensor:
        return padded.index_select(0, self._places[0])

    def sizes_of_pieces(self, most: int) -> list[int]:
        """Cut the minibatch between sequences, into pieces of at most `most` samples or of one longer sequence."""
        sizes = [0]
        for length in self.firsts.diff(append=self.firsts.new_tensor([len(self.starts)])).tolist():
            if sizes[-1] and sizes[-1] + length > most:
                sizes.append(0)
            sizes[-1] += length
        return sizes

    @cached_property
    def _places(self) -> tuple[Tensor, int]:
        sequence = self.starts.cumsum(0) - 1
        time = torch.arange(len(sequence), device=sequence.device) - self.firsts[sequence]
        longest = int(time.max()) + 1
        return sequence * longest + time, len(self.firsts) * longest


class LstmRunner:
    """Runs an LSTM by calling the module. The graph engines have subclasses, which are tested against this one.

    Inputs are (n, features). The states `h` and `c` are (n, layers, hidden), and have been reset at episodes' starts.
    """

    def step(self, lstm: nn.LSTM, inputs: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One step of n separate episodes. Returns the (n, hidden) outputs, and the next states."""
        outputs, (h, c) = lstm(inputs[None], (_by_layer(h), _by_layer(c)))
        return outputs[0], h.transpose(0, 1), c.transpose(0, 1)

    def unroll(self, lstm: nn.LSTM, inputs: Tensor, h: Tensor, c: Tensor, sequences: Sequences) -> Tensor:
        """The (n, hidden) outputs over a minibatch. Only the states of each sequence's first sample are read."""
        firsts = sequences.firsts
        by_time = sequences.padded(inputs).unflatten(0, (len(firsts), -1)).transpose(0, 1)
        outputs, _ = lstm(by_time, (_by_layer(h[firsts]), _by_layer(c[firsts])))
        return sequences.unpadded(outputs.transpose(0, 1).flatten(0, 1))


def state_shape(policy: Any) -> tuple[int, int, int]:
    """One environment's LSTM states: the actor's h and c and the critic's, each of shape (layers, hidden)."""
    return 4, policy.lstm_actor.num_layers, policy.lstm_actor.hidden_size


def to_rnn_states(states: Tensor) -> RNNStates:
    """From (n, *state_shape) to sb3-contrib's layout."""
    actor_h, actor_c, critic_h, critic_c = states.permute(1, 2, 0, 3).contiguous()
    return RNNStates((actor_h, actor_c), (critic_h, critic_c))


def from_rnn_states(states: RNNStates) -> Tensor:
    return torch.stack([*states[0], *states[1]]).permute(2, 0, 1, 3).contiguous()


def _by_layer(state: Tensor) -> Tensor:
    return state.transpose(0, 1).contiguous()
