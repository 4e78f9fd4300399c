"""A loss that cannot be captured runs in plain torch, between the networks' compiled passes."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import nn

import ppo_lab
from benchmarks.networks import Scaled
from ppo_lab.policy.actor_critic import ActorCritic
from tests.helpers import CASES, SMALL, against_eager, build, gap, part_of, vec
from tests.layers import Layer, extractor
from tests.toys import HYBRID, VECTOR, Masked

COMPILED = {"act": "cpu_graph", "values": "cpu_graph", "update": "cpu_kernels"}
SETTING = {}


def uncapturable(loss):
    return loss / (1 + loss.abs().mean().item())


class Syncing(ppo_lab.Variant):
    def surrogate(self, batch):
        batch.log("size", batch.advantage.abs())
        return uncapturable(super().surrogate(batch))

    def extra_loss(self, batch):
        return batch.kl + batch.critic_latent.square().mean() + batch.distribution.log_prob(batch.actions).mean()


def assert_as_eager(variant, steps=96, **settings):
    ours, eager = against_eager("auto", steps, variant=variant, **settings)
    assert ours.engines == COMPILED
    assert gap(ours, eager) < 5e-5
    logged = [{k: v for k, v in each.logger.name_to_value.items() if "train/" in k} for each in (ours, eager)]
    logged[0].pop("train/dormant_fraction", None), logged[1].pop("train/dormant_fraction", None)
    assert logged[0] == pytest.approx(logged[1], rel=2e-3, abs=1e-5)
    return ours, eager


@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_space_trains_as_on_eager(case, caplog):
    assert_as_eager(Syncing, case=case)
    assert "update: a host sync (reading a tensor's value) at" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"policy_kwargs": extractor(nn.Dropout)},
        {"policy_kwargs": extractor(partial(nn.BatchNorm1d, 8, track_running_stats=True)), "learning_rate": 1e-5},
        {"policy": Scaled},
        {"policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 6}},
        {"micro_batch_size": 5, "batch_size": 12},
        {"target_kl": 1e-4},
    ],
    ids=["dropout", "batch norm", "subclass", "LSTM", "micro-batches", "target_kl"],
)
def test_any_network_and_setting_trains_as_on_eager(settings):
    assert_as_eager(Syncing, **settings)


def test_the_networks_do_not_run_in_torch_once_the_loss_is_known(monkeypatch):
    model, calls = build(variant=Syncing).learn(64), []
    model.learn(32, reset_num_timesteps=False)
    features = ActorCritic._features
    monkeypatch.setattr(ActorCritic, "_features", lambda *args: calls.append(1) or features(*args))
    monkeypatch.setattr("ppo_lab.training.iteration.diagnostics", lambda *_: {})
    model.learn(32, reset_num_timesteps=False)
    assert not calls


class Alternating(ppo_lab.Variant):
    """In turn, the value loss reaches the critic, a head of its own, and nothing."""

    def setup(self, policy):
        self.head, self.calls = nn.Linear(64, 1), 0

    def value_loss(self, batch):
        self.calls += 1
        if self.calls % 3 == 0:
            return torch.zeros(())
        values = batch.values if self.calls % 3 == 1 else self.head(batch.critic_latent.detach()).flatten()
        return (values - batch.returns).square()


class AlternatingApart(Alternating):
    def phases(self, phases, update):
        [main] = phases
        return [replace(main, terms={"surrogate"}), replace(main, name="critic", terms={"value"})]


@pytest.mark.parametrize("variant", [Alternating, AlternatingApart], ids=["one phase", "two"])
def test_a_parameter_that_the_loss_does_not_reach_takes_no_step(variant):
    ours, eager = assert_as_eager(variant)
    assert part_of(ours).calls == part_of(eager).calls == 12
    torch.testing.assert_close(part_of(ours).head.weight, part_of(eager).head.weight)


def penalty(output, inputs):
    grads = torch.autograd.grad(output.mean(), inputs, create_graph=True, allow_unused=True)
    return sum(grad.square().sum() for grad in grads if grad is not None)


MEDDLING = {
    "weights' gradient": lambda batch: penalty(batch.values, list(batch.policy.parameters())),
    "latent's gradient": lambda batch: penalty(batch.values, batch.critic_latent),
    "hook": lambda batch: batch.values.register_hook(torch.neg) and None,
    "latent's hook": lambda batch: batch.actor_latent.register_hook(torch.neg) and None,
    "edit": lambda batch: batch.returns.mul_(0.1).mean(),
    "edit through NumPy": lambda batch: batch.old_log_prob.numpy().fill(-1),
}


def meddling(name, first_call=1):
    class Meddling(ppo_lab.Variant):
        calls = 0

        def surrogate(self, batch):
            self.calls += 1
            added = MEDDLING[name](batch) if self.calls >= first_call else None
            return super().surrogate(batch) - (0 if added is None else added)

    return Meddling


@pytest.mark.parametrize("name", MEDDLING)
def test_a_loss_that_does_more_than_read_its_batch_goes_to_eager(name, caplog):
    ours, eager = against_eager("auto", variant=meddling(name))
    assert (ours.engines["update"], part_of(ours).calls) == ("eager", 12)
    assert "update: the loss " in caplog.text
    assert gap(ours, eager) < 2e-5


def test_a_loss_may_begin_to_take_the_weights_gradient_later():
    assert_as_eager(meddling("weights' gradient", 3))


@pytest.mark.parametrize(
    ("name", "layer", "cause"),
    [
        ("weights' gradient", nn.Dropout, "take a gradient through networks that draw random numbers"),
        ("latent's gradient", nn.Tanh, "take a gradient with respect to a tensor of its batch"),
        *((name, nn.Tanh, "edit or hook a tensor") for name in ("hook", "latent's hook", "edit")),
    ],
)
def test_other_meddling_that_begins_later_is_an_error(name, layer, cause):
    with pytest.raises(ppo_lab.UsageError, match=f"has begun to {cause}.*eager"):
        build(variant=meddling(name, 3), policy_kwargs=extractor(layer)).learn(32)


def test_a_surrogate_may_edit_the_advantages_that_it_alone_reads():
    class Clamping(ppo_lab.Variant):
        def surrogate(self, batch):
            batch.advantage.clamp_(max=0.1)
            return uncapturable(super().surrogate(batch))

    assert_as_eager(Clamping)


@pytest.mark.parametrize("actions", [HYBRID, spaces.Discrete(4)])
def test_masks_and_hybrid_actions_stay_compiled(actions):
    def trained(engine):
        env = vec(partial(Masked, VECTOR, actions))
        return ppo_lab.PPO(
            "MlpPolicy", env, variant=Rescaled, action_masks=True, engine=engine, device="cpu", **SMALL
        ).learn(96)

    class Rescaled(ppo_lab.Variant):
        def extra_loss(self, batch):
            return uncapturable(batch.distribution.log_prob(batch.actions))

    ours = trained("auto")
    assert ours.engines == COMPILED
    assert gap(ours, trained("eager")) < 5e-5


def test_a_loss_may_keep_what_it_reads():
    kept = []

    class Keeping(ppo_lab.Variant):
        def extra_loss(self, batch):
            kept.append((batch.advantage, batch.values.detach()))

    against_eager("auto", 32, variant=Keeping)
    assert len(kept) == 8
    torch.testing.assert_close(kept[:4], kept[4:])


def test_a_value_that_the_loss_changes_reaches_the_networks_at_the_next_minibatch():
    class Heating(ppo_lab.Variant):
        def setup(self, policy):
            SETTING["scale"] = 1

        def extra_loss(self, batch):
            SETTING["scale"] += 0.1 * (batch.ratio.mean().item() > 0)

    layer = extractor(partial(Layer, lambda self, x: x * SETTING["scale"]))
    assert gap(*against_eager("auto", 64, variant=Heating, policy_kwargs=layer)) < 5e-5


class Shrinking(ppo_lab.Variant):
    """Gives a weight new memory, which it gets from the batch or has kept."""

    keeps_it: bool = False

    def setup(self, policy):
        self.kept = policy.value_net.bias if self.keeps_it else None

    def extra_loss(self, batch):
        bias = batch.policy.value_net.bias if self.kept is None else self.kept
        bias.data = bias.data - 0.1 * (batch.ratio.mean().item() > 0)


@pytest.mark.parametrize("keeps_it", [False, True])
def test_a_loss_that_rebinds_a_weight_is_followed_by_the_same_minibatchs_step(keeps_it):
    assert gap(*against_eager("auto", 32, variant=Shrinking, variant_kwargs={"keeps_it": keeps_it})) < 2e-5


@pytest.mark.parametrize("engine", ["auto", "cpu_kernels"])
def test_a_loss_that_reads_a_changing_value_stops_being_captured(engine, captures):
    counts = []

    class Annealed(ppo_lab.Variant):
        def phases(self, phases, update):
            counts.append(len(captures))
            return [replace(phases[0], loss=lambda batch: update.index / 10 * batch.entropy)]

    ours, eager = against_eager(engine, 32 * 9, variant=Annealed, learning_rate=1e-4)
    assert ours.engines["update"] == "cpu_kernels"
    assert gap(ours, eager) < 2e-5
    assert counts.count(len(captures)) > 11  # our last updates, and all of eager's


def test_cpu_graph_by_name_refuses_such_a_loss():
    with pytest.raises(ppo_lab.UsageError, match=r"cpu_graph cannot run the stage 'update': a host sync"):
        build(variant=Syncing, engine="cpu_graph")
