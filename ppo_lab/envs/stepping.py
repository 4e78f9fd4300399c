"""How collection steps a given stack of environments."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from ppo_lab.core.inspection import patched_method
from ppo_lab.envs.partial import Outcome, partial_step, require_partial_steps
from ppo_lab.envs.sync import step_in_process
from ppo_lab.envs.vector import GymnasiumVecEnv

_STEPPING_METHODS = ("step", "step_async", "step_wait", "_save_obs", "_obs_from_buf")


class Stepping(NamedTuple):
    step: Callable[[np.ndarray, np.ndarray | None], tuple[Outcome, np.ndarray | None]]
    skips_steps: bool
    """Whether some steps only reset."""


def stepper_for(env: VecEnv, pauses: bool) -> Stepping:
    if pauses:
        require_partial_steps(env)
    base = env.unwrapped
    if isinstance(base, GymnasiumVecEnv) and base.skips_steps:
        return Stepping(lambda actions, _: (env.step(actions), base.stepped), skips_steps=True)
    # The same outcome as DummyVecEnv's own step, without its deep copies.
    lean = type(env) is DummyVecEnv and not patched_method(env, _STEPPING_METHODS)
    step_all: Any = partial(step_in_process, env) if lean else env.step  # type: ignore[arg-type]

    def step(actions: np.ndarray, active: np.ndarray | None) -> tuple[Outcome, np.ndarray | None]:
        return step_all(actions) if active is None else partial_step(env, actions, active), active

    return Stepping(step, skips_steps=False)
