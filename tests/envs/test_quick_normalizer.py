"""The compiled step of `VecNormalize` gives SB3's bytes."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from ppo_lab.envs.quick_normalizer import QuickNormalizer
from ppo_lab.envs.stepping import step_function
from tests.helpers import vec
from tests.toys import Noise

SWITCHES = st.fixed_dictionaries({name: st.booleans() for name in ("training", "norm_obs", "norm_reward")})


def normalizer(n=2, size=3, dtype=np.float32):
    env = VecNormalize(vec(lambda: Noise(spaces.Box(-9, 30, (size,), dtype)), n), clip_obs=1.5, clip_reward=1)
    env.seed(0)
    env.reset()
    return env


def state(env):
    moments = [getattr(each, name) for each in (env.obs_rms, env.ret_rms) for name in ("mean", "var", "count")]
    return [*moments, env.returns, env.old_obs, env.old_reward]


@given(st.sampled_from([1, 2, 7, 8, 21]), st.sampled_from([1, 2, 9]), st.sampled_from([np.float32, float]), SWITCHES)
def test_outcomes_and_statistics_are_sb3s(n, size, dtype, switches):
    ours, theirs = normalizer(n, size, dtype), normalizer(n, size, dtype)
    step = step_function(ours, is_watched=False, is_quiet=True, compiles=True)
    assert isinstance(step.__self__, QuickNormalizer)
    kept, before = ours.obs_rms.mean, ours.obs_rms.mean.copy()
    for count in range(12):
        for env in (ours, theirs) * (count == 6):
            vars(env).update(switches)
        got, want = step(actions := np.arange(n) % 3), theirs.step(actions)
        pairs = [*zip([*got[:3], *state(ours)], [*want[:3], *state(theirs)], strict=True), (kept, before)]
        pairs += [[each[3][env]["terminal_observation"] for each in (got, want)] for env in np.flatnonzero(want[2])]
        for one, other in pairs:
            assert (type(one), np.asarray(one).tobytes()) == (type(other), np.asarray(other).tobytes())


@pytest.mark.parametrize("where", ["instance", "class", "statistics"])
def test_a_patch_is_called(where, monkeypatch):
    env, calls = normalizer(), []
    owner, name = {"instance": (env, "_update_reward"), "class": (VecNormalize, "_update_reward")}.get(
        where, (RunningMeanStd, "update_from_moments")
    )
    monkeypatch.setattr(owner, name, lambda *args: calls.append(1))
    step_function(env, is_watched=False, is_quiet=True, compiles=True)(np.zeros(2, int))
    assert calls


@pytest.mark.parametrize("compiles", [False, True])
def test_a_quiet_step_does_not_hide_an_infinity_that_is_clipped(compiles):
    env = VecNormalize(
        vec(lambda: gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda _: np.inf)), training=False
    )
    env.reset()
    _, rewards, _, infos = step_function(env, False, True, compiles)(np.zeros((2, 1), np.float32))
    assert np.isfinite(rewards).all()
    assert infos is not None
