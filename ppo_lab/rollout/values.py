"""The values stage: the critic runs in chunks over all that was collected."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lab.core.devices import upload
from ppo_lab.core.engine import Team
from ppo_lab.core.networks import Networks
from ppo_lab.core.trees import Tree, length, take, tree_map
from ppo_lab.core.weights import WeightsCopy
from ppo_lab.rollout.buffer import Buffer

_PROBES = 32


class _Truncation(NamedTuple):
    row: int
    env: int
    gamma: float
    observation: Tree


class Valuer:
    """Fills in the values of one rollout, as late as it can.

    Values belong to the weights that acted. So if a callback edits the critic, the rows so far are valued with a
    copy from before the edit.
    """

    def __init__(self, team: Team, buffer: Buffer, guard: bool) -> None:
        self._team = team
        self._buffer = buffer
        self._valued = 0
        self._truncations: list[_Truncation] = []
        self.more_truncations: Callable[[], tuple[Any, Any, float, Tree] | None] = lambda: None
        """Hands over, as rows, environments, gamma and final observations, those that a collector has kept itself."""
        self._copy = _CriticCopy(team.networks) if guard and team.defers_values else None

    def acted(self, row: int, values: np.ndarray | None) -> None:
        """Take the values that came with acting. None if they are in the buffer already."""
        if self._valued < row:
            self.catch_up(row)
        if values is not None:
            self._buffer.store_values(row, values)
        self._valued = row + 1

    def truncated(self, row: int, env: int, gamma: float, final_observation: Tree) -> None:
        """Note an episode that a time limit cut: gamma V(final observation) will join that step's reward."""
        observation = self._team.networks.policy.obs_to_tensor(final_observation)[0]
        self._truncations.append(_Truncation(row, env, gamma, tree_map(torch.clone, observation)))
        if not self._team.defers_values or len(self._truncations) >= self._team.chunk_rows:
            self._bootstrap(self._team.values)

    def after_callback(self, rows: int, replaced: bool) -> None:
        if self._copy is not None and (replaced or self._copy.looks_edited()):
            self.catch_up(rows, replaced)

    def catch_up(self, rows: int, replaced: bool = False) -> None:
        """Value everything in the first `rows` rows that still waits."""
        critic = self._team.values
        if self._copy is not None and (replaced or self._copy.looks_edited()):
            critic = self._copy.values
            self._copy = _CriticCopy(self._team.networks) if self._team.defers_values else None
        if self._valued < rows:
            observations = self._buffer.observations_between(self._valued, rows)
            self._buffer.store_values(self._valued, self._in_chunks(critic, observations))
            self._valued = rows
        self._bootstrap(critic)

    def finish(self, last_observations: Tree) -> Tensor:
        """Complete the buffer's values, and return those of the observations that follow it."""
        self.catch_up(self._buffer.pos)
        if self._copy is not None and self._copy.differs():
            self._team.stop_deferring("a callback edits the critic in place while a rollout is collected")
        observations = tree_map(torch.as_tensor, last_observations)
        if not self._team.defers_values:
            return self._team.values(observations)
        return self._in_chunks(self._team.values, observations)

    def _bootstrap(self, critic: Callable[[Tree], Tensor]) -> None:
        if self._truncations:
            rows, envs, gammas, observations = zip(*self._truncations, strict=True)
            self._truncations = []
            joined = observations[0] if len(rows) == 1 else tree_map(lambda *parts: torch.cat(parts), *observations)
            values = self._in_chunks(critic, joined).cpu()
            self._buffer.add_rewards(rows, envs, torch.from_numpy(np.array(gammas, dtype=np.float32)) * values)
        if (kept := self.more_truncations()) is not None:
            self._buffer.add_rewards(kept[0], kept[1], float(kept[2]) * self._in_chunks(critic, kept[3]))

    def _in_chunks(self, critic: Callable[[Tree], Tensor], observations: Tree) -> Tensor:
        size = self._team.chunk_rows
        starts = range(0, length(observations), size)
        return torch.cat([critic(take(observations, slice(start, start + size))) for start in starts])


class _CriticCopy:
    def __init__(self, networks: Networks) -> None:
        self._networks = networks
        self._saved = WeightsCopy(networks.critic())
        self._live = list(self._saved.of)
        # An edit through `.data` leaves no version behind. On a CPU, a few numbers of each tensor show it cheaply.
        on_host = [tensor.detach().reshape(-1) for tensor in self._live if tensor.device.type == "cpu"]
        self._probes = [flat[:: len(flat) // _PROBES + 1] for flat in on_host]
        self._marks = self._mark()

    def looks_edited(self) -> bool:
        return self._mark() != self._marks

    def differs(self) -> bool:
        return not all(
            torch.allclose(live, saved, rtol=0, atol=0, equal_nan=True) for live, saved in self._saved.of.items()
        )

    def values(self, observations: Tree) -> Tensor:
        networks = self._networks
        observations = tree_map(lambda leaf: upload(leaf, networks.device), observations)
        with self._saved.standing_in():
            return networks.values(observations)

    def _mark(self) -> list[Any]:
        probed = torch.cat(self._probes).numpy().tobytes() if self._probes else b""
        return [probed, *[tensor._version for tensor in self._live]]
