"""Action distributions as plain torch objects that never wait for the device. A `Batch` hands these to a variant."""

from collections.abc import Sequence
from typing import Any

import torch
from sb3_contrib.common.maskable.distributions import MaskableCategorical
from torch import Tensor
from torch import distributions as td
from torch.nn import functional

# The logit of a forbidden choice, or of one that pads a dimension with fewer.
# Its probability is 0, but unlike -inf it never gives NaN.
_NEVER = -1e30
# The logit of a bit that a mask forbids to be 1.
_FORBIDDEN = -1e8


class Categorical(td.Categorical):
    """Torch's `Categorical`, with a KL that does not wait for the device, and a `sample` with fewer operators."""

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """The draw that `torch.multinomial` makes: the argmax of p / q, with exponential noise q."""
        if sample_shape:
            return super().sample(torch.Size(sample_shape))
        probs = self.logits.detach().exp()  # a softmax would only scale them all alike
        return (probs / probs.new_empty(probs.shape).exponential_()).argmax(-1)


class Bernoulli(td.Bernoulli):
    """Torch's `Bernoulli`, with a KL that does not wait for the device."""

    @property
    def mode(self) -> Tensor:
        """A tie gives 0, as in SB3, where torch gives NaN."""
        return self.probs.round()


@td.register_kl(Categorical, Categorical)
def _categorical_kl(p: Categorical, q: Categorical) -> Tensor:
    # Where both logits are -inf their difference is NaN, which must reach neither the sum nor its gradient.
    return (p.probs * torch.where(p.probs > 0, p.logits - q.logits, 0.0)).sum(-1)


@td.register_kl(Bernoulli, Bernoulli)
def _bernoulli_kl(p: Bernoulli, q: Bernoulli) -> Tensor:
    return p.probs * (p.logits - q.logits) + functional.softplus(q.logits) - functional.softplus(p.logits)


def categorical(logits: Tensor, normalized: bool = False) -> td.Categorical:
    """Make a categorical distribution without torch's constructor, which takes ten operators where one will do."""
    made = Categorical.__new__(Categorical)
    made.logits = made._param = logits if normalized else logits.log_softmax(-1)
    made._num_events = logits.shape[-1]
    td.Distribution.__init__(made, logits.shape[:-1], validate_args=False)
    return made


def multi_categorical(logits: Sequence[Tensor]) -> td.Distribution:
    widest = max(part.shape[1] for part in logits)
    padded = [functional.pad(part, (0, widest - part.shape[1]), value=_NEVER) for part in logits]
    return _joint(categorical(torch.stack(padded, dim=1)))


def bernoulli(logits: Tensor) -> td.Distribution:
    return _joint(Bernoulli(logits=logits, validate_args=False))


def gaussian(mean: Tensor, std: Tensor) -> td.Distribution:
    return _joint(td.Normal(mean, std, validate_args=False))


def masked_categorical(logits: Tensor, masks: Tensor) -> td.Categorical:
    return categorical(logits.masked_fill(~masks, _NEVER))


def masked_bernoulli(logits: Tensor, masks: Tensor) -> Bernoulli:
    """`masks` is (n, 2 * bits): for each bit, whether it may be 0, and whether it may be 1."""
    may_be_0, may_be_1 = masks.unflatten(1, (-1, 2)).unbind(2)
    logits = logits.masked_fill(~may_be_0, -_FORBIDDEN).masked_fill(~may_be_1, _FORBIDDEN)
    return Bernoulli(logits=logits, validate_args=False)


def masked(distribution: td.Distribution, masks: Tensor, choices: Sequence[int]) -> td.Distribution | None:
    """The distribution over the allowed actions, given each column's number of choices. None if it has no logits."""
    inner = distribution.base_dist if type(distribution) is td.Independent else distribution
    if type(inner) is Bernoulli and inner is distribution:  # over Discrete(2)
        return Bernoulli(logits=masked_bernoulli(inner.logits[:, None], masks).logits[:, 0], validate_args=False)
    if type(inner) is Bernoulli:
        return _joint(masked_bernoulli(inner.logits, masks))
    if type(inner) is not Categorical:
        return None
    if inner is not distribution:
        columns = [functional.pad(part, (0, max(choices) - part.shape[1])) for part in masks.split(list(choices), 1)]
        return _joint(masked_categorical(inner.logits, torch.stack(columns, dim=1)))
    return masked_categorical(inner.logits, masks)


def inner_of(distribution: object) -> Any:
    """What one of SB3's distributions holds, for `from_sb3`. sb3-contrib has another name for a list of them."""
    inner = getattr(distribution, "distribution", None)
    return getattr(distribution, "distributions", None) if inner is None else inner


def from_sb3(inner: td.Distribution | list[td.Distribution]) -> td.Distribution:
    """Convert the `distribution` attribute of one of SB3's distributions."""
    if isinstance(inner, list):
        return multi_categorical([part.logits for part in inner])  # type: ignore[attr-defined]
    if type(inner) is td.Categorical or type(inner) is MaskableCategorical:
        return categorical(inner.logits)
    if type(inner) is td.Bernoulli:
        return bernoulli(inner.logits)
    return _joint(inner) if len(inner.batch_shape) > 1 else inner


def _joint(parts: td.Distribution) -> td.Distribution:
    """Treat the last axis as the independent dimensions of one action, so that the batch shape is (n,)."""
    return td.Independent(parts, 1, validate_args=False)
