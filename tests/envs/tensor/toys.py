import numpy as np
import torch
from gymnasium import spaces

from ppo_lab.envs import TensorEnv


class Counting(TensorEnv):
    """`Scripted` as tensors: replica i observes its steps, and terminates after lengths[i] of them."""

    observation_space = spaces.Box(0, 100, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, lengths=(3, 5), limit=None):
        self.lengths, self.max_episode_steps = lengths, limit

    def initial_state(self, n, generator):
        ends = [torch.full((1,), float(length), device=generator.device) for length in self.lengths]
        return {"t": torch.zeros(n, 1, device=generator.device), "end": torch.cat(ends)}

    def observe(self, state):
        return state["t"]

    def transition(self, state, action, generator):
        t = state["t"] + 1
        return state | {"t": t}, torch.ones_like(state["end"]), t[:, 0] == state["end"]


class Walk(TensorEnv):
    """Random starts and steps, with dict observations."""

    observation_space = spaces.Dict(place=spaces.Box(-99, 99, (2,), np.float32), side=spaces.Discrete(2))
    action_space = spaces.Box(-1, 1, (2,), np.float32)
    max_episode_steps = 5

    def initial_state(self, n, generator):
        place, goal = torch.rand(2, n, 2, generator=generator, device=generator.device)
        return {"place": place, "goal": goal}

    def observe(self, state):
        return {"place": state["place"], "side": (state["goal"][:, 0] > 0.5).long()}

    def transition(self, state, action, generator):
        place = state["place"] + action + torch.rand(action.shape, generator=generator, device=generator.device)
        return state | {"place": place}, -(place - state["goal"]).norm(dim=1), place[:, 0] > 2


class CostlyWalk(Walk):
    def transition(self, state, action, generator):
        return *super().transition(state, action, generator), {"cost": action.abs().sum(1), "place": state["place"]}


class GearedWalk(Walk):
    """Hybrid actions. The place decides which gear is forbidden, and taking that one gives a reward of NaN."""

    action_space = spaces.Dict([("move", Walk.action_space), ("gear", spaces.Discrete(3, start=1))])

    def action_masks(self, state):
        return torch.arange(3, device=state["place"].device) != (10 * state["place"][:, :1]).abs().long() % 3

    def transition(self, state, action, generator):
        gear = action["gear"][:, None]
        after, reward, terminated = super().transition(state, action["move"] * gear / 3, generator)
        return after, reward.where(self.action_masks(state).gather(1, gear - 1)[:, 0], torch.nan), terminated
