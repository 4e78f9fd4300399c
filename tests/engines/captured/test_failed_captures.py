"""Programs that strain a CUDA capture, and what happens when one fails."""

import inspect
import itertools
from dataclasses import replace

import pytest
import torch

import ppo_lab
from ppo_lab.capture.cuda import Cuda
from ppo_lab.capture.rehearsal import Rehearsal
from ppo_lab.construction import bytes_needed
from ppo_lab.envs import TensorVecEnv
from tests import variants
from tests.envs.tensor.toys import Walk
from tests.helpers import GRAPHS, SMALL, against_eager, build, device_of, gap


def sync():
    torch.ones(1, device="cuda").item()


def sync_in_backward():
    with torch.enable_grad():
        torch.ones(2, 2, device="cuda", requires_grad=True).prod(1).sum().backward()


def unjoined_stream():
    other = torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        torch.ones(1, device="cuda")


def python_error():
    raise KeyError("only while capturing")


def no_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has much more to say.")


def spoil_capture(monkeypatch, backend, spoil, number):
    """Make the capture with this number, from 0, call `spoil` after the function that it captures."""
    count, capture = iter(range(1000)), backend.capture

    def spoiled(self, whole, pool):
        return capture(self, replace(whole, fn=lambda: (whole.fn(), spoil())) if next(count) == number else whole, pool)

    monkeypatch.setattr(backend, "capture", spoiled)


# This model captures in this order: act, values for two sizes, advantages, gradient, apply.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spoil", "number"),
    [*((sync, number) for number in range(6)), (sync_in_backward, 4), (unjoined_stream, 0), (python_error, 4)],
)
def test_training_goes_on_after_a_failed_capture(spoil, number, monkeypatch, caplog):
    spoil_capture(monkeypatch, Cuda, spoil, number)
    ours, eager = (
        build(case="box", engine=engine, device="cuda", variant=variants.Auxiliary).learn(96)
        for engine in ("auto", "eager")
    )
    assert "eager" in ours.engines.values()
    assert "the capture failed" in caplog.text
    assert gap(ours, eager) < 1e-4
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.cuda.empty_cache()
    assert gap(*against_eager("cuda_graph")) < 1e-4


@pytest.mark.gpu
def test_a_failed_capture_frees_the_generator_of_tensor_environments(monkeypatch):
    spoil_capture(monkeypatch, Cuda, sync, 0)
    ours, eager = (
        ppo_lab.PPO("MultiInputPolicy", TensorVecEnv(Walk(), 4), engine=engine, device="cuda", **SMALL).learn(128)
        for engine in ("auto", "eager")
    )
    assert ours.engines["act"] == "eager"
    assert gap(ours, eager) < 1e-4


@pytest.mark.gpu
def test_cuda_works_after_ctrl_c_in_a_broken_capture(monkeypatch):
    def interrupt():
        with pytest.raises(RuntimeError, match="capturing"):
            sync()
        raise KeyboardInterrupt

    spoil_capture(monkeypatch, Cuda, interrupt, 0)
    model = build(engine="cuda_graph")
    with pytest.raises(KeyboardInterrupt):
        model.learn(32)
    assert model.learn(32).num_timesteps == 32


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [(python_error, "the capture failed: KeyError"), (no_memory, "ran out of memory (CUDA out of memory. Tried to")],
)
def test_any_error_in_a_capture_is_named_and_training_goes_on(spoil, reason, auto_rehearses, monkeypatch, caplog):
    spoil_capture(monkeypatch, Rehearsal, spoil, 4)
    ours, eager = against_eager("auto", variant=variants.Auxiliary)
    assert ours.engines["update"] == "eager"
    assert reason in caplog.text
    assert gap(ours, eager) < 1e-5


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize("call", [1, 2, 3])
def test_running_out_of_memory_in_a_trial_is_named(call, engine):
    calls = itertools.count(1)

    class Hungry(Walk):
        def transition(self, *args):
            return no_memory() if next(calls) > call else super().transition(*args)

    env = TensorVecEnv(Hungry(), 4, device=device_of(engine))
    with pytest.raises(ValueError, match="ran out of memory"):
        ppo_lab.PPO("MultiInputPolicy", env, engine=engine, **SMALL).learn(64)


@pytest.mark.parametrize("engine", GRAPHS)
def test_gsde_is_captured_with_its_noise_alive(engine):
    settings = SMALL | {"use_sde": True, "sde_sample_freq": 4, "device": device_of(engine)}
    ours, eager = (ppo_lab.PPO("MlpPolicy", "Pendulum-v1", engine=name, **settings) for name in (engine, "eager"))
    for model in (ours, eager):
        model.set_random_seed(0)
        model.learn(48)
    assert gap(ours, eager) < 1e-4


@pytest.mark.filterwarnings("error:The AccumulateGrad")
@pytest.mark.parametrize("engine", GRAPHS)
def test_a_loss_from_behaviour_cloning_may_stay_in_scope(engine):
    models, losses = [], []
    for name in (engine, "eager"):
        model = build(engine=name, device=device_of(engine), variant=variants.Auxiliary)
        observations = torch.ones(4, 3, device=model.device)
        values, log_probs, _ = model.policy.evaluate_actions(observations, observations[:, 0].long())
        losses.append(model._lab_parts.trainer.variant.parts[0].heads[0](values.expand(4, 2)).sum() - log_probs.mean())
        losses[-1].backward()
        model.policy.optimizer.step()
        models.append(model.learn(64))
    assert gap(*models) < 1e-4


class Product(ppo_lab.Variant):
    def extra_loss(self, batch):
        return batch.distribution.probs.prod(-1)


@pytest.mark.gpu
def test_a_sync_in_a_backward_formula_is_found_before_capturing(captures, caplog):
    line = f"the backward pass of {__file__}:{inspect.getsourcelines(Product)[1] + 2}"
    ours, eager = (build(engine=name, device="cuda", variant=Product).learn(64) for name in ("auto", "eager"))
    assert ours.engines == {"act": "cuda_graph", "values": "cuda_graph", "update": "eager"}
    assert "update" not in captures
    assert line in caplog.text
    assert gap(ours, eager) < 1e-4
    with pytest.raises(ValueError, match="a host sync in the backward pass"):
        build(engine="cuda_graph", variant=Product)


def test_the_rehearsal_replays_that_formula_without_its_sync():
    assert gap(*against_eager("rehearsal", variant=Product)) < 1e-5


@pytest.mark.gpu
def test_many_replicas_stay_within_the_memory_estimate(monkeypatch):
    monkeypatch.setattr(Cuda, "free_bytes", lambda self: 2**30)  # with more to spare, the graphs would use it
    n_envs, n_steps = 20_000, 64
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    env = ppo_lab.make_env("CartPole-v1", n_envs, backend="tensor")
    model = ppo_lab.PPO("MlpPolicy", env, n_steps=n_steps, batch_size=n_envs, n_epochs=1, device="cuda")
    held = torch.cuda.memory_allocated() - before
    # The rollout's storage is 54 bytes a sample, so one copy of it would show.
    assert torch.cuda.max_memory_allocated() - before - held < 20 * n_envs * n_steps
    model.learn(1)
    estimate = bytes_needed(n_steps, n_envs, env.observation_space, env.action_space, model.device)
    assert torch.cuda.max_memory_allocated() - before < estimate
