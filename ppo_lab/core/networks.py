"""An SB3 policy, seen as an actor and a critic that can run apart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_obs_shape, is_image_space, preprocess_obs
from torch import Tensor, nn

from ppo_lab.core import inspection
from ppo_lab.core.errors import NeedsRealData
from ppo_lab.core.sandbox import Snapshot
from ppo_lab.core.trees import Tree, leaves, length, tree_map
from ppo_lab.core.weights import WeightsCopy

# A chunk of batched values holds about this many numbers in its widest layer: 16 MiB of floats.
_CHUNK_NUMBERS = 2**22
_MAX_CHUNK_ROWS = 8192


class Networks:
    """Runs SB3's operators in SB3's order. A policy that is `opaque` is called through its own methods."""

    def __init__(
        self, policy: ActorCriticPolicy, bf16: bool = False, channels_last: bool = False, observed: Tree = None
    ) -> None:
        """`observed` holds some real observations, for trials to use in place of made-up ones."""
        self.policy = policy
        self.observed = observed
        self.wants_observations = False
        """Whether a trial on made-up observations should be repeated on real ones."""
        self.device = policy.device
        self.bf16 = bf16
        self.opaque = inspection.why_opaque(policy)
        self.modules = list(policy.modules())
        self.stock = inspection.is_stock(self.modules)
        self.discrete_actions = isinstance(policy.action_space, spaces.Discrete)
        # A user's extractor may call `view` on a convolution's output, which this layout forbids.
        self._channels_last = channels_last and self.stock and any(type(m) is nn.Conv2d for m in self.modules)

    @cached_property
    def _scales_bytes(self) -> bool:
        return self.policy.normalize_images and is_image_space(self.policy.observation_space)

    def act(self, observations: Tree, with_values: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """Sampled actions, their log-probabilities, and values if asked for."""
        if self.opaque:
            with self._autocast():
                actions, values, log_probs = self.policy(observations)
            return self._full(actions), self._full(log_probs), self._full(values).flatten()
        latent_pi, latent_vf = self._latents(observations, actor=True, critic=with_values)
        values = self.policy.value_net(latent_vf).flatten() if with_values else None
        distribution = self.policy._get_action_dist_from_latent(latent_pi)
        actions = distribution.sample()
        return actions.reshape(-1, *self.policy.action_space.shape or ()), distribution.log_prob(actions), values

    def evaluate(self, observations: Tree, actions: Tensor, critic: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """Log-probabilities, entropies, and values if asked for or if they come anyway."""
        values: Tensor | None
        if self.opaque:
            with self._autocast():
                values, log_prob, entropy = self.policy.evaluate_actions(observations, actions)
            values = self._full(values).flatten()
        else:
            latent_pi, latent_vf = self._latents(observations, actor=True, critic=critic)
            distribution = self.policy._get_action_dist_from_latent(latent_pi)
            log_prob = distribution.log_prob(actions)
            values = self.policy.value_net(latent_vf).flatten() if critic else None
            entropy = distribution.entropy()
        return self._full(log_prob), self._full(-log_prob if entropy is None else entropy), values

    def values(self, observations: Tree, detach_trunk: bool = False) -> Tensor:
        if self.opaque:
            with self._autocast():
                return self._full(self.policy.predict_values(observations)).flatten()
        latent_vf = self._latents(observations, actor=False, critic=True, detach_trunk=detach_trunk)[1]
        return self.policy.value_net(latent_vf).flatten()

    def distribution(self, observations: Tree) -> Distribution:
        if self.opaque:
            with self._autocast():
                return self.policy.get_distribution(observations)
        return self.policy._get_action_dist_from_latent(self._latents(observations, actor=True, critic=False)[0])

    def set_training_mode(self, training: bool) -> None:
        """Torch's own layers only note the mode, which its `train` takes ten times as long to do."""
        if self.opaque or not self.stock:
            return self.policy.set_training_mode(training)
        for module in self.modules:
            vars(module)["training"] = training

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return dict(self.policy.named_parameters()) | dict(self.policy.named_buffers())

    @cached_property
    def old_weights(self) -> WeightsCopy:
        """The weights that the update started with, once it has refreshed them."""
        return WeightsCopy(self.policy)

    def critic(self) -> nn.Module:
        policy = self.policy
        return nn.ModuleList([policy.vf_features_extractor, policy.mlp_extractor.value_net, policy.value_net])

    def example(self, n: int) -> Tree:
        """Observations for a trial, on the device. Made-up ones are drawn without touching the user's generators."""
        if self.observed is not None:
            return tree_map(lambda leaf: leaf[torch.arange(n) % len(leaf)].to(self.device), self.observed)
        generator = np.random.default_rng(0)

        def draw(space: spaces.Space[Any]) -> Tensor:
            return torch.as_tensor(_made_up(space, n, generator), device=self.device)

        space = self.policy.observation_space
        return tree_map(draw, dict(space.spaces) if isinstance(space, spaces.Dict) else space)

    @cached_property
    def shares_weights(self) -> bool:
        actor, critic = self._reached
        return not actor.isdisjoint(critic)

    @cached_property
    def critic_only(self) -> frozenset[Tensor]:
        """The parameters that the actor does not use."""
        actor, critic = self._reached
        return frozenset(critic - actor)

    @cached_property
    def chunk_rows(self) -> int:
        shapes = leaves(get_obs_shape(self.policy.observation_space))
        widths = [max(m.in_features, m.out_features) for m in self.modules if isinstance(m, nn.Linear)]
        widest = max([1, sum(math.prod(shape) for shape in shapes), *widths])
        return max(1, min(_MAX_CHUNK_ROWS, _CHUNK_NUMBERS // widest))

    @cached_property
    def _reached(self) -> tuple[set[Tensor], set[Tensor]]:
        """The parameters that the actor reaches, and those that the critic does."""
        policy = self.policy
        if not self.opaque:
            actor = nn.ModuleList([policy.pi_features_extractor, policy.mlp_extractor.policy_net, policy.action_net])
            return set(actor.parameters()), set(self.critic().parameters())
        trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        self.wants_observations = self.observed is None  # the policy may take other branches on real ones
        with Snapshot([policy], self.device), torch.enable_grad():
            policy.set_training_mode(False)
            n = 2 if self.observed is None else length(self.observed)
            observations = self.example(n)
            try:
                actions = self.act(observations, with_values=True)[0].detach()
                actions = actions if self.discrete_actions else actions.reshape(n, -1).float()
                log_prob, _, values = self.evaluate(observations, actions, critic=True)
            except Exception as error:
                if self.observed is None:
                    raise NeedsRealData from error
                raise
            assert values is not None
            return reachable(log_prob, trained), reachable(values, trained)

    def _latents(self, observations: Tree, actor: bool, critic: bool, detach_trunk: bool = False) -> tuple[Any, Any]:
        policy = self.policy
        if self._channels_last:
            observations = tree_map(_channels_last, observations)

        def features(extractor: nn.Module) -> Any:
            if self._channels_last and self._scales_bytes and observations.dtype == torch.uint8:
                return extractor(observations.float().div_(255))  # SB3's numbers, with one large temporary fewer
            return extractor(preprocess_obs(observations, policy.observation_space, policy.normalize_images))

        with self._autocast():
            if policy.share_features_extractor:
                with torch.no_grad() if detach_trunk else nullcontext():
                    for_actor = for_critic = features(policy.features_extractor)
            else:
                for_actor = features(policy.pi_features_extractor) if actor else None
                for_critic = features(policy.vf_features_extractor) if critic else None
            latent_pi = policy.mlp_extractor.policy_net(for_actor) if actor else None
            latent_vf = policy.mlp_extractor.value_net(for_critic) if critic else None
        # The last layers and the distribution stay in full precision: a ratio near 1 needs more than 8 bits.
        return self._full(latent_pi), self._full(latent_vf)

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False) if self.bf16 else nullcontext()

    def _full(self, tensor: Any) -> Any:
        return tensor.float() if self.bf16 and tensor is not None and tensor.dtype == torch.bfloat16 else tensor


def _made_up(space: spaces.Space[Any], n: int, generator: np.random.Generator) -> np.ndarray:
    """Observations that differ from each other, and lie in the space."""
    shape = (n, *(space.shape or ()))
    if isinstance(space, spaces.Box):
        low = np.clip(0, space.low, space.high - 1.0).clip(min=space.low)
        span = 255 if space.dtype == np.uint8 else 1 if np.issubdtype(space.dtype, np.floating) else 2
        return (low + generator.uniform(0, span, shape)).clip(space.low, space.high).astype(space.dtype)
    if isinstance(space, spaces.MultiBinary):  # often a mask, which must allow something
        bits = generator.integers(2, size=shape)
        bits.reshape(n, -1)[:, 0] = 1
        return bits
    return generator.integers(space.nvec if isinstance(space, spaces.MultiDiscrete) else vars(space)["n"], size=shape)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def reachable(output: Tensor, parameters: Sequence[Tensor]) -> set[Tensor]:
    if not output.requires_grad:
        return set()
    grads = torch.autograd.grad(output.sum(), parameters, allow_unused=True, retain_graph=True)
    return {parameter for parameter, grad in zip(parameters, grads, strict=True) if grad is not None}
