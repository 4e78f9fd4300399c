"""A run knows what it is: which runs are one experiment, and which code a stored run uses."""

import json
import shutil
import subprocess
from argparse import Namespace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward, TransformObservation, TransformReward
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

import ppo_lab
from ppo_lab.runs.provenance import provenance
from tests.cli.helpers import QUICK, lab
from tests.files import config, write
from tests.helpers import ROOT, Hooks

pytestmark = pytest.mark.usefixtures("here", "auto_is_eager", "sweeps_here")
TINY = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "device": "cpu"}
RELEASED = f"{QUICK} --net-arch 4 --eval-episodes 2"


def pendulum():
    return gym.make("Pendulum-v1")


def train(name, seed=0, env=None, callback=None, prepare=lambda model: None, **settings):
    model = ppo_lab.PPO("MlpPolicy", env or pendulum(), seed=seed, **TINY | settings)
    prepare(model)
    return model.learn(16, callback, run_dir=f"runs/{name}/seed-{seed}", eval_episodes=0)


def sizes():
    """The number of runs in each arm, by the name of their folder."""
    return ppo_lab.load_runs("runs").runs.groupby("arm").size().to_dict()


class Scaled(gym.RewardWrapper):
    def __init__(self, env, percent, seed=None):
        super().__init__(env)
        self.factor, self.steps = percent / 100, 0
        self.offset = np.random.default_rng(seed).normal()

    def reward(self, reward):
        self.steps += 1
        return self.factor * reward


class Fading(gym.RewardWrapper):
    def __init__(self, env, scale):
        super().__init__(env)
        self.scale = scale

    def reward(self, reward):
        self.scale *= 0.9
        return self.scale * reward


def hopper(gravity):
    pytest.importorskip("mujoco")
    env = gym.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2] = -gravity
    return env


def heavier(mass):
    env = pendulum()
    env.unwrapped.m = mass
    return env


def with_flags(x, seed):
    args = Namespace(clip=x, seed=seed, run_name=f"run-{seed}", started=seed)
    return {"env": TransformObservation(pendulum(), lambda o: o.clip(-args.clip, args.clip), None)}


def with_log(x, seed):
    log = [seed]
    return {"callback": [Hooks(lambda hooks: log.append(x)), CheckpointCallback(999, f"saved-{seed}")]}


# Each makes the keywords of `train` from 1 or 2, and the seed.
ROUTES = {
    "a wrapper or none": lambda x, seed: {"env": TransformReward(pendulum(), lambda r: r / 9) if x == 1 else None},
    "a closure": lambda x, seed: {"env": TransformReward(pendulum(), lambda r: r / x)},
    "a library's closure": lambda x, seed: {"env": ClipReward(pendulum(), -x, 0)},
    "a wrapper's argument": lambda x, seed: {"env": Scaled(pendulum(), x, seed)},
    "a script's flags": with_flags,
    "the physics": lambda x, seed: {"env": heavier(x)},
    "make_env": lambda x, seed: {"env": ppo_lab.make_env("Pendulum-v1", wrappers=[lambda env: Scaled(env, x)])},
    "a factory": lambda x, seed: {"env": ppo_lab.make_env(lambda: gym.make("Pendulum-v1", g=x))},
    "lambdas": lambda x, seed: {"policy_kwargs": {"activation_fn": (lambda: nn.ReLU(), lambda: nn.Tanh())[x - 1]}},
    "a partial": lambda x, seed: {"policy_kwargs": {"activation_fn": partial(nn.LeakyReLU, x / 9)}},
    "a schedule": lambda x, seed: {"learning_rate": lambda left: x * 1e-4 if 0.1 < left < 0.2 else 1e-3},
    "a callback": with_log,
    "a start value": lambda x, seed: {"env": Fading(pendulum(), x)},
    "a mix": lambda x, seed: {"env": DummyVecEnv([partial(heavier, mass) for mass in (1, x, 2)])},
    "MuJoCo's model": lambda x, seed: {"env": hopper(x)},
    "a frozen layer": lambda x, seed: {"prepare": lambda model: model.policy.value_net.requires_grad_(x == 1)},
    "a weight": lambda x, seed: {"prepare": lambda model: model.policy.log_std.data.fill_(-x)},
}


@pytest.mark.parametrize("route", ROUTES)
def test_runs_from_python_are_one_arm_only_if_they_differ_in_nothing_but_their_seeds(route):
    for name, x, seed in (("a", 1, 0), ("a", 1, 1), ("b", 2, 2)):
        train(name, seed, **ROUTES[route](x, seed))
    assert ppo_lab.load_runs("runs").runs["arm"].tolist() == ["a", "a", "b"]


def test_one_experiment_is_one_arm_however_its_environment_was_made():
    for seed, env in enumerate(["Pendulum-v1", pendulum(), ppo_lab.make_env("Pendulum-v1")]):
        train("a", seed, env)
    flags = "--env Pendulum-v1 --n-steps 16 --batch-size 16 --n-epochs 1 --total-timesteps 16 --eval-episodes 0"
    assert lab(f"train {flags} --name a --seed 3") == 0
    assert sizes() == {"a": 4}


def test_a_run_says_where_its_weights_came_from(here):
    for seed in range(2):
        train("scratch", seed)
        ppo_lab.PPO("MlpPolicy", pendulum(), seed=seed, **TINY).learn(48).save(f"own-{seed}")
    for seed in range(2):
        for name, file in {
            "first": "runs/scratch/seed-0/model",
            "second": "runs/scratch/seed-1/model",
            "own": f"own-{seed}",
        }.items():
            ppo_lab.PPO.load(file, pendulum(), seed=seed).learn(16, run_dir=f"runs/{name}/seed-{seed}")
        model = ppo_lab.PPO("MlpPolicy", pendulum(), seed=seed, **TINY).learn(32)
        model.learn(16, run_dir=f"runs/longer/seed-{seed}")
    assert sizes() == dict.fromkeys(["scratch", "first", "second", "own", "longer"], 2)
    assert config(here / "runs/scratch/seed-0")["started_from"] is None
    start = config(here / "runs/own/seed-1")["started_from"]
    assert (start["from"], start["timesteps"], start["seed"]) == ("own-1", 48, 1)


def test_a_seed_that_is_set_after_loading_is_the_runs_seed():
    ppo_lab.PPO("MlpPolicy", pendulum(), seed=7, **TINY).save("m")
    for seed in range(2):
        (model := ppo_lab.PPO.load("m", pendulum())).set_random_seed(seed)
        model.learn(16, run_dir=f"runs/a/seed-{seed}")
    assert sizes() == {"a": 2}


def test_runs_that_are_scored_on_another_task_are_another_arm():
    for seed, (name, env) in enumerate([("a", None), ("a", pendulum()), ("b", gym.make("Pendulum-v1", g=1))]):
        model = ppo_lab.PPO("MlpPolicy", "Pendulum-v1", seed=seed, **TINY)
        model.learn(16, run_dir=f"runs/{name}/seed-{seed}", eval_env=env, eval_episodes=1)
    assert sizes() == {"a": 2, "b": 1}


def test_a_run_that_goes_on_with_other_settings_is_an_experiment_of_its_own():
    for seed, (name, first, then) in enumerate([("kept", 0.1, 0.1), ("kept", 0.1, 0.1), ("changed", 0.2, 0.1)]):
        model = train(name, seed, ent_coef=first)
        model.ent_coef = then
        model.learn(16, reset_num_timesteps=False, run_dir=f"runs/{name}/seed-{seed}")
    assert sizes() == {"kept": 2, "changed": 1}


@pytest.mark.parametrize("other", [pendulum, lambda: TransformReward(pendulum(), lambda r: r / 3), lambda: heavier(2)])
def test_resuming_refuses_another_environment(other):
    def make():
        return TransformReward(pendulum(), lambda r: r / 9)

    train("a", env=make())
    with pytest.raises(ppo_lab.UsageError, match=r"The run's environment was Pendulum-v1 under TransformReward"):
        ppo_lab.PPO.resume("runs/a/seed-0", other(), total_timesteps=32)
    assert ppo_lab.PPO.resume("runs/a/seed-0", make(), total_timesteps=32).num_timesteps == 32


def test_there_is_no_score_in_an_environment_that_lacks_what_the_policy_learnt_under(here, capsys):
    train("wrapped", env=TransformObservation(pendulum(), lambda o: -o, None))
    assert lab("eval runs/wrapped/seed-0 --env Pendulum-v1") == 2
    assert "learnt under TransformObservation" in capsys.readouterr().err
    env = ppo_lab.make_env("Pendulum-v1")
    env.envs[0].unwrapped.m = 2
    ppo_lab.PPO("MlpPolicy", env, **TINY).learn(16, run_dir="heavy")
    assert "Pendulum-v1(m=2)" in config(here / "heavy")["evaluation"]["skipped"]


LIGHT = """
import gymnasium
from .sign import SIGN
class Wrapper(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return SIGN * observation
"""
CODE = """
import gymnasium as gym, torch
from gymnasium.envs.classic_control import PendulumEnv
from pathlib import Path
from stable_baselines3.common import callbacks, policies, torch_layers
from .light import SIGN, Wrapper
assert (Path(__file__).parent / "data.txt").exists()
class Extractor(torch_layers.FlattenExtractor):
    def forward(self, observations):
        return SIGN * observations
class Activation(torch.nn.Tanh):
    def forward(self, values):
        return SIGN * values.tanh() + 1
class Callback(callbacks.BaseCallback):
    def _on_step(self):
        return True
class Env(PendulumEnv):
    def __init__(self):
        super().__init__(g=SIGN)
def factory():
    return gym.wrappers.TimeLimit(Env(), 50)
"""
NAMING = [
    "--wrappers mine.light.Wrapper --backend workers",
    "--extractor mine.parts:Extractor",
    "--activation mine.parts:Activation",
    "--callback mine.parts:Callback",
    "--env mine.parts:factory",
    "--preset mine.yml",
]


@pytest.mark.parametrize("flags", NAMING)
def test_an_edit_to_any_code_that_a_run_names_makes_a_new_arm_and_leaves_the_old_run_alone(here, flags, capsys):
    files = {"mine/__init__.py": "", "mine/parts.py": CODE, "mine/sign.py": "SIGN = 9", "mine/data.txt": ""}
    for name, text in (
        files | {"mine/light.py": LIGHT, "mine.yml": "default: {env_wrapper: [mine.parts.Wrapper]}"}
    ).items():
        write(here / name, text)
    line = f"{QUICK} --env Pendulum-v1 {flags} --eval-episodes 1".replace("--env CartPole-v1", "")
    line = line.replace("--env Pendulum-v1", "") if "--env mine" in line else line
    assert lab(f"sweep {line} --seeds 1") == 0
    [old] = here.glob("runs/*/*/seed-0")
    write(here / "mine/sign.py", "SIGN = -9")
    assert lab(f"sweep {line} --seeds 1") == 1
    assert lab(f"train {line}") == 0
    assert list(sizes().values()) == [1, 1]
    capsys.readouterr()
    assert lab(f"eval {old} --episodes 1 --json") == 0
    assert json.loads(capsys.readouterr().out)["return"] == config(old)["evaluation"]["return"]

    twin = shutil.copytree(old, here / "twin")
    assert lab(f"resume {old} --total-timesteps 96") == 0
    write(here / "mine/sign.py", "SIGN = 9")
    assert lab(f"resume {twin} --total-timesteps 96") == 0
    assert (config(old)["evaluation"], config(old)["arm"]) == (config(twin)["evaluation"], config(twin)["arm"])


def test_a_run_notes_its_command_its_commit_and_its_simulator(here):
    pytest.importorskip("mujoco")
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for words in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "First"]):
        subprocess.run([*git, *words], check=True)
    line = f"sweep {QUICK.replace('CartPole-v1', 'InvertedPendulum-v5')} --seeds 1"
    assert lab(line) == 0
    stored = config(next(here.glob("runs/*/*/seed-0")))
    assert stored["command_line"] == ["ppo-lab", *line.split()]
    commit = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    assert stored["git"] == {"commit": commit, "has_changes": False}
    assert stored["versions"]["mujoco"] == __import__("mujoco").__version__


def test_a_secret_on_the_command_line_is_not_kept():
    found = provenance(["train.py", "--api-key", "abc", "--hf_token=abc", "--seed", "1"])
    assert found == {"command_line": ["train.py", "--api-key", "***", "--hf_token=***", "--seed", "1"], "git": None}


def test_the_runs_and_the_search_of_819bf11_carry_on_beside_new_ones(here, sweeps_here, capsys):
    """Its sweep had finished seed 0, and was interrupted in seed 1."""
    shutil.copytree(ROOT / "tests/fixtures/runs-819bf11", here, dirs_exist_ok=True)
    assert lab(f"sweep {RELEASED} --wrappers task:Halved --normalize --name halved --seeds 3") == 0
    assert "2 runs to do, 1 finished already" in capsys.readouterr().out
    by_hand = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "policy_kwargs": {"net_arch": [4]}, "seed": 1}
    env = ClipReward(gym.make("CartPole-v1"), 0, 0.5)
    ppo_lab.PPO("MlpPolicy", env, **by_hand).learn(64, run_dir="runs/CartPole-v1/by-hand/seed-1")
    assert {name.split(",")[0]: size for name, size in sizes().items()} == {"halved": 3, "by-hand": 2, "gymnasium": 1}

    [old] = here.glob("runs/*/halved*/seed-0")
    assert lab(f"eval {old} --episodes 2 --json") == 0
    assert json.loads(capsys.readouterr().out)["returns"] == config(old)["evaluation"]["returns"]
    assert ppo_lab.PPO.load(old / "model", gym.make("CartPole-v1")).get_vec_normalize_env().obs_rms.count > 64
    assert lab("eval runs/CartPole-v1/gymnasium/seed-0") == 2
    assert lab("compare") == 0
    assert "1 older runs were evaluated without NormalizeObservation's statistics" in " ".join(
        capsys.readouterr().out.split()
    )

    pytest.importorskip("optuna")
    sweeps_here.clear()
    assert lab(f"tune {RELEASED} --search learning_rate=log(1e-4,1e-2) --trials 2 --seeds 1 --name search") == 0
    assert not sweeps_here
