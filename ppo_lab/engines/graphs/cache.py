"""The captured graphs of one model."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from torch import Tensor
from torch.distributions import Distribution

from ppo_lab.engines.graphs.backend import Backend, Capturable, Function
from ppo_lab.engines.graphs.distributions import for_capture
from ppo_lab.engines.graphs.graph import Graph
from ppo_lab.errors import UnsupportedError, UsageError, describe
from ppo_lab.policy.actor_critic import ActorCritic

Item = TypeVar("Item")

_NOISE = ("exploration_mat", "exploration_matrices")
# A callback that keeps changing a shape must not fill the device with graphs.
_MAX_ITEMS = 64


class GraphCache:
    """Holds a `GraphEngine`'s captured functions by key, and captures new ones.

    All its graphs share a stream and cuBLAS's workspace, so they can only be dropped together.
    """

    def __init__(self, networks: ActorCritic, backend: Backend) -> None:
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

    def evict_if_full(self) -> None:
        if len(self.items) > _MAX_ITEMS:
            self.clear()

    def modes(self) -> tuple[bool, ...]:
        """Which modules are in training mode. A graph freezes that, so it is part of every key."""
        return tuple([module.training for module in self.networks.modules])

    def capturable(self, fn: Function, *owners: object, samples: Sequence[Tensor] = ()) -> Capturable:
        """Prepare a function for capture. It may run the code of the policy, and of these other owners."""
        return Capturable(fn, (*self.networks.code_owners, *owners), self._context, samples=samples)

    def capture(self, capturable: Capturable, pool: str) -> Graph:
        try:
            return Graph(capturable, self.backend, pool, tolerance=0.05 if self.networks.bf16 else 1e-3)
        except UnsupportedError:
            self.clear()  # destroying the failed graph frees the workspace that the others use
            raise
        except UsageError:
            raise
        except Exception as error:  # if the code is at fault, and not its tracing, the eager engine raises it again
            self.clear()
            raise UnsupportedError(f"tracing it failed with {describe(error)}") from error

    def follow_noise(self) -> None:
        """gSDE makes new noise matrices at every draw. Copy them into the ones that the graphs read."""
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
    def _context(self) -> Iterator[None]:
        """While a function is traced or captured, give the policy a distribution that can be captured."""
        policy, validates = self.networks.policy, Distribution._validate_args
        dist = policy.action_dist
        policy.action_dist = captured = for_capture(dist)
        vars(captured).update(self._noise)
        Distribution.set_default_validate_args(False)  # each validation would wait for the device
        try:
            with self.networks.running_lstms_with(self.backend.lstm):
                yield
            for name, value in vars(dist).items():  # the copy is dropped, and any change to it with it
                if isinstance(value, (int, float)) and name != "full_std" and vars(captured)[name] != value:
                    raise UnsupportedError(f"a change to the Python attribute {type(dist).__name__}.{name}")
        finally:
            Distribution.set_default_validate_args(validates)
            policy.action_dist = dist
