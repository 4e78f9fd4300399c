"""Whatever SB3's loop or its policies call may be replaced, and then runs as it does in SB3."""

import functools
import sys
import warnings
from unittest import mock

import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from sb3_contrib.common.maskable.distributions import MaskableCategorical
from sb3_contrib.common.recurrent.buffers import RecurrentRolloutBuffer
from stable_baselines3.common import buffers, callbacks, distributions, on_policy_algorithm, policies
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv
from torch.nn import functional

import ppo_lab
from tests.helpers import SMALL, Hooks, against_sb3, build, gap, python, vec
from tests.toys import Masked

PLACES = [
    *[(sb3.PPO, name) for name in ("train", "learn")],
    *[(OnPolicyAlgorithm, name) for name in ("collect_rollouts", "learn")],
    *[(buffers.RolloutBuffer, name) for name in ("add", "get", "_get_samples")],
    *[(torch, name) for name in ("min", "clamp", "multinomial", "tanh")],
    *[(functional, name) for name in ("mse_loss", "linear")],
    (torch.nn.utils, "clip_grad_norm_"),
    *[(torch.Tensor, name) for name in ("backward", "addcdiv_", "logsumexp")],
    (sys.modules["torch.optim.adam"], "_single_tensor_adam"),
    (torch.nn.utils.clip_grad, "_get_total_norm"),
    (torch.autograd, "backward"),
    (on_policy_algorithm, "obs_as_tensor"),
    (policies, "preprocess_obs"),
    (sb3.ppo.ppo, "explained_variance"),
    (callbacks.BaseCallback, "on_step"),
    (DummyVecEnv, "step_wait"),
    (torch.optim.Adam, "step"),
    (torch.nn.Tanh, "forward"),
]


def passing_on(method):
    @functools.wraps(method)
    def patch(*args, **kwargs):
        calls.append(1)
        return method(*args, **kwargs)

    calls = patch.calls = []
    return patch


@pytest.mark.parametrize(("owner", "name"), PLACES, ids=[f"{owner.__name__}.{name}" for owner, name in PLACES])
def test_a_patch_runs_as_often_as_in_sb3(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, patch := passing_on(getattr(owner, name)))
    counts, models = [], []
    for algorithm in (sb3.PPO, ppo_lab.PPO):
        models.append(build(algorithm))
        patch.calls.clear()
        with warnings.catch_warnings(action="error"):
            models[-1].learn(32)
        counts.append(len(patch.calls))
    assert counts[0] == counts[1] > 0
    assert gap(*models) < 1e-5


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (functional, "mse_loss", functional.smooth_l1_loss),
        (functional, "mse_loss", functools.partial(functional.mse_loss, reduction="sum")),
        (torch.nn.utils, "clip_grad_norm_", mock.Mock()),
        (torch, "mean", torch.sum),
        (distributions, "Normal", torch.distributions.Laplace),
    ],
    ids=["another of torch's", "a partial", "a mock", "a built-in", "a class"],
)
def test_a_replacement_need_not_be_a_function_of_the_users(owner, name, replacement, monkeypatch, caplog):
    unpatched = build(sb3.PPO, "box").learn(64)
    monkeypatch.setattr(owner, name, replacement)
    ours, theirs = against_sb3(case="box", steps=64)
    assert gap(ours, theirs) < 1e-6 < 1e-4 < gap(theirs, unpatched)
    assert f"{name} was replaced" in caplog.text


@pytest.mark.parametrize("when", ["step", "end"])
@pytest.mark.parametrize(("owner", "name"), [(functional, "mse_loss"), (torch, "tanh")])
def test_a_callback_may_patch_in_mid_run(owner, name, when, monkeypatch):
    original, models = getattr(owner, name), []

    def patch(callback):
        if callback.num_timesteps == {"step": 40, "end": 64}[when]:
            monkeypatch.setattr(owner, name, lambda *args: -original(*args))

    for kind in (ppo_lab.PPO, sb3.PPO):
        monkeypatch.setattr(owner, name, original)
        models.append(build(kind).learn(96, Hooks(**{when: patch})))
    assert gap(*models) < 1e-5


def test_a_patch_of_the_buffer_in_mid_rollout_runs_in_that_update_or_is_refused(monkeypatch, caplog):
    def patching(name):
        patch = passing_on(getattr(buffers.RolloutBuffer, name))
        return patch, Hooks(lambda _: monkeypatch.setattr(buffers.RolloutBuffer, name, patch))

    unpatched, (patch, callback) = build().learn(32), patching("get")
    assert gap(build().learn(32, callback), unpatched) < 1e-5
    assert len(patch.calls) == 2
    assert "get was replaced runs on SB3's own loop" in caplog.text
    monkeypatch.undo()
    with pytest.raises(ppo_lab.UsageError, match="add was replaced in mid-rollout"):
        build().learn(32, patching("add")[1])


def test_patches_on_sb3_contribs_classes_run_or_are_refused(monkeypatch):
    monkeypatch.setattr(MaskableCategorical, "entropy", lambda self: self.probs[:, 0])
    kinds = ppo_lab.MaskablePPO, sb3_contrib.MaskablePPO
    assert gap(*(kind("MlpPolicy", vec(Masked), device="cpu", **SMALL).learn(64) for kind in kinds)) < 1e-6
    monkeypatch.setattr(RecurrentRolloutBuffer, "get", passing_on(RecurrentRolloutBuffer.get))
    with pytest.raises(ppo_lab.UsageError, match=r"RecurrentRolloutBuffer\.get was replaced.* cannot serve an LSTM"):
        build(policy="MlpLstmPolicy")


def test_a_mixin_after_our_class_runs():
    class Twice(sb3.PPO):
        def train(self):
            super().train()
            super().train()

    class Both(ppo_lab.PPO, Twice):
        pass

    assert gap(build(Both).learn(64), build(Twice).learn(64)) == 0


def test_a_patch_runs_with_masks_and_on_a_tensor_environment(monkeypatch):
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", patch := passing_on(lambda *args: None))
    kinds = ppo_lab.MaskablePPO, sb3_contrib.MaskablePPO
    assert gap(*(kind("MlpPolicy", vec(Masked), device="cpu", **SMALL).learn(64) for kind in kinds)) == 0
    patch.calls.clear()
    ppo_lab.PPO("MlpPolicy", ppo_lab.make_env("CartPole-v1", 2, backend="tensor"), device="cpu", **SMALL).learn(32)
    assert len(patch.calls) == 4


def test_what_sb3s_loop_cannot_serve_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(sb3.PPO, "learn", passing_on(sb3.PPO.learn))
    with pytest.raises(ppo_lab.UsageError, match=r"PPO\.learn was replaced.* cannot serve variant='spo'"):
        build(variant="spo")
    with pytest.raises(ppo_lab.UsageError, match=r"PPO\.learn was replaced.* cannot serve run_dir"):
        build().learn(32, run_dir=tmp_path)


def test_a_variant_runs_with_a_patch_inside_the_policy(monkeypatch):
    plain = build(variant="spo").learn(32)
    monkeypatch.setattr(policies, "preprocess_obs", lambda observations, *_, **__: -observations)
    assert gap(build(variant="spo").learn(32), plain) > 1e-4


IN_SB3S_PLACE = """
import sb3_contrib, stable_baselines3, torch
from ppo_lab import PPO, MaskablePPO
stable_baselines3.PPO = stable_baselines3.ppo.PPO = PPO
sb3_contrib.MaskablePPO = MaskablePPO
model = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", n_steps=64, device="cpu").learn(64)
model.save("model")
stable_baselines3.PPO.load("model", model.env, device="cpu").learn(64)
print(*set(model.engines.values()))
torch.nn.utils.clip_grad_norm_ = lambda *args: None
print(*set(sb3_contrib.MaskablePPO("MlpPolicy", "Taxi-v4", n_steps=64).learn(64, use_masking=False).engines.values()))
"""


def test_our_class_may_take_the_place_of_sb3s(tmp_path):
    assert python("-c", IN_SB3S_PLACE, cwd=tmp_path).stdout.split() == ["cpu_graph", "eager"]
