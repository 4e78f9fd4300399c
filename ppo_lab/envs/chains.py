"""Calls a function on the chain of wrappers around each environment of a `VecEnv`, in whichever process that is."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from ppo_lab.envs.factory import chain_of
from ppo_lab.envs.in_worker import visit_chain
from ppo_lab.envs.mujoco.vec_env import MujocoVecEnv
from ppo_lab.envs.multiprocess.vec_env import WorkersVecEnv
from ppo_lab.envs.vector import GymnasiumVecEnv, vector_wrappers
from ppo_lab.envs.wrappers import layers

Result = TypeVar("Result")
_VISITOR = "_ppo_lab_visitor"


def shared_chain(env: VecEnv) -> list[Any]:
    """The wrappers that all environments have in common, outermost first: SB3's, and those of a `VectorEnv`."""
    inner = env.unwrapped.vector_env if isinstance(env.unwrapped, GymnasiumVecEnv) else None
    return [*layers(env), *vector_wrappers(inner)]


def on_each_chain(env: VecEnv, visit: Callable[..., Result], arguments: Sequence[Any] = ()) -> list[Result]:
    """`visit` gets an environment's `chain_of`, and its own of any `arguments`, which are dealt out in turn.

    The result is empty if there are no Gymnasium environments within reach, as on a server.
    """
    base: Any = env.unwrapped
    inner = base.vector_env.unwrapped if isinstance(base, GymnasiumVecEnv) else base
    given = [[arguments[index % len(arguments)]] if arguments else [] for index in range(base.num_envs)]
    if isinstance(inner, (DummyVecEnv, SyncVectorEnv)):
        with inner.own_use() if isinstance(inner, MujocoVecEnv) else nullcontext():
            return [visit(chain_of(each), *own) for each, own in zip(inner.envs, given, strict=False)]
    if isinstance(inner, WorkersVecEnv):
        return inner.visit(visit, given)
    visitors = [partial(visit_chain, visit, *own) for own in given]
    if type(inner) is AsyncVectorEnv:
        inner.set_attr(_VISITOR, visitors)
        return list(inner.call(_VISITOR))
    if not isinstance(inner, SubprocVecEnv):
        return []
    if inner.waiting:
        raise BlockingIOError("The environments are in the middle of a step.")
    for index, visitor in enumerate(visitors):
        inner.set_attr(_VISITOR, visitor, index)
    return inner.env_method(_VISITOR)
