import gc
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from ppo_lab.compiler import threads
from ppo_lab.engines.captured.cache import GraphCache
from ppo_lab.engines.captured.compiled import _WithPlainLosses
from ppo_lab.engines.table import ENGINES, STAGES

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # for subprocesses: the tests run side by side
_PATH = os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATH))
torch.set_num_threads(1)
# The GPU check must run without the extras.
NEEDS = {"envs/remote": ("zmq", "msgspec", "pygame"), "cli/test_tune.py": ("optuna",), "export": ("onnxruntime",)}
NEEDS |= {"envs/test_mujoco.py": ("mujoco",), "envs/test_multiagent.py": ("pettingzoo", "supersuit", "mpe2")}
NEEDS |= {"envs/test_simulators.py": ("rsl_rl",), "envs/test_adapting.py": ("minigrid", "array_api_compat")}
NEEDS |= {"runs/test_tracking.py": ("wandb", "mlflow"), "cli/test_sweep.py": ("mlflow",)}
collect_ignore = [path for path, modules in NEEDS.items() if not all(map(find_spec, modules))]


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or every full collection would visit all of torch, JAX and Ray
    gc.set_threshold(20_000, 5, 5)  # tracing makes so many objects that collecting took a tenth of the time


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _full_precision_on_gpus(monkeypatch):
    """Under cuDNN's default, TF32, Adam turns rounding errors into whole steps, which would hide any fault."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def _one_thread():
    """More threads than cores make every later test several times slower."""
    yield
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _losses_pause(monkeypatch, request):
    if request.node.get_closest_marker("paused"):
        make = _WithPlainLosses._new_update_step

        def pausing(engine, inputs):
            engine._paused_phases.setdefault(inputs.phase.name, set())
            return make(engine, inputs)

        monkeypatch.setattr(_WithPlainLosses, "_new_update_step", pausing)


@pytest.fixture
def without_cudnn(monkeypatch):
    """A GPU's `nn.LSTM` then does the arithmetic of the graphs, which step the cell themselves."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Work in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def sweeps_here(monkeypatch):
    """Sweeps and searches train in this process. Returns the folder of each run that they train."""
    from ppo_lab.cli.sweeping.jobs import JobStatus, run_job

    folders = []

    def run(jobs):
        folders.extend(job.folder for job in jobs)
        return (JobStatus(job, None, run_job(job, 1, lambda *_: None)) for job in jobs)

    monkeypatch.setattr("ppo_lab.cli.sweeping.launch.runner_for", lambda own: run)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return folders


@pytest.fixture
def auto_rehearses(monkeypatch):
    """As `auto` behaves on a GPU."""
    for name, automatic in (("cpu_kernels", ()), ("cpu_graph", ()), ("rehearsal", STAGES)):
        monkeypatch.setitem(ENGINES, name, ENGINES[name]._replace(automatic=automatic))


@pytest.fixture
def auto_is_eager(monkeypatch):
    """For tests that train many models, on whose engine nothing depends. Each capture takes a third of a second."""
    for name in ("cpu_kernels", "cpu_graph"):
        monkeypatch.setitem(ENGINES, name, ENGINES[name]._replace(automatic=()))


@pytest.fixture
def captures(monkeypatch):
    """The memory pool of each graph that is captured, in order."""
    made, capture = [], GraphCache.capture
    monkeypatch.setattr(GraphCache, "capture", lambda self, work, pool: made.append(pool) or capture(self, work, pool))
    return made


@pytest.fixture
def helpers_woken(monkeypatch):
    """One entry for each helper thread that the kernels wake."""
    woken, submit = [], threads.submit_on_other_core
    monkeypatch.setattr(threads, "submit_on_other_core", lambda *args: woken.append(1) or submit(*args))
    return woken
