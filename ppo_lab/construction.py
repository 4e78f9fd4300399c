"""Builds a model's policy and rollout buffer on the device where it will train, if the rollout fits in its memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import signature
from typing import Any, TypeVar, cast

import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.vec_env import VecEnv

from ppo_lab.engines.device import device_for_engine, prefers_cpu
from ppo_lab.envs.simulator.vec_env import SimulatorVecEnv
from ppo_lab.envs.tensor.on_device import OnDeviceVecEnv
from ppo_lab.errors import UsageError
from ppo_lab.policy.action_parts import flat_space, is_hybrid
from ppo_lab.policy.building import (
    ACTOR_ONLY,
    MULTI_INPUT,
    POLICIES,
    RECURRENT,
    PolicyBuilder,
    is_maskable,
    is_recurrent,
    name_of,
)
from ppo_lab.policy.memory import MemoryMaker
from ppo_lab.policy.sequences import state_shape
from ppo_lab.policy.small_images import with_extractor_that_fits
from ppo_lab.policy.spaces import SpaceTranslation
from ppo_lab.runs.model import WholeModel
from ppo_lab.settings.rules import max_steps
from ppo_lab.training.rollout.buffer import Buffer, DictBuffer, replaced_method
from ppo_lab.training.rollout.buffer_choice import replace_buffer
from ppo_lab.utils.memory import available_bytes
from ppo_lab.utils.trees import leaves, space_tree
from ppo_lab.variant.combined import setting_defaults_of

# Our buffer for each of those that SB3 and sb3-contrib make by default.
_OUR_BUFFERS: dict[type, type[Buffer]] = {
    **dict.fromkeys((RolloutBuffer, MaskableRolloutBuffer), Buffer),
    **dict.fromkeys((DictRolloutBuffer, MaskableDictRolloutBuffer), DictBuffer),
}
Constructor = TypeVar("Constructor", bound=Callable[..., None])


def with_variants_defaults(init: Constructor) -> Constructor:
    """Make a constructor take the arguments that it is not given from the variant's `setting_defaults`."""
    positions = list(signature(init).parameters)

    @wraps(init)
    def construct(*args: Any, **kwargs: Any) -> None:
        defaults = setting_defaults_of(kwargs["variant"], kwargs.get("variant_kwargs")) if "variant" in kwargs else {}
        init(*args, **{name: value for name, value in defaults.items() if name not in positions[: len(args)]} | kwargs)

    return cast(Constructor, construct)


@contextmanager
def accepting_hybrid_actions(model: WholeModel) -> Iterator[None]:
    """A context for SB3's constructor, which refuses a hybrid action space. It is shown the flat one instead."""
    wrap, hidden = model._wrap_env, []

    def wrap_and_flatten(*args: Any) -> Any:
        env = wrap(*args)
        if is_hybrid(space := env.action_space):
            env.action_space = flat_space(space)
            hidden.append((env, space))
        return env

    vars(model)["_wrap_env"] = wrap_and_flatten
    try:
        yield
    finally:
        del vars(model)["_wrap_env"]
        for env, space in hidden:
            env.action_space = model.action_space = space


def fit_policy_to_env(policy: Any, env: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `PPO` that follow from a simulator's groups of observations. What the user has `given` wins."""
    base = env.unwrapped if isinstance(env, VecEnv) else None
    if not isinstance(base, SimulatorVecEnv):
        return {}
    keywords, space = given["policy_kwargs"] or {}, env.observation_space
    if keywords.get("squash_output") and base.groups:
        raise UsageError("squash_output needs bounds on the actions, and rsl_rl's interface has none.")
    if not isinstance(space, spaces.Dict):
        return {}
    found: dict[str, Any] = (
        {"policy": name_of(MULTI_INPUT[POLICIES[policy]])} if POLICIES.get(policy) in MULTI_INPUT else {}
    )
    if base.groups and not given["critic_only"]:
        found["critic_only"] = [key for key in space.spaces if key not in base.groups["actor"]]
    if actor_only := [key for key in base.groups.get("actor", ()) if key not in base.groups["critic"]]:
        found["policy_kwargs"] = {ACTOR_ONLY: actor_only} | keywords
    return found


def build_policy_and_buffer(
    model: WholeModel,
    asked_device: torch.device | str,
    translation: SpaceTranslation,
    sb3_setup: Callable[[], None],
    sees_rollouts: bool,
    memory: MemoryMaker | None,
) -> str:
    """Returns a remark on the choice of device, for the log, or "".

    `sb3_setup` is SB3's `_setup_model`. For a variant that `sees_rollouts`, tensor rollouts keep each next observation,
    as a simulator's always do.
    """
    base = None if model.env is None else model.env.unwrapped
    device = device_for_engine(model.engine, asked_device)
    if device is None and isinstance(base, OnDeviceVecEnv):
        device = base.device
    model.device = device or torch.device("cpu")
    steps = max_steps(model.n_steps, model.max_mult)
    place = model.device if isinstance(base, OnDeviceVecEnv) else torch.device("cpu")
    keeps_next = isinstance(base, SimulatorVecEnv) or (sees_rollouts and isinstance(base, OnDeviceVecEnv))
    extra = _observation_bytes(translation[0]) if keeps_next else 0
    if base is not None:  # a model that only predicts never fills its buffer
        check_rollout_memory(steps, model.n_envs, *translation[:2], place, extra)
    _build_on_translated_spaces(model, translation, sb3_setup, memory)
    if base is not None and is_recurrent(model.policy_class):
        extra += 4 * math.prod(state_shape(model.policy))
        check_rollout_memory(steps, model.n_envs, *translation[:2], place, extra)
    # Only the buffer is replaced. `rollout_buffer_class` is saved, and must stay a class that plain SB3 can load.
    kind = _OUR_BUFFERS.get(type(model.rollout_buffer))
    if kind is not None and not replaced_method(model.rollout_buffer):
        replace_buffer(model, kind)
    if device is not None:
        lacks_cuda = str(asked_device).startswith("cuda") and device.type == "cpu"
        return "; CUDA was asked for, and torch finds none" if lacks_cuda else ""
    if prefers_cpu(model.policy, model.batch_size, model.precision):
        return "; so small an MLP gains little from the GPU"
    model.device = model.rollout_buffer.device = torch.device("cuda")
    model.policy.to(model.device)
    if model.seed is not None:  # SB3's seeding sets these on CUDA
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    return ""


def _build_on_translated_spaces(
    model: WholeModel, translation: SpaceTranslation, sb3_setup: Callable[[], None], memory: MemoryMaker | None
) -> None:
    """The policy and the buffer get the translated spaces. The model keeps the environment's own."""
    own: Any = model.observation_space, model.action_space
    kind: Any = model.policy_class
    if isinstance(own[0], spaces.Tuple):
        kind = MULTI_INPUT.get(kind, kind)
    if memory is not None:
        kind = RECURRENT.get(kind, kind)
    if is_maskable(kind) and model.rollout_buffer_class is None:  # sb3-contrib needs its own in a file
        is_dict = isinstance(translation.observation_space, spaces.Dict)
        model.rollout_buffer_class = MaskableDictRolloutBuffer if is_dict else MaskableRolloutBuffer
    model.policy_kwargs = with_extractor_that_fits(kind, translation.observation_space, model.policy_kwargs)
    model.observation_space, model.action_space = translation[:2]
    vars(model)["policy_class"] = PolicyBuilder(kind, own[1], model.critic_only, memory)
    try:
        sb3_setup()
    finally:
        (model.observation_space, model.action_space), model.policy_class = own, kind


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
    observation = _observation_bytes(observation_space)
    needed = steps * n_envs * (observation + 8 * get_action_dim(action_space) + _BOOKKEEPING_BYTES)
    if device.type == "cuda":
        needed += n_envs * (steps * _GPU_SHUFFLE_BYTES + _GPU_ACTING_BYTES) + _GPU_WORKSPACE_BYTES
    return needed


def check_rollout_memory(
    steps: int,
    n_envs: int,
    observation_space: spaces.Space[Any],
    action_space: spaces.Space[Any],
    device: torch.device,
    extra_bytes: int = 0,
) -> None:
    """Refuse a rollout that cannot fit, before it is filled. `extra_bytes` are what else a sample holds."""
    needed = bytes_needed(steps, n_envs, observation_space, action_space, device) + steps * n_envs * extra_bytes
    if needed > (free := available_bytes(device)):
        raise UsageError(
            f"A rollout of {steps:,} steps by {n_envs:,} environments needs {needed / 2**30:,.1f} GiB, and "
            f"{free / 2**30:,.1f} GiB are free on {device}. Lower n_steps, n_envs or max_mult."
        )


def _observation_bytes(space: spaces.Space[Any]) -> int:
    return sum(math.prod(part.shape) * part.dtype.itemsize for part in leaves(space_tree(space)))
