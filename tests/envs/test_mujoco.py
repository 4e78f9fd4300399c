"""Batched MuJoCo gives the bytes of Gymnasium's own objects."""

import copy
import gc
import logging
import multiprocessing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco import humanoid_v5
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env

import ppo_lab
from ppo_lab.compiler.threads import ThreadPool
from ppo_lab.envs import partial_step
from ppo_lab.envs.mujoco import check, tasks, vec_env
from tests.cli.helpers import lab
from tests.helpers import EXACT, gap

pytestmark = [
    pytest.mark.skipif(find_spec("mujoco.batch") is None, reason="needs mujoco 4.2"),
    pytest.mark.filterwarnings("ignore:.*out of date"),
]
IDS = [name for name, spec in gym.registry.items() if tasks.task_of(spec.entry_point)]
HIDDEN, ENDLESS = {"exclude_current_positions_from_observation": False}, {"terminate_when_unhealthy": False}
KEYWORDS = {
    "Ant-v4": {"use_contact_forces": True, "contact_force_range": (-3, 2), "healthy_z_range": (0.5, 0.9), **HIDDEN},
    "Ant-v5": {"main_body": "aux_1", "include_cfrc_ext_in_observation": False, "forward_reward_weight": 2.5, **ENDLESS},
    "HalfCheetah-v5": {"frame_skip": 3, "ctrl_cost_weight": 0.37, "reset_noise_scale": 0.5, **HIDDEN},
    "Hopper-v4": {"healthy_reward": 3, "healthy_state_range": (-2, 2), **ENDLESS},
    "Humanoid-v5": {"contact_cost_range": (0.01, 0.02), "include_cvel_in_observation": False, **HIDDEN},
    "HumanoidStandup-v5": {"impact_cost_weight": 1e-3, "include_cinert_in_observation": False},
    "InvertedDoublePendulum-v5": {"healthy_reward": 0.3},
    "Pusher-v5": {"reward_near_weight": 0.7, "reward_control_weight": 3},
    "Walker2d-v5": {"healthy_angle_range": (-0.1, 0.1), "xml_file": "walker2d.xml"},
}


@pytest.fixture(autouse=True)
def _says_each_reason():
    vec_env._say_once.cache_clear()


def pair(name="Hopper-v5", n=3, limit=20, keywords=None, **wrapping):
    """Ours, and the same with Gymnasium's objects stepped one by one."""
    keywords = {"max_episode_steps": limit} | (keywords or {})
    ours = ppo_lab.make_env(name, n, seed=1, env_kwargs=keywords, **wrapping)
    theirs = ppo_lab.make_env(lambda: gym.make(name, render_mode="rgb_array", **keywords), n, seed=1, **wrapping)
    assert_same(ours.reset(), theirs.reset())
    return ours, theirs


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_same(*([value for key, value in each.items() if key != "t"] for each in (ours, theirs)))
    elif isinstance(ours, (list, tuple)):
        for each in zip(ours, theirs, strict=True):
            assert_same(*each)
    else:
        assert (np.asarray(ours).dtype, np.shape(ours)) == (np.asarray(theirs).dtype, np.shape(theirs))
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def step_both(ours, theirs, steps, dtype=np.float32, order="C"):
    for actions in np.random.default_rng(0).uniform(-1, 1, (steps, ours.num_envs, *ours.action_space.shape)):
        assert_same(ours.step(actions.astype(dtype, order)), theirs.step(actions.astype(dtype, order)))


def test_every_task_that_can_be_made_is_described():
    registered = {name for name, spec in gym.registry.items() if "envs.mujoco" in str(spec.entry_point)}
    assert registered - set(IDS) == {"Pusher-v4"}


@pytest.mark.parametrize(("name", "keywords"), [*((name, {}) for name in IDS), *KEYWORDS.items()])
def test_transitions_and_infos_are_gymnasiums(name, keywords, monkeypatch):
    monkeypatch.setattr(ThreadPool, "limit", 1 + len(name) % 3)
    ours, theirs = pair(name, limit=30, keywords=keywords)
    step_both(ours, theirs, 35)
    step_both(ours, theirs, 2, np.float64)
    step_both(ours, theirs, 2, order="F")
    for attribute in ("total_steps", "_elapsed_steps"):
        assert ours.get_attr(attribute) == theirs.get_attr(attribute)
    assert ours.is_batched
    assert ours._sims.threads == ThreadPool.limit


def test_squares_round_as_on_scalars():
    values = np.random.default_rng(0).normal(size=20_000)
    assert tasks._squared(values).tolist() == [value**2 for value in values] != (values**2).tolist()


@settings(max_examples=5)
@given(st.sampled_from(["Hopper-v5", "Reacher-v4", "Ant-v5"]), st.integers(0, 99))
def test_partial_steps_under_a_normaliser_and_stacked_frames(name, seed):
    ours, theirs = pair(name, limit=6, normalize=True, frame_stack=2)
    generator = np.random.default_rng(seed)
    for mask in generator.random((20, 3)) < 0.6:
        actions = generator.uniform(-1, 1, (3, *ours.action_space.shape)).astype(np.float32)
        assert_same(partial_step(ours, actions, mask), partial_step(theirs, actions, mask))
    step_both(ours, theirs, 3)
    assert ours.unwrapped.is_batched


def heavier(model):
    model.body_mass[1] *= 2


@pytest.mark.parametrize(
    "meddle",
    [
        lambda env: heavier(env.envs[1].unwrapped.model),
        lambda env: heavier(env.get_attr("model", 2)[0]),
        lambda env: env.env_method("set_wrapper_attr", "_ctrl_cost_weight", 1.0, indices=1),
        lambda env: env.set_attr("_return", 5.0),
    ],
)
def test_a_change_to_an_environment_takes_effect(meddle, caplog):
    ours, theirs = pair()
    step_both(ours, theirs, 5)
    meddle(ours)
    meddle(theirs)
    step_both(ours, theirs, 20)
    assert "one by one, and not as a batch: other code has got hold" in caplog.text


def test_data_that_was_read_once_stays_current():
    ours, theirs = pair()
    step_both(ours, theirs, 2)
    held = [env.get_attr("data")[0] for env in (ours, theirs)]
    for steps in (0, 3):
        step_both(ours, theirs, steps)
        assert_same(*([data.qpos, data.xpos, data.cfrc_ext] for data in held))


def test_rendering_sees_the_current_state_and_keeps_the_batch(monkeypatch):
    monkeypatch.setattr(gym.envs.mujoco.mujoco_rendering.MujocoRenderer, "render", lambda own, _: own.data.xpos.copy())
    ours, theirs = pair()
    theirs.env_method("set_wrapper_attr", "checked_render", True)
    with ours.own_use():
        ours.env_method("set_wrapper_attr", "checked_render", True)
    for _ in range(2):
        step_both(ours, theirs, 4)
        assert_same(ours.get_images(), theirs.get_images())
    assert ours.is_batched


def test_a_patch_on_gymnasiums_class_takes_effect(monkeypatch, caplog):
    ours, theirs = pair()
    step_both(ours, theirs, 2)
    monkeypatch.setattr(HopperEnv, "healthy_reward", property(lambda own: 7.0))
    step_both(ours, theirs, 2)
    assert "HopperEnv.healthy_reward was replaced" in caplog.text
    assert not hasattr(ppo_lab.make_env("Hopper-v5", 2), "is_batched")


@pytest.mark.parametrize("name", ["mj_step", "mass_center", "mjcb_control"])
def test_so_does_one_on_a_function_and_a_physics_callback(name, monkeypatch, caplog, request):
    ours, theirs = pair("Humanoid-v5")
    step_both(ours, theirs, 2)
    if name == "mjcb_control":
        request.addfinalizer(lambda: mujoco.set_mjcb_control(None))
        mujoco.set_mjcb_control(lambda model, data: data.qfrc_applied.fill(0.1))
    else:
        real = getattr(home := mujoco if name == "mj_step" else humanoid_v5, name)
        monkeypatch.setattr(home, name, lambda *args, **kwargs: real(*args) if kwargs else 2 * real(*args))
    step_both(ours, theirs, 2)
    assert name in caplog.text


@pytest.mark.parametrize(
    ("cause", "said"), [("wrapper", "ClipAction must see"), ("old", "no mujoco.batch"), ("task", "its reward differs")]
)
def test_the_log_says_why_there_is_no_batch(cause, said, monkeypatch, caplog):
    if cause == "old":
        monkeypatch.setattr(check, "find_spec", lambda name: None)
    if cause == "task":
        task = tasks.TASKS["hopper_v5"]
        monkeypatch.setitem(tasks.TASKS, "hopper_v5", replace(task, terms=replace(task.terms, squares_doubles=True)))
    ours = ppo_lab.make_env("Hopper-v5", 2, seed=1, wrappers=[gym.wrappers.ClipAction] * (cause == "wrapper"))
    theirs = make_vec_env("Hopper-v5", 2, seed=1)
    assert_same(ours.reset(), theirs.reset())
    assert_same(*(env.step(np.ones((2, 3), np.float32))[:3] for env in (ours, theirs)))
    assert said in caplog.text
    assert not hasattr(ours, "is_batched")


def test_a_run_knows_the_text_of_its_own_model_file(here, capsys):
    text = Path(gym.make("Hopper-v5").unwrapped.fullpath).read_text()
    (here / "mine.xml").write_text(text)
    flags = "--env Hopper-v5 --n-steps 32 --n-epochs 1 --engine eager --eval-episodes 1 --total-timesteps 32 --name a"
    assert lab(f"train {flags} --env-kwargs dict(xml_file='./mine.xml')") == 0
    (here / "mine.xml").write_text(text.replace("\n", "\r\n"))
    assert lab("eval runs/Hopper-v5/a/seed-0 --episodes 1") == 0
    (here / "mine.xml").write_text(text.replace('gear="200.0"', 'gear="100.0"'))
    assert lab("eval runs/Hopper-v5/a/seed-0 --episodes 1") == 2
    assert lab("resume runs/Hopper-v5/a/seed-0 --total-timesteps 64") == 2
    assert capsys.readouterr().err.count("xml_file=file") == 2
    assert lab(f"train {flags} --env-kwargs dict(xml_file='./mine.xml') --seed 1") == 0
    assert ppo_lab.load_runs("runs").runs["arm"].nunique() == 2


def test_a_sweep_does_not_count_a_run_on_an_earlier_model_file_as_done(here, sweeps_here, capsys):
    text = Path(gym.make("Hopper-v5").unwrapped.fullpath).read_text()
    (here / "mine.xml").write_text(text)
    line = "sweep --env Hopper-v5 --n-envs 2 --n-steps 32 --n-epochs 1 --engine eager --eval-episodes 1 --seeds 1"
    line += " --total-timesteps 64 --normalize --env-kwargs dict(xml_file='./mine.xml')"
    assert (lab(line), lab(line)) == (0, 0)
    assert "0 runs to do, 1 finished already" in capsys.readouterr().out
    (here / "mine.xml").write_text(text.replace('gear="200.0"', 'gear="100.0"'))
    assert lab(line) == 1
    assert "Has its xml_file been edited since?" in capsys.readouterr().out


def test_mistakes_raise_gymnasiums_errors():
    env = ppo_lab.make_env("Hopper-v5", 2)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(np.zeros((2, 3), np.float32))
    env.reset()
    with pytest.raises(ValueError, match="Action dimension mismatch"):
        env.step(np.zeros((2, 1), np.float32))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_copy_and_a_forked_process_can_step(monkeypatch):
    monkeypatch.setattr(ThreadPool, "limit", 2)
    ours, theirs = pair()
    step_both(ours, theirs, 2)

    def in_child():
        step_both(ours, theirs, 3)
        ours.close()
        gc.collect()

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    twin = copy.deepcopy(ours)
    assert twin.reset().shape == twin.step(np.zeros((3, 3), np.float32))[0].shape


@pytest.mark.parametrize("settings", [EXACT, {"engine": "cpu_graph", "max_mult": 2, "tail": "pause"}])
def test_training_ends_on_the_same_weights(settings):
    envs = pair(normalize=True)
    models = [ppo_lab.PPO("MlpPolicy", env, n_steps=16, n_epochs=1, seed=0, **settings).learn(200) for env in envs]
    assert gap(*models) == 0
    assert_same(*(list(model.ep_info_buffer) for model in models))
    assert envs[0].unwrapped.is_batched


def test_a_recorded_run_and_its_resumption_stay_batched(here, caplog, monkeypatch):
    made, make = [], vec_env.MujocoVecEnv
    monkeypatch.setattr(make, "close", lambda env: made.append(env.is_batched))
    caplog.set_level(logging.WARNING)
    flags = "--env Hopper-v5 --n-envs 2 --n-steps 32 --n-epochs 1 --normalize --engine eager --eval-episodes 2"
    assert lab(f"train {flags} --total-timesteps 64 --name a") == 0
    assert lab("resume runs/Hopper-v5/a/seed-0 --total-timesteps 128") == 0
    assert made == [True] * 4
    assert "one by one" not in caplog.text
