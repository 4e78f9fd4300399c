"""Experiment files, sweeps in parts, and the names of their folders."""

import io
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import ppo_lab
from ppo_lab.cli.arm_folders import in_folders
from ppo_lab.cli.commands.train import read_run_spec
from ppo_lab.cli.documents import as_yaml, read_document
from ppo_lab.cli.experiment_file import ExperimentFile
from ppo_lab.cli.progress import TimeLeft
from tests.cli.helpers import QUICK, lab
from tests.files import DUAL_CLIP, arms, config, episodes, write
from tests.helpers import gap

pytestmark = pytest.mark.usefixtures("here", "sweeps_here", "auto_is_eager")
FILE = "env: CartPole-v1\nn_steps: 32\nbatch_size: 32\nn_epochs: 1\ntotal_timesteps: 64\neval_episodes: 1\n"
WRAPPER = "import gymnasium\nclass Scale(gymnasium.RewardWrapper):\n    def reward(self, r):\n        return {} * r\n"


def runs(root):
    return sorted(str(path.parent.relative_to(path.parents[2])) for path in root.glob("*/*/*/config.json"))


def are_alike(one, other):
    models = (ppo_lab.PPO.load(each / "model.zip") for each in (one, other))
    return gap(*models) == 0 and episodes(one) == episodes(other)


def spec_of(here, text, line=""):
    return read_run_spec(shlex.split(line), "", file=ExperimentFile(write(here / "a.yml", text)))


def test_only_a_run_without_a_preset_is_told_of_one(capsys):
    assert lab(f"sweep {QUICK} --preset cleanrl --seeds 1") == 0
    assert "have their defaults" not in capsys.readouterr().out
    assert lab(f"train {QUICK}") == 0
    assert "have their defaults" in capsys.readouterr().out


def test_an_accent_names_one_folder_however_it_is_stored(here):
    assert spec_of(here, FILE + "name: e\u0301tude").name == spec_of(here, FILE + "name: \xe9tude").name == "\xe9tude"


def test_a_name_that_the_locale_cannot_write_gets_one_line(here, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert lab("sweep --env CartPole-v1 --name \xe9tude --dry-run") == 2
    assert capsys.readouterr().err == "error: ascii cannot hold '\\xe9'. In such a locale, set PYTHONUTF8=1.\n"


def test_a_file_asks_for_the_same_arm_as_its_flags(here):
    text = (
        "env: Pendulum-v1\nvariant: ppo_dual_clip\ndual-clip: 2\nnormalize: yes\nenv_kwargs: {g: 9}\nnet_arch: [8, 8]"
    )
    line = "--env Pendulum-v1 --variant ppo_dual_clip --dual-clip 2 --normalize --env-kwargs dict(g=9) --net-arch 8,8"
    ours, flagged = spec_of(here, text), read_run_spec(line.split(), "")
    assert (ours.request_hash, ours.name) == (flagged.request_hash, flagged.name)


def test_flags_win_also_under_another_name(here):
    text = "env: CartPole-v1\nvariant: ppo_dual_clip\ndual_clip: 2\nnet_arch: [8]\ngamma: 0.5\nseed: 1\nenv_seed: 9"
    found = spec_of(here, text, "--gamma 0.9 --variant spo --seed 2 --policy-kwargs dict(net_arch=[4])").settings
    assert [found[name] for name in ("gamma", "variant_kwargs", "net_arch", "env_seed")] == [0.9, None, None, None]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learning_rat: 1", "Did you mean 'learning_rate'"),
        ("gamma: 7", "gamma must be"),
        ("gamma: [0.9, 0.8]", "Expected a number"),
        ("n-steps: 8", "repeats n_steps"),
        ("variant: nope", "Unknown variant"),
        ("preset: nope", "Unknown preset"),
        ("init_from: nope.zip", "nope.zip"),
        ("seeds: 3", "seeds is for sweep"),
        ("track: neptune", "wandb or mlflow"),
        ("name: 1e5", "Expected text"),
        ("policy_kwargs: __import__('os').mkdir('made')", "not allowed"),
        ("wrappers: [{'os:mkdir': {path: made}}]", "not allowed"),
        ("activation: os:getpid", "not allowed"),
        ("gamma: !!python/object/apply:os.mkdir [made]", "constructor"),
    ],
)
def test_a_mistake_is_reported_with_its_line(here, capsys, line, message):
    write(here / "a.yml", f"{FILE}{line}\n")
    assert lab("train --config a.yml") == 2
    assert (error := capsys.readouterr().err).startswith("error: a.yml, line 7: ")
    assert message in error
    assert [path.name for path in here.iterdir()] == ["a.yml"]


def test_a_file_cannot_name_any_function_as_its_environment(here, capsys):
    write(here / "a.yml", "env: os:mkdir\nenv_kwargs: {path: made}")
    assert lab("train --config a.yml") == 2
    assert "line 1: env: calling os:mkdir is not allowed" in capsys.readouterr().err
    assert not (here / "made").exists()


@given(st.dictionaries(st.text("ab"), st.text("019e.-_:+yno~ ", max_size=5) | st.floats(allow_nan=False), min_size=1))
def test_what_is_written_is_read_back(here, values):
    assert read_document(write(here / "a.yml", as_yaml(values))) == values


def test_a_runs_file_repeats_it_elsewhere_from_its_own_copies(here, monkeypatch, capsys):
    write(here / "a/variants/floored.py", DUAL_CLIP)
    write(here / "a/scaled_once.py", WRAPPER.format(3))
    write(here / "a/p.yml", "default: {gamma: 0.8, n_envs: 2}")
    monkeypatch.chdir(here / "a")
    line = (
        f"{QUICK} --variant floored --floor 1.001 --wrappers scaled_once:Scale --preset p.yml --learning-rate lin_.01"
    )
    assert lab(f"sweep {line} --seeds 2") == 0
    first = shutil.move(here / "a/runs/CartPole-v1/floored/seed-1", here / "kept")
    write(here / "b/scaled_once.py", WRAPPER.format(50))
    monkeypatch.chdir(here / "b")
    shutil.rmtree(here / "a")
    assert lab("train --config ../kept/experiment.yml --name again") == 0
    assert lab("sweep --config ../kept --dry-run --runs-dir dry") == 0
    assert lab("", *shlex.split(capsys.readouterr().out.splitlines()[-1])[1:]) == 0
    assert are_alike(first, here / "b/dry/CartPole-v1/floored/seed-1")
    again = here / "b/runs/CartPole-v1/again/seed-1"
    assert are_alike(first, again)
    assert config(first)["arm"] == config(again)["arm"]
    assert (first / "experiment.yml").read_bytes() == (again / "experiment.yml").read_bytes()


def test_an_extended_runs_file_has_the_new_total(here):
    assert lab(f"train {QUICK} --name a") == lab("resume runs/CartPole-v1/a/seed-0 --total-timesteps 96") == 0
    text = (here / "runs/CartPole-v1/a/seed-0/experiment.yml").read_text()
    assert yaml.safe_load(text)["total_timesteps"] == 96
    assert "resumed at step 64" in text


def test_parts_share_out_a_files_runs_and_are_safe_to_repeat(here, sweeps_here):
    write(here / "w.py", WRAPPER.format(2))
    write(here / "a.yml", f"{FILE}wrappers: [[], [w:Scale]]\nnet_arch: [4, 4]\nseeds: 2\n")
    assert lab("sweep --config a.yml --part 1/3") == lab("sweep --config a.yml --part 1/3") == 0
    assert runs(here / "runs") == ["ppo,wrappers=w-Scale/seed-0"]
    assert lab("sweep --config a.yml --part 0/3") == lab("sweep --config a.yml --part 2/3") == 0
    assert len(runs(here / "runs")) == len(sweeps_here) == 4
    assert lab("sweep --config a.yml --part 3/3") == 2


def test_a_dry_runs_commands_train_the_sweep(here, capsys, sweeps_here):
    write(here / "a.yml", FILE.replace("CartPole", "Pendulum") + "env_kwargs: [{g: 3}, {g: -4.5}]\nn_envs: 2\nseeds: 2")
    line = "sweep --config a.yml --ent-coef -1e-3 --no-normalize --part 1/2 --wrappers"
    wrapper = "{'gymnasium.wrappers:TimeLimit': {'max_episode_steps': 9}}"
    assert lab(line, wrapper, "--dry-run") == 0
    for command in capsys.readouterr().out.splitlines():
        assert not (words := shlex.split(command, comments=True)) or lab("", *words[1:]) == 0
    assert lab(line, wrapper) == 0
    assert sweeps_here == []
    assert lab(line, wrapper, "--runs-dir", "swept") == 0
    assert runs(here / "runs") == runs(here / "swept") == [f"ppo,env_kwargs=g=-4.5/seed-{seed}" for seed in (0, 1)]
    assert are_alike(*(here / root / "Pendulum-v1/ppo,env_kwargs=g=-4.5/seed-1" for root in ("runs", "swept")))


def test_arms_keep_their_folders_whatever_is_swept_beside_them(here, capsys, sweeps_here):
    line = f"sweep {QUICK} --eval-episodes 1 --seeds 1 --gamma"
    assert lab(f"{line} 0.9") == 0
    assert "[1/1] seed 0, evaluation " in capsys.readouterr().out
    assert lab(f"{line} 0.9 0.8") == lab(f"{line} 0.7") == lab(f"train {QUICK} --gamma 0.9") == 0
    full = "ppo,batch_size=32,gamma={},n_epochs=1,n_steps=32,total_timesteps=64"
    assert runs(here / "runs") == [f"{full.format(0.7)}/seed-0", "ppo,gamma=0.8/seed-0", "ppo/seed-0", "ppo/seed-1"]
    assert len(sweeps_here) == 3
    assert lab("compare --baseline ppo") == 0
    assert list(arms(here)) == [full.format(gamma) for gamma in (0.9, 0.7, 0.8)]
    assert in_folders([read_run_spec(["--env", "CartPole-v1"], "")], False, False)[0].name.startswith("ppo,")


def test_a_sweep_stored_under_its_full_name_is_recognised(sweeps_here):
    assert lab(f"train {QUICK}") == lab(f"sweep {QUICK} --seeds 1") == 0
    assert sweeps_here == []


def test_sweeps_that_start_at_once_agree_on_their_folders():
    specs = [read_run_spec(f"--env CartPole-v1 --gamma 0.{digit}".split(), "") for digit in (5, 6)] * 8
    with ThreadPoolExecutor(len(specs)) as pool:
        names = list(pool.map(lambda spec: in_folders([spec], True, True)[0].name, specs))
    assert names == names[:2] * 8
    assert names[0] != names[1]


def test_a_search_is_read_from_a_file(here):
    pytest.importorskip("optuna")
    write(here / "a.yml", f"{FILE}trials: 2\nseeds: 1\nmetric: last:2\nsearch:\n  gamma: uniform(0.5, 0.6)\n")
    assert lab("tune --config a.yml") == 0
    assert 0.5 <= yaml.safe_load((here / "best.yml").read_text())["CartPole-v1"]["gamma"] <= 0.6


def test_the_time_left(monkeypatch):
    monkeypatch.setattr("ppo_lab.cli.progress.time", type("Clock", (), {"monotonic": iter([0, 10]).__next__}))
    left = TimeLeft()
    assert [left.text(steps, 1000) for steps in (100, 200)] == ["", ", 0:01:20 left"]
