"""Real environments, through the commands that the README gives."""

import numpy as np
import pytest

import ppo_lab
from tests.cli.helpers import lab
from tests.files import episodes
from tests.helpers import ROOT, python, weights

pytestmark = pytest.mark.slow


def returns(here):
    [folder] = here.glob("runs/*/*/seed-0")
    return np.array([episode[1] for episode in episodes(folder)])


@pytest.mark.parametrize(
    "command",
    [["-m", "ppo_lab", "train"], [ROOT / "variants" / "ppo_split_optim.py", "--max-mult", "2"]],
    ids=["ppo", "split"],
)
def test_cartpole_is_solved(here, command):
    assert "update=cpu_graph" in python(*command, "--env", "CartPole-v1").stdout
    assert np.convolve(returns(here), np.ones(20) / 20).max() >= 475


def test_pendulum_learns(here):
    assert lab("train --env Pendulum-v1 --n-envs 4 --n-steps 1024 --gamma 0.9 --learning-rate 1e-3") == 0
    assert returns(here)[:20].mean() < -1000 < -400 < returns(here)[-20:].mean()


def test_a_cnn_trains_on_pong(here):
    pytest.importorskip("ale_py")
    short = "--n-envs 2 --n-steps 32 --n-epochs 2 --total-timesteps 128 --eval-episodes 0"
    assert lab(f"train --env ALE/Pong-v5 --atari --frame-stack 4 {short}") == 0
    [path] = here.glob("runs/*/*/seed-0/model.zip")
    model = ppo_lab.PPO.load(path)
    assert weights(model).isfinite().all()
    assert model.policy.features_extractor.cnn[0].bias.abs().max() > 0  # it starts at 0
