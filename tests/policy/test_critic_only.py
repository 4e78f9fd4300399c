"""Keys of the observation that only the critic sees."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

import ppo_lab
from ppo_lab import UsageError
from tests.helpers import GRAPHS, SMALL, device_of, gap, vec
from tests.toys import BOX, IMAGE, VECTOR, Noise

SPACE = spaces.Dict(seen=VECTOR, state=spaces.Box(-1, 1, (4,)), side=spaces.Discrete(3, start=1))
HIDDEN = ("side", "state")
pytestmark = pytest.mark.filterwarnings("ignore:With critic_only")


def asymmetric(policy="MultiInputPolicy", make=partial(Noise, SPACE, BOX), **settings):  # noqa: B008
    settings = SMALL | {"critic_only": HIDDEN, "engine": "eager", "device": "cpu"} | settings
    return ppo_lab.PPO(policy, vec(make), **settings)


class OtherState(Noise):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation | {"state": -9 * observation["state"], "side": 2}, *rest


@pytest.mark.parametrize("engine", ["eager", *GRAPHS])
@pytest.mark.parametrize("policy", ["MultiInputPolicy", "MultiInputLstmPolicy"])
def test_a_hidden_key_changes_the_values_and_no_action(policy, engine, without_cudnn):
    settings = {"engine": engine, "device": device_of(engine), "policy_kwargs": {"net_arch": [8]}}
    one, other = (
        asymmetric(policy, partial(kind, SPACE, BOX), **settings).learn(32).rollout_buffer
        for kind in (Noise, OtherState)
    )
    np.testing.assert_equal(one.actions, other.actions)
    assert np.abs(one.values - other.values).max() > 1e-3


@pytest.mark.parametrize("settings", [{}, {"use_sde": True}, {"variant": "ppo_layer_norm+ppo_split_optim"}], ids=str)
def test_predict_neither_needs_nor_reads_them_also_after_loading(settings, tmp_path):
    (model := asymmetric(**settings).learn(64)).save(tmp_path / "model")
    whole, loaded = SPACE.sample(), ppo_lab.PPO.load(tmp_path / "model", device="cpu")
    expected = model.predict(whole, deterministic=True)[0]
    for given in ({"seen": whole["seen"]}, whole | {"state": np.full(4, np.nan)}):
        np.testing.assert_equal(loaded.predict(given, deterministic=True)[0], expected)
    assert (gap(model, loaded), loaded.critic_only) == (0, HIDDEN)


def test_every_weight_is_trained_and_the_actors_have_no_room_for_them():
    model = asymmetric(make=partial(Noise, spaces.Dict(seen=VECTOR, state=IMAGE), BOX), critic_only="state")
    before = {name: each.clone() for name, each in model.policy.named_parameters()}
    assert all((each != before[name]).any() for name, each in model.learn(32).policy.named_parameters())
    assert model.policy.mlp_extractor.policy_net[0].in_features == 3
    assert model.policy.mlp_extractor.value_net[0].in_features == 3 + 256


def test_a_normaliser_serves_an_observation_without_them():
    env = VecNormalize(vec(partial(Noise, SPACE, BOX)), norm_obs_keys=["seen"])
    model = ppo_lab.PPO("MultiInputPolicy", env, critic_only=HIDDEN, **SMALL).learn(32)
    assert model.predict(env.normalize_obs({"seen": np.zeros(3)}))[0] in BOX


class AsksForState(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)

    def forward(self, observations):
        return observations["state"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critic_only": ["stat"]}, "'stat'.*state"),
        ({"critic_only": list(SPACE)}, "the actor would see nothing"),
        ({"critic_only": 3}, "a list of keys"),
        ({"policy": "MlpPolicy", "make": Noise}, "keys of a Dict observation"),
        ({"policy_kwargs": {"share_features_extractor": True}}, "With share_features_extractor"),
        ({"policy_kwargs": {"features_extractor_class": AsksForState}}, "asks for the key 'state'"),
        ({"policy": "MultiInputLstmPolicy", "policy_kwargs": {"shared_lstm": True}}, "With shared_lstm"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        asymmetric(**settings).learn(32)


def test_the_keys_cannot_change_afterwards(tmp_path):
    space = spaces.Dict(a=VECTOR, b=VECTOR)
    (model := asymmetric(make=partial(Noise, space), critic_only=["a"])).save(tmp_path / "model")
    with pytest.raises(UsageError, match="another policy"):
        ppo_lab.PPO.load(tmp_path / "model", critic_only=["b"])
    model.critic_only = ["b"]
    with pytest.raises(UsageError, match="make a new model"):
        model.learn(32)
