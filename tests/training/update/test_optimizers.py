"""One optimizer for the actor and one for the critic."""

import copy

import numpy as np
import pytest
import torch

import ppo_lab
from tests import variants
from tests.helpers import ENGINES, GRAPHS, TINY_CNN, Hooks, build, weights

SPLIT = "ppo_split_optim"


@pytest.mark.parametrize("engine", ENGINES)
def test_the_split_equals_a_hand_written_loop(engine):
    model = build(variant=SPLIT, variant_kwargs=variants.SPLIT, engine=engine)
    twin = copy.deepcopy(model.policy)
    named = dict(twin.named_parameters())
    critic = [p for name, p in named.items() if "value_net" in name]
    actor = [p for name, p in named.items() if "value_net" not in name]

    def actor_loss(batch):
        _, log_prob, entropy = twin.evaluate_actions(batch.observations, batch.actions.long().flatten())
        ratio, advantage = (log_prob - batch.old_log_prob).exp(), batch.advantages - batch.advantages.mean()
        advantage = advantage / (batch.advantages.std() + 1e-8)
        return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean() - 0.3 * entropy.mean()

    def critic_loss(batch):
        return 0.7 * (twin.predict_values(batch.observations).flatten() - batch.returns).square().mean()

    def by_hand(callback):
        state = np.random.get_state()
        for parameters, loss, rate, epochs, size, norm in (
            (actor, actor_loss, 1e-3, 2, 16, 0.5),
            (critic, critic_loss, 3e-3, 3, 10, 0.1),
        ):
            optimizer = torch.optim.Adam(parameters, rate, eps=1e-5)
            for _ in range(epochs):
                for batch in callback.model.rollout_buffer.get(size):
                    optimizer.zero_grad()
                    loss(batch).backward()
                    torch.nn.utils.clip_grad_norm_(parameters, norm)
                    optimizer.step()
        np.random.set_state(state)

    model.learn(32, Hooks(end=by_hand))
    np.testing.assert_allclose(model.policy.parameters_to_vector(), twin.parameters_to_vector(), atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_each_optimizer_keeps_its_own_rate(engine, tmp_path):
    def rates(model):
        critic = model._lab_parts.trainer.optimizers._made["critic"].optimizer
        return [optimizer.param_groups[0]["lr"] for optimizer in (model.policy.optimizer, critic)]

    seen = []
    model = build(
        variant=SPLIT,
        variant_kwargs={"critic_learning_rate": 1e-3},
        learning_rate=lambda left: 3e-4 * left,
        engine=engine,
    )
    model.learn(128, Hooks(start=lambda c: seen.append(rates(c.model))))
    np.testing.assert_allclose(seen[1:], [[2.25e-4, 1e-3], [1.5e-4, 1e-3], [0.75e-4, 1e-3]])
    model.save(tmp_path / "m")
    loaded = ppo_lab.PPO.load(tmp_path / "m", model.env).learn(32, reset_num_timesteps=False)
    assert rates(loaded) == [0, 1e-3]
    assert loaded.logger.name_to_value["train/critic_learning_rate"] == 1e-3


@pytest.mark.parametrize("engine", ENGINES)
def test_target_kl_stops_the_actor_only(engine):
    model = build(variant=SPLIT, target_kl=1e-9, n_epochs=5, engine=engine).learn(32)
    critic = model._lab_parts.trainer.optimizers._made["critic"].optimizer
    assert model.policy.optimizer.state[model.policy.action_net.bias]["step"] == 1
    assert critic.state[model.policy.value_net.bias]["step"] == 10


@pytest.mark.parametrize("engine", ["eager", *GRAPHS])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_shared_trunk_belongs_to_the_actor(engine, hooked):
    def trained(vf_coef):
        model = build(
            case="image", variant=SPLIT, vf_coef=vf_coef, engine="eager" if hooked else engine,
            policy_kwargs=TINY_CNN | {"share_features_extractor": True},
        )  # fmt: skip
        if hooked:
            model.policy.action_net.register_forward_hook(lambda *_: None)
        return model.learn(32).policy

    one, other = trained(0.0), trained(5.0)
    torch.testing.assert_close(one.features_extractor.state_dict(), other.features_extractor.state_dict())
    assert not torch.allclose(one.value_net.weight, other.value_net.weight)
    assert not build(case="image", variant=SPLIT).policy.share_features_extractor


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("max_mult", [1, 2])
@pytest.mark.parametrize("variant", ["ppo", "spo", SPLIT])
def test_overshooting_the_last_step_stays_finite(variant, max_mult, engine):
    options = {"critic_learning_rate": lambda left: 1e-3 * left} if variant == SPLIT else None
    lines = {"clip_range": lambda left: 0.2 * left, "learning_rate": lambda left: 1e-3 * left}
    model = build(variant=variant, variant_kwargs=options, max_mult=max_mult, engine=engine, **lines).learn(50)
    logged = model.logger.name_to_value
    assert weights(model).isfinite().all()
    assert logged.get("train/critic_learning_rate", 0) == 0
    assert (logged["train/learning_rate"] < 0) == (max_mult == 1)  # a user's own schedule overshoots as in SB3
