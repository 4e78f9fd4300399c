"""`TensorEnv`, the class that a user subclasses."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

State = Any


class TensorEnv(ABC):
    """A stateless environment over a batch. A state is a tensor, or a dict of tensors, with one row a replica.

    Methods return new tensors on `generator.device`, and draw their random numbers from `generator`. For action masks,
    also define `action_masks(state)`, which returns (n, choices) booleans.
    """

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    max_episode_steps: int | None = None

    @abstractmethod
    def initial_state(self, n: int, generator: torch.Generator) -> State:
        """Start states for all n replicas. It is called at every step, and only the replicas that reset use theirs."""

    @abstractmethod
    def observe(self, state: State) -> Any:
        """(n, ...) observations, or a dict of them."""

    @abstractmethod
    def transition(
        self, state: State, action: Any, generator: torch.Generator
    ) -> tuple[State, Tensor, Tensor] | tuple[State, Tensor, Tensor, dict[str, Tensor]]:
        """The next state, (n,) rewards, and (n,) booleans for termination. Time limits are applied elsewhere.

        Discrete actions are int64. Box actions are float32, within their bounds. A `Dict` or `Tuple` space gives a dict
        or a tuple of those. A fourth value may follow: the step's `info`, as a dict of (n, ...) tensors.
        """
