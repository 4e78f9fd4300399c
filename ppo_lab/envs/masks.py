"""Gets action masks from environments: from `action_masks()`, or else from an info, or else from an observation."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices

from ppo_lab.envs.arrays import Info
from ppo_lab.envs.gaps import gaps_of
from ppo_lab.envs.vector import GymnasiumVecEnv
from ppo_lab.envs.wrappers import layers
from ppo_lab.errors import UsageError
from ppo_lab.policy.action_parts import choices_of
from ppo_lab.policy.masking import MaskCheck

METHOD, KEY = "action_masks", "action_mask"

# For each `VecEnv` with masks in its infos: its `reset_infos` at the last step, and each environment's latest info.
_noted: WeakKeyDictionary[VecEnv, tuple[list[Info], list[Info]]] = WeakKeyDictionary()


def latest_infos(env: VecEnv) -> list[Info]:
    """The info that came with each environment's current observation, from a step or from a reset."""
    resets = env.reset_infos
    seen, infos = _noted.get(env, (resets, resets))
    return [info if old is new else new for old, new, info in zip(seen, resets, infos, strict=True)]


def note_infos(env: VecEnv, infos: Sequence[Info], dones: np.ndarray, active: np.ndarray | None = None) -> None:
    """Call this after each step, for `latest_infos`."""
    resets, before = env.reset_infos, None if active is None else latest_infos(env)
    if isinstance(resets, list):  # a later reset is known by its new dict, and an environment may reuse its own
        resets[:] = map(dict, resets)
    latest = [reset if done else info for reset, done, info in zip(resets, dones, infos, strict=True)]
    if before is not None and active is not None:
        latest = [new if stepped else old for new, stepped, old in zip(latest, active, before, strict=True)]
    _noted[env] = list(resets), latest


class BackendWithMasks(VecEnv):
    """The base of our backends. They answer `env_method("action_masks")`, as sb3-contrib asks, from any source."""

    _was_reset = False

    @abstractmethod
    def has_mask_method(self) -> bool:
        """Whether the environments themselves have `action_masks`."""

    @abstractmethod
    def _call_mask_method(self) -> Sequence[Any]:
        """Its result for each environment."""

    @abstractmethod
    def _latest_observations(self) -> Mapping[Any, Any]:
        """The (n_envs, ...) arrays of a dict observation."""

    def _offers_masks(self) -> bool:
        if self.has_mask_method() or _has_mask_key(self):
            return True
        if not self._was_reset:  # only a reset shows the keys of an info
            seeds, options = self._seeds, self._options
            self.reset()
            self._seeds, self._options = seeds, options
        return KEY in self.reset_infos[0]

    def _answers(self, method: str, args: Any, kwargs: Any) -> bool:
        """Whether `_masks` answers this call of `env_method`."""
        return method == METHOD and not args and not kwargs and self._offers_masks()

    def _masks(self, indices: VecEnvIndices) -> list[Any]:
        if self.has_mask_method():
            masks = self._call_mask_method()
        elif KEY in self.reset_infos[0]:
            masks = [info.get(KEY) for info in latest_infos(self)]
        else:
            masks = self._latest_observations()[KEY].copy()
        return [masks[index] for index in self._get_indices(int(indices) if isinstance(indices, Integral) else indices)]

    def _note_infos(self, infos: Sequence[Info], dones: np.ndarray) -> None:
        """Call this after a step of all environments."""
        if KEY in self.reset_infos[0]:
            note_infos(self, infos, dones)


class MaskReader:
    """Reads the masks of a `VecEnv` that has been reset, for training and for evaluation."""

    def __init__(self, env: VecEnv) -> None:
        self._env, self._check = env, MaskCheck(env.action_space)
        self._has_infos = next((each for each in (*layers(env), env.unwrapped) if KEY in _first_reset_info(each)), None)
        self._method = _mask_method(env)
        if self._method is None and self._has_infos is None and not _has_mask_key(env):
            raise UsageError(
                f"action_masks is on, and the environment offers no masks. Give it a method {METHOD}(), or put them "
                f"under {KEY!r} in the info of both reset and step, or in a Dict observation."
            )

    def read(self, observations: Any, when: str) -> np.ndarray:
        """(n_envs, choices) booleans for these observations, which are the latest. `when` is for a message."""
        if self._method is not None:
            masks = self._from_method(self._method)
        elif self._has_infos is not None:
            masks = [info.get(KEY) for info in latest_infos(self._has_infos)]
        else:
            masks = list(self._raw_key(observations))
        if (gaps := gaps_of(self._env)) is not None:
            for env in np.flatnonzero(~gaps.acting):  # the next step ignores their actions
                masks[env] = np.ones(self._check.size, bool)
        return self._check(masks, when)

    def note_step(self, infos: Sequence[Info], dones: np.ndarray, active: np.ndarray | None = None) -> None:
        if self._method is None and self._has_infos is not None:
            note_infos(self._has_infos, infos, dones, active)

    def _from_method(self, method: Callable[[], Any]) -> list[Any]:
        try:
            return list(method())
        except TypeError as error:
            if "is not callable" not in str(error):
                raise
            raise UsageError(f"The environment's {METHOD} must be a method, not a property or an array.") from error

    def _raw_key(self, observations: Any) -> np.ndarray:
        """The observation's mask, as it was before any normalising or stacking."""
        masks, frames = observations[KEY], 1
        for layer in layers(self._env):
            if isinstance(layer, sb3.VecFrameStack):
                frames *= layer.stacked_obs.n_stack
            elif isinstance(layer, sb3.VecNormalize) and layer.norm_obs and KEY in (layer.norm_obs_keys or ()):
                masks, frames = layer.old_obs[KEY], 1
        return masks if frames == 1 else masks[..., -masks.shape[-1] // frames :]


def offers_masks(env: VecEnv) -> bool:
    """Whether `MaskReader` would find masks. A `VecEnv` of an unknown kind is not asked, since it need not answer."""
    if not choices_of(env.action_space):
        return False
    base = env.unwrapped
    is_known = isinstance(base, (BackendWithMasks, sb3.DummyVecEnv, sb3.SubprocVecEnv, GymnasiumVecEnv))
    return KEY in _first_reset_info(base) or _has_mask_key(env) or (is_known and _mask_method(env) is not None)


def _mask_method(env: VecEnv) -> Callable[[], Any] | None:
    base = env.unwrapped
    for layer in (*layers(env), base):
        if hasattr(type(layer), METHOD):
            return getattr(layer, METHOD)
    if isinstance(base, BackendWithMasks) and all(
        type(each).has_attr is sb3.VecEnvWrapper.has_attr for each in layers(env)
    ):
        return partial(env.env_method, METHOD) if base.has_mask_method() else None
    return partial(env.env_method, METHOD) if env.has_attr(METHOD) else None


def _first_reset_info(env: VecEnv) -> Info:
    return next(iter(vars(env).get("reset_infos", ())), None) or {}


def _has_mask_key(env: VecEnv) -> bool:
    return isinstance(env.observation_space, spaces.Dict) and KEY in env.observation_space.spaces
