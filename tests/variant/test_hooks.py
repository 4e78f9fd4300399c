from itertools import cycle, product

import pytest
import stable_baselines3 as sb3
import torch

import ppo_lab
from tests import variants
from tests.helpers import ENGINES, GRAPHS, PAUSED, against_eager, build, gap, part_of

ACTIONS = ["discrete", "box", "multi_discrete", "multi_binary"]


@pytest.mark.paused
@pytest.mark.parametrize(
    ("name", "case"), sorted({*zip(variants.ALL, cycle(ACTIONS[::-1])), *product(["KlPenalty"], ACTIONS)})
)
def test_the_kernels_agree_with_eager(name, case):
    assert_agrees_with_eager(name, case, "cpu_kernels")


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize(("name", "case"), [*zip(variants.ALL, cycle(ACTIONS)), *product(["KlPenalty"], ACTIONS[1:])])
def test_the_graphs_agree_with_eager(name, case, engine):
    """A capture takes a while. So only the variant that reads the distributions runs on every kind of action."""
    assert_agrees_with_eager(name, case, engine)


def assert_agrees_with_eager(name, case, engine):
    ours, eager = against_eager(engine, case=case, batch_size=12, **variants.ALL[name])
    assert gap(ours, eager) < 5e-5
    logged, expected = (
        {k: v for k, v in m.logger.name_to_value.items() if k.startswith("train/")} for m in (ours, eager)
    )
    assert logged == pytest.approx(expected, rel=2e-3, abs=1e-4)


def test_spo_on_paper():
    class Seen:
        ratio, advantage, clip_range = torch.tensor([1.2, 0.5]), torch.tensor([2.0, -1.0]), torch.tensor(0.2)

    # 2.4 - 5 * 0.04, and -0.5 - 2.5 * 0.25
    assert build(variant="spo")._lab_parts.trainer.variant.parts[0].surrogate(Seen).tolist() == pytest.approx(
        [2.2, -1.125]
    )


def test_custom_advantages_are_used():
    assert gap(build(variant=variants.OneStep).learn(96), build(sb3.PPO, gae_lambda=0.0).learn(96)) < 1e-5


def test_a_loss_that_needs_the_networks_is_captured():
    model = build(variant=variants.Decay)
    assert model.engines == {"act": "cpu_graph", "values": "cpu_graph", "update": "cpu_graph"}
    assert gap(model.learn(96), build(variant=variants.Decay, engine="eager").learn(96)) < 1e-5


@pytest.mark.parametrize("engine", ENGINES)
def test_a_variants_parameters_are_trained_beside_the_policys(engine):
    model = build(variant=variants.Auxiliary, engine=engine)
    head = model._lab_parts.trainer.variant.parts[0].heads[0]
    before = head.weight.detach().clone()
    model.learn(64)
    assert (head.weight - before).abs().min() > 1e-4
    assert len(model.policy.optimizer.param_groups[0]["params"]) == len(list(model.policy.parameters()))
    assert "train/extra_loss" in model.logger.name_to_value


def test_the_old_distribution_is_the_one_that_acted():
    class Check(ppo_lab.Variant):
        def extra_loss(self, batch):
            batch.log("old", (batch.old_distribution.log_prob(batch.actions) - batch.old_log_prob).abs())
            batch.log("new", (batch.distribution.log_prob(batch.actions) - batch.log_prob).abs())

    for case in ("discrete", "multi_discrete", "box", "sde", "image"):
        logged = build(variant=Check, case=case).learn(64).logger.name_to_value
        assert logged["train/old"] < 1e-5
        assert logged["train/new"] < 1e-5
        assert logged["train/approx_kl"] > 1e-5


@pytest.mark.parametrize("engine", ["eager", PAUSED])
def test_a_field_first_read_without_gradients_keeps_them(engine):
    class Peek(ppo_lab.Variant):
        def surrogate(self, batch):
            with torch.no_grad():
                batch.log("ratio", batch.ratio)
            return super().surrogate(batch)

    assert gap(build(variant=Peek, engine=engine).learn(64), build().learn(64)) < 1e-5


def test_a_loss_of_the_wrong_shape_is_refused():
    class Square(ppo_lab.Variant):
        def surrogate(self, batch):
            return batch.ratio[:, None] * batch.advantage

    with pytest.raises(ValueError, match=r"surrogate.*\(16, 16\)"):
        build(variant=Square).learn(32)


def test_two_entries_of_the_state_can_be_swapped():
    class Swap(ppo_lab.Variant):
        def setup(self, policy):
            self.state.update(a=torch.tensor(1.0), b=torch.tensor(2.0))

        def after_update(self, update):
            self.state.update(a=self.state["b"], b=self.state["a"])

    assert part_of(build(variant=Swap).learn(1)).state == {"a": 2, "b": 1}
