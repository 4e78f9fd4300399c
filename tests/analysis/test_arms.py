"""Which runs are one arm: across releases, when a variant's imports change, and with which seeds."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3

import ppo_lab
from ppo_lab.runs import experiment, playing
from ppo_lab.settings import readers, schema
from ppo_lab.variant import loading
from tests.cli.helpers import QUICK, at_step_40, lab
from tests.files import arms, config, write
from tests.helpers import ROOT, gap

pytestmark = pytest.mark.usefixtures("auto_is_eager")
RELEASED_SWEEP = (
    "sweep --env CartPole-v1 --n-envs 2 --n-steps 16 --batch-size 32 --n-epochs 1 --net-arch 4 --total-timesteps 64"
    " --eval-episodes 2 --variant ppo_dual_clip mine.py"
)
IMPORTING = """
import ppo_lab
{statement}
class Mine(ppo_lab.Variant):
    def value_loss(self, batch):
        {lazily}
        return loss(batch)
"""
LOSS = "def loss(batch):\n    return {weight} * (batch.values - batch.returns).square()\n"
# The variant's import, whether it stands in a method, the other files, and the file with the loss.
LAYOUTS = {
    "beside": ("from my_losses import loss", False, {}, "ideas/my_losses.py"),
    "in a method": ("from my_losses import loss", True, {}, "ideas/my_losses.py"),
    "working directory": ("from my_losses import loss", False, {}, "my_losses.py"),
    "star": (
        "from my_tools import *; loss = deep.loss",
        False,
        {"my_tools/__init__.py": "__all__ = ['deep']"},
        "my_tools/deep.py",
    ),
    "computed": (
        "import importlib; loss = importlib.import_module(f'my_tools.{str(1)}st').loss",
        True,
        {"my_tools/__init__.py": ""},
        "my_tools/1st.py",
    ),
    "deeper": (
        "from my_tools.outer import loss",
        False,
        {"my_tools/__init__.py": "", "my_tools/outer.py": "from .inner.deep import loss"},
        "my_tools/inner/deep.py",
    ),
}
FIRST_STATES = """
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
class Keep(BaseCallback):
    def _on_training_start(self):
        np.save(f"first-{self.model.seed}", self.model._last_obs)
    def _on_step(self):
        return True
"""


pytestmark = pytest.mark.usefixtures("sweeps_here")


@pytest.fixture
def later_release(monkeypatch, tmp_path_factory):
    """One more flag and setting, and other comments and docstrings in a built-in variant."""
    monkeypatch.setitem(schema.SETTINGS, "novel", schema.Setting("novel", readers.number, 0.5, ""))
    monkeypatch.setitem(schema.GROUPS, "later", (schema.SETTINGS["novel"],))
    resolved = experiment.model_settings
    monkeypatch.setattr(experiment, "model_settings", lambda *args: resolved(*args) | {"novel": 0.5})
    folder = Path(shutil.copytree(ROOT / "variants", tmp_path_factory.mktemp("release") / "variants"))
    path = folder / "ppo_dual_clip.py"
    path.write_text("# A remark.\n" + path.read_text().replace('"""The ratio', '"""Reworded: the ratio'))
    monkeypatch.setattr(loading, "builtin_folder", lambda: folder)
    return path


@pytest.mark.slow
def test_a_released_sweep_carries_on_in_a_later_release(here, later_release, capsys):
    """Seed 0 of both arms had finished, and seed 1 of the first had been interrupted."""
    shutil.copytree(ROOT / "tests/fixtures/sweep-format-1", here, dirs_exist_ok=True)
    [finished] = here.glob("runs/*/ppo_dual_clip*/seed-0/model.zip")
    before = finished.read_bytes()
    assert lab(f"{RELEASED_SWEEP} --seeds 3") == 0
    said = capsys.readouterr().out
    assert "4 runs to do, 2 finished already" in said
    assert "seed-1, from step 32" in said
    assert finished.read_bytes() == before
    assert gap(ppo_lab.PPO.load(finished), sb3.PPO.load(finished)) == 0

    assert lab("compare") == 0
    assert {name.split(",")[0]: row["seeds"] for name, row in arms(here).items()} == {"mine": "3", "ppo_dual_clip": "3"}
    assert "kept no copy of some of its code" in capsys.readouterr().out

    assert lab(f"{RELEASED_SWEEP} --seeds 1 --dry-run") == 0
    later_release.write_text(later_release.read_text().replace("batch.advantage < 0", "batch.advantage <= 0"))
    assert lab(f"{RELEASED_SWEEP} --seeds 1") == 1


def test_a_later_flag_counts_once_it_is_given(here, later_release):
    from ppo_lab.cli.commands.train import read_run_spec

    requests = [
        read_run_spec(f"--env CartPole-v1 {more}".split(), "").request_hash for more in ("", "--novel .5", "--novel 1")
    ]
    assert requests[0] == requests[1] != requests[2]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_module_that_a_variant_imports_is_part_of_it(here, layout, capsys):
    statement, lazily, others, edited = LAYOUTS[layout]
    write(here / "ideas/mine.py", IMPORTING.format(statement=statement * (not lazily), lazily=statement * lazily))
    for name, text in (others | {edited: LOSS.format(weight=1)}).items():
        write(here / name, text)
    line = f"{QUICK} --variant ideas/mine.py --eval-episodes 1 --name a"
    assert lab(f"sweep {line} --seeds 1") == 0
    [run] = here.glob("runs/*/*/seed-0")
    assert (run / edited.removeprefix("ideas/")).read_text() == LOSS.format(weight=1)

    write(here / edited, LOSS.format(weight=0))
    assert lab(f"sweep {line} --seeds 1") == 1
    assert lab("resume --total-timesteps 96", run) == 2
    assert Path(edited).name in capsys.readouterr().err
    assert lab(f"train {line}") == 0
    assert lab("compare") == 0
    assert len(arms(here)) == 2
    assert gap(*(ppo_lab.PPO.load(path) for path in here.glob("runs/*/*/seed-0/model.zip"))) > 0  # the edit has run

    shutil.rmtree(here / "ideas")
    assert lab("resume --total-timesteps 96", run) == 0  # from its copies


@pytest.mark.slow
def test_a_sweep_starts_no_run_after_its_variant_was_edited(here, capsys):
    edit = "open('my_losses.py', 'a').write('WEIGHT = 2\\n')"
    write(here / "my_losses.py", LOSS.format(weight=1))
    write(here / "mine.py", IMPORTING.format(statement="from my_losses import loss", lazily=""))
    assert lab(f"sweep {QUICK} --variant mine.py --seeds 2 {at_step_40(here, edit)}") == 1
    assert "my_losses.py changed after the sweep began" in capsys.readouterr().out
    assert [path.parent.name for path in here.rglob("model.zip")] == ["seed-0"]


@pytest.mark.slow
@pytest.mark.parametrize("n_older", [0, 1, 2])
def test_compare_names_an_arm_whose_older_runs_did_not_train_its_layers(here, n_older, capsys):
    shutil.copy(ROOT / "tests/fixtures/sweep-format-1/layer_norm.py", here)
    with pytest.warns(UserWarning, match="loads only with that variant"):
        assert lab(f"sweep {QUICK} --net-arch 4 --variant layer_norm.py --seeds 2 --eval-episodes 1") == 0
    for run in sorted(here.glob("runs/*/*/seed-?"))[:n_older]:
        older = {name: value for name, value in config(run).items() if name != "variant_imports"}
        (run / "config.json").write_text(json.dumps(older))
    assert lab("compare") == 0
    assert ("did not train the layers" in capsys.readouterr().out) == (n_older == 1)


def test_two_variants_each_get_the_module_beside_them(here):
    models = []
    for weight in (0, 1):
        write(here / f"{weight}/my_losses.py", LOSS.format(weight=weight))
        path = write(here / f"{weight}/mine.py", IMPORTING.format(statement="from my_losses import loss", lazily=""))
        models.append(ppo_lab.PPO("MlpPolicy", "CartPole-v1", variant=path, n_steps=64, n_epochs=1).learn(64))
    assert [model.logger.name_to_value["train/value_loss"] > 0 for model in models] == [False, True]


@pytest.mark.slow
def test_the_console_script_finds_the_working_directorys_modules(here):
    write(here / "my_losses.py", LOSS.format(weight=1))
    write(here / "variants/mine.py", IMPORTING.format(statement="from my_losses import loss", lazily=""))
    script = "from ppo_lab.cli.main import run; run(['variants'])"
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    said = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, env=env).stdout
    assert f"mine ({here}" in said


def first_states(seed):
    return {row.tobytes() for row in np.load(f"first-{seed}.npy")}


def sb3s_first_states(seed):
    return {row.tobytes() for row in sb3.common.env_util.make_vec_env("CartPole-v1", 4, seed=seed).reset()}


@pytest.mark.parametrize("lines", [["sweep --seeds 2"], ["train", "train"]], ids=["sweep", "train"])
def test_runs_whose_seeds_we_pick_share_no_start_state(here, lines, capsys):
    write(here / "first_states.py", FIRST_STATES)
    for line in lines:
        assert lab(f"{line} {QUICK} --n-envs 4 --callback first_states:Keep") == 0
    assert len(first_states(0) | first_states(1)) == 8
    [second] = here.glob("runs/*/*/seed-1")
    assert first_states(1) == sb3s_first_states(config(second)["settings"]["env_seed"])
    assert lab("compare") == 0
    assert "Not independent" not in capsys.readouterr().out


def test_a_given_seed_keeps_sb3s_rule_and_compare_says_what_that_costs(here, capsys):
    write(here / "first_states.py", FIRST_STATES)
    line = f"{QUICK} --n-envs 4 --callback first_states:Keep"
    assert lab(f"sweep {line} --seed 1 2") == 0
    assert (first_states(1), first_states(2)) == (sb3s_first_states(1), sb3s_first_states(2))
    assert lab(f"train {line} --seed 3 --env-seed 70") == 0
    assert first_states(3) == sb3s_first_states(70)
    assert lab(f"sweep {line} --seed 3 --env-seed 71") == 1
    assert lab("compare") == 0
    assert [row["seeds"] for row in arms(here).values()] == ["3"]
    assert "Not independent" in capsys.readouterr().out


def test_a_run_that_is_resumed_at_step_0_keeps_its_env_seed(here):
    write(here / "first_states.py", FIRST_STATES)
    assert lab(f"train {QUICK} --n-envs 4 --callback first_states:Keep --name a --env-seed 70") == 0
    run = here / "runs/CartPole-v1/a/seed-0"
    max(run.glob("checkpoints/*")).unlink()
    (run / "config.json").write_text(json.dumps(config(run) | {"status": "running"}))
    (here / "first-0.npy").unlink()
    assert lab("resume", run) == 0
    assert first_states(0) == sb3s_first_states(70)


def test_long_evaluations_of_two_seeds_share_no_episode():
    assert playing.seed_for(1, 5000) - playing.seed_for(0, 5000) >= 5000
