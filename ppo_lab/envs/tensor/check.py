"""Checks a user's `TensorEnv`, and says what is wrong with it."""

import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import islice
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ppo_lab.capture.search import Scope
from ppo_lab.capture.trial import Trial
from ppo_lab.envs.tensor.base import State, TensorEnv
from ppo_lab.errors import UsageError, describe
from ppo_lab.hooks import methods_in
from ppo_lab.policy.action_parts import PLAIN_SPACES, assembled, choices_of, parts_of
from ppo_lab.settings.rules import COUNT, require


class _Fault(Exception):
    """A mistake in the environment. `check_env` adds the class's name to the message."""


def check_env(env: TensorEnv, n: int, device: torch.device) -> dict[str, Tensor]:
    """Try the first step of an episode, with a generator of its own, and raise `UsageError` for any mistake.

    Returns that step's `info`.
    """
    if not isinstance(env, TensorEnv):
        raise UsageError(f"Expected an instance of ppo_lab.envs.TensorEnv, not {env!r}.")
    with Trial(Scope([env], methods_in("environment")), device) as trial:
        try:
            _check_attributes(env)
            info = _check_methods(env, n, device)
        except _Fault as fault:
            raise UsageError(f"{type(env).__name__}: {fault}.") from fault.__cause__
        if trial.drew():
            warnings.warn(
                f"{type(env).__name__} draws random numbers without `generator`, so its seed has no effect.",
                stacklevel=4,
            )
    return info


def action_dtype(space: spaces.Space[Any]) -> torch.dtype:
    return torch.int64 if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) else torch.float32


def _check_attributes(env: TensorEnv) -> None:
    observed: Any = getattr(env, "observation_space", None)
    actions: Any = getattr(env, "action_space", None)
    for name, parts in (
        ("observation_space", observed.values() if isinstance(observed, spaces.Dict) else [observed]),
        ("action_space", parts_of(actions)),
    ):
        if not all(isinstance(part, PLAIN_SPACES) for part in parts):
            raise _Fault(
                f"{name} must be a Box, Discrete, MultiDiscrete or MultiBinary, not {getattr(env, name, None)}"
            )
    if env.max_episode_steps is not None:
        require("max_episode_steps", env.max_episode_steps, COUNT)


def _check_methods(env: TensorEnv, n: int, device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    state = _call("initial_state", env.initial_state, {}, n, generator)
    for name, leaf in _named("the state from initial_state", state).items():
        _check_tensor(name, leaf, (n, *getattr(leaf, "shape", ())[1:]), device)
    _check_observation(env, state, n, device)
    parts = [_some_actions(part, n).to(device) for part in parts_of(env.action_space)]
    if (masks := _masks(env, state, n)) is not None:
        parts = list(_within_masks(env.action_space, parts, masks.to(device)))
    guarded = {"state": state, "action": dict(enumerate(parts)) if len(parts) > 1 else parts[0]}
    result = _call("transition", env.transition, guarded, state, assembled(env.action_space, parts), generator)
    if not isinstance(result, tuple) or len(result) not in (3, 4):
        raise _Fault("transition must return (state, reward, terminated), and may add an info")
    before, after = _named("the state", state), _named("the state", result[0])
    if before.keys() != after.keys():
        raise _Fault(f"transition returned {', '.join(after)}, where initial_state gave {', '.join(before)}")
    for name, old in before.items():
        _check_tensor(f"{name} from transition", after[name], old.shape, device, str(old.dtype))
    _check_tensor("the reward", result[1], (n,), device, "floating")
    _check_tensor("terminated", result[2], (n,), device, "torch.bool")
    _check_observation(env, result[0], n, device)
    info = result[3] if len(result) == 4 else {}
    if not isinstance(info, dict):
        raise _Fault(f"the fourth value from transition must be a dict of tensors, not {type(info).__name__}")
    for name, leaf in _named("the info", info).items():
        _check_tensor(name, leaf, (n, *getattr(leaf, "shape", ())[1:]), device)
    return {key: leaf.detach() for key, leaf in info.items()}


def _check_observation(env: TensorEnv, state: State, n: int, device: torch.device) -> None:
    space = env.observation_space
    expected = _named("the observation", dict(space.spaces) if isinstance(space, spaces.Dict) else space)
    found = _named("the observation", _call("observe", env.observe, {"state": state}, state))
    if found.keys() != expected.keys():
        raise _Fault(f"observe returned {', '.join(found)}, where the space has {', '.join(expected)}")
    for name, part in expected.items():
        _check_tensor(name, found[name], (n, *part.shape), device, f"torch.{part.dtype}")


def _call(name: str, method: Callable[..., Any], guarded: dict[str, Any], *args: Any) -> Any:
    """Call one of the environment's methods, and check that it has not changed the `guarded` arguments in place."""
    live = {label: leaf for key, tree in guarded.items() for label, leaf in _named(f"the {key}", tree).items()}
    before = {label: (leaf._version, leaf.clone()) for label, leaf in live.items()}
    try:
        result = method(*args)
    except UsageError:
        raise
    except Exception as error:
        raise _Fault(f"{name} raised {describe(error)}") from error
    for label, (version, copy) in before.items():
        if live[label]._version != version or not torch.allclose(live[label], copy, 0, 0, equal_nan=True):
            raise _Fault(f"{name} changed {label} in place; return a new tensor instead")
    return result


def _check_tensor(
    name: str, value: Any, shape: tuple[int, ...], device: torch.device, dtype: str | None = None
) -> None:
    if not isinstance(value, Tensor):
        raise _Fault(f"{name} must be a tensor, not {type(value).__name__}")
    if value.shape != shape:
        raise _Fault(f"{name} has shape {tuple(value.shape)}, and must have {tuple(shape)}")
    if dtype is not None and not (value.is_floating_point() if dtype == "floating" else str(value.dtype) == dtype):
        raise _Fault(
            f"{name} has dtype {value.dtype}, and must have {'a floating one' if dtype == 'floating' else dtype}"
        )
    if value.device.type != device.type:
        raise _Fault(f"{name} is on {value.device}, and must be on generator.device, which is {device}")
    bad = value.isnan() if name.startswith("the observation") else ~value.isfinite()  # a network may clamp an infinity
    if not name.startswith(("the state", "the info")) and bad.any():
        raise _Fault(f"{name} holds NaN or infinity")


def _named(name: str, tree: Any) -> dict[str, Any]:
    return {f"{name}[{key!r}]": leaf for key, leaf in tree.items()} if isinstance(tree, dict) else {name: tree}


def _masks(env: TensorEnv, state: State, n: int) -> Tensor | None:
    """The state's (n, choices) action masks. None if it has none that fit, which is an error only once they are on."""
    if (method := getattr(env, "action_masks", None)) is not None:
        masks = _call("action_masks", method, {"state": state}, state)
    else:
        masks = seen.get("action_mask") if isinstance(seen := env.observe(state), dict) else None
    fits = isinstance(masks, Tensor) and 0 < masks.numel() == n * sum(choices_of(env.action_space))
    return masks.reshape(n, -1) != 0 if fits else None


def _within_masks(space: spaces.Space[Any], by_part: list[Tensor], masks: Tensor) -> Iterator[Tensor]:
    """Put the first allowed choice in each discrete dimension."""
    firsts = (column.byte().argmax(1) for column in masks.split(choices_of(space), 1))
    for part, actions in zip(parts_of(space), by_part, strict=True):
        if columns := list(islice(firsts, len(choices_of(part)))):
            actions = torch.stack(columns, 1).reshape(actions.shape) + actions.new_tensor(getattr(part, "start", 0))
        yield actions


def _some_actions(space: spaces.Space[Any], n: int) -> Tensor:
    """n random actions. They are drawn from a copy of the space, so that the space's own generator does not move."""
    copy = deepcopy(space)
    copy.seed(0)
    drawn = torch.as_tensor(np.array([copy.sample() for _ in range(min(n, 16))]), dtype=action_dtype(space))
    return drawn[torch.arange(n) % len(drawn)]
