"""Adapts a Gymnasium `VectorEnv` that returns NumPy arrays, which SB3 does not take."""

import time
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorRewardWrapper, VectorWrapper
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from ppo_lab.envs.arrays import reported_episode
from ppo_lab.envs.factory import is_sb3_monitor
from ppo_lab.envs.gaps import Gaps
from ppo_lab.envs.raw_rewards import RawRewards
from ppo_lab.policy.action_parts import assembled, by_part, is_hybrid
from ppo_lab.utils.trees import leaves, take, tree_map

# The keys of the info under which a `VectorEnv` that resets in the same step has an episode's last observation.
FINAL_KEYS = ("final_obs", "final_observation")
# It clips inside the emulator's own code, and does not keep its arguments.
_ATARI_ADVICE = (
    "AtariVectorEnv reports no raw scores if it has reward_clipping on, as by default, or episodic_life. For whole "
    "games' scores, turn both off, or use make_env(..., atari=True)."
)


class GymnasiumVecEnv(VecEnv):
    """Wraps a Gymnasium `VectorEnv` so that, as in SB3, an environment resets in the step that ends its episode.

    Some `VectorEnv`s cannot do that. There an environment's next step only resets it, which `gaps` shows.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self.vector_env = env
        self.display_name = f"The Gymnasium VectorEnv {type(env).__name__}"
        self.num_envs = env.num_envs
        # SuperSuit's keep SB3's conventions: one environment's spaces, a list of infos, and "terminal_observation".
        self._is_supersuits = any(kind.__module__.startswith("supersuit.") for kind in type(env.unwrapped).__mro__)
        self._mode = AutoresetMode.SAME_STEP if self._is_supersuits else autoreset_mode(env)
        self._resets_singly = self._mode is AutoresetMode.DISABLED or _takes_reset_mask(env)
        self.gaps = Gaps(env.num_envs) if self._mode is AutoresetMode.NEXT_STEP and not self._resets_singly else None
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, dtype=np.int64)
        self._start_time = time.time()
        wrappers = vector_wrappers(env)
        changers = [each for each in wrappers if isinstance(each, (VectorRewardWrapper, NormalizeReward))]
        self._raw = RawRewards(changers[-1]) if changers else None
        outside = wrappers[: wrappers.index(changers[-1])] if changers else []
        # A vector wrapper restarts all its counts at a masked reset, and outside a reward wrapper its sums are not raw.
        self._drops_reports = (self._resets_singly and bool(wrappers)) or any(
            isinstance(each, RecordEpisodeStatistics) for each in outside
        )
        if any(kind.__name__ == "AtariVectorEnv" for kind in type(env.unwrapped).__mro__):
            warnings.warn(_ATARI_ADVICE, stacklevel=2)
        if self._is_supersuits:
            super().__init__(env.num_envs, env.observation_space, env.action_space)
        else:
            super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> VecEnvObs:
        # Gymnasium spreads one seed as SB3 does: seed + index.
        observations, info = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self.reset_infos = _split(info, self.num_envs)
        self._reset_seeds()
        self._reset_options()
        self._returns[:], self._lengths[:] = 0, 0
        if self.gaps is not None:
            self.gaps.note_reset(np.ones(self.num_envs, bool))
        return _copy(observations)

    def step_async(self, actions: np.ndarray) -> None:
        space = self.action_space
        self._actions = assembled(space, by_part(space, actions)) if is_hybrid(space) else actions

    def step_wait(self) -> VecEnvStepReturn:
        with self._raw or nullcontext():
            observations, rewards, terminated, truncated, info = self.vector_env.step(self._actions)
        observations, rewards, terminated, truncated = map(_copy, (observations, rewards, terminated, truncated))
        infos = _split(info, self.num_envs)
        if self.gaps is not None and isinstance(info, dict) and not info.keys().isdisjoint(FINAL_KEYS):
            self._mode = AutoresetMode.SAME_STEP  # it has not declared its real mode
        stepped = np.ones(self.num_envs, bool) if self.gaps is None else self.gaps.acting
        dones = np.logical_or(terminated, truncated) & stepped
        rewards = np.where(stepped, rewards, 0)
        self._returns += rewards if self._raw is None else np.where(stepped, self._raw.rewards, 0)
        self._lengths += stepped
        for index in np.flatnonzero(dones).tolist():
            if self._is_supersuits:
                final, self.reset_infos[index] = infos[index].pop("terminal_observation"), infos[index]
            elif self._mode is AutoresetMode.SAME_STEP:
                key = next(filter(infos[index].__contains__, FINAL_KEYS), "final_obs")
                final, self.reset_infos[index] = infos[index].pop(key), infos[index]
                infos[index] = infos[index].pop("final_info", {})
            else:
                final = take(observations, index)
            episode = {
                "r": float(self._returns[index]),
                "l": int(self._lengths[index]),
                "t": time.time() - self._start_time,
            }
            own = None if self._drops_reports else reported_episode(infos[index])
            infos[index] = infos[index] | {"episode": own or episode, "terminal_observation": _copy(final)}
        for each, cut in zip(infos, (dones & ~terminated.astype(bool)).tolist(), strict=True):
            each["TimeLimit.truncated"] = cut
        self._returns[dones], self._lengths[dones] = 0, 0
        if self.gaps is not None:
            self.gaps.note_step(dones, acting=~dones | (self._mode is AutoresetMode.SAME_STEP))
        elif self._mode is not AutoresetMode.SAME_STEP and dones.any():
            self._reset_ended(observations, dones)
        return observations, rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self.vector_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        frames: Any = self.vector_env.render()
        return [frames] * self.num_envs if self._is_supersuits else list(frames or [None] * self.num_envs)

    def has_attr(self, attr_name: str) -> bool:
        """Asking an `AsyncVectorEnv` for an attribute that it lacks would end its workers."""
        base: Any = self.vector_env.unwrapped
        is_gymnasiums = isinstance(base, (SyncVectorEnv, AsyncVectorEnv))
        return all(base.call("has_wrapper_attr", attr_name)) if is_gymnasiums else hasattr(base, attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        base: Any = self.vector_env.unwrapped
        shared = attr_name == "render_mode" or not hasattr(base, "get_attr")
        values = [getattr(base, attr_name)] * self.num_envs if shared else base.get_attr(attr_name)
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        base = self._for_all(indices)
        if hasattr(base, "set_attr"):
            base.set_attr(attr_name, [value] * self.num_envs)
        else:
            setattr(base, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        base = self._for_all(indices)
        if hasattr(base, "call"):
            return list(base.call(method_name, *method_args, **method_kwargs))
        result = getattr(base, method_name)(*method_args, **method_kwargs)
        return list(result) if method_name == "action_masks" else [result] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [is_sb3_monitor(wrapper_class) for _ in self._get_indices(indices)]  # infos report episodes

    def _for_all(self, indices: VecEnvIndices) -> Any:
        if sorted(self._get_indices(indices)) != list(range(self.num_envs)):
            raise NotImplementedError("A Gymnasium VectorEnv sets and calls on all its environments at once.")
        return self.vector_env.unwrapped

    def _reset_ended(self, observations: Any, dones: np.ndarray) -> None:
        fresh, info = self.vector_env.reset(options={"reset_mask": dones.copy()})
        for old, new in zip(leaves(observations), leaves(_copy(fresh)), strict=True):
            old[dones] = new[dones]
        for index, each in enumerate(_split(info, self.num_envs)):
            if dones[index]:
                self.reset_infos[index] = each


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def vector_wrappers(env: Any) -> list[VectorWrapper]:
    """The wrappers of a `VectorEnv`, outermost first."""
    return [env, *vector_wrappers(env.env)] if isinstance(env, VectorWrapper) else []


def _takes_reset_mask(env: VectorEnv[Any, Any, Any]) -> bool:
    """Whether single environments can be reset safely.

    A wrapper may take a masked reset for a full one, and an async worker without shared memory would reset twice.
    """
    return type(env) is SyncVectorEnv or (type(env) is AsyncVectorEnv and env.shared_memory)


def _split(info: Any, n: int) -> list[dict[str, Any]]:
    """Turn Gymnasium's info, a dict of arrays with a mask under "_key" for each, into one dict per environment."""
    if not isinstance(info, dict):
        return [dict(each) for each in info]
    infos: list[dict[str, Any]] = [{} for _ in range(n)]
    for key, value in info.items():
        if str(key).startswith("_") and key[1:] in info:
            continue
        if isinstance(value, dict) and key not in FINAL_KEYS:
            rows = _split(value, n)
        elif isinstance(value, (dict, tuple)) and key in FINAL_KEYS:
            rows = [take(value, index) for index in range(n)]
        else:
            batched = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
            rows = deepcopy(value) if batched and len(value) == n else [value] * n
        for index in np.flatnonzero(info[f"_{key}"]) if f"_{key}" in info else range(n):
            infos[index][key] = rows[index]
    return infos


def _copy(value: Any) -> Any:
    """Copy to new NumPy arrays, since an environment may overwrite its own."""
    return tree_map(np.array, tuple(value) if isinstance(value, tuple) else value)
