"""The distribution over hybrid actions, which has an independent head for each part of the action space."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from torch import Tensor, nn
from torch import distributions as td

from ppo_lab.policy import distributions
from ppo_lab.policy.action_parts import Space, choices_of, parts_of, width_of


class Hybrid(td.Distribution):
    """A distribution over flat (n, d) actions, which is the product of `parts`, one for each part of the space."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, parts: Sequence[td.Distribution], space: Space) -> None:
        self.parts, self._space = list(parts), space
        self._widths = list(map(width_of, parts_of(space)))
        super().__init__(parts[0].batch_shape, torch.Size([sum(self._widths)]), validate_args=False)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = torch.Size(sample_shape)  # a Gaussian's `sample` waits for a GPU, and its `rsample` does not
        return self._joined([part.rsample(shape) if part.has_rsample else part.sample(shape) for part in self.parts])

    @property
    def mode(self) -> Tensor:
        return self._joined([part.mode for part in self.parts])

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self.parts, value.split(self._widths, -1), strict=True)
        return _total([part.log_prob(columns if part.event_shape else columns[..., 0]) for part, columns in pairs])

    def entropy(self) -> Tensor:
        return _total([part.entropy() for part in self.parts])

    def masked(self, masks: Tensor) -> "Hybrid":
        """`masks` joins the masks of the discrete parts."""
        choices = list(map(choices_of, parts_of(self._space)))
        pieces = zip(self.parts, masks.split(list(map(sum, choices)), 1), choices, strict=True)
        parts: Any = [distributions.masked(part, mask, counts) if counts else part for part, mask, counts in pieces]
        return Hybrid(parts, self._space)

    def _joined(self, values: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.parts, values, strict=True)
        return torch.cat([(value if part.event_shape else value[..., None]).float() for part, value in pairs], -1)


@td.register_kl(Hybrid, Hybrid)
def _hybrid_kl(p: Hybrid, q: Hybrid) -> Tensor:
    return _total(list(map(td.kl_divergence, p.parts, q.parts)))


def _total(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


class HybridDistribution(DiagGaussianDistribution):
    """`Hybrid` behind SB3's interface. It subclasses the Gaussian so that SB3's policies pass it their `log_std`.

    The outputs of `action_net` are each part's logits or means, in the space's order.
    """

    distribution: Any

    def __init__(self, space: Space) -> None:
        self.space, self._parts = space, parts_of(space)
        self._outputs = [
            width_of(part) if isinstance(part, (spaces.Box, spaces.MultiBinary)) else sum(choices_of(part))
            for part in self._parts
        ]
        self._continuous = [width_of(part) for part in self._parts if isinstance(part, spaces.Box)]
        super().__init__(sum(self._outputs))

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, Any]:
        """Without a continuous part, there is no `log_std`."""
        log_std = nn.Parameter(torch.full((sum(self._continuous),), float(log_std_init))) if self._continuous else None
        return nn.Linear(latent_dim, self.action_dim), log_std

    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> Self:
        stds = iter(log_std.exp().split(self._continuous) if self._continuous else ())
        parts = []
        for part, outputs in zip(self._parts, mean_actions.split(self._outputs, 1), strict=True):
            if isinstance(part, spaces.Box):
                parts.append(distributions.gaussian(outputs, next(stds)))
            elif isinstance(part, spaces.Discrete):
                parts.append(distributions.categorical(outputs))
            elif isinstance(part, spaces.MultiDiscrete):
                parts.append(distributions.multi_categorical(outputs.split(choices_of(part), 1)))
            else:
                parts.append(distributions.bernoulli(outputs))
        self.distribution = Hybrid(parts, self.space)
        return self

    def apply_masking(self, masks: Tensor) -> None:
        self.distribution = self.distribution.masked(masks)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.distribution.log_prob(actions)

    def entropy(self) -> Tensor:
        return self.distribution.entropy()

    def sample(self) -> Tensor:
        return self.distribution.sample()

    def mode(self) -> Tensor:
        return self.distribution.mode


def env_action_space(policy: Any) -> Space:
    """The policy's action space, or the hybrid one that its flat actions stand for."""
    return policy.action_dist.space if isinstance(policy.action_dist, HybridDistribution) else policy.action_space
