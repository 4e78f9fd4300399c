import gymnasium as gym
import numpy as np
import pytest

import ppo_lab


def test_lunar_lander_piles_up_no_exhaust_and_gives_gymnasiums_steps_and_frames():
    pytest.importorskip("Box2D")
    ours, theirs = ppo_lab.make_env("LunarLander-v3", seed=0), gym.make("LunarLander-v3", render_mode="rgb_array")
    assert np.array_equal(ours.reset()[0], theirs.reset(seed=0)[0])
    for _ in range(30):
        assert np.array_equal(ours.step(np.array([2]))[0][0], theirs.step(2)[0])
    assert (len(ours.get_attr("particles")[0]), len(theirs.unwrapped.particles)) == (0, 30)
    assert ours.render().shape == theirs.render().shape
