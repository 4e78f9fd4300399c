import pytest
import torch

import ppo_lab
from ppo_lab.engines.device import device_for_engine, prefers_cpu
from tests.helpers import build


def test_a_named_engine_picks_its_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    picked = {
        name: device_for_engine(name, "auto") for name in ("auto", "eager", "cuda_graph", "cpu_kernels", "rehearsal")
    }
    assert [getattr(device, "type", None) for device in picked.values()] == [None, "cuda", "cuda", "cpu", "cpu"]
    with pytest.raises(ValueError, match="runs on cpu"):
        device_for_engine("cpu_kernels", "cuda")


def test_graphs_need_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="needs a CUDA device"):
        build(engine="cuda_graph")


def test_only_a_small_mlp_with_small_minibatches_prefers_the_cpu():
    assert prefers_cpu(build().policy, 64, "fp32")
    assert not prefers_cpu(build().policy, 4096, "fp32")
    assert not prefers_cpu(build(policy_kwargs={"net_arch": [512, 512]}).policy, 64, "fp32")
    assert not prefers_cpu(build(case="image").policy, 2, "fp32")


def test_a_small_mlp_stays_on_the_cpu_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)  # or a CUDA build would start
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    model = ppo_lab.PPO("MlpPolicy", "CartPole-v1", n_steps=64, verbose=1).learn(64)
    assert model.device.type == "cpu"
    assert "gains little from the GPU" in capsys.readouterr().out


@pytest.mark.gpu
def test_a_cnn_takes_the_gpu_and_its_file_trains_on_a_cpu(tmp_path):
    model = build(case="image", device="auto", variant="ppo_split_optim").learn(64)
    assert set(model.engines.values()) == {"cuda_graph"}
    model.save(tmp_path / "m")
    assert ppo_lab.PPO.load(tmp_path / "m", model.env, "cpu").learn(32).num_timesteps == 32
