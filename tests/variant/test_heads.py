"""`action_distribution` and `state_value`."""

import copy
import math

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import distributions as td
from torch import nn

import ppo_lab
from ppo_lab import UsageError, Variant
from ppo_lab.policy.variant_distribution import completed
from tests.helpers import EXACT, GRAPHS, against_eager, build, gap, part_of


class Inherited(Variant):
    def action_distribution(self, latent):
        return super().action_distribution(latent)

    def state_value(self, latent):
        return super().state_value(latent)


class Squashed(Variant):
    """It holds its own layers, of which one is dropout, and a bare parameter."""

    def setup(self, policy):
        self.mean = nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 2))
        self.log_std = nn.Parameter(torch.zeros(2))

    def action_distribution(self, latent):
        normal = td.Independent(td.Normal(self.mean(latent), self.log_std.exp()), 1)
        return td.TransformedDistribution(normal, [td.TanhTransform(cache_size=1)])

    def extra_loss(self, batch):
        batch.log("old_gap", (batch.old_distribution.log_prob(batch.actions) - batch.old_log_prob).abs())
        return batch.kl


class TwoHeads(Variant):
    def setup(self, policy):
        self.heads = nn.Linear(policy.mlp_extractor.latent_dim_vf, 2)

    def state_value(self, latent):
        return self.heads(latent).amin(dim=1)

    def value_loss(self, batch):
        return (self.heads(batch.critic_latent) - batch.returns[:, None]).square().mean(dim=1)


class Subclass(ActorCriticPolicy):
    """It changes nothing, but is called through its own methods."""


@pytest.mark.parametrize("case", ["discrete", "box", "multi_binary", "matrix"])
def test_the_inherited_heads_are_sb3s(case):
    assert gap(build(case=case, variant=Inherited, **EXACT).learn(64), build(sb3.PPO, case).learn(64)) < 1e-5


def test_so_is_the_inherited_head_of_multi_discrete_actions_which_draws_in_another_order():
    ours, plain = build(case="multi_discrete", variant=Inherited).policy, build(sb3.PPO, "multi_discrete").policy
    observations = torch.tensor([[0, 2], [1, 1]])
    actions, _, log_probs = ours(observations)
    torch.testing.assert_close(log_probs, plain.evaluate_actions(observations, actions)[1])


@pytest.mark.parametrize("engine", GRAPHS)
def test_heads_of_the_variants_own_are_captured(engine):
    both = type(
        "Both", (Squashed, TwoHeads), {"setup": lambda *given: Squashed.setup(*given) or TwoHeads.setup(*given)}
    )
    ours, eager = against_eager(engine, case="box", variant=both, micro_batch_size=8)
    assert gap(ours, eager) < 1e-4
    assert ours.logger.name_to_value["train/old_gap"] < 1e-4


@pytest.mark.parametrize(("variant", "case"), [(Squashed, "box"), (TwoHeads, "discrete")])
def test_a_policy_subclass_trains_with_the_heads_too(variant, case):
    plain, subclass = (build(case=case, variant=variant, policy=kind, **EXACT) for kind in ("MlpPolicy", Subclass))
    rngs = torch.get_rng_state(), np.random.get_state()
    plain.learn(64)
    torch.set_rng_state(rngs[0]), np.random.set_state(rngs[1])
    assert gap(plain, subclass.learn(64)) < 1e-5


def test_a_subclass_that_bypasses_the_head_is_refused():
    class Bypass(ActorCriticPolicy):
        def predict_values(self, obs):
            return obs.sum(1, keepdim=True)

    with pytest.raises(UsageError, match=r"Bypass\.predict_values does not pass one to self\.value_net"):
        build(variant=TwoHeads, policy=Bypass, engine="eager").learn(32)


def test_the_policys_own_methods_use_the_heads_also_in_a_copy():
    observations = torch.rand(5, 3)
    for model in (trained := build(variant=TwoHeads, engine="eager"), copy.deepcopy(trained)):
        part_of(model).heads.bias.data += 10
        expected = part_of(model).heads(model.policy.mlp_extractor.value_net(observations)).amin(1, keepdim=True)
        assert torch.equal(model.policy.predict_values(observations), expected)
        assert torch.equal(model.policy(observations)[1], expected)


def test_a_model_with_its_own_distribution_loads_only_with_it(tmp_path):
    model, observations = build(case="box", variant=Squashed, engine="eager").learn(32), torch.rand(5, 3)
    expected = part_of(model).mean[1](model.policy.mlp_extractor.policy_net(observations)).tanh().detach()
    with pytest.warns(UserWarning, match="action distribution"):
        model.save(tmp_path / "model")
    for each in (model, ppo_lab.PPO.load(tmp_path / "model", variant=Squashed)):
        np.testing.assert_allclose(each.predict(observations.numpy(), deterministic=True)[0], expected, atol=1e-6)
    with pytest.raises(UsageError, match="needs the variant"):
        ppo_lab.PPO.load(tmp_path / "model")
    with pytest.raises(ValueError, match="needs its PPO Lab variant"):
        sb3.PPO.load(tmp_path / "model")
    with pytest.raises(UsageError, match="Save the model"):
        model.policy.save(tmp_path / "policy")


def test_a_head_that_only_the_critics_hooks_reach_is_the_critics():
    class Listed(TwoHeads):
        def setup(self, policy):
            super().setup(policy)
            self.second, self.of_actor = nn.Linear(64, 1), nn.Linear(64, 1)

        def extra_value_loss(self, batch):
            return self.second(batch.critic_latent).square().mean()

        def extra_loss(self, batch):
            return self.of_actor(batch.actor_latent).square().mean()

        def after_update(self, update):
            self.listed = set(update.critic_parameters)

    part = part_of(build(variant=Listed, engine="eager").learn(32))
    assert part.listed >= {*part.heads.parameters(), *part.second.parameters()}
    assert part.listed.isdisjoint(part.of_actor.parameters())


def test_mode_entropy_and_kl_go_through_affine_transforms():
    loc, scale = torch.tensor([1.0, -2.0]), torch.tensor([3.0, -0.5])

    def shifted(mean):
        moved = td.TransformedDistribution(td.Normal(mean, 2.0), [td.AffineTransform(loc, scale)])
        return completed(td.Independent(moved, 1)), td.Independent(td.Normal(loc + scale * mean, 2 * scale.abs()), 1)

    (p, exact_p), (q, exact_q) = shifted(torch.rand(4, 2)), shifted(torch.rand(4, 2))
    torch.testing.assert_close(
        [p.mode, p.entropy(), td.kl_divergence(p, q), p.log_prob(q.mode)],
        [exact_p.mode, exact_p.entropy(), td.kl_divergence(exact_p, exact_q), exact_p.log_prob(q.mode)],
    )


def test_an_action_that_rounds_to_a_bound_has_a_finite_log_probability():
    beta = td.TransformedDistribution(td.Beta(torch.full((2,), 1.5), 80.0), [td.AffineTransform(100.0, 1.0)])
    squashed = td.TransformedDistribution(td.Normal(torch.tensor([-20.0, 20.0]), 1.0), [td.TanhTransform()])
    assert completed(beta).log_prob(torch.tensor([100.0, 101.0])).isfinite().all()
    assert completed(squashed).log_prob(squashed.sample()).isfinite().all()


def test_bins_that_are_moved_onto_a_range_keep_their_probabilities():
    bins = td.Categorical(logits=torch.randn(11, 11))
    moved = completed(td.TransformedDistribution(bins, [td.AffineTransform(-1.0, 0.2)]))
    torch.testing.assert_close(moved.log_prob(-1.0 + 0.2 * torch.arange(11)), bins.logits.diagonal())
    torch.testing.assert_close(moved.entropy(), bins.entropy())


def test_a_mixtures_deterministic_action_is_its_heaviest_components():
    means, weights = torch.randn(2, 3, 4), torch.tensor([[0.2, 0.7, 0.1], [0.5, 0.2, 0.3]])
    mixture = td.MixtureSameFamily(td.Categorical(weights), td.Independent(td.Normal(means, 1.0), 1))
    assert torch.equal(completed(mixture).mode, means[[0, 1], [1, 0]])


def test_spare_logits_of_multi_discrete_actions_are_masked():
    padded = head("action_distribution", lambda x: td.Independent(td.Categorical(logits=x[:, :12].view(-1, 3, 4)), 1))
    actions = build(case="multi_discrete", variant=padded, engine="eager").learn(1).rollout_buffer.actions
    assert actions.max((0, 1)).tolist() == [2, 1, 3]


def test_a_copy_of_the_policy_from_setup_does_not_pass_for_one_with_the_heads():
    class Target(TwoHeads):
        def setup(self, policy):
            super().setup(policy)
            self.target = copy.deepcopy(policy).requires_grad_(False)

    model, observations = build(variant=Target, engine="eager"), torch.rand(2, 3)
    ours, copied = (each.get_distribution(observations).distribution for each in (model.policy, part_of(model).target))
    assert torch.equal(ours.probs, copied.probs)
    with pytest.raises(UsageError, match=r"would leave out Target\.state_value"):
        part_of(model).target.predict_values(observations)


def head(name, function):
    return type("Wrong", (Variant,), {name: lambda self, latent: function(latent)})


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        (head("state_value", lambda x: x[:, :1]), {}, r"Wrong.state_value must return floats of shape \(n,\)"),
        (head("state_value", lambda x: math.pi), {}, "Wrong.state_value.*not float"),
        (head("action_distribution", lambda x: x), {}, "must return a torch Distribution, not Tensor"),
        (head("action_distribution", lambda x: td.Categorical(logits=x)), {}, "64 choices, and the action space has 3"),
        (head("action_distribution", lambda x: td.Normal(x[:, :2], 1)), {"case": "box"}, "Wrap it in .*Independent"),
        (head("action_distribution", lambda x: td.Normal(x[:, 0], 1)), {}, "returned a continuous distribution"),
        (Squashed, {"case": "sde"}, "Turn use_sde off"),
    ],
)
def test_a_wrong_head_is_named(variant, settings, message, engine):
    with pytest.raises(UsageError, match=message):
        build(variant=variant, engine=engine, **settings).learn(1)
