"""Keeps what a simulator does not: observations that stay as they are, episodes' returns, and the means of its log."""

from collections import Counter
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from ppo_lab.envs.simulator.interface import Interface
from ppo_lab.envs.tensor.batched import Transition
from ppo_lab.utils.trees import Tree, select, tree_map

# By a simulator's id, the one that has reset it last. Any other has lost track of its episodes.
_drivers: WeakValueDictionary[int, "RunningSimulator"] = WeakValueDictionary()


class RunningSimulator:
    """For a simulator, what `BatchedEnv` is for a `TensorEnv`. No graph captures it, and it never waits for the device.

    The return of an episode whose start it has not seen is NaN, and is not reported.
    """

    def __init__(self, interface: Interface) -> None:
        self.interface, self.n, self.device = interface, interface.n, interface.device
        self.observations = tree_map(_own, interface.first_observations)
        self.returns = torch.zeros(self.n, dtype=torch.float32, device=self.device)
        self.lengths = torch.zeros_like(self.returns, dtype=torch.int32)
        self.acting = torch.ones_like(self.returns, dtype=torch.bool)
        """False where the next step only resets the environment."""
        self.shows_final_observations = False
        self.log = LogMeans()
        self._infos = interface.first_infos

    @torch.no_grad()
    def reset(self, seed: int | None, options: Any) -> None:
        _drivers[id(self.interface.simulator)] = self
        observations, are_new, self._infos = self.interface.reset(seed, options)
        self.observations, self.acting = tree_map(_own, observations), torch.ones_like(self.acting)
        self.returns = torch.zeros_like(self.returns).where(are_new, torch.nan)
        self.lengths = torch.zeros_like(self.lengths)

    @torch.no_grad()
    def step(self, actions: Any, active: None = None) -> Transition:
        """Without final observations, an episode's last are those from before the step, as in rsl_rl."""
        if _drivers.setdefault(id(self.interface.simulator), self) is not self:
            raise self.interface.error("another VecEnv has taken over the episodes. Evaluate in a second simulator")
        observations, rewards, dones, truncated, final, self._infos = self.interface.step(actions)
        self.shows_final_observations |= final is not None
        before, self.observations = self.observations, tree_map(_own, observations)
        final = select(dones, before if final is None else tree_map(_as_kept, final), self.observations)
        rewards, stepped = rewards.to(torch.float32, copy=True), None
        if self.interface.skips_steps:
            stepped = self.acting
            rewards, dones, truncated = rewards.where(stepped, 0.0), dones & stepped, truncated & stepped
            self.acting = ~dones
        returns, lengths = self.returns + rewards, self.lengths + (1 if stepped is None else stepped)
        self.returns, self.lengths = returns.masked_fill(dones, 0), lengths.masked_fill(dones, 0)
        if isinstance(log := self._infos.get("log"), Mapping):
            self.log.add(log)
        infos = {
            key: each for key, each in self._infos.items() if isinstance(each, Tensor) and each.shape[:1] == (self.n,)
        }
        return Transition(self.observations, rewards, dones, truncated, final, returns, lengths, infos, stepped)

    def offered_masks(self) -> Any:
        """From its method, or else from its infos, or else from its observations. None if it has none."""
        if callable(method := getattr(self.interface.simulator, "action_masks", None)):
            return method()
        in_observations = self.observations.get("action_mask") if isinstance(self.observations, dict) else None
        return self._infos.get("action_mask", in_observations)

    @torch.no_grad()
    def action_masks(self) -> Tensor:
        """(n, choices) booleans."""
        masks = self.offered_masks()
        masks = self.interface.checked("the action masks", masks, tuple(getattr(masks, "shape", ())[1:]))
        return (masks.reshape(self.n, -1) != 0) | ~self.acting[:, None]


class LogMeans:
    """The mean of each entry of the simulator's logs, over all its numbers in all steps, as rsl_rl takes it."""

    def __init__(self) -> None:
        self._on_devices: dict[tuple[str, ...], Tensor] = {}  # sums, stacked by the names that came together
        self._sums, self._counts = dict[str, float](), Counter[str]()

    def add(self, log: Mapping[str, Any]) -> None:
        by_device: dict[torch.device, dict[str, Tensor]] = {}
        for name, value in log.items():
            if isinstance(value, Tensor):
                by_device.setdefault(value.device, {})[name] = value.sum() if value.ndim else value
                self._counts[name] += value.numel()
            elif isinstance(value, (int, float, np.number, np.bool_, np.ndarray)):
                self._sums[name] = self._sums.get(name, 0.0) + float(np.sum(value))
                self._counts[name] += np.size(value)
        for sums in by_device.values():
            stacked, names = torch.stack(list(sums.values())).float(), tuple(sums)
            self._on_devices[names] = self._on_devices[names] + stacked if names in self._on_devices else stacked

    def take(self) -> dict[str, float]:
        """The means since the last call, under rsl_rl's tags."""
        for names, stacked in self._on_devices.items():
            for name, total in zip(names, stacked.tolist(), strict=True):
                self._sums[name] = self._sums.get(name, 0.0) + total
        means = {str(name): self._sums[name] / count for name, count in self._counts.items() if count}
        self._on_devices, self._sums, self._counts = {}, {}, Counter()
        return {name if "/" in name else f"Episode/{name}": mean for name, mean in means.items()}


def _as_kept(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _own(tensor: Tensor) -> Tree:
    return _as_kept(tensor).clone(memory_format=torch.contiguous_format)
