"""All graphs of one model. They share a stream and cuBLAS's workspace, so they are destroyed together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from torch import Tensor
from torch.distributions import Distribution

from ppo_lab.core.errors import Unsuited, UsageError, describe
from ppo_lab.core.networks import Networks
from ppo_lab.engines.graphs.audit import Work
from ppo_lab.engines.graphs.backend import Backend, Function
from ppo_lab.engines.graphs.distributions import for_capture
from ppo_lab.engines.graphs.graph import Graph

Item = TypeVar("Item")

_NOISE = ("exploration_mat", "exploration_matrices")
# A callback that keeps changing a shape must not fill the device with graphs.
_MOST_ITEMS = 64


class Shelf:
    def __init__(self, networks: Networks, backend: Backend) -> None:
        self.networks = networks
        self.backend = backend
        self.items: dict[Hashable, Any] = {}
        self._noise: dict[str, Tensor] = {}
        self._noise_source: Tensor | None = None

    def get(self, key: Hashable, make: Callable[[], Item]) -> Item:
        if key not in self.items:
            self.items[key] = make()
        return self.items[key]

    def clear(self) -> None:
        self.backend.wait()
        self.items.clear()
        self.backend.release()

    def tidy(self) -> None:
        if len(self.items) > _MOST_ITEMS:
            self.clear()

    def modes(self) -> tuple[bool, ...]:
        """A graph freezes training and evaluation mode."""
        return tuple([module.training for module in self.networks.modules])

    def work(self, fn: Function, *owners: object) -> Work:
        return Work(fn, (self.networks.policy, *owners), self._setting)

    def capture(self, work: Work, pool: str) -> Graph:
        try:
            return Graph(work, self.backend, pool, tolerance=0.05 if self.networks.bf16 else 1e-3)
        except Unsuited:
            self.clear()  # the graph that failed takes the shared workspace with it
            raise
        except UsageError:
            raise
        except Exception as error:  # if the code is at fault, and not its tracing, the eager engine raises it again
            self.clear()
            raise Unsuited(f"tracing it failed with {describe(error)}") from error

    def follow_noise(self) -> None:
        """gSDE rebinds its matrices at every draw. Copy them to the ones that the graphs read."""
        dist = self.networks.policy.action_dist
        if not isinstance(dist, StateDependentNoiseDistribution) or dist.exploration_matrices is self._noise_source:
            return
        self._noise_source = dist.exploration_matrices
        for name in _NOISE:
            new = getattr(dist, name).detach()
            if name in self._noise and self._noise[name].shape == new.shape:
                self._noise[name].copy_(new)
            else:
                if name in self._noise:
                    self.clear()
                self._noise[name] = new.to(self.networks.device, copy=True)

    @contextmanager
    def _setting(self) -> Iterator[None]:
        policy, validates = self.networks.policy, Distribution._validate_args
        dist = policy.action_dist
        policy.action_dist = stand_in = for_capture(dist)
        vars(stand_in).update(self._noise)
        Distribution.set_default_validate_args(False)  # each check is a sync
        try:
            yield
        finally:
            Distribution.set_default_validate_args(validates)
            policy.action_dist = dist
