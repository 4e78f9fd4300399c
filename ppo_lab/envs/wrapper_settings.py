"""Describes one chain of wrappers for a run's record. It may run in a worker, so it imports neither torch nor SB3."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from ppo_lab.users_code import is_own_file, is_users_file
from ppo_lab.utils.assignments import changed_by_methods, methods_of
from ppo_lab.utils.fingerprints import MARK, Fingerprints, hash_of, is_of_one_run

# These of the libraries' wrappers change no transition.
WATCHING = {
    *("PassiveEnvChecker", "OrderEnforcing", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection"),
    *("HumanRendering", "Monitor", "EpisodeStats", "EpisodeEnds", "VecMonitor", "VecCheckNan", "VecVideoRecorder"),
    "RendersOnDemand",
}
# A run's settings describe these.
_IN_SETTINGS = {"VecNormalize", "VecFrameStack", "VecTransposeImage"}
_OF_PHYSICS = ("body_", "jnt_", "dof_", "geom_", "actuator_", "tendon_", "pair_", "eq_", "qpos")


class Described(NamedTuple):
    """One chain, as JSON, and where its code is."""

    base: dict[str, Any] | None
    wrappers: list[dict[str, Any]]
    """Innermost first."""
    modules: set[str]
    scripts: set[str]


def has_users_methods(value: object) -> bool:
    """Whether any of its methods is from neither Gymnasium, SB3 nor us."""
    return any(is_users_file(each.__code__.co_filename) for each in methods_of(type(value)))


def describe_chain(chain: Sequence[Any], own: Sequence[object] = (), has_base: bool = True) -> Described:
    """`own` are the model's parts, which a wrapper may hold."""
    prints, base, wrappers = Fingerprints(own), chain[-1] if has_base else None, chain[:-1] if has_base else chain
    spec = getattr(base, "spec", None)
    limit = getattr(gymnasium.registry.get(getattr(spec, "id", "")), "max_episode_steps", None)
    entries = [
        {"name": prints.of(type(each)), "settings": prints.settings_of(each)}
        for each in wrappers[::-1]
        if has_users_methods(each) or type(each).__name__ not in WATCHING | _IN_SETTINGS
    ]
    entries = [each for each in entries if each != {"name": "TimeLimit", "settings": {"_max_episode_steps": limit}}]
    if base is None:
        return Described(None, entries, prints.modules, prints.scripts)
    # A wrapper may set the environment's attributes, as one that randomises its physics does.
    changing = [name for each in wrappers for name in changed_by_methods(each.__class__)]
    kwargs = getattr(spec, "kwargs", None)
    described = {"id": getattr(spec, "id", None), "name": prints.of(type(base))}
    settings = prints.settings_of(base, kwargs, changing) | _edited_physics(base, changing)
    described |= {
        "settings": settings,
        "keywords": {key: prints.of(x) for key, x in (kwargs or {}).items() if not is_of_one_run(key)},
    }
    return Described(described, entries, prints.modules, prints.scripts)


def describe_simulator(simulator: Any, groups: Mapping[str, Any], own: Sequence[object]) -> Described:
    """Its tensors are its state, which differs from seed to seed, so they do not count.

    The task is described by its `cfg`, or without one by the environments that it wraps.
    """
    prints = Fingerprints(own, with_tensors=False)
    settings = prints.settings_of(simulator) | dict(groups)
    if config := getattr(simulator, "cfg", None):
        settings = {name: each for name, each in settings.items() if name != "env"} | {"cfg": prints.of(config)}
    elif inner := _wrapped_by(simulator):
        settings["env"] = prints.of([[type(each), prints.settings_of(each)] for each in inner])
    described = {"id": None, "name": prints.of(type(simulator)), "settings": settings, "keywords": {}}
    return Described(described, [], prints.modules, prints.scripts)


def describe_game(chain: Sequence[Any], own: Sequence[object]) -> Described:
    """PettingZoo's own games keep their arguments. Their other attributes, such as a world, may be drawn at random."""
    described, game = describe_chain(chain, [*own, *chain]), chain[-1]
    if described.base is None or not hasattr(game, "_ezpickle_kwargs"):
        return described
    prints, given = Fingerprints(own), dict(enumerate(game._ezpickle_args)) | game._ezpickle_kwargs
    settings = {str(name): prints.of(value) for name, value in given.items() if not is_of_one_run(str(name))}
    now = described.base["settings"].items()  # the user may have set an attribute since
    numbers = {name: value for name, value in now if name in settings and isinstance(value, (int, float))}
    return described._replace(base=described.base | {"name": str(game), "settings": settings | numbers})


def _wrapped_by(outer: Any) -> list[Any]:
    found: list[Any] = []
    while (outer := getattr(outer, "env", None)) is not None and all(outer is not each for each in found):
        found.append(outer)
    return found


def _edited_physics(base: Any, changing: Collection[str]) -> dict[str, str]:
    """For one of Gymnasium's MuJoCo environments, a hash of each field of its model that is not as in its file.

    If that file is the user's, its text is hashed too.
    """
    model: Any = getattr(base, "model", None)
    file = getattr(base, "fullpath", None)
    if type(model).__name__ != "MjModel" or not isinstance(file, str) or not os.path.isfile(file):
        return {}
    now, stock = _fields_of(model), _stock_fields(model.__class__, file)
    skipped = {*changing, *changed_by_methods(base.__class__)}
    edited = [name for name in now if name.rpartition(".")[2] not in skipped and now[name] != stock.get(name)]
    found = {name: f"array{MARK}{hash_of(now[name].hex())}" for name in edited}
    text = Path(file).read_text(errors="replace").split() if is_own_file(file) else None
    return found | ({} if text is None else {"xml_file": f"file{MARK}{hash_of(text)}"})


@lru_cache(maxsize=8)
def _stock_fields(kind: Any, file: str) -> dict[str, bytes]:
    return _fields_of(kind.from_xml_path(file))


def _fields_of(model: Any) -> dict[str, bytes]:
    """Without meshes and textures, which may be large."""
    names = [name for name in dir(model) if name.startswith(_OF_PHYSICS)]
    found = {f"model.{name}": getattr(model, name) for name in names}
    found |= {f"model.opt.{name}": getattr(model.opt, name) for name in dir(model.opt) if name[0] != "_"}
    return {name: np.asarray(each).tobytes() for name, each in found.items() if not callable(each)}
