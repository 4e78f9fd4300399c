"""Steps several Gymnasium environments, and writes the results into arrays. Imports neither torch nor SB3."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ppo_lab.errors import UsageError

Info = dict[str, Any]
# Observations by key: a dict's keys, a tuple's positions, or None for a plain space.
Arrays = Mapping[Any, np.ndarray]
Outcome = tuple[Any, np.ndarray, np.ndarray, Any]
"""What `VecEnv.step` returns."""

IMMUTABLE = (int, float, str, bool, type(None), np.number, np.bool_)


class Event(NamedTuple):
    """One environment's step that has an info, or that ends an episode. Other steps need no Python objects at all."""

    env: int
    info: Info
    reset_info: Info | None


def advance(
    envs: Sequence[Any],
    indices: Iterable[int],
    actions: Any,
    observations: Arrays,
    rewards: np.ndarray,
    dones: np.ndarray,
    is_quiet: bool = False,
) -> list[Event]:
    """Step the environments at `indices`, write to the (n_envs, ...) arrays, and reset those whose episode ends.

    If `is_quiet`, an info in mid-episode is dropped, unless it reports an episode.
    """
    events, plain = [], observations.get(None)
    for index in indices:
        observation, rewards[index], terminated, truncated, info = envs[index].step(actions[index])
        dones[index] = done = terminated or truncated
        if done or (info and (not is_quiet or "episode" in info)):
            info, reset_info = detached(info), None
            info["TimeLimit.truncated"] = truncated and not terminated
            if done:
                info["terminal_observation"] = _final(observation, observations)
                observation, reset_info = envs[index].reset()
            events.append(Event(index, info, reset_info))
        if plain is not None:
            plain[index] = observation
        else:
            store(observations, index, observation)
    return events


def reported_episode(info: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A monitor's report of an episode, if the info has one. An environment may use that key for a counter."""
    episode = info.get("episode")
    return episode if isinstance(episode, Mapping) and "r" in episode and "l" in episode else None


def store(observations: Arrays, index: int, observation: Any) -> None:
    for key, array in observations.items():
        array[index] = observation if key is None else observation[key]


def layout(space: spaces.Space[Any]) -> dict[Any, spaces.Space[Any]]:
    """The parts of an observation space, under the keys that `Arrays` has."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {None: space}


def require_array_spaces(space: spaces.Space[Any]) -> None:
    """Raise for an observation with a part that is no array, such as text."""
    for key, part in layout(space).items():
        if part.shape is None:
            name = "The observation" if key is None else f"The observation's part {key!r}"
            advice = "gymnasium.wrappers:FlattenObservation flattens it, and FilterObservation leaves it out"
            if type(part).__module__.startswith("minigrid."):
                advice = "minigrid.wrappers:ImgObsWrapper leaves this text out, and FlatObsWrapper encodes it"
            elif not isinstance(part, (spaces.Dict, spaces.Tuple)):
                advice = "gymnasium.wrappers:FilterObservation leaves it out, and TransformObservation can encode it"
            raise UsageError(f"{name} is a {type(part).__name__}, which no policy takes. The wrapper {advice}.")


def copy_out(observations: Arrays, space: spaces.Space[Any]) -> Any:
    """Copy the arrays into a new observation with the structure of the space."""
    if None in observations:
        return observations[None].copy()
    copies = {key: array.copy() for key, array in observations.items()}
    return tuple(copies.values()) if type(space) is spaces.Tuple else copies


def infos_from(events: Iterable[Event], reset_infos: list[Info]) -> list[Info]:
    """SB3's list of infos, one for each environment. Updates `reset_infos`."""
    infos: list[Info] = [{"TimeLimit.truncated": False} for _ in reset_infos]
    for env, info, reset_info in events:
        infos[env] = info
        if reset_info is not None:
            reset_infos[env] = reset_info
    return infos


def _final(observation: Any, observations: Arrays) -> Any:
    """A copy of an episode's last observation, which a reset may overwrite.

    A bare number or a list becomes an array of the space's shape, as it does at every other step.
    """

    def part(value: Any, rows: np.ndarray) -> Any:
        if rows.ndim == 1 or (isinstance(value, np.ndarray) and value.shape == rows.shape[1:]):
            return deepcopy(value)
        row = np.empty_like(rows[0])
        row[...] = value
        return row

    if None in observations:
        return part(observation, observations[None])
    parts = {key: part(observation[key], rows) for key, rows in observations.items()}
    return parts if isinstance(observation, Mapping) else tuple(parts.values())


def detached(info: Info) -> Info:
    """A copy of an info, since an environment may reuse its dict and the arrays in it."""
    return {key: value if isinstance(value, IMMUTABLE) else deepcopy(value) for key, value in info.items()}
