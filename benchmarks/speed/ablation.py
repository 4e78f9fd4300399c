"""What the engine, batched values and the backend each give alone, from our loop with everything off."""

from statistics import median
from typing import Any

from benchmarks.common import in_own_process, publish, table

OFF = {"engine": "eager", "batch_values": False, "device": "cpu"}
ARMS: dict[str, dict[str, dict[str, Any]]] = {
    "cartpole-8": {
        "everything off": {"settings": OFF},
        "batched values": {"settings": OFF | {"batch_values": True}},
        "`cpu_graph`": {"settings": OFF | {"engine": "cpu_graph"}},
        "both": {"settings": {"device": "cpu"}},
    },
    "cartpole-1024": {
        "everything off": {"settings": OFF},
        "`workers`": {"settings": OFF, "backend": "workers"},
        "`tensor`": {"settings": OFF, "backend": "tensor"},
        "`cpu_graph`": {"settings": OFF | {"engine": "cpu_graph"}},
    },
}
ITERATIONS, REPEATS = {"cartpole-8": 25, "cartpole-1024": 2}, 3


def main() -> None:
    rows = []
    for workload, arms in ARMS.items():
        rates: dict[str, list[float]] = {name: [] for name in arms}
        for _ in range(REPEATS):
            for name, arm in arms.items():
                request = {"workload": workload, "resize": {"iterations": ITERATIONS[workload]}, **arm}
                rates[name].append(in_own_process("benchmarks.measure", contender="ours", **request)["rate"])
        base = median(rates["everything off"])
        rows += [
            (f"`{workload}`", name, f"{median(found):,.0f}", f"{median(found) / base:.2f}")
            for name, found in rates.items()
        ]
    publish("ablation", table(("workload", "switched on", "steps/s", "gain"), rows))


if __name__ == "__main__":
    main()
