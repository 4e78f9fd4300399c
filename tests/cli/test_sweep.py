import signal
import subprocess
import sys

import mlflow
import pytest

import ppo_lab
from tests.cli.helpers import QUICK, lab
from tests.files import DUAL_CLIP, config, write
from tests.helpers import gap
from tests.processes import isolated, on_ray, started, wait_for

pytestmark = pytest.mark.slow

# Dies at the given step, once for each seed in `seeds`.
MORTAL = """
import os, signal
from stable_baselines3.common.callbacks import BaseCallback

class Die(BaseCallback):
    def _on_step(self):
        mark = {mark!r} + str(self.model.seed)
        if self.num_timesteps == {step} and self.model.seed in {seeds} and not os.path.exists(mark):
            open(mark, "w").write(__file__)
            os.kill(os.getpid(), signal.SIGKILL)
        return True
"""


def folders(root):
    return sorted(
        str(path.parent.relative_to(root / "runs/CartPole-v1")) for path in root.glob("runs/*/*/*/config.json")
    )


def test_variants_are_crossed_with_flags_and_seeds(here, capsys):
    line = "--variant ppo --variant ppo_split_optim --critic-n-epochs 1 2"
    line += " --normalize --no-normalize --gamma 0.99 .99 --seed 3 7"
    assert lab(f"sweep --env CartPole-v1 {line} --dry-run") == 0
    head, *listed = capsys.readouterr().out.splitlines()
    assert head == "# 6 arms by 2 seeds: 12 runs to do, 0 finished already."
    assert sum("--name ppo_split_optim,critic_n_epochs=2,normalize --seed 7" in line for line in listed) == 1
    assert not (here / "runs").exists()


@pytest.mark.parametrize(
    "line",
    [
        "--gamma 0.9 7",
        "--variant ppo nope",
        "--seeds 0",
        "--env Nope-v1",
        "--variant ppo_dual_clip --dual-clip 0.5",
        "--eval-episodes 5 10",
        "--jobs 0",
        "--gpus-per-run 1",
        "--seed 1 --seeds 2",
    ],
)
def test_a_mistake_in_any_value_shows_before_any_run(here, line):
    assert lab(f"sweep {QUICK} {line}") == 2
    assert not (here / "runs").exists()


def test_a_sweep_outlasts_a_failure_and_then_does_only_what_is_left(here, capsys):
    write(here / "mortal.py", MORTAL.format(mark=str(here / "died"), step=40, seeds=[1]))
    write(here / "variants/mine.py", DUAL_CLIP)
    line = f"sweep {QUICK} --variant mine --seeds 3 --jobs 2 --callback mortal:Die --checkpoint-steps 32"
    assert lab(line) == 1
    said = capsys.readouterr()
    assert "seed-1: Its process was killed by SIGKILL" in said.out
    assert "1 of 3 runs failed" in said.err
    stored = config(next(here.glob("runs/*/*/seed-1")))
    assert (stored["status"], stored["error"]) == ("failed", "Its process was killed by SIGKILL.")
    assert lab(line) == 0
    assert "1 runs to do, 2 finished already" in capsys.readouterr().out
    [arm] = here.glob("runs/CartPole-v1/*")
    assert "from step 32" in (arm / "seed-1.log").read_text()
    assert lab(f"train {QUICK} --variant mine --seed 2 --name alone --callback mortal:Die") == 0
    assert gap(*(ppo_lab.PPO.load(arm.with_name(name) / "seed-2/model.zip") for name in (arm.name, "alone"))) == 0
    write(here / "variants/mine.py", DUAL_CLIP + "# changed\n")
    assert lab(line) == 1
    assert "another source" in capsys.readouterr().out


def test_a_forked_run_is_the_run_that_train_makes_and_compiles_nothing_again(here):
    variant = "ppo_layer_norm --normalize"
    assert lab(f"train {QUICK} --variant {variant} --seed 1 --name alone") == 0
    with started(f"sweep {QUICK} --variant {variant} --seed 0 1 --jobs 1 --runs-dir swept") as process:
        assert process.wait(timeout=120) == 0
    [log] = here.glob("swept/*/*/seed-1.log")
    assert "Compiling" not in log.read_text()
    folders = log.with_suffix(""), here / "runs/CartPole-v1/alone/seed-1"
    assert gap(*(ppo_lab.PPO.load(folder / "model.zip") for folder in folders)) == 0


def test_an_interrupted_sweep_saves_its_runs(here):
    with started("sweep --env CartPole-v1 --total-timesteps 1e9 --seeds 3 --jobs 2") as process:
        wait_for(
            lambda: len(folders(here)) == 2 and all(path.stat().st_size > 99 for path in here.rglob("episodes.csv"))
        )
        process.send_signal(signal.SIGINT)
        assert "run the same command again" in process.communicate(timeout=60)[1]
    assert [config(here / "runs/CartPole-v1" / name)["status"] for name in folders(here)] == ["interrupted"] * 2


def test_a_sweep_on_ray_gives_the_same_weights_and_survives_a_killed_worker(here, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store := f"sqlite:///{here}/tracked.db")
    write(here / "tools/mortal.py", MORTAL.format(mark=str(here / "died"), step=40, seeds=[1]))
    write(here / "ideas/mine.py", f"import neighbour\n{DUAL_CLIP}")
    write(here / "ideas/neighbour.py", "")
    ppo_lab.PPO("MlpPolicy", "CartPole-v1").save("start")
    line = f"sweep {QUICK} --variant ideas/mine.py --seeds 2 --callback tools.mortal:Die --device cpu --init-from start"
    on_ray(f"{line} --gpus-per-run 0.5 --runs-dir from-ray --track mlflow")
    tracked = mlflow.MlflowClient(store).search_runs(["0"])
    assert sorted((run.data.params["seed"], run.info.status) for run in tracked) == [(x, "FINISHED") for x in "01"]
    assert all("train/loss" in run.data.metrics for run in tracked)
    assert not (here / "died1").read_text().startswith(str(here))  # the worker ran the copy that travelled
    assert lab(line) == 0
    assert len(folders(here)) == 2
    for name in folders(here):
        both = [here / root / "CartPole-v1" / name for root in ("runs", "from-ray")]
        assert gap(*(ppo_lab.PPO.load(folder / "model.zip") for folder in both)) == 0
        assert config(both[0])["arm"] == config(both[1])["arm"]
    assert lab(f"resume {both[1]} --total-timesteps 96") == 0


def test_a_presets_option_goes_to_the_variants_that_have_it(here, capsys):
    write(here / "mine.yml", "default: {critic_learning_rate: 1e-3}")
    assert lab("sweep --env CartPole-v1 --preset mine.yml --variant ppo ppo_split_optim --dry-run") == 0
    assert "2 arms" in capsys.readouterr().out


def test_a_cluster_that_is_not_there_is_an_error(here):
    line = f"-m ppo_lab sweep {QUICK} --ray 127.0.0.1:6399"
    done = subprocess.run(isolated(sys.executable, *line.split()), capture_output=True, text=True, timeout=100)
    assert done.returncode == 2
    assert "Cannot make a connection to Ray at 127.0.0.1:6399" in done.stderr


def test_a_stored_sweep_keeps_its_backend_when_its_preset_moves_to_workers(here, sweeps_here, capsys):
    for more, seeds in (("", 1), (", backend: workers", 2)):
        (here / "mine.yml").write_text(f"default: {{gamma: 0.9{more}}}")
        assert lab(f"sweep {QUICK} --engine eager --preset mine.yml --seeds {seeds}") == 0
    assert "1 runs to do, 1 finished already" in capsys.readouterr().out
    assert len({config(folder)["arm"] for folder in sweeps_here}) == 1
