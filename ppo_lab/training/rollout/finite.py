"""Finds a NaN or an infinity in what the environments return, and says where it came from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import isfinite
from typing import Any

import numpy as np
import torch

from ppo_lab.errors import NanOutputs, TrainingError
from ppo_lab.utils.trees import leaves

# Up to this many numbers, adding them in Python is quicker than a call to NumPy.
_FEW = 64


def looks_finite(values: Any) -> bool:
    """A quick test of an array, or a dict or tuple of arrays. Huge finite numbers can fail it too."""
    if type(values) is not np.ndarray:
        is_nested = isinstance(values, dict) or type(values) is tuple
        return all(map(looks_finite, leaves(values))) if is_nested else bool(np.isfinite(values).all())
    if values.size <= _FEW:
        return isfinite(sum(values.ravel().tolist()))
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def first_bad(values: Any, axes: int = 1) -> tuple[list[int], float] | None:
    """The index along the first `axes` axes of the first NaN or infinity, and its value. It takes tensors too."""
    found = []
    for leaf in leaves(values):
        if (
            isinstance(leaf, torch.Tensor)
            and leaf.is_cpu
            and leaf.dtype == torch.float32
            and looks_finite(leaf.numpy())
        ):
            continue  # NumPy is several times quicker at this
        tensor = leaf if isinstance(leaf, torch.Tensor) else torch.from_numpy(np.array(leaf))
        if tensor.is_floating_point() and not tensor.sum().isfinite():
            for place in (~tensor.isfinite()).nonzero()[:1].tolist():
                found.append((place[:axes], tensor[tuple(place)].item()))
    return min(found, key=lambda pair: pair[0], default=None)


def bad_number(what: str, value: float, env: int, step: int) -> TrainingError:
    return TrainingError(f"The {what} of environment {env} has the value {value} at step {step}.")


def require_finite(what: str, values: Any, step: int) -> None:
    """Raise for a NaN or an infinity in (n_envs, ...) values. `what` names them in the message."""
    if (found := first_bad(values)) is not None:
        raise bad_number(what, found[1], found[0][0], step)


class FiniteCheck:
    """Checks one rollout's observations and rewards for the collector.

    A user's network may clamp an infinite observation. With `tolerant`, the error for the first bad observation is
    therefore only kept in `tolerated`. It is reported if the actions or the update then turn out NaN.
    """

    def __init__(self, normalizer: Any, tolerant: bool) -> None:
        self.normalizer = normalizer
        self.tolerated: TrainingError | None = None
        # A bad number would ruin a normaliser's statistics for good, so it is never tolerated there.
        normalizes = normalizer is not None and normalizer.norm_obs
        self._normalized_keys = (normalizes and normalizer.norm_obs_keys) or ()
        self._tolerant = tolerant and not (normalizes and not self._normalized_keys)

    def step(self, observations: Any, rewards: Any, step: int) -> None:
        """Check what one step returned. After a reset, `rewards` is None.

        `VecNormalize` clips an infinity, or spreads it to every environment, so its inputs are checked first.
        """
        if self.normalizer is not None:
            self._observations(self.normalizer.old_obs, step)
            if rewards is not None and not looks_finite(self.normalizer.old_reward):
                require_finite("reward", self.normalizer.old_reward, step)
        self._observations(observations, step)
        if rewards is not None and not looks_finite(rewards):
            require_finite("reward", rewards, step)

    def bad_observation(self, error: TrainingError) -> None:
        """Raise this error about an observation, or keep it if the check is tolerant."""
        if not self._tolerant:
            raise error
        self.tolerated = self.tolerated or error

    def _observations(self, observations: Any, step: int) -> None:
        if looks_finite(observations):
            return
        for key in self._normalized_keys:
            require_finite("observation", observations[key], step)
        if self.tolerated is None and (found := first_bad(observations)) is not None:
            self.bad_observation(bad_number("observation", found[1], found[0][0], step))


def is_nan_error(error: Exception) -> bool:
    """Whether this is torch's or a graph's error for a NaN in the parameters of a distribution."""
    if "within the support" in str(error) and "nan" not in str(error):  # a proper distribution, given a wrong value
        return False
    texts = "found invalid values", "probability tensor contains"
    return isinstance(error, NanOutputs) or any(text in str(error) for text in texts)


@contextmanager
def naming_bad_observation(what: str, observations: Callable[[], Any], step: Callable[[], int]) -> Iterator[None]:
    """If the policy's outputs turn out NaN in this context, blame a bad number in the observations, if there is one."""
    try:
        yield
    except Exception as error:
        if is_nan_error(error):
            require_finite(what, observations(), step())
        raise
