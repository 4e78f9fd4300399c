"""The `sync` backend for Gymnasium's MuJoCo tasks."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs

from ppo_lab.envs.arrays import IMMUTABLE, Outcome
from ppo_lab.envs.factory import Env, chain_of
from ppo_lab.envs.mujoco.check import why_called_back, why_not_batched, why_patched
from ppo_lab.envs.mujoco.tasks import Task, task_of
from ppo_lab.envs.sync import SyncVecEnv, step_in_process


def make_sync(source: object, env_fns: Sequence[Callable[[], Env]]) -> SyncVecEnv:
    """The `sync` backend. `source` is the spec or the function that the environments are made from."""
    envs = [make() for make in env_fns]
    made: list[Any] = [partial(envs.__getitem__, index) for index in range(len(envs))]
    # A single copy is quicker in Gymnasium's own step.
    if len(envs) > 1 and isinstance(source, EnvSpec) and (task := task_of(source.entry_point)) is not None:
        if (reason := why_not_batched(task, envs)) is None:
            return MujocoVecEnv(made, task)
        _say_once(reason)
    return SyncVecEnv(made)


class MujocoVecEnv(SyncVecEnv):
    """Steps the physics in a batch. Gymnasium's objects reset the episodes, and are brought up to date when read.

    Other code could change those objects, or keep them and read them at any time. So once it has had one, they are
    stepped themselves from then on. That gives the same bytes.
    """

    def __init__(self, env_fns: list[Callable[[], Env]], task: Task) -> None:
        self._task, self._is_loaded, self._is_own_use = task, False, False
        self._sims: Any = None
        self.is_batched = False
        super().__init__(env_fns)
        [self._observations] = self.buf_obs.values()
        self._kinds, self.is_batched = tuple(map(type, chain_of(self._envs[0]))), True

    @property
    def envs(self) -> list[Env]:
        self._unload()
        self._give_up(None if self._is_own_use else "other code has got hold of the environments")
        return self._envs

    @envs.setter
    def envs(self, envs: list[Env]) -> None:
        self._give_up("the environments were replaced")
        self._envs = envs

    @contextmanager
    def own_use(self) -> Iterator[None]:
        """A context for our own use of `envs`, which neither keeps nor changes them."""
        before, self._is_own_use = self._is_own_use, True
        try:
            yield
        finally:
            self._is_own_use = before

    def reset(self) -> VecEnvObs:
        with self.own_use():
            return super().reset()

    def step_wait(self) -> Outcome:
        return self.step_some(self.actions)

    def step_some(self, actions: Any, mask: np.ndarray | None = None, is_quiet: bool = False) -> Outcome:
        """Step all copies, or those in `mask`. If `is_quiet`, the infos are None unless an episode has ended."""
        if not self._is_ready(actions, is_quiet):
            with self.own_use():
                return step_in_process(self, actions, mask)
        self.actions = actions
        try:
            observations, terms = self._sims.step(actions, mask)
        except ValueError:  # if it is for a physics callback in Python, nothing has stepped
            if (reason := why_called_back()) is None:
                raise
            self._give_up(reason)
            return self.step_some(actions, mask)
        rewards, terminated = terms["reward"], terms.get("terminated", self._never)
        if mask is not None:
            observations[~mask] = self._observations[~mask]
            rewards, terminated = np.where(mask, rewards, 0), terminated & mask
        self._returns += rewards
        self._lengths += 1 if mask is None else mask
        dones, infos = terminated | (self._lengths >= self._limit), None
        ended = dones.nonzero()[0].tolist()
        if ended or not is_quiet:
            infos = self._sims.infos(terms)
            for index in () if mask is None else np.flatnonzero(~mask):
                infos[index] = {}
            for index in ended:
                self._end_episode(index, infos, observations, bool(terminated[index]))
            for info in infos:
                info.setdefault("TimeLimit.truncated", False)
            self.buf_infos = infos
        self._observations[:], self.buf_rews[:], self.buf_dones[:] = observations, rewards, dones
        return observations, self.buf_rews.copy(), dones, infos

    def look_for_patches(self) -> None:
        """A quiet step leaves this to its caller."""
        if self.is_batched:
            self._give_up(why_patched(self._kinds))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        with self.own_use():
            values = super().get_attr(attr_name, indices)
        if not self._is_own_use and not all(isinstance(each, (*IMMUTABLE, EnvSpec, Space)) for each in values):
            self._give_up(f"other code has got hold of the environments' {attr_name}")
        return values

    def has_attr(self, attr_name: str) -> bool:
        with self.own_use():
            return super().has_attr(attr_name)

    def has_mask_method(self) -> bool:
        with self.own_use():
            return super().has_mask_method()

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        with self.own_use():
            return super().env_is_wrapped(wrapper_class, indices)

    def get_images(self) -> Sequence[np.ndarray | None]:
        with self.own_use():
            return super().get_images()

    def close(self) -> None:
        with self.own_use():
            super().close()
        self._sims = None

    def __getstate__(self) -> dict[str, Any]:
        """A batch cannot be copied, so a copy steps Gymnasium's objects."""
        self._unload()
        return vars(self) | {"_sims": None, "_task": None, "is_batched": False}

    def _is_ready(self, actions: Any, is_quiet: bool) -> bool:
        """Whether the batch can take this step. Gymnasium's objects deal with odd actions, and before a reset."""
        if not is_quiet:
            self.look_for_patches()
        if not (self.is_batched and self._was_reset):
            return False
        if not self._is_loaded or self._sims.is_inherited:
            self._load()
        return type(actions) is np.ndarray and actions.shape == self._sims.ctrl.shape and actions.dtype.kind == "f"

    def _load(self) -> None:
        """Take over the state of Gymnasium's objects."""
        from ppo_lab.compiler.threads import ThreadPool
        from ppo_lab.envs.mujoco.simulations import Simulations

        self._unload()
        threads = min(ThreadPool.allowed(), self.num_envs)
        if self._sims is None or self._sims.is_inherited or self._sims.threads != threads:
            self._sims = Simulations(self._task, [env.unwrapped for env in self._envs], threads)
        stats: list[Any] = self._envs  # `EpisodeStats` is the outermost wrapper
        self._clocks: list[Any] = [each for env in self._envs for each in chain_of(env) if type(each) is TimeLimit]
        self._limit = self._clocks[0]._max_episode_steps if self._clocks else np.inf
        self._returns = np.array([each._return for each in stats])
        self._lengths = np.array([each._length for each in stats])
        self._stats, self._never = stats, np.zeros(self.num_envs, bool)
        for index in range(self.num_envs):
            self._sims.load(index)
        self._is_loaded = True

    def _unload(self) -> None:
        """Bring Gymnasium's objects up to date."""
        if self._is_loaded:
            self._is_loaded = False
            self._sims.unload(range(self.num_envs))
            for index in range(self.num_envs):
                self._pass_on_counts(index)

    def _pass_on_counts(self, index: int) -> None:
        stats, length = self._stats[index], int(self._lengths[index])
        stats.total_steps += length - stats._length
        stats._return, stats._length = float(self._returns[index]), length
        if self._clocks:
            self._clocks[index]._elapsed_steps = length

    def _end_episode(self, index: int, infos: list[Any], observations: np.ndarray, terminated: bool) -> None:
        self._pass_on_counts(index)
        infos[index]["episode"] = self._stats[index].end_episode()
        infos[index] |= {"TimeLimit.truncated": not terminated, "terminal_observation": observations[index].copy()}
        observations[index], self.reset_infos[index] = self._envs[index].reset()
        self._returns[index] = self._lengths[index] = 0
        self._sims.load(index)

    def _give_up(self, reason: str | None) -> None:
        """With a reason, step Gymnasium's objects from now on."""
        if reason is not None and self.is_batched:
            self._unload()
            self.is_batched = False
            _say_once(reason)


@cache
def _say_once(reason: str) -> None:
    logging.getLogger("ppo_lab").warning("MuJoCo's environments step one by one, and not as a batch: %s.", reason)
