"""The torch distribution that a variant's `action_distribution` returns, behind SB3's interface."""

import copy
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from torch import Tensor
from torch import distributions as td

from ppo_lab.errors import UsageError
from ppo_lab.policy.action_parts import choices_of
from ppo_lab.policy.distributions import Bernoulli, Categorical, masked, multi_categorical
from ppo_lab.policy.hybrid import Hybrid, env_action_space

# The share of a bounded range that is kept free at each end. At the very end, a density is often 0 or infinite.
_MARGIN = 1e-6


class VariantDistribution(sb3.Distribution):
    """A distribution over n actions. Its constructor checks that it fits the action space."""

    distribution: td.Distribution

    def __init__(self, given: object, n: int, policy: Any, who: str) -> None:
        space, self._policy = policy.action_space, policy
        if not isinstance(given, td.Distribution):
            raise UsageError(f"{who} must return a torch Distribution, not {type(given).__name__}.")
        shape = space.shape or ()
        if given.batch_shape != (n,) or given.event_shape not in (shape, (math.prod(shape),) if shape else ()):
            hint = " Wrap it in torch.distributions.Independent." if len(given.batch_shape) > 1 else ""
            raise UsageError(
                f"{who} must return a distribution with batch shape (n,) = ({n},) and event shape {shape}, not "
                f"{tuple(given.batch_shape)} and {tuple(given.event_shape)}.{hint}"
            )
        self.distribution, self._who = completed(given), who
        if not isinstance(space, spaces.Box):
            self._fit_to_choices(space)
        elif type(given).__module__.startswith("torch.") and choices_of(hybrid := env_action_space(policy)):
            self._require_discrete(self.distribution, hybrid)
        self._keep(self.distribution)
        self._dtype = torch.int64 if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) else torch.float32

    def apply_masking(self, masks: Any) -> None:
        given, device = self.distribution, self._policy.device
        masks = torch.as_tensor(masks, dtype=torch.bool, device=device).reshape(*given.batch_shape, -1)
        choices = choices_of(env_action_space(self._policy))
        if (made := given.masked(masks) if isinstance(given, Hybrid) else masked(given, masks, choices)) is None:
            raise UsageError(f"With action masks, {self._who} must return a Categorical, not {type(given).__name__}.")
        self._keep(made)

    def log_prob(self, actions: Tensor) -> Tensor:
        actions = actions.float() if isinstance(self.distribution, td.Bernoulli) else actions
        return self.distribution.log_prob(actions.reshape(-1, *self.distribution.event_shape)).float()

    def entropy(self) -> Tensor | None:
        try:
            return self.distribution.entropy().float()
        except NotImplementedError:
            return None

    def sample(self) -> Tensor:
        return self.distribution.sample().to(self._dtype)

    def mode(self) -> Tensor:
        try:
            return self.distribution.mode.to(self._dtype)
        except NotImplementedError as error:
            raise UsageError(
                f"A deterministic action is the mode of the distribution from {self._who}, and that has none. Return "
                "a subclass with a `mode` property."
            ) from error

    def _keep(self, distribution: td.Distribution) -> None:
        """SB3 keeps the latest distribution in the policy's `action_dist`."""
        self.distribution = vars(self._policy.action_dist)["distribution"] = distribution

    def _require_discrete(self, distribution: td.Distribution, space: spaces.Space[Any]) -> None:
        if not _support(distribution, td.constraints.boolean).is_discrete:
            raise UsageError(f"{self._who} returned a continuous distribution, and the action space is {space}.")

    def _fit_to_choices(self, space: spaces.Space[Any]) -> None:
        """A dimension with fewer choices than the widest has its spare logits masked."""
        outer: Any = self.distribution
        inner = outer.base_dist if type(outer) is td.Independent else outer
        if not isinstance(inner, _Transformed):
            self._require_discrete(inner, space)
        if type(inner) is not Categorical:
            return
        sizes = np.ravel(vars(space).get("nvec", space.n if isinstance(space, spaces.Discrete) else 2)).tolist()
        if inner._num_events != max(sizes):
            raise UsageError(
                f"{self._who} returned {inner._num_events} choices, and the action space has {max(sizes)}."
            )
        if min(sizes) < max(sizes):
            logits = [each[:, :size] for each, size in zip(inner.logits.unbind(1), sizes, strict=True)]
            self.distribution = multi_categorical(logits)

    def _not_from_parameters(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(f"{self._who} makes this distribution.")

    proba_distribution_net = proba_distribution = actions_from_params = log_prob_from_params = _not_from_parameters


def completed(given: td.Distribution) -> td.Distribution:
    """A copy in which torch's classes give way to our subclasses. They draw the same numbers, and can be captured."""
    made: Any = copy.copy(given)
    made.__class__ = _completed_class(made.__class__)
    if isinstance(made, (td.Independent, td.TransformedDistribution)):
        made.base_dist = completed(made.base_dist)
    if isinstance(given, td.MixtureSameFamily):
        made._mixture_distribution = completed(given.mixture_distribution)
        made._component_distribution = completed(given.component_distribution)
    return made


def _support(distribution: td.Distribution, default: Any = td.constraints.real) -> Any:
    """A user's class need not declare one."""
    try:
        return distribution.support or default
    except NotImplementedError:
        return default


@cache
def _completed_class(kind: type) -> type:
    ours: dict[type, type] = {td.Categorical: Categorical, td.Bernoulli: Bernoulli, td.Normal: _Normal}
    ours |= {td.TransformedDistribution: _Transformed, td.MixtureSameFamily: _Mixture}
    is_users = not kind.__module__.startswith("torch.") and not issubclass(kind, _Transformed)
    if is_users and issubclass(kind, td.TransformedDistribution):  # its own methods come before ours
        return type(kind.__name__, (kind, _Transformed), {})
    return ours.get(kind, kind)


class _Normal(td.Normal):
    """Torch's `sample` makes the host wait for a GPU, and `rsample` does not."""

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            return self.rsample(torch.Size(sample_shape))


class _Mixture(td.MixtureSameFamily):
    """Adds a deterministic action."""

    @property
    def mode(self) -> Tensor:
        """The mode of the heaviest component."""
        modes, axis = self.component_distribution.mode, len(self.batch_shape)
        heaviest = self.mixture_distribution.mode.expand(self.batch_shape)
        return modes.take_along_dim(heaviest.reshape(*self.batch_shape, *[1] * (modes.ndim - axis)), axis).squeeze(axis)


class _Transformed(td.TransformedDistribution):
    """Adds a mode and an entropy. It also keeps values off the ends of bounded ranges, where rounding puts some."""

    @property
    def mode(self) -> Tensor:
        """It is exact for affine transforms. For others it is the usual deterministic action, such as tanh(mean)."""
        value = self.base_dist.mode
        for transform in self._off_the_ends().transforms:
            value = transform(value)
        return value

    def entropy(self) -> Tensor:
        """H(a x + b) = H(x) + log |a| for a continuous x. For other transforms there is no closed form."""
        if _support(self.base_dist).is_discrete:
            return self._joint(self.base_dist.entropy())
        if not all(isinstance(transform, td.AffineTransform) for transform in self.transforms):
            raise NotImplementedError
        entropy = self.base_dist.entropy()
        point = entropy.new_zeros(self.batch_shape + self.event_shape)
        total = self._joint(entropy)
        for transform in self.transforms:
            total = total + self._joint(transform.log_abs_det_jacobian(point, point))
        return total

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._off_the_ends().sample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        if not _support(self.base_dist).is_discrete:
            return self._off_the_ends().log_prob(value)
        # These are bins that were moved onto a range. Each keeps its probability, which is no density.
        return self._joint(self.base_dist.log_prob(td.ComposeTransform(self.transforms).inv(value).round()))

    def _joint(self, terms: Tensor) -> Tensor:
        """Sum over the dimensions of one event."""
        return terms.reshape(*self.batch_shape, -1).sum(-1)

    def _off_the_ends(self) -> td.TransformedDistribution:
        transforms = _Clamp.within(_support(self.base_dist))
        for transform in self.transforms:
            transforms += [transform, *_Clamp.within(transform.codomain)]
        return td.TransformedDistribution(self.base_dist, transforms, validate_args=False)


class _Clamp(td.Transform):
    """The identity, except that it moves a value at either end of a range slightly inwards."""

    domain = codomain = td.constraints.real
    bijective = True

    def __init__(self, low: Any, high: Any) -> None:
        super().__init__()
        self._bounds = low + _MARGIN * (high - low), high - _MARGIN * (high - low)

    @classmethod
    def within(cls, support: Any) -> list[td.Transform]:
        """One such transform if the support is a bounded range of real numbers, and else none."""
        while isinstance(support, td.constraints.independent):
            support = support.base_constraint
        return [cls(support.lower_bound, support.upper_bound)] if isinstance(support, td.constraints.interval) else []

    def _call(self, x: Tensor) -> Tensor:
        return x.clamp(*self._bounds)

    _inverse = _call

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.zeros_like(x)


@td.register_kl(_Transformed, _Transformed)
def _transformed_kl(p: _Transformed, q: _Transformed) -> Tensor:
    """Equal transforms leave the KL as it is. Torch compares them on the host, which a graph cannot."""
    kl = p._joint(td.kl_divergence(p.base_dist, q.base_dist))
    for one, other in zip(_settings(p), _settings(q), strict=True):
        if getattr(other, "requires_grad", False) or (not isinstance(one, Tensor) and one != other):
            raise UsageError("There is no exact KL between distributions whose transforms differ or are trained.")
        if isinstance(one, Tensor):
            kl = kl.masked_fill(one.ne(other).any(), math.nan)
    return kl


def _settings(distribution: _Transformed) -> list[Any]:
    """The transforms, with each affine one replaced by its two parameters."""
    parts = [
        (each.loc, each.scale) if isinstance(each, td.AffineTransform) else (each,) for each in distribution.transforms
    ]
    return [setting for part in parts for setting in part]
