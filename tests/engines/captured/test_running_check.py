"""Graphs are compared with plain torch while they train, so a difference that no audit foresees is still caught."""

import random
from contextlib import suppress
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import ppo_lab
from ppo_lab.capture.graph import Graph
from ppo_lab.capture.schedule import CheckSchedule
from ppo_lab.capture.search import Scope
from tests.helpers import GRAPHS, SMALL, Hooks, against_eager, against_sb3, build, gap, part_of, weights
from tests.layers import Gated, Layer, extractor, read_unseen
from tests.toys import Noise

ALL_EAGER = dict.fromkeys(("act", "values", "update"), "eager")
AUTO = ["cpu", pytest.param("rehearsal", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=AUTO)
def device(request):
    """Where `auto` runs. "rehearsal" is a CPU that behaves as a GPU."""
    if request.param == "rehearsal":
        request.getfixturevalue("auto_rehearses")
    return "cuda" if request.param == "cuda" else "cpu"


def auto_and_eager(device, steps=96, callback=lambda: None, **settings):
    return [build(engine=engine, device=device, **settings).learn(steps, callback()) for engine in ("auto", "eager")]


def opening_the_gate(step):
    def open_it(callback):
        if callback.num_timesteps == step:
            callback.model.policy.features_extractor.net[1].gate.fill_(0.5)

    return lambda: Hooks(start=open_it)


@pytest.mark.parametrize("rollout", [1, 4])
def test_a_graph_that_goes_wrong_later_leaves_no_mark(rollout, device, caplog):
    settings = {"policy_kwargs": extractor(Gated), "callback": opening_the_gate(32 * rollout)}
    ours, eager = auto_and_eager(device, 32 * (rollout + 2), **settings)
    assert ours.engines["act"] == ours.engines["values"] == "eager"
    assert "a replay did not agree with plain torch, in a function that runs" in caplog.text
    assert gap(ours, eager) < 1e-5


class Opening(torch.optim.Adam):
    """Opens the gate in the middle of the second update, and keeps count in three ways."""

    def __init__(self, parameters, **settings):
        super().__init__(parameters, **settings)
        self.steps, self.total, self.log, self.gates = 0, torch.zeros(()), [], []

    def step(self):
        self.steps += 1
        self.total += 1
        self.log.append(self.steps)
        if self.steps == 6:
            self.gates[0].fill_(0.5)
        super().step()


def test_a_wrong_update_is_undone_with_all_that_it_changed_and_only_its_stage_moves(device):
    models = []
    for engine in ("auto", "eager"):
        own = extractor(partial(Gated, only_in_training=True)) | {"optimizer_class": Opening}
        model = build(engine=engine, device=device, policy_kwargs=own)
        model.policy.optimizer.gates.append(model.policy.features_extractor.net[1].gate)
        models.append(model.learn(96))
    optimizer, engines = models[0].policy.optimizer, models[0].engines
    assert (optimizer.steps, optimizer.total, optimizer.log) == (12, 12, list(range(1, 13)))
    assert engines["update"] == "eager" != engines["act"]
    assert gap(*models) < 1e-5
    logged = [{k: v for k, v in each.logger.name_to_value.items() if k.startswith("train/")} for each in models]
    assert logged[0] == pytest.approx(logged[1], rel=1e-3, abs=1e-6)


class Counting(ppo_lab.Variant):
    """Its loss cannot be captured, and has a layer with a hidden gate behind it."""

    calls = 0

    def surrogate(self, batch):
        self.calls += 1
        if self.calls == 6:
            batch.policy.features_extractor.net[1].gate.fill_(0.5)
        return super().surrogate(batch)


def test_the_backward_pass_behind_a_loss_in_plain_torch_is_checked_too():
    class Scaling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gate):
            ctx.gate = gate
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * (1 + 9 * read_unseen(ctx.gate)), None

    class InBackward(Gated):
        def forward(self, x):
            return Scaling.apply(x, self.gate)

    ours, eager = against_eager("auto", variant=Counting, vf_coef=0, ent_coef=0, policy_kwargs=extractor(InBackward))
    assert (ours.engines["update"], part_of(ours).calls) == ("eager", 12)
    assert gap(ours, eager) < 1e-5


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize("stage", ["act", "update"])
def test_a_named_engine_raises_and_keeps_the_weights_from_before(stage, engine):
    model = build(engine=engine, policy_kwargs=extractor(partial(Gated, stage == "update"))).learn(32, Hooks())
    before = weights(model)
    with pytest.raises(ppo_lab.UsageError, match=f"cannot run the stage '{stage}': a replay did not agree"):
        model.learn(32, opening_the_gate(32)(), reset_num_timesteps=False)
    assert torch.equal(weights(model), before)


def test_a_stage_stays_on_eager_when_the_engines_are_chosen_again():
    model = build(policy_kwargs=extractor(Gated)).learn(64, opening_the_gate(32)())
    model.policy.mlp_extractor.policy_net[1] = nn.ReLU()
    assert model.learn(32).engines["act"] == "eager"


def test_checks_leave_no_trace(device, monkeypatch):
    def state():
        layers = extractor(lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()))
        model = build(device=device, variant="ppo_kl_penalty", batch_size=12, policy_kwargs=layers).learn(96)
        grads = [parameter.grad.tolist() for parameter in model.policy.parameters()]
        draws = random.random(), np.random.random(), torch.rand((), device=device).item()
        return weights(model).tolist(), grads, draws, model.engines

    checks, check = [], Graph.check
    monkeypatch.setattr(Graph, "check", lambda graph: checks.append(graph) or check(graph))
    checked = state()
    monkeypatch.setattr(Graph, "check", lambda graph: None)
    assert checked == state()
    assert len(checks) > 10
    assert "eager" not in checked[-1].values()


@pytest.mark.parametrize(
    ("scope", "rounds"),
    [
        (Scope([object], ["forward"]), [1, 2, 4, 16, 64, 128, 192, 256]),
        (Scope([object]), [1, 8, 64, 128, 192, 256]),
    ],
)
def test_the_gaps_between_checks_grow_up_to_a_limit(scope, rounds):
    schedule, checked = CheckSchedule(scope), []
    for number in range(300):
        for use in range(1, 11):
            if schedule.count_use():
                checked.append((number, use))
                schedule.note_check()
        schedule.next_round(longest_gap=64)
    assert checked == [(0, 2), (0, 4), (0, 8), *((number, 1) for number in rounds)]


def test_sb3s_checks_of_a_distributions_arguments_still_raise():
    class Outside(ppo_lab.Variant):
        def extra_loss(self, batch):
            return torch.distributions.Bernoulli(logits=batch.values).log_prob(batch.returns)

    with pytest.raises(ValueError, match="within the support"):
        build(variant=Outside).learn(32)


# Errors inside a replay


def with_handler(self, x):
    """The matrix has no factor for a few of the observations."""
    try:
        return x * torch.linalg.cholesky(x.max()[None, None] * -1 + self.table[:1])
    except torch.linalg.LinAlgError:
        return -x


def index_with_handler(self, x):
    with suppress(IndexError):
        return x * self.table[(x.max() * 8).long()[None]]
    return -x


@pytest.mark.parametrize("fn", [with_handler, index_with_handler])
@pytest.mark.parametrize("only_in_training", [False, True])
def test_an_error_in_a_replay_reaches_the_users_handler(fn, only_in_training, caplog):
    def layer(self, x):
        return fn(self, x * self.scale) if self.training or not only_in_training else x

    def prepare(model):
        model.policy.features_extractor.net[1].register_buffer("scale", torch.tensor(0.1))

    def scale_up(hooks):
        if hooks.num_timesteps == 96:  # this rollout has no check
            hooks.model.policy.features_extractor.net[1].scale.fill_(1.1)

    layers = extractor(partial(Layer, layer))
    ours, theirs = against_sb3(
        steps=160, policy_kwargs=layers, prepare=prepare, callback=partial(Hooks, start=scale_up)
    )
    assert gap(ours, theirs) < 1e-5
    assert ours.engines["update" if only_in_training else "act"] == "eager"
    assert "a replay failed where plain torch does not" in caplog.text


def test_a_failed_step_of_a_tensor_environment_is_undone_and_repeated(caplog):
    class Fragile(ppo_lab.envs.TensorEnv):
        observation_space, action_space, max_episode_steps = spaces.Box(0, 99, (1,)), spaces.Discrete(2), 50

        def initial_state(self, n, generator):
            return torch.zeros(n, 1)

        def observe(self, state):
            try:
                return state + 0 * torch.linalg.cholesky(10.5 - state[:1])
            except torch.linalg.LinAlgError:
                return state

        def transition(self, state, action, generator):
            return state + 1, torch.rand(len(state), generator=generator), action > 5

    def trained(engine):
        env = ppo_lab.make_env(Fragile, 2, backend="tensor")
        return ppo_lab.PPO("MlpPolicy", env, engine=engine, device="cpu", **SMALL).learn(32)

    ours, eager = trained("auto"), trained("eager")
    assert "act: a replay failed" in caplog.text
    assert ours.rollout_buffer.observations[:, 0, 0].tolist() == list(range(16))
    assert gap(ours, eager) < 1e-5


# Reads that reach no operator, and shapes that depend on values

UNSEEN = {
    "a tensor of rows": lambda x: torch.tensor([list(row) for row in x.detach()]) + 0 * x,
    "as_tensor": lambda x: x * torch.as_tensor([x.detach().max(), x.detach().min()]).sum(),
    "new_tensor": lambda x: x * x.new_tensor((x.detach().max(),)),
    "an index list": lambda x: x * x[:, [x[0].argmax(), x[0].argmin()]].sum(1, keepdim=True),
    "tensor_split": lambda x: x * x.tensor_split(x[0].argmax()[None] % 7 + 1, dim=1)[0].mean(1, keepdim=True),
    "a size": lambda x: x * nn.functional.one_hot(x.argmax(1) % 2, x[0].argmax() + 2).float().mean(),
    "apply_": lambda x: x * x.detach().clone().apply_(abs),
    "nested": lambda x: x * torch.nested.as_nested_tensor(x.detach()).to_padded_tensor(0.0),
    "nested rows": lambda x: x * torch.nested.as_nested_tensor(list(x.detach())).to_padded_tensor(0.0),
    "packed": lambda x: (
        x * nn.utils.rnn.pack_padded_sequence(x.T, (x > 0).sum(1) // 2 + 1, enforce_sorted=False).data.mean()
    ),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("fn", UNSEEN.values(), ids=UNSEEN)
def test_a_hidden_read_is_refused_before_it_can_do_harm(fn, caplog):
    ours, theirs = against_sb3(steps=32, policy_kwargs=extractor(partial(Layer, lambda self, x: fn(x))))
    assert ours.engines == ALL_EAGER
    assert "replay" not in caplog.text
    assert gap(ours, theirs) < 1e-6


def test_a_loss_may_make_a_tensor_of_tensors():
    class Weighted(ppo_lab.Variant):
        def surrogate(self, batch):
            return super().surrogate(batch) * torch.tensor([batch.returns.mean(), batch.returns.max()]).sum()

    ours, eager = against_eager("auto", variant=Weighted)
    assert ours.engines["update"] == "cpu_kernels"
    assert gap(ours, eager) < 1e-5


class Tokens(BaseFeaturesExtractor):
    """Few observations have padding, which is where torch's quick path differs."""

    def __init__(self, space, nests):
        super().__init__(space, 4)
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.embed, self.encoder = nn.Linear(1, 4), nn.TransformerEncoder(layer, 1, enable_nested_tensor=nests)

    def forward(self, observations):
        padding = (observations[:, :1] > 0.8) & (torch.arange(3, device=observations.device) == 2)
        return self.encoder(self.embed(observations[..., None]), src_key_padding_mask=padding).mean(1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("nests", [True, False])
def test_a_transformer_with_padding_trains_as_in_sb3(nests):
    own = {"features_extractor_class": Tokens, "features_extractor_kwargs": {"nests": nests}}
    ours, theirs = against_sb3(policy_kwargs=own, steps=64, learning_rate=1e-4)
    assert ours.engines["act"] == ("eager" if nests else "cpu_graph")
    assert gap(ours, theirs) < 1e-5


# Ill-conditioned numbers


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize(
    "settings",
    [
        {"clip_range": 0.0, "clip_range_vf": 1e-12},
        {"case": "box", "policy_kwargs": {"log_std_init": -12}},
        {"learning_rate": 0.3, "policy_kwargs": {"activation_fn": nn.ReLU}},
        {
            "wrap": lambda env: sb3.common.vec_env.DummyVecEnv(
                [lambda: gym.wrappers.TransformReward(Noise(), lambda _: 0)]
            )
        },
    ],
    ids=["no room to clip", "a tiny deviation", "a huge rate", "no reward"],
)
def test_ill_conditioned_numbers_do_not_set_the_check_off(settings, engine, monkeypatch):
    monkeypatch.setattr(CheckSchedule, "note_check", lambda *_, **__: None)  # so every use is checked
    assert set(build(engine=engine, **settings).learn(96).engines.values()) == {engine}
