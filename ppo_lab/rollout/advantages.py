"""From a finished rollout to its advantages and returns.

The equation of GAE is `maths.gae_by_steps`. The fast engines use `maths.gae` and `engines.kernels.losses.gae`, which
are tested against it.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from torch import Tensor

from ppo_lab.engines.selector import EngineSelector
from ppo_lab.variant.batch import Rollout


def estimate_advantages(
    buffer: RolloutBuffer, last_values: Tensor, last_dones: Any, engines: EngineSelector
) -> tuple[Tensor, Tensor]:
    """(steps, n_envs) advantages and returns: the variant's if it has an `advantages` hook, and else the engine's GAE.

    `last_values` belong to the observations after the last step, and `last_dones` say which episodes ended there.
    """
    values, variant = torch.as_tensor(buffer.values), engines.context.variant
    next_values = torch.cat([values[1:], last_values.detach().to(values.device).reshape(1, -1)])
    last = torch.as_tensor(last_dones, device=values.device).reshape(1, -1)
    dones = torch.cat([torch.as_tensor(buffer.episode_starts[1:]) != 0, last != 0])
    rewards = torch.as_tensor(buffer.rewards, dtype=torch.float32)
    rollout = Rollout(rewards, values, next_values, dones, buffer.gamma, buffer.gae_lambda)
    if not variant.replaces("advantages"):
        advantages = engines.advantages(rollout)
        return advantages, advantages + values
    device = engines.networks.device  # the hook gets copies, so that it cannot change the buffer
    copies: Any = {name: part.to(device, copy=True) for name, part in vars(rollout).items() if torch.is_tensor(part)}
    return variant.advantages(replace(rollout, **copies))


def explained_variance(values: Any, returns: Any) -> float:
    """1 - Var(returns - values) / Var(returns), for arrays or tensors. It is NaN if the returns are all the same."""

    def variance(samples: Any) -> Any:
        return ((samples - samples.mean()) ** 2).mean()

    with np.errstate(all="ignore"):
        explained = float(1 - variance(returns - values) / variance(returns))
    return explained if math.isfinite(explained) else math.nan
