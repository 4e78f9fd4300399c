"""The parts of the GPU check, and the report that they write to."""

import math
import threading
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import ROOT, cores, in_own_process, results_from, table, table_row
from benchmarks.gpu import device_bound, isolated_tests
from benchmarks.workloads import ROBOT
from ppo_lab.engines.device import SMALL_STEP

SECONDS_A_TIMING = 180
SMALL = {"iterations": 1, "n_envs": 2, "settings": {"n_steps": 8, "batch_size": 8, "n_epochs": 1}}


class Report:
    """Writes to the file and to the terminal at once, so that a check that is cut short loses nothing."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        self.failures = 0
        self._path = path
        self._lock = threading.Lock()

    def write(self, text: str) -> None:
        with self._lock, self._path.open("a", encoding="utf-8") as file:
            print(text, file=file)
            print(text, flush=True)

    def fail(self, what: str, detail: object) -> None:
        self.failures += 1
        self.write(f"\nFAILED: {what}\n\n```\n{detail}\n```\n")


def time_training(report: Report, rehearse: bool) -> None:
    """Images are stepped in parallel, for SB3 and for us. Otherwise SB3 has its `DummyVecEnv`, as we do on CartPole."""
    device, graphs = ("cpu", "rehearsal") if rehearse else ("cuda", "cuda_graph")
    images = "pong-16" if find_spec("ale_py") and find_spec("cv2") else "frames-16"
    header = ("workload", "", "steps/s", "times SB3", "µs a vector step", "µs a minibatch", "GPU MiB", "host MiB")
    report.write(f"\n## Training\n\n{table(header, [])}")
    workloads = {"cartpole-1": 3, images: 6}
    if not rehearse:
        workloads |= {"cartpole-8": 30} | ({"cheetah-8": 4} if find_spec("mujoco") else {})
    for workload, iterations in workloads.items():
        contenders = {"SB3": {}, graphs: {"engine": graphs}, "eager": {"engine": "eager"}}
        if workload == "cartpole-8":
            contenders[f"{graphs}, ppo_kl_penalty"] = {"engine": graphs, "variant": "ppo_kl_penalty"}
        rates: dict[str, float] = {}
        for name, settings in contenders.items():
            backends = {images: "subproc"} if name == "SB3" else {images: "workers", "cheetah-8": "sync"}
            try:
                found = in_own_process(
                    "benchmarks.measure",
                    timeout=SECONDS_A_TIMING,
                    contender="sb3" if name == "SB3" else "ours",
                    workload=workload,
                    backend=None if rehearse else backends.get(workload),
                    settings=settings | {"device": device},
                    resize=SMALL if rehearse else {"iterations": iterations},
                )
            except RuntimeError as error:
                report.fail(f"{name} on {workload}", error)
                continue
            rates[name] = found["rate"]
            ratio = f"{found['rate'] / rates['SB3']:.1f}" if "SB3" in rates else ""
            figures = (found[key] for key in ("step_us", "minibatch_us", "gpu_mib", "peak_mib"))
            cells = ("" if figure is None else f"{figure:,.0f}" for figure in figures)
            report.write(table_row((workload, name, f"{found['rate']:,.0f}", ratio, *cells)))


def time_replicas(report: Report, rehearse: bool) -> None:
    """Whole training on the tensor CartPole, with the rollout in the graph."""
    request: dict[str, Any] = {"n_envs": 100_000, "updates": 20, "device": "cuda", "engine": "cuda_graph"}
    if rehearse:
        request = {"n_envs": 8, "updates": 1, "engine": "rehearsal", "batch_size": 64}
    report.write("\n## Tensor environments\n")
    try:
        rate = in_own_process("benchmarks.speed.replicas", timeout=SECONDS_A_TIMING, name="CartPole-v1", **request)[
            "rate"
        ]
    except RuntimeError as error:
        return report.fail("tensor CartPole", error)
    report.write(f"Tensor CartPole with {request['n_envs']:,} replicas: {rate:,.0f} steps/s.")


def time_simulator(report: Report, rehearse: bool) -> None:
    """Whole training on a simulator that costs nothing, beside rsl_rl."""
    report.write(f"\n## Simulators\n\n{table(('environments', '', 'steps/s', 'times rsl_rl'), [])}")
    device, graphs = ("cpu", "rehearsal") if rehearse else ("cuda", "cuda_graph")
    n_envs, iterations = (4, 1) if rehearse else (4096, 30)
    size = {"n_envs": n_envs, "iterations": iterations, "settings": ROBOT | {"batch_size": 6 * n_envs}}
    rates: dict[str, float] = {}
    for name, contender in {"rsl_rl": "rsl_rl", graphs: "ours"}.items():
        request = {"contender": contender, "workload": "robot-512", "settings": {"device": device, "engine": graphs}}
        try:
            rates[name] = in_own_process("benchmarks.measure", timeout=SECONDS_A_TIMING, resize=size, **request)["rate"]
        except RuntimeError as error:
            report.fail(f"{name} on the free simulator", error)
            continue
        ratio = f"{rates[name] / rates['rsl_rl']:.1f}" if "rsl_rl" in rates else ""
        report.write(table_row((n_envs, name, f"{rates[name]:,.0f}", ratio)))


def find_bound(report: Report, rehearse: bool) -> None:
    header = ("width", "batch", "parameters times batch", "CPU, steps/s", "GPU, steps/s", "faster", "auto takes")
    report.write(f'\n## The bound of `device="auto"`\n\n{table(header, [])}')
    timed, request = [], {"gpu_engine": "rehearsal" if rehearse else "cuda_graph", "small": rehearse}
    try:
        for shape in results_from("benchmarks.gpu.device_bound", timeout=SECONDS_A_TIMING, **request):
            timed.append(shape)
            sides = [
                "CPU" if on_cpu else "GPU" for on_cpu in (shape["cpu"] > shape["gpu"], shape["size"] <= SMALL_STEP)
            ]
            rates = (f"{shape[side]:,.0f}" for side in ("cpu", "gpu"))
            report.write(table_row((shape["width"], shape["batch_size"], _power(shape["size"]), *rates, *sides)))
    except RuntimeError as error:
        report.fail("timing the shapes", error)
    if timed:
        low, high = device_bound.best_bounds(timed)
        limits = [f"at least {_power(low)}"] * (low > 0) + [f"below {_power(high)}"] * (high < math.inf)
        report.write(f"\nThe best bound for a single run is {' and '.join(limits)}. Ours is {_power(SMALL_STEP)}.")


def run_tests(report: Report, rehearse: bool) -> None:
    report.write("\n## Tests\n")
    try:
        tests = isolated_tests.collect(
            ROOT, ["tests/capture/test_tracer.py", "-m", "not gpu"] if rehearse else ["tests", "-m", "gpu"]
        )
    except RuntimeError as error:
        return report.fail("collecting the tests, which needs pytest and hypothesis", error)
    counts: Counter[str] = Counter()

    def note(outcome: isolated_tests.Outcome) -> None:
        counts[outcome.result] += 1
        if outcome.result == "failed":
            report.fail(outcome.test, outcome.detail)
        else:
            report.write(f"- {outcome.result}: `{outcome.test}` {outcome.detail}".rstrip())

    isolated_tests.run(ROOT, tests, 1 if rehearse else _processes_for_tests(), note)
    report.write(f"\nTests: {', '.join(f'{counts[result]} {result}' for result in ('passed', 'failed', 'skipped'))}.")


def _processes_for_tests() -> int:
    """Each takes a core, and up to 2 GiB of the GPU's memory."""
    return max(1, min(cores() - 2, torch.cuda.mem_get_info()[0] // 2**31))


def _power(size: float) -> str:
    return f"2^{math.log2(size):.1f}"


PARTS = {
    "training": time_training,
    "tensor": time_replicas,
    "simulator": time_simulator,
    "bound": find_bound,
    "tests": run_tests,
}
