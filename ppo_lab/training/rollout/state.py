"""What collection keeps from one rollout to the next, and whom it tells of finished episodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


class Episodes(Protocol):
    """A log of episodes."""

    adds_up_rewards: bool
    """Whether it must see every step, and not only those at which an episode ends."""

    def observe(
        self,
        timesteps: int,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: Sequence[dict[str, Any]],
        stepped: np.ndarray | None,
    ) -> None:
        """Take one step's (n_envs,) outcome."""

    def write(self, timesteps: int, env: int, total: float, length: int) -> None:
        """Take a finished episode."""


@dataclass
class CollectionState:
    """The collectors read and write it, as they do the model's `_last_obs`."""

    lstm_states: np.ndarray | None = None
    """A recurrent policy's (n_envs, ...) states for `_last_obs`."""
    episodes: Episodes | None = None

    @contextmanager
    def logging_to(self, episodes: Episodes) -> Iterator[None]:
        self.episodes = episodes
        try:
            yield
        finally:
            self.episodes = None
