"""The names that users' scripts and stored files rely on."""

import copy
import pickle

import pytest
import stable_baselines3 as sb3

import ppo_lab
from ppo_lab.settings.schema import OWN_SETTINGS
from tests.files import config
from tests.helpers import build, gap


def test_a_built_in_tensor_environment_is_at_the_path_that_stored_runs_name():
    env = ppo_lab.make_env("ppo_lab.envs.tensor.classic:CartPole", 3, backend="tensor")
    assert env.reset().shape == (3, 4)


def test_ppo_adds_only_its_settings_and_one_private_attribute_to_sb3s():
    ours, theirs = build().learn(32), build(sb3.PPO).learn(32)
    assert ppo_lab.PPO.__bases__ == (sb3.PPO,)
    assert vars(ours).keys() - vars(theirs).keys() == {*OWN_SETTINGS, "_lab_parts"}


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
