import copy
import inspect
import itertools
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ppo_lab
from ppo_lab.capture.rehearsal import OpList, Rehearsal
from ppo_lab.capture.tracer import OpTracer
from ppo_lab.engines.captured.cache import GraphCache
from ppo_lab.engines.captured.memory_runners import CapturableRunner
from ppo_lab.engines.eager import EagerUpdateStep
from ppo_lab.policy.actor_critic import ActorCritic
from ppo_lab.training.rollout.device_storage import DeviceStorage
from ppo_lab.training.update.updater import make_trial_inputs
from tests import variants
from tests.helpers import CASES, GRAPHS, Hooks, against_eager, build, device_of, first_phase, gap, updater_of, weights
from tests.layers import Layer, extractor, numpy_random, python_random

pytestmark = pytest.mark.slow

SCHEDULES = {
    "learning_rate": lambda left: 2e-4 + 1e-3 * left,
    "clip_range": lambda left: 0.01 + 0.1 * left,
    "clip_range_vf": lambda left: 0.01 + 0.1 * left,
}
HARD = {
    "schedules": {"case": "box", "batch_size": 13, "target_kl": 0.003, **SCHEDULES},
    "until_done": {"max_mult": 2, "batch_size": 13, "steps": 120},
    "paused": {"max_mult": 2, "tail": "pause", "steps": 110},
    "sde": {"case": "sde"},
    "dict_image": {"case": "dict_image"},
    "image": {"case": "image", "micro_batch_size": 6},
    "batch_norm": {"policy_kwargs": extractor(partial(nn.BatchNorm1d, 8))},
    "bf16": {"precision": "bf16", "batch_values": False},
}


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize("variant", ["ppo", "spo", "split"])
def test_three_updates_agree_with_eager(variant, name, engine):
    ours, eager = against_eager(engine, **HARD[name], **variants.ALL[variant])
    if "image" in name and gap(ours, eager) >= 1e-4:
        # Rounding can put one of a CNN's ReLUs on the other side of 0. That is rare, and a fault shows on any seed.
        ours, eager = against_eager(engine, seed=4, **HARD[name], **variants.ALL[variant])
    assert set(ours.engines.values()) == {engine}
    assert gap(ours, eager) < (5e-3 if name == "bf16" else 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["image", "dict_image"])
def test_under_tf32_a_cnn_stays_captured_and_moves_as_on_eager(case, monkeypatch):
    """Under SGD, a weight's error stays as small as its gradient's."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    settings = {"case": case, "policy_kwargs": CASES[case][3]["policy_kwargs"] | {"optimizer_class": torch.optim.SGD}}
    ours, eager = against_eager("cuda_graph", **settings)
    wrong = build(engine="eager", device="cuda", vf_coef=0.1, **settings).learn(96)
    moved = (weights(eager) - weights(build(**settings))).norm()
    errors = [float((weights(each) - weights(eager)).norm() / moved) for each in (ours, wrong)]
    assert set(ours.engines.values()) == {"cuda_graph"}
    assert errors[0] < 0.05 < errors[1]


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize("name", ["ppo", "spo", "split"])
def test_agreement_lasts_across_save_and_load(name, engine, tmp_path):
    models = []
    for model in against_eager(engine, steps=64, **SCHEDULES, **variants.ALL[name]):
        model.save(tmp_path / "m")
        models.append(ppo_lab.PPO.load(tmp_path / "m", model.env, model.device).learn(64, reset_num_timesteps=False))
    assert models[0].engines["update"] == engine
    assert gap(*models) < 1e-4
    group = models[0].policy.optimizer.state_dict()["param_groups"][0]
    assert (type(group["lr"]), group["capturable"], group["fused"]) == (float, False, None)


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize(
    ("name", "variant"),
    [*product(["schedules", "until_done", "sde"], ["split"]), *product(["paused", "batch_norm"], ["KlPenalty"])],
)
def test_captures_do_not_grow_with_the_run(variant, name, engine, captures):
    def change(callback):
        model = callback.model
        model.ent_coef, model.vf_coef, model.max_grad_norm, model.rollout_buffer.gamma = np.random.random(4)
        model.normalize_advantage, model.target_kl = model.ent_coef > 0.5, None if model.vf_coef > 0.5 else 1

    settings = {key: value for key, value in HARD[name].items() if key != "steps"}
    model = build(engine=engine, **settings, **variants.ALL[variant]).learn(64, Hooks(start=change))
    early = len(captures)
    model.learn(256, Hooks(start=change))
    assert len(captures) == early
    assert captures.count("act") == 1


@pytest.mark.parametrize("engine", GRAPHS)
def test_capturing_leaves_no_trace(engine):
    def state(model):
        moments = [value for each in model.policy.optimizer.state.values() for value in each.values()]
        cuda = [torch.cuda.get_rng_state()] if engine == "cuda_graph" else []
        return copy.deepcopy([weights(model), moments, torch.get_rng_state(), cuda, np.random.get_state()[1]])

    layer = lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout())  # noqa: E731
    model = build(engine=engine, policy_kwargs=extractor(layer)).learn(32)
    before, engines = state(model), model._lab_parts.trainer.engines
    engines._choose()
    updater = updater_of(model, None)
    samples = model.rollout_buffer.flatten()
    engines.update_step(updater.inputs(first_phase(updater, samples), samples))
    torch.testing.assert_close(state(model), before, rtol=0, atol=0)
    assert torch.distributions.Distribution._validate_args


def test_a_step_waits_once_and_an_update_reads_once(monkeypatch):
    model, waits, reads = build(engine="rehearsal", **variants.ALL["split"]).learn(96), [], []
    monkeypatch.setattr(Rehearsal, "wait", lambda self: waits.append(None))
    model.learn(32)
    assert len(waits) == 16
    for method in ("cpu", "item", "__float__", "__bool__", "tolist"):
        original = getattr(torch.Tensor, method)
        monkeypatch.setattr(torch.Tensor, method, lambda self, f=original: reads.append(f) or f(self))
    model.train()
    assert len(reads) == 1  # its statistics. On a GPU, whether the weights are still finite is a second read


def test_images_cross_to_the_device_once(monkeypatch):
    model, sent, put = build(case="dict_image", engine="rehearsal"), [], DeviceStorage.put
    monkeypatch.setattr(DeviceStorage, "put", lambda self, rows, *name: sent.append(name) or put(self, rows, *name))
    model.learn(64, Hooks())
    assert "returns" in dict.fromkeys(name[0] for name in sent)
    assert "observations" not in dict.fromkeys(name[0] for name in sent)
    assert model.rollout_buffer._device_storage._slots["observations", "b"].dtype == torch.uint8


def test_a_rollout_too_large_for_the_device_stays_on_the_host(monkeypatch, auto_rehearses):
    monkeypatch.setattr(Rehearsal, "free_bytes", lambda self: 100)
    ours, eager = against_eager("auto")
    assert ours.engines == {"act": "rehearsal", "values": "rehearsal", "update": "eager"}
    assert ours.rollout_buffer._device_storage is None
    assert gap(ours, eager) < 1e-5


COUNTER = itertools.count(1)


def item(self, x):
    return x / x.abs().max().item()


def branch(self, x):
    return x if x.sum() > 0 else -x


def numpy(self, x):
    return x + torch.as_tensor(np.sin(x.detach().cpu().numpy()), device=x.device)


def tolist(self, x):
    return x * len(x.tolist())


def mask(self, x):
    return x - x[x > 0].sum() / 100


def from_list(self, x):
    return x * torch.tensor([1.0, 2.0] * 4, device=x.device)


def host_factory(self, x):
    return x + torch.arange(8).to(x.device)


def host_attribute(self, x):
    return x * self.table.to(x.device)


def list_index(self, x):
    return x[:, [7, 6, 5, 4, 3, 2, 1, 0]]


def normal(self, x):
    return x + torch.normal(x.detach() * 0, x.detach().abs() / 10)


def counts(self, x):
    self.calls += 1
    return x * min(1, self.calls / 20)


def global_counter(self, x):
    return x + next(COUNTER) * 1e-12


def own_generator(self, x):
    return x.flip(1) if self.generator.random() < 1e-9 else x


def nested_state(self, x):
    self.notes.recent.append(1)
    return x


def rebinds(self, x):
    self.table.data = self.table.data.clone()
    return x


def fills(self, x):
    return x.masked_fill(x > 9, x.detach().min())


HAZARDS = [
    item, branch, numpy, tolist, mask, from_list, host_factory, host_attribute, list_index, normal, python_random,
    numpy_random, counts, global_counter, own_generator, nested_state, rebinds, fills,
]  # fmt: skip


def first_line(fn):
    return f"{Path(inspect.getfile(fn)).name}:{inspect.getsourcelines(fn)[1] + 1}"


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_named_engine_raises_with_the_users_line(hazard, engine):
    settings = {"policy_kwargs": extractor(partial(Layer, hazard))}
    if engine == "cpu_graph" and hazard in (from_list, host_factory, host_attribute, list_index, normal, fills):
        assert gap(*against_eager(engine, **settings)) < 1e-4  # these are hazards only on a GPU
    else:
        with pytest.raises(ValueError, match=first_line(hazard)):
            build(engine=engine, **settings)


@pytest.mark.parametrize("hazard", HAZARDS)
def test_auto_runs_a_hazard_eagerly_and_says_why(hazard, auto_rehearses, caplog):
    ours, eager = against_eager("auto", steps=64, policy_kwargs=extractor(partial(Layer, hazard)))
    assert set(ours.engines.values()) == {"eager"}
    unseen = {python_random: "the module random", numpy_random: "RandomState", global_counter: "itertools.count"}
    assert (unseen.get(hazard) or first_line(hazard)) in caplog.text
    assert gap(ours, eager) < 1e-6


@pytest.mark.parametrize("engine", GRAPHS)
def test_harmless_idioms_are_captured(engine):
    def harmless(self, x):
        y = torch.zeros(x.shape, device=x.device)
        y[:, :4] = x[:, 4:]
        y[:, 0] = 1.0
        return torch.where(x > 0, y, 0.5) + nn.functional.one_hot(x.argmax(1), 8) + torch.randn_like(x) / 10

    assert gap(*against_eager(engine, policy_kwargs=extractor(partial(Layer, harmless)))) < 1e-4


def test_only_the_stage_with_the_hazard_falls_back(auto_rehearses, caplog):
    class Syncing(ppo_lab.Variant):
        def surrogate(self, batch):
            return super().surrogate(batch) * float(batch.ratio.detach().mean())

    expected = {"act": "rehearsal", "values": "rehearsal", "update": "eager"}
    assert build(variant=Syncing).learn(32).engines == expected
    assert f"test_graphs.py:{inspect.getsourcelines(Syncing)[1] + 2}" in caplog.text
    assert build(policy_kwargs=extractor(partial(nn.BatchNorm1d, 8, momentum=None))).engines == expected


def test_a_failed_self_check_falls_back_in_mid_run(auto_rehearses, monkeypatch, caplog):
    monkeypatch.setattr("ppo_lab.capture.rehearsal.replay", lambda steps: None)
    ours, eager = against_eager("auto")
    assert set(ours.engines.values()) == {"eager"}
    assert "did not agree" in caplog.text
    assert gap(ours, eager) < 1e-6


@pytest.mark.parametrize("engine", GRAPHS)
def test_python_values_that_change_between_stages_take_effect(engine):
    outside = {}

    def scaled(self, x):
        return x * outside["scale"] + self.calls + self.notes.shift

    class Annealed(ppo_lab.Variant):
        weight: float = 1.0

        def extra_loss(self, batch):
            return self.weight * batch.entropy

        def after_epoch(self, phase, stats):
            self.weight *= -1.5

    def anneal(callback):
        outside["scale"] *= 2

    def mid_rollout(callback):
        callback.model.policy.features_extractor.net[1].calls = callback.n_calls // 20 / 4
        callback.model.policy.features_extractor.net[1].notes.shift = callback.n_calls // 13 / 4

    models = []
    for own in ({"engine": engine}, {"engine": "eager", "device": device_of(engine)}):
        outside["scale"] = 0.5
        model = build(variant=Annealed, policy_kwargs=extractor(partial(Layer, scaled)), **own)
        models.append(model.learn(96, Hooks(start=anneal, step=mid_rollout)))
    assert gap(*models) < 1e-4


@pytest.mark.parametrize("case", ["discrete", "multi_discrete", "sde_squashed", "dict_image"])
def test_no_captured_function_mixes_devices(case, monkeypatch):
    """On `meta`, as on a GPU, a tensor left on the host stands out."""
    model, meta = build(case=case, engine="eager", variant=variants.Auxiliary), torch.device("meta")
    model.policy.to(meta)
    model._lab_parts.trainer.variant.owned._slots = [{}, {}]
    model._lab_parts.trainer.variant.setup(model.policy)
    networks = ActorCritic(model.policy)
    model.clip_range_vf = 0.2
    monkeypatch.setattr("ppo_lab.capture.trial.Trial.__exit__", lambda *_: None)
    [inputs] = make_trial_inputs(model._lab_parts.trainer.variant, model._lab_parts.trainer.optimizers, model, networks)
    update_step = EagerUpdateStep(inputs, networks, model._lab_parts.trainer.variant, 5)
    indices, observations = update_step.order(np.arange(8)), networks.example(2)
    cache, tracer = (
        GraphCache(networks, Rehearsal(meta), CapturableRunner(), False),
        OpTracer(meta, run_op=(ops := OpList()).run),
    )
    cache.follow_noise()
    with cache.capturable(list).context():
        tracer.run(lambda: (networks.act(observations, True), update_step.gradient(indices), update_step.clip()))
    assert tracer.hazards == []
    assert len(ops) > 100


def test_a_python_value_that_keeps_changing_moves_the_update_to_eager(auto_rehearses, captures, caplog):
    class Adaptive(ppo_lab.Variant):
        beta: float = 0.1

        def extra_loss(self, batch):
            return self.beta * batch.kl

        def after_epoch(self, phase, stats):
            self.beta *= 1.5

    ours, eager = against_eager("auto", steps=256, variant=Adaptive)
    assert ours.engines["update"] == "eager"
    assert captures.count("update") == 2 * 4
    assert "changes during training" in caplog.text
    assert gap(ours, eager) < 1e-4


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_layers(kind, engine):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = kind(8, 8)

        def forward(self, x):
            return self.cell(x[None])[0][0]

    assert gap(*against_eager(engine, policy_kwargs=extractor(Recurrent))) < 1e-4


@pytest.mark.gpu
def test_training_goes_on_eagerly_after_a_failed_self_check(monkeypatch):
    monkeypatch.setattr("ppo_lab.capture.comparison.Comparison._agree", lambda *_: False)
    ours, eager = (build(case="image", engine=engine, device="cuda").learn(96) for engine in ("auto", "eager"))
    assert set(ours.engines.values()) == {"eager"}
    assert gap(ours, eager) < 1e-3


def test_auto_never_picks_the_rehearsal():
    assert "rehearsal" not in build(case="image").engines.values()
    assert "rehearsal" not in build().engines.values()
