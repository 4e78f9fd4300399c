"""Whatever learns beside the policy travels with it: into evaluations, files, resumed runs and exports."""

import json
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TransformObservation
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

import ppo_lab
from ppo_lab.envs.learned import Learned
from tests.cli.helpers import lab
from tests.files import config
from tests.helpers import Hooks, build, part_of

pytestmark = pytest.mark.usefixtures("here", "auto_is_eager")
TINY = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0, "device": "cpu"}
FLAGS = "--env Pendulum-v1 --n-envs 2 --n-steps 32 --n-epochs 1 --total-timesteps 128 --eval-episodes 1 --name a"
RUN = "runs/Pendulum-v1/a/seed-0"


class Centred(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.total, self.count = np.zeros(3), 0

    def observation(self, observation):
        self.total[:] += observation
        self.count += 1
        return np.float32(observation - self.total / self.count)


def pendulum():
    return gym.make("Pendulum-v1")


def as_in_cleanrl():
    env = NormalizeObservation(pendulum())
    return NormalizeReward(TransformObservation(env, lambda observation: np.clip(observation, -1.5, 1.5), None))


def moments(model):
    return Learned.of(model.env).shaping["NormalizeObservation"]["moments"]["obs_rms"]


def played(model, transform):
    env = pendulum()
    observation, total = env.reset(seed=10**9)[0], 0.0
    for _ in range(200):
        observation, reward, *_ = env.step(model.predict(transform(observation), deterministic=True)[0])
        total += reward
    return total


@pytest.mark.parametrize("backend", ["sync", "workers"])
def test_gymnasiums_statistics_are_frozen_for_evaluation_saved_and_resumed(here, backend, capsys):
    assert lab(f"train {FLAGS} --backend {backend} --wrappers gymnasium.wrappers:NormalizeObservation") == 0
    model = ppo_lab.PPO.load(f"{RUN}/model", NormalizeObservation(pendulum()))
    saved, stored = moments(model), config(here / RUN)["evaluation"]["return"]
    assert saved["count"] == pytest.approx(130, abs=0.01)
    assert stored == pytest.approx(
        played(model, lambda x: (x - saved["mean"]) / np.sqrt(saved["var"] + 1e-8)), abs=1e-3
    )
    capsys.readouterr()
    assert lab(f"eval {RUN} --episodes 1 --json") == 0
    assert json.loads(capsys.readouterr().out)["return"] == stored
    assert moments(ppo_lab.PPO.resume(RUN, total_timesteps=192))["count"] == pytest.approx(196, abs=0.01)
    with pytest.raises(ppo_lab.UsageError, match="had passed through NormalizeObservation"):
        ppo_lab.PPO.load(f"{RUN}/model", pendulum())
    assert sb3.PPO.load(f"{RUN}/model").num_timesteps == 192


HOLDERS = {
    "subprocesses": lambda: SubprocVecEnv([as_in_cleanrl] * 2, "fork"),
    "sync": lambda: gym.vector.SyncVectorEnv([as_in_cleanrl] * 2),
    "async": lambda: gym.vector.AsyncVectorEnv([as_in_cleanrl] * 2, shared_memory=False),
    "vector": lambda: gym.wrappers.vector.NormalizeObservation(gym.make_vec("Pendulum-v1", 2)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_statistics_are_found_wherever_they_are_also_after_closing(holder):
    model = ppo_lab.PPO("MlpPolicy", HOLDERS[holder](), **TINY).learn(64)
    before = moments(model)
    model.env.close()
    model.save("m")
    loaded = ppo_lab.PPO.load("m", HOLDERS[holder]())
    assert before["count"] > 64
    assert np.array_equal(moments(loaded)["mean"], before["mean"])
    loaded.env.close()


def test_evaluating_in_another_environment_leaves_training_as_it_was(here):
    def trained(name, **keywords):
        model = ppo_lab.PPO("MlpPolicy", as_in_cleanrl(), **TINY)
        return moments(model.learn(96, run_dir=name, eval_episodes=1, **keywords))

    other = as_in_cleanrl()
    assert np.array_equal(trained("a", eval_env=other, eval_every=32)["mean"], (last := trained("b"))["mean"])
    assert other.get_wrapper_attr("obs_rms").count == last["count"]
    assert other.get_wrapper_attr("update_running_mean")
    with pytest.raises(ppo_lab.UsageError, match="had passed through NormalizeObservation"):
        trained("c", eval_env=pendulum())
    assert not (here / "c").exists()


@pytest.mark.parametrize("holder", ["sync", "vector", "single"])
def test_a_score_is_of_raw_rewards_and_scaled_returns_are_left_out(here, holder):
    def make():
        if holder == "vector":
            return gym.wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1", 2, "sync"))
        env = gym.wrappers.ClipReward(NormalizeReward(gym.make("CartPole-v1")), 0, 0.5)
        return env if holder == "single" else gym.vector.SyncVectorEnv([lambda: env])

    with warnings.catch_warnings(action="ignore"):
        ppo_lab.PPO("MlpPolicy", make(), **TINY).learn(64, run_dir="runs/a", eval_env=make(), eval_episodes=2)
    result = config(here / "runs/a")["evaluation"]
    assert result["return"] == result["length"] > 5
    episodes = ppo_lab.load_runs("runs").episodes
    assert episodes.empty == (holder != "vector")
    assert (episodes["return"] == episodes["length"]).all()


def test_a_users_wrapper_keeps_what_it_has_learnt_and_is_not_exported_without_it(here, capsys):
    assert lab(f"train {FLAGS} --wrappers {__name__}:Centred") == 0
    model = ppo_lab.PPO.load(f"{RUN}/model", env := Centred(pendulum()))
    assert env.count == 65
    assert config(here / RUN)["evaluation"]["return"] == pytest.approx(played(model, env.observation), abs=1e-3)
    assert ppo_lab.PPO.resume(RUN, total_timesteps=192).env.get_attr("count") == [98, 98]
    assert lab(f"export {RUN} --out p.pt2") == 2
    assert "needs what Centred had learnt" in capsys.readouterr().err


class Filter:
    def __init__(self):
        self.mean = np.zeros(3, np.float32)

    def __call__(self, observation):
        self.mean = 0.99 * self.mean + 0.01 * observation
        return observation - self.mean


def filtered(env):
    return TransformObservation(env, Filter(), None)


class Projected(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.weights, self.shift = np.random.randn(3, 3), 0.0

    def observation(self, observation):
        return np.float32(self.weights @ observation + self.shift)


def test_a_helper_a_draw_and_a_curriculum_travel_too(here, capsys):
    env = ppo_lab.make_env("Pendulum-v1", wrappers=[Projected, filtered])
    curriculum = Hooks(end=lambda hooks: env.env_method("set_wrapper_attr", "shift", 3.0))
    model = ppo_lab.PPO("MlpPolicy", env, **TINY).learn(32, curriculum, run_dir="a", eval_episodes=1)
    function, inner = env.get_attr("func")[0], env.envs[0].env.env
    stored = config(here / "a")["evaluation"]["return"]
    assert stored == pytest.approx(played(model, lambda raw: function(inner.observation(raw))), abs=1e-3)
    assert lab("eval a --episodes 1 --json") == 0
    assert json.loads(capsys.readouterr().out)["return"] == stored
    assert ppo_lab.PPO.resume("a", callback=[], total_timesteps=64).env.get_attr("shift") == [3.0]


def test_an_export_holds_gymnasiums_statistics_and_the_clipping_after_them(capsys):
    model = ppo_lab.PPO("MlpPolicy", as_in_cleanrl(), **TINY).learn(64)
    model.save("m")
    assert lab("export m.zip --out p.pt2") == 0
    raw, saved = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32), moments(model)
    wanted = model.predict(((raw - saved["mean"]) / np.sqrt(saved["var"] + 1e-8)).clip(-1.5, 1.5), deterministic=True)
    assert torch.export.load("p.pt2").module()(torch.tensor(raw)).numpy() == pytest.approx(wanted[0], abs=1e-6)
    ppo_lab.PPO("MlpPolicy", TransformObservation(as_in_cleanrl(), np.tanh, None), **TINY).save("m")
    assert lab("export m.zip --out p.pt2") == 2
    assert "TransformObservation changes the observations after" in capsys.readouterr().err


STACKS = {
    "plain": (VecNormalize, lambda env: env),
    "a new one": (VecNormalize, VecNormalize),
    "stacked after": (lambda env: VecFrameStack(VecNormalize(env), 2), partial(VecFrameStack, n_stack=2)),
    "stacked before": (lambda env: VecNormalize(VecFrameStack(env, 2)), partial(VecFrameStack, n_stack=2)),
}


@pytest.mark.parametrize("late", [False, True], ids=["load", "set_env"])
@pytest.mark.parametrize("stack", STACKS)
def test_a_loaded_model_sees_what_the_saved_one_saw(stack, late):
    trained, given = (wrap(DummyVecEnv([pendulum])) for wrap in STACKS[stack])
    model = ppo_lab.PPO("MlpPolicy", trained, **TINY).learn(64)
    model.save("m")
    with warnings.catch_warnings(action="ignore" if late else "error"):
        loaded = ppo_lab.PPO.load("m", None if late else given)
    if late:
        loaded.set_env(given)
    for each in (model, loaded):
        each.env.seed(1)
    assert np.array_equal(model.env.reset(), loaded.env.reset())


def test_a_file_of_sb3s_is_refused_without_the_normaliser_that_it_learnt_under(capsys):
    for name, keywords in {"rewards": {"norm_obs": False}, "m": {}}.items():
        env = VecNormalize(DummyVecEnv([pendulum]), **keywords)
        sb3.PPO("MlpPolicy", env, **TINY).learn(32).save(name)
        with warnings.catch_warnings(action="error"):
            ppo_lab.PPO.load(name, env)
    with pytest.raises(ppo_lab.UsageError, match="does not hold the statistics"):
        ppo_lab.PPO.load("m", pendulum())
    assert lab("export m.zip --out p.pt2") == 2
    assert "--normalizer" in capsys.readouterr().err


class Counting(ppo_lab.Variant):
    rate: float = 1.0
    step: float = 1.0

    def setup(self, policy):
        self.coef, self.count, self.seen, self.twice = torch.tensor(0.0), 0, [], 2 * self.step
        self.moments, self.generator, self.policy = RunningMeanStd(), np.random.default_rng(0), policy
        self.alpha = torch.zeros(1, requires_grad=True)
        self.adam = torch.optim.Adam([self.alpha], 0.1)
        self.decay = torch.optim.lr_scheduler.ExponentialLR(self.adam, 0.5)

    def after_update(self, update):
        self.coef += 1
        self.count += 1
        self.rate /= 2
        self.seen.append(self.generator.random())
        self.moments.update(np.array(self.seen))
        self.latest = {"layer": update.policy.action_net, "index": torch.tensor(update.index)}
        self.alpha.grad = torch.ones(1)
        self.adam.step()
        self.decay.step()

    def summary(self):
        numbers = self.coef, self.count, self.rate, *self.seen, self.moments.var, self.latest["index"], self.alpha.data
        return [float(each) for each in numbers], self.latest["layer"] is self.policy.action_net


def test_a_variants_attributes_go_on_after_resuming_from_the_last_whole_iteration(here):
    def interrupt(update):
        if update.index == 3:
            raise KeyboardInterrupt

    class Interrupted(Counting):
        def after_update(self, update):
            super().after_update(update)
            stop(update)

    stop = interrupt
    with pytest.raises(KeyboardInterrupt):
        ppo_lab.PPO("MlpPolicy", "CartPole-v1", variant=Interrupted, **TINY).learn(160, run_dir="a", eval_episodes=0)
    stop = id
    resumed = ppo_lab.PPO.resume("a", variant=Interrupted)
    whole = ppo_lab.PPO("MlpPolicy", "CartPole-v1", variant=Counting, **TINY).learn(160)
    assert part_of(resumed).summary() == part_of(whole).summary()
    assert (part_of(resumed).count, config(here / "a")["settings"]["variant_kwargs"]["rate"]) == (5, 1.0)


def test_what_setup_has_drawn_is_the_same_after_resuming_without_a_seed():
    class Projecting(ppo_lab.Variant):
        def setup(self, policy):
            self.first = [torch.randn(3), policy.action_net.weight.detach().clone()]

    model = build(variant=Projecting, seed=None).learn(32, run_dir="a")
    resumed = ppo_lab.PPO.resume("a", build().env, variant=Projecting, total_timesteps=64)
    assert all(map(torch.equal, part_of(model).first, part_of(resumed).first))


def test_options_given_to_load_win_over_saved_attributes():
    build(variant=Counting).learn(64).save("m")
    part = part_of(ppo_lab.PPO.load("m", variant=Counting, variant_kwargs={"rate": 9.0, "step": 3.0}))
    assert (part.count, part.rate, part.twice) == (2, 9.0, 6.0)


LOADERS = {"ours": ppo_lab.PPO.load, "sb3": sb3.PPO.load, "seeding": lambda _: sb3.common.utils.set_random_seed(7)}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_teacher_that_setup_loads_leaves_each_seed_its_own_run(loader):
    class Taught(ppo_lab.Variant):
        def setup(self, policy):
            self.teacher = LOADERS[loader]("teacher")

    build(seed=7).save("teacher")
    draws = []
    for seed in (1, 2, 1):
        build(variant=Taught, seed=seed).save("pupil")
        draws.append((torch.rand(()).item(), np.random.rand()))
    assert draws[0] == draws[2]
    assert all(np.not_equal(draws[0], draws[1]))


def test_a_model_that_a_callback_loads_leaves_the_run_as_it_was():
    build(seed=7).save("rival")
    actions = [
        build().learn(64, Hooks(start=start)).rollout_buffer.actions
        for start in (None, lambda hooks: ppo_lab.PPO.load("rival"))
    ]
    assert np.array_equal(*actions)
