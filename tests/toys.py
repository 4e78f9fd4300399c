"""Small environments. Imports no torch, so that workers can make them."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-1, 1, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 36, 2), np.uint8)
BOX = spaces.Box(-1, 1, (2,), np.float32)


def numbers(value):
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else None
    return np.ravel(value).astype(np.float64) if parts is None else np.concatenate([numbers(part) for part in parts])


class Noise(gym.Env):
    """Random observations in any space. Rewards follow the action; episodes both terminate and run out of time."""

    def __init__(self, observation_space=VECTOR, action_space=None, limit=7, has_cost=False):
        self.observation_space = deepcopy(observation_space)
        self.action_space = deepcopy(action_space or spaces.Discrete(3))
        self.limit, self.has_cost = limit, has_cost
        self.received = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {"options": options} if options else {}

    def step(self, action):
        self.t += 1
        self.received.append(np.array(action))
        reward = float(np.sin(numbers(action).sum() + self.t))
        info = {"t": self.t} if self.t % 3 == 0 else {}
        info |= {"cost": abs(reward)} if self.has_cost else {}
        return self.observation_space.sample(), reward, bool(self.np_random.random() < 0.1), self.t >= self.limit, info


class Scripted(gym.Env):
    """Observes the steps taken in its episode, which lasts `length` steps and pays 1 for each."""

    observation_space = spaces.Box(0, 100, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length, truncates=False):
        self.length, self.truncates, self.steps = length, truncates, 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        self.steps += 1
        over = self.t == self.length
        return np.full(1, self.t, np.float32), 1.0, over and not self.truncates, over and self.truncates, {}


class Matching(gym.Env):
    """One step: the action that equals the observation pays 1, and the other -1."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        return self.state, 1.0 if action == self.state else -1.0, True, False, {}
