"""Rollouts that stay on the device."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.vec_env import VecCheckNan, VecFrameStack, VecNormalize

import ppo_lab
from benchmarks.gpu.launches import count
from ppo_lab.envs import TensorVecEnv
from ppo_lab.envs.tensor.classic import BUILT_IN
from tests import variants
from tests.cli.helpers import lab
from tests.envs.tensor.toys import Counting, Walk
from tests.files import episodes
from tests.helpers import ENGINES, GRAPHS, SMALL, Hooks, device_of, gap
from tests.training.rollout.helpers import collect


def walking(engine="eager", device=None, normalize=False, wrap=lambda env: env, **settings):
    env = TensorVecEnv(Walk(), 4, device=device or device_of(engine))
    env = VecNormalize(env, norm_obs_keys=["place"], gamma=0.9, clip_obs=1.5) if normalize else env
    return ppo_lab.PPO("MultiInputPolicy", wrap(env), engine=engine, device=env.unwrapped.device, **SMALL | settings)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("batch_values", [True, False])
@pytest.mark.parametrize("tail", ["train", "drop", "pause"])
@pytest.mark.parametrize(("lengths", "limit"), [([3, 5], None), ([99, 99], 3)])
def test_the_rollout_equals_the_hosts(lengths, limit, tail, batch_values, engine):
    settings = {"max_mult": 2, "tail": tail, "batch_values": batch_values, "steps": 13}
    host, expected, logged = collect([limit] * 2 if limit else lengths, bool(limit), engine="eager", **settings)
    model, buffer, same = collect(lengths, env=TensorVecEnv(Counting(lengths, limit), 2), engine=engine, **settings)
    assert buffer.valid.tolist() == expected.valid.tolist()
    for name in ("observations", "rewards", "episode_starts", "values", "returns"):
        field = getattr(buffer, name)
        assert field.device.type == model.device.type
        np.testing.assert_allclose(field.cpu()[expected.valid], getattr(expected, name)[expected.valid], err_msg=name)
    assert model.num_timesteps == host.num_timesteps
    assert all(same[tag] == value for tag, value in logged.items() if tag.startswith("rollout/"))


@pytest.mark.parametrize("tail", ["train", "pause"])
def test_the_devices_normaliser_equals_vec_normalize(tail):
    settings = {"normalize": True, "learning_rate": 0.0, "max_mult": 2, "tail": tail}
    on_device, through_host = (walking(wrap=wrap, **settings).learn(1) for wrap in (lambda env: env, VecCheckNan))
    ours, theirs = on_device.rollout_buffer, through_host.rollout_buffer
    assert isinstance(theirs.rewards, np.ndarray)
    np.testing.assert_allclose(ours.observations["place"], theirs.observations["place"], atol=1e-5)
    np.testing.assert_allclose(ours.returns[ours.valid], theirs.returns[theirs.valid], atol=1e-4)
    mine, other = on_device.get_vec_normalize_env(), through_host.get_vec_normalize_env()
    for pick in (
        lambda env: vars(env.obs_rms["place"]),
        lambda env: vars(env.ret_rms),
        lambda env: (env.returns, env.old_reward),
    ):
        torch.testing.assert_close(pick(mine), pick(other), rtol=1e-5, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"normalize": True, "max_mult": 2, "tail": "pause"},
        {"batch_values": False},
        variants.ALL["split"],
        variants.ALL["OneStep"],
    ],
    ids=["plain", "normalized_pause", "values_with_acting", "split", "own_advantages"],
)
def test_three_updates_agree_with_eager(settings, engine):
    ours, eager = (walking(name, device_of(engine), **settings).learn(190) for name in (engine, "eager"))
    assert set(ours.engines.values()) == {engine}
    assert gap(ours, eager) < 1e-4


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_is_captured_once(name, engine, captures):
    def trained(engine, device):
        env = ppo_lab.make_env(name, 4, backend="tensor", normalize=True, env_kwargs={"max_episode_steps": 7})
        return ppo_lab.PPO(
            "MlpPolicy", env, engine=engine, device=device, use_sde=name == "Pendulum-v1", **SMALL
        ).learn(192)

    assert gap(trained(engine, device_of(engine)), trained("eager", device_of(engine))) < 1e-4
    assert captures.count("act") == 1


def test_a_step_is_one_launch_and_no_wait():
    def counted(n_steps):
        model = walking("rehearsal", normalize=True, n_steps=n_steps)
        for _ in range(3):  # the fourth rollout has no running check
            model.learn(1)
        return count(
            lambda: model.collect_rollouts(model.env, model._init_callback(None), model.rollout_buffer, n_steps)
        )

    short, long = counted(17), counted(32)
    assert (long["launches"] - short["launches"], long["waits"] - short["waits"]) == (15, 0)


def test_an_environment_with_a_hazard_acts_eagerly(auto_rehearses, caplog):
    class Branching(Counting):
        def observe(self, state):
            return state["t"] if state["t"].sum() >= 0 else -state["t"]

    model = ppo_lab.PPO("MlpPolicy", TensorVecEnv(Branching(), 2, device="cpu"), **SMALL).learn(32)
    assert model.engines == {"act": "eager", "values": "rehearsal", "update": "rehearsal"}
    assert "a branch on a tensor's value at" in caplog.text


@pytest.mark.parametrize("engine", ENGINES)
def test_callbacks_read_steps_and_edit_the_buffer(engine):
    seen = []

    def read(callback):
        shown = dict(callback.locals)
        assert shown["actions"].shape == (4, 2)
        assert shown["obs_tensor"]["side"].shape == shown["log_probs"].shape == shown["dones"].shape == (4,)
        seen.extend(info["episode"]["r"] for info in shown["infos"] if "episode" in info)

    def silence(callback):
        buffer = callback.model.rollout_buffer
        buffer.advantages = torch.zeros_like(buffer.advantages)
        buffer.returns[:] = buffer.values

    model = walking(engine).learn(64, Hooks(step=read))
    assert seen == [episode["r"] for episode in model.ep_info_buffer]
    assert gap(model, walking(engine).learn(64)) < 1e-5
    assert gap(walking(engine, ent_coef=0.0, vf_coef=0.0).learn(64, Hooks(end=silence)), walking(engine)) == 0
    assert walking(engine).learn(6400, callbacks.StopTrainingOnMaxEpisodes(2)).num_timesteps <= 40


def test_a_wrapper_that_needs_numpy_works_and_says_so(caplog):
    env = VecFrameStack(ppo_lab.make_env("CartPole-v1", 2, backend="tensor"), 2)
    assert ppo_lab.PPO("MlpPolicy", env, **SMALL).learn(32).rollout_buffer.observations.shape == (16, 2, 8)
    assert "VecFrameStack steps through NumPy" in caplog.text


def test_a_model_moves_between_tensor_and_host_environments(here):
    tensor, host = (ppo_lab.make_env("Pendulum-v1", 2, backend=name) for name in ("tensor", "sync"))
    model = ppo_lab.PPO("MlpPolicy", tensor, **SMALL).learn(32)
    model.save("m")
    assert sb3.PPO.load("m", host, "cpu").learn(32).num_timesteps == 32
    model.set_env(host)
    assert isinstance(model.learn(32).rollout_buffer.rewards, np.ndarray)
    assert torch.is_tensor(ppo_lab.PPO.load("m", tensor).learn(32).rollout_buffer.rewards)


def test_a_run_reports_an_even_sample_of_very_many_episodes(here):
    assert (
        lab(
            "train --env CartPole-v1 --backend tensor --normalize --n-envs 4000 --n-steps 32 --batch-size 16000",
            "--n-epochs",
            1,
        )
        == 0
    )
    [folder] = here.glob("runs/*/*/seed-0")
    assert len(episodes(folder)) == 1000
    assert all(total == length for _, total, length in episodes(folder))
    assert VecNormalize.load(folder / "vecnormalize.pkl", ppo_lab.make_env("CartPole-v1")).obs_rms.count > 128_000


def test_a_callback_sees_the_same_final_observations_whether_or_not_a_variant_keeps_them():
    def finals(variant):
        seen, env = [], ppo_lab.make_env("CartPole-v1", 2, backend="tensor")
        model = ppo_lab.PPO("MlpPolicy", env, variant=variant, engine="eager", device="cpu", **SMALL | {"n_steps": 64})
        model.learn(1, Hooks(lambda hooks: seen.extend(hooks.locals["infos"])))
        return [info["terminal_observation"].tolist() for info in seen if "terminal_observation" in info]

    assert finals("ppo_split_optim") == finals("ppo") != []
