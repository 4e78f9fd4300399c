"""Two updates against SB3's, for drawn spaces, networks, settings, optimizers and scales.

A gap is judged against SB3's own sensitivity: how far its result moves when its weights start one rounding step away.
"""

from functools import cache

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from hypothesis import assume, example, given, reject, settings
from hypothesis import strategies as st
from torch import nn, optim

import ppo_lab
from tests.helpers import SMALL, vec, weights
from tests.toys import BOX, VECTOR, Noise

pytestmark = pytest.mark.slow

OBSERVATIONS = [
    VECTOR,
    spaces.Discrete(4),
    spaces.MultiDiscrete([2, 3]),
    spaces.Dict(a=VECTOR, b=spaces.MultiBinary(2)),
]
ACTIONS = [spaces.Discrete(3), BOX, spaces.MultiDiscrete([3, 2]), spaces.MultiBinary(3)]
OPTIMIZERS = [
    (optim.Adam, {"eps": 1e-5}),
    (optim.Adam, {"weight_decay": 0.01, "eps": 1e-5}),
    (optim.AdamW, {"eps": 1e-5}),
    (optim.SGD, {"momentum": 0.9}),
    (optim.RMSprop, {"eps": 1e-5}),
]
SCALES = st.sampled_from([1e-6, 1e-3, 1.0, 30.0, 1e3, 1e6])
WIDTHS = st.lists(st.integers(1, 40), max_size=2)
TASKS = st.fixed_dictionaries(
    {
        "observations": st.sampled_from(OBSERVATIONS),
        "actions": st.sampled_from(ACTIONS),
        "observation_scale": SCALES,
        "reward_scale": SCALES,
        "logit_scale": st.sampled_from([1.0, 1e2, 1e4]),
        "log_std_init": st.sampled_from([0.0, -3.0, -7.0]),
        "net_arch": st.fixed_dictionaries({"pi": WIDTHS, "vf": WIDTHS}),
        "activation_fn": st.sampled_from([nn.Tanh, nn.ReLU]),
        "optimizer": st.sampled_from(OPTIMIZERS),
        "settings": st.fixed_dictionaries(
            {
                "batch_size": st.sampled_from([5, 16, 32]),
                "gamma": st.sampled_from([0.0, 0.9, 1.0]),
                "gae_lambda": st.sampled_from([0.0, 0.95, 1.0]),
                "clip_range_vf": st.sampled_from([None, 0.05]),
                "normalize_advantage": st.booleans(),
                "ent_coef": st.sampled_from([0.0, 0.3]),
                "max_grad_norm": st.sampled_from([0.5, 100.0]),
                "seed": st.integers(0, 9),
            }
        ),
    }
)
PRICES = {
    "observations": VECTOR,
    "actions": spaces.Discrete(3),
    "observation_scale": 1e3,
    "reward_scale": 1.0,
    "logit_scale": 1.0,
    "log_std_init": 0.0,
    "net_arch": [64, 64],
    "activation_fn": nn.Tanh,
    "optimizer": OPTIMIZERS[0],
    "settings": {},
}


class Scaled(gym.Wrapper):
    """Multiplies the real-valued observations, and the rewards."""

    def __init__(self, task):
        super().__init__(Noise(task["observations"], task["actions"]))
        self.task = task

    def scaled(self, value):
        if isinstance(value, dict):
            return {key: self.scaled(part) for key, part in value.items()}
        return value * np.float32(self.task["observation_scale"]) if value.dtype == np.float32 else value

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        return self.scaled(observation), info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return self.scaled(observation), reward * self.task["reward_scale"], *rest


def change_in_two_updates(kind, task, nudge=None, **ours):
    """With `nudge`, a seed, each weight first moves one rounding step up or down."""
    policy_kwargs = {name: task[name] for name in ("net_arch", "activation_fn", "log_std_init")}
    policy_kwargs["optimizer_class"], policy_kwargs["optimizer_kwargs"] = task["optimizer"]
    policy = "MultiInputPolicy" if isinstance(task["observations"], spaces.Dict) else "MlpPolicy"
    given = SMALL | task["settings"] | ours
    model = kind(policy, vec(lambda: Scaled(task)), policy_kwargs=policy_kwargs, device="cpu", **given)
    with torch.no_grad():
        model.policy.action_net.weight *= task["logit_scale"]
        for parameter in model.policy.parameters() if nudge is not None else ():
            signs = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(nudge))
            parameter.copy_(parameter.nextafter(signs * torch.inf))
    start = weights(model)
    return weights(model.learn(64)).double() - start, start


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
@settings(max_examples=12)
@given(task=TASKS)
@example(task=PRICES)
@example(task=PRICES | {"observation_scale": 3e4})
@example(task=PRICES | {"observation_scale": 30.0})
def test_every_cpu_engine_is_as_close_to_sb3_as_sb3_is_to_itself(task):
    @cache
    def sb3s(nudge=None):
        try:
            change, start = change_in_two_updates(sb3.PPO, task, nudge)
        except ValueError:
            reject()
        assume(change.isfinite().all())  # SB3 itself may diverge
        return change, start

    expected, start = sb3s()
    rounding = 3 * torch.finfo(torch.float32).eps * (start.norm() + expected.norm())  # of storing each step's weights
    for engine in ("eager", "cpu_graph", "rehearsal"):
        gap = (change_in_two_updates(ppo_lab.PPO, task, engine=engine)[0] - expected).norm()
        # One nudge may miss a rounding that decides much, as at the edge of a clip, so several are tried.
        assert any(gap <= 5 * ((sb3s(nudge)[0] - expected).norm() + rounding) for nudge in range(30)), engine
    assert change_in_two_updates(ppo_lab.PPO, task, engine="eager", batch_values=False)[0].equal(expected)
