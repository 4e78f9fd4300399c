"""Looks environments up in Gymnasium's registry, and sends registrations to other processes."""

import re
from contextlib import suppress
from dataclasses import replace
from importlib import import_module

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from ppo_lab.errors import UsageError, unknown
from ppo_lab.utils.imports import is_installed, load_module, load_object, require_extra


def find_spec(env_id: str) -> EnvSpec:
    """The registered spec for `id` or `module:id`. Atari ids need no import first."""
    module, _, name = env_id.rpartition(":")
    if module:
        load_module(module)
    if (spec := _look_up(name)) is None:
        if name.startswith("ALE/") or "NoFrameskip" in name or "Deterministic" in name:
            require_extra("Atari", name, "ale_py")
        if is_installed("ale_py"):
            import_module("ale_py")
        if (spec := _look_up(name)) is None:
            if module:
                raise _not_registered(module, name)
            raise unknown("environment", name, gymnasium.registry)
    for extra in ("MuJoCo", "Box2D"):
        if str(spec.entry_point).startswith(f"gymnasium.envs.{extra.lower()}"):
            require_extra(extra, name)
    return spec


def portable(spec: EnvSpec) -> EnvSpec:
    """A spec that another process can use. An entry point in `__main__` is resolved, since that differs there."""
    in_script = isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:")
    return replace(spec, entry_point=load_object(str(spec.entry_point))) if in_script else spec


def pickled_registry() -> dict[str, bytes]:
    """The registrations that are not Gymnasium's own, for a worker whose factory may ask for any of them."""
    specs = {}
    for name, spec in gymnasium.registry.items():
        if not str(spec.entry_point).startswith("gymnasium."):
            with suppress(Exception):  # if the worker needs one that cannot be pickled, it will report the id
                specs[name] = cloudpickle.dumps(portable(spec))
    return specs


def is_atari(spec: EnvSpec) -> bool:
    return "ale_py" in str(spec.entry_point)


def _not_registered(module: str, name: str) -> UsageError:
    package = module.partition(".")[0]
    own = [key for key, spec in gymnasium.registry.items() if _package_of(spec.entry_point) == package]
    advice = "If it has a function that registers its ids, call that in a module of your own, and name that one."
    closest = str(unknown("id", name, own)).partition("'. ")[2]
    return UsageError(
        f"The module {module} registered no id {name!r}, and has no such factory. {closest if own else advice}"
    )


def _package_of(entry_point: object) -> str:
    return re.split(r"[.:]", entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", ""))[0]


def _look_up(name: str) -> EnvSpec | None:
    try:
        namespace, base, version = parse_env_id(name)
    except gymnasium.error.Error:
        return None
    if version is None and name not in gymnasium.registry:
        name = get_env_id(namespace, base, find_highest_version(namespace, base))
    return gymnasium.registry.get(name)
