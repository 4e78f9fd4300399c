"""Translates the spaces that SB3 refuses or misreads into ones that it handles."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ppo_lab.policy.action_parts import flat_space, is_hybrid, structured

Convert = Callable[[Any], Any]


def _same(value: Any) -> Any:
    return value


class SpaceTranslation(NamedTuple):
    """The spaces that the policy and the buffer have, and the conversions between those and the environment's.

    `to_policy` converts observations, and `to_env` actions. Both take a single item or a batch.
    """

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    to_policy: Convert
    to_env: Convert

    @property
    def needed(self) -> bool:
        return self.changes_observations or self.to_env is not _same

    @property
    def changes_observations(self) -> bool:
        return self.to_policy is not _same


def translate(observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> SpaceTranslation:
    """Make discrete values count from 0, and flatten discrete arrays and hybrid actions.

    A tuple of observations becomes a dict keyed "0", "1", ...
    """
    observations, to_policy = _observations(observation_space)
    actions, to_env = _actions(action_space)
    return SpaceTranslation(observations, actions, to_policy, to_env)


def _observations(space: spaces.Space[Any], in_tuple: bool = False) -> tuple[spaces.Space[Any], Convert]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        is_tuple = isinstance(space, spaces.Tuple)
        items: Any = enumerate(space.spaces) if isinstance(space, spaces.Tuple) else space.spaces.items()
        parts = {key: _observations(part, is_tuple) for key, part in items}
        if not is_tuple and all(convert is _same for _, convert in parts.values()):
            return space, _same
        named = spaces.Dict([(str(key), part) for key, (part, _) in parts.items()])
        return named, lambda value: {
            str(key): convert(np.asarray(value[key])) for key, (_, convert) in parts.items() if is_tuple or key in value
        }
    if isinstance(space, spaces.Discrete) and space.start != 0:
        start = int(space.start)
        return spaces.Discrete(int(space.n)), lambda value: np.asarray(value, dtype=np.int64) - start
    if isinstance(space, spaces.MultiDiscrete) and _is_shifted_or_nested(space):
        starts = space.start
        return spaces.MultiDiscrete(space.nvec.ravel()), lambda value: _flat(np.asarray(value) - starts, starts.ndim)
    if in_tuple and _is_channels_last_image(space):  # SB3 transposes images only in a Box or a Dict
        height, width, channels = space.shape or ()
        return spaces.Box(0, 255, (channels, height, width), np.uint8), lambda value: np.moveaxis(value, -1, -3)
    return space, _same


def _actions(space: spaces.Space[Any]) -> tuple[spaces.Space[Any], Convert]:
    shape = space.shape or ()
    if is_hybrid(space):
        return flat_space(space), partial(structured, space)
    if isinstance(space, spaces.Discrete) and space.start != 0:
        return spaces.Discrete(int(space.n)), lambda value: (value + int(space.start)).astype(space.dtype)
    if isinstance(space, spaces.MultiDiscrete) and _is_shifted_or_nested(space):
        flat = spaces.MultiDiscrete(space.nvec.ravel())
        return flat, lambda value: (value.reshape(*value.shape[:-1], *shape) + space.start).astype(space.dtype)
    if isinstance(space, spaces.MultiBinary) and not isinstance(space.n, int):
        bits = spaces.MultiBinary(int(np.prod(shape)))
        return bits, lambda value: value.reshape(*value.shape[:-1], *shape).astype(np.int8)
    return space, _same


def _is_shifted_or_nested(space: spaces.MultiDiscrete) -> bool:
    return space.nvec.ndim != 1 or bool(space.start.any())


def _flat(value: np.ndarray, ndim: int) -> np.ndarray:
    return value.reshape(*value.shape[: value.ndim - ndim], -1)


def _is_channels_last_image(space: spaces.Space[Any]) -> bool:
    from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

    return isinstance(space, spaces.Box) and is_image_space(space) and not is_image_space_channels_first(space)
