"""Environments: `make_env` and its backends, partial steps, and adapters for environments that SB3 does not take."""

from typing import TYPE_CHECKING

from ppo_lab.utils.imports import lazy_exports

if TYPE_CHECKING:
    from ppo_lab.envs.make import from_pettingzoo
    from ppo_lab.envs.partial import partial_step
    from ppo_lab.envs.remote.client import RemoteVecEnv
    from ppo_lab.envs.simulator.vec_env import from_rsl_rl
    from ppo_lab.envs.tensor.base import TensorEnv
    from ppo_lab.envs.tensor.jax_env import from_gymnax, from_jax
    from ppo_lab.envs.tensor.vec_env import TensorVecEnv

__all__ = [
    "RemoteVecEnv",
    "TensorEnv",
    "TensorVecEnv",
    "from_gymnax",
    "from_jax",
    "from_pettingzoo",
    "from_rsl_rl",
    "partial_step",
]

__getattr__ = lazy_exports(
    __name__,
    partial_step="partial",
    RemoteVecEnv="remote.client",
    TensorEnv="tensor.base",
    TensorVecEnv="tensor.vec_env",
    from_pettingzoo="make",
    from_rsl_rl="simulator.vec_env",
    from_jax="tensor.jax_env",
    from_gymnax="tensor.jax_env",
)
