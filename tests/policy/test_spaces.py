"""Spaces that SB3 refuses or misreads."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy

import ppo_lab
from tests.helpers import ENGINES, SMALL, gap, vec
from tests.toys import IMAGE, VECTOR, Noise

SHIFTED = spaces.Discrete(3, start=-1)
GRID = spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, -1], [0, 5]])
PAIRS = {
    "shifted": (SHIFTED, SHIFTED),
    "narrow": (SHIFTED, spaces.Discrete(3, start=1, dtype=np.int32)),
    "grid": (GRID, GRID),
    "binary_grid": (spaces.MultiBinary([2, 2]), spaces.MultiBinary([2, 3])),
    "tuple": (spaces.Tuple([VECTOR, SHIFTED, GRID]), spaces.MultiBinary([3])),
    "dict": (spaces.Dict(a=SHIFTED, b=VECTOR), spaces.MultiDiscrete([2, 2], start=[7, -7])),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", PAIRS)
def test_learn_predict_save_and_load(name, engine, tmp_path):
    observations, actions = PAIRS[name]
    env = Noise(observations, actions)
    policy = "MultiInputPolicy" if name == "dict" else "MlpPolicy"
    model = ppo_lab.PPO(policy, env, engine=engine, **SMALL).learn(64)
    model.save(tmp_path / "m")
    loaded = ppo_lab.PPO.load(tmp_path / "m", env)
    one, batch = env.observation_space.sample(), model.get_env().reset()
    assert actions.contains(loaded.predict(one)[0])
    assert loaded.predict(batch)[0].shape == (1, *actions.shape)
    np.testing.assert_equal(loaded.predict(one, deterministic=True), model.predict(one, deterministic=True))
    evaluate_policy(loaded.learn(16), loaded.get_env(), 1)
    assert all(actions.contains(action) for action in env.received)
    if name == "shifted":
        assert set(map(int, env.received)) == {-1, 0, 1}


def test_a_shifted_observation_is_the_same_problem():
    shifted, plain = (vec(partial(Noise, space)) for space in (SHIFTED, spaces.Discrete(3)))
    assert gap(*(ppo_lab.PPO("MlpPolicy", env, **SMALL).learn(64) for env in (shifted, plain))) == 0


def test_an_image_in_a_tuple_gets_a_cnn():
    model = ppo_lab.PPO("MultiInputPolicy", Noise(spaces.Tuple([IMAGE, VECTOR])), **SMALL).learn(16)
    assert model.rollout_buffer.observations["0"].shape == (16, 1, 2, 36, 36)
