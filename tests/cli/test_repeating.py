"""A seed decides the run, and what `tune` writes trains its winner."""

import pytest
import torch

import ppo_lab
from ppo_lab.analysis.run import Run
from tests.cli.helpers import QUICK, lab
from tests.files import config, write
from tests.helpers import ROOT, gap
from tests.toys import IMAGE, Noise

pytestmark = [pytest.mark.usefixtures("sweeps_here"), pytest.mark.filterwarnings("ignore:This model was trained")]
MINE = """
from stable_baselines3.common.callbacks import BaseCallback
class Shrink(BaseCallback):
    def _on_step(self):
        self.model.policy.action_net.weight.data *= 0.99
        return True
def factory():
    return Shrink()
"""


def pictures():
    return Noise(IMAGE)


def model_in(folder):
    [path] = folder.glob("*/*/seed-0/model.zip")
    return ppo_lab.PPO.load(path)


@pytest.mark.parametrize(
    "flags", ["--env CartPole-v1 --net-arch 256,256", f"--env {__name__}:pictures", "--env tests.toys:Careless"]
)
def test_train_and_sweep_give_the_same_bytes_on_any_number_of_threads(here, flags, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    line = f"{QUICK.replace('--env CartPole-v1', flags)} --eval-episodes 0"
    torch.set_num_threads(3)
    assert lab(f"train {line} --runs-dir many") == 0
    assert torch.get_num_threads() == 3
    assert lab(f"sweep {line} --seeds 1 --runs-dir one") == 0
    assert gap(model_in(here / "many"), model_in(here / "one")) == 0


def test_numpys_global_generator_gives_the_same_run_with_any_number_of_workers(here, auto_is_eager):
    for count in (1, 2):
        flags = f"--env tests.toys:Careless --backend workers --n-envs 2 --n-workers {count} --eval-episodes 0"
        assert lab(f"train {QUICK} {flags} --runs-dir {count}") == 0
    assert gap(model_in(here / "1"), model_in(here / "2")) == 0


@pytest.mark.parametrize(
    "flags",
    [
        "--policy MlpLstmPolicy --policy-kwargs dict(lstm_hidden_size=4) --total-timesteps 64 --n-steps 64",
        "--n-steps 32 --total-timesteps 64 --callback mine:factory --normalize --init xavier --clip-range lin_0.2",
    ],
)
def test_the_preset_that_tune_writes_trains_its_winner(here, flags, auto_is_eager):
    pytest.importorskip("optuna")
    write(here / "mine.py", MINE)
    search = "--search learning_rate=log(1e-4,1e-2) --trials 1 --seeds 1"
    assert lab(f"tune --env CartPole-v1 {flags} {search} --name s --eval-episodes 1") == 0
    assert lab("train --env CartPole-v1 --preset best.yml --eval-episodes 0") == 0
    trained, winner = model_in(here / "runs"), model_in(here / "tuning/CartPole-v1/s/best")
    assert (gap(trained, winner), trained.batch_size) == (0, 64)


def test_tune_refuses_at_once_what_a_preset_cannot_hold(here, sweeps_here, capsys):
    pytest.importorskip("optuna")
    assert lab(f"tune {QUICK} --callback copy:copy --search gamma=uniform(0.9,1)") == 2
    assert "A preset cannot hold these flags" in capsys.readouterr().err
    assert not sweeps_here


def test_a_trial_that_falls_behind_after_a_good_first_seed_is_pruned():
    optuna = pytest.importorskip("optuna")
    from ppo_lab.cli.tuning.search import Search, Trial

    search, study, trials = Search({}, None, None, "final", 4), optuna.create_study(direction="maximize"), []
    stored = config(ROOT / "tests/fixtures/run-format-1")
    for scores in ([100] * 4, [100] * 4, [100] * 4, [101, 0, 0, 0]):
        trials.append(trial := Trial(study.ask(), {}))
        while trial.state == "running":
            search._tell(study, trial, Run(ROOT, stored | {"evaluation": {"return": scores[len(trial.runs)]}}))
    assert [(trial.state, len(trial.runs)) for trial in trials] == [*[("complete", 4)] * 3, ("pruned", 2)]


@pytest.mark.parametrize(
    "line",
    [
        *(f"{command} --env CartPole-v1 --n-envs 1e9" for command in ("train", "sweep", "train --backend tensor")),
        "serve --env CartPole-v1 --n-envs 1e9 --bind tcp://127.0.0.1:0",
        "tune --env CartPole-v1 --search gamma=uniform(0.9,1) --trials 1e9 --trials-at-once 1e9",
        "tune --env CartPole-v1 --search gamma=uniform(0.9,1) --seeds 1e30",
        *(f"sweep --env CartPole-v1 --seeds {count}" for count in ("1e30", "1e18")),
        *(f"train --env CartPole-v1 --{flag} 1e30" for flag in ("n-steps", "frame-stack", "eval-episodes", "threads")),
    ],
)
def test_an_absurd_count_gets_one_line_and_no_folder(here, line, capsys):
    assert lab(line) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert not list(here.iterdir())


def test_a_long_name_is_cut_by_bytes(here, auto_is_eager):
    assert lab(f"sweep {QUICK} --seeds 1 --name {'漢' * 100}") == 0
    [folder] = here.glob("runs/*/*")
    assert 190 < len(folder.name.encode()) <= 200


def test_the_presets_entry_is_named_and_so_is_one_for_another_version(here, auto_is_eager, capsys):
    write(here / "zoo.yml", "default: {gamma: 0.9}\nPendulum-v0: {gamma: 0.8}")
    for command in ("train", "sweep --dry-run"):
        assert lab(f"{command} {QUICK} --preset zoo.yml") == 0
        assert "Using the entry default of the preset zoo.yml." in capsys.readouterr().out
    assert lab("train --env Pendulum-v1 --preset zoo.yml") == 2
    assert "no entry for Pendulum-v1, and one for Pendulum-v0" in capsys.readouterr().err
