"""The benchmarks still run. Their times are not judged here."""

import pytest
import stable_baselines3 as sb3

import ppo_lab
from benchmarks.gpu import device_bound, isolated_tests, launches, parts
from benchmarks.speed import backends, checks, replicas
from tests.helpers import ROOT, python

pytestmark = pytest.mark.slow


def test_the_gpu_check_runs_in_rehearsal(tmp_path):
    python("-m", "benchmarks.gpu_check", "--rehearse", "--report", tmp_path / "report.md", cwd=ROOT)
    report = (tmp_path / "report.md").read_text()
    assert "no GPU" in report
    assert "Tensor CartPole with 8 replicas" in report
    assert report.index("Tensor CartPole") < report.index("The best bound") < report.index("## Tests")
    assert "Tests: 8 passed, 0 failed" in report
    assert [report.count(f"| {name} |") for name in ("SB3", "eager", "rehearsal", "rsl_rl")] == [2, 2, 3, 1]


def test_the_gpu_tests_are_collected_without_the_extras():
    extras = "ale_py cv2 mujoco Box2D jax gymnax zmq msgspec ray optuna wandb mlflow onnxruntime imageio pygame"
    for_tests = "array_api_compat lightning minigrid mpe2 pettingzoo supersuit"
    hiding = f"import sys, pytest; sys.modules.update(dict.fromkeys('{extras} {for_tests}'.split()))"
    said = python(
        "-c", f"{hiding}; sys.exit(pytest.main('tests -m gpu --collect-only -q -p no:nbmake'.split()))", cwd=ROOT
    )
    assert "test_three_updates_agree_with_eager" in said.stdout


SPOILING = """
import os, sys

def test_fails():
    sys.spoiled = True
    assert 1 == 2

def test_after_a_failure():
    assert not hasattr(sys, "spoiled")

def test_crashes():
    os._exit(7)

def test_after_a_crash():
    print('{"test": "not a result"}')
"""


def test_a_failed_gpu_test_cannot_spoil_later_ones(tmp_path):
    (tmp_path / "test_spoiling.py").write_text(SPOILING)
    tests, outcomes = isolated_tests.collect(tmp_path, []), []
    isolated_tests.run(tmp_path, tests, 1, outcomes.append)
    assert [outcome.test for outcome in outcomes] == tests
    assert [outcome.result for outcome in outcomes] == ["failed", "passed", "failed", "passed"]
    assert "assert 1 == 2" in outcomes[0].detail
    assert "status 7" in outcomes[2].detail


def test_a_failed_timing_is_reported_and_the_rest_go_on(tmp_path, monkeypatch):
    def measure(module, contender, **request):
        if contender == "sb3":
            raise RuntimeError("out of luck")
        assert "out of luck" in (tmp_path / "report.md").read_text()
        return {"rate": 1234, "step_us": 1, "minibatch_us": 2, "gpu_mib": None, "peak_mib": 3}

    monkeypatch.setattr(parts, "in_own_process", measure)
    report = parts.Report(tmp_path / "report.md")
    parts.time_training(report, rehearse=True)
    assert (report.failures, (tmp_path / "report.md").read_text().count("1,234")) == (2, 4)


def test_the_best_bound_outweighs_a_narrow_exception():
    ratios = {10: 3.0, 20: 0.9, 30: 1.5, 40: 0.5, 50: 0.2}
    assert device_bound.best_bounds([{"size": size, "cpu": cpu, "gpu": 1} for size, cpu in ratios.items()]) == (30, 40)


def test_graphs_need_few_launches_and_one_wait_a_step():
    assert launches.figures(ppo_lab.PPO, "CartPole-v1", engine="rehearsal") == [1, 1, 4, 0]
    assert launches.figures(ppo_lab.PPO, "CartPole-v1", engine="rehearsal", target_kl=1e9) == [1, 1, 4, 1]
    assert min(launches.figures(sb3.PPO, "CartPole-v1")) > 4


def test_the_backends_benchmark_runs():
    assert [len(rates) for rates in backends.rates("cartpole-8", ["DummyVecEnv", "workers"], 3, 2).values()] == [2, 2]


def test_the_timed_parts_of_training_are_still_called():
    found = checks.measure("cartpole-8", "tensor", "ppo", updates=10)
    assert found["first_ms"] > 0 < found["share"]
    assert set(found["engines"].values()) == {"cpu_graph"}
    assert replicas.measure("CartPole-v1", 8, 1, engine="eager")["logging"] > 0
