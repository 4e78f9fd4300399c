"""Reads and writes what one chain of wrappers has learnt. It may run in a worker, so it imports neither torch nor SB3.

That is the running statistics of any wrapper, any helper that it calls and that changes itself, and of a user's wrapper
all that its own methods change or that its constructor draws.
"""

import inspect
import io
import pickle
import random
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from ppo_lab.envs.wrapper_settings import WATCHING, has_users_methods
from ppo_lab.users_code import is_users_file
from ppo_lab.utils.assignments import assigned_by_constructors, changed_by_methods, changed_names
from ppo_lab.utils.fingerprints import DRAWING, is_of_one_run

State = dict[str, dict[str, Any]]
"""By a wrapper's name: its `moments`, its pickled `attributes`, and whether it `shapes_observations` with them.

A user's wrapper also has its other plain attributes as `settings`, which a callback may have changed.
Gymnasium's `NormalizeObservation` also has its `epsilon`, and in `after` each later wrapper that changes the
observations: a name, and its pickled function if it is only that.
"""

_NEVER_LEARNT = (gymnasium.Space, np.random.Generator, np.random.RandomState, random.Random)
_NORMALIZERS = (gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.vector.NormalizeObservation)
_FUNCTIONS = (gymnasium.wrappers.TransformObservation, gymnasium.wrappers.DtypeObservation)
_LEAVE_OBSERVATIONS = (
    *(gymnasium.RewardWrapper, gymnasium.ActionWrapper, gymnasium.wrappers.TimeLimit),
    *(gymnasium.vector.VectorRewardWrapper, gymnasium.vector.VectorActionWrapper),
    *(gymnasium.wrappers.NormalizeReward, gymnasium.wrappers.vector.NormalizeReward),
)
_PLAIN = (int, float, tuple, np.ndarray, np.number)
_SWITCHES = ("update_running_mean", "training", "norm_reward")


def read_state(chain: Sequence[Any]) -> State:
    found: State = {}
    for name, wrapper in _by_name(chain):
        kind, is_users = wrapper.__class__, has_users_methods(wrapper)
        assigned, changed = assigned_by_constructors(kind), changed_by_methods(kind, True) if is_users else frozenset()
        held = {
            key: getattr(wrapper, key, None) for key in sorted({*assigned, *changed}) if not _is_computed(kind, key)
        }
        held = {key: each for key, each in held.items() if each is not getattr(kind, key, None)}
        drawn = {key for key in assigned if is_users and any(each.reads & DRAWING for each in assigned[key])}
        moments = {key: _read_moments(held.pop(key)) for key in list(held) if _are_moments(held[key])}
        attributes = _all_pickled({key: x for key, x in held.items() if key in changed | drawn or _changes_itself(x)})
        plain = {key: x for key, x in held.items() if is_users and key not in attributes and isinstance(x, _PLAIN)}
        settings = _all_pickled({key: each for key, each in plain.items() if not is_of_one_run(key)})
        if moments or attributes or settings:
            more_than_counts = {*moments, *(key for key in attributes if not isinstance(held[key], int))}
            lasting = more_than_counts - (changed_names(kind.reset.__code__) if is_users else set())
            shapes = isinstance(wrapper, _NORMALIZERS) or (hasattr(kind, "observation") and bool(lasting))
            found[name] = {"moments": moments, "attributes": attributes, "settings": settings}
            found[name]["shapes_observations"] = shapes
        if type(wrapper) in _NORMALIZERS:
            found[name] |= {"epsilon": float(wrapper.epsilon), "after": _changes_after(wrapper, chain)}
    return found


def write_state(chain: Sequence[Any], state: State, with_settings: bool = False) -> list[str]:
    """Returns the names of the wrappers that shaped the observations, and that this chain lacks."""
    wrappers = dict(_by_name(chain))
    for name in state.keys() & wrappers.keys():
        for key, saved in state[name]["moments"].items():
            moments = getattr(wrappers[name], key)
            if np.shape(moments.mean) != np.shape(saved["mean"]) and state[name]["shapes_observations"]:
                return [name]
            moments.mean, moments.var, moments.count = np.array(saved["mean"]), np.array(saved["var"]), saved["count"]
        for key, data in (state[name]["attributes"] | (state[name]["settings"] if with_settings else {})).items():
            _put_back(wrappers[name], key, pickle.loads(data))
    return [name for name, each in state.items() if each["shapes_observations"] and name not in wrappers]


def set_learning(chain: Sequence[Any], switches: dict[str, bool] | None) -> dict[str, bool]:
    """With None, tell the wrappers to stop learning and scaling rewards. Returns the `switches` that undo it."""
    before = {}
    for name, wrapper in _by_name(chain):
        for switch in _SWITCHES:
            is_its_own = hasattr(type(wrapper), switch) or switch in assigned_by_constructors(wrapper.__class__)
            if is_its_own and type(now := getattr(wrapper, switch, None)) is bool:
                before[f"{name}.{switch}"] = now
                setattr(wrapper, switch, switches is not None and switches[f"{name}.{switch}"])
    return before


def _by_name(chain: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """The wrappers, from the innermost. The second of one class has a 2 after its name."""
    counts = Counter[str]()
    for wrapper in chain[::-1]:
        if isinstance(wrapper, gymnasium.Wrapper) or hasattr(wrapper, "num_envs"):
            counts[name := type(wrapper).__name__] += 1
            yield name if counts[name] == 1 else f"{name} {counts[name]}", wrapper


def _is_computed(kind: type, name: str) -> bool:
    """Whether it is a method or a property."""
    return hasattr(getattr(kind, name, None), "__get__")


def _changes_itself(value: Any) -> bool:
    """Whether it is an object of the user's whose methods change it, or a function that changes its closure."""
    value = getattr(value, "__self__", value) if inspect.ismethod(value) else value
    if inspect.isfunction(value):
        code = value.__code__
        return is_users_file(code.co_filename) and not changed_names(code).isdisjoint(code.co_freevars)
    kind = value.__class__
    return has_users_methods(value) and not changed_by_methods(kind, True).isdisjoint(assigned_by_constructors(kind))


def _all_pickled(values: Mapping[str, Any]) -> dict[str, bytes]:
    return {key: data for key, each in values.items() if (data := _pickled(each))}


def _are_moments(value: object) -> bool:
    """Whether it is a `RunningMeanStd` of Gymnasium's or SB3's."""
    return type(value).__name__ == "RunningMeanStd" and type(value).__module__.startswith(("gymnasium.", "stable_b"))


def _read_moments(moments: Any) -> dict[str, Any]:
    return {"mean": np.array(moments.mean), "var": np.array(moments.var), "count": float(moments.count)}


def _changes_after(normalizer: object, chain: Sequence[Any]) -> list[tuple[str, bytes | None]]:
    outer = chain[: list(map(id, chain)).index(id(normalizer))][::-1]
    known = {*WATCHING, "VecFrameStack", "VecTransposeImage"}
    return [
        (type(each).__name__, _pickled(each.func) if type(each) in _FUNCTIONS else None)
        for each in outer
        if type(each).__name__ not in known and not isinstance(each, _LEAVE_OBSERVATIONS)
    ]


class _Pickler(cloudpickle.Pickler):
    """Refuses anything that leads to an environment or a model."""

    def reducer_override(self, value: Any) -> Any:
        if any(base.__name__ in ("Env", "VecEnv", "VectorEnv", "BaseAlgorithm") for base in type(value).__mro__):
            raise pickle.PicklingError
        return super().reducer_override(value)


def _pickled(value: object) -> bytes | None:
    """None for what cannot have been learnt: a generator, an open file, a reference to the environment."""
    if not isinstance(value, _NEVER_LEARNT):
        with suppress(Exception):
            _Pickler(file := io.BytesIO()).dump(value)
            return file.getvalue()
    return None


def _put_back(wrapper: object, name: str, saved: Any) -> None:
    """In place where that is possible, since other code may hold the same object."""
    now: Any = getattr(wrapper, name, None)
    if type(now) is type(saved) and isinstance(now, (list, deque, dict, set)):
        now.clear()
        (now.extend if isinstance(now, (list, deque)) else now.update)(saved)
    elif type(now).__name__ == type(saved).__name__ and hasattr(saved, "__dict__") and not inspect.isroutine(saved):
        vars(now).update(vars(saved))
    else:
        setattr(wrapper, name, saved)
