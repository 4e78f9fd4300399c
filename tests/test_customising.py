"""Whatever SB3 lets a user pass in, subclass or change has the effect that it has in SB3."""

import copy
import logging
import random
from functools import partial

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.vec_env import VecMonitor
from torch import nn

import ppo_lab
from tests.helpers import ENGINES, EXACT, GRAPHS, Hooks, against_sb3, build, gap, weights
from tests.layers import extractor
from tests.toys import Noise

CLOSE = 2e-5


class Jitter(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Shifted(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        actions, values, log_probs = super().forward(obs, deterministic)
        return actions, values + 1, log_probs


# name: (policy_kwargs, the engine that `auto` takes for the update)
POLICIES = {
    "uneven": ({"net_arch": {"pi": [5, 7, 3], "vf": []}, "activation_fn": nn.ReLU, "ortho_init": False}, "cpu_graph"),
    "sgd": ({"optimizer_class": torch.optim.SGD, "optimizer_kwargs": {"momentum": 0.9}}, "cpu_graph"),
    "adamw": (
        {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.5, "eps": 1e-5}},
        "cpu_graph",
    ),
    "decay": ({"optimizer_kwargs": {"weight_decay": 0.1, "betas": (0.5, 0.9), "eps": 1e-4}}, "cpu_graph"),
    "amsgrad": ({"optimizer_kwargs": {"amsgrad": True, "betas": (0.5, 0.5), "eps": 1e-4}}, "cpu_graph"),
    "rmsprop": ({"optimizer_class": RMSpropTFLike}, "cpu_graph"),
    "elu": ({"activation_fn": nn.ELU}, "cpu_graph"),
    "extractor": (extractor(), "cpu_graph"),
    "two_extractors": (extractor(shared=False), "cpu_graph"),
    "batch_norm": (extractor(partial(nn.BatchNorm1d, 8), shared=False), "cpu_graph"),
    "dropout": (extractor(nn.Dropout), "cpu_graph"),
    "random_critic": (extractor(Jitter, shared=False), "cpu_graph"),
    "coupled_critic": (extractor(Centre, shared=False), "cpu_graph"),
}


@pytest.mark.parametrize("engine", ["auto", *GRAPHS[1:]])
@pytest.mark.parametrize("name", POLICIES)
def test_policy_kwargs(name, engine):
    kwargs, expected = POLICIES[name]
    ours, theirs = against_sb3({"engine": engine}, case="box", policy_kwargs=kwargs)
    assert gap(ours, theirs) < 1e-4
    assert ours.engines["update"] == (expected if engine == "auto" else engine)


class Counting(Shifted):
    calls = 0

    def extract_features(self, *args):
        self.calls += 1
        return super().extract_features(*args)

    def predict_values(self, obs):
        self.calls += 1
        return super().predict_values(obs)


def test_a_policy_class_with_a_side_effect_runs_eagerly_and_says_so_once(caplog):
    with caplog.at_level(logging.WARNING, "ppo_lab"):
        ours, theirs = against_sb3(policy=Counting)
    assert ours.policy.calls == theirs.policy.calls
    assert gap(ours, theirs) == 0
    assert set(ours.engines.values()) == {"eager"}
    assert sum("Counting.calls" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("engine", ["cpu_graph", "rehearsal"])
def test_a_named_engine_raises_in_place_of_falling_back(engine):
    with pytest.raises(ValueError, match=f"{engine} cannot run.*Counting"):
        build(policy=Counting, engine=engine)


def two_groups(model):
    policy = model.policy
    rest = [p for name, p in policy.named_parameters() if not name.startswith("value_net")]
    groups = [{"params": rest}, {"params": policy.value_net.parameters(), "betas": (0.1, 0.5), "weight_decay": 0.2}]
    policy.optimizer = torch.optim.Adam(groups, eps=1e-5)


def scheduler(model):
    model.scheduler = torch.optim.lr_scheduler.ExponentialLR(model.policy.optimizer, 0.5)
    model.policy.optimizer.register_step_post_hook(lambda *_: model.scheduler.step())


def rebind(model):
    model.policy.load_from_vector(0.5 * model.policy.parameters_to_vector())


def new_buffer(model):
    model.n_steps = 24
    model.rollout_buffer = RolloutBuffer(24, model.observation_space, model.action_space, model.device, 0.5, 0.8, 2)


# Changes that every engine takes in its stride.
CHANGES = {
    "ignored_learning_rate": lambda m: setattr(m, "learning_rate", 0.5),
    "ignored_gae_lambda": lambda m: setattr(m, "gae_lambda", 0.1),
    "lr_schedule": lambda m: setattr(m, "lr_schedule", lambda _: 3e-3),
    "gamma_of_bootstraps": lambda m: setattr(m, "gamma", 0.1),
    "buffer_discounts": lambda m: vars(m.rollout_buffer).update(gamma=0.5, gae_lambda=0.5),
    "coefficients": lambda m: vars(m).update(ent_coef=2.0, vf_coef=0.01, max_grad_norm=0.01, normalize_advantage=False),
    "clips": lambda m: vars(m).update(clip_range=lambda _: 1e-3, clip_range_vf=lambda _: 1e-3),
    "shape_of_update": lambda m: vars(m).update(n_epochs=3, batch_size=10, target_kl=1e-3),
    "betas": lambda m: m.policy.optimizer.param_groups[0].update(betas=(0.1, 0.2)),
    "new_optimizer": lambda m: setattr(m.policy, "optimizer", torch.optim.SGD(m.policy.parameters())),
    "two_groups": two_groups,
    "scheduler": scheduler,
    "frozen_layer": lambda m: m.policy.mlp_extractor.policy_net[0].requires_grad_(False),
    "frozen_std": lambda m: m.policy.log_std.requires_grad_(False),
    "rebound_std": lambda m: setattr(m.policy.log_std, "data", m.policy.log_std.data - 1),
    "load_from_vector": rebind,
    "set_parameters": lambda m: m.set_parameters(copy.deepcopy(m.get_parameters())),
    "critic_edit": lambda m: m.policy.value_net.weight.data.mul_(-2),
    "critic_reset": lambda m: nn.init.constant_(m.policy.value_net.bias, 3.0),
    "new_activation": lambda m: m.policy.mlp_extractor.value_net.__setitem__(1, nn.ReLU()),
}
# Changes that move a stage to the eager engine.
HOSTILE = {
    "forward_hook": lambda m: m.policy.action_net.register_forward_hook(lambda _, __, out: out * 3),
    "gradient_hook": lambda m: m.policy.value_net.weight.register_hook(lambda grad: -grad),
    "patched_method": lambda m: setattr(m.policy, "predict_values", lambda obs: torch.ones(len(obs), 1)),
    "partial_optimizer": lambda m: setattr(m.policy, "optimizer", torch.optim.Adam(m.policy.action_net.parameters())),
}


def once(change, when):
    def hook(callback):
        if callback.num_timesteps >= 40 and not hasattr(callback, "changed"):
            callback.changed = True
            change(callback.model)

    return lambda: Hooks(**{when: hook})


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.parametrize("when", ["start", "step", "end"])
@pytest.mark.parametrize("name", CHANGES)
def test_changes_from_a_callback(name, when, engine):
    if (name, when) == ("new_activation", "step"):
        pytest.skip("earlier rows are valued with the earlier weights, not with the earlier layers")
    if (name, when, engine) == ("critic_edit", "step", "cuda_graph"):
        pytest.skip("on a GPU an edit through .data is noticed when the rollout ends")
    ours, theirs = against_sb3({"engine": engine}, case="box", callback=once(CHANGES[name], when))
    assert gap(ours, theirs) < CLOSE


@pytest.mark.parametrize("when", ["start", "step", "end"])
@pytest.mark.parametrize("name", HOSTILE)
def test_changes_that_need_eager_torch(name, when):
    ours, theirs = against_sb3(case="box", callback=once(HOSTILE[name], when))
    assert gap(ours, theirs) < CLOSE
    assert ours.engines["update"] == "eager"


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize("when", ["start", "step", "end"])
@pytest.mark.parametrize("setting", [{"epsilon": 0.5}, {"use_expln": True}, {"learn_features": True}], ids=str)
def test_a_change_to_gsdes_settings(setting, when, engine):
    change = once(lambda model: vars(model.policy.action_dist).update(setting), when)
    settings = {"case": "sde", "policy_kwargs": {"log_std_init": 0.7}}
    ours, theirs = against_sb3({"engine": engine}, callback=change, **settings)
    assert gap(ours, theirs) < CLOSE < gap(theirs, build(sb3.PPO, device=theirs.device, **settings).learn(96))


@pytest.mark.parametrize(
    ("kind", "name", "patch"),
    [
        (nn.Tanh, "forward", lambda _, x: x.sin()),
        (CategoricalDistribution, "entropy", lambda d: d.distribution.logits[:, 0]),
    ],
)
def test_a_librarys_class_that_is_patched_during_training(kind, name, patch, monkeypatch):
    patching = once(lambda _: monkeypatch.setattr(kind, name, patch), "start")
    ours, theirs = against_sb3(callback=patching, prepare=lambda _: monkeypatch.undo())
    assert gap(ours, theirs) < CLOSE
    assert ours.engines["update"] == "eager"


def test_a_patch_of_sb3s_class_is_honoured(monkeypatch):
    monkeypatch.setattr(ActorCriticPolicy, "predict_values", lambda self, obs: torch.ones(len(obs), 1))
    assert gap(*against_sb3()) == 0


def test_an_edit_of_one_weight_of_the_critic_counts_from_the_next_step():
    def edit(model):
        model.policy.mlp_extractor.value_net[2].weight.data[0, 1] += 1

    assert gap(*against_sb3(callback=once(edit, "step"))) < CLOSE


def shape_rewards(callback):
    callback.locals["rewards"] += callback.locals["values"].cpu().numpy()[:, 0] + callback.locals["new_obs"][:, 0]


def recompute(callback):
    buffer = callback.model.rollout_buffer
    buffer.rewards += buffer.observations[..., 0]
    buffer.compute_returns_and_advantage(callback.locals["values"], callback.locals["dones"])


EDITS = {
    "rewards": {"step": shape_rewards},
    "actions": {"step": lambda c: c.locals["actions"].__imul__(0.9)},
    "tensors": {"step": lambda c: (c.locals["values"].add_(1), c.locals["log_probs"].sub_(0.05))},
    "dones": {"step": lambda c: c.locals["dones"].__setitem__(0, True)},
    "draws": {"step": lambda c: (torch.rand(3), np.random.rand(), random.random(), c.model.predict(np.zeros(3)))},
    "advantages": {"end": lambda c: setattr(c.model.rollout_buffer, "advantages", -c.model.rollout_buffer.advantages)},
    "returns": {"end": lambda c: c.model.rollout_buffer.returns.__imul__(-2)},
    "observations": {"end": lambda c: c.model.rollout_buffer.observations.__imul__(0.5)},
    "recompute": {"end": recompute},
    "earlier_rewards": {"step": lambda c: c.model.rollout_buffer.rewards[: c.model.rollout_buffer.pos].__imul__(0.9)},
    "earlier_rows": {"step": lambda c: c.model.rollout_buffer.observations[: c.model.rollout_buffer.pos].__imul__(0.9)},
    "last_obs": {"step": lambda c: setattr(c.model, "_last_obs", c.model._last_obs / 2)},
    "stop": {"step": lambda c: c.num_timesteps < 70},
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", EDITS)
def test_edits_of_locals_and_of_the_buffer(name, engine):
    ours, theirs = against_sb3({"engine": engine}, case="box", callback=lambda: Hooks(**EDITS[name]))
    assert gap(ours, theirs) < CLOSE
    assert ours.num_timesteps == theirs.num_timesteps


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case", ["discrete", "box"])
def test_callbacks_see_sb3s_locals(case, engine):
    names = [
        "actions",
        "clipped_actions",
        "values",
        "log_probs",
        "obs_tensor",
        "new_obs",
        "rewards",
        "dones",
        "n_steps",
    ]
    seen = []

    def note(callback):
        shown = dict(callback.locals)
        assert shown["self"] is callback.model
        assert shown["total_timesteps"] == 32
        assert {"env", "rollout_buffer", "infos", "n_rollout_steps", "callback", "iteration"} <= shown.keys()
        seen.append([copy.deepcopy(shown[name]) for name in names])

    against_sb3({"engine": engine}, steps=32, case=case, callback=lambda: [Hooks(step=note, end=note)])
    assert len(seen) == 2 * 17
    for index, (ours, theirs) in enumerate(zip(seen[:17], seen[17:], strict=True)):
        for name, mine, other in zip(names, ours, theirs, strict=True):
            if (index, name) != (16, "rewards"):  # SB3 has added a bootstrap to these in place
                assert type(mine) is type(other), name
                torch.testing.assert_close(mine, other, atol=1e-5, rtol=1e-4, msg=name)


def test_values_stay_batched_under_sb3s_own_callbacks(tmp_path):
    model, batches = build(engine="eager"), []
    engines = model._lab_parts.trainer.engines
    values = engines.values
    engines.values = lambda observations: batches.append(len(observations)) or values(observations)
    model.learn(32, CheckpointCallback(5, tmp_path))
    assert batches[0] == 32
    assert len(batches) == 3  # the rows, the truncated episodes, the last observations


def test_sb3s_own_callbacks_and_logger(tmp_path):
    class Keep(KVWriter):
        def __init__(self):
            self.rows = []

        def write(self, key_values, key_excluded, step=0):
            self.rows.append((step, dict(key_values)))

    def several():
        return [
            callbacks.EvalCallback(Monitor(Noise()), eval_freq=20, n_eval_episodes=1, verbose=0),
            callbacks.CheckpointCallback(10, tmp_path),
            callbacks.StopTrainingOnMaxEpisodes(12),
        ]

    with pytest.warns(UserWarning, match="not of the same type"):
        ours, theirs = against_sb3(
            steps=400, wrap=VecMonitor, prepare=lambda m: m.set_logger(Logger(None, [Keep()])), callback=several
        )
    assert ours.num_timesteps == theirs.num_timesteps < 400
    assert gap(ours, theirs) < CLOSE
    for (step, mine), (same, other) in zip(*(m.logger.output_formats[0].rows for m in (ours, theirs)), strict=True):
        assert step == same
        assert mine.keys() >= other.keys()
    assert sb3.PPO.load(tmp_path / "rl_model_20_steps.zip").num_timesteps == 20


def test_the_progress_bar_and_a_function_as_callback():
    calls = []
    build().learn(32, lambda local, _: calls.append(local["n_steps"]) is None, progress_bar=True)
    assert calls == list(range(16))


class PerGroupRates:
    def _update_learning_rate(self, optimizer):
        two_groups(self) if len(optimizer.param_groups) == 1 else None
        for group, rate in zip(self.policy.optimizer.param_groups, (1e-3, 1e-2), strict=True):
            group["lr"] = rate


class OwnTrain:
    def train(self):
        for batch in self.rollout_buffer.get(10):
            self.policy.optimizer.zero_grad()
            (self.policy.predict_values(batch.observations).flatten() - batch.returns).square().mean().backward()
            self.policy.optimizer.step()


class OwnCollection:
    collect_rollouts = sb3.PPO.collect_rollouts


class SB3sTrain:
    train = sb3.PPO.train


@pytest.mark.parametrize("engine", ["eager", "cpu_graph", "rehearsal"])
@pytest.mark.parametrize("mixin", [PerGroupRates, OwnTrain, OwnCollection, SB3sTrain])
def test_subclasses(mixin, engine):
    ours = build(type("Ours", (mixin, ppo_lab.PPO), {}), engine=engine).learn(96)
    theirs = build(type("Theirs", (mixin, sb3.PPO), {})).learn(96)
    assert gap(ours, theirs) < CLOSE


class Halving(RolloutBuffer):
    def add(self, obs, action, reward, *rest):
        super().add(obs, action, reward / 2, *rest)


def test_a_custom_buffer_runs_on_sb3s_loop():
    ours, theirs = against_sb3(rollout_buffer_class=Halving)
    assert gap(ours, theirs) == 0
    assert set(ours.engines.values()) == {"eager"}
    assert gap(*against_sb3(prepare=new_buffer)) == 0


@pytest.mark.parametrize(
    "asked", [{"max_mult": 2}, {"variant": "spo"}, {"engine": "cpu_graph"}, {"micro_batch_size": 4}]
)
def test_a_custom_buffer_refuses_our_features(asked):
    with pytest.raises(ValueError, match=f"Halving.*{next(iter(asked))}"):
        build(rollout_buffer_class=Halving, **asked)


def test_a_patched_buffer_runs_on_sb3s_loop(monkeypatch):
    def negate(model):
        add = model.rollout_buffer.add
        model.rollout_buffer.add = lambda obs, action, reward, *rest: add(obs, action, -reward, *rest)

    assert gap(*against_sb3(prepare=negate)) == 0
    monkeypatch.setattr(RolloutBuffer, "compute_returns_and_advantage", lambda self, **_: self.returns.fill(1))
    assert gap(*against_sb3()) == 0


def test_learning_on_with_another_environment():
    def twice(kind, **own):
        model = build(kind, **own).learn(32)
        env = build(kind).env
        env.seed(9)
        model.set_env(env)
        return model.learn(32.0, reset_num_timesteps=False)

    assert gap(twice(ppo_lab.PPO, **EXACT), twice(sb3.PPO)) == 0


@pytest.mark.parametrize("engine", ["cpu_graph", "rehearsal"])
def test_a_copy_trains_its_own_weights(engine):
    model = build(engine=engine).learn(32)
    model.policy.action_dist.distribution = None  # as with SB3, a live autograd graph cannot be copied
    before, twin = weights(model), copy.deepcopy(model)
    twin.learn(32)
    assert torch.equal(weights(model), before)
    assert gap(model, twin) > 1e-4


@pytest.mark.parametrize("engine", ENGINES)
def test_gradients_can_be_read_after_an_update(engine):
    ours, theirs = against_sb3({"engine": engine}, steps=32)
    for mine, other in zip(ours.policy.parameters(), theirs.policy.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, other.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("field", ["values", "rewards"])
def test_other_code_than_a_callback_cannot_read_what_batching_has_left_out(field):
    class Peeking(ppo_lab.PPO):
        def _update_info_buffer(self, infos, dones=None):
            self.seen = getattr(self.rollout_buffer, field).copy()

    with pytest.raises(ppo_lab.UsageError, match=f"rollout_buffer.{field} is incomplete"):
        build(Peeking, engine="eager").learn(32)
    model = build(Peeking, **EXACT).learn(32)
    assert (model.seen[:-1] == getattr(model.rollout_buffer, field)[:-1]).all()
