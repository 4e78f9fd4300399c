"""What we need of a simulator, whichever interface it has, and the checks of what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ppo_lab.errors import UsageError
from ppo_lab.utils.trees import Tree

# SB3 wants finite bounds on actions. No float32 lies beyond this one.
NO_BOUND = float(np.finfo(np.float32).max)


class Result(NamedTuple):
    """One step, in (n, ...) tensors that the simulator may overwrite at its next."""

    observations: Tree
    rewards: Tensor
    dones: Tensor
    truncated: Tensor
    final_observations: Tree | None
    """Those from before the reset, if the simulator shows them. Only the rows of `dones` count."""
    infos: Mapping[str, Any]


class Interface(ABC):
    """Calls one simulator. It does not wait for the device, and its checks read no tensor's contents."""

    simulator: Any
    n: int
    device: torch.device
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    first_observations: Tree
    first_infos: Mapping[str, Any] = {}
    skips_steps = False
    """Whether an environment's step after the end of an episode only resets it."""
    groups: Mapping[str, list[str]] = {}
    """The keys of the observation that the "actor" and the "critic" see, if those are chosen."""

    @abstractmethod
    def reset(self, seed: int | None, options: Any) -> tuple[Tree, Tensor, Mapping[str, Any]]:
        """Start new episodes if it can. Returns the observations, which episodes are new, and the infos."""

    @abstractmethod
    def step(self, actions: Any) -> Result:
        """Step with these tensors, which the simulator may keep."""

    def checked(self, name: str, value: Any, shape: tuple[int, ...] = (), floats: bool = False) -> Tensor:
        """`value`, if it is a tensor on our device with a row of this shape for each environment."""
        wanted = (self.n, *shape)
        if not isinstance(value, Tensor):
            problem = f"must be a tensor, not {type(value).__name__}"
        elif value.shape != wanted:
            problem = f"must have shape {wanted}, not {tuple(value.shape)}"
        elif value.device != self.device:
            problem = f"must be on {self.device}, not on {value.device}"
        elif value.is_complex() or (floats and not value.is_floating_point()):
            problem = f"must hold {'floats' if floats else 'real numbers'}, not {value.dtype}"
        else:
            return value
        raise self.error(f"{name} {problem}")

    def flags(self, name: str, value: Any) -> Tensor:
        return self.checked(name, value) != 0

    def observed(self, name: str, value: Any, space: spaces.Space[Any]) -> Tensor:
        """One part of an observation, which the simulator has in this space, as it is in `for_policy(space)`."""
        tensor = self.checked(name, value, space.shape or (), floats=np.dtype(space.dtype).kind == "f")
        if tensor.is_floating_point() and np.dtype(space.dtype).kind != "f":
            raise self.error(f"{name} must hold {space.dtype}, not {tensor.dtype}")
        return tensor.movedim(-1, 1) if _is_channels_last_image(space) else tensor

    def values(self, call: str, result: Any, *names: str) -> tuple[Any, ...]:
        """A method's result, if it has these parts, of which the last is a dict."""
        if not isinstance(result, (tuple, list)) or len(result) != len(names):
            found = f"{len(result)} values" if isinstance(result, (tuple, list)) else type(result).__name__
            raise self.error(f"{call} must return ({', '.join(names)}), not {found}")
        if not isinstance(result[-1], Mapping):
            raise self.error(f"the {names[-1]} of {call} must be a dict, not {type(result[-1]).__name__}")
        return tuple(result)

    def error(self, problem: str) -> UsageError:
        return UsageError(f"In the simulator {type(self.simulator).__name__}, {problem}.")


def for_policy(space: Any) -> spaces.Space[Any]:
    """One part of an observation as we keep it: floats as float32, and images with their channels first.

    SB3 would otherwise transpose images in a wrapper, on the host.
    """
    if _is_channels_last_image(space):
        return spaces.Box(0, 255, (space.shape[2], *space.shape[:2]), np.uint8)
    is_other_float = isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.dtype != np.float32  # type: ignore[union-attr]
    return spaces.Box(-np.inf, np.inf, space.shape, np.float32) if is_other_float else space


def _is_channels_last_image(space: Any) -> bool:
    is_image = isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8
    return is_image and space.shape[2] < min(space.shape[:2]) and (space.low.flat[0], space.high.flat[0]) == (0, 255)
