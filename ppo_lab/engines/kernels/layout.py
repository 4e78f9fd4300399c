"""Reads an SB3 policy as two lists of dense layers, or says why the kernels cannot run it."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from ppo_lab.errors import UnsupportedError
from ppo_lab.policy.actor_critic import ActorCritic
from ppo_lab.policy.building import is_maskable
from ppo_lab.policy.critic_only import ActorExtractor
from ppo_lab.policy.hybrid import HybridDistribution
from ppo_lab.utils.trees import Tree

Encoder = Callable[[Tree], np.ndarray]


class Layer(NamedTuple):
    """A linear layer, and the activation that follows it, if any."""

    linear: nn.Linear
    activation: type[nn.Module] | None


def read_layers(networks: ActorCritic) -> tuple[list[Layer], list[Layer]]:
    """The actor's layers and the critic's. Raises `UnsupportedError` unless both are MLPs with Tanh or ReLU."""
    policy = networks.policy
    if networks.custom_reason:
        raise UnsupportedError(networks.custom_reason)
    features = {
        "action masks": networks.mask_size or is_maskable(type(policy)),
        "an LSTM": networks.lstm_state_shape,
        "hybrid actions": isinstance(policy.action_dist, HybridDistribution),
        "critic-only keys": isinstance(policy.pi_features_extractor, ActorExtractor),
    }
    if used := [name for name, is_used in features.items() if is_used]:
        raise UnsupportedError(f"the CPU kernels cannot run a policy with {' and '.join(used)}")
    if networks.heads.owners:
        raise UnsupportedError(f"the CPU kernels cannot run a variant's {' and '.join(networks.heads.owners)}")
    if networks.device.type != "cpu":
        raise UnsupportedError(f"the policy is on {networks.device}")
    if networks.bf16:
        raise UnsupportedError("the CPU kernels compute in fp32")
    for extractor in (policy.pi_features_extractor, policy.vf_features_extractor):
        for module in extractor.modules():
            if type(module) not in (FlattenExtractor, CombinedExtractor, nn.ModuleDict, nn.Flatten):
                raise UnsupportedError(f"the CPU kernels run MLPs only, and the policy has a {type(module).__name__}")
    actor = _dense_layers([policy.mlp_extractor.policy_net, policy.action_net])
    critic = _dense_layers([policy.mlp_extractor.value_net, policy.value_net])
    for parameter in policy.parameters():
        if parameter.dtype != torch.float32 or not parameter.is_contiguous():
            raise UnsupportedError("the CPU kernels need contiguous float32 parameters")
    spans = sorted((each.data_ptr(), each.nbytes) for each in policy.parameters() if each.numel())
    if any(start + size > following for (start, size), (following, _) in pairwise(spans)):
        raise UnsupportedError("two of the policy's parameters share memory")
    _check_widths(actor, policy.features_dim, None)
    _check_widths(critic, policy.features_dim, 1)
    return actor, critic


def _dense_layers(modules: list[nn.Module]) -> list[Layer]:
    layers: list[Layer] = []
    while modules:
        module, *modules = modules
        kind = type(module)
        if type(module) is nn.Sequential:
            modules = [*module, *modules]
        elif type(module) is nn.Linear and module.bias is not None:
            layers.append(Layer(module, None))
        elif kind in (nn.Tanh, nn.ReLU) and layers and layers[-1].activation is None and modules:
            layers[-1] = Layer(layers[-1].linear, kind)
        elif kind is not nn.Identity:
            raise UnsupportedError(
                f"the CPU kernels have Linear, Tanh and ReLU layers, and the policy has a {kind.__name__}"
            )
    return layers


def _check_widths(layers: list[Layer], width: int, last: int | None) -> None:
    """Check that the layers fit together. The kernels use these sizes on raw memory, without bounds checks."""
    for linear, _ in layers:
        if linear.weight.shape[1:] != (width,) or linear.bias.shape != linear.weight.shape[:1]:
            raise UnsupportedError("the widths of the policy's layers do not match")
        width = len(linear.weight)
    if not layers or last not in (None, width):
        raise UnsupportedError("the widths of the policy's layers do not match")


def encoder_for(space: spaces.Space[Any], normalize_images: bool) -> Encoder:
    """A function that does SB3's preprocessing: from observations to a contiguous float32 (n, features) array."""
    if isinstance(space, spaces.Dict):
        parts = {key: encoder_for(part, normalize_images) for key, part in space.spaces.items()}
        return lambda batch: np.concatenate([encode(batch[key]) for key, encode in parts.items()], axis=1)
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        sizes = np.reshape(space.n if isinstance(space, spaces.Discrete) else space.nvec, -1).astype(np.int64)
        return lambda batch: _one_hot(np.reshape(batch, (len(batch), -1)).astype(np.int64), sizes)
    if normalize_images and is_image_space(space):
        return lambda batch: _flatten(batch) / np.float32(255)
    return _flatten


def _flatten(batch: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(batch, dtype=np.float32).reshape(len(batch), -1)


def _one_hot(batch: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    if ((batch < 0) | (batch >= sizes)).any():
        raise ValueError(f"An observation lies outside its discrete space of size {sizes.tolist()}.")
    features = np.zeros((len(batch), sizes.sum()), np.float32)
    features[np.arange(len(batch))[:, None], batch + (sizes.cumsum() - sizes)] = 1
    return features
