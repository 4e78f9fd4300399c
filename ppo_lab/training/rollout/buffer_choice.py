"""Gives a model the kind of buffer that suits its environments."""

import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from ppo_lab.envs.tensor.device_env import why_not_on_device
from ppo_lab.envs.tensor.on_device import OnDeviceVecEnv
from ppo_lab.policy.action_parts import is_hybrid
from ppo_lab.policy.spaces import SpaceTranslation
from ppo_lab.training.model import Model
from ppo_lab.training.rollout.buffer import Buffer, DictBuffer
from ppo_lab.training.rollout.tensor_buffer import TensorBuffer


def fit_buffer_to_env(model: Model, translation: SpaceTranslation) -> str | None:
    """Give the model a `TensorBuffer` if it can collect on the device, and a NumPy buffer if not.

    If a tensor environment or a simulator has to be stepped through the host, returns the reason.
    """
    assert model.env is not None
    base, old, reason = model.env.unwrapped, model.rollout_buffer, None
    if isinstance(base, OnDeviceVecEnv):
        if base.follow_device(model.device):
            model._last_obs = None
        reason = why_not_on_device(model.env)
        if reason is None and _indexed(base.device) != _indexed(model.device):
            reason = f"it is on {base.device}, and the model on {model.device}"
        is_translated = translation.changes_observations if is_hybrid(model.action_space) else translation.needed
        if reason is None and is_translated:
            reason = "its spaces must be translated for SB3's policies"
    on_device = isinstance(base, OnDeviceVecEnv) and reason is None
    if on_device != isinstance(old, TensorBuffer):
        on_host = DictBuffer if isinstance(old.observation_space, spaces.Dict) else Buffer
        replace_buffer(model, TensorBuffer if on_device else on_host)
    return reason


def replace_buffer(model: Model, kind: type[RolloutBuffer]) -> RolloutBuffer:
    old = model.rollout_buffer
    both_spaces = old.observation_space, old.action_space
    model.rollout_buffer = kind(model.n_steps, *both_spaces, model.device, old.gae_lambda, old.gamma, model.n_envs)
    return model.rollout_buffer


def _indexed(device: torch.device) -> tuple[str, int]:
    is_current = device.type == "cuda" and device.index is None
    return device.type, torch.cuda.current_device() if is_current else device.index or 0
