"""PPO's equations as pure functions. Where the exact bytes depend on the order of operators, it is SB3's."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip_range: Tensor) -> Tensor:
    """min(r A, clip(r, 1 - c, 1 + c) A), per sample."""
    return torch.min(advantage * ratio, advantage * ratio.clamp(1 - clip_range, 1 + clip_range))


def value_error(values: Tensor, old_values: Tensor, returns: Tensor, clip_range: Tensor | None) -> Tensor:
    """mean((R - V)^2). With `clip_range`, V is first clamped to within that distance of its value at collection."""
    if clip_range is not None:
        values = old_values + (values - old_values).clamp(-clip_range, clip_range)
    return torch.nn.functional.mse_loss(returns, values)


def standardize(advantage: Tensor) -> Tensor:
    """(A - mean) / (std + 1e-8). A single sample has no deviation, and is returned as it is."""
    return (advantage - advantage.mean()) / (advantage.std() + 1e-8) if len(advantage) > 1 else advantage


def approx_kl(log_ratio: Tensor) -> Tensor:
    """mean(r - 1 - log r), an unbiased estimate of KL(old || new)."""
    return (log_ratio.exp() - 1 - log_ratio).mean()


def clip_gradients(grads: Sequence[Tensor], max_norm: Tensor) -> Tensor:
    """g *= min(1, max_norm / (|g| + 1e-6)). Returns |g| from before.

    Torch's own reads `max_norm` on the host, which a graph would freeze.
    """
    norm = torch.nn.utils.get_total_norm(grads)
    torch._foreach_mul_(list(grads), ((norm + 1e-6).reciprocal() * max_norm.to(norm.dtype)).clamp(max=1.0))
    return norm


class GaeInputs(NamedTuple):
    """The arguments of `gae`. The tensors have shape (steps, n_envs)."""

    rewards: Tensor
    values: Tensor
    next_values: Tensor
    dones: Tensor
    gamma: float
    gae_lambda: float


def gae_by_steps(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, dones: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """A[t] = delta[t] + gamma lambda (1 - done[t]) A[t + 1], delta[t] = r[t] + gamma (1 - done[t]) V[t + 1] - V[t].

    This is generalized advantage estimation (GAE). All arrays have shape (steps, n_envs).
    """
    running = 1.0 - dones.astype(np.float32)
    advantages = rewards + gamma * next_values * running - values
    decay = gamma * gae_lambda * running
    for now, following, factor in zip(advantages[-2::-1], advantages[::-1], decay[-2::-1], strict=False):
        now += factor * following
    return advantages.astype(np.float32, copy=False)


def discounted_sums(terms: Tensor, decay: Tensor) -> Tensor:
    """S[t] = terms[t] + decay[t] S[t + 1], in log2(steps) rounds. Each round doubles the number of steps summed."""
    terms, decay = terms.clone(), decay.clone()
    span = 1
    while span < len(terms):
        terms[:-span] += decay[:-span] * terms[span:]
        decay[:-span] = decay[:-span] * decay[span:]
        span *= 2
    return terms


def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    dones: Tensor,
    gamma: Tensor | float,
    gae_lambda: Tensor | float,
) -> Tensor:
    """The same as `gae_by_steps`, for tensors and without a loop over the steps, which suits a GPU."""
    discount = gamma * (~dones).to(rewards.dtype)
    return discounted_sums(rewards + discount * next_values - values, gae_lambda * discount)


def advantages_of(rollout: GaeInputs) -> Tensor:
    """GAE in the form that suits the rollout's device."""
    if not rollout.rewards.is_cpu:
        return gae(*rollout)
    arrays: Any = [part.numpy() if torch.is_tensor(part) else part for part in rollout]
    return torch.from_numpy(gae_by_steps(*arrays))


def explained_variance(values: Any, returns: Any) -> float:
    """1 - Var(returns - values) / Var(returns), for arrays or tensors. It is NaN if the returns are all the same."""

    def spread(samples: Any) -> Any:
        """NumPy's `mean` takes several times as long as its `sum` on a short rollout."""
        centred = samples - samples.sum() / math.prod(samples.shape)
        return (centred * centred).sum()

    with np.errstate(all="ignore"):
        explained = float(1 - spread(returns - values) / spread(returns))
    return explained if math.isfinite(explained) else math.nan
