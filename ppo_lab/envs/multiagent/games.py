"""PettingZoo's two interfaces, parallel and turn-based, as one."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ppo_lab.errors import UsageError


class Seen(NamedTuple):
    """What an agent sees when it is to act, or when its episode ends."""

    agent: Any
    observation: Any
    """None if a game shows none to an agent that has left."""
    reward: float
    """All that it has received since its last action."""
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


class ParallelGame:
    """A `ParallelEnv`: all agents that are in the game act at once."""

    has_turns = False

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None, options: Any) -> Iterator[Seen]:
        observations, infos = _parts("reset", self.env.reset(seed=seed, options=options), 2)
        for agent in self.env.agents:
            yield Seen(agent, observations.get(agent), 0.0, False, False, infos.get(agent, {}))

    def step(self, actions: dict[Any, Any]) -> Iterator[Seen]:
        acted = list(actions)
        observations, rewards, terminations, truncations, infos = _parts("step", self.env.step(actions), 5)
        for agent in dict.fromkeys([*acted, *self.env.agents]):
            truncated, is_in = truncations.get(agent, False), agent in self.env.agents
            terminated = terminations.get(agent, False) or not (is_in or truncated)
            observation = observations.get(agent)
            yield Seen(agent, observation, rewards.get(agent, 0.0), terminated, truncated, infos.get(agent, {}))


class TurnBasedGame:
    """An `AECEnv`: one agent acts at a time."""

    has_turns = True

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None, options: Any) -> Iterator[Seen]:
        self.env.reset(seed=seed, options=options)
        return self._until_next_turn()

    def step(self, actions: dict[Any, Any]) -> Iterator[Seen]:
        self.env.step(actions[self.env.agent_selection])
        return self._until_next_turn()

    def _until_next_turn(self) -> Iterator[Seen]:
        """An agent whose episode has ended gets one more turn, to see that, in which it passes."""
        while self.env.agents:
            yield (seen := Seen(self.env.agent_selection, *self.env.last()))
            if not (seen.terminated or seen.truncated):
                return
            self.env.step(None)


Game = ParallelGame | TurnBasedGame
_KINDS: dict[str, type[Game]] = {"ParallelEnv": ParallelGame, "AECEnv": TurnBasedGame}


def _parts(method: str, result: Any, count: int) -> tuple[Any, ...]:
    if not (isinstance(result, tuple) and len(result) == count and all(isinstance(x, Mapping) for x in result)):
        raise UsageError(f"A ParallelEnv's {method} must return {count} dicts, each with an entry for every agent.")
    return result


def as_game(env: Any) -> Game | None:
    """None if this is no PettingZoo environment."""
    names = [base.__name__ for base in type(env).__mro__ if base.__module__.startswith("pettingzoo.")]
    return next((kind(env) for name, kind in _KINDS.items() if name in names), None)


def layers_of(env: Any) -> list[Any]:
    """A game's wrappers and conversions, outermost first, and then the game itself."""
    inner = (
        getattr(env, "aec_env", None) if type(env).__name__ == "aec_to_parallel_wrapper" else getattr(env, "env", None)
    )
    return [env] if as_game(inner) is None or env is env.unwrapped else [env, *layers_of(inner)]
