"""Copies of a PettingZoo game as an SB3 `VecEnv`, with one slot for each agent of each copy."""

import time
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from ppo_lab.envs.arrays import Info, copy_out, detached, layout, require_array_spaces, store
from ppo_lab.envs.factory import is_sb3_monitor
from ppo_lab.envs.gaps import Gaps
from ppo_lab.envs.masks import KEY, METHOD, BackendWithMasks
from ppo_lab.envs.multiagent.games import Game, Seen
from ppo_lab.errors import UsageError, unknown
from ppo_lab.policy.action_parts import choices_of
from ppo_lab.utils.trees import take

GAME_OVER = "game_over"
"""A key in the infos of all of a game's slots, at the step that ends the game."""


class PettingZooVecEnv(BackendWithMasks):
    """Slot `game * len(agents) + i` belongs to `agents[i]`. A game that ends is reset in the same step.

    An agent's episode runs from its entering the game to its leaving. In a turn-based game, a step is one move, and the
    reward of a move is returned when that agent's turn comes again, or its episode ends.
    """

    display_name = "A PettingZoo game"

    def __init__(self, games: Sequence[Game]) -> None:
        self.games, first = games, games[0].env
        self.agents = list(getattr(first, "possible_agents", ()))
        if not self.agents:
            raise UsageError(f"Each agent needs a slot, and {type(first.unwrapped).__name__} has no possible_agents.")
        observation_space, action_space = (
            _common_space(first, self.agents, kind) for kind in ("observation", "action")
        )
        require_array_spaces(observation_space)
        self.num_envs = n = len(games) * len(self.agents)
        self.gaps = Gaps(n, games[0].has_turns)
        self._places = {agent: place for place, agent in enumerate(self.agents)}
        self._observations = {
            key: np.zeros((n, *part.shape), part.dtype)  # type: ignore[misc]
            for key, part in layout(observation_space).items()
        }
        self._masks_now: list[Any] = [None] * n
        self._returns, self._lengths, self._start_time = np.zeros(n), np.zeros(n, np.int64), time.time()
        super().__init__(n, observation_space, action_space)
        self.metadata["render_fps"] = getattr(first, "metadata", {}).get("render_fps", 30)

    def reset(self) -> VecEnvObs:
        self._was_reset, self._returns[:], self._lengths[:] = True, 0, 0
        self._begin_step()
        for number, game in enumerate(self.games):
            seed = None if self._seeds[0] is None else self._seeds[0] + number
            self._take(number, game.reset(seed, self._options[number * len(self.agents)] or None))
        if not self._acting.any():
            raise UsageError("No agent is in the game after its reset.")
        for rows in self._observations.values():  # a normaliser will count these too, so they should be real ones
            rows[~self._acting] = rows[self._acting.argmax()]
        self.gaps.note_reset(self._acting)
        self._reset_seeds()
        self._reset_options()
        return copy_out(self._observations, self.observation_space)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        self._begin_step()
        self._lengths += self.gaps.acting
        for number, game in enumerate(self.games):
            slots = self._slots_of(number)
            acting = [(agent, slot) for agent, slot in zip(self.agents, slots, strict=True) if self.gaps.acting[slot]]
            self._take(number, game.step({agent: self._actions[slot] for agent, slot in acting}))
            if not self._acting[slots.start : slots.stop].any():
                self._start_again(number)
        self.gaps.note_step(self._dones, self._acting, self._completed)
        return copy_out(self._observations, self.observation_space), self._rewards, self._dones, self._infos

    def close(self) -> None:
        for game in self.games:
            game.env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        frames = [game.env.render() for game in self.games]
        return [frame for frame in frames for _ in self.agents]

    def has_attr(self, attr_name: str) -> bool:
        return self._offers_masks() if attr_name == METHOD else hasattr(self.games[0].env.unwrapped, attr_name)

    def has_mask_method(self) -> bool:
        return self._offers_masks()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        envs = [self.games[number].env.unwrapped for number in self._games_of(indices)]
        return [
            getattr(env, attr_name, None) if attr_name == "render_mode" else getattr(env, attr_name) for env in envs
        ]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        for number in self._games_of(indices):
            setattr(self.games[number].env.unwrapped, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        """It is called once for each game."""
        if self._answers(method_name, method_args, method_kwargs):
            return self._masks(indices)
        methods = dict(zip(self._games_of(indices), self.get_attr(method_name, indices), strict=True))
        results = {number: method(*method_args, **method_kwargs) for number, method in methods.items()}
        return [results[number] for number in self._games_of(indices)]

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [is_sb3_monitor(wrapper_class) for _ in self._get_indices(indices)]  # infos report episodes

    def _offers_masks(self) -> bool:
        if not self._was_reset:  # only a reset shows the keys of an info
            seeds, options = self._seeds, self._options
            self.reset()
            self._seeds, self._options = seeds, options
        return any(mask is not None for mask in self._masks_now)

    def _call_mask_method(self) -> Sequence[Any]:
        everything = np.ones(sum(choices_of(self.action_space)), bool)
        return [mask if acts else everything for mask, acts in zip(self._masks_now, self.gaps.acting, strict=True)]

    def _latest_observations(self) -> Mapping[Any, Any]:
        return self._observations

    def _slots_of(self, number: int) -> range:
        return range(number * len(self.agents), (number + 1) * len(self.agents))

    def _games_of(self, indices: VecEnvIndices) -> list[int]:
        return [slot // len(self.agents) for slot in self._get_indices(indices)]

    def _begin_step(self) -> None:
        self._acting, self._completed, self._dones = np.zeros((3, self.num_envs), bool)
        self._rewards = np.zeros(self.num_envs, np.float32)
        self._infos: list[Info] = [{} for _ in range(self.num_envs)]

    def _start_again(self, number: int) -> None:
        for agent, slot in zip(self.agents, self._slots_of(number), strict=True):
            if self._lengths[slot]:  # the game has dropped it without a word
                self._take(number, [Seen(agent, None, 0.0, True, False, {})])
            self._infos[slot][GAME_OVER] = True
        self._take(number, self.games[number].reset(None, None))

    def _take(self, number: int, sights: Iterable[Seen]) -> None:
        """Write what the agents of one game have seen into this step's outcome."""
        for seen in sights:
            if seen.agent not in self._places:
                raise unknown("agent, which possible_agents lacks:", seen.agent, map(str, self.agents))
            slot = number * len(self.agents) + self._places[seen.agent]
            self._check(seen)
            if seen.observation is not None:
                store(self._observations, slot, seen.observation)
            self._returns[slot] += seen.reward
            if self._lengths[slot]:  # so this is the outcome of an action
                self._complete(slot, seen)
            if seen.terminated or seen.truncated:
                self._returns[slot] = self._lengths[slot] = 0
            else:
                in_observation = self._observations[KEY][slot] if KEY in self._observations else None
                self._acting[slot], self._masks_now[slot] = True, deepcopy(seen.info.get(KEY, in_observation))

    def _check(self, seen: Seen) -> None:
        if np.ndim(seen.reward) or not isinstance(seen.reward, (int, float, np.generic, np.ndarray)):
            raise UsageError(f"The reward of the agent {seen.agent} must be a number, not {seen.reward!r}.")
        if seen.observation is None and not (seen.terminated or seen.truncated):
            raise UsageError(f"The agent {seen.agent} is in the game, and has no observation.")
        for key, rows in self._observations.items() if seen.observation is not None else ():
            shape = np.shape(seen.observation if key is None else seen.observation[key])
            if shape != rows.shape[1:]:
                what = "observation" if key is None else f"observation {key!r}"
                raise UsageError(f"The {what} of the agent {seen.agent} must have shape {rows.shape[1:]}, not {shape}.")

    def _complete(self, slot: int, seen: Seen) -> None:
        self._completed[slot], self._rewards[slot] = True, seen.reward
        info = self._infos[slot] = detached(dict(seen.info))
        info["TimeLimit.truncated"] = bool(seen.truncated and not seen.terminated)
        if seen.terminated or seen.truncated:
            self._dones[slot] = True
            info["terminal_observation"] = copy_out(take(self._observations, slot), self.observation_space)
            seconds = time.time() - self._start_time
            info["episode"] = {"r": float(self._returns[slot]), "l": int(self._lengths[slot]), "t": seconds}


def _common_space(env: Any, agents: Sequence[Any], kind: str) -> gymnasium.Space[Any]:
    first, *others = map(getattr(env, f"{kind}_space"), agents)
    for agent, space in zip(agents[1:], others, strict=True):
        if space != first:
            wrapper = "pad_observations_v0" if kind == "observation" else "pad_action_space_v0"
            raise UsageError(
                f"All agents share one policy, so they need one {kind} space. {agents[0]} has {first}, and {agent} has "
                f"{space}. SuperSuit's {wrapper} makes them alike."
            )
    return first
