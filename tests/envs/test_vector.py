"""Gymnasium's vector environments."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import NormalizeReward

import ppo_lab
from tests.helpers import ENGINES, SMALL, gap, vec
from tests.toys import VECTOR, Noise, Scripted

MAKE = partial(Noise, spaces.Dict(a=VECTOR, b=spaces.Discrete(3)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [partial(SyncVectorEnv, copy=False), partial(AsyncVectorEnv, context="spawn")])
def test_every_mode_trains_as_single_environments_do(kind, mode):
    with closing(kind([MAKE] * 2, autoreset_mode=mode)) as env:
        ours = ppo_lab.PPO("MultiInputPolicy", env, **SMALL).learn(96)
    singles = ppo_lab.PPO("MultiInputPolicy", vec(MAKE), **SMALL).learn(96)
    assert gap(ours, singles) == 0
    assert ours.num_timesteps == 96
    assert {episode["l"] for episode in ours.ep_info_buffer} <= set(range(1, 8))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("truncates", [False, True])
def test_a_step_that_only_resets_is_invalid_and_not_counted(truncates, engine):
    base = SyncVectorEnv([partial(Scripted, 2, truncates), partial(Scripted, 3, truncates)])
    env = gym.wrappers.vector.RecordEpisodeStatistics(base)
    model = ppo_lab.PPO(
        "MlpPolicy", env, n_steps=6, batch_size=4, gamma=0.5, gae_lambda=1.0, engine=engine, learning_rate=0.0
    )
    model.policy.value_net.weight.data.zero_()
    model.policy.value_net.bias.data.fill_(10)
    buffer = model.learn(1).rollout_buffer
    assert buffer.valid.T.tolist() == [[1, 1, 0, 1, 1, 0], [1, 1, 1, 0, 1, 1]]
    assert model.num_timesteps == 9 == sum(single.steps for single in base.envs)
    assert buffer.returns[buffer.valid[:, 0], 0].tolist() == ([4, 6] if truncates else [1.5, 1]) * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point"),
        lambda: AsyncVectorEnv([partial(gym.make, "CartPole-v1")] * 2, shared_memory=False, context="spawn"),
    ],
)
def test_environments_that_cannot_be_reset_singly(make):
    with closing(make()) as env:
        model = ppo_lab.PPO("MlpPolicy", env, n_steps=128, seed=0).learn(1)
        with pytest.raises(ValueError, match=r"Gymnasium VectorEnv \w+ cannot"):
            ppo_lab.PPO("MlpPolicy", env, max_mult=2, tail="pause")
    buffer = model.rollout_buffer
    assert model.num_timesteps == buffer.valid.sum() < buffer.valid.size
    assert (buffer.rewards == buffer.valid).all()
    assert all(episode["r"] == episode["l"] for episode in model.ep_info_buffer)


def test_episodes_are_right_under_a_wrapper_that_masked_resets_confuse():
    base = SyncVectorEnv([partial(Scripted, 3), partial(Scripted, 5)], autoreset_mode=AutoresetMode.DISABLED)
    model = ppo_lab.PPO("MlpPolicy", gym.wrappers.vector.RecordEpisodeStatistics(base), **SMALL).learn(1)
    assert {episode["l"] for episode in model.ep_info_buffer} == {3, 5}


@pytest.mark.parametrize("wrapper", [partial(gym.wrappers.vector.ClipReward, max_reward=0.5), NormalizeReward])
@pytest.mark.parametrize("is_recorded", [False, True])
def test_returns_are_raw_under_a_reward_wrapper_and_training_is_not(wrapper, is_recorded):
    changed = wrapper(base := gym.make_vec("CartPole-v1", 2))
    env = gym.wrappers.vector.RecordEpisodeStatistics(changed) if is_recorded else changed
    model = ppo_lab.PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0, engine="eager").learn(1)
    assert len(model.ep_info_buffer) > 2
    assert all(episode["r"] == episode["l"] for episode in model.ep_info_buffer)
    assert not (model.rollout_buffer.rewards == 1).any()
    assert changed.env is base


def test_ataris_own_clipping_gets_a_warning():
    games = pytest.importorskip("ale_py.vector_env").AtariVectorEnv("pong", 1)
    with pytest.warns(UserWarning, match="it has reward_clipping"):
        ppo_lab.PPO("CnnPolicy", games, n_steps=64)
