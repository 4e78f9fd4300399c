"""Masks, an LSTM, hybrid actions and critic-only keys in one model."""

from functools import partial

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from gymnasium import spaces

import ppo_lab
from ppo_lab import make_env
from tests.cli.helpers import lab
from tests.files import config, episodes
from tests.helpers import GRAPHS, SMALL, device_of, gap, vec
from tests.runs.test_resuming import interrupt
from tests.toys import HYBRID, VECTOR, Masked, Recall

SPACE = spaces.Dict(place=VECTOR, side=spaces.Discrete(2))
HOST = partial(Masked, SPACE, HYBRID)
TINY = {"lstm_hidden_size": 6, "net_arch": [6]}
pytestmark = pytest.mark.filterwarnings("ignore:With .* this model loads only in PPO Lab")


def with_all(backend, engine, **settings):
    env = make_env("tests.envs.tensor.toys:GearedWalk" if backend == "tensor" else HOST, 3, backend=backend)
    features = {"action_masks": True, "critic_only": ["side"], "policy_kwargs": TINY, "variant": "ppo_split_optim"}
    settings = SMALL | {"n_steps": 4, "batch_size": 6, "max_mult": 2, "device": device_of(engine)} | settings
    return ppo_lab.PPO("MultiInputLstmPolicy", env, engine=engine, **features, **settings)


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize(
    ("backend", "tail"), [("sync", "train"), ("sync", "drop"), ("sync", "pause"), ("tensor", "pause")]
)
def test_graphs_train_as_eager_does_and_stop_capturing(backend, tail, engine, captures, without_cudnn):
    eager = with_all(backend, "eager", tail=tail, device=device_of(engine)).learn(40)
    model = with_all(backend, engine, tail=tail).learn(40)
    assert gap(model, eager) < 1e-4
    assert set(model.engines.values()) == {engine}
    model.learn(40, reset_num_timesteps=False)
    count = len(captures)
    model.learn(120, reset_num_timesteps=False)
    assert len(captures) == count > 0


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "where"), [("eager", "rollout"), ("cpu_graph", "update")])
def test_a_resumed_run_has_its_states_and_ends_on_the_same_bytes(engine, where, tmp_path):
    alone = with_all("tensor", engine, tail="pause").learn(200, run_dir=tmp_path / "alone", eval_episodes=2)
    interrupt(with_all("tensor", engine, tail="pause"), tmp_path / "stopped", 200, where, 80, eval_episodes=2)
    assert gap(ppo_lab.PPO.resume(tmp_path / "stopped"), alone) == 0
    assert episodes(tmp_path / "stopped") == episodes(tmp_path / "alone")
    assert np.isfinite(config(tmp_path / "alone")["evaluation"]["return"])


@pytest.mark.parametrize("kind", ["MaskablePPO", "RecurrentPPO"])
def test_the_run_of_either_class_is_resumed_by_itself_and_by_ppo(kind, tmp_path):
    policy, kind = "MlpPolicy" if kind == "MaskablePPO" else "MlpLstmPolicy", getattr(ppo_lab, kind)
    model = kind(policy, make_env("tests.toys:Recall"), engine="eager", **SMALL)
    model.learn(16, run_dir=tmp_path, eval_episodes=1)
    assert type(kind.resume(tmp_path, total_timesteps=32)) is kind
    resumed = ppo_lab.PPO.resume(tmp_path, total_timesteps=48)
    assert (resumed.num_timesteps, resumed.action_masks) == (48, model.action_masks)


OUR_MARK = ValueError, "Key this policy needs PPO Lab is an invalid object name"
NOT_MASKABLE = ValueError, "Policy must subclass MaskableActorCriticPolicy"
NO_DICTS = NotImplementedError, "Dict.* action space is not supported|not implemented for action space.*Dict"
NARROWER = RuntimeError, r"size mismatch for mlp_extractor\.policy_net\.0\.weight"
NO_LSTM = AttributeError, "has no attribute 'lstm_actor'"


@pytest.mark.parametrize(
    ("policy", "make", "settings", "named", "refusals"),
    [
        ("MlpLstmPolicy", Masked, {"action_masks": True}, "masks on an LSTM", [OUR_MARK, NOT_MASKABLE, OUR_MARK]),
        ("MlpPolicy", partial(Masked, VECTOR, HYBRID), {}, "hybrid actions", [NO_DICTS] * 3),
        (
            "MultiInputPolicy",
            partial(Masked, SPACE),
            {"critic_only": ["side"]},
            "critic_only",
            [NARROWER, NOT_MASKABLE, NO_LSTM],
        ),
    ],
)
def test_the_other_libraries_refuse_a_file_that_they_would_misread(policy, make, settings, named, refusals, tmp_path):
    model = ppo_lab.PPO(policy, vec(make), engine="eager", **SMALL, **settings)
    with pytest.warns(UserWarning, match=f"With {named}, this model loads only in PPO Lab") as said:
        model.save(tmp_path / "model"), model.save(tmp_path / "model")
    assert len(said) == 1
    for kind, (error, cause) in zip(
        (sb3.PPO, sb3_contrib.MaskablePPO, sb3_contrib.RecurrentPPO), refusals, strict=True
    ):
        with pytest.raises(error, match=cause):
            kind.load(tmp_path / "model")
    assert gap(ppo_lab.PPO.load(tmp_path / "model"), model) == 0


@pytest.mark.slow
def test_the_flags_make_arms_of_a_sweep(here):
    task = "--env tests.envs.tensor.toys:GearedWalk --backend tensor --n-envs 2 --n-steps 8 --batch-size 16"
    short = "--total-timesteps 16 --eval-episodes 2 --engine eager --action-masks"
    assert lab(f"train {task} {short} --critic-only side") == lab(f"train {task} {short}") == 0
    found = {run.parent.name: config(run)["settings"]["critic_only"] for run in here.glob("runs/*/*/seed-0")}
    assert sorted((keys, "critic_only=side" in name) for name, keys in found.items()) == [([], False), (["side"], True)]
    assert lab("compare runs") == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "masks", "low", "high"),
    [("MlpLstmPolicy", True, 0.95, 1), ("MlpPolicy", True, 0.35, 0.65), ("MlpLstmPolicy", False, 0.1, 0.4)],
)
def test_a_task_for_masks_and_memory_is_learnt_only_with_both(policy, masks, low, high, tmp_path):
    keywords = {"net_arch": [16]} | ({"lstm_hidden_size": 16} if "Lstm" in policy else {})
    settings = {"n_steps": 48, "batch_size": 96, "learning_rate": 3e-3, "seed": 0, "device": "cpu"}
    model = ppo_lab.PPO(policy, make_env(Recall, 8), action_masks=masks, policy_kwargs=keywords, **settings)
    model.learn(10_000, run_dir=tmp_path, eval_episodes=200)
    assert low <= config(tmp_path)["evaluation"]["return"] <= high
