"""Phases with a loss or data of their own, refreshed advantages, `after_update`, and combining variants."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.utils import LinearSchedule
from torch import nn

import ppo_lab
from ppo_lab import UsageError, Variant
from ppo_lab.envs import TensorVecEnv
from tests.envs.tensor.toys import Walk
from tests.helpers import ENGINES, GRAPHS, PAUSED, SMALL, Hooks, against_eager, build, device_of, gap, part_of

DEMONSTRATIONS = torch.rand(37, 3, generator=torch.Generator().manual_seed(0))


class Cloning(Variant):
    """After PPO's phase, it imitates action 2 on data that grows with each update."""

    def phases(self, phases, update):
        n = 17 + 5 * update.index
        data = {"observations": DEMONSTRATIONS[:n], "actions": torch.full((n,), 2), "weight": torch.ones(n)}
        cloning = replace(phases[0], name="cloning", terms=(), data=data)
        return [*phases, replace(cloning, loss=lambda batch: -batch.extras["weight"] * batch.log_prob + batch.kl)]


@pytest.mark.parametrize("engine", [PAUSED, *GRAPHS])
def test_a_phase_with_its_own_data_and_loss_agrees_with_eager(engine, captures):
    ours, eager = against_eager(engine, steps=128, variant=Cloning)
    assert gap(ours, eager) < 1e-4
    assert ours.logger.name_to_value["train/phase_loss"] == pytest.approx(
        eager.logger.name_to_value["train/phase_loss"]
    )
    assert captures.count("update") <= 8  # two graphs for each phase, and once more when the data outgrows its storage


def test_such_a_phase_takes_the_steps_that_autograd_gives():
    class Only(Variant):
        def phases(self, phases, update):
            data = {"observations": DEMONSTRATIONS, "returns": torch.ones(37), "target": torch.ones(37, 64)}
            phase = replace(phases[0], data=data, terms={"value"}, batch_size=64, n_epochs=1, max_grad_norm=1e9)
            return [replace(phase, loss=lambda batch: (batch.actor_latent - batch.extras["target"]).square().mean(1))]

    model = build(variant=Only, learning_rate=1, policy_kwargs={"optimizer_class": torch.optim.SGD})
    policy = copy.deepcopy(model.policy)
    value_loss = (policy.predict_values(DEMONSTRATIONS) - 1).square().mean()
    (0.7 * value_loss + (policy.mlp_extractor.policy_net(DEMONSTRATIONS) - 1).square().mean()).backward()
    for before, after in zip(policy.parameters(), model.learn(1).policy.parameters(), strict=True):
        torch.testing.assert_close(after, before if before.grad is None else before - before.grad)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_old_distribution_is_from_the_start_of_a_phase_with_data_and_else_of_the_update(engine):
    class Measure(Variant):
        def phases(self, phases, update):
            still = replace(phases[0], terms=(), learning_rate=0)
            own = replace(still, name="a", data={"observations": DEMONSTRATIONS}, loss=lambda b: b.log("a", b.kl))
            return [*phases, own, replace(still, name="b", loss=lambda b: b.log("b", b.kl))]

    logged = build(variant=Measure, engine=engine).learn(64).logger.name_to_value
    assert abs(logged["train/a"]) < 1e-7
    assert logged["train/b"] > 1e-6


@pytest.mark.parametrize("engine", GRAPHS)
def test_a_loss_that_closes_over_a_new_number_follows_it(engine):
    class Fading(Variant):
        def phases(self, phases, update):
            weight = 1 + update.index
            return [replace(phases[0], loss=lambda batch: weight * batch.kl * 100)]

    assert gap(*against_eager(engine, variant=Fading)) < 1e-4


class Refresh(Variant):
    def phases(self, phases, update):
        return [replace(phases[0], refresh_advantages=True)]


@pytest.mark.parametrize("backend", ["host", "tensor"])
def test_refreshed_advantages_are_those_of_a_rollout_collected_with_the_newer_critic(backend):
    def make(**settings):
        if backend == "host":
            return build(**settings)
        return ppo_lab.PPO("MultiInputPolicy", TensorVecEnv(Walk(), 2, device="cpu"), device="cpu", **SMALL | settings)

    def with_critic_of(model, other):
        critic = {name: each for name, each in other.policy.state_dict().items() if "value_net" in name}
        model.policy.load_state_dict(critic, strict=False)
        return model

    refreshed, after_one = make(variant=Refresh).learn(1), make(n_epochs=1).learn(1)
    expected = with_critic_of(make(), after_one).learn(1).rollout_buffer
    for name in ("rewards", "values", "advantages", "returns"):
        np.testing.assert_allclose(getattr(refreshed.rollout_buffer, name), getattr(expected, name), atol=1e-5)
    assert np.abs(np.asarray(expected.values - after_one.rollout_buffer.values)).max() > 1e-3
    assert gap(refreshed, make().learn(1)) > 1e-5


@pytest.mark.parametrize("engine", [PAUSED, *GRAPHS])
def test_every_engine_trains_on_the_refreshed_advantages(engine):
    assert gap(*against_eager(engine, variant=Refresh, n_epochs=3)) < 1e-4


@pytest.mark.parametrize("engine", [PAUSED, *GRAPHS])
def test_weights_and_moments_that_are_reset_after_an_update_need_no_new_graph(engine, captures):
    class Reset(Variant):
        def after_update(self, update):
            update.policy.value_net.reset_parameters()
            update.optimizers["main"].state.clear()
            update.log("index", update.index)

    ours, eager = against_eager(engine, variant=Reset)
    assert gap(ours, eager) < 1e-4
    assert ours.logger.name_to_value["train/index"] == 2
    assert captures.count("update") <= 2


def test_a_layer_that_is_replaced_after_an_update_is_trained():
    class Replace(Variant):
        def after_update(self, update):
            if update.index == 0:
                update.policy.value_net = nn.Linear(64, 1)
                self.first = update.policy.value_net.bias.item()

    model = build(variant=Replace).learn(64)
    assert abs(model.policy.value_net.bias.item() - part_of(model).first) > 1e-4


@pytest.mark.parametrize("engine", ["eager", "auto"])
def test_what_phases_does_to_the_weights_in_a_trial_is_undone(engine):
    class Halve(Variant):
        def phases(self, phases, update):
            update.policy.value_net.weight.data.div_(2)
            return phases

    halved, plain = (build(variant=variant, learning_rate=0, engine=engine).learn(64) for variant in (Halve, "ppo"))
    assert torch.equal(4 * halved.policy.value_net.weight, plain.policy.value_net.weight)


def test_the_index_of_updates_goes_on_after_loading(tmp_path):
    build(target_kl=1e-9).learn(96).save(tmp_path / "model")
    count = type("Count", (Variant,), {"after_update": lambda self, update: update.log("index", update.index)})
    model = ppo_lab.PPO.load(tmp_path / "model", build().env, variant=count, device="cpu")
    assert model.learn(1).logger.name_to_value["train/index"] == 3


def test_a_parameter_that_no_phase_lists_gets_one_warning():
    class Forgets(Variant):
        def setup(self, policy):
            self.late, self.never, self.frozen = (nn.Linear(1, 1, bias=False) for _ in range(3))
            self.frozen.requires_grad_(False)

        def phases(self, phases, update):
            late = self.late.parameters() if update.index == 1 else ()
            return [replace(phases[0], parameters=[*update.policy.parameters(), *late])]

    with warnings.catch_warnings(record=True, action="always") as warned:
        build(variant=Forgets).learn(64).learn(32)
    [message] = [str(each.message) for each in warned if "No phase" in str(each.message)]
    assert "has trained Forgets.never.weight. " in message


def test_so_does_one_that_only_a_phase_which_does_not_list_it_uses():
    class Unlisted(Variant):
        def setup(self, policy):
            self.head = nn.Linear(64, 1, bias=False)

        def phases(self, phases, update):
            aux = replace(phases[0], name="aux", terms=(), parameters=update.critic_parameters)
            return [*phases, replace(aux, loss=lambda batch: self.head(batch.critic_latent)[:, 0] ** 2)]

    with pytest.warns(UserWarning, match=r"has trained Unlisted\.head\.weight"):
        build(variant=Unlisted, engine="eager").learn(1)


def test_a_layer_of_another_kind_after_an_update_is_refused():
    class Swap(Variant):
        def after_update(self, update):
            update.policy.mlp_extractor.policy_net[1] = nn.ReLU()

    with pytest.raises(UsageError, match=r"the kind or the shape of mlp_extractor\.policy_net\.1\."):
        build(variant=Swap).learn(1)


def test_a_variants_own_optimizer_and_a_changed_option_are_saved(tmp_path):
    class Own(Variant):
        rate: float = 0.1

        def setup(self, policy):
            self.model = nn.Linear(3, 1)
            self.optimizer = torch.optim.Adam(self.model.parameters())
            self.state["count"] = 0.0

        @torch.enable_grad()
        def after_update(self, update):
            self.model(update.rollout.observations).sum().backward()
            self.optimizer.step()
            self.rate /= 2

    model = build(variant=Own).learn(64)
    model.save(tmp_path / "model")
    loaded = ppo_lab.PPO.load(tmp_path / "model", variant=Own, device="cpu")
    assert part_of(loaded).rate == 0.025
    torch.testing.assert_close(*(part_of(each).optimizer.state_dict()["state"] for each in (model, loaded)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"returns": torch.ones(4)}}, 'must be a dict of tensors with "observations"'),
        ({"data": {"observations": torch.ones(4, 2)}}, r"observations must be a tensor of shape \(4, 3\)"),
        ({"data": {"observations": torch.ones(4, 3), "x": np.ones(4)}}, r"x must be a tensor.*not ndarray"),
        ({"data": {"observations": torch.ones(4, 3), "returns": torch.ones(5)}}, r"returns must.*not shape \(5,\)"),
        ({"data": {"observations": torch.ones(4, 3), "actions": torch.full((4,), 3)}}, "outside Discrete"),
        ({"data": {"observations": torch.ones(4, 3), "actions": torch.full((4,), 0.5)}}, "outside Discrete"),
        ({"data": {"observations": torch.ones(4, 3)}, "terms": {"value"}}, "needs 'returns'"),
        ({"data": {"observations": torch.ones(4, 3)}, "terms": (), "loss": lambda b: b.ratio}, "needs 'actions'"),
        ({"data": {"observations": torch.ones(4, 3)}, "refresh_advantages": True}, "no advantages to refresh"),
        ({"loss": 3}, "must be a function of a Batch"),
        ({"loss": lambda batch: batch.actor_latent}, r"Phase.loss.*not shape \(16, 64\)"),
    ],
)
def test_a_wrong_phase_is_named(changes, message):
    wrong = type("Wrong", (Variant,), {"phases": lambda self, phases, update: [replace(phases[0], **changes)]})
    with pytest.raises(UsageError, match=message):
        build(variant=wrong).learn(1)


PARTS = """
from dataclasses import replace
import ppo_lab

class {name}(ppo_lab.Variant):
    def policy_defaults(self):
        return {defaults}

    def prepare_rollout(self, rollout):
        return replace(rollout, rewards=2 * rollout.rewards + {number}, extras={{{extra!r}: rollout.values}})

    def adjust_advantages(self, rollout, advantages):
        return 0 * advantages + rollout.extras["a"]

    def extra_value_loss(self, batch):
        return 0 * batch.values + {number}

    def after_epoch(self, phase, stats):
        return replace(phase, learning_rate=phase.learning_rate / 2)
"""


def joined(folder, **second):
    given = {"name": "B", "defaults": {"net_arch": [4], "ortho_init": False}, "number": 10, "extra": "b"} | second
    (folder / "a.py").write_text(PARTS.format(name="A", defaults={"net_arch": [4]}, number=1, extra="a"))
    (folder / "b.py").write_text(PARTS.format(**given))
    return build(variant=f"{folder}/a.py+{folder}/b.py", gamma=0, engine="eager").learn(1)


def test_the_hooks_of_two_parts_are_chained_joined_and_added(tmp_path):
    model, rewards = joined(tmp_path), build(policy_kwargs={"net_arch": [4], "ortho_init": False}, gamma=0).learn(1)
    np.testing.assert_allclose(model.rollout_buffer.rewards, 2 * (2 * rewards.rollout_buffer.rewards + 1) + 10)
    assert np.array_equal(model.rollout_buffer.advantages, model.rollout_buffer.values)
    assert model.logger.name_to_value["train/extra_value_loss"] == 11
    assert model.logger.name_to_value["train/learning_rate"] == 1e-3 / 16


@pytest.mark.parametrize(
    ("second", "message"),
    [({"defaults": {"net_arch": [8]}}, "policy_defaults gives net_arch"), ({"extra": "a"}, "B.prepare_rollout over")],
)
def test_a_conflict_names_the_hook(tmp_path, second, message):
    with pytest.raises(UsageError, match=message):
        joined(tmp_path, **second)


@pytest.mark.parametrize("engine", ENGINES)
def test_ent_coef_follows_a_schedule(engine, tmp_path):
    def by_hand(hooks):
        hooks.model.ent_coef = 3 * (1 - hooks.num_timesteps / 96)

    ours = build(engine=engine, ent_coef=LinearSchedule(3, 0, 1)).learn(96)
    assert gap(ours, build(sb3.PPO, device=device_of(engine)).learn(96, Hooks(end=by_hand))) < 1e-4
    assert ours.logger.name_to_value["train/ent_coef"] == 0
    ours.save(tmp_path / "model")
    assert gap(ours, sb3.PPO.load(tmp_path / "model")) == 0
