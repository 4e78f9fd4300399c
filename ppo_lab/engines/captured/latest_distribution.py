"""SB3 leaves the distribution of its latest forward pass in `policy.action_dist`, where a callback may read it."""

from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from ppo_lab.engines.captured.handover import tensors_of, with_tensors

_ATTRIBUTES = ("distribution", "distributions", "gaussian_actions", "_latent_sde")


class LatestDistribution:
    """Does the same for one graph, whose last outputs are the distribution's tensors. Unless `is_read`, it is idle."""

    def __init__(self, policy: ActorCriticPolicy, is_read: bool) -> None:
        self._policy, self._own, self.is_read = policy, vars(policy.action_dist), is_read
        self._pattern: dict[str, Any] = {}
        self._count = 0

    def outputs(self) -> list[Tensor]:
        """Call this at the end of the traced function, while the policy has the copy of its distribution."""
        traced = vars(self._policy.action_dist)
        made = {
            name: traced[name] for name in _ATTRIBUTES if self.is_read and traced.get(name) is not self._own.get(name)
        }
        self._pattern = {name: with_tensors(each, lambda tensor: tensor.new_empty(0)) for name, each in made.items()}
        tensors = [tensor.detach() for tensor in tensors_of(list(made.values()))]
        self._count = len(tensors)
        return tensors

    def publish(self, outputs: Sequence[Tensor]) -> None:
        """Call this after a replay."""
        tensors = iter(outputs[len(outputs) - self._count :])
        for name, pattern in self._pattern.items():
            self._own[name] = with_tensors(pattern, lambda _: next(tensors).clone())
