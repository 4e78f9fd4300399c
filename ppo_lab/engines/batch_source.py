"""Computes the tensors of a `Batch` with plain torch."""

from functools import cached_property
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor
from torch.distributions import Distribution

from ppo_lab.fields import FlatRollout
from ppo_lab.policy.actor_critic import ActorCritic
from ppo_lab.policy.distributions import from_sb3, inner_of
from ppo_lab.policy.masking import apply_masks
from ppo_lab.policy.sequences import Sequences
from ppo_lab.utils.trees import Inputs, Tree, tree_map


class EagerBatchSource:
    """The `BatchSource` that runs the policy's torch modules, each when its result is first asked for."""

    _inner: Any = None  # the torch distribution in the latest of SB3's distributions

    def __init__(
        self,
        networks: ActorCritic,
        samples: FlatRollout,
        indices: Tensor,
        advantage: Tensor,
        trains_trunk: bool,
    ) -> None:
        self._networks = networks
        self.samples = samples
        self._indices = indices
        self._trains_trunk = trains_trunk
        self.gathered: dict[str, Tree] = {"advantages": advantage}
        """The fields that have been read so far."""
        self._actor: tuple[Tensor, Tensor] | None = None
        self._values: Tensor | None = None
        self._latents: dict[str, Tensor] = {}

    @cached_property
    def _inputs(self) -> Inputs:
        return self.samples.inputs(self.stored)

    @cached_property
    def _sequences(self) -> Sequences | None:
        return self.samples.sequences(self._indices, self._networks.device)

    def stored(self, name: str) -> Tree:
        if name not in self.gathered:
            device = self._networks.device
            gathered = tree_map(lambda leaf: leaf.index_select(0, self._indices).to(device), self.samples.fields[name])
            discrete = name == "actions" and self._networks.discrete_actions
            self.gathered[name] = gathered.long().flatten() if discrete else gathered
        return self.gathered[name]

    def actor(self) -> tuple[Tensor, Tensor]:
        return self._actor or self.evaluate(critic=False)

    def critic(self) -> Tensor:
        networks = self._networks
        if self._values is None and networks.custom_reason and "actions" not in self.samples.missing:
            self.evaluate(critic=True)
        if self._values is None:
            with torch.enable_grad():
                if networks.custom_reason:
                    self._values = networks.values(self._inputs)
                else:
                    self._values = networks.heads.values(self.latent("critic")).flatten()
        return self._values

    def latent(self, of: str) -> Tensor:
        if of not in self._latents:
            detach_trunk = of == "critic" and not self._trains_trunk
            with torch.enable_grad():
                self._latents[of] = self._networks.latent(self._inputs, of, detach_trunk, self._sequences)
        return self._latents[of]

    def distribution(self, old: bool) -> Distribution:
        networks = self._networks
        if old:
            with networks.old_weights.swapped_in():
                return from_sb3(inner_of(networks.distribution(self._inputs, self._sequences)))
        with torch.enable_grad():
            if "actions" not in self.samples.missing:
                self.actor()
            if self._inner is None and networks.custom_reason:
                self._inner = inner_of(networks.distribution(self._inputs, self._sequences))
            elif self._inner is None:
                unmasked = networks.heads.distribution(self.latent("actor"))
                self._inner = inner_of(apply_masks(unmasked, self._inputs.action_masks))
            return from_sb3(self._inner)

    def policy(self) -> ActorCriticPolicy:
        return self._networks.policy

    def computed(self) -> dict[str, Any]:
        """The results that the networks have given so far, each under the name of the method that returns it."""
        found: dict[str, Any] = {f"{of} latent": latent for of, latent in self._latents.items()}
        found |= {"distribution": None if self._inner is None else from_sb3(self._inner)}
        found |= {"actor": self._actor, "critic": self._values}
        return {name: result for name, result in found.items() if result is not None}

    def evaluate(self, critic: bool) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():  # a variant may ask first under no_grad, and then again for its loss
            log_prob, entropy, values = self._networks.evaluate(
                self._inputs, self.stored("actions"), critic, self._latents, self._sequences
            )
        self._inner = self._networks.latest_distribution()
        self._values = self._values if values is None else values
        self._actor = log_prob, entropy
        return self._actor
