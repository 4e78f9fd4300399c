"""Stopping a NaN or an infinity where it leaves an environment."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import isfinite
from typing import Any

import numpy as np
import torch

from ppo_lab.core.errors import TrainingError
from ppo_lab.core.trees import leaves

# Up to this many numbers, Python adds them sooner than NumPy can be called.
_FEW = 64


def looks_finite(values: Any) -> bool:
    """A quick test of an array or a dict of arrays. Huge finite numbers can fail it too."""
    if type(values) is not np.ndarray:
        parts = values.values() if isinstance(values, dict) else values if isinstance(values, tuple) else None
        return bool(np.isfinite(values).all()) if parts is None else all(map(looks_finite, parts))
    if values.size <= _FEW:
        return isfinite(sum(values.ravel().tolist()))
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def first_bad(values: Any, axes: int = 1) -> tuple[list[int], float] | None:
    """The first place along the leading `axes` that holds a bad number, with that number. Takes tensors too."""
    found = []
    for leaf in values if isinstance(values, tuple) else leaves(values):
        tensor = leaf if isinstance(leaf, torch.Tensor) else torch.from_numpy(np.array(leaf))
        if tensor.is_floating_point() and not tensor.sum().isfinite():
            for place in (~tensor.isfinite()).nonzero()[:1].tolist():
                found.append((place[:axes], tensor[tuple(place)].item()))
    return min(found, key=lambda pair: pair[0], default=None)


def bad_number(what: str, value: float, env: int, step: int) -> TrainingError:
    return TrainingError(f"The {what} of environment {env} has the value {value} at step {step}.")


def require_finite(what: str, values: Any, step: int) -> None:
    """`values` has a row for each environment."""
    if (found := first_bad(values)) is not None:
        raise bad_number(what, found[1], found[0][0], step)


class FiniteCheck:
    """Checks one rollout's observations and rewards.

    A user's network may take an infinite observation and clamp it. With `tolerant`, the first bad observation is only
    kept in `passed`, to be named if the actions or the update then turn out NaN.
    """

    def __init__(self, normalizer: Any, tolerant: bool) -> None:
        self.normalizer = normalizer
        self.passed: TrainingError | None = None
        # A bad number would spoil the statistics of a normaliser for good, so none may reach one.
        normalizes = normalizer is not None and normalizer.norm_obs
        self._normalized_keys = (normalizes and normalizer.norm_obs_keys) or ()
        self._tolerant = tolerant and not (normalizes and not self._normalized_keys)

    def step(self, observations: Any, rewards: Any, step: int) -> None:
        """After a reset, `rewards` is None.

        A normaliser clips an infinity, or spreads it to every environment, so its inputs are looked at first.
        """
        if self.normalizer is not None:
            self._observations(self.normalizer.old_obs, step)
            if rewards is not None and not looks_finite(self.normalizer.old_reward):
                require_finite("reward", self.normalizer.old_reward, step)
        self._observations(observations, step)
        if rewards is not None and not looks_finite(rewards):
            require_finite("reward", rewards, step)

    def bad_observation(self, error: TrainingError) -> None:
        if not self._tolerant:
            raise error
        self.passed = self.passed or error

    def _observations(self, observations: Any, step: int) -> None:
        if looks_finite(observations):
            return
        for key in self._normalized_keys:
            require_finite("observation", observations[key], step)
        if self.passed is None and (found := first_bad(observations)) is not None:
            self.bad_observation(bad_number("observation", found[1], found[0][0], step))


def is_refusal_of_nan(error: Exception) -> bool:
    """Whether torch has refused to make a distribution, or to sample from one, because of a NaN."""
    return any(text in str(error) for text in ("found invalid values", "probability tensor contains"))


@contextmanager
def naming_bad_observation(what: str, observations: Callable[[], Any], step: Callable[[], int]) -> Iterator[None]:
    """If the policy's outputs turn out NaN within this, name the bad number in the observations, if they have one."""
    try:
        yield
    except Exception as error:
        if is_refusal_of_nan(error):
            require_finite(what, observations(), step())
        raise
