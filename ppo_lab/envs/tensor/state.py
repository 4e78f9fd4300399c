"""Saves and restores the running episodes of tensor environments, for checkpoints. Others restart their episodes."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from stable_baselines3.common import vec_env as sb3

from ppo_lab.envs.tensor.vec_env import TensorVecEnv
from ppo_lab.envs.wrappers import frame_stacks, layers
from ppo_lab.utils.trees import tree_map

_OF_BATCHED_ENV = ("state", "observations", "steps", "returns")
# What each wrapper remembers of the running episodes.
_OF_WRAPPER: dict[type, tuple[str, ...]] = {
    sb3.VecNormalize: ("returns", "old_obs"),
    sb3.VecMonitor: ("episode_returns", "episode_lengths"),
    sb3.VecFrameStack: (),
    sb3.VecTransposeImage: (),
    sb3.VecCheckNan: (),
}


def capture_env_state(env: sb3.VecEnv) -> dict[str, Any] | None:
    """The state of the environments and their wrappers.

    None unless they are tensor environments under known wrappers.
    """
    if (base := _tensor_base(env)) is None:
        return None
    replicas = base.batched
    return {
        "device": replicas.device.type,
        "layers": [type(each).__name__ for each in layers(env)],
        "generator": replicas.generator.get_state(),
        "replicas": {name: tree_map(torch.clone, getattr(replicas, name)) for name in _OF_BATCHED_ENV},
        "wrappers": [deepcopy(getattr(owner, name)) for owner, name in _wrapper_fields(env)],
    }


def restore_env_state(env: sb3.VecEnv, saved: dict[str, Any] | None) -> bool:
    """Restore what `capture_env_state` returned, and say whether that was possible.

    It needs the same device and wrappers.
    """
    base = _tensor_base(env)
    if base is None or saved is None or saved["device"] != base.device.type:
        return False
    if saved["layers"] != [type(each).__name__ for each in layers(env)]:
        return False
    for name in _OF_BATCHED_ENV:
        tree_map(torch.Tensor.copy_, getattr(base.batched, name), saved["replicas"][name])
    base.batched.generator.set_state(saved["generator"])
    base._reset_seeds()
    for (owner, name), value in zip(_wrapper_fields(env), saved["wrappers"], strict=True):
        setattr(owner, name, deepcopy(value))
    return True


def _tensor_base(env: sb3.VecEnv) -> TensorVecEnv | None:
    base = env.unwrapped
    return base if isinstance(base, TensorVecEnv) and all(type(each) in _OF_WRAPPER for each in layers(env)) else None


def _wrapper_fields(env: sb3.VecEnv) -> Iterator[tuple[Any, str]]:
    for wrapper in layers(env):
        yield from ((wrapper, name) for name in _OF_WRAPPER[type(wrapper)])
        if isinstance(wrapper, sb3.VecFrameStack):
            yield from ((stack, "stacked_obs") for stack in frame_stacks(wrapper))
