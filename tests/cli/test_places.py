"""How a sweep's runs share a machine's cores and GPUs. Names stand in for the GPUs."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch

from ppo_lab.cli.commands import tune
from ppo_lab.cli.sweeping.jobs import SweepJob
from ppo_lab.cli.sweeping.places import Place, Places, visible_gpus
from tests.cli.helpers import QUICK, lab
from tests.files import write

EIGHT = list("01234567")


def jobs(count=100, **given):
    return [SweepJob(given, "ppo", Path(str(given), str(seed)), 1, True, None) for seed in range(count)]


def started(places, waiting):
    return [place for job in waiting if (place := places.take(job)) is not None]


@pytest.mark.parametrize("given", [{"device": "cuda"}, {"engine": "cuda_graph"}])
def test_by_default_each_gpu_gets_one_run_and_its_share_of_the_cores(given):
    places, waiting = Places(64, EIGHT, None, 100), jobs(**given)
    assert started(places, waiting) == [Place(8, gpu) for gpu in EIGHT]
    places.give_back(waiting[5])
    assert started(places, waiting[8:]) == [Place(8, "5")]


def test_more_jobs_are_spread_evenly():
    assert Counter(started(Places(64, EIGHT, 16, 100), jobs(device="cuda"))) == {Place(4, gpu): 2 for gpu in EIGHT}


@pytest.mark.parametrize(("gpus", "given"), [([], {}), (EIGHT, {"device": "cpu"}), (EIGHT, {"engine": "cpu_graph"})])
def test_runs_on_the_cpu_get_a_core_each(gpus, given):
    assert started(Places(64, gpus, None, 100), jobs(**given)) == [Place(1, None)] * 64


@pytest.mark.parametrize(("is_on_gpu", "more"), [(True, 0), (False, 56)])
def test_under_auto_the_first_run_shows_what_its_arm_needs(is_on_gpu, more):
    places, waiting = Places(64, EIGHT, None, 100), jobs()
    assert [place.gpu for place in started(places, waiting)] == EIGHT
    places.note_device(waiting[0], is_on_gpu)
    assert len(started(places, waiting[8:])) == more


def test_a_named_gpu_is_left_to_the_run_and_counts_as_taken():
    places = Places(64, ["4", "6"], None, 100)
    assert [place.gpu for place in started(places, jobs(device="cuda:0") + jobs(device="cuda"))] == [None, "6"]


def test_only_the_visible_gpus_are_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-8a2f,-1")
    assert visible_gpus() == ["5", "GPU-8a2f"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert visible_gpus() == ["0", "1"]


def test_a_new_search_has_a_trial_for_each_gpu_and_a_stored_one_keeps_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("ppo_lab.cli.sweeping.places.visible_gpus", lambda: EIGHT)
    assert (tune._default_at_once(tmp_path), tune._default_at_once(tmp_path / "new")) == (4, 8)
    monkeypatch.setattr("ppo_lab.cli.sweeping.places.visible_gpus", list)
    assert (tune._default_at_once(tmp_path / "new"), tune._default_at_once(tmp_path / "newer")) == (8, 4)


NOTING = """
import json, os, gymnasium
def make(folder):
    with open(f"{folder}/{os.getpid()}.json", "w") as file:
        json.dump([os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_PREALLOCATE")], file)
    return gymnasium.make("CartPole-v1")
"""


@pytest.mark.slow
def test_each_process_of_a_sweep_sees_its_own_gpu(here, monkeypatch):
    write(here / "noting.py", NOTING)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setattr("ppo_lab.cli.sweeping.local.visible_gpus", lambda: ["90", "91"])
    line = f"sweep {QUICK.replace('CartPole-v1', 'noting:make')} --seeds 2 --jobs 2 --engine eager --env-kwargs"
    assert lab(line, {"folder": str(here)}) == 0
    assert sorted(json.loads(file.read_text()) for file in here.glob("*.json")) == [["90", "false"], ["91", "false"]]
