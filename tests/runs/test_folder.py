from functools import partial

import pytest
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_lab
from tests.files import config, curves, episodes
from tests.helpers import ROOT, Hooks, build, vec
from tests.toys import Scripted


def test_the_folder_holds_the_whole_run(tmp_path):
    model = build(variant="ppo_split_optim", wrap=lambda env: VecNormalize(VecMonitor(env))).learn(96, run_dir=tmp_path)
    assert (tmp_path / "ppo_split_optim.py").read_text() == (ROOT / "variants" / "ppo_split_optim.py").read_text()
    written = config(tmp_path)
    assert (written["format"], written["status"], written["timesteps"]) == (1, "finished", 96)
    assert written["engines"] == model.engines
    assert written["settings"].items() >= {"n_steps": 16, "gamma": 0.99, "tail": "train", "n_envs": 2}.items()
    assert VecNormalize.load(tmp_path / "vecnormalize.pkl", build().env).obs_rms.count == model.env.obs_rms.count
    assert ppo_lab.PPO.load(tmp_path / "model.zip").num_timesteps == 96
    tags = ["time/collect_s", "time/values_s", "time/update_s", "time/fps", "train/loss", "train/critic_learning_rate"]
    tags += ["rollout/rows", "rollout/cut_fraction", "rollout/valid_fraction", "rollout/ep_rew_mean"]
    found = curves(tmp_path)
    assert {tag: [step for step, _ in found[tag]] for tag in tags} == {tag: [32, 64, 96] for tag in tags}


@pytest.mark.parametrize("wrap", [VecNormalize, lambda env: VecNormalize(VecMonitor(env))], ids=["bare", "monitored"])
def test_episodes_have_raw_returns(tmp_path, wrap):
    ppo_lab.PPO("MlpPolicy", wrap(vec(partial(Scripted, 3), 1)), n_steps=8, batch_size=8).learn(8, run_dir=tmp_path)
    assert episodes(tmp_path) == [(3, 3.0, 3), (6, 3.0, 3)]


def test_a_run_never_overwrites_another_but_may_carry_on(tmp_path):
    model = build().learn(32, run_dir=tmp_path)
    for other in (build(), model):
        with pytest.raises(ValueError, match="never overwrites"):
            other.learn(32, run_dir=tmp_path)
    model.learn(32, run_dir=tmp_path, reset_num_timesteps=False)
    assert [step for step, _ in curves(tmp_path)["train/loss"]] == [32, 64]


def test_an_arm_is_the_settings_without_the_seed(tmp_path):
    for index, settings in enumerate([{}, {"seed": 9, "verbose": 1}, {"gamma": 0.5}, {"variant": "spo"}]):
        build(**settings).learn(32, run_dir=tmp_path / str(index))
    arms = [config(tmp_path / str(index))["arm"] for index in range(4)]
    assert arms[0] == arms[1]
    assert len(set(arms)) == 3


def test_an_error_keeps_the_work_and_its_cause(tmp_path):
    with pytest.raises(ZeroDivisionError):
        build().learn(96, Hooks(step=lambda c: 1 / (c.num_timesteps - 40)), run_dir=tmp_path)
    assert config(tmp_path)["status"] == "failed"
    assert "ZeroDivisionError" in config(tmp_path)["error"]
    assert ppo_lab.PPO.load(tmp_path / "model.zip")._n_updates == 2


def test_a_callbacks_text_and_histograms_reach_tensorboard(tmp_path):
    def record(callback):
        callback.logger.record("note", "hello")
        callback.logger.record("returns", callback.model.rollout_buffer.returns)

    build().learn(32, Hooks(end=record), run_dir=tmp_path)
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()
    assert (tags["histograms"], tags["tensors"]) == (["returns"], ["custom_scalars__config__", "note/text_summary"])
