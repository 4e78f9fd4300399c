"""Describes one chain of wrappers for a run's record. It may run in a worker, so it imports neither torch nor SB3."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium

from ppo_lab.users_code import is_users_file
from ppo_lab.utils.assignments import changed_by_methods, methods_of
from ppo_lab.utils.fingerprints import Fingerprints

# These of the libraries' wrappers change no transition.
WATCHING = {
    *("PassiveEnvChecker", "OrderEnforcing", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection"),
    *("HumanRendering", "Monitor", "EpisodeStats", "EpisodeEnds", "VecMonitor", "VecCheckNan", "VecVideoRecorder"),
}
# A run's settings describe these.
_IN_SETTINGS = {"VecNormalize", "VecFrameStack", "VecTransposeImage"}


class Described(NamedTuple):
    """One chain, as JSON, and where its code is."""

    base: dict[str, Any] | None
    wrappers: list[dict[str, Any]]
    """Innermost first."""
    modules: set[str]
    scripts: set[str]


def is_users_wrapper(wrapper: object) -> bool:
    """Whether any of its methods is from neither Gymnasium, SB3 nor us."""
    return any(is_users_file(each.__code__.co_filename) for each in methods_of(type(wrapper)))


def describe_chain(chain: Sequence[Any], own: Sequence[object] = (), has_base: bool = True) -> Described:
    """`own` are the model's parts, which a wrapper may hold."""
    prints, base, wrappers = Fingerprints(own), chain[-1] if has_base else None, chain[:-1] if has_base else chain
    spec = getattr(base, "spec", None)
    limit = getattr(gymnasium.registry.get(getattr(spec, "id", "")), "max_episode_steps", None)
    entries = [
        {"name": prints.of(type(each)), "settings": prints.settings_of(each)}
        for each in wrappers[::-1]
        if is_users_wrapper(each) or type(each).__name__ not in WATCHING | _IN_SETTINGS
    ]
    entries = [each for each in entries if each != {"name": "TimeLimit", "settings": {"_max_episode_steps": limit}}]
    if base is None:
        return Described(None, entries, prints.modules, prints.scripts)
    # A wrapper may set the environment's attributes, as one that randomises its physics does.
    changing = [name for each in wrappers for name in changed_by_methods(each.__class__)]
    kwargs = getattr(spec, "kwargs", None)
    described = {"id": getattr(spec, "id", None), "name": prints.of(type(base))}
    described |= {"settings": prints.settings_of(base, kwargs, changing), "keywords": prints.of(kwargs or {})}
    return Described(described, entries, prints.modules, prints.scripts)
