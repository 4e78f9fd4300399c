"""Batched values: the critic runs once over a whole rollout, in large chunks, instead of at every step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppo_lab.engines.selector import EngineSelector
from ppo_lab.policy.actor_critic import ActorCritic
from ppo_lab.utils.memory import upload
from ppo_lab.utils.snapshots import WeightsCopy
from ppo_lab.utils.trees import Tree, length, take, tree_map

Critic = Callable[[Tree], Tensor]
"""From (n, ...) observations to (n,) values."""

_PROBES = 32


class DeferredCritic:
    """The critic of one rollout. The buffer calls it for the values that were not computed while acting.

    A step's value must come from the weights that the critic had at that step. If a callback runs between the steps,
    it might edit them, so a copy is kept, and the steps before an edit get their values from that copy.
    """

    def __init__(self, engines: EngineSelector, has_callback: bool) -> None:
        self._engines = engines
        self._copy = _CriticCopy(engines.networks) if has_callback and engines.context.defers_values else None

    @property
    def max_pending(self) -> int:
        """How many final observations may wait for their values."""
        return self._engines.context.chunk_size if self._engines.context.defers_values else 1

    def current(self, observations: Tree) -> Tensor:
        """Values from the weights as they are now."""
        return self._in_chunks(self._engines.values, observations)

    def is_stale(self, policy_changed: bool) -> bool:
        """Whether the steps that still lack values were taken with other weights. This is cheap, and can miss edits."""
        return self._copy is not None and (policy_changed or self._copy.looks_edited())

    def as_at_collection(self, policy_changed: bool) -> Critic:
        """The critic for all steps that still lack values. From here on, the current weights count as the critic's."""
        if self._copy is None or not self.is_stale(policy_changed):
            return self.current
        old, engines = self._copy, self._engines
        self._copy = _CriticCopy(engines.networks) if engines.context.defers_values else None
        return partial(self._in_chunks, old.values)

    def missed_an_edit(self) -> bool:
        """Compare every weight with the copy, to find an edit that `is_stale` did not see."""
        return self._copy is not None and self._copy.weights.differs()

    def _in_chunks(self, critic: Critic, observations: Tree) -> Tensor:
        return in_chunks(critic, observations, self._engines.context.chunk_size)


def in_chunks(network: Callable[[Tree], Tensor], observations: Tree, size: int) -> Tensor:
    starts = range(0, length(observations), size)
    return torch.cat([network(take(observations, slice(start, start + size))) for start in starts])


class _CriticCopy:
    """A copy of the critic's weights, with a quick test of whether the originals have been edited since."""

    def __init__(self, networks: ActorCritic) -> None:
        self._networks = networks
        self.weights = WeightsCopy(networks.critic())
        # An edit through `.data` does not raise a tensor's version. On a CPU, a few of its entries show one cheaply.
        on_host = [tensor.detach().reshape(-1) for tensor in self.weights.live if tensor.device.type == "cpu"]
        self._probes = [flat[:: len(flat) // _PROBES + 1] for flat in on_host]
        self._at_copy = self._probe()

    def looks_edited(self) -> bool:
        return self._probe() != self._at_copy

    def values(self, observations: Tree) -> Tensor:
        observations = tree_map(lambda leaf: upload(leaf, self._networks.device), observations)
        with self.weights.swapped_in():
            return self._networks.values(observations)

    def _probe(self) -> list[Any]:
        entries = torch.cat(self._probes).numpy().tobytes() if self._probes else b""
        return [entries, *[tensor._version for tensor in self.weights.live]]
