"""Chooses the device that a model trains on."""

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import get_device
from torch import nn

from ppo_lab.engines.table import ENGINES
from ppo_lab.errors import UsageError
from ppo_lab.policy.recurrent import actor_critic_of

# Up to this product of parameters and minibatch size, a GPU gains too little to give up a sweep's job on each core.
SMALL_STEP = 2**23


def device_for_engine(engine: str, device: torch.device | str) -> torch.device | None:
    """The device that the user or a named engine determines. None means that `prefers_cpu` decides."""
    try:
        asked = None if device == "auto" else torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(f"device must be auto, cpu, cuda or another torch device, not {device!r}.") from None
    needed = ENGINES[engine].device if engine in ENGINES else None
    if needed == "cuda" and not torch.cuda.is_available():
        raise UsageError(f"The engine {engine} needs a CUDA device, and torch finds none. Try rehearsal or auto.")
    if needed is not None and asked is not None and asked.type != needed:
        raise UsageError(f"The engine {engine} runs on {needed}, not on {asked}.")
    if engine == "auto" and asked is None and torch.cuda.is_available():
        return None
    return get_device(asked or needed or "auto")


def prefers_cpu(policy: ActorCriticPolicy, batch_size: int, precision: str) -> bool:
    """Whether the policy is an MLP so small that a GPU would spend its time on launches and waits."""
    if precision != "fp32" or batch_size * sum(parameter.numel() for parameter in policy.parameters()) > SMALL_STEP:
        return False
    networks = actor_critic_of(policy)
    is_mlp = not any(isinstance(module, (nn.modules.conv._ConvNd, nn.RNNBase)) for module in networks.modules)
    return is_mlp and not networks.runs_users_code
