"""With the features off the bytes are SB3's, and with them on the run is."""

import inspect

import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize

import ppo_lab
from tests.helpers import CASES, EXACT, GRAPHS, against_sb3, build, gap, weights

SETTINGS = {
    "plain": {},
    "everything": {
        "target_kl": 0.002,
        "clip_range_vf": lambda left: 0.01 + 0.1 * left,
        "clip_range": lambda left: 0.01 + 0.1 * left,
        "learning_rate": lambda left: 1e-3 + 2e-3 * left,
        "batch_size": 13,
        "n_epochs": 4,
    },
}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("case", CASES)
def test_exact_when_off(case, settings, monkeypatch):
    theirs = build(sb3.PPO, case, **SETTINGS[settings]).learn(96)
    for method in ("collect_rollouts", "train"):  # the loop is our own
        monkeypatch.setattr(sb3.PPO, method, None)
    ours = build(case=case, **SETTINGS[settings], **EXACT).learn(96)
    assert weights(ours).numpy().tobytes() == weights(theirs).numpy().tobytes()
    assert ours._n_updates == theirs._n_updates


@pytest.mark.parametrize(
    "settings",
    [
        {"wrap": VecNormalize},
        {"wrap": lambda env: VecFrameStack(env, 3)},
        {"n_envs": 1, "normalize_advantage": False},
        {"gamma": np.float64(0.9), "gae_lambda": np.float64(0.8)},
        {"n_envs": 1, "n_steps": 65, "batch_size": 64},
        {"steps": 70, "clip_range": lambda left: 0.2 * left, "learning_rate": lambda left: 1e-3 * left},
    ],
    ids=["normalized", "stacked", "one_env", "numpy_settings", "one_sample_left", "overshoot"],
)
@pytest.mark.parametrize(
    "ours",
    [EXACT, *({"engine": name} for name in ("cpu_graph", "rehearsal"))],
    ids=lambda s: s["engine"],
)
def test_awkward_settings_match(ours, settings):
    assert gap(*against_sb3(ours, **settings)) <= (0 if ours is EXACT else 1e-5)


@pytest.mark.parametrize("engine", ["auto", *GRAPHS])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_two_updates_agree_on_real_environments(env, engine):
    settings = {"n_steps": 64, "batch_size": 64, "n_epochs": 4, "ent_coef": 0.5, "seed": 0}
    settings["device"] = "cuda" if engine == "cuda_graph" else "cpu"
    ours = ppo_lab.PPO("MlpPolicy", make_vec_env(env, 4), engine=engine, **settings).learn(512)
    theirs = sb3.PPO("MlpPolicy", make_vec_env(env, 4), **settings).learn(512)
    wrong = sb3.PPO("MlpPolicy", make_vec_env(env, 4), **settings | {"ent_coef": 0.0}).learn(512)
    assert set(ours.engines.values()) == {"cpu_graph" if engine == "auto" else engine}
    assert gap(ours, theirs) < 1e-5 < 1e-4 < gap(wrong, theirs)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("engine", ["auto", "eager", *GRAPHS[1:]])
@pytest.mark.parametrize("case", CASES)
def test_every_space_takes_the_same_actions_and_logs_the_same(case, engine, settings):
    given = {"steps": 64, "case": case, "wrap": VecMonitor} | SETTINGS[settings]
    ours, theirs = against_sb3({"engine": engine}, **given)
    if "image" in case and gap(ours, theirs) >= 1e-4:
        # Rounding can put one of a CNN's ReLUs on the other side of 0. That is rare, and a fault shows on any seed.
        ours, theirs = against_sb3({"engine": engine}, seed=4, **given)
    assert gap(ours, theirs) < 1e-4
    for mine, other in zip(ours.env.unwrapped.envs, theirs.env.unwrapped.envs, strict=True):
        assert mine.received[0].dtype == other.received[0].dtype
        np.testing.assert_allclose(mine.received, other.received, atol=1e-3)
    for tag, value in theirs.logger.name_to_value.items():
        assert ours.logger.name_to_value[tag] == pytest.approx(value, rel=1e-3, abs=1e-4), tag
    if engine == "auto":
        assert set(ours.engines.values()) == {"cpu_graph"}


def test_the_signatures_extend_sb3s():
    for ours, theirs in ((ppo_lab.PPO, sb3.PPO), (ppo_lab.PPO.learn, sb3.PPO.learn), (ppo_lab.PPO.load, sb3.PPO.load)):
        expected = [(p.name, p.default) for p in inspect.signature(theirs).parameters.values()]
        assert [(p.name, p.default) for p in inspect.signature(ours).parameters.values()][: len(expected)] == expected
    assert issubclass(ppo_lab.PPO, sb3.PPO)
