"""Bad numbers stop a run, and leave a sound model."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import ppo_lab
from ppo_lab.envs import TensorEnv, TensorVecEnv
from ppo_lab.errors import Diverged, TrainingError
from ppo_lab.training.rollout.finite import first_bad, looks_finite
from tests.helpers import ENGINES, SMALL, Hooks, build, device_of, weights

BAD = [("observation", math.nan), ("observation", -math.inf), ("reward", math.inf), ("reward", math.nan)]


class Spoiling(gymnasium.Env):
    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,))

    def __init__(self, what=None, value=None, truncates=False):
        self.what, self.value, self.truncates, self.steps = what, value, truncates, 0

    def reset(self, **kwargs):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        assert np.isfinite(action).all()
        self.steps += 1
        what = self.what if self.steps == 21 else None
        seen = np.array([self.steps % 3, self.value if what == "observation" else 1], np.float32)
        return seen, self.value if what == "reward" else 1.0, False, self.truncates and what is not None, {}


class SpoilingReplicas(TensorEnv):
    observation_space, action_space, max_episode_steps = Spoiling.observation_space, Spoiling.action_space, None

    def __init__(self, what, value, limit=None):
        self.what, self.value, self.max_episode_steps = what, value, limit

    def initial_state(self, n, generator):
        return torch.zeros(n, device=generator.device)

    def observe(self, state):
        return torch.stack([state % 3, self._spoil("observation", state)], 1)

    def transition(self, state, action, generator):
        return state + 1, self._spoil("reward", state + 1), state < 0

    def _spoil(self, what, state):
        hit = (state == 21) & (torch.arange(len(state), device=state.device) == 1)
        return torch.ones_like(state).masked_fill(hit, self.value if what == self.what else 1)


def three(backend, what, value, engine, cut=False):
    if backend == "tensor":
        return TensorVecEnv(SpoilingReplicas(what, value, 21 if cut else None), 3, device=device_of(engine))
    return DummyVecEnv([Spoiling, lambda: Spoiling(what, value, cut), Spoiling])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("backend", ["host", "tensor"])
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(("what", "value"), BAD)
def test_a_bad_number_is_named_with_its_environment_and_step(engine, backend, normalized, what, value):
    env = three(backend, what, value, engine)
    env = VecNormalize(env) if normalized else env
    model = ppo_lab.PPO("MlpPolicy", env, engine=engine, device=device_of(engine), **SMALL)
    with pytest.raises(TrainingError, match=f"The {what} of environment 1 has the value {value} at step 63."):
        model.learn(200)
    assert weights(model).isfinite().all()
    if normalized:
        assert np.isfinite([*env.obs_rms.mean, *env.obs_rms.var, env.ret_rms.var, *env.returns]).all()


@pytest.mark.parametrize("backend", ["host", "tensor"])
def test_the_observation_that_is_bootstrapped_is_checked_too(backend):
    model = ppo_lab.PPO("MlpPolicy", three(backend, "observation", math.nan, "auto", cut=True), device="cpu", **SMALL)
    with pytest.raises(TrainingError, match=r"final observation of environment 1 has the value nan at step 63\."):
        model.learn(200)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("variant", ["ppo", "ppo_split_optim"])
@pytest.mark.parametrize("update", [1, 3])
def test_an_update_that_spoils_the_weights_is_undone(engine, variant, update):
    model, before = build(engine=engine, variant=variant), []

    def moments():
        states = (
            state for each in model._lab_parts.trainer.optimizers.all(model.policy) for state in each.state.values()
        )
        return [state["exp_avg"].clone() for state in states if state["step"] > 0]

    def spoil(hooks):
        if model.num_timesteps == 32 * update:
            model.rollout_buffer.returns[5, 1] = np.inf
            before.extend([weights(model), moments()])

    with pytest.raises(Diverged, match=f"in the update at step {32 * update}. The model is back as it was"):
        model.learn(200, Hooks(end=spoil))
    assert torch.equal(weights(model), before[0])
    assert [each.tolist() for each in moments()] == [each.tolist() for each in before[1]]
    assert weights(model.learn(32)).isfinite().all()


def test_a_last_step_that_spoils_a_weight_is_seen_though_the_loss_was_finite():
    model = build(engine="eager", n_epochs=1, batch_size=32)
    model.policy.optimizer.register_step_post_hook(lambda *_: model.policy.value_net.bias.data.fill_(math.inf) and None)
    before = weights(model)
    with pytest.raises(Diverged, match=r"The weight value_net\.bias is no longer finite"):
        model.learn(32)
    assert torch.equal(weights(model), before)


@given(arrays(st.sampled_from([np.float32, np.float64]), array_shapes(max_side=9)))
def test_the_quick_test_misses_nothing(values):
    bad = np.argwhere(~np.isfinite(values))
    assert not (len(bad) and looks_finite({"key": values}))
    assert (first_bad(values) or [None])[0] == (bad[0, :1].tolist() if len(bad) else None)


@pytest.mark.parametrize(("what", "value"), BAD)
@pytest.mark.parametrize("own_buffer", [False, True])
def test_neither_a_frozen_normaliser_nor_sb3s_loop_hides_one(what, value, own_buffer):
    env = VecNormalize(three("host", what, value, "auto"), training=False)
    kind = type("Own", (RolloutBuffer,), {}) if own_buffer else None
    with pytest.raises(TrainingError, match=f"The {what} of environment 1 has the value {value} at step 63."):
        ppo_lab.PPO("MlpPolicy", env, rollout_buffer_class=kind, device="cpu", **SMALL).learn(200)
