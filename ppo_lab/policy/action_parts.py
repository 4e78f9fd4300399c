"""The parts of an action space, and conversions between the three forms of hybrid actions. Imports no torch.

A `Dict` or `Tuple` action space is called hybrid. The policy sees its actions as flat (n, d) floats, in which choices
count from 0. A `VecEnv` takes one structured action for each environment. In between, they are an array for each part.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ppo_lab.errors import UsageError

Space = spaces.Space[Any]
PLAIN_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def is_hybrid(space: object) -> bool:
    return isinstance(space, (spaces.Dict, spaces.Tuple))


def parts_of(space: Space) -> list[Any]:
    """The plain spaces in a space, however deep, in its order."""
    return [part for inner in _children(space).values() for part in parts_of(inner)] if is_hybrid(space) else [space]


def width_of(part: Space) -> int:
    """The number of columns that a part takes in flat actions."""
    return math.prod(part.shape or ())


def choices_of(space: Space) -> list[int]:
    """The number of choices in each discrete column of an action. A mask has an entry for each choice."""
    counts: list[int] = []
    for part in parts_of(space):
        if isinstance(part, (spaces.Discrete, spaces.MultiDiscrete)):
            counts += np.ravel(part.n if isinstance(part, spaces.Discrete) else part.nvec).tolist()
        elif isinstance(part, spaces.MultiBinary):
            counts += [2] * width_of(part)
    return counts


def flat_space(space: Space) -> spaces.Box:
    """The `Box` of a hybrid space's flat actions."""
    parts = parts_of(space)
    if not parts or not all(isinstance(part, PLAIN_SPACES) for part in parts):
        raise UsageError(f"Each part of {space} must be a Box, Discrete, MultiDiscrete or MultiBinary.")
    bounds = [
        (part.low.ravel(), part.high.ravel())
        if isinstance(part, spaces.Box)
        else (np.zeros(width_of(part)), np.subtract(choices_of(part), 1))
        for part in parts
    ]
    low, high = (np.concatenate(side).astype(np.float32) for side in zip(*bounds, strict=True))
    return spaces.Box(low, high)


def first_choices(space: Space) -> np.ndarray:
    """The (d,) numbers to add to flat actions, for the parts that do not count from 0."""
    return np.concatenate([np.ravel(getattr(part, "start", np.zeros(width_of(part)))) for part in parts_of(space)])


def split_columns(space: Space, flat: Any) -> Iterator[tuple[Any, Any]]:
    """Each part, with its columns of an (n, d) array or tensor, in the shape (n, *part.shape)."""
    start = 0
    for part in parts_of(space):
        yield part, flat[:, start : start + width_of(part)].reshape(len(flat), *part.shape)
        start += width_of(part)


def assembled(space: Space, by_part: Iterable[Any]) -> Any:
    """Put a value for each part into the space's own dicts and tuples."""
    values = iter(by_part)
    if isinstance(space, spaces.Dict):
        return {key: assembled(inner, values) for key, inner in space.spaces.items()}
    return tuple(assembled(inner, values) for inner in space) if isinstance(space, spaces.Tuple) else next(values)


def per_env(space: Space, by_part: Sequence[np.ndarray]) -> np.ndarray:
    """From an (n, ...) array for each part, to an object array of n structured actions."""
    actions = np.empty(len(by_part[0]), object)
    for index, values in enumerate(zip(*by_part, strict=True)):
        actions[index] = assembled(space, values)
    return actions


def by_part(space: Space, actions: Any) -> list[np.ndarray]:
    """The inverse of `per_env`. For a plain space, the actions are its only part."""
    if not is_hybrid(space):
        return [np.asarray(actions)]
    if isinstance(actions, Mapping):
        raise UsageError("A VecEnv takes a sequence with one action for each environment, not a dict of arrays.")
    children = _children(space).items()
    return [array for key, inner in children for array in by_part(inner, [action[key] for action in actions])]


def structured(space: Space, flat: np.ndarray) -> Any:
    """From flat actions to what environments take: one action for (d,) floats, and an object array for (n, d)."""
    arrays = [
        (values.clip(part.low, part.high) if isinstance(part, spaces.Box) else values + getattr(part, "start", 0))
        for part, values in split_columns(space, np.atleast_2d(flat))
    ]
    actions = per_env(space, [array.astype(part.dtype) for part, array in zip(parts_of(space), arrays, strict=True)])
    return actions if flat.ndim == 2 else actions[0]


def _children(space: Any) -> Mapping[Any, Space]:
    return space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))
