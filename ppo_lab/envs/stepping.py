"""Chooses the quickest way to step a `VecEnv` during a rollout. All ways give the same bytes."""

import gc
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from ppo_lab.envs.arrays import Outcome
from ppo_lab.envs.factory import EpisodeStats, RendersOnDemand, chain_of
from ppo_lab.envs.gaps import gaps_of, step_over_gaps
from ppo_lab.envs.masks import KEY
from ppo_lab.envs.mujoco.vec_env import MujocoVecEnv
from ppo_lab.envs.partial import through
from ppo_lab.envs.sync import SyncVecEnv, quiet_steps, step_in_process
from ppo_lab.envs.wrappers import layers
from ppo_lab.users_code import patched_method
from ppo_lab.utils.patches import patches_on
from ppo_lab.utils.trees import leaves

Step = Callable[[Any], Outcome]

_STEPPING_METHODS = ("step", "step_async", "step_wait", "_save_obs", "_obs_from_buf")
_IN_PROCESS = sb3.DummyVecEnv, SyncVecEnv, MujocoVecEnv
_PLAIN_WRAPPERS = sb3.VecNormalize, sb3.VecFrameStack, sb3.VecTransposeImage
_PLAIN_GYMNASIUM_WRAPPERS = Monitor, EpisodeStats, RendersOnDemand, TimeLimit, OrderEnforcing, PassiveEnvChecker


def step_function(env: VecEnv, is_watched: bool, is_quiet: bool, compiles: bool) -> Step:
    """What to call in place of `env.step`, during one rollout.

    :param is_watched: code of the user's may change the wrappers between two steps, so they are called themselves
    :param is_quiet: nothing reads the infos but for the episodes that they report. So they may be None if there is no
        such report, no episode has ended, and a normaliser has been given only finite numbers. The rewards may then
        be overwritten by the next step
    :param compiles: `VecNormalize`'s arithmetic may run in a compiled kernel
    """
    if gaps_of(env) is not None:
        return partial(step_over_gaps, env)
    if is_watched and isinstance(env, sb3.VecEnvWrapper):
        return env.step
    return _shortcut(env, is_quiet, compiles) or env.step


def runs_only_libraries(env: VecEnv) -> bool:
    """Whether a step surely runs no code of the user's, and so draws nothing from torch's generator."""
    base: Any = env.unwrapped
    wrappers = list(layers(env))
    if type(base) not in _IN_PROCESS or any(type(each) not in _PLAIN_WRAPPERS for each in wrappers):
        return False
    chains = [] if getattr(base, "is_batched", False) else list(map(chain_of, base.envs))
    are_plain = all(type(each) in _PLAIN_GYMNASIUM_WRAPPERS for own in chains for each in own[:-1])
    if not are_plain or not all(type(own[-1]).__module__.startswith("gymnasium.envs.") for own in chains):
        return False
    # Asking an environment for its `__dict__` would make Python read its attributes slower from then on.
    held = gc.get_referents(*chain(*chains))
    held += gc.get_referents(*[each for each in held if type(each) is dict], *map(vars, (base, *wrappers)))
    if any(not isinstance(each, type) for each in filter(callable, held)):  # a method that was replaced on an object
        return False
    return patches_on(tuple(dict.fromkeys(map(type, chain([base], wrappers, *chains))))).find() is None


def _shortcut(env: Any, is_quiet: bool, compiles: bool) -> Step | None:
    kind = type(env)
    if kind in _IN_PROCESS and not patched_method(env, _STEPPING_METHODS):
        if is_quiet and kind is MujocoVecEnv:
            env.look_for_patches()
            return partial(env.step_some, is_quiet=True)
        if is_quiet and KEY not in env.reset_infos[0]:  # for masks in infos, the latest ones are kept
            return quiet_steps(env)
        return partial(step_in_process, env) if kind is sb3.DummyVecEnv else None  # without SB3's deep copies
    if kind in _PLAIN_WRAPPERS and not patched_method(env, _STEPPING_METHODS):
        inner = _shortcut(env.venv, is_quiet, compiles)
        if kind is sb3.VecNormalize and compiles:
            from ppo_lab.envs.quick_normalizer import QuickNormalizer

            if QuickNormalizer.fits(env):
                return QuickNormalizer(env, inner or partial(_in_two_calls, env.venv)).step
        return inner and partial(_wrapped, env, inner)
    return None


def _in_two_calls(env: VecEnv, actions: np.ndarray) -> Outcome:
    """As a wrapper steps what is inside it."""
    env.step_async(actions)
    return env.step_wait()


def _wrapped(wrapper: sb3.VecEnvWrapper, inner: Step, actions: np.ndarray) -> Outcome:
    """These wrappers use an info only where an episode has ended. A `VecNormalize` keeps the rewards."""
    observations, rewards, dones, infos = inner(actions)
    outcome = through(wrapper, (observations, rewards.copy(), dones, infos or []))
    if infos is None and isinstance(wrapper, sb3.VecNormalize) and not _are_finite(observations, rewards):
        infos = [{} for _ in dones]
    return *outcome[:3], infos


def _are_finite(observations: Any, rewards: np.ndarray) -> bool:
    return all(np.isfinite(each).all() for each in (*leaves(observations), rewards))
