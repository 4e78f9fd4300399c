"""The names that users' scripts and stored files rely on."""

import copy
import pickle
from importlib import import_module

import pytest
import stable_baselines3 as sb3

import ppo_lab
from ppo_lab.settings.schema import OWN_SETTINGS
from tests.files import config
from tests.helpers import build, gap, python


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("core.errors", "UsageError"),
        ("core.errors", "Diverged"),
        ("core.variant", "Variant"),
        ("core.batch", "Batch"),
        ("core.phase", "Phase"),
        ("core.phase", "Update"),
        ("core.samples", "Rollout"),
        ("lab.cli", "main"),
        ("algorithm", "PPO"),
        ("envs.make", "make_env"),
    ],
)
def test_a_public_name_is_still_at_its_released_path(module, name):
    assert getattr(import_module(f"ppo_lab.{module}"), name) is getattr(ppo_lab, name)
    assert pickle.loads(f"cppo_lab.{module}\n{name}\n.".encode()) is getattr(ppo_lab, name)


def test_the_released_command_and_the_errors_work_in_a_new_process():
    script = "import ppo_lab; assert ppo_lab.core.errors.UsageError is ppo_lab.UsageError"
    assert "ppo-lab 0." in python("-c", f"{script}; from ppo_lab.lab.cli import run; run(['--version'])").stdout


def test_a_built_in_tensor_environment_is_still_at_its_released_path():
    env = ppo_lab.make_env("ppo_lab.envs.tensor.classic:CartPole", 3, backend="tensor")
    assert env.reset().shape == (3, 4)


def test_ppo_adds_only_its_settings_and_one_private_attribute_to_sb3s():
    ours, theirs = build().learn(32), build(sb3.PPO).learn(32)
    assert ppo_lab.PPO.__bases__ == (sb3.PPO,)
    assert vars(ours).keys() - vars(theirs).keys() == {*OWN_SETTINGS, "_lab_trainer"}


def test_a_subclass_may_have_a_trainer_of_its_own():
    model = build()
    model.trainer = model._trainer = "mine"
    assert model.learn(32).num_timesteps == 32


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_trains_without_touching_the_original(duplicate):
    model = build().learn(32)
    other, untouched = duplicate(model), duplicate(model)
    assert gap(other.learn(32), model) > 0
    assert gap(untouched, model) == 0


class Subclass(ppo_lab.PPO):
    pass


def test_the_run_of_a_subclass_is_resumed_only_by_a_subclass(tmp_path):
    for kind in (ppo_lab.PPO, Subclass):
        kind("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1).learn(64, run_dir=tmp_path / kind.__name__)
    assert config(tmp_path / "PPO")["class"] == "ppo_lab.algorithm:PPO"
    with pytest.raises(ppo_lab.UsageError, match=r"trained by the subclass tests\.test_public_names:Subclass"):
        ppo_lab.PPO.resume(tmp_path / "Subclass")
    assert Subclass.resume(tmp_path / "Subclass", total_timesteps=128).num_timesteps == 128
