"""Environments that come with conventions of their own."""

import gymnasium
import minigrid.wrappers
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from gymnasium.wrappers.vector import NumpyToTorch
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize

import ppo_lab
from ppo_lab.errors import UsageError
from tests.cli.helpers import lab
from tests.helpers import vec
from tests.toys import Noise

TINY = {"n_steps": 32, "batch_size": 16, "n_epochs": 1, "engine": "eager", "seed": 0, "device": "cpu"}
MINIGRID = "minigrid:MiniGrid-Empty-5x5-v0"


def native():
    return gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=3)


@pytest.mark.filterwarnings("ignore:The `render_mode` attribute")
def test_a_vector_env_in_sb3s_wrapper_gets_advice_that_works():
    with pytest.raises(UsageError, match=r"VecNormalize\(ppo_lab.make_env\(env\)\)"):
        ppo_lab.PPO("MlpPolicy", VecNormalize(native()))
    assert ppo_lab.PPO("MlpPolicy", VecNormalize(ppo_lab.make_env(native())), **TINY).learn(1).num_timesteps == 48


@pytest.mark.parametrize("on_device", [False, True])
def test_steps_that_only_reset_do_not_count_in_the_normaliser(on_device):
    env = ppo_lab.make_env(NumpyToTorch(native()) if on_device else native(), normalize={"gamma": 0})
    assert ppo_lab.PPO("MlpPolicy", env, **TINY).learn(1).rollout_buffer.holds_tensors == on_device
    assert (env.ret_rms.mean, env.ret_rms.count, env.obs_rms.count) == pytest.approx((1, 48, 50), rel=1e-4)


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_nor_do_they_in_a_stack_of_frames_or_a_monitor():
    model = ppo_lab.PPO("MlpPolicy", VecMonitor(VecFrameStack(ppo_lab.make_env(native()), 2)), **TINY).learn(1)
    buffer = model.rollout_buffer
    has_older_frame = buffer.observations[buffer.valid[:, 0], 0, :4].any(1)
    assert has_older_frame.tolist() == [False, True, True] * 8
    assert {each["l"] for each in model.ep_info_buffer} == {3}


class Counts(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"episode": 7}


def counting():
    return Counts(gymnasium.make("CartPole-v1", max_episode_steps=4))


@pytest.mark.parametrize(
    "make",
    [
        counting,
        lambda: vec(counting),
        lambda: ppo_lab.make_env(counting, 2),
        lambda: gymnasium.vector.SyncVectorEnv([counting] * 2),
    ],
)
def test_an_environments_own_counter_of_episodes_is_not_taken_for_a_report(make, tmp_path):
    ppo_lab.PPO("MlpPolicy", make(), **TINY).learn(1, run_dir=tmp_path, eval_env=make(), eval_episodes=2)
    runs = ppo_lab.load_runs(tmp_path)
    assert set(runs.episodes["return"]) == set(runs.runs["final_return"]) == {4}


def test_minigrids_text_is_named_with_the_wrapper_to_use():
    for make in (ppo_lab.make_env, lambda name: ppo_lab.PPO("MultiInputPolicy", name)):
        with pytest.raises(UsageError, match=r"'mission' is a MissionSpace.*minigrid.wrappers:ImgObsWrapper"):
            make(MINIGRID)


def test_images_too_small_for_the_nature_cnn_get_a_network_that_fits(here):
    flags = "--n-steps 16 --batch-size 16 --total-timesteps 16 --eval-episodes 1 --engine eager"
    assert lab(f"train --env {MINIGRID} --wrappers minigrid.wrappers:ImgObsWrapper {flags}") == 0
    [file] = here.glob("runs/*/*/seed-0/model.zip")
    image = minigrid.wrappers.ImgObsWrapper(gymnasium.make(MINIGRID)).reset(seed=0)[0]
    assert len({int(kind.load(file).predict(image, deterministic=True)[0]) for kind in (sb3.PPO, ppo_lab.PPO)}) == 1


def test_in_a_dict_only_the_small_images_are_flattened():
    space = spaces.Dict({name: spaces.Box(0, 255, (side, side, 3), np.uint8) for name, side in (("a", 35), ("b", 36))})
    model = ppo_lab.PPO("MultiInputPolicy", Noise(space, spaces.Discrete(2)), **TINY).learn(1)
    assert model.policy.features_dim == 35 * 35 * 3 + 256


def test_a_module_that_registers_no_such_id_is_named():
    with pytest.raises(
        UsageError, match=r"module json registered no id 'MinAtar/Breakout-v1'.*function that registers"
    ):
        ppo_lab.make_env("json:MinAtar/Breakout-v1")
    with pytest.raises(UsageError, match=r"registered no id .*Did you mean 'MiniGrid-Empty-5x5-v0'"):
        ppo_lab.make_env("minigrid:MiniGrid-Emty-5x5-v0")
