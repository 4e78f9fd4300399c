"""Variants whose `setup` changes the policy: what is trained, and what can load the file."""

import copy
import warnings

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.save_util import load_from_zip_file
from torch import nn

import ppo_lab
from ppo_lab.runs.model_file import read_extras
from tests.cli.helpers import QUICK, lab
from tests.files import config, write
from tests.helpers import ENGINES, GRAPHS, ROOT, against_eager, build, device_of, gap

FIXTURE = ROOT / "tests" / "fixtures" / "sweep-format-1"
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (9, 3)).astype(np.float32)


def replace_extractors(policy):
    policy.features_extractor = nn.Sequential(nn.Flatten(), nn.Linear(3, 3))
    policy.pi_features_extractor = policy.vf_features_extractor = policy.features_extractor


def two_groups(policy):
    first, *others = policy.parameters()
    policy.optimizer = torch.optim.Adam([{"params": [first]}, {"params": others}], lr=1e-3)


OF_THE_ACTOR = {
    "inserted": lambda policy: policy.mlp_extractor.policy_net.insert(1, nn.LayerNorm(64)),
    "removed": lambda policy: policy.mlp_extractor.policy_net.pop(2),
    "activation": lambda policy: policy.mlp_extractor.policy_net.__setitem__(1, nn.ReLU()),
    "extractor": replace_extractors,
    "distribution": lambda policy: setattr(policy, "action_dist", SquashedDiagGaussianDistribution(2)),
    "hook": lambda policy: policy.action_net.register_forward_hook(lambda layer, inputs, output: 9 * output),
    "setting": lambda policy: setattr(policy, "_squash_output", True),
}
BESIDE_THE_ACTOR = {
    "critic": lambda policy: policy.mlp_extractor.value_net.insert(1, nn.LayerNorm(64)),
    "head": lambda policy: setattr(policy, "auxiliary", nn.Linear(64, 1)),
    "same_layer": lambda policy: setattr(policy, "action_net", nn.Linear(64, 2)),
    "tied": lambda policy: setattr(policy.mlp_extractor, "value_net", policy.mlp_extractor.policy_net),
    "groups": two_groups,
    "weights": lambda policy: nn.init.normal_(policy.action_net.weight),
}
CHANGES = OF_THE_ACTOR | BESIDE_THE_ACTOR


class Changing(ppo_lab.Variant):
    change: str = "inserted"
    holds: bool = False

    def setup(self, policy):
        CHANGES[self.change](policy)
        self.layers = list(policy.mlp_extractor.policy_net) if self.holds else []


def changed(change, holds=False, **settings):
    return build(case="box", variant=Changing, variant_kwargs={"change": change, "holds": holds}, **settings)


def actions(model):
    return model.predict(OBSERVATIONS, deterministic=True)[0].tolist()


@pytest.mark.parametrize("engine", ["auto", *GRAPHS])
@pytest.mark.parametrize(
    ("change", "holds"),
    [("inserted", False), ("inserted", True), ("removed", False), ("critic", False), ("same_layer", False)],
)
def test_a_layer_that_setup_adds_is_trained_once(change, holds, engine):
    theirs = build(sb3.PPO, case="box", device=device_of(engine))
    CHANGES[change](theirs.policy)
    theirs.policy.optimizer = torch.optim.Adam(theirs.policy.to(theirs.device).parameters(), eps=1e-5)
    theirs.learn(96)
    assert gap(changed(change, holds, engine=engine).learn(96), theirs) < 1e-5


@pytest.mark.filterwarnings("ignore:The variant .* changes the policy")
@pytest.mark.parametrize("change", CHANGES)
def test_with_its_variant_a_loaded_model_trains_on_as_the_saved_one(change, here):
    model = changed(change).learn(32)
    model.save("m")
    loaded = ppo_lab.PPO.load("m", build(case="box").env, "cpu", variant=Changing)
    for each in (model, loaded):
        each.set_random_seed(1)
        each.learn(32)
    assert gap(model, loaded) < 1e-6


@pytest.mark.parametrize("change", OF_THE_ACTOR)
def test_a_changed_actor_never_loads_as_another_policy(change, here):
    model = changed(change)
    with pytest.warns(UserWarning, match="loads only with that variant") as caught:
        model.save("m"), model.save("m")
    assert len(caught) == 1
    with pytest.raises((ValueError, RuntimeError), match=r"needs its PPO Lab variant|state_dict"):
        sb3.PPO.load("m", device="cpu")
    with pytest.raises(ValueError, match="needs the variant 'test_changes', which changes its"):
        ppo_lab.PPO.load("m")
    with pytest.raises(ValueError, match="would be another policy"):
        ppo_lab.PPO.load("m", variant="spo")
    with pytest.raises(ValueError, match="would be another policy"):
        build(case="box").set_parameters("m")


@pytest.mark.parametrize("change", BESIDE_THE_ACTOR)
def test_other_changes_leave_the_file_to_plain_sb3(change, here):
    model = changed(change).learn(32)
    with warnings.catch_warnings(action="error"):
        model.save("m")
    bare = ppo_lab.PPO.load("m", device="cpu")
    assert actions(sb3.PPO.load("m", device="cpu")) == actions(bare) == actions(model)
    bare.save("again")  # nothing is lost on the way
    assert gap(ppo_lab.PPO.load("again", variant=Changing), model) == 0
    assert gap(copy.deepcopy(model), model) == 0


FLIPPING = """
import ppo_lab
class Mine(ppo_lab.Variant):
    def setup(self, policy):
        policy.action_net.register_forward_hook(lambda layer, inputs, output: {sign} * output)
"""


@pytest.mark.filterwarnings("ignore:The variant mine changes")
def test_eval_plays_the_policy_that_was_trained_though_its_variant_has_been_edited(here, capsys):
    write(here / "variants/mine.py", FLIPPING.format(sign=-50))
    assert lab(f"train {QUICK} --env Pendulum-v1 --variant mine --name a --eval-episodes 1") == 0
    write(here / "variants/mine.py", FLIPPING.format(sign=50))
    assert lab("eval runs/Pendulum-v1/a/seed-0 --episodes 1") == 0
    assert f"Return {config(here / 'runs/Pendulum-v1/a/seed-0')['evaluation']['return']:.2f}" in capsys.readouterr().out


def test_a_variant_that_has_come_to_change_the_policy_is_not_taken_up_by_name(here):
    write(here / "variants/mine.py", FLIPPING.replace("setup", "_unused"))
    build(variant="mine").save("m")
    write(here / "variants/mine.py", FLIPPING.format(sign=-1))
    with pytest.raises(ValueError, match="did not when this model was saved"):
        ppo_lab.PPO.load("m")


@pytest.mark.parametrize("name", ["layer", "layer-kept", "layer-kept-split"])
def test_a_released_file_whose_optimizer_lacks_the_layer_keeps_its_moments(name):
    """It had two updates of one step. A layer that the variant held took two steps in each."""
    path, variant = FIXTURE / f"{name}.zip", str(FIXTURE / "layer_norm.py") + "+ppo_split_optim" * ("split" in name)
    model = ppo_lab.PPO.load(path, ppo_lab.make_env("CartPole-v1"), "cpu", variant=variant)
    saved = load_from_zip_file(path)[1]["policy.optimizer"]["state"]
    assert model.policy.optimizer.state[model.policy.action_net.bias]["exp_avg"].equal(saved[5]["exp_avg"])
    model.learn(32)
    states = {
        key: state
        for each in model._lab_parts.trainer.optimizers.all(model.policy)
        for key, state in each.state.items()
        if key.grad is not None
    }
    networks, [scale] = model.policy.mlp_extractor, model._lab_parts.trainer.variant.owned.parameters()
    layers = (networks.policy_net[0], networks.value_net[0], networks.policy_net[1], networks.value_net[1])
    steps = [int(states[each]["step"]) for each in (scale, *(layer.weight for layer in layers))]
    assert steps == [3, 3, 3, *[5 if read_extras(path).options["keep"] else 1] * 2]
    with pytest.warns(UserWarning, match="does not say"), pytest.raises(ValueError, match="pass it again"):
        ppo_lab.PPO.load(path)


SPLIT_HEADS = {"variant": f"{FIXTURE}/heads.py+ppo_split_optim", "variant_kwargs": {"critic_n_epochs": 3}}


def steps_taken(model):
    [variant, *_] = model._lab_parts.trainer.variant.parts
    return [
        [
            int(each.state[parameter]["step"])
            for each in model._lab_parts.trainer.optimizers.all(model.policy)
            if each.state.get(parameter)
        ]
        for parameter in (variant.of_actor, variant.of_critic, variant.head.weight, model.policy.value_net.weight)
    ]


@pytest.mark.parametrize("engine", ENGINES)
def test_what_only_the_value_loss_uses_is_trained_with_the_critic(engine, here):
    ours, eager = against_eager(engine, steps=32, **SPLIT_HEADS)
    assert steps_taken(ours) == [[4], [6], [6], [6]]  # two minibatches, in two epochs and in three
    assert gap(ours, eager) < 1e-5
    ours.save("m")
    assert steps_taken(ppo_lab.PPO.load("m", build().env, **SPLIT_HEADS).learn(32)) == [[8], [12], [12], [12]]


def test_a_released_file_that_lists_such_a_head_with_the_actor_keeps_its_moments():
    """It had one update, which did not train the critic's additions."""
    model = ppo_lab.PPO.load(FIXTURE / "heads-split.zip", ppo_lab.make_env("CartPole-v1"), "cpu", **SPLIT_HEADS)
    assert steps_taken(model.learn(32)) == [[8], [6], [6], [12]]
