"""`Dict` and `Tuple` action spaces."""

from contextlib import closing
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.evaluation import evaluate_policy
from torch import distributions as td

import ppo_lab
from ppo_lab import UsageError, make_env
from tests.cli.helpers import lab
from tests.helpers import GRAPHS, SMALL, device_of, gap, vec
from tests.toys import BOX, HYBRID, VECTOR, Masked, Noise, numbers

PLAIN = st.sampled_from(
    [
        *(
            spaces.Box(-2, 0.5, shape, dtype)
            for shape, dtype in (((2,), np.float32), ((2, 2), float), ((), np.float32))
        ),
        *(spaces.Discrete(3), spaces.Discrete(2, start=5), spaces.MultiBinary(2), spaces.MultiBinary([2, 2])),
        *(spaces.MultiDiscrete([2, 4]), spaces.MultiDiscrete([[2], [3]], start=[[-1], [1]])),
    ]
)


def nested(parts):
    lists = st.lists(parts, min_size=1, max_size=3)
    return lists.map(spaces.Tuple) | lists.map(lambda found: spaces.Dict(list(zip("zya", found, strict=False))))


def hybrid(env, **settings):
    return ppo_lab.PPO("MlpPolicy", env, **SMALL | {"engine": "eager", "device": "cpu"} | settings)


@given(nested(PLAIN | nested(PLAIN)))
def test_the_environment_and_predict_get_the_spaces_own_structure(space):
    has_choices = any(word in repr(space) for word in ("Discrete", "Binary"))
    env = (Masked if has_choices else Noise)(VECTOR, space)
    model = hybrid(env, action_masks=has_choices, n_epochs=1).learn(16)
    model.action_masks = False
    predicted = [model.predict(np.zeros(3))[0], *model.predict(np.zeros((2, 3)), deterministic=True)[0]]
    assert model.action_space == space
    assert all(action in space for action in (*env.received, *predicted))


@pytest.mark.parametrize("space", [BOX, spaces.Discrete(3)], ids=str)
def test_a_space_of_one_part_learns_what_that_part_does_alone(space):
    alone, wrapped = (
        hybrid(vec(partial(Noise, VECTOR, space))),
        hybrid(vec(partial(Noise, VECTOR, spaces.Tuple([space])))),
    )
    wrapped.policy.load_state_dict(alone.policy.state_dict())
    for model in (alone, wrapped):
        model.set_random_seed(1)
        model.learn(64)
    for name, tensor in alone.policy.state_dict().items():
        torch.testing.assert_close(wrapped.policy.state_dict()[name], tensor, atol=1e-5, rtol=0)


def test_a_batch_has_flat_actions_and_the_product_of_the_parts():
    seen = []

    class Reads(ppo_lab.Variant):
        def surrogate(self, batch):
            outputs = batch.policy.action_net(batch.actor_latent)
            seen.append((batch.actions, outputs, batch.policy.log_std.exp(), batch.log_prob, batch.entropy, batch.kl))
            return super().surrogate(batch)

    hybrid(vec(partial(Noise, VECTOR, HYBRID)), variant=Reads).learn(32)
    actions, outputs, std, log_prob, entropy, kl = seen[-1]
    mean, *logits, bits = outputs.split([2, 3, 2, 4, 2], 1)
    parts = [td.Independent(td.Normal(mean, std), 1), *(td.Categorical(logits=each) for each in logits)]
    parts.append(td.Independent(td.Bernoulli(logits=bits), 1))
    taken = [actions[:, :2], *actions[:, 2:5].T, actions[:, 5:]]
    assert (actions.shape, actions.dtype) == ((16, 7), torch.float32)
    torch.testing.assert_close(log_prob, sum(part.log_prob(each) for part, each in zip(parts, taken, strict=True)))
    torch.testing.assert_close(entropy, sum(part.entropy() for part in parts))
    assert 0 < kl.mean() < 0.01


@pytest.mark.parametrize("engine", GRAPHS)
def test_every_engine_trains_as_eager_does(engine):
    settings = {"action_masks": True, "variant": "ppo_kl_penalty", "device": device_of(engine)}
    make = partial(Masked, VECTOR, HYBRID)
    assert gap(*(hybrid(vec(make), engine=name, **settings).learn(64) for name in (engine, "eager"))) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "workers", "gymnasium"])
def test_every_backend_trains_alike_and_sb3_evaluates(kind):
    make = partial(Noise, VECTOR, HYBRID)
    with closing(SyncVectorEnv([make] * 2) if kind == "gymnasium" else make_env(make, 2, backend=kind)) as env:
        model = hybrid(env).learn(64)
        assert gap(model, hybrid(vec(make)).learn(64)) == 0
        assert np.isfinite(evaluate_policy(model, model.env, 2)[0])


class Aiming(Noise):
    """One step, which pays for the tool and the move that the observation's sign asks for."""

    def __init__(self):
        super().__init__(spaces.Box(-1, 1, (1,)), spaces.Dict(move=spaces.Box(-1, 1, (1,)), tool=spaces.Discrete(2)))

    def reset(self, **keywords):
        self.sign = np.sign(super().reset(**keywords)[0])
        return self.sign, {}

    def step(self, action):
        reward = (action["tool"] == (self.sign > 0)) - abs(action["move"] + self.sign / 2)
        return self.sign, reward.item(), True, False, {}


@pytest.mark.slow
def test_both_parts_are_learnt_and_recorded(here):
    assert lab("train --env tests.policy.test_hybrid:Aiming --n-envs 8 --n-steps 64 --total-timesteps 25000") == 0
    [run] = here.glob("runs/*/*/seed-0")
    assert lab(f"record {run} --episodes 8 --out aims.npz") == 0
    found = np.load("aims.npz")
    assert found["actions.tool"].tolist() == (found["observations"][:, 0] > 0).tolist()
    np.testing.assert_allclose(found["actions.move"], -found["observations"] / 2, atol=0.1)


@pytest.mark.filterwarnings("ignore:With hybrid actions")
def test_a_loaded_model_acts_and_trains_as_a_copy_does(tmp_path):
    make = partial(Noise, VECTOR, HYBRID)
    (model := hybrid(vec(make)).learn(32)).save(tmp_path / "model")
    loaded = ppo_lab.PPO.load(tmp_path / "model", vec(make), device="cpu")
    assert data_equivalence(*(each.predict(np.ones(3), deterministic=True)[0] for each in (model, loaded)))
    copied = deepcopy(model)
    copied.set_env(vec(make))
    for each in (copied, loaded):
        each.set_random_seed(0)
        each.learn(32)
    assert gap(copied, loaded) == 0
    assert numbers(loaded.predict(np.ones(3))[0]).shape == (7,)


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (HYBRID, {"use_sde": True}, "gSDE cannot serve"),
        (HYBRID, {"variant": "ppo_beta"}, "Box|continuous"),
        (HYBRID, {"variant": "rpo"}, "Box|continuous"),
        (spaces.Dict(say=spaces.Text(3)), {}, "Each part of"),
    ],
)
def test_what_cannot_work_is_refused(space, settings, message):
    with pytest.raises(UsageError, match=message):
        hybrid(Noise(VECTOR, space), **settings).learn(16)
