"""Sharing a tensor with another process moves its storage, and frees the old block."""

import threading
import time

import pytest
import stable_baselines3 as sb3
import torch
import torch.multiprocessing
from torch import nn

import ppo_lab
from ppo_lab.engines.captured.update_step import CapturedUpdateStep
from ppo_lab.fields import FlatRollout
from tests.helpers import GRAPHS, SMALL, Hooks, against_sb3, build, gap, weights

CPU_ENGINES = ["eager", "cpu_graph", "rehearsal"]
TENSORS = {
    "weights": lambda model: list(model.policy.state_dict().values()),
    "moments": lambda model: [each for state in model.policy.optimizer.state.values() for each in state.values()],
    "gradients": lambda model: [each.grad for each in model.policy.parameters() if each.grad is not None],
}


def move(tensors, kept):
    """As a queue's thread does. The freed blocks are then taken again, and filled with NaN."""
    for tensor in tensors:
        tensor.share_memory_()
        kept.append(torch.full_like(tensor, torch.nan))


def during(owner, name, calls, action, monkeypatch):
    """Run `action` just before some calls of a method, where no callback's check follows."""
    real, count = getattr(owner, name), iter(range(10**6))

    def patched(*args, **kwargs):
        if next(count) in calls:
            action()
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, patched)


@pytest.mark.slow
@pytest.mark.parametrize("engine", CPU_ENGINES)
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.RMSprop])
@pytest.mark.parametrize("which", TENSORS)
def test_tensors_that_move_between_two_epochs_train_on(which, optimizer, engine, monkeypatch):
    settings = {"case": "box", "policy_kwargs": {"optimizer_class": optimizer, "optimizer_kwargs": {"eps": 1e-5}}}
    expected, kept = build(sb3.PPO, **settings).learn(96), []
    model = build(engine=engine, **settings)
    during(FlatRollout, "shuffled", [1], lambda: move(TENSORS[which](model), kept), monkeypatch)
    assert gap(model.learn(96), expected) < 1e-4
    assert kept
    for ours, theirs in zip(TENSORS["moments"](model), TENSORS["moments"](expected), strict=True):
        assert torch.allclose(ours, theirs, atol=1e-4)


def test_after_epoch_sees_every_step_of_weights_that_moved_during_the_epoch(monkeypatch):
    seen, kept = [], []

    class Looking(ppo_lab.Variant):
        def after_epoch(self, phase, stats):
            seen.append(weights(model))

    model = build(engine="eager", variant=Looking)
    model.learn(32)
    epochs, model = len(seen), build(engine="cpu_graph", variant=Looking)
    during(CapturedUpdateStep, "take_steps", [1], lambda: move(TENSORS["weights"](model), kept), monkeypatch)
    model.learn(32)
    assert kept
    assert torch.allclose(torch.stack(seen[:epochs]), torch.stack(seen[epochs:]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", CPU_ENGINES)
@pytest.mark.parametrize("listening", [False, True])
def test_weights_that_move_in_mid_rollout_still_act(listening, engine, monkeypatch):
    expected, kept = build(sb3.PPO, case="box").learn(96), []
    model = build(engine=engine, case="box")
    during(model.env.envs[0], "step", [5], lambda: move(TENSORS["weights"](model), kept), monkeypatch)
    assert gap(model.learn(96, Hooks() if listening else None), expected) < 1e-5


def test_a_tensor_rollout_that_moves_is_still_trained_on(monkeypatch):
    def made():
        return ppo_lab.PPO("MlpPolicy", ppo_lab.make_env("CartPole-v1", 2, backend="tensor"), device="cpu", **SMALL)

    expected, model, kept = made().learn(64), made(), []
    fields = ("observations", "actions", "advantages", "returns")
    moving = lambda: move([getattr(model.rollout_buffer, name) for name in fields], kept)  # noqa: E731
    during(FlatRollout, "shuffled", [1], moving, monkeypatch)
    assert gap(model.learn(64), expected) == 0


def test_no_step_is_lost_while_another_thread_is_moving_a_weight(monkeypatch):
    """The thread has copied the storage, and puts the copy in its place only after the update has gone on."""
    expected, model, copied = build(sb3.PPO).learn(32), build(engine="cpu_graph"), threading.Event()
    weight = model.policy.action_net.weight

    @torch.storage._share_memory_lock_protected
    def slow_move(storage):
        stale = weight.detach().clone()
        copied.set()
        time.sleep(0.2)
        weight.data.copy_(stale)

    thread = threading.Thread(target=slow_move, args=(weight.untyped_storage(),))
    during(FlatRollout, "shuffled", [0], lambda: thread.start() or copied.wait(), monkeypatch)
    model.learn(32)
    thread.join()
    assert gap(model, expected) < 1e-5


def test_a_callback_may_put_the_weights_on_a_queue():
    queue = torch.multiprocessing.get_context("spawn").Queue()
    expected = build(sb3.PPO).learn(96)
    model = build(engine="cpu_graph").learn(96, Hooks(end=lambda hooks: queue.put(hooks.model.policy.state_dict())))
    sent = [queue.get(timeout=30) for _ in range(3)]
    assert gap(model, expected) < 1e-5
    assert sent[-1]["action_net.weight"].equal(model.policy.action_net.weight)  # shared, as torch shares it


def test_weights_that_are_views_of_a_vector_stay_so():
    vectors = []

    def flatten(model):
        vectors.append(nn.utils.parameters_to_vector(model.policy.parameters()).detach())
        nn.utils.vector_to_parameters(vectors[-1], model.policy.parameters())
        model.vector = vectors[-1]

    def shrink():
        return Hooks(step=lambda hooks: hooks.model.vector.mul_(0.99) is not None)

    ours, theirs = against_sb3({"engine": "cpu_graph", "batch_values": False}, prepare=flatten, callback=shrink)
    assert gap(ours, theirs) < 1e-5
    assert torch.allclose(*vectors, atol=1e-5)


@pytest.mark.parametrize("move_them", [lambda policy: None, lambda policy: policy.share_memory()])
def test_two_parameters_on_one_storage_take_both_steps(move_them):
    def tie(model):
        networks = model.policy.mlp_extractor
        networks.value_net[0].weight.data = networks.policy_net[0].weight.data
        move_them(model.policy)

    assert gap(*against_sb3(prepare=tie)) < 1e-5


@pytest.mark.parametrize("engine", ["auto", *GRAPHS])
def test_a_weight_that_is_transposed_where_it_lies_is_followed(engine):
    def transpose(hooks):
        if hooks.n_calls == 20:
            weight = hooks.model.policy.mlp_extractor.policy_net[2].weight
            weight.data = weight.data.t()

    assert gap(*against_sb3({"engine": engine}, callback=lambda: Hooks(transpose))) < 1e-5
