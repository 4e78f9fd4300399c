import errno
import gc
import json
import math
import os
import pickle
import shutil
import signal
import weakref
import zipfile
from unittest import mock

import gymnasium
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

import ppo_lab
from benchmarks.studies import kills, leaks
from ppo_lab.errors import Diverged, UsageError
from ppo_lab.runs.checkpoints import checkpoints_of, read_checkpoint
from ppo_lab.training.rollout.loop import StoppingRule
from ppo_lab.training.update.updater import Updater
from tests.cli.helpers import QUICK, lab
from tests.files import DUAL_CLIP, config, curves, episodes, write
from tests.helpers import ENGINES, ROOT, SMALL, Hooks, build, device_of, gap, weights
from tests.processes import started, wait_for

# The other built-in variants are resumed in tests/variant/test_papers.py.
VARIANTS = ["ppo", "ppo_adaptive_lr", "ppo_dual_clip", "ppo_kl_penalty", "ppo_split_optim", "spo"]
FIXTURE = ROOT / "tests" / "fixtures" / "run-format-1"


def on_tensors(env="CartPole-v1", made=None, engine="auto", **settings):
    env = ppo_lab.make_env(env, 3, backend="tensor", **{"normalize": True} | (made or {}))
    schedules = {"learning_rate": LinearSchedule(1e-3, 0, 1), "clip_range": LinearSchedule(0.2, 0, 1)}
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gymnasium.spaces.Dict) else "MlpPolicy"
    return ppo_lab.PPO(policy, env, engine=engine, device=device_of(engine), **SMALL | schedules | settings)


def interrupt(model, folder, total, where="rollout", after=150, **keywords):
    """As a Ctrl-C would, in the middle of a stage."""

    owner, name = (StoppingRule, "mask") if where == "rollout" else (Updater, "summarize")
    real = getattr(owner, name)

    def strike(*args):
        if model.num_timesteps > after:
            raise KeyboardInterrupt
        return real(*args)

    with mock.patch.object(owner, name, strike), pytest.raises(KeyboardInterrupt):
        model.learn(total, run_dir=folder, **keywords)
    assert config(folder)["status"] == "interrupted"


def untimed(folder):
    return {tag: points for tag, points in curves(folder).items() if not tag.startswith("time/")}


def assert_resumes_exactly(folder, where, **settings):
    alone = on_tensors(**settings).learn(400, run_dir=folder / "alone", eval_episodes=1)
    interrupt(on_tensors(**settings), folder / "stopped", 400, where, eval_episodes=1)
    torch.manual_seed(99)
    assert gap(ppo_lab.PPO.resume(folder / "stopped"), alone) == 0
    assert episodes(folder / "stopped") == episodes(folder / "alone")
    assert untimed(folder / "stopped") == untimed(folder / "alone")
    names = ("status", "arm", "timesteps", "gradient_steps", "evaluation")
    assert [config(folder / "stopped")[name] for name in names] == [config(folder / "alone")[name] for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_resumed_run_ends_on_the_same_bytes(tmp_path, engine, variant):
    assert_resumes_exactly(tmp_path, "update", engine=engine, variant=variant, max_mult=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"max_mult": 3, "tail": "pause"},
        {"made": {"frame_stack": 2}},
        {"made": {"normalize": False}, "variant": "ppo_adaptive_lr+ppo_split_optim"},
        {"env": "Pendulum-v1", "use_sde": True, "sde_sample_freq": 4},
    ],
    ids=str,
)
def test_so_does_one_that_was_stopped_in_a_rollout(tmp_path, settings):
    assert_resumes_exactly(tmp_path, "rollout", **settings)


@pytest.mark.parametrize("engine", ENGINES)
def test_on_host_environments_episodes_restart_and_the_rest_carries_on(tmp_path, engine):
    model = build(engine=engine, wrap=VecNormalize, learning_rate=LinearSchedule(1e-3, 0, 1))
    interrupt(model, tmp_path, 320)
    with pytest.raises(UsageError, match="Pass env="):
        ppo_lab.PPO.resume(tmp_path)
    with pytest.raises(UsageError, match=r"had 2 environments under \['VecNormalize'\]"):
        ppo_lab.PPO.resume(tmp_path, build(n_envs=3).env)
    resumed = ppo_lab.PPO.resume(tmp_path, build().env)
    steps, rates = zip(*curves(tmp_path)["train/learning_rate"], strict=True)
    assert steps == tuple(range(32, 321, 32))
    assert rates == pytest.approx([1e-3 * (1 - step / 320) for step in steps])
    assert resumed.env.obs_rms.count == pytest.approx(320 + 2 * 2, abs=0.01)  # and two resets
    assert {int(state["step"]) for state in resumed.policy.optimizer.state.values()} == {40}
    ends = [row[0] for row in episodes(tmp_path)]
    assert ends == sorted(ends)


def test_a_finished_run_is_extended_and_the_last_two_checkpoints_are_kept(here, capsys):
    folder = here / "runs/CartPole-v1/a/seed-0"
    assert lab(f"train {QUICK} --name a --checkpoint-steps 32") == lab(f"resume {folder}") == 0
    assert "has finished" in capsys.readouterr().out
    assert lab(f"resume {folder} --total-timesteps 32") == 2
    assert lab(f"resume {folder} --total-timesteps 160") == 0
    assert [read_checkpoint(path)["timesteps"] for path in checkpoints_of(folder)] == [160, 128]
    assert [step for step, _ in curves(folder)["train/loss"]] == [32, 64, 96, 128, 160]
    assert [step for step, _ in curves(folder)["eval/final_return"]] == [160]
    assert lab(f"train {QUICK} --name b --total-timesteps 160") == 0
    assert config(folder)["arm"] == config(here / "runs/CartPole-v1/b/seed-0")["arm"]


def test_a_changed_variant_is_refused_unless_allowed(here, capsys):
    write(here / "mine.py", DUAL_CLIP)
    assert lab(f"train {QUICK} --name a --variant mine.py") == 0
    write(here / "mine.py", DUAL_CLIP + "# changed\n")
    line = "resume runs/CartPole-v1/a/seed-0 --total-timesteps"
    assert lab(line, 96) == 2
    assert "--allow-changed-variant" in capsys.readouterr().err
    assert lab(line, 96, "--allow-changed-variant") == 0
    assert (here / "runs/CartPole-v1/a/seed-0/mine.py.until-64").read_text() == DUAL_CLIP
    (here / "mine.py").unlink()
    assert lab(line, 128) == 0


def test_callbacks_are_not_dropped_in_silence(tmp_path):
    on_tensors().learn(48, Hooks(), run_dir=tmp_path)
    with pytest.raises(UsageError, match="had the callbacks"):
        ppo_lab.PPO.resume(tmp_path, total_timesteps=96)
    assert config(tmp_path)["status"] == "finished"
    assert ppo_lab.PPO.resume(tmp_path, total_timesteps=96, callback=[]).num_timesteps == 96


def test_a_diverged_run_is_saved_as_it_was_before(tmp_path):
    model, before = build(), []

    def spoil(hooks):
        before.append(weights(model))
        model.rollout_buffer.returns[0] = float("nan") if len(before) == 3 else 0

    with pytest.raises(Diverged):
        model.learn(200, Hooks(end=spoil), run_dir=tmp_path)
    assert config(tmp_path)["status"] == "diverged"
    for path in (tmp_path / "model.zip", checkpoints_of(tmp_path)[0]):
        assert torch.equal(weights(ppo_lab.PPO.load(path)), before[2])


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint_whole(here, capsys, monkeypatch, number):
    folder, fsync = here / "runs/CartPole-v1/a/seed-0", os.fsync

    def failing(file):
        if len(checkpoints_of(folder)) == 2:
            raise OSError(number, os.strerror(number))
        fsync(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing)
        assert lab(f"train {QUICK} --name a --checkpoint-steps 32") == 1
    assert f"{os.strerror(number)}: '{folder}" in capsys.readouterr().err
    assert not list(folder.rglob("*.partial"))
    assert lab(f"resume {folder}") == 0
    assert "from step 32" in capsys.readouterr().out


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, caplog):
    alone = on_tensors().learn(240, run_dir=tmp_path, checkpoint_steps=48)
    newest, before = checkpoints_of(tmp_path)[0], (episodes(tmp_path), untimed(tmp_path))
    data = bytearray(newest.read_bytes())
    data[len(data) // 2] ^= 1
    newest.write_bytes(data)
    assert gap(ppo_lab.PPO.resume(tmp_path), alone) == 0
    assert "is damaged" in caplog.text
    assert (episodes(tmp_path), untimed(tmp_path)) == before


def with_state(path, data):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()} | {"lab/checkpoint.pt": data}
    with zipfile.ZipFile(path, "w") as new:
        for name, content in members.items():
            new.writestr(name, content)


def test_a_checkpoints_state_runs_no_code(here):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(here / "ran"),)

    shutil.copytree(FIXTURE, "run")
    with_state(path := checkpoints_of(here / "run")[0], pickle.dumps(Maker(), 2))
    with pytest.raises(UsageError, match="damaged"):
        read_checkpoint(path)
    assert not (here / "ran").exists()


def test_newer_formats_are_refused(here, capsys):
    shutil.copytree(FIXTURE, "run")
    torch.save({"format": 2}, "state.pt")
    with_state(checkpoints_of(here / "run")[0], (here / "state.pt").read_bytes())
    assert lab("resume run --total-timesteps 999") == 2
    (here / "run/config.json").write_text(json.dumps(config(here / "run") | {"format": 2}))
    assert lab("resume run") == lab("eval run") == 2
    assert capsys.readouterr().err.count("has format 2, and this PPO Lab reads up to 1") == 3


def test_format_1_opens_whole(here, capsys):
    shutil.copytree(FIXTURE, "run")
    stored = config(here / "run")
    assert lab("eval run --json --episodes 2") == 0
    assert json.loads(capsys.readouterr().out)["returns"] == pytest.approx(stored["evaluation"]["returns"], rel=1e-3)
    assert lab("compare run") == 0
    model = ppo_lab.PPO.resume("run", total_timesteps=96, allow_changed_variant=True)
    assert [
        {int(state["step"]) for state in each.state.values()}
        for each in model._lab_parts.trainer.optimizers.all(model.policy)
    ] == [{3}, {3}]
    assert model.env.obs_rms.count == pytest.approx(96 + 2, abs=0.01)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_from_a_gpu_carries_on_here(tmp_path, monkeypatch, engine):
    with monkeypatch.context() as patch:  # every tensor is written as lying on a GPU
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        interrupt(on_tensors(engine=engine, variant="ppo_split_optim"), tmp_path, 288)
        with zipfile.ZipFile(path := checkpoints_of(tmp_path)[0]) as members:
            state = torch.load(members.open("lab/checkpoint.pt"), "cpu")
        state["running"] |= {"device": "cuda", "generator": torch.zeros(16, dtype=torch.uint8)}
        state["generators"]["torch"][1:] = [torch.zeros(16, dtype=torch.uint8)]
        torch.save(state, tmp_path / "state.pt")
    with_state(path, (tmp_path / "state.pt").read_bytes())
    stored = config(tmp_path)
    stored["settings"]["device"] = "cuda"
    (tmp_path / "config.json").write_text(json.dumps(stored))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = ppo_lab.PPO.resume(tmp_path)
    assert (model.device.type, model.num_timesteps, model._n_updates) == ("cpu", 288, 12)


_DAMAGE = st.tuples(st.floats(0, 1), st.integers(0, 40), st.binary(max_size=8))
_JUNK = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture
def _short_episodes(monkeypatch):
    """Evaluating the stored run takes most of a second with Pendulum's own 200 steps."""
    monkeypatch.setattr(gymnasium.spec("Pendulum-v1"), "max_episode_steps", 5)


@pytest.mark.slow
@pytest.mark.usefixtures("_short_episodes", "auto_is_eager")
@pytest.mark.parametrize("name", ["config.json", "checkpoints/*.zip", "model.zip", "vecnormalize.pkl", "episodes.csv"])
def test_damaged_files_never_give_a_traceback(here, name):
    @given(_DAMAGE)
    def check(damage):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(FIXTURE, "run")
        for path in (here / "run").glob(name):
            data = path.read_bytes()
            place = int(damage[0] * len(data))
            path.write_bytes(data[:place] + damage[2] + (data[place + damage[1] :] if damage[1] < 35 else b""))
        assert {lab("eval run --episodes 1"), lab("resume run --total-timesteps 65 --allow-changed-variant")} <= {0, 2}

    check()


@pytest.mark.usefixtures("_short_episodes", "auto_is_eager")
def test_a_config_with_unfit_values_never_gives_a_traceback(here, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    stored = config(FIXTURE)
    places = [(key,) for key in stored]
    places += [(key, inner) for key in ("settings", "recording", "command", "evaluation") for inner in stored[key]]

    @given(st.lists(st.tuples(st.sampled_from(places), _JUNK), min_size=1, max_size=3))
    def check(changes):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(FIXTURE, "run")
        changed = config(FIXTURE)
        for (*outer, key), value in sorted(changes, key=lambda change: -len(change[0])):
            (changed[outer[0]] if outer else changed)[key] = value
        (here / "run/config.json").write_text(json.dumps(changed))
        lines = ("compare run", "eval run --episodes 1", "resume run --total-timesteps 65 --allow-changed-variant")
        assert set(map(lab, lines)) <= {0, 2}

    check()


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("[" * 100_000, "damaged"),
        (" " * 2**21, "1 MiB"),
        ('{"format": 1, "a": ' + "[" * 40 + "]" * 40 + "}", "limit of 32"),
    ],
    ids=["endless", "large", "deep"],
)
def test_a_config_has_limits(here, capsys, text, limit):
    write(here / "run/config.json", text)
    assert lab("resume run") == 2
    assert limit in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_says_how_to_resume_and_the_lock_goes_with_its_holder(here, capsys, number):
    folder = here / "runs/CartPole-v1/a/seed-0"
    with started(f"train {QUICK} --name a --total-timesteps 1e9") as process:
        wait_for(lambda: (folder / "config.json").exists() and len(episodes(folder)) > 20)
        assert lab(f"resume {folder}") == 2
        assert "in use by another process" in capsys.readouterr().err
        process.send_signal(number)
        assert "ppo-lab resume runs/CartPole-v1/a/seed-0\n" in process.communicate(timeout=60)[1]
    assert (process.returncode, config(folder)["status"]) == (128 + number, "interrupted")
    saved = read_checkpoint(checkpoints_of(folder)[0])["timesteps"]
    assert 0 < saved >= config(folder)["timesteps"] - 32
    assert lab(f"resume {folder} --total-timesteps {saved + 32}") == 0


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(here):
    stubborn = "import time\ndef make():\n  while True:\n    try: print(flush=True); time.sleep(99)"
    stubborn += "\n    except KeyboardInterrupt: pass"
    write(here / "stubborn.py", stubborn)
    with started(f"train {QUICK} --callback stubborn:make") as process:
        for _ in range(2):
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


def test_the_library_installs_no_signal_handler(tmp_path):
    def handlers(_=None):
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    before, seen = handlers(), []
    build().learn(32, Hooks(end=lambda _: seen.append(handlers())), run_dir=tmp_path)
    assert seen == [before]


@pytest.mark.slow
def test_a_killed_run_loses_one_interval_at_most(tmp_path):
    found = kills.kill_and_resume(2, tmp_path)
    assert (found["resumed"], found["same"]) == (2, True)
    assert found["most_lost"] <= kills.INTERVAL


@pytest.mark.parametrize("engine", ENGINES)
def test_a_dropped_model_is_freed(tmp_path, engine):
    model = on_tensors(engine=engine, variant="ppo_split_optim").learn(48, run_dir=tmp_path)
    held = [
        weakref.ref(each)
        for each in (model, model.policy, model.rollout_buffer, model.env, model._lab_parts.trainer.divergence)
    ]
    del model
    gc.collect()
    assert [each() for each in held] == [None] * 5


@pytest.mark.slow
def test_memory_is_flat():
    for early, late in (leaks.long_run(60_000), leaks.many_models(30, n_epochs=1)):
        assert late - early < 60  # thirty models that stayed would hold over 100 MiB


def test_a_container_limits_the_rollout(tmp_path, monkeypatch):
    for name, text in {"memory.max": 2**30, "memory.current": 2**29, "memory.stat": "inactive_file 0"}.items():
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr("ppo_lab.utils.cgroups._ROOT", tmp_path)
    monkeypatch.setattr("ppo_lab.utils.cgroups._MEMBERSHIP", write(tmp_path / "membership", "0::/\n"))
    with pytest.raises(UsageError, match=r"needs 0\.9 GiB, and 0\.5 GiB are free on cpu\. Lower n_steps"):
        build(n_steps=5_000_000)


def test_another_environment_or_normaliser_is_refused(tmp_path):
    env = ppo_lab.make_env("CartPole-v1", normalize={"clip_obs": 1})
    ppo_lab.PPO("MlpPolicy", env, **SMALL).learn(
        16, Hooks(end=lambda _: setattr(env, "training", False)), run_dir=tmp_path
    )
    for name, message in (("CartPole-v0", "trained on CartPole-v1"), ("CartPole-v1", "had other settings")):
        with pytest.raises(UsageError, match=message):
            ppo_lab.PPO.resume(tmp_path, ppo_lab.make_env(name, normalize=True))
    model = ppo_lab.PPO.resume(tmp_path, total_timesteps=3.2e1, callback=[])
    assert (model.env.training, model.env.clip_obs) == (False, 1)
    model.set_env(ppo_lab.make_env("CartPole-v0"))
    model.learn(16, run_dir=tmp_path, reset_num_timesteps=False)
    assert ppo_lab.PPO.resume(tmp_path, callback=[]).env.get_attr("spec")[0].id == "CartPole-v0"


def test_tensor_episodes_that_restart_say_so(tmp_path, caplog):
    env = VecMonitor(ppo_lab.make_env("CartPole-v1", 2, backend="tensor"))
    ppo_lab.PPO("MlpPolicy", env, **SMALL).learn(32, run_dir=tmp_path)
    assert ppo_lab.PPO.resume(tmp_path, total_timesteps=64).num_timesteps == 64
    assert "Episodes restart" in caplog.text


def test_copies_and_later_models_are_kept(tmp_path):
    model = on_tensors().learn(48, run_dir=tmp_path)
    copies = [shutil.copy(checkpoints_of(tmp_path)[1], tmp_path / f"checkpoints/step-{name}.zip") for name in "ab"]
    model.learn(96, run_dir=tmp_path, reset_num_timesteps=False, checkpoint_seconds=None)
    assert ppo_lab.PPO.resume(tmp_path, total_timesteps=96)._num_timesteps_at_start == 48
    assert gap(ppo_lab.PPO.load(tmp_path / "until-144-model.zip"), model) == 0
    assert all(path.exists() for path in copies)


def test_variants_are_found_from_another_folder_and_among_plus_signs(here, monkeypatch):
    write(here / "variants/spo.py", DUAL_CLIP)
    assert lab(f"train {QUICK} --variant spo+ppo_split_optim --name a+b") == 0
    monkeypatch.chdir(here / "runs")
    assert lab("resume CartPole-v1/a+b/seed-0 --total-timesteps 96") == 0
    shutil.rmtree(here / "variants")
    assert lab("resume CartPole-v1/a+b/seed-0 --total-timesteps 128") == 0


def test_what_sb3_scripts_do_works_with_a_run_folder(tmp_path):
    class Own(ppo_lab.PPO):
        def save(self, path):
            super().save(os.fspath(path))

    def step(hooks):
        hooks.model.ep_success_buffer.append(torch.tensor(True))
        return hooks.n_calls < 40

    build(Own, rollout_buffer_class=type("Mine", (RolloutBuffer,), {})).learn(math.inf, Hooks(step), run_dir=tmp_path)
    assert config(tmp_path)["status"] == "stopped"
    assert len(episodes(tmp_path)) > 9
