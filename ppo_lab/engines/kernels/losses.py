"""PPO's own loss terms and GAE as kernels. `maths.py` has the same in plain torch.

The losses add to `stats`, which is laid out as `interfaces.STATS`. `share` is 1 / the size of the whole minibatch, and
`first` is the index within it of the block that they are given.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lab.engines.kernels.jit import kernel
from ppo_lab.interfaces import CLIP_FRACTION, ENTROPY_LOSS, KL, LOSS, POLICY_LOSS, VALUE_LOSS
from ppo_lab.maths import GaeInputs

# The fields that these losses read, in the order in which `gather` returns them.
STORED = ("log_probs", "values", "advantages", "returns")
OLD_LOG_PROB, OLD_VALUE, ADVANTAGE, RETURN = range(len(STORED))

f32 = np.float32


@kernel
def gather(
    indices: np.ndarray,
    log_probs: np.ndarray,
    values: np.ndarray,
    advantages: np.ndarray,
    returns: np.ndarray,
    normalize: bool,
) -> np.ndarray:
    """One minibatch's samples of the `STORED` fields, as a (4, n) array.

    With `normalize`, advantages are standardised.
    """
    n = len(indices)
    stored = np.empty((4, n), np.float32)
    total = 0.0
    for i in range(n):
        at = indices[i]
        stored[OLD_LOG_PROB, i], stored[OLD_VALUE, i] = log_probs[at], values[at]
        stored[ADVANTAGE, i], stored[RETURN, i] = advantages[at], returns[at]
        total += advantages[at]
    if normalize and n > 1:
        mean, squares = f32(total / n), 0.0
        for i in range(n):
            squares += (stored[ADVANTAGE, i] - total / n) ** 2
        spread = f32(math.sqrt(squares / (n - 1))) + f32(1e-8)
        for i in range(n):
            stored[ADVANTAGE, i] = (stored[ADVANTAGE, i] - mean) / spread
    return stored


@kernel
def actor_loss(
    stored: np.ndarray,
    first: int,
    scores: np.ndarray,
    clipped: bool,
    clip_range: float,
    with_entropy: bool,
    ent_coef: float,
    share: float,
    d_scores: np.ndarray,
    stats: np.ndarray,
) -> None:
    """The clipped surrogate and the entropy bonus, each if asked for, and the statistics of the ratio.

    `scores` are the (2, n) log-probabilities and entropies, and `d_scores` gets the loss's gradient with respect to
    them.
    """
    low, high, weight = f32(1 - clip_range), f32(1 + clip_range), f32(share)
    surrogate: Any = 0.0
    entropy: Any = 0.0
    kl = outside = 0.0
    for i in range(scores.shape[1]):
        log_ratio, advantage = scores[0, i] - stored[OLD_LOG_PROB, first + i], stored[ADVANTAGE, first + i]
        ratio = math.exp(log_ratio)
        kl += (ratio - f32(1)) - log_ratio
        outside += abs(ratio - f32(1)) > f32(clip_range)
        slope = f32(0)
        if clipped:
            free, held = advantage * ratio, advantage * min(max(ratio, low), high)
            surrogate += held if held < free else free
            slope = free if low <= ratio <= high or not held <= free else f32(0)
        entropy += scores[1, i] if with_entropy else f32(0)
        d_scores[0, i] = -weight * slope
        d_scores[1, i] = -weight * f32(ent_coef) if with_entropy else f32(0)
    stats[POLICY_LOSS] -= share * surrogate
    stats[ENTROPY_LOSS] -= share * entropy
    stats[KL] += share * kl
    stats[CLIP_FRACTION] += share * outside
    stats[LOSS] -= share * (surrogate + ent_coef * entropy)


@kernel
def critic_loss(
    stored: np.ndarray,
    first: int,
    values: np.ndarray,
    clip_range: float,
    vf_coef: float,
    share: float,
    d_values: np.ndarray,
    stats: np.ndarray,
) -> None:
    """The squared error of (n, 1) values, with its gradient in `d_values`. A `clip_range` of infinity clips nothing."""
    limit, squares = f32(clip_range), 0.0
    for i in range(len(values)):
        value, old = values[i, 0], stored[OLD_VALUE, first + i]
        held = abs(value - old) > limit
        error = (old + min(max(value - old, -limit), limit) if held else value) - stored[RETURN, first + i]
        squares += error * error
        d_values[i, 0] = f32(0) if held else f32(2 * vf_coef * share) * error
    stats[VALUE_LOSS] += share * squares
    stats[LOSS] += share * vf_coef * squares


@kernel
def gae(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, dones: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """`maths.gae` for (steps, n_envs) arrays."""
    steps, n_envs = rewards.shape
    advantages = np.zeros((steps + 1, n_envs), np.float32)
    discount, decay = f32(gamma), f32(gamma * gae_lambda)
    for step in range(steps - 1, -1, -1):
        for env in range(n_envs):
            running = f32(0) if dones[step, env] else f32(1)
            delta = rewards[step, env] + discount * next_values[step, env] * running - values[step, env]
            advantages[step, env] = delta + decay * running * advantages[step + 1, env]
    return advantages[:steps]


def advantages_of(rollout: GaeInputs) -> Tensor:
    floats = (part.float().contiguous().numpy() for part in (rollout.rewards, rollout.values, rollout.next_values))
    dones = rollout.dones.contiguous().numpy()
    return torch.from_numpy(gae(*floats, dones, float(rollout.gamma), float(rollout.gae_lambda)))
