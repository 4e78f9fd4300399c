"""What the user's code edits or reads in mid-training takes effect as in SB3, or is a clear error."""

from dataclasses import replace
from functools import partial

import pytest
import sb3_contrib
import torch

import ppo_lab
from tests.helpers import ENGINES, SMALL, Hooks, against_eager, against_sb3, build, device_of, gap, part_of, python
from tests.layers import Layer, extractor


class Stopping(ppo_lab.Variant):
    calls = 0

    def extra_loss(self, batch):
        self.calls += 1
        if self.calls == 2:
            batch.policy.optimizer.param_groups[0]["lr"] = 0.0


def test_a_loss_may_set_the_learning_rate():
    assert gap(*against_eager("auto", variant=Stopping)) < 1e-6


FIELDS = ["advantages", "returns", "values", "rewards", "log_probs", "actions", "observations", "valid", "dones"]
EDITS = {"in place": torch.Tensor.zero_, "data": lambda x: x.data.zero_(), "NumPy": lambda x: x.numpy().fill(0)}


@pytest.mark.parametrize(
    ("field", "how"), [*((field, "in place") for field in FIELDS), ("returns", "data"), ("returns", "NumPy")]
)
def test_an_edit_of_the_rollout_in_phases_is_an_error(field, how):
    class Editing(ppo_lab.Variant):
        def phases(self, phases, update):
            EDITS[how](getattr(update.rollout, field))
            return phases

    with pytest.raises(ppo_lab.UsageError, match=f"Rollout.{field} was edited in phases"):
        build(variant=Editing, engine="eager").learn(32)


class EditsValuesFirst(ppo_lab.Variant):
    def prepare_rollout(self, rollout):
        rollout.values.neg_()
        return rollout


class EditsLogProbs(ppo_lab.Variant):
    def advantages(self, rollout):
        rollout.log_probs.neg_()
        return super().advantages(rollout)


class EditsReturns(ppo_lab.Variant):
    def adjust_advantages(self, rollout, advantages):
        rollout.returns.neg_()
        return advantages


class EditsExtras(ppo_lab.Variant):
    def prepare_rollout(self, rollout):
        return replace(rollout, extras={"weight": rollout.values + 1})

    def phases(self, phases, update):
        self.update = update
        return phases

    def after_epoch(self, phase, stats):
        self.update.rollout.extras["weight"].mul_(2)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (EditsValuesFirst, "values was edited in prepare_rollout"),
        (EditsLogProbs, "log_probs was edited in advantages"),
        (EditsReturns, "returns was edited in adjust_advantages"),
        (EditsExtras, "extras was edited in after_epoch"),
    ],
)
def test_an_edit_in_another_hook_is_an_error(variant, message):
    with pytest.raises(ppo_lab.UsageError, match=message):
        build(variant=variant, engine="eager").learn(32)


def test_an_edit_that_reaches_a_hooks_result_takes_effect():
    def trained(change):
        class Doubling(ppo_lab.Variant):
            def prepare_rollout(self, rollout):
                return replace(rollout, rewards=change(rollout.rewards))

            def advantages(self, rollout):
                return super().advantages(replace(rollout, rewards=change(rollout.rewards)))

            def adjust_advantages(self, rollout, advantages):
                return change(rollout.advantages)

        return build(variant=Doubling, engine="eager", normalize_advantage=False).learn(64)

    assert gap(trained(lambda x: x.mul_(2)), trained(lambda x: x * 2)) == 0


def on_tensors(engine, edit):
    env = ppo_lab.make_env("CartPole-v1", 2, backend="tensor")
    model = ppo_lab.PPO("MlpPolicy", env, engine=engine, device=device_of(engine), **SMALL)
    return model.learn(32, Hooks(lambda hooks: edit(hooks.locals)))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_callbacks_edits_on_a_tensor_environment_are_stored(engine):
    written = {"rewards": 7, "actions": 1, "values": 3, "log_probs": -2, "dones": True, "new_obs": 0.5}

    def edit(seen):
        for name, value in written.items():
            seen[name][0] = value
        seen["obs_tensor"][1] = 0.25

    buffer = on_tensors(engine, edit).rollout_buffer
    stored = {"dones": buffer.episode_starts, "new_obs": buffer.observations}
    for name, value in written.items():
        assert stored.get(name, getattr(buffer, name, None))[1:, 0].eq(value).all(), name
    assert buffer.observations[:, 1].eq(0.25).all()
    assert buffer.rewards[:, 1].eq(1).all()


def test_an_edit_of_a_tensor_environments_infos_is_an_error_if_it_would_matter():
    assert on_tensors("eager", lambda seen: seen["infos"][0].update(mine=1)).num_timesteps == 32
    with pytest.raises(ppo_lab.UsageError, match=r"edited info\['TimeLimit.truncated'\]"):
        on_tensors("eager", lambda seen: seen["infos"][0].update({"TimeLimit.truncated": True}))


def test_an_edit_of_the_last_observations_is_stored_on_the_host_and_refused_on_the_device():
    def halve(hooks):
        hooks.model._last_obs *= 0.5

    assert gap(*against_sb3(callback=lambda: Hooks(halve))) < 1e-5
    with pytest.raises(ppo_lab.UsageError, match="reads _last_obs and _last_episode_starts only when a rollout starts"):
        on_tensors("eager", lambda seen: seen["self"]._last_obs.fill(0))


def test_a_layer_sees_the_gradient_of_the_minibatch_before():
    def with_gradient(self, x):
        return x if (grad := self.first.bias.grad) is None else x + 99 * grad

    def prepare(model):
        first, layer, _ = model.policy.features_extractor.net
        vars(layer)["first"] = first

    def layer(self, x):
        return with_gradient(self, x) if hasattr(self, "first") else x

    assert gap(*against_sb3(policy_kwargs=extractor(partial(Layer, layer)), prepare=prepare)) < 1e-6


def test_a_callback_may_edit_the_observations_tensor_and_the_lstms_states():
    def edit(hooks):
        hooks.locals["obs_tensor"].mul_(2)
        hooks.locals["lstm_states"].pi[0].mul_(-3)

    settings = {"policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 4}}
    kinds = ppo_lab.RecurrentPPO, sb3_contrib.RecurrentPPO
    assert gap(*(build(kind, **settings).learn(64, Hooks(edit)) for kind in kinds)) < 1e-5


@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.parametrize("case", ["discrete", "multi_discrete", "box", "sde"])
def test_a_callback_reads_the_latest_distribution(case, engine):
    seen = []

    def read(hooks):
        if hooks.num_timesteps:  # at a rollout's start, it is the last minibatch's
            inner = hooks.model.policy.action_dist.distribution
            seen[-1].append((inner[0] if isinstance(inner, list) else inner, hooks.model.policy.action_dist.entropy()))

    def callback():
        seen.append([])
        return Hooks(read, read, read)

    against_sb3({"engine": engine}, steps=64, case=case, callback=callback)
    assert len(seen[0]) == 35
    for (ours, entropy), (theirs, expected) in zip(*seen, strict=True):
        name = "probs" if "discrete" in case else "mean"
        assert isinstance(ours, type(theirs))
        torch.testing.assert_close((getattr(ours, name), entropy), (getattr(theirs, name), expected), atol=1e-4, rtol=0)


def test_a_loss_in_plain_torch_reads_its_own_minibatchs_distribution():
    class Reading(ppo_lab.Variant):
        def extra_loss(self, batch):
            return batch.policy.action_dist.distribution.probs[:, 0] * batch.returns.mean().item()

    assert gap(*against_eager("auto", variant=Reading)) < 1e-6


def test_a_loss_in_plain_torch_that_begins_to_edit_its_batch_unseen_is_refused():
    class Late(ppo_lab.Variant):
        calls = 0

        def surrogate(self, batch):
            self.calls += 1
            if self.calls > 2:
                batch.returns.numpy().fill(0)
            return super().surrogate(batch)

    with pytest.raises(ppo_lab.UsageError, match="has begun to edit or hook a tensor of its batch"):
        build(variant=Late).learn(32)


@pytest.mark.parametrize("engine", ENGINES)
def test_phases_may_read_what_the_rollouts_hooks_have_left(engine):
    class Remembering(ppo_lab.Variant):
        def prepare_rollout(self, rollout):
            self.state["spread"] = rollout.rewards.std()
            return rollout

        def phases(self, phases, update):
            return [replace(phases[0], learning_rate=self.state["spread"] / 1000)]

    model = build(variant=Remembering, engine=engine).learn(64)
    assert model.policy.optimizer.param_groups[0]["lr"] == pytest.approx(part_of(model).state["spread"].item() / 1000)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch has no such setting before 2.9")
def test_torchs_new_precision_setting_is_no_obstacle():
    program = """
import ppo_lab, torch
torch.backends.fp32_precision = "ieee"
print(ppo_lab.RecurrentPPO("MlpLstmPolicy", "CartPole-v1", n_steps=8, variant="ppo_split_optim").learn(8).num_timesteps)
"""
    assert python("-c", program).stdout.split() == ["8"]
