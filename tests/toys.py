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
        self.action_space = deepcopy(spaces.Discrete(3) if action_space is None else action_space)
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
        self.received.append(action if isinstance(action, (dict, tuple)) else np.array(action))
        reward = float(np.sin(numbers(action).sum() + self.t))
        info = {"t": self.t} if self.t % 3 == 0 else {}
        info |= {"cost": abs(reward)} if self.has_cost else {}
        return self.observation_space.sample(), reward, bool(self.np_random.random() < 0.1), self.t >= self.limit, info


HYBRID = spaces.Dict(
    [
        ("move", spaces.Box(-2, 0.5, (2,))),
        ("tool", spaces.Discrete(3, start=-1)),
        ("more", spaces.Tuple([spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(2)])),
    ]
)


def choices(space, action):
    """For each discrete dimension of an action: how many choices it has, and which was taken, counted from 0."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return [pair for key in keys for pair in choices(space[key], action[key])]
    if isinstance(space, spaces.Box):
        return []
    taken = np.ravel(action - getattr(space, "start", 0)).astype(int)
    counts = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
    return list(zip(np.broadcast_to(np.ravel(counts), taken.shape), taken, strict=True))


class Masked(Noise):
    """Offers random masks through the "method", the "info" or the "observation". A forbidden action raises."""

    def __init__(self, observation_space=VECTOR, action_space=None, source="method", **settings):
        super().__init__(observation_space, spaces.Discrete(5) if action_space is None else action_space, **settings)
        self.source, self.calls, self.seen = source, 0, self.observation_space
        self.counts = [count for count, _ in choices(self.action_space, deepcopy(self.action_space).sample())]
        if source == "method":
            self.action_masks = self.current_mask
        if source == "observation":
            self.observation_space = spaces.Dict(seen=self.seen, action_mask=spaces.Box(0, 1, (sum(self.counts),)))

    def current_mask(self):
        self.calls += 1
        return np.concatenate(self.allowed)

    def reset(self, *, seed=None, options=None):
        return self.with_new_mask(*super().reset(seed=seed))

    def step(self, action):
        for allowed, (_, taken) in zip(self.allowed, choices(self.action_space, action), strict=True):
            assert allowed[taken], "a forbidden action was taken"
        observation, *outcome, info = super().step(action)
        observation, info = self.with_new_mask(observation, info)
        return observation, *outcome, info

    def with_new_mask(self, observation, info):
        draw = self.np_random
        self.allowed = [(draw.random(n) < 0.4) | (np.arange(n) == draw.integers(n)) for n in self.counts]
        mask = np.concatenate(self.allowed)
        if self.source == "observation":
            observation["action_mask"] = mask.astype(np.float32)
        return observation, info | ({"action_mask": mask.astype(np.int8)} if self.source == "info" else {})


class Recall(gym.Env):
    """It shows a bit, and two steps later pays 1 for an allowed action of that parity.

    One even and one odd action are allowed, and only the mask tells which. So the best return is 1 with memory and
    masks, 1/2 with masks alone, and 1/4 with memory alone.
    """

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.t = self.np_random.integers(2), 0
        self.allowed = 2 * self.np_random.integers(4, size=2) + [0, 1]
        return np.full(1, 2 * self.bit - 1, np.float32), {}

    def action_masks(self):
        return np.isin(np.arange(8), self.allowed)

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), float(self.t == 3 and action == self.allowed[self.bit]), self.t == 3, False, {}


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


class Careless(Noise):
    """It draws from NumPy's global generator, already in its constructor."""

    def __init__(self):
        super().__init__()
        self.scale = np.random.rand()

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.scale * np.random.rand(), *rest
