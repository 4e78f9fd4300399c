import numpy as np
import pytest
import torch
from gymnasium import spaces

import ppo_lab
from ppo_lab.envs import TensorVecEnv, from_gymnax, from_jax

pytestmark = pytest.mark.slow

jax = pytest.importorskip("jax")
gymnax = pytest.importorskip("gymnax")
jnp = jax.numpy


def recent(model, key):
    return np.mean([episode[key] for episode in model.ep_info_buffer])


def homing():
    def reset(key):
        return {"x": jax.random.uniform(key, (1,), minval=-1, maxval=1), "extra": (0, key)}

    def step(key, state, action):
        x = state["x"] + 0.2 * (action - 1) + 0.01 * jax.random.normal(key)
        return {"x": x, "extra": (state["extra"][0] + 1, key)}, -jnp.abs(x[0]), jnp.abs(x[0]) > 2

    shapes = {"observation_space": spaces.Box(-3, 3, (1,)), "action_space": spaces.Discrete(3)}
    return from_jax(reset, step, observe=lambda state: state["x"], max_episode_steps=10, **shapes)


def test_a_users_functions_learn():
    model = ppo_lab.PPO("MlpPolicy", TensorVecEnv(homing(), 64), n_steps=10, batch_size=160, learning_rate=3e-3, seed=0)
    assert recent(model.learn(640), "r") < -4 < -2 < recent(model.learn(12_000), "r")


def test_replicas_get_their_own_keys_and_a_pool_takes_paths():
    assert len(np.unique(TensorVecEnv(homing(), 32, seed=0).reset())) == 32
    assert (TensorVecEnv(homing(), 4, reset_pool={"x": [[0.5]]}).reset() == 0.5).all()


def test_a_graph_engine_declines():
    with pytest.raises(ValueError, match="DLPack"):
        ppo_lab.PPO("MlpPolicy", TensorVecEnv(homing(), 4, device="cpu"), n_steps=16, engine="rehearsal")


def test_gymnax_learns():
    env = TensorVecEnv(from_gymnax("CartPole-v1"), 64)
    model = ppo_lab.PPO("MlpPolicy", env, n_steps=32, batch_size=256, n_epochs=4, learning_rate=2e-3, seed=0)
    assert recent(model.learn(80_000), "l") > 150


@pytest.mark.parametrize("folds_in_the_limit", [False, True])
def test_gymnaxs_time_limit_is_a_truncation_with_its_final_observation(folds_in_the_limit):
    cart, params = gymnax.make("CartPole-v1")

    class OldStyle(type(cart)):
        def is_terminated(self, state, params):
            return super().is_terminated(state, params) | (state.time >= params.max_steps_in_episode)

    for limit, cut in ((3, True), (100, False)):  # pushing one way, the pole falls after about 9 steps
        made = from_gymnax(OldStyle() if folds_in_the_limit else cart, params.replace(max_steps_in_episode=limit))
        env, dones = TensorVecEnv(made, 1, seed=0), [False]
        env.reset()
        while not dones[0]:
            observations, _, dones, infos = env.step(torch.ones(1))
        assert infos[0]["TimeLimit.truncated"] == cut
        assert abs(observations[0, 1]) < 0.05 < 0.5 < infos[0]["terminal_observation"][1]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="Did you mean 'Pendulum-v1'"):
        from_gymnax("Pendulm-v1")
    with pytest.raises(ValueError, match="must also hold observation"):
        TensorVecEnv(from_gymnax("CartPole-v1"), 2, reset_pool={"state.x": [0.0]})
