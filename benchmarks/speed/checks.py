"""What the running check costs over a whole run, and that no workload or built-in variant loses its engine to it."""

import json
import sys
import time
from statistics import median
from typing import Any
from unittest import mock

from benchmarks.common import in_own_process, publish, spread, table
from benchmarks.measure import algorithm_for, build, env_for
from benchmarks.speed.contenders import CONTENDERS
from benchmarks.speed.turns import engines_text
from benchmarks.speed.variants import settings_for
from benchmarks.workloads import WORKLOADS

FIRST_UPDATES, STEPS, LEAST_UPDATES = 3, 100_000, 100
TASKS = {
    "ppo_beta": "pendulum-4",
    "rpo": "pendulum-4",
    "ppo_lagrangian": "costly-4",
    "ppo_symmetry": "pendulum-4",
    "ppo_gru": "lstm-8",
}


def measure(workload: str, backend: str | None, variant: str, updates: int) -> dict[str, Any]:
    """A check's time includes copying the weights, so that the update could be undone."""
    from ppo_lab.capture.graph import Graph
    from ppo_lab.engines.captured.undo import Undo

    work, spent = WORKLOADS[workload], []

    def timed(kind: type, name: str) -> Any:
        original = getattr(kind, name)

        def call(*arguments: Any) -> None:
            start = time.perf_counter()
            original(*arguments)
            spent.append(time.perf_counter() - start)

        return mock.patch.object(kind, name, call)

    model = build(algorithm_for("ours", work), env_for(work, backend), work, settings_for(variant))
    with timed(Graph, "check"), timed(Undo, "__init__"):
        model.learn(FIRST_UPDATES * work.rollout)
        at_first, start = sum(spent), time.perf_counter()
        model.learn((updates - FIRST_UPDATES) * work.rollout, reset_num_timesteps=False)
    share = (sum(spent) - at_first) / (time.perf_counter() - start)
    return {"first_ms": 1e3 * at_first, "share": share, "engines": model.engines}


def measured(workload: str, variant: str) -> dict[str, Any]:
    backend = "tensor" if "PPO Lab, `tensor`" in CONTENDERS.get(workload, ()) else None
    updates = max(LEAST_UPDATES, STEPS // WORKLOADS[workload].rollout)
    found = in_own_process(__spec__.name, workload=workload, backend=backend, variant=variant, updates=updates)
    print(workload, variant, found, file=sys.stderr, flush=True)
    return found


def summary(title: str, runs: list[dict[str, Any]]) -> tuple[Any, ...]:
    shares = [100 * run["share"] for run in runs]
    share = f"{median(shares):.1f} ({min(shares):.1f} to {max(shares):.1f})"
    engines = ", ".join(sorted({engines_text(run["engines"]) for run in runs}))
    return title, len(runs), spread([run["first_ms"] for run in runs]), share, engines


def main() -> None:
    from ppo_lab.variant.loading import variant_files

    groups = {
        "`ppo`, on the workloads of the races": [(name, "ppo") for name in CONTENDERS],
        "other built-in variants": [(TASKS.get(x, "cartpole-8"), x) for x in variant_files() if x != "ppo"],
    }
    rows = [summary(title, [measured(*run) for run in runs]) for title, runs in groups.items()]
    header = ("median (range)", "runs", "ms in the first three updates", "% of the rest", "engines at the end")
    publish("checks", table(header, rows))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(**json.loads(sys.argv[1]))))
    else:
        main()
