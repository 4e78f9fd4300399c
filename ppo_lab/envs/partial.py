"""Partial steps: stepping some environments of a `VecEnv` while the others are paused. `tail="pause"` uses them.

`RULES` has a function for each kind of `VecEnv`. For a wrapper, it takes a partial step of the environments inside, and
passes the outcome through the wrapper's own `step_wait`. Then it undoes what that did to the paused ones.
"""

from collections.abc import Callable
from copy import deepcopy
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from ppo_lab.envs.arrays import Outcome
from ppo_lab.envs.mujoco.vec_env import MujocoVecEnv
from ppo_lab.envs.multiprocess.vec_env import WorkersVecEnv
from ppo_lab.envs.remote.client import RemoteVecEnv
from ppo_lab.envs.subproc import step_subproc
from ppo_lab.envs.sync import SyncVecEnv, step_in_process
from ppo_lab.envs.tensor.vec_env import TensorVecEnv
from ppo_lab.envs.wrappers import frame_stacks
from ppo_lab.errors import UsageError
from ppo_lab.utils.trees import take, tree_map

Rule = Callable[[Any, Any, np.ndarray], Outcome]

# For each normaliser, its raw observations after the last partial step, and the normalised ones that it returned then.
_last_normalized: WeakKeyDictionary[sb3.VecNormalize, tuple[Any, Any]] = WeakKeyDictionary()


def partial_step(env: VecEnv, actions: Any, mask: Any) -> Outcome:
    """Step the environments where `mask` is true, and return what `env.step` does.

    The others keep their observation, with reward 0 and not done, and nothing about them changes. `actions` has a
    row for every environment.
    """
    require_partial_steps(env)
    mask = np.asarray(mask)
    if mask.shape != (env.num_envs,) or mask.dtype != bool:
        raise UsageError(f"mask must hold {env.num_envs} booleans, not {mask.dtype} of shape {mask.shape}.")
    if len(actions) != env.num_envs:
        raise UsageError(f"actions must have a row for each of the {env.num_envs} environments, not {len(actions)}.")
    return _step(env, actions, mask)


def require_partial_steps(env: VecEnv) -> None:
    _rule_for(env)
    if isinstance(env, VecEnvWrapper):
        require_partial_steps(env.venv)


def steps_like(env: object, kind: type) -> bool:
    """Whether `env` is a `kind`, and no subclass or patch has changed how it steps."""
    return isinstance(env, kind) and all(
        getattr(getattr(env, name), "__func__", None) is getattr(kind, name)
        for name in ("step", "step_async", "step_wait")
    )


def _rule_for(env: VecEnv) -> Rule:
    for kind, rule in RULES.items():
        if steps_like(env, kind):
            return rule
    name = getattr(env, "display_name", None) if not isinstance(env, VecEnvWrapper) else None
    known = ", ".join(kind.__name__ for kind in RULES if kind.__module__.startswith("stable_baselines3"))
    raise UsageError(
        f"{name or type(env).__name__} cannot take the partial steps that tail='pause' needs. "
        f"These can: make_env's backends, RemoteVecEnv, {known}."
    )


def _step(env: VecEnv, actions: Any, mask: np.ndarray) -> Outcome:
    return _rule_for(env)(env, actions, mask)


def through(wrapper: Any, outcome: Outcome) -> Outcome:
    """Run a wrapper's `step_wait` as if the environments inside it had returned this outcome."""
    inner = wrapper.venv
    wrapper.venv = SimpleNamespace(step_wait=lambda: outcome)
    try:
        return wrapper.step_wait()
    finally:
        wrapper.venv = inner


def _masked(env: WorkersVecEnv | TensorVecEnv | RemoteVecEnv, actions: Any, mask: np.ndarray) -> Outcome:
    env.step_async(actions, mask)
    return env.step_wait()


def _stateless(env: VecEnvWrapper, actions: Any, mask: np.ndarray) -> Outcome:
    return through(env, _step(env.venv, actions, mask))


def _check_nan(env: sb3.VecCheckNan, actions: Any, mask: np.ndarray) -> Outcome:
    env._check_val(event="step_async", actions=np.asarray(actions)[mask])
    env._actions = actions
    return _stateless(env, actions, mask)


def _monitor(env: sb3.VecMonitor, actions: Any, mask: np.ndarray) -> Outcome:
    outcome = _stateless(env, actions, mask)
    env.episode_lengths[~mask] -= 1
    return outcome


def _frame_stack(env: sb3.VecFrameStack, actions: Any, mask: np.ndarray) -> Outcome:
    stacks = frame_stacks(env)
    paused = [stack.stacked_obs[~mask] for stack in stacks]
    outcome = _stateless(env, actions, mask)
    for stack, frames in zip(stacks, paused, strict=True):
        stack.stacked_obs[~mask] = frames  # these arrays are the observations in the outcome
    return outcome


def _normalize(env: sb3.VecNormalize, actions: Any, mask: np.ndarray) -> Outcome:
    """Show the normaliser only the active environments. The paused ones keep their last normalised observation."""
    cached_for, shown = _last_normalized.get(env, (None, None))
    if cached_for is not env.old_obs:
        shown = env.normalize_obs(env.old_obs)
    raw, raw_rewards, dones, infos = _step(env.venv, actions, mask)
    rewards, returns = np.zeros(env.num_envs, dtype=np.float32), env.returns
    if mask.any():
        active = (take(raw, mask), raw_rewards[mask], dones[mask], [infos[index] for index in np.flatnonzero(mask)])
        env.returns = returns[mask]
        try:
            observations, rewards[mask], _, _ = through(env, active)
            returns[mask] = env.returns
        finally:
            env.returns = returns
        tree_map(lambda old, new: old.__setitem__(mask, new), shown, observations)
    env.old_obs, env.old_reward = raw, raw_rewards
    _last_normalized[env] = raw, shown
    return deepcopy(shown), rewards, dones, infos


RULES: dict[type, Rule] = {
    SyncVecEnv: step_in_process,
    MujocoVecEnv: lambda env, actions, mask: env.step_some(actions, mask),
    WorkersVecEnv: _masked,
    TensorVecEnv: _masked,
    RemoteVecEnv: _masked,
    sb3.DummyVecEnv: step_in_process,
    sb3.SubprocVecEnv: step_subproc,
    sb3.VecNormalize: _normalize,
    sb3.VecFrameStack: _frame_stack,
    sb3.VecMonitor: _monitor,
    sb3.VecTransposeImage: _stateless,
    sb3.VecCheckNan: _check_nan,
}
