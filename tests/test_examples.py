import runpy
import shutil

import numpy as np
import pandas
import pytest
import torch

import ppo_lab
from examples import cuda_kernel_env
from tests.files import curves
from tests.helpers import GRAPHS, ROOT, device_of, gap

pytestmark = pytest.mark.slow


def train(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["train"]


def test_the_numba_environment_is_learnt():
    assert train("numba_env")() > -6


def test_taggers_learn_to_catch():
    assert train("tag")() < 20


@pytest.mark.parametrize("engine", GRAPHS)
def test_tag_can_be_captured(engine):
    assert 1 <= train("tag")(1, engine=engine) <= 25


def test_self_play_learns_to_beat_random_moves():
    from examples import self_play  # needs PettingZoo

    # Random moves lose 44% of their games against each other.
    assert self_play.against_random(self_play.train(40_000))["losses"] < 0.08


def test_the_example_simulator_is_learnt():
    from examples.reach import Reach

    torch.manual_seed(0)
    model = ppo_lab.PPO("MlpPolicy", Reach(), n_steps=25, batch_size=1600, n_epochs=5, learning_rate=3e-3, seed=0)
    # Standing still earns 5 * E[exp(-3 * distance)] = 0.75.
    assert np.mean([episode["r"] for episode in model.learn(400_000).ep_info_buffer]) > 2


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning_logs_a_run_and_stops_it_once_it_is_solved(tmp_path):
    trainer = train("lightning_trainer")(tmp_path)
    logged = pandas.read_csv(tmp_path / "csv/version_0/metrics.csv")
    assert logged["step"].tolist() == [2048 * (epoch + 1) for epoch in range(trainer.current_epoch)]
    assert logged["eval/mean_reward"][:-1].max() <= 475 < logged["eval/mean_reward"].iloc[-1]
    assert len(curves(tmp_path / "tensorboard/version_0")["train/grad_norm"]) == trainer.current_epoch < 100
    assert ppo_lab.PPO.load(tmp_path / "model.zip").num_timesteps == logged["step"].max()


def test_ddpg_learns_pendulum():
    assert train("ddpg_pendulum")() > -300


needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


def require_loadable_kernel():
    if shutil.which("nvcc") is None:
        pytest.skip("needs nvcc")
    try:
        cuda_kernel_env.kernel()
    except RuntimeError as error:
        if "driver version is insufficient" not in str(error):
            raise
        pytest.skip("needs a CUDA driver that is as new as nvcc")


def test_the_kernels_twin_moves_and_bounces():
    state, reward = cuda_kernel_env.step(torch.tensor([[0.2, 0.9, 0.1, 0.5]]), torch.tensor([[1.0, -1.0]]), 0.5)
    # The speeds become 0.1 and 0.2, and the wall at 1 turns y = 1.1 into 0.9.
    torch.testing.assert_close(state, torch.tensor([[0.3, 0.9, 0.1, -0.2]]))
    assert reward.item() == pytest.approx(-np.hypot(0.3, 0.9))


def test_the_kernels_twin_is_learnt():
    assert np.mean([episode["r"] for episode in cuda_kernel_env.train(device="cpu").ep_info_buffer]) > -6


@needs_nvcc
def test_the_kernel_compiles():
    assert hasattr(cuda_kernel_env.compile_kernel("sm_80"), "launch")


@pytest.mark.gpu
@pytest.mark.parametrize("n", [0, 1, 257, 100_000])
def test_the_kernel_equals_its_twin(n):
    require_loadable_kernel()
    # Multiples of 1/64 keep rounding from deciding whether a puck has hit a wall.
    numbers = torch.randint(-63, 64, (n, 6), generator=torch.Generator().manual_seed(n)) / 64
    state, action = numbers[:, :4], numbers[:, 4:] + 1 / 256
    on_gpu = cuda_kernel_env.step(state.cuda(), action.cuda(), 0.5)
    torch.testing.assert_close(on_gpu, cuda_kernel_env.step(state, action, 0.5), check_device=False)


@pytest.mark.parametrize("engine", GRAPHS)
def test_the_kernel_joins_the_captured_rollout(engine):
    if engine == "cuda_graph":
        require_loadable_kernel()
    ours, eager = (cuda_kernel_env.train(10_000, device_of(engine), name) for name in (engine, "eager"))
    assert set(ours.engines.values()) == {engine}
    assert gap(ours, eager) < 1e-3
