"""Without a callback, steps and minibatches go many in one call. They give the bytes of those taken one by one."""

import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecMonitor

import ppo_lab
from ppo_lab.compiler.series import Series
from ppo_lab.engines.captured.update_step import CapturedUpdateStep
from ppo_lab.envs.stepping import runs_only_libraries
from ppo_lab.errors import TrainingError
from ppo_lab.training.rollout import host_collector, loop
from tests.helpers import CASES, CPU_GRAPH, CUDA_GRAPH, device_of, gap, vec
from tests.toys import Noise

SHARED = SimpleNamespace(scale=1.0)
SETTINGS = {"n_steps": 32, "batch_size": 16, "n_epochs": 3, "seed": 0}
SHORT = {"env_kwargs": {"max_episode_steps": 11}}


class Drawing(gym.Wrapper):
    """Draws from torch's generator, between the policy's draws."""

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + torch.rand(()).item(), *rest


class Scaled(FlattenExtractor):
    def forward(self, observations):
        return observations * SHARED.scale


class Rescaling(gym.Wrapper):
    """Changes what `Scaled` reads, in the middle of the third rollout."""

    def step(self, action):
        self.steps = getattr(self, "steps", 0) + 1
        SHARED.scale = 3.0 if self.steps > 80 else 1.0
        return self.env.step(action)


class Spoiling(gym.Wrapper):
    """Its 50th step is bad."""

    def __init__(self, env, what):
        super().__init__(env)
        self.what, self.steps = what, 0

    def step(self, action):
        assert np.isfinite(action).all()
        self.steps += 1
        observation, reward, *rest = self.env.step(action)
        if self.steps == 50 and self.what == "interrupt":
            raise KeyboardInterrupt
        bad = {self.what: np.inf} if self.steps == 50 else {}
        return observation + np.float32(bad.get("observation", 0)), reward + bad.get("reward", 0), *rest


def noise(case):
    return lambda: vec(lambda: Noise(*CASES[case][1:3]))


RUNS = {
    "drawn ahead": (lambda: make_vec_env("CartPole-v1", 2, **SHORT), {"target_kl": 1e-5}),
    "normalised": (
        lambda: ppo_lab.make_env("Pendulum-v1", 2, normalize=True, frame_stack=2, **SHORT),
        {"variant": "rpo"},
    ),
    "own draws": (lambda: VecMonitor(vec(lambda: Drawing(gym.make("CartPole-v1")))), {"batch_values": False}),
    "several draws": (noise("multi_discrete"), {"max_mult": 2, "batch_size": 24}),
    "doubles": (noise("matrix"), {"batch_size": 24, "use_sde": True, "sde_sample_freq": 12}),
    "own layer": (
        lambda: vec(lambda: Rescaling(gym.make("CartPole-v1", max_episode_steps=9)), 1),
        {"policy_kwargs": {"features_extractor_class": Scaled}},
    ),
    "tensor": (lambda: ppo_lab.make_env("Pendulum-v1", 3, backend="tensor", normalize=True, **SHORT), {}),
}


def trained(name, engine):
    make, own = RUNS[name]
    SHARED.scale = 1.0
    model = ppo_lab.PPO("MlpPolicy", env := make(), engine=engine, device=device_of(engine), **SETTINGS | own)
    return model.learn(4 * 32 * env.num_envs, log_interval=None)


def outcome(model):
    buffer, logged = model.rollout_buffer, model.logger.name_to_value
    return [
        [torch.as_tensor(getattr(buffer, name)).tolist() for name in ("observations", *buffer.fields)],
        [model.num_timesteps, model._n_updates, model._last_obs.tolist(), model._last_episode_starts.tolist()],
        [(episode["r"], episode["l"]) for episode in model.ep_info_buffer],
        {name: value for name, value in logged.items() if name.startswith("train/")},
        [torch.rand(2).tolist(), np.random.random()],
    ]


@pytest.mark.parametrize(
    ("name", "engine"),
    [*((name, CPU_GRAPH) for name in RUNS), pytest.param("tensor", "cuda_graph", marks=CUDA_GRAPH.marks)],
)
def test_the_run_is_that_of_single_steps(name, engine, monkeypatch):
    counts, run = [], Series.run
    monkeypatch.setattr(Series, "run", lambda own, start, stop: counts.append(stop - start) or run(own, start, stop))
    quick = trained(name, engine)
    found, calls = outcome(quick), len(counts)
    if engine == CPU_GRAPH:
        assert 31 in counts if name == "tensor" else counts.count(1) > 60
        assert max(counts) > 1
    monkeypatch.setattr(loop, "_FEWEST_AT_ONCE", np.inf)
    monkeypatch.setattr(host_collector, "step_function", lambda env, *args, **keywords: env.step)
    monkeypatch.setattr(CapturedUpdateStep, "epochs_at_once", lambda *args: 0)
    plain = trained(name, engine)
    assert len(counts) == calls
    assert gap(quick, plain) == 0
    assert found == outcome(plain)


@pytest.mark.parametrize(("what", "normalize"), [("observation", False), ("reward", True), ("interrupt", False)])
def test_a_fault_in_mid_series_is_reported_at_its_step(what, normalize):
    env = ppo_lab.make_env("Pendulum-v1", wrappers=[lambda each: Spoiling(each, what)], normalize=normalize)
    model = ppo_lab.PPO("MlpPolicy", env, engine=CPU_GRAPH, **SETTINGS)
    said = f"The {what} of environment 0 has the value inf at step 50"
    with pytest.raises(KeyboardInterrupt) if what == "interrupt" else pytest.raises(TrainingError, match=said):
        model.learn(64)
    assert env.get_attr("steps") == [50]
    model.learn(32, reset_num_timesteps=False)
    assert env.get_attr("_elapsed_steps") == [32]  # it has begun a new episode


@pytest.mark.parametrize("engine", ["eager", CPU_GRAPH])
def test_a_vec_env_may_rewrite_its_array_of_dones(engine):
    class Reusing(VecMonitor):
        def step_wait(self):
            observations, rewards, self.venv.buf_dones[:], infos = super().step_wait()
            return observations, rewards, self.venv.buf_dones, infos

    env = Reusing(vec(lambda: gym.make("Pendulum-v1", max_episode_steps=10)))
    model = ppo_lab.PPO("MlpPolicy", env, engine=engine, **SETTINGS)
    for first in (0, 8):
        starts = model.learn(64, reset_num_timesteps=False).rollout_buffer.episode_starts
        assert starts[:, 0].nonzero()[0].tolist() == list(range(first, 32, 10))


def test_noise_is_drawn_ahead_only_where_no_code_of_the_users_runs(monkeypatch):
    def pendulum(**keywords):
        return ppo_lab.make_env("Pendulum-v1", 2, normalize=True, frame_stack=2, **keywords)

    patched = pendulum()
    patched.envs[1].unwrapped._get_obs = lambda: torch.rand(3).numpy()
    others = patched, pendulum(wrappers=[Drawing]), vec(Noise), VecMonitor(pendulum())
    assert [runs_only_libraries(env) for env in (pendulum(), *others)] == [True] + [False] * 4
    monkeypatch.setattr(gym.wrappers.TimeLimit, "step", Drawing.step)
    assert not runs_only_libraries(pendulum())


def test_a_subclass_that_takes_the_infos_gets_each_steps():
    class Counting(ppo_lab.PPO):
        seen = 0

        def _update_info_buffer(self, infos, dones=None):
            self.seen += sum(info["cost"] >= 0 for info in infos)

    assert Counting("MlpPolicy", vec(lambda: Noise(has_cost=True)), engine="eager", **SETTINGS).learn(128).seen == 128


def test_the_python_of_an_iteration_does_not_grow_with_its_steps_and_epochs():
    def calls(n_steps, n_epochs):
        env, events = ppo_lab.make_env("Pendulum-v1", 2, backend="tensor"), []
        model = ppo_lab.PPO("MlpPolicy", env, n_steps=n_steps, batch_size=8, n_epochs=n_epochs).learn(n_steps * 6)
        model._current_progress_remaining = 0.5
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            model._lab_collect(env, model._init_callback(None))
            model.train()
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert calls(48, 6) - calls(12, 2) < 20
