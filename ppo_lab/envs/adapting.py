"""Turns the kinds of environment that SB3 does not take into a `VecEnv`."""

from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv

from ppo_lab.envs.arrays import require_array_spaces
from ppo_lab.envs.multiagent.games import as_game
from ppo_lab.envs.multiagent.vec_env import PettingZooVecEnv
from ppo_lab.envs.simulator.rsl_rl import resembles_rsl_rl
from ppo_lab.envs.simulator.vec_env import SimulatorVecEnv, from_rsl_rl
from ppo_lab.envs.simulator.vector import TensorVector, reset_to_tensors
from ppo_lab.envs.vector import GymnasiumVecEnv
from ppo_lab.envs.wrappers import layers
from ppo_lab.errors import UsageError

ADAPTERS = GymnasiumVecEnv, SimulatorVecEnv, PettingZooVecEnv


def adapt_env(env: Any) -> Any:
    """A `VecEnv` for a `VectorEnv`, a simulator or a PettingZoo game. Anything else is returned as it is."""
    if isinstance(env, VecEnv):
        return _without_supersuits_adapter(env)
    if isinstance(env, VectorEnv):
        after_reset = reset_to_tensors(env)
        return GymnasiumVecEnv(env) if after_reset is None else SimulatorVecEnv(TensorVector(env, after_reset))
    if (game := as_game(env)) is not None:
        return PettingZooVecEnv([game])
    if isinstance(env, type):
        raise UsageError(f"env is the class {env.__name__}. Pass an instance, or ppo_lab.make_env({env.__name__}).")
    if resembles_rsl_rl(env):
        return from_rsl_rl(env)
    if isinstance(env, gymnasium.Env):
        require_array_spaces(env.observation_space)
    return env


def _without_supersuits_adapter(env: VecEnv) -> VecEnv:
    """Ours takes its place, since it drops the flags of time limits. Any other wrapper needs a `VecEnv` inside."""
    *outer, innermost = [None, *layers(env)]
    if innermost is None or isinstance(inner := innermost.venv, VecEnv):
        return env
    if type(innermost).__module__.startswith("supersuit."):
        if outer[-1] is None:
            return adapt_env(inner)
        outer[-1].venv = adapt_env(inner)
    elif isinstance(inner, VectorEnv) or as_game(inner) is not None or hasattr(inner, "get_observations"):
        raise UsageError(
            f"{type(innermost).__name__} wraps SB3's VecEnvs, and {type(inner).__name__} is none. Make it one first, "
            f"as in {type(innermost).__name__}(ppo_lab.make_env(env))."
        )
    return env
