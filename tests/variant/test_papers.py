"""The built-in variants that change more than a loss. Each does what its paper is about."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch

import ppo_lab
from benchmarks.studies.tasks import Chain, Speeding
from ppo_lab import UsageError
from ppo_lab.envs import TensorVecEnv
from tests.envs.tensor.toys import CostlyWalk
from tests.helpers import (
    CUDA_GRAPH,
    EXACT,
    NEEDED_OPTIONS,
    REHEARSAL,
    SMALL,
    Hooks,
    build,
    device_of,
    gap,
    part_of,
    vec,
)
from tests.runs.test_resuming import assert_resumes_exactly
from tests.toys import BOX, Noise, Scripted

OPTIONS = {
    "rpo": {},
    "ppo_beta": {},
    "ppo_layer_norm": {},
    "ppo_popart": {},
    "ppo_hl_gauss": {},
    "ppo_rnd": {},
    "ppg": {"aux_every": 2, "aux_epochs": 2},
    "ppo_lagrangian": {"cost_limit": 1.0},
    "ppo_muon": {"muon_rate_factor": 3},
    "ppo_redo": {"redo_every": 6, "dormant_threshold": 0.5},
    "ppo_adaptive_lr": {"per_minibatch": True, "desired_kl": 1e-3},
    "ppo_beta+ppo_popart+ppo_rnd+ppo_split_optim": {},
    "ppo_layer_norm+ppo_hl_gauss+spo": {},
    "ppo_symmetry": NEEDED_OPTIONS["ppo_symmetry"] | {"mirror_coef": 0.5},
}
CHANGE_THE_ACTOR = ("rpo", "ppo_beta", "ppo_layer_norm", "ppo_gru")


def make(variant, engine="eager", **settings):
    env, options = vec(lambda: Noise(action_space=BOX, has_cost=True)), OPTIONS[variant]
    given = SMALL | {"variant": variant, "variant_kwargs": options, "device": device_of(engine)} | settings
    return ppo_lab.PPO("MlpPolicy", env, engine=engine, **given)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning:tests.variant.test_papers")
@pytest.mark.parametrize("engine", ["auto", REHEARSAL, CUDA_GRAPH])
@pytest.mark.parametrize("variant", OPTIONS)
def test_each_agrees_with_eager_and_leaves_no_stage_to_it(variant, engine):
    ours, eager = make(variant, engine).learn(128), make(variant, device=device_of(engine)).learn(128)
    if variant == "ppg" and engine == "cuda_graph":
        # Its phase starts at the KL's minimum, where Adam can magnify the rounding of a graph's fused step.
        fused = {"optimizer_kwargs": {"eps": 1e-5, "fused": True}}
        eager = make(variant, device="cuda", policy_kwargs=fused).learn(128)
    assert "eager" not in ours.engines.values()
    assert gap(ours, eager) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("variant", list(OPTIONS)[:-2])
def test_each_resumes_to_the_same_bytes(tmp_path, variant):
    env, made = "tests.envs.tensor.toys:CostlyWalk", {"normalize": {"norm_obs_keys": ["place"]}}
    assert_resumes_exactly(
        tmp_path, "update", env=env, made=made, variant=variant, variant_kwargs=OPTIONS[variant], engine="eager"
    )


@pytest.mark.parametrize("variant", list(OPTIONS)[:10])
def test_a_file_loads_as_the_same_policy_or_not_at_all(tmp_path, variant, recwarn):
    model, observations = make(variant).learn(64), np.random.rand(5, 3)
    model.save(tmp_path / "model")
    loaded = [ppo_lab.PPO.load(tmp_path / "model", device="cpu")]
    if variant in CHANGE_THE_ACTOR:
        with pytest.raises((ValueError, RuntimeError), match=r"needs its PPO Lab variant|Missing key"):
            sb3.PPO.load(tmp_path / "model")
    else:
        loaded.append(sb3.PPO.load(tmp_path / "model", device="cpu"))
    assert any("not in plain SB3" in str(each.message) for each in recwarn) == (variant in CHANGE_THE_ACTOR)
    for each in loaded:
        assert np.array_equal(*(one.predict(observations, deterministic=True)[0] for one in (model, each)))
    assert torch.equal(*(each.policy.predict_values(torch.tensor(observations)) for each in (model, loaded[0])))


@pytest.mark.parametrize(
    ("variant", "hook"), [("rpo+ppo_beta", "action_distribution"), ("ppo_popart+ppo_hl_gauss", "state_value")]
)
def test_two_heads_for_one_network_conflict(variant, hook):
    with pytest.raises(UsageError, match=f"more than one part replaces {hook}"):
        build(case="box", variant=variant)


@pytest.mark.parametrize("tail", ["pause", "drop"])
def test_those_that_read_rollouts_train_together_on_long_ones(tail):
    settings = {"variant": "ppo_split_optim+ppg+ppo_rnd+ppo_lagrangian+ppo_popart", "variant_kwargs": {"aux_every": 1}}
    env = TensorVecEnv(CostlyWalk(), 3, device="cpu")
    model = ppo_lab.PPO("MultiInputPolicy", env, max_mult=2, tail=tail, engine="eager", **SMALL, **settings).learn(100)
    assert {"train/aux_kl", "train/episode_cost", "train/return_std"} <= model.logger.name_to_value.keys()


def test_rpo_without_noise_is_ppo():
    ours, state = build(case="box", variant="rpo", variant_kwargs={"rpo_alpha": 0}, **EXACT).learn(96), torch.rand(1)
    assert gap(ours, build(sb3.PPO, "box").learn(96)) == 0
    assert torch.rand(1) == state


def test_rpo_adds_noise_in_the_update_only():
    ours, plain = (build(case="box", variant=name, learning_rate=0, engine="eager").learn(1) for name in ("rpo", "ppo"))
    assert np.array_equal(ours.rollout_buffer.actions, plain.rollout_buffer.actions)
    assert ours.logger.name_to_value["train/approx_kl"] > 0.01


@pytest.mark.slow
def test_beta_learns_pendulum_and_no_action_is_clipped():
    def unclipped(hooks):
        assert np.array_equal(hooks.locals["actions"], hooks.locals["clipped_actions"])

    env = ppo_lab.make_env("Pendulum-v1", 16, backend="tensor", seed=0, normalize={"gamma": 0.95})
    settings = {"n_steps": 128, "batch_size": 256, "gamma": 0.95, "learning_rate": 2e-3, "seed": 0, "device": "cpu"}
    model = ppo_lab.PPO("MlpPolicy", env, variant="ppo_beta", **settings).learn(120_000, Hooks(step=unclipped))
    assert np.mean([episode["r"] for episode in list(model.ep_info_buffer)[-32:]]) > -350


@pytest.mark.parametrize("case", ["discrete", "image"])
def test_the_gains_of_layer_norm_train(case):
    policy = build(case=case, variant="ppo_layer_norm", engine="eager").learn(32).policy
    gains = [each.weight for each in policy.modules() if isinstance(each, (torch.nn.LayerNorm, torch.nn.GroupNorm))]
    assert len(gains) == 4
    assert all((gain != 1).any() for gain in gains)


def test_popart_gives_the_same_policy_for_rewards_a_thousand_times_as_large():
    def trained(variant, scale):
        def scaled(env):
            env.envs = [gym.wrappers.TransformReward(each, lambda reward: scale * reward) for each in env.envs]
            return env

        return build(variant=variant, wrap=scaled, engine="eager").learn(320)

    assert gap(trained("ppo_popart", 1), trained("ppo_popart", 1000)) < 1e-4
    assert gap(trained("ppo", 1), trained("ppo", 1000)) > 1e-2


def test_popart_preserves_the_values_when_its_statistics_move():
    model, observations = build(variant="ppo_popart", engine="eager").learn(64), torch.rand(5, 3)
    before, std = model.policy.predict_values(observations), part_of(model).state["std"].item()
    model.lr_schedule = lambda _: 0.0
    torch.testing.assert_close(model.learn(64).policy.predict_values(observations), before)
    assert abs(part_of(model).state["std"] - std) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"value_min": -5, "value_max": 5}], ids=str)
def test_hl_gauss_learns_known_values(options):
    settings = {"n_steps": 48, "batch_size": 48, "gamma": 0.5, "learning_rate": 3e-3, "seed": 0, "device": "cpu"}
    model = ppo_lab.PPO("MlpPolicy", Scripted(3), variant="ppo_hl_gauss", variant_kwargs=options, **settings)
    values = model.learn(48 * 60).policy.predict_values(torch.tensor([[0.0], [1], [2]]))
    assert values.flatten().tolist() == pytest.approx([1.75, 1.5, 1], abs=0.03)


def final_return(env, variant, steps, **settings):
    settings = {"n_steps": 64, "batch_size": 256, "n_epochs": 4, "learning_rate": 1e-3, "seed": 0} | settings
    model = ppo_lab.PPO("MlpPolicy", TensorVecEnv(env, 16, device="cpu"), variant=variant, device="cpu", **settings)
    return np.mean([episode["r"] for episode in model.learn(steps).ep_info_buffer]), model


@pytest.mark.slow
def test_rnd_solves_a_sparse_task_that_ppo_does_not():
    assert final_return(Chain(), "ppo_rnd", 100_000)[0] > 0.8
    assert final_return(Chain(), "ppo", 100_000)[0] == 0


@pytest.mark.slow
def test_the_lagrangians_cost_ends_at_its_limit_where_ppos_exceeds_it():
    def cost(variant, **settings):
        actions = final_return(Speeding(), variant, 150_000, **settings)[1].rollout_buffer.actions
        return Speeding.max_episode_steps * actions.clamp(-1, 1).add(1).div(2).square().mean().item()

    assert cost("ppo_lagrangian", variant_kwargs={"cost_limit": 5}) == pytest.approx(5, abs=0.75)
    assert cost("ppo") > 15


def test_the_lagrangian_counts_episodes_that_span_rollouts():
    class Costly(Scripted):
        def step(self, action):
            return *super().step(action)[:4], {"cost": 2}

    settings = {"n_steps": 4, "batch_size": 4, "variant": "ppo_lagrangian", "engine": "eager", "device": "cpu"}
    assert ppo_lab.PPO("MlpPolicy", Costly(7), **settings).learn(16).logger.name_to_value["train/episode_cost"] == 14


def test_ppgs_phase_lowers_the_auxiliary_loss_and_barely_moves_the_policy():
    def epochs(clone_coef):
        seen, options = [], {"aux_every": 2, "aux_epochs": 20, "clone_coef": clone_coef}
        model = ppo_lab.PPO(
            "MlpPolicy", "CartPole-v1", n_steps=256, learning_rate=1e-3, seed=0, variant="ppg", variant_kwargs=options
        )
        variant = model._lab_parts.trainer.variant
        variant._owners["after_epoch"] = variant.parts
        variant.parts[0].after_epoch = lambda phase, stats: seen.append(stats) if phase.name == "aux" else None
        model.learn(512)
        return seen

    held, free = epochs(1), epochs(0)
    assert len(held) == 20
    assert held[-1]["aux_loss"] < 0.95 * held[0]["aux_loss"]
    assert held[-1]["aux_kl"] < min(0.005, free[-1]["aux_kl"] / 2)
