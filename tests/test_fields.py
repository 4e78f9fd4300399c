"""A new per-step field needs an entry in the table and code that produces it, and nothing else."""

import pytest
import torch

import ppo_lab
from ppo_lab.fields import Field, step_fields
from ppo_lab.policy.actor_critic import ActorCritic
from tests.helpers import GRAPHS, SMALL, device_of


class ReadsTheField(ppo_lab.Variant):
    def surrogate(self, batch):
        expected = torch.stack([2 * batch.old_log_prob, batch.actions.float()], dim=1)
        batch.log("error", (batch._source.stored("pair") - expected).abs())
        return super().surrogate(batch)


@pytest.fixture
def one_more_field(monkeypatch):
    def fields(space):
        return step_fields(space) | {"pair": Field((2,), from_policy=True)}

    def act(self, observations, with_values, plain=ActorCritic.act):
        outputs = plain(self, observations, with_values)
        return outputs | {"pair": torch.stack([2 * outputs["log_probs"], outputs["actions"].float()], dim=1)}

    for module in ("training.rollout.buffer", "training.update.rollouts", "engines.captured.inference"):
        monkeypatch.setattr(f"ppo_lab.{module}.step_fields", fields)
    monkeypatch.setattr(ActorCritic, "act", act)


@pytest.mark.parametrize("backend", ["sync", "tensor"])
@pytest.mark.parametrize("engine", ["eager", *GRAPHS])
def test_a_field_from_the_policy_reaches_each_minibatch(one_more_field, engine, backend):
    env = ppo_lab.make_env("CartPole-v1", 2, backend=backend)
    settings = {"engine": engine, "device": device_of(engine), "variant": ReadsTheField, "max_mult": 2}
    model = ppo_lab.PPO("MlpPolicy", env, **SMALL, **settings).learn(64)
    buffer = model.rollout_buffer
    assert buffer.pair.shape == (buffer.pos, 2, 2)
    assert (buffer.pair[..., 0] == 2 * buffer.log_probs).all()
    assert model.logger.name_to_value["train/error"] == 0
