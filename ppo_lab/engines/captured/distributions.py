"""SB3's action distributions, rewritten with fewer operators for capture. They give the same numbers and draws."""

import copy
import math
from typing import Any, Self

import torch
from sb3_contrib.common.maskable import distributions as maskable
from stable_baselines3.common import distributions as sb3
from torch import Tensor

from ppo_lab.policy.distributions import categorical, masked_categorical

_LOG_ROOT_TAU = math.log(math.tau) / 2


def _categorical(logits: Tensor) -> torch.distributions.Categorical:
    """On a CPU, normalise the logits as SB3 does. The shorter way rounds differently once the logits are large."""
    if logits.is_cpu:
        return categorical(logits - logits.logsumexp(-1, keepdim=True), normalized=True)
    return categorical(logits)


class _Categorical(sb3.CategoricalDistribution):
    """SB3's categorical distribution, over the one in `policy/distributions.py`."""

    def proba_distribution(self, action_logits: Tensor) -> Self:
        self.distribution = _categorical(action_logits)
        return self


class _MultiCategorical(sb3.MultiCategoricalDistribution):
    """SB3's distribution for MultiDiscrete actions, over the same."""

    def proba_distribution(self, action_logits: Tensor) -> Self:
        self.distribution = [_categorical(part) for part in action_logits.split(list(self.action_dims), dim=1)]
        return self


class _MaskableCategorical(maskable.MaskableCategoricalDistribution):
    """sb3-contrib's, which makes a tensor on the host for each mask."""

    distribution: Any

    def proba_distribution(self, action_logits: Tensor) -> Self:
        self._logits = action_logits.view(-1, self.action_dim)
        self.apply_masking(None)
        return self

    def apply_masking(self, masks: Any) -> None:
        [self.distribution] = _masked_parts(self._logits, masks, [self.action_dim])


class _MaskableMultiCategorical(maskable.MaskableMultiCategoricalDistribution):
    """The same for MultiDiscrete and MultiBinary actions."""

    def proba_distribution(self, action_logits: Tensor) -> Self:
        self._logits = action_logits.view(-1, sum(self.action_dims))
        self.apply_masking(None)
        return self

    def apply_masking(self, masks: Any) -> None:
        self.distributions = _masked_parts(self._logits, masks, list(self.action_dims))


def _masked_parts(logits: Tensor, masks: Any, sizes: list[int]) -> list[Any]:
    if masks is None:
        return list(map(categorical, logits.split(sizes, 1)))
    masks = torch.as_tensor(masks, dtype=torch.bool, device=logits.device).reshape(logits.shape)
    return list(map(masked_categorical, logits.split(sizes, 1), masks.split(sizes, 1)))


class _DiagGaussian(sb3.DiagGaussianDistribution):
    """Uses `log_std` directly, where torch's `Normal` takes the logarithm of the deviation for every sample."""

    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> Self:
        self.distribution = torch.distributions.Normal(mean_actions, log_std.exp(), validate_args=False)
        self._log_std = log_std
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        """sum(-z^2 / 2 - log_std - log(2 pi) / 2), with z = (action - mean) / std."""
        z = (actions - self.distribution.loc) / self.distribution.scale
        return sb3.sum_independent_dims((-_LOG_ROOT_TAU - self._log_std).add(z * z, alpha=-0.5))

    def entropy(self) -> Tensor:
        return sb3.sum_independent_dims((self._log_std + (0.5 + _LOG_ROOT_TAU)).expand(self.distribution.batch_shape))


_WITH_FEWER_OPERATORS: dict[type, Any] = {
    sb3.CategoricalDistribution: _Categorical,
    sb3.MultiCategoricalDistribution: _MultiCategorical,
    sb3.DiagGaussianDistribution: _DiagGaussian,
    maskable.MaskableCategoricalDistribution: _MaskableCategorical,
    maskable.MaskableMultiCategoricalDistribution: _MaskableMultiCategorical,
    maskable.MaskableBernoulliDistribution: _MaskableMultiCategorical,
}


def for_capture(distribution: sb3.Distribution) -> Any:
    """The distribution to capture.

    It is a copy, so that the policy's own never holds a tensor that a replay overwrites.
    """
    captured = copy.copy(distribution)
    captured.__class__ = _WITH_FEWER_OPERATORS.get(type(distribution), type(distribution))
    if isinstance(captured, sb3.StateDependentNoiseDistribution):
        captured.full_std = True  # else SB3 repeats one column, with a host tensor; broadcasting does the same
    return captured
