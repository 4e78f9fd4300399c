"""Builds a model's policy and rollout buffer on the device where it will train, if the rollout fits in its memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import get_action_dim

from ppo_lab.engines.device import device_for_engine, prefers_cpu
from ppo_lab.envs.tensor.device_env import why_not_on_device
from ppo_lab.envs.tensor.vec_env import TensorVecEnv
from ppo_lab.errors import UsageError
from ppo_lab.policy.spaces import SpaceTranslation
from ppo_lab.rollout.buffer import Buffer, DictBuffer, replaced_method
from ppo_lab.rollout.tensor_buffer import TensorBuffer
from ppo_lab.settings.rules import max_steps
from ppo_lab.utils.memory import available_bytes
from ppo_lab.utils.trees import leaves, space_tree

if TYPE_CHECKING:
    from ppo_lab.algorithm import PPO


def build_policy_and_buffer(
    model: PPO, asked_device: torch.device | str, translation: SpaceTranslation, sb3_setup: Callable[[], None]
) -> str:
    """`sb3_setup` is SB3's `_setup_model`. Returns a remark on the choice of device, for the log, or ""."""
    base = None if model.env is None else model.env.unwrapped
    device = device_for_engine(model.engine, asked_device)
    if device is None and isinstance(base, TensorVecEnv):
        device = base.device
    model.device = device or torch.device("cpu")
    if base is not None:  # a model that only predicts never fills its buffer
        place = model.device if isinstance(base, TensorVecEnv) else torch.device("cpu")
        check_rollout_memory(max_steps(model.n_steps, model.max_mult), model.n_envs, *translation[:2], place)
    _build_on_translated_spaces(model, translation, sb3_setup)
    # Only the buffer is replaced. `rollout_buffer_class` is saved, and must stay a class that plain SB3 can load.
    kind = {RolloutBuffer: Buffer, DictRolloutBuffer: DictBuffer}.get(type(model.rollout_buffer))
    if kind is not None and not replaced_method(model.rollout_buffer):
        replace_buffer(model, kind)
    if device is not None:
        lacks_cuda = str(asked_device).startswith("cuda") and device.type == "cpu"
        return "; CUDA was asked for, and torch finds none" if lacks_cuda else ""
    if prefers_cpu(model.policy, model.batch_size, model.precision):
        return "; so small an MLP trains faster here than on the GPU"
    model.device = model.rollout_buffer.device = torch.device("cuda")
    model.policy.to(model.device)
    if model.seed is not None:  # SB3's seeding sets these on CUDA
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    return ""


def fit_buffer_to_env(model: PPO, translation: SpaceTranslation) -> str | None:
    """Give the model a `TensorBuffer` if it can collect on the device, and a NumPy buffer if not.

    If a tensor environment has to be stepped through the host, returns the reason.
    """
    assert model.env is not None
    base, old, reason = model.env.unwrapped, model.rollout_buffer, None
    if isinstance(base, TensorVecEnv):
        if base.follow_device(model.device):
            model._last_obs = None
        reason = why_not_on_device(model.env)
        if reason is None and base.device.type != model.device.type:
            reason = f"it is on {base.device}, and the model on {model.device}"
        if reason is None and translation.needed:
            reason = "its spaces must be translated for SB3's policies"
    on_device = isinstance(base, TensorVecEnv) and reason is None
    if on_device != isinstance(old, TensorBuffer):
        on_host = DictBuffer if isinstance(old.observation_space, spaces.Dict) else Buffer
        replace_buffer(model, TensorBuffer if on_device else on_host)
    return reason


def replace_buffer(model: PPO, kind: type[Buffer]) -> None:
    old = model.rollout_buffer
    both_spaces = old.observation_space, old.action_space
    model.rollout_buffer = kind(model.n_steps, *both_spaces, model.device, old.gae_lambda, old.gamma, model.n_envs)


def _build_on_translated_spaces(model: PPO, translation: SpaceTranslation, sb3_setup: Callable[[], None]) -> None:
    """The policy and the buffer get the translated spaces. The model keeps the environment's own."""
    own: Any = model.observation_space, model.action_space
    if isinstance(own[0], spaces.Tuple) and model.policy_class in (ActorCriticPolicy, ActorCriticCnnPolicy):
        model.policy_class = MultiInputActorCriticPolicy
    model.observation_space, model.action_space = translation[:2]
    try:
        sb3_setup()
    finally:
        model.observation_space, model.action_space = own


# Per sample: rewards, values, log-probabilities, advantages, returns, flags, their working copies, and indices.
_BOOKKEEPING_BYTES = 80
# A GPU shuffles by sorting random keys, and cuBLAS takes a workspace for each stream and thread.
_GPU_SHUFFLE_BYTES, _GPU_WORKSPACE_BYTES = 24, 2**27
# Per environment on a GPU: the default policy's activations while it acts.
_GPU_ACTING_BYTES = 1024


def bytes_needed(
    steps: int, n_envs: int, observation_space: spaces.Space[Any], action_space: spaces.Space[Any], device: torch.device
) -> int:
    """An estimate of the peak memory, from collecting a rollout to training on it."""
    parts = leaves(space_tree(observation_space))
    observation = sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
    needed = steps * n_envs * (observation + 8 * get_action_dim(action_space) + _BOOKKEEPING_BYTES)
    if device.type == "cuda":
        needed += n_envs * (steps * _GPU_SHUFFLE_BYTES + _GPU_ACTING_BYTES) + _GPU_WORKSPACE_BYTES
    return needed


def check_rollout_memory(
    steps: int, n_envs: int, observation_space: spaces.Space[Any], action_space: spaces.Space[Any], device: torch.device
) -> None:
    """Refuse a rollout that cannot fit, before any of it is allocated."""
    needed = bytes_needed(steps, n_envs, observation_space, action_space, device)
    if needed > (free := available_bytes(device)):
        raise UsageError(
            f"A rollout of {steps:,} steps by {n_envs:,} environments needs {needed / 2**30:,.1f} GiB, and "
            f"{free / 2**30:,.1f} GiB are free on {device}. Lower n_steps, n_envs or max_mult."
        )
