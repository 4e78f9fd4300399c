"""What a rollout stores for each step, and the flat form in which the update reads it.

The buffers and the engines go by the tables in `step_fields` and `input_fields`, so they need no change for a new
field. A collector must still write it, or it stays zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim
from torch import Tensor

from ppo_lab.errors import UsageError
from ppo_lab.policy.action_parts import choices_of
from ppo_lab.policy.building import is_recurrent
from ppo_lab.policy.hybrid import env_action_space
from ppo_lab.policy.sequences import RolloutShape, Sequences, state_shape
from ppo_lab.utils.trees import Inputs, Tree

# In a `FlatRollout`, the names of a variant's own fields start with this.
EXTRAS = "extras/"
# The field behind each name in `Batch`, apart from the observations.
FIELD_OF = {
    "actions": "actions",
    "advantage": "advantages",
    "returns": "returns",
    "old_values": "values",
    "old_log_prob": "log_probs",
}


class Field(NamedTuple):
    """One array of the rollout buffer, of shape (steps, n_envs, *shape)."""

    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    from_policy: bool = False
    """Whether `ActorCritic.act` returns it."""
    in_update: bool = True
    """Whether minibatches have it."""


def step_fields(action_space: spaces.Space[Any]) -> dict[str, Field]:
    """The buffer's fields by name, apart from "observations", whose layout follows the observations themselves."""
    return {
        "actions": Field((get_action_dim(action_space),), from_policy=True),
        "log_probs": Field(from_policy=True),
        "values": Field(from_policy=True),
        "rewards": Field(in_update=False),
        "episode_starts": Field(in_update=False),
        "valid": Field(dtype="bool", in_update=False),
        "advantages": Field(),
        "returns": Field(),
    }


def input_fields(policy: Any, masked: bool) -> dict[str, Field]:
    """The fields that this policy is given beside the observations, in `Inputs`."""
    fields = {"action_masks": Field((sum(choices_of(env_action_space(policy))),), "bool")} if masked else {}
    if is_recurrent(type(policy)):
        fields |= {"lstm_states": Field(state_shape(policy)), "episode_starts": Field()}
    return fields


@dataclass(frozen=True)
class FlatRollout:
    """A finished rollout as the update reads it. The buffer makes it, and an `UpdateStep` gathers minibatches from it.

    A sample is one step of one environment, and has the index `step * n_envs + env`.
    """

    fields: dict[str, Tree]
    """"observations", each field that is `in_update`, and any extras, as tensors of shape (samples, ...)."""
    indices: Any
    """The samples to train on: an array in SB3's order, environment by environment, or a tensor on the device."""
    capacity: int
    """The most samples that a rollout can have."""
    ragged: bool
    """Whether the number of samples to train on varies from one update to the next."""
    min_epoch_size: int = 0
    """Epochs are padded to this many samples, so that all ranks take the same number of gradient steps."""
    missing: frozenset[str] = frozenset()
    """The fields that a phase's own data lacks. They hold zeros, which no loss may read."""
    made_up: bool = False
    """Whether these are the samples of a trial, which have no extras."""
    shape: RolloutShape | None = None
    """It is set for a recurrent policy, whose minibatches keep the order of time."""

    def inputs(self, gather: Callable[[str], Tree]) -> Inputs:
        """What the networks are given, from a function that gathers a minibatch's samples of one field."""
        return Inputs(**{name: gather(name) for name in Inputs._fields if name in self.fields})

    def sequences(self, indices: Tensor, device: torch.device) -> Sequences | None:
        """How these samples form sequences, if the policy is recurrent."""
        if self.shape is None:
            return None
        episode_starts = self.fields["episode_starts"].index_select(0, indices)
        return Sequences(indices.to(device), episode_starts.to(device), self.shape)

    def require(self, field: str) -> None:
        if field in self.missing:
            name = next(name for name, each in FIELD_OF.items() if each == field)
            raise UsageError(f"The loss of a phase needs {name!r}, which is not in that phase's data.")

    def minibatches(self, batch_size: int) -> tuple[int, int]:
        """The size of a full minibatch, and of an epoch.

        A ragged rollout's epoch is padded to whole minibatches, so that a captured graph needs only one shape.
        """
        count = max(self.indices.shape[0], self.min_epoch_size)
        size = min(batch_size, self.capacity if self.ragged else count)
        return size, -(-count // size) * size if self.ragged else count

    def shuffled(self, total: int, epochs: int = 1) -> Any:
        """`total` sample indices for each epoch, in one row. On the host, the permutations are those that SB3 draws.

        For a recurrent policy the samples keep their order, and an epoch starts at a random one, as in sb3-contrib.
        """
        indices, count = self.indices, self.indices.shape[0]
        if not isinstance(indices, Tensor):
            draw = np.random.permutation if self.shape is None else _from_random_start
            return indices[np.concatenate([cycled(draw(count), total) for _ in range(epochs)])]
        shuffle = partial(torch.randperm if self.shape is None else _from_random_start_on, device=indices.device)
        orders = list(map(shuffle, [count] * epochs))
        orders = orders if total == count else [cycled(order, total) for order in orders]
        return indices.index_select(0, torch.cat(orders) if epochs > 1 else orders[0])


def _from_random_start(count: int) -> np.ndarray:
    return np.roll(np.arange(count), -np.random.randint(count))


def _from_random_start_on(count: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) + torch.randint(count, (), device=device)) % count


def cycled(indices: Any, total: int) -> Any:
    """The first `total` indices, starting over if there are too few."""
    return indices if total == indices.shape[0] else indices[np.arange(total) % len(indices)]
