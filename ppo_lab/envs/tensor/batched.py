"""Runs many replicas of a `TensorEnv`, with resets, time limits and episode statistics."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lab.envs.tensor.base import State, TensorEnv
from ppo_lab.envs.tensor.check import check_env
from ppo_lab.errors import UsageError, unknown
from ppo_lab.utils.trees import Tree, leaves, length, select, take, to_numpy, tree_map


class Transition(NamedTuple):
    """The outcome of one step of tensor environments. Each field has shape (n_envs, ...)."""

    observations: Tree
    """The next observations. Where an episode ended, they are the first of the new episode."""
    rewards: Tensor
    dones: Tensor
    truncated: Tensor
    final_observations: Tree
    """The next observations before any reset."""
    episode_returns: Tensor
    """The raw return of each episode so far, or NaN if that is unknown. It is final where `dones` is set."""
    episode_lengths: Tensor
    infos: dict[str, Tensor]
    stepped: Tensor | None = None
    """False where this step only reset the environment. None if there are no such steps."""


class BatchedEnv:
    """The state of n replicas of a `TensorEnv`. `TensorVecEnv` owns it.

    `step` never branches on a tensor or waits for the device, and updates the tensors in place, so a graph can capture
    it.
    """

    def __init__(self, env: TensorEnv, n: int, device: torch.device, reset_pool: Any) -> None:
        self.example_info = check_env(env, n, device)
        self.env, self.n, self.device = env, n, device
        self.generator = torch.Generator(device)
        self.generator.seed()
        with torch.no_grad():
            self.state = tree_map(_own, env.initial_state(n, self.generator))
            self.observations = tree_map(_own, env.observe(self.state))
        self._pool = None if reset_pool is None else ResetPool(reset_pool, self.state)
        self.steps = torch.zeros(n, dtype=torch.int32, device=device)
        self.returns = torch.zeros(n, dtype=torch.float32, device=device)

    @torch.no_grad()
    def reset(self) -> None:
        self._set_state(self._fresh())
        self.steps.zero_()
        self.returns.zero_()

    @torch.no_grad()
    def step(self, actions: Any, active: Tensor | None = None) -> Transition:
        """Step the `active` replicas, or all. Each computes both a step and a reset, and keeps the one that applies."""
        env, limit = self.env, self.env.max_episode_steps
        state, rewards, terminated, *info = env.transition(self.state, actions, self.generator)
        infos = tree_map(torch.clone, dict(*info))
        rewards = rewards.to(torch.float32, copy=True)  # it may be a view of the state, which is overwritten
        if active is not None:
            state, rewards, terminated = (
                select(active, state, self.state),
                rewards.where(active, 0.0),
                terminated & active,
            )
            infos = select(active, infos, tree_map(torch.zeros_like, infos))
        lengths, returns = self.steps + (1 if active is None else active), self.returns + rewards
        dones = terminated.clone() if limit is None else terminated | (lengths >= limit)
        dones = dones if active is None else dones & active
        truncated, final = dones ^ terminated, tree_map(torch.clone, env.observe(state))
        self._set_state(select(dones, self._fresh(), state), active)
        running = ~dones
        torch.mul(lengths, running, out=self.steps)
        self.returns.copy_(returns.where(running, 0.0))
        return Transition(self.observations, rewards, dones, truncated, final, returns, lengths, infos)

    @torch.no_grad()
    def action_masks(self) -> Tensor:
        """(n, choices) booleans, from the environment's method or else from its observation."""
        method = getattr(self.env, "action_masks", None)
        masks = self.observations["action_mask"] if method is None else method(self.state)
        return masks.reshape(self.n, -1) != 0

    def _fresh(self) -> State:
        fresh = self.env.initial_state(self.n, self.generator)
        return fresh if self._pool is None else self._pool.draw(fresh, self.generator)

    def _set_state(self, state: State, active: Tensor | None = None) -> None:
        tree_map(Tensor.copy_, self.state, state)
        seen: Tree = self.env.observe(self.state)
        tree_map(Tensor.copy_, self.observations, seen if active is None else select(active, seen, self.observations))


def _own(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def infos_of(step: Transition, seconds: float) -> list[dict[str, Any]]:
    """The list of infos that an SB3 `VecEnv` would return for this step."""
    infos: list[dict[str, Any]] = [{"TimeLimit.truncated": cut} for cut in step.truncated.tolist()]
    for key, values in to_numpy(step.infos).items():
        for info, value in zip(infos, values.tolist() if values.ndim == 1 else values, strict=True):
            info[key] = value
    ended = step.dones.nonzero().flatten()
    finals = to_numpy(take(step.final_observations, ended))
    episodes = zip(
        ended.tolist(), step.episode_returns[ended].tolist(), step.episode_lengths[ended].tolist(), strict=True
    )
    for row, (env, total, steps) in enumerate(episodes):
        infos[env]["terminal_observation"] = take(finals, row)
        if not math.isnan(total):
            infos[env]["episode"] = {"r": total, "l": steps, "t": seconds}
    return infos


class ResetPool:
    """The start states from which each reset draws one. Keys that the pool lacks come from `initial_state`."""

    def __init__(self, pool: Any, like: State) -> None:
        if isinstance(like, dict) != isinstance(pool, Mapping):
            wanted = f"a dict with some of the keys {', '.join(like)}" if isinstance(like, dict) else "one tensor"
            raise UsageError(f"reset_pool must be {wanted}, as the state is.")
        if isinstance(like, dict):
            for key in pool.keys() - like.keys():
                raise unknown("key in reset_pool", key, like)
            self.states: Any = {key: _rows(f"reset_pool[{key!r}]", rows, like[key]) for key, rows in pool.items()}
        else:
            self.states = _rows("reset_pool", pool, like)
        sizes = sorted({len(rows) for rows in leaves(self.states)})
        if len(sizes) != 1:
            raise UsageError(
                f"The keys of reset_pool must have one length, not {sizes}." if sizes else "reset_pool is empty."
            )

    def draw(self, fresh: State, generator: torch.Generator) -> State:
        picks = torch.randint(length(self.states), (length(fresh),), generator=generator, device=generator.device)
        drawn = tree_map(lambda rows: rows.index_select(0, picks), self.states)
        return fresh | drawn if isinstance(fresh, dict) else drawn


def _rows(name: str, rows: Any, like: Tensor) -> Tensor:
    try:
        given = rows.detach() if isinstance(rows, Tensor) else torch.as_tensor(np.array(rows))
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{name} must be a tensor or an array of numbers.") from None
    if given.ndim and len(given) == 0:
        raise UsageError(f"{name} is empty.")
    if given.ndim != like.ndim or given.shape[1:] != like.shape[1:]:
        wanted = ", ".join(["size", *map(str, like.shape[1:])])
        raise UsageError(f"{name} has shape {tuple(given.shape)}, and must have shape ({wanted}).")
    cast = given.to(like.device, like.dtype, copy=True)
    if not given.isfinite().all() or not (like.is_floating_point() or torch.equal(cast.to(given), given)):
        raise UsageError(f"{name} must hold finite numbers that fit {like.dtype}.")
    return cast
