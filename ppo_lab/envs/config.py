"""Describes how an environment was made, for a run's config.json and in order to make another like it."""

from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import gymnasium
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.vec_env import VecEnv

from ppo_lab.distributed import ranks
from ppo_lab.envs.adapting import ADAPTERS
from ppo_lab.envs.chains import on_each_chain, shared_chain
from ppo_lab.envs.make import make_env, wrap
from ppo_lab.envs.multiagent.games import layers_of
from ppo_lab.envs.multiagent.vec_env import PettingZooVecEnv
from ppo_lab.envs.normalization import normalizer_keywords
from ppo_lab.envs.remote.client import RemoteVecEnv
from ppo_lab.envs.simulator.vec_env import SimulatorVecEnv
from ppo_lab.envs.tensor.vec_env import TensorVecEnv
from ppo_lab.envs.vector import GymnasiumVecEnv
from ppo_lab.envs.wrapper_settings import describe_chain, describe_game, describe_simulator
from ppo_lab.envs.wrappers import layers
from ppo_lab.errors import UsageError
from ppo_lab.settings import expressions
from ppo_lab.utils.fingerprints import Fingerprints, hash_of, is_importable

EnvConfig = dict[str, Any]
"""The arguments of `make_env`, with the first under the key "env". It may also have "remote" or "reset_pool"."""
_MOST_LISTED = 16


def describe_env(env: VecEnv) -> dict[str, Any]:
    """The environment's entries for a run's settings: `make_env`'s arguments, or whatever can be read from it."""
    base = env.unwrapped
    # SB3 adds VecTransposeImage by itself.
    wrappers = [type(each).__name__ for each in layers(env) if not isinstance(each, sb3.VecTransposeImage)]
    made = getattr(base, "made_with", None) or {}
    if "env_kwargs" not in made:
        spec = _spec(base)
        made = {"env": _name(base, spec), "env_kwargs": _own_keywords(spec)} | made
    for each in layers(env):  # the user may have added these
        if isinstance(each, sb3.VecNormalize) and not made.get("normalize"):
            made = made | {"normalize": normalizer_keywords(each)}
        if isinstance(each, sb3.VecFrameStack):
            made = made | {"frame_stack": each.stacked_obs.n_stack}
    return made | {"n_envs": base.num_envs, "vec_wrappers": wrappers[::-1]}


def describe_stack(env: VecEnv, prints: Fingerprints, own: Sequence[object] = ()) -> dict[str, list[Any]]:
    """The environments and their wrappers as they are, for a run's record. Those that are alike are listed once.

    If they differ, "mix" is a hash of them all.
    `prints` is told where their code is. `own` are the model's parts, which a wrapper in this process may hold.
    """
    base = env.unwrapped
    is_here = isinstance(base, sb3.DummyVecEnv)
    each = on_each_chain(env, describe_chain, [own if is_here else ()])
    if not each and not isinstance(base, RemoteVecEnv):
        inner = base.vector_env.unwrapped if isinstance(base, GymnasiumVecEnv) else base
        if isinstance(base, PettingZooVecEnv):
            each = [describe_game(layers_of(game.env), own) for game in base.games]
        elif isinstance(base, SimulatorVecEnv):
            each = [describe_simulator(base.env, base.groups, own)]
        else:
            each = [describe_chain([base.env if isinstance(base, TensorVecEnv) else inner], own)]
    shared = describe_chain(shared_chain(env), own, has_base=False)
    for described in (*each, shared):
        prints.modules |= described.modules
        prints.scripts |= described.scripts
    wrappers = [described.wrappers + shared.wrappers for described in each] or [shared.wrappers]
    found: dict[str, list[Any]] = {"bases": [described.base for described in each], "wrappers": wrappers}
    distinct = {name: list({repr(item): item for item in items}.values()) for name, items in found.items()}
    if max(map(len, distinct.values())) == 1:
        return distinct
    return {name: items[:_MOST_LISTED] for name, items in distinct.items()} | {"mix": [hash_of(found)]}


def env_config_of(env: VecEnv) -> EnvConfig | None:
    """The config from which this environment can be made again. None if the user built a part of it by hand."""
    base = env.unwrapped
    env_config = getattr(base, "made_with", None)
    if env_config is None and type(base) is TensorVecEnv:
        env_config = {"env": base.env, "backend": "tensor", "reset_pool": base._reset_pool}
    if env_config is None:
        return None
    n_envs = env_config["n_envs"] if isinstance(base, ADAPTERS) else base.num_envs  # which counts games, or is unused
    env_config = env_config | {"n_envs": n_envs, "frame_stack": 1, "normalize": False}
    rest: list[Any] = [each for each in layers(env) if type(each) not in (sb3.VecMonitor, sb3.VecCheckNan)]
    if rest and type(rest[0]) is sb3.VecTransposeImage:
        rest.pop(0)
    if rest and type(rest[0]) is sb3.VecFrameStack:
        env_config["frame_stack"] = rest.pop(0).stacked_obs.n_stack
    if rest and type(rest[0]) is sb3.VecNormalize:
        env_config["normalize"] = normalizer_keywords(rest.pop(0))
    return None if rest else env_config


def as_text(env_config: EnvConfig | None) -> str | None:
    """The config as a Python literal. None if it holds objects, such as a function, that text cannot restore."""
    if env_config is not None and isinstance(wrappers := env_config.get("wrappers"), (list, tuple)):
        env_config = env_config | {"wrappers": type(wrappers)(map(_by_name, wrappers))}
    try:
        return (
            repr(env_config) if env_config is not None and expressions.parse(repr(env_config)) == env_config else None
        )
    except ValueError:
        return None


def make_from_config(env_config: Mapping[str, Any], base: VecEnv | None = None) -> VecEnv:
    """Make the environment that a config describes. If `base` is given, only its wrappers are made."""
    settings = dict(env_config)
    source, pool, remote = settings.pop("env"), settings.pop("reset_pool", None), settings.pop("remote", None)
    if base is None and remote is not None:
        addresses, group = remote["addresses"], ranks()
        if len(addresses) % group.size:
            raise UsageError(f"{len(addresses)} servers cannot be shared evenly among {group.size} ranks.")
        base = RemoteVecEnv(**remote | {"addresses": addresses[group.rank :: group.size]})
        base.made_with["remote"] = remote
    elif base is None and pool is not None:
        base = TensorVecEnv(source, settings["n_envs"], reset_pool=pool)
    if base is None:
        return make_env(source, **settings)
    return wrap(base, settings.get("normalize", False), settings.get("frame_stack", 1))


def for_evaluation(env_config: EnvConfig, episodes: int) -> EnvConfig:
    """Change a config for evaluation: frozen statistics, raw rewards, and no more environments than are needed."""
    changes = {
        "normalize": {"training": False, "norm_reward": False},
        "atari": {"clip_reward": False},
    }
    env_config = env_config | {
        "n_envs": episodes if env_config.get("backend") == "tensor" else min(episodes, env_config["n_envs"])
    }
    for name, change in changes.items():
        if (given := env_config.get(name, False)) is not False:
            env_config[name] = (dict(given) if isinstance(given, Mapping) else {}) | change
    return env_config


def with_servers(env_config: EnvConfig, remote: Mapping[str, Any]) -> EnvConfig:
    """Change a config's keywords for `RemoteVecEnv`, because the servers have moved."""
    if remote and "remote" not in env_config:
        raise UsageError("--remote is for a run that trained on remote environments, and this one did not.")
    return env_config | {"remote": env_config["remote"] | dict(remote)} if remote else env_config


def saved_env_config(config: Mapping[str, Any], advice: str) -> EnvConfig:
    """Read the environment's config from a run's config.json. `advice` ends the error if there is none."""
    if config["environment"] is None:
        raise UsageError(
            f"This run's environment was built in Python, and cannot be made again from its config. {advice}"
        )
    env_config = expressions.parse(config["environment"])
    if not isinstance(env_config, dict) or "env" not in env_config or type(env_config.get("n_envs")) is not int:
        raise UsageError("This run's config.json is damaged: the field 'environment' is unfit.")
    return env_config


def _by_name(wrapper: Any) -> Any:
    is_named = isinstance(wrapper, (type, FunctionType)) and is_importable(wrapper)
    return f"{wrapper.__module__}:{wrapper.__qualname__}" if is_named else wrapper


def _spec(base: VecEnv) -> Any:
    try:
        if isinstance(base, SimulatorVecEnv):
            return getattr(base.env, "unwrapped", base.env).spec
        return base.vector_env.spec if isinstance(base, GymnasiumVecEnv) else base.get_attr("spec", [0])[0]
    except Exception:  # a user's VecEnv need not answer
        return None


def _own_keywords(spec: Any) -> dict[str, Any] | None:
    """The keywords that `gymnasium.make` was given, where they differ from the registered ones."""
    if (registered := gymnasium.registry.get(getattr(spec, "id", ""))) is None:
        return None
    given, usual = (each.kwargs | {"max_episode_steps": each.max_episode_steps} for each in (spec, registered))
    own = {name: value for name, value in given.items() if name not in usual or repr(value) != repr(usual[name])}
    return {name: value for name, value in own.items() if name != "render_mode"} or None


def _name(base: VecEnv, spec: Any) -> str:
    if name := getattr(spec, "id", None):
        return name
    if isinstance(base, PettingZooVecEnv):
        return str(base.games[0].env.unwrapped)
    if hasattr(base, "envs"):
        return type(base.envs[0].unwrapped).__name__
    return type(getattr(base, "vector_env", None) or getattr(base, "env", base)).__name__
