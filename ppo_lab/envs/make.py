"""`make_env`, which makes an SB3 `VecEnv` on any of the backends."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from ppo_lab.envs.factory import Env, EnvFactory
from ppo_lab.envs.mujoco.vec_env import make_sync
from ppo_lab.envs.multiprocess.vec_env import WorkersVecEnv
from ppo_lab.envs.registry import find_spec, portable
from ppo_lab.envs.tensor.base import TensorEnv
from ppo_lab.envs.tensor.classic import BUILT_IN
from ppo_lab.envs.tensor.vec_env import TensorVecEnv
from ppo_lab.envs.wrappers import stack_frames
from ppo_lab.errors import UsageError, describe, unknown
from ppo_lab.settings.rules import arguments_of
from ppo_lab.settings.schema import check_settings
from ppo_lab.utils.cgroups import usable_memory
from ppo_lab.utils.imports import load_module, load_object, require_extra

Wrapper = Callable[[Env], Env] | str | Mapping[str, Mapping[str, Any]]
# Even CartPole takes this much, with its wrappers and its generator.
_LEAST_BYTES = 8192


def make_env(
    env_id: str | Callable[..., Env | TensorEnv] | TensorEnv,
    n_envs: int = 1,
    *,
    backend: str = "sync",
    seed: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Wrapper] = (),
    atari: bool | Mapping[str, Any] = False,
    frame_stack: int = 1,
    normalize: bool | Mapping[str, Any] = False,
    n_workers: int | None = None,
) -> VecEnv:
    """Make an SB3 `VecEnv` whose infos report each episode's raw return.

    :param env_id: a registered id, `module:id`, `module:factory`, or a function or class that makes one environment.
        For the tensor backend, also a `TensorEnv` or its class
    :param backend: "sync" steps in this process, "workers" in others, and "tensor" runs a `TensorEnv` on the device
    :param seed: environment i gets `seed + i` at its first reset
    :param env_kwargs: keywords for each environment
    :param wrappers: Gymnasium wrappers, innermost first: callables, "module:Name", or {"module:Name": keywords}
    :param atari: apply SB3's `AtariWrapper`; a dict gives its keywords
    :param frame_stack: how many observations to stack
    :param normalize: apply `VecNormalize`; a dict gives its keywords
    :param n_workers: processes for "workers"; by default, the cores that this process may use
    """
    made_with = arguments_of(make_env, locals())
    del made_with["env_id"], made_with["seed"]
    check_settings(made_with | {"seed": seed})
    if n_workers is not None and backend != "workers":
        raise UsageError(f"n_workers needs backend='workers', not {backend!r}.")
    if backend != "tensor" and n_envs * _LEAST_BYTES > usable_memory():
        raise UsageError(f"{n_envs:,} environments do not fit in memory. Lower n_envs.")
    env: VecEnv
    if backend == "tensor":
        if atari or wrappers:
            raise UsageError("Gymnasium wrappers and Atari preprocessing do not apply to the tensor backend.")
        env = TensorVecEnv(make_tensor_env(env_id, env_kwargs or {}), n_envs)
    else:
        factory = _factory(env_id, env_kwargs, wrappers, atari, seed)
        in_process: list[Any] = [partial(factory, index) for index in range(n_envs)]
        env = (
            WorkersVecEnv(factory, n_envs, n_workers) if backend == "workers" else make_sync(factory.source, in_process)
        )
    # Evaluation and resuming read these arguments, to make another environment like this one.
    vars(env)["made_with"] = {"env": env_id} | made_with
    if seed is not None:
        env.seed(seed)
    return wrap(env, normalize, frame_stack)


def wrap(env: VecEnv, normalize: bool | Mapping[str, Any], frame_stack: int) -> VecEnv:
    """Apply `VecNormalize` and frame stacking, if they are asked for."""
    try:
        if (keywords := _keywords(normalize)) is not None:  # first, as in RL Zoo, so that its saved normalisers fit
            if isinstance(env.observation_space, gymnasium.spaces.Tuple):
                raise TypeError("SB3's VecNormalize takes no Tuple observations, even to scale only the rewards.")
            env = VecNormalize(env, **keywords)
        return stack_frames(env, frame_stack) if frame_stack > 1 else env
    except (AssertionError, TypeError, ValueError) as error:
        env.close()
        raise UsageError(f"Cannot normalise or stack these observations: {describe(error)}") from error


def _factory(env_id: Any, kwargs: Mapping[str, Any] | None, wrappers: Any, atari: Any, seed: int | None) -> EnvFactory:
    if atari:
        require_extra("Atari", "Atari preprocessing", "ale_py", "cv2")
    wrappers = [wrappers] if isinstance(wrappers, (str, Mapping)) or callable(wrappers) else wrappers
    return EnvFactory(_source(env_id), dict(kwargs or {}), list(map(_wrapper, wrappers)), _keywords(atari), seed)


def _source(env_id: Any) -> Any:
    if callable(env_id):
        return env_id
    if not isinstance(env_id, str):
        raise UsageError(f"make_env takes an id or a factory, not a {type(env_id).__name__}.")
    module, _, name = env_id.rpartition(":")
    if module and callable(getattr(load_module(module), name, None)) and name not in gymnasium.registry:
        return load_object(env_id)
    return portable(find_spec(env_id))


def _wrapper(wrapper: Any) -> Callable[[Env], Env]:
    if isinstance(wrapper, Mapping) and len(wrapper) == 1:
        [(name, keywords)] = wrapper.items()
        return partial(_wrapper(name), **(keywords or {}))
    wrapper = load_object(wrapper) if isinstance(wrapper, str) else wrapper
    if not callable(wrapper):
        raise UsageError(f"A wrapper is a callable, 'module:Name' or {{'module:Name': keywords}}, not {wrapper!r}.")
    return wrapper


def _keywords(switch: bool | Mapping[str, Any]) -> dict[str, Any] | None:
    return dict(switch) if isinstance(switch, Mapping) else {} if switch else None


def make_tensor_env(source: Any, kwargs: Mapping[str, Any]) -> TensorEnv:
    """Make a `TensorEnv` from a built-in id, `module:Class`, a class or a factory. An instance is returned as it is."""
    if isinstance(source, str):
        if ":" not in source and source not in BUILT_IN:
            raise unknown("tensor environment", source, BUILT_IN)
        source = BUILT_IN.get(source) or load_object(source)
    env = source(**kwargs) if callable(source) else source
    if not isinstance(env, TensorEnv):
        raise UsageError(f"The tensor backend needs a ppo_lab.envs.TensorEnv, not {type(env).__name__}.")
    if kwargs and not callable(source):
        raise UsageError("env_kwargs need a class or a factory, and this TensorEnv is already made.")
    return env
