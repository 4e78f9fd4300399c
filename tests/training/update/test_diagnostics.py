"""The diagnostics in the log, and the line about a run that did not learn."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from torch import nn

import ppo_lab
from tests.files import config
from tests.helpers import ENGINES, REHEARSAL, build, device_of, weights
from tests.toys import Matching, Scripted


def logged(model):
    return {name.removeprefix("train/"): value for name, value in model.logger.name_to_value.items()}


@pytest.mark.parametrize("engine", [*ENGINES, REHEARSAL])
def test_they_are_what_sb3s_own_update_gives(engine, monkeypatch):
    settings, norms, clip = {"case": "box", "max_grad_norm": 1.2, "n_epochs": 4}, [], nn.utils.clip_grad_norm_
    monkeypatch.setattr(nn.utils, "clip_grad_norm_", lambda *args: norms.append(clip(*args).item()))
    theirs = build(sb3.PPO, device=device_of(engine), **settings).learn(64)
    monkeypatch.setattr(nn.utils, "clip_grad_norm_", clip)
    found, last = logged(build(engine=engine, **settings).learn(64)), np.array(norms[-8:])
    assert found["grad_norm"] == pytest.approx(last.mean(), rel=1e-3)
    assert 0 < found["grad_clip_fraction"] == (last > 1.2).mean() < 1
    assert found["advantage_std"] == pytest.approx(theirs.rollout_buffer.advantages.std(), rel=1e-3)
    assert found["weight_norm"] == pytest.approx(weights(theirs).norm().item(), rel=1e-4)


def test_each_later_phase_has_a_gradient_under_its_own_name():
    joint, split = (
        logged(build(variant=name, batch_size=32, n_epochs=1).learn(32)) for name in ("ppo", "ppo_split_optim")
    )
    assert np.hypot(split["grad_norm"], split["critic_grad_norm"]) == pytest.approx(joint["grad_norm"], rel=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_dead_and_saturated_units_are_dormant(activation, engine):
    model = build(engine=engine, learning_rate=0.0, policy_kwargs={"activation_fn": activation, "net_arch": [10]})
    with torch.no_grad():
        model.policy.mlp_extractor.policy_net[0].bias[:3] = model.policy.mlp_extractor.value_net[0].bias[:4] = -50
    assert logged(model.learn(64))["dormant_fraction"] == pytest.approx(7 / 20)


def diagnosis(folder, env, prepare=lambda policy: None, **settings):
    model = ppo_lab.PPO("MlpPolicy", ppo_lab.make_env(env, 4), n_steps=64, seed=0, device="cpu", **settings)
    with torch.no_grad():
        prepare(model.policy)
    model.learn(2048, run_dir=folder, eval_episodes=0)
    return config(folder)["diagnosis"]


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("CartPole-v1", {"learning_rate": 1.0}, ["the KL blew up", "the entropy collapsed", "dead or saturated"]),
        ("CartPole-v1", {"learning_rate": 1e-9}, ["barely moved"]),
        (lambda: Scripted(5), {}, ["every episode had the same return"]),
        (Matching, {"prepare": lambda policy: policy.action_net.bias[0].fill_(20)}, ["the entropy collapsed"]),
    ],
    ids=["blown up", "frozen", "no reward", "certain"],
)
def test_a_run_that_did_not_learn_gets_one_line(env, settings, words, tmp_path, caplog):
    line = diagnosis(tmp_path, env, **settings)
    assert all(each in line for each in words)
    assert caplog.messages.count(line) == 1


def test_one_that_learnt_at_once_gets_none(tmp_path):
    assert diagnosis(tmp_path, Matching, learning_rate=0.01) is None


def test_short_first_episodes_are_no_rise(tmp_path):
    """Only CartPole's shortest episodes end within the first 16 steps."""
    env = ppo_lab.make_env("CartPole-v1", 32, backend="tensor")
    model = ppo_lab.PPO("MlpPolicy", env, learning_rate=0, n_steps=16, n_epochs=1, seed=0)
    model.learn(8192, run_dir=tmp_path, eval_episodes=0)
    assert "barely moved" in config(tmp_path)["diagnosis"]


def test_one_huge_step_an_update_is_not_taken_for_none(tmp_path):
    line = diagnosis(tmp_path, "CartPole-v1", learning_rate=1, n_epochs=1, batch_size=4096)
    assert ("entropy collapsed" in line, "barely moved" in line) == (True, False)
